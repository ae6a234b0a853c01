"""Notice when one Newton step is too little to remove an example.

That happens on separable data under a weak penalty, and where a penalty's own curvature hangs on a few
examples. The score then flatters weak penalties, so the search must use real refits.
"""

import torch

from ..newton import refit
from ..problem.problem import Point
from .estimators import FOLD_TOLERANCE, LeaveOneOut, Trial

STRAIN = 1.5  # the steps change the loss's curvature by a factor of e^STRAIN on average
AUDITED = 4
# Of the risk. Class blocks hold each class's output where the data only holds a difference of two, which flatters
# a fit that nearly separates the classes.
LEAST_TRAINING_SHARE = 0.4
BLOWN_UP = 1e4  # the optimism, in median losses
MOST_ERROR = 0.4  # of the risk
MOST_READING_ERROR = 0.01  # a penalty that reads the data has a flat score, whose minimum small errors move far


def is_plainly_off(trial: Trial, estimator: LeaveOneOut) -> bool:
    """What shows without a refit: class blocks near separation, or a non-linear model's step that has blown up."""
    if estimator.form.rough:
        return trial.training_loss < LEAST_TRAINING_SHARE * trial.risk
    if trial.point.problem.map.affine:
        return False
    median = float(trial.left_out.values.abs().median())
    return trial.risk - trial.training_loss > BLOWN_UP * median > 0


def one_step_holds(trial: Trial, estimator: LeaveOneOut) -> bool:
    """If the steps are long, really refit without the examples that they say matter most, and compare."""
    if is_plainly_off(trial, estimator):
        return False
    point, problem, term = trial.point, trial.point.problem, estimator.penalties.term(trial.strengths)
    change = (trial.left_out.curvature / point.curvature).log().abs().nan_to_num(0, 30)
    if (change * point.curvature).sum() < STRAIN * point.curvature.sum() and not term.reads_data:
        return True
    units = torch.arange(problem.n, device=change.device) if problem.groups is None else problem.groups
    rises = point.values.new_zeros(problem.n).index_add_(0, units, trial.left_out.values - point.values)
    predicted, audited = rises.topk(min(AUDITED, problem.n))
    real = []
    for unit in audited:
        kept = (units != unit).double()
        without, reduced = Point(problem.reweighted(kept), point.theta, point.outputs), term.on_rows(kept)
        outputs = refit(without, reduced, estimator.form, FOLD_TOLERANCE).point.outputs
        real.append(((problem.losses.values(outputs) - point.values) * (1 - kept)).sum())
    optimism = trial.risk - trial.training_loss
    misses = torch.stack(real) - predicted
    # Under a penalty that reads the data, steps that overshoot on these examples fall short on others.
    miss = float((misses.abs() if term.reads_data else misses).sum())
    error = optimism * miss / max(float(predicted.sum()), 1e-300)
    most = MOST_READING_ERROR if term.reads_data else MOST_ERROR
    return error <= most * max(abs(trial.risk), optimism, trial.dispersion / 2 * (trial.training_loss < 0))
