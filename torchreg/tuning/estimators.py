"""The risk of an exact fit at given strengths, and its estimate by one Newton step per example."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..cost import STEP
from ..curvature.base import Curvature, Form, Purpose, Reused
from ..curvature.leave_out import scalar_shifts
from ..newton import Fit, confirmed, outruns_float32, refit
from ..problem.designs import SharedDesign
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm
from ..result import Terms
from .loop import Estimate, Estimator, FinalFit, Found, Loop

CHEAP = 10 * STEP  # a factorization of a few milliseconds
CENTRED = 1e-4  # of the squared sum that independent rows would have
COLLAPSED = 10.0  # a sound fit with a negative loss has a risk near it, and a collapsed one thousands of nats
NUDGE, COSTLY_NUDGE = 1e-3, 0.02  # in log strength, for the score's slope; costly products may be float32


@dataclass(frozen=True)
class Trial(Estimate):
    """A fit and its score. `left_out` holds the outputs that each example got when it was not trained on."""

    point: Point
    curvature: Curvature
    left_out: Point
    converged: bool
    scored: Tensor | None = None  # the rows that were held out, if not all
    fold_fits: tuple[Point, ...] = ()
    flattery: float = 0.0  # added to the score, for strengths whose relative sizes were set on the same rows

    def raised(self, flattery: float) -> "Trial":
        return replace(self, risk=self.risk + flattery, flattery=flattery) if flattery else self

    @property
    def collapsed(self) -> bool:
        """Whether a learned variance has shrunk around the training rows, where the likelihood has no maximum."""
        return self.training_loss < 0 and not self.risk < COLLAPSED * (1 - self.training_loss)

    def first_output(self) -> Tensor:
        """(n,), of the fit."""
        return self.point.outputs[:, 0]

    def slopes(self) -> Tensor:
        """Of the left-out losses, in the outputs or in a sample of them."""
        return self.left_out.gradient

    @cached_property
    def noise(self) -> tuple[Tensor, Tensor]:
        """Squared slope and curvature of each scored loss, free of the fit's optimism; both (n, K)."""
        if self.scored is None:
            return (self.left_out.gradient * self.point.gradient).abs(), self.point.curvature
        counted = torch.zeros_like(self.point.outputs).index_fill_(0, self.scored, 1)
        return counted * self.left_out.gradient.square(), counted * self.left_out.curvature

    @cached_property
    def dispersion(self) -> float:
        """The factor that turns the loss into a negative log-likelihood: 2 sigma^2 for MSE, about 1 for log loss."""
        slopes, curvatures = self.noise
        return max(float((slopes.sum() / curvatures.sum()).nan_to_num(0)), 1e-300)


Searcher = Callable[[Loop[Trial]], Found[Trial]]


def summarise(values: Tensor, training_loss: Tensor, groups: Tensor | None) -> list[float]:
    """The mean, its standard error with dependent examples clustered, and the training loss."""
    mean = values.mean()
    deviations = values - mean
    if groups is not None:
        deviations = deviations.new_zeros(int(groups.max()) + 1).index_add_(0, groups, deviations)
    error = deviations.norm() * math.sqrt(len(deviations) / max(len(deviations) - 1, 1)) / len(values)
    return torch.stack([mean.nan_to_num(math.inf, math.inf), error, training_loss]).tolist()


class ExactEstimator(Estimator[Trial]):
    """Of fits that reach the objective's minimum."""

    start: Point
    costly: bool
    shaped_by = "the evidence"  # the source of many strengths' relative sizes
    cheap = False  # whether a few fits more, only to draw the curve, would go unnoticed

    def slope(self, trial: Trial, entry: int) -> float:
        """Of the score, in the log strength of one regularizer."""
        raise NotImplementedError

    def first_step(self, trial: Trial) -> float | None:
        """Where the best log strength seems to lie from this one, if the estimator has its own way to tell."""
        return None

    def finish(self, trial: Trial) -> Fit:
        """The fit on all the data."""
        raise NotImplementedError

    def searcher(self, usual: Searcher) -> Searcher:
        """The search that `method="auto"` runs."""
        return usual

    def at_full_size(self, trial: Trial) -> Trial:
        """With the risk of the fit on all the data, if the score is that of fits on a part."""
        return trial

    def final_fit(self, trial: Trial) -> FinalFit:
        point, converged = self.finish(trial)
        # Separated classes have no minimum without a penalty: the fit ends only because their loss rounds to 0.
        converged = converged and bool(point.curvature.sum() > 1e-12 * self.start.curvature.sum())
        theta = point.problem.map.to_model(point.theta)
        return FinalFit(theta, point.problem.n, float(point.values.mean()), converged, trial.curvature.name)


def one_scaled(penalties: Penalties, trial: Trial, entry: int, factor: float, others: float) -> Strengths:
    return penalties.scaled(trial.strengths, [factor if at == entry else others for at in range(penalties.entries)])


