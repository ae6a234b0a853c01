"""Folds for a linear classifier with one strength, whose fits are no more exact than held-out rows can tell."""

from collections import deque
from dataclasses import replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from ..curvature.approximate import DiagonalForm
from ..curvature.base import Curvature, Form
from ..newton import Fit
from ..problem.losses import Losses
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm
from .estimators import Trial
from .held_out import Folds

# The first moves the held-out loss by about 0.2%. The second leaves the weights within about 1% of the minimum's.
TOLERANCE, FINAL_TOLERANCE = 3e-4, 3e-5
# Choosing a strength on held-out rows costs about half a nat of their summed loss, so of this many it is 0.3%.
ENOUGH_NATS = 150
LEAST_BASE = 0.3  # in log strength; two closer fits differ mostly by their own errors
NUDGE = 0.1


class LooseFolds(Folds):
    tolerance = curve_tolerance = TOLERANCE

    def __init__(self, form: DiagonalForm, penalties: Penalties, folds: int, used: int, searches: bool) -> None:
        """Without a search no folds are added, and the final fit is as exact as any other."""
        self.form, self.may_grow = form, searches
        super().__init__(form.point, penalties, form.term, form.limit, folds, used)
        self._recent: deque[Trial] = deque(maxlen=2)
        if searches:
            self.final_tolerance = FINAL_TOLERANCE

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> Trial:
        self._recent.append(super().__call__(strengths, near, scan))
        return self._recent[-1]

    def first_step(self, trial: Trial) -> float:
        """The strength mostly sets the size of the logits, so find the size that the held-out rows ask for."""
        fit, scored = trial.fold_fits[-1], trial.scored
        assert scored is not None
        slope, bend = _along_size(self.start.problem.losses.rows(scored), trial.left_out.outputs[scored])
        penalty = 2 * self.penalties.term(trial.strengths).value(fit.theta)
        give = penalty / (penalty + _along_size(fit.problem.losses, fit.outputs)[1])  # -d log size / d log strength
        return float((slope / bend / give).nan_to_num(0))

    def finish(self, trial: Trial) -> Fit:
        """The mean of the folds' fits has seen every row, and so is nearer to the final one than any of them."""
        fits = trial.fold_fits
        theta, outputs = reduce(add, (fit.theta for fit in fits)), reduce(add, (fit.outputs for fit in fits))
        return super().finish(replace(trial, point=Point(self.start.problem, theta / len(fits), outputs / len(fits))))

    def _forms(self, term: PenaltyTerm) -> list[Form]:
        self.form.begin()
        return [self.form] * self.folds

    def _final_form(self, point: Point, term: PenaltyTerm) -> Form:
        return self.form

    def _curvature(self, last: Point, strengths: Strengths) -> Curvature:
        return self.form.latest

    def _fits(self, strengths: Strengths, near: Trial | None) -> list[Fit]:
        """The first call adds folds while the held-out rows lose too little to tell strengths apart."""
        fits, losses = super()._fits(strengths, near), self.start.problem.losses
        while self.may_grow and len(fits) < self.folds:
            pairs = zip(fits, self.held, strict=True)
            if sum(losses.rows(held).values(fit.point.outputs[held]).sum() for fit, held in pairs) > ENOUGH_NATS:
                break
            self.held.append(self.fold_of == len(fits))
            fits.append(self._fit(len(fits), strengths, None))
        self.may_grow = False
        return fits

    def _warm_start(self, fold: int, strengths: Strengths, term: PenaltyTerm, near: Trial) -> Point:
        """A fit moves almost linearly in the log strength, so two earlier ones predict it."""

        def offset(trial: Trial) -> float:
            return float((trial.strengths[0].sum() / strengths[0].sum()).log())

        fit, at = near.fold_fits[fold], offset(near)
        others = [trial for trial in self._recent if abs(offset(trial) - at) > LEAST_BASE]
        if not others:
            return fit
        other = min(others, key=lambda trial: abs(offset(trial)))
        far, weight = other.fold_fits[fold], at / (at - offset(other))
        guess = Point(fit.problem, fit.theta.lerp(far.theta, weight), fit.outputs.lerp(far.outputs, weight))
        return min(fit, guess, key=lambda point: float(point.values.sum() + term.value(point.theta)))


def _along_size(losses: Losses, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Slope and curvature of the summed loss in a factor on the outputs' deviations from their mean."""
    change = outputs - outputs.mean(0)
    lower, middle, upper = (losses.values(torch.add(outputs, change, alpha=by)).sum() for by in (-NUDGE, 0, NUDGE))
    return (upper - lower) / (2 * NUDGE), (upper - 2 * middle + lower) / NUDGE**2
