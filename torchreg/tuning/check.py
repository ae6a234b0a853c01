"""Verify a one-step score by real refits on held-out rows, unless it is known to be accurate.

One Newton step is too little on separable data under a weak penalty, where a penalty's own curvature hangs on
a few examples, and wherever the objective has several minima. The score then flatters weak penalties.
"""

import math

import torch

from ..newton import refit
from ..problem.problem import Point
from .estimators import LeaveOneOut, Trial
from .held_out import FOLD_TOLERANCE

STRAIN = 1.5  # the steps change the loss's curvature by a factor of e^STRAIN on average
REFITS, FOLDS = 4, 10
MOST_MISS = 0.3  # of the optimism, unless the risk's own standard error is larger
MOST_READING_MISS = 0.01  # a penalty that reads the data has a flat score, whose minimum small errors move far


def one_step_holds(trial: Trial, estimator: LeaveOneOut, searched: bool = True) -> bool:
    """`searched` says that the score must also be good enough to show where its minimum lies."""
    point, problem, term = trial.point, trial.point.problem, estimator.penalties.term(trial.strengths)
    optimism, convex = trial.risk - trial.training_loss, problem.map.affine and problem.losses.family.one_minimum
    if not math.isfinite(optimism):
        return False
    if convex and not term.reads_data and (problem.is_least_squares or _steps_are_short(trial)):
        return True
    units = torch.arange(problem.n, device=point.theta.device) if problem.groups is None else problem.groups
    rises = trial.left_out.values - point.values
    count = int(units.max()) + 1
    rank = rises.new_zeros(count).index_add_(0, units, rises).argsort(descending=True).argsort()[units]
    # With one minimum, the examples that matter most leave one at a time. With several, the fit's own was chosen
    # by every row, so whole folds leave and the refits begin afresh.
    fold_of, origin = (rank, point) if convex else (rank % FOLDS, estimator.start)
    misses = []
    for fold in range(min(REFITS, count)):
        kept = (fold_of != fold).double()
        without = Point(problem.reweighted(kept), origin.theta, origin.outputs)
        outputs = refit(without, term.on_rows(kept), estimator.form, FOLD_TOLERANCE).point.outputs
        misses.append((problem.losses.values(outputs) - trial.left_out.values)[kept == 0].sum())
    held = fold_of < REFITS
    # The other rows are taken to miss in proportion to their rises.
    share = (rises[held].sum() / rises.sum()).nan_to_num(1).clamp(held.double().mean(), held.new_ones(()).double())
    each = torch.stack(misses) / share / problem.n
    if term.reads_data and searched:  # steps that overshoot on these examples fall short on others
        size = max(abs(trial.risk), optimism, trial.dispersion / 2 * (trial.training_loss < 0))
        return float(each.abs().sum()) <= MOST_READING_MISS * size
    # A non-linear model's step can blow up on one row, which makes the standard error as large as the optimism.
    error = trial.risk_error if convex else min(trial.risk_error, float(point.values.std()))
    return float(each.sum().abs()) <= max(MOST_MISS * optimism, error)


def _steps_are_short(trial: Trial) -> bool:
    curvature = trial.point.curvature
    change = (trial.left_out.curvature / curvature).log().abs().nan_to_num(0, 30)
    return bool((change * curvature).sum() < STRAIN * curvature.sum())