def is_centred(start: Point, penalties: Penalties) -> bool:
    """Whether wide features sum to zero over the rows, with no intercept. Each row is then minus the others' sum."""
    design, problem = start.design if start.problem.map.affine else None, start.problem
    if not isinstance(design, SharedDesign) or 4 * design.features.columns < problem.n or not penalties.mask().all():
        return False
    ones = torch.ones_like(start.outputs[:, :1])
    sums, squares = design.features.transposed_times(ones), design.features.squares(ones)
    return problem.groups is None and bool(sums.square().sum() < CENTRED * squares.sum())


class LeaveOneOut(ExactEstimator):
    """mean_i loss(f_i + shift_i): exact leave-one-out for least squares with a quadratic penalty."""

    def __init__(self, start: Point, penalties: Penalties, form: Form) -> None:
        self.start, self.penalties, self.form, self.costly = start, penalties, form, form.costly
        self.fitter, self.cheap = form.fitter, form.work < CHEAP and start.problem.map.affine
        self.centred = is_centred(start, penalties)
        form.begin()
        self.nudge = COSTLY_NUDGE if form.costly else NUDGE
        self.name = f"one-step leave-one-{'out' if start.problem.groups is None else 'group-out'}"

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> Trial:
        term = self.penalties.term(strengths)
        point, scan = near.point if near else self.start, scan and not self.centred
        if scan and point.problem.is_least_squares:  # the scan's eigenbasis then serves the fit too
            self.form(point, term, Purpose.SCAN)
        fit = refit(point, term, self.form)
        point, converged = confirmed(fit, term, self.form) if self.costly and outruns_float32(fit.point) else fit
        curvature = self.form(point, term, Purpose.SCAN if scan else Purpose.SCORE)
        left_out = self._left_out(point, curvature)
        risk, error, training_loss = summarise(left_out.values, point.values.mean(), point.problem.groups)
        self._latest = curvature
        return Trial(strengths, risk, error, training_loss, point, curvature, left_out, converged)

    def slope(self, trial: Trial, entry: int) -> float:
        moving = self.penalties.term(one_scaled(self.penalties, trial, entry, 1.0, 0.0))
        raised = self.penalties.term(one_scaled(self.penalties, trial, entry, 1 + self.nudge, 1.0))
        return float(self._score(self._nudged(trial, moving), raised) - self._base(trial)) / self.nudge

    def terms(self, trial: Trial) -> Terms:
        """Raise the strength a little in one place at a time: in A, in the gradient that leaves with an
        example, and in the fit."""
        point, term = trial.point, self.penalties.term(trial.strengths)
        raised = self.penalties.term(self.penalties.scaled(trial.strengths, 1 + self.nudge))
        base, moved = self._base(trial), self._nudged(trial, term)
        stiffer = self._score(point, raised)
        cross = self._score(point, _WithLeavingOf(term, raised)) if term.reads_data else base
        bias = (point.gradient * (moved.outputs - point.outputs)).sum() / point.problem.n
        parts = [bias, stiffer - cross, self._score(moved, raised) - stiffer - bias, cross - base]
        return Terms(*(torch.stack(parts) / self.nudge).tolist())

    def finish(self, trial: Trial) -> Fit:
        term = self.penalties.term(trial.strengths)
        return confirmed(Fit(trial.point, trial.converged), term, Reused(trial.curvature))

    def _left_out(self, point: Point, curvature: Curvature) -> Point:
        shifts = curvature.shifts()
        if self.centred:  # the centring was an intercept's fit, in which the row has a share that must leave too
            slopes, bends = point.gradient, point.curvature
            leverage = (shifts / (slopes + shifts * bends)).nan_to_num(0) + 1 / bends.sum(0)
            shifts = scalar_shifts(leverage, slopes - bends * slopes.sum(0) / bends.sum(0), bends)
            shifts = shifts - shifts.mean(0)  # or they would score by chance against targets that are not centred
        return point.shifted(shifts)

    def _nudged(self, trial: Trial, moving: PenaltyTerm) -> Point:
        return trial.point.stepped(-self.nudge * trial.curvature.solve(moving.gradient(trial.point.theta)))

    def _base(self, trial: Trial) -> Tensor:
        if trial.curvature is self._latest or not self.form.drifts:
            return trial.left_out.values.mean()
        # The form may have changed its basis since, and a difference needs both scores from the same one.
        return self._score(trial.point, self.penalties.term(trial.strengths))

    def _score(self, point: Point, term: PenaltyTerm) -> Tensor:
        return self._left_out(point, self.form(point, term, Purpose.SCORE)).values.mean()


class _WithLeavingOf(PenaltyTerm):
    """One term's Hessian with another's per-example gradients."""

    reads_data = True

    def __init__(self, term: PenaltyTerm, other: PenaltyTerm) -> None:
        self.hessian = term.hessian  # type: ignore[method-assign]
        self.example_gradients = other.example_gradients  # type: ignore[method-assign]
