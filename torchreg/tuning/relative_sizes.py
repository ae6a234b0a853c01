"""The relative sizes of a penalty's many strengths: set by the evidence, and kept only if they beat one strength."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..newton import refit
from ..problem.designs import HeadDesign
from ..problem.families import Logistic
from ..problem.problem import Point
from ..regularizers.base import Posterior
from ..regularizers.penalties import Penalties, Strengths
from .estimators import ExactEstimator, LeaveOneOut, Trial, summarise
from .folds import assign_folds

MOST_RESHAPES, RESHAPED = 15, 0.03  # steps, and the change in the fit (in standard errors) that ends them
DAMPING = 0.7  # all groups move at once, and correlated ones would overshoot
POOLED_ROWS = 5  # each output's own noise level starts from so many rows of the common one
NEGLIGIBLE = 0.01  # of the risk
FOLDS = 5
SHARES = (0.0, 0.5, 1.0)
DECISIVE, WINS = 2.5, 0.5  # standard errors of the held-out gain, to stop early and to win in the end


def reshape(
    trial: Trial, penalties: Penalties, evaluate: Callable[[Strengths, Trial], Trial]
) -> tuple[Strengths, Trial]:
    """Let each penalty set the relative sizes of its strengths, refitting in between. Gives the last fit too."""
    for _ in range(MOST_RESHAPES):
        posterior = _posterior(trial)
        wanted = [item.reshaped(strength, posterior) for item, strength in penalties.paired(trial.strengths)]
        before, trial = trial, evaluate(between(trial.strengths, wanted, DAMPING), trial)
        moved = (trial.point.outputs - before.point.outputs).square() * trial.point.curvature / trial.dispersion
        freedom = (trial.risk - trial.training_loss) * trial.point.problem.n / trial.dispersion
        if not moved.sum() > RESHAPED**2 * max(freedom, 1):
            break
    posterior = _posterior(trial)
    return [item.refined(strength, posterior) for item, strength in penalties.paired(trial.strengths)], trial


class Verdict(NamedTuple):
    share: float  # of the way from one strength to the many, in their logs
    risk: float = -math.inf  # at least, where held-out rows have spoken
    error: float = 0.0


def verdict(simple: Trial, rich: Trial, factor: float, origin: Strengths, estimator: ExactEstimator) -> Verdict:
    """How far to go towards `rich`: each of SHARES must beat the one before.

    Its score flatters it, by up to a nat for each strength that was set on the same rows. Where that could matter,
    the strengths are set again on folds: reshaped from `origin`, and scaled by `factor`, as those of `rich` were.
    """
    problem, gain = rich.point.problem, simple.risk - rich.risk
    if not gain > 0:
        return Verdict(0)
    flattery = sum(len(strength) for strength in rich.strengths if strength.ndim == 1) * simple.dispersion / problem.n
    if flattery < gain + NEGLIGIBLE * abs(simple.risk) or not isinstance(estimator, LeaveOneOut):
        return Verdict(1)
    if estimator.penalties.term(origin).reads_data:  # it would read the held-out rows too
        return Verdict(1)
    penalties, form, fold_of = estimator.penalties, estimator.form, assign_folds(estimator.start, FOLDS, True)
    losses = rich.point.values.new_zeros(len(SHARES), problem.n)
    for fold in range(int(fold_of.max()) + 1):
        held, scored = fold_of == fold, (fold_of >= 0) & (fold_of <= fold)
        start = Point(problem.reweighted((~held).double()), simple.point.theta, simple.point.outputs)
        on_fold = LeaveOneOut(start, penalties, form)
        first = on_fold(origin, None)
        shape, last = reshape(first, penalties, on_fold)
        far = penalties.scaled(shape, factor)
        for row, share in zip(losses, SHARES, strict=True):
            term = penalties.term(between(origin, far, share) if share else simple.strengths)
            row[held] = problem.losses.values(refit((last if share else first).point, term, form).point.outputs)[held]
        groups = None if problem.groups is None else problem.groups[scored].unique(return_inverse=True)[1]
        best, found, sure = 0, Verdict(0), fold > 0
        for place in range(1, len(SHARES)):
            gain, error, _ = summarise((losses[best] - losses[place])[scored], losses[0, 0], groups)
            sure = sure and abs(gain) > DECISIVE * error
            if WINS * error < gain < math.inf:
                gain, error, _ = summarise((losses[0] - losses[place])[scored], losses[0, 0], groups)
                best, found = place, Verdict(SHARES[place], simple.risk - gain, error)
        if sure:
            break
    return found


def between(old: Strengths, new: Strengths, share: float) -> list[Tensor]:
    """A matrix of strengths goes all the way."""
    return [b if b.ndim == 2 else a ** (1 - share) * b**share for a, b in zip(old, new, strict=True)]


def _posterior(trial: Trial) -> Posterior:
    point = trial.point
    by_parameter = torch.full_like(point.theta, trial.dispersion)
    family = point.problem.losses.family
    if (
        point.problem.map.affine
        and isinstance(point.design, HeadDesign)
        and family.separable
        and not isinstance(family, Logistic)
    ):
        slopes, curvatures = map(point.design.row_sums, trial.noise)
        rows = point.design.row_sums((trial.noise[1] > 0).double())
        own = (slopes / curvatures / trial.dispersion).nan_to_num(1.0).clamp(min=1e-12)
        by_parameter[point.design.index] *= (own ** (rows / (rows + POOLED_ROWS)))[:, None]
    if trial.scored is None and point.problem.map.affine:
        # A parameter that few rows inform is as uncertain as those rows are noisy, or it would absorb an outlier.
        slopes, curvatures = map(point.design.diagonal, trial.noise)
        by_parameter = by_parameter.maximum((slopes / curvatures).nan_to_num(0, 0))
    return Posterior(point.theta, by_parameter, trial.curvature.variances, trial.curvature.covariance_sum)
