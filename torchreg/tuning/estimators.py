"""Two estimates of the risk at given strengths: one Newton step per example, or real refits on folds."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..curvature.base import Curvature, Form, Purpose, Reused
from ..curvature.choose import choose_form
from ..newton import Fit, confirmed, outruns_float32, refit, response
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm
from ..result import Terms
from .folds import assign_folds
from .loop import Estimate, Estimator, FinalFit

NUDGE, COSTLY_NUDGE = 1e-3, 0.02  # in log strength, for the score's slope; costly products may be float32
FOLD_TOLERANCE, FINAL_TOLERANCE = 1e-6, 1e-8


@dataclass(frozen=True)
class Trial(Estimate):
    """A fit and its score. `left_out` holds the outputs that each example got when it was not trained on."""

    point: Point
    curvature: Curvature
    left_out: Point
    converged: bool
    scored: Tensor | None = None  # the rows that were held out, if not all
    fold_fits: tuple[Point, ...] = ()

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

    def slope(self, trial: Trial, entry: int) -> float:
        """Of the score, in the log strength of one regularizer."""
        raise NotImplementedError

    def finish(self, trial: Trial) -> Fit:
        """The fit on all the data."""
        raise NotImplementedError

    def final_fit(self, trial: Trial) -> FinalFit:
        point, converged = self.finish(trial)
        # Separated classes have no minimum without a penalty: the fit ends only because their loss rounds to 0.
        converged = converged and bool(point.curvature.sum() > 1e-12 * self.start.curvature.sum())
        theta = point.problem.map.to_model(point.theta)
        return FinalFit(theta, point.problem.n, float(point.values.mean()), converged, trial.curvature.name)


def _one_scaled(penalties: Penalties, trial: Trial, entry: int, factor: float, others: float) -> Strengths:
    return penalties.scaled(trial.strengths, [factor if at == entry else others for at in range(penalties.entries)])


class LeaveOneOut(ExactEstimator):
    """mean_i loss(f_i + shift_i): exact leave-one-out for least squares with a quadratic penalty."""

    def __init__(self, start: Point, penalties: Penalties, form: Form) -> None:
        self.start, self.penalties, self.form, self.costly = start, penalties, form, form.costly
        self.fitter = form.fitter
        form.begin()
        self.nudge = COSTLY_NUDGE if form.costly else NUDGE
        self.name = f"one-step leave-one-{'out' if start.problem.groups is None else 'group-out'}"

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> Trial:
        term = self.penalties.term(strengths)
        point = near.point if near else self.start
        if scan and point.problem.is_least_squares:  # the scan's eigenbasis then serves the fit too
            self.form(point, term, Purpose.SCAN)
        fit = refit(point, term, self.form)
        point, converged = confirmed(fit, term, self.form) if self.costly and outruns_float32(fit.point) else fit
        curvature = self.form(point, term, Purpose.SCAN if scan else Purpose.SCORE)
        left_out = point.shifted(curvature.shifts())
        risk, error, training_loss = summarise(left_out.values, point.values.mean(), point.problem.groups)
        self._latest = curvature
        return Trial(strengths, risk, error, training_loss, point, curvature, left_out, converged)

    def slope(self, trial: Trial, entry: int) -> float:
        moving = self.penalties.term(_one_scaled(self.penalties, trial, entry, 1.0, 0.0))
        raised = self.penalties.term(_one_scaled(self.penalties, trial, entry, 1 + self.nudge, 1.0))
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

    def _nudged(self, trial: Trial, moving: PenaltyTerm) -> Point:
        return trial.point.stepped(-self.nudge * trial.curvature.solve(moving.gradient(trial.point.theta)))

    def _base(self, trial: Trial) -> Tensor:
        if trial.curvature is self._latest or not self.form.drifts:
            return trial.left_out.values.mean()
        # The form may have changed its basis since, and a difference needs both scores from the same one.
        return self._score(trial.point, self.penalties.term(trial.strengths))

    def _score(self, point: Point, term: PenaltyTerm) -> Tensor:
        return point.shifted(self.form(point, term, Purpose.SCORE).shifts()).values.mean()


class _WithLeavingOf(PenaltyTerm):
    """One term's Hessian with another's per-example gradients."""

    reads_data = True

    def __init__(self, term: PenaltyTerm, other: PenaltyTerm) -> None:
        self.hessian = term.hessian  # type: ignore[method-assign]
        self.example_gradients = other.example_gradients  # type: ignore[method-assign]


class Folds(ExactEstimator):
    """Real refits that give the held-out rows zero weight, for where one step is too dear or too little."""

    def __init__(
        self, start: Point, penalties: Penalties, term: PenaltyTerm, limit: int, folds: int, used: int
    ) -> None:
        """The rows are cut into `folds` parts, of which the first `used` are held out in turn."""
        self.start, self.penalties, self.limit = start, penalties, limit
        fold_of = assign_folds(start, folds)
        self.held = [fold_of == fold for fold in range(min(used, int(fold_of.max()) + 1))]
        self.scored = (fold_of < used).nonzero()[:, 0]
        self.points = [
            Point(start.problem.reweighted((~held).double()), start.theta, start.outputs) for held in self.held
        ]
        self.forms = [choose_form(point, term, limit // len(self.held)) for point in self.points]
        self.costly, self.fitter = True, self.forms[0].fitter
        self._adjoints: tuple[Trial | None, list[Tensor]] = None, []
        self.name = f"{len(self.held)} held-out fold{'s' * (len(self.held) > 1)} of {int(fold_of.max()) + 1}"

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> Trial:
        problem, whole = self.start.problem, self.penalties.term(strengths)
        outputs, converged, training = self.start.outputs.clone(), True, []
        fits = list(near.fold_fits if near is not None and near.fold_fits else self.points)
        for fold, (held, form) in enumerate(zip(self.held, self.forms, strict=True)):
            term = whole.on_rows((~held).double())
            point, fitted = refit(fits[fold], term, form, FOLD_TOLERANCE)
            fits[fold], converged = point, converged and fitted
            outputs[held] = point.outputs[held]
            training.append(point.values.sum() / (~held).sum())
        left_out = Point(problem, point.theta, outputs)
        groups = None if problem.groups is None else problem.groups[self.scored].unique(return_inverse=True)[1]
        risk, error, training_loss = summarise(left_out.values[self.scored], torch.stack(training).mean(), groups)
        fit = Point(problem, point.theta, point.outputs)
        curvature = form(point, term, Purpose.STEP)
        return Trial(
            strengths, risk, error, training_loss, fit, curvature, left_out, converged, self.scored, tuple(fits)
        )

    def slope(self, trial: Trial, entry: int) -> float:
        """Each fold's fit moves by -A^-1 R', so one solve per fold serves every regularizer."""
        kept = [(~held).double() for held in self.held]
        if self._adjoints[0] is not trial:
            whole, slopes = self.penalties.term(trial.strengths), trial.left_out.gradient
            adjoints = [
                response(fit, whole.on_rows(rows), form, fit.problem.map.pull(fit.theta, slopes * (1 - rows)[:, None]))
                for fit, form, rows in zip(trial.fold_fits, self.forms, kept, strict=True)
            ]
            self._adjoints = trial, adjoints
        moving = self.penalties.term(_one_scaled(self.penalties, trial, entry, 1.0, 0.0))
        parts = zip(self._adjoints[1], trial.fold_fits, kept, strict=True)
        change = sum(adjoint @ moving.on_rows(rows).gradient(fit.theta) for adjoint, fit, rows in parts)
        return -float(change) / len(self.scored)

    def finish(self, trial: Trial) -> Fit:
        term = self.penalties.term(trial.strengths)
        form = choose_form(trial.point, term, self.limit)
        tolerance = None if form.exact else FINAL_TOLERANCE
        return confirmed(refit(trial.point, term, form, tolerance), term, form, tolerance)
