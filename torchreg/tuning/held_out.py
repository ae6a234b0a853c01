"""The risk at given strengths, from real refits on folds."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..curvature.base import Curvature, Form, Purpose
from ..curvature.choose import choose_form
from ..newton import Fit, confirmed, refit, response
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm
from .estimators import CHEAP, ExactEstimator, Trial, one_scaled, summarise
from .folds import assign_folds

CURVE_TOLERANCE, FOLD_TOLERANCE, FINAL_TOLERANCE = 1e-5, 1e-6, 1e-8
CURVE_DOUBT = 0.4  # of the extrapolated fall: an optimism like 1 / n falls by 0.6 of it after 5 folds


class Folds(ExactEstimator):
    """Real refits that give the held-out rows zero weight, for where one step is too dear or too little."""

    tolerance, curve_tolerance, final_tolerance = FOLD_TOLERANCE, CURVE_TOLERANCE, FINAL_TOLERANCE

    def __init__(
        self, start: Point, penalties: Penalties, term: PenaltyTerm, limit: int, folds: int, used: int
    ) -> None:
        """The rows are cut into `folds` parts, of which the first `used` are held out in turn."""
        self.start, self.penalties, self.limit = start, penalties, limit
        self.fold_of = assign_folds(start, folds, trainable=True)
        self.folds = int(self.fold_of.max()) + 1
        self.held = [self.fold_of == fold for fold in range(min(used, self.folds))]
        self.forms = self._forms(term)
        self.costly, self.fitter = True, self.forms[0].fitter
        self.cheap = self.forms[0].work < CHEAP and start.problem.map.affine
        self._adjoints: tuple[Trial | None, list[Tensor]] = None, []

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{len(self.held)} held-out fold{'s' * (len(self.held) > 1)} of {self.folds}"

    def _forms(self, term: PenaltyTerm) -> list[Form]:
        """A factorization serves only its own fold's rows, and a preconditioner serves all."""
        limit = self.limit // len(self.held)
        first = choose_form(self.start, term, limit)
        return [first] + [choose_form(self.start, term, limit) if first.exact else first for _ in self.held[1:]]

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> Trial:
        problem, fits = self.start.problem, self._fits(strengths, near)
        outputs, training = self.start.outputs.clone(), []
        for (point, _), held in zip(fits, self.held, strict=True):
            outputs[held] = problem.losses.centred(point.outputs)[held]
            training.append(point.values.sum() / (~held).sum())
        left_out, scored = Point(problem, point.theta, outputs), torch.stack(self.held).any(0).nonzero()[:, 0]
        groups = None if problem.groups is None else problem.groups[scored].unique(return_inverse=True)[1]
        risk, error, training_loss = summarise(left_out.values[scored], torch.stack(training).mean(), groups)
        fit, curvature = Point(problem, point.theta, point.outputs), self._curvature(point, strengths)
        points, converged = zip(*fits, strict=True)
        return Trial(strengths, risk, error, training_loss, fit, curvature, left_out, all(converged), scored, points)

    def _fits(self, strengths: Strengths, near: Trial | None) -> list[Fit]:
        return [self._fit(fold, strengths, near) for fold in range(len(self.held))]

    def _fit(self, fold: int, strengths: Strengths, near: Trial | None) -> Fit:
        kept, start = (~self.held[fold]).double(), self.start
        term = self.penalties.term(strengths).on_rows(kept)
        if near is not None and near.fold_fits:
            point = self._warm_start(fold, strengths, term, near)
        else:
            point = Point(start.problem.reweighted(kept), start.theta, start.outputs)
        return refit(point, term, self.forms[fold], self.tolerance)

    def _warm_start(self, fold: int, strengths: Strengths, term: PenaltyTerm, near: Trial) -> Point:
        return near.fold_fits[fold]

    def _curvature(self, last: Point, strengths: Strengths) -> Curvature:
        return self.forms[-1](last, self.penalties.term(strengths).on_rows((~self.held[-1]).double()), Purpose.STEP)

    def slope(self, trial: Trial, entry: int) -> float:
        """Each fold's fit moves by -A^-1 R', so one solve per fold serves every regularizer."""
        kept = [(~held).double() for held in self.held]
        if self._adjoints[0] is not trial:
            whole, slopes = self.penalties.term(trial.strengths), trial.left_out.gradient
            forces = [self.start.problem.losses.centred(slopes * held[:, None]) for held in self.held]
            adjoints = [
                response(fit, whole.on_rows(rows), form, fit.problem.map.pull(fit.theta, force))
                for fit, form, rows, force in zip(trial.fold_fits, self.forms, kept, forces, strict=True)
            ]
            self._adjoints = trial, adjoints
        moving = self.penalties.term(one_scaled(self.penalties, trial, entry, 1.0, 0.0))
        parts = zip(self._adjoints[1], trial.fold_fits, kept, strict=True)
        change = sum(adjoint @ moving.on_rows(rows).gradient(fit.theta) for adjoint, fit, rows in parts)
        return -float(change) / int(torch.stack(self.held).sum())

    def at_full_size(self, trial: Trial) -> Trial:
        """No fold scores the only row of a class. Such rows stand for the classes that a new row has once in n."""
        if not (lone := float((self.fold_of < 0).double().mean())):
            return self._extrapolated(trial)
        missed = lone * max(math.log(self.start.problem.n) - trial.risk, 0)
        return replace(trial, risk=trial.risk + missed, risk_error=math.hypot(trial.risk_error, missed / 2))

    def _extrapolated(self, trial: Trial) -> Trial:
        """Refit on one fold fewer still. The optimism is taken to fall by the same factor with each fold."""
        optimism, losses = trial.risk - trial.training_loss, self.start.problem.losses
        if not self.folds * trial.risk_error < optimism < math.inf:  # then one fold more changes less than the error
            return trial
        if losses.family.couples:  # a row's loss also moves with the fit to the other rows
            return trial
        if self.folds == 2 and self.start.problem.groups is not None:  # the step from no group to one says nothing
            return trial
        whole, rises, before = self.penalties.term(trial.strengths), [], []
        for fold, held in enumerate(self.held[: 2 if self.forms[0].costly else None]):
            point, kept = self.start, (~held & (self.fold_of != (fold + 1) % self.folds)).double()
            if self.folds > 2:
                fit = trial.fold_fits[fold]
                point = Point(point.problem.reweighted(kept), fit.theta, fit.outputs)
                point = refit(point, whole.on_rows(kept), self.forms[fold], self.curve_tolerance).point
            before.append(trial.left_out.values[held])
            rises.append(losses.values(point.outputs)[held] - before[-1])
        rise, error, level = summarise(torch.cat(rises), torch.cat(before).mean(), None)
        if not 0 < rise < math.inf or level <= trial.training_loss:
            return trial
        fall = optimism * rise / (level - trial.training_loss + rise)
        error = math.hypot(trial.risk_error * (1 - fall / optimism), fall * min(error / rise, 1), CURVE_DOUBT * fall)
        return replace(trial, risk=trial.risk - fall, risk_error=error)

    def finish(self, trial: Trial) -> Fit:
        term = self.penalties.term(trial.strengths)
        # A fold that lacked a whole class has driven its bias so far down that a fresh start is nearer.
        point = trial.point if trial.point.values.sum() <= self.start.values.sum() else self.start
        form = self._final_form(point, term)
        tolerance = None if form.exact else self.final_tolerance
        return confirmed(refit(point, term, form, tolerance), term, form, tolerance)

    def _final_form(self, point: Point, term: PenaltyTerm) -> Form:
        return choose_form(point, term, self.limit)
