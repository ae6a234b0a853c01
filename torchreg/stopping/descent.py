"""Gradient descent that stops at the step of least estimated risk, with no rows set aside."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .. import ranks
from ..data.examples import Examples
from ..data.reader import Unpack
from ..errors import FitError, InputError
from ..fitting import check_data_shaped, prepare
from ..memory import checked_limit
from ..problem.build import bound_problem
from ..problem.example_loss import LossFunction
from ..problem.families import Logistic, Softmax
from ..problem.general import GeneralMap
from ..problem.links import canonical
from ..problem.problem import Problem
from ..result import Status
from ..tuning.estimators import summarise
from ..wrapped.guard import full_precision, modes_kept, undone_on_error
from ..wrapped.layout import Layout
from .runs import Runs, shadow_runs

# The risk varies with the logarithm of time, so the run goes on to a multiple of the best step so far.
PATIENCE, EXTRA_STEPS = 3, 100
FINISHED = 1e-7  # of the first gradient's length
PERFECT, BLOWN_UP = 1e-11, 1e6  # times the first loss
POWER_STEPS = 20
SETTLING_STEPS, LEAPS = 30, 30


@dataclass(frozen=True, eq=False)
class Stopping:
    """The chosen step, and one entry of each curve for every step that was run, from step 0."""

    step: int
    status: Status  # at zero: the run finished without overfitting; at infinity: no step helps
    learning_rate: float
    risks: Tensor = field(repr=False)
    risk_errors: Tensor = field(repr=False)
    training_losses: Tensor = field(repr=False)

    @property
    def risk(self) -> float:
        return float(self.risks[self.step])


def stop_early(
    model: nn.Module,
    loss: LossFunction,
    data: Any,
    *,
    learning_rate: float | None = None,
    max_steps: int = 10_000,
    folds: int | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    unpack: Unpack | None = None,
    memory_limit: int | None = None,
) -> Stopping:
    """Run full-batch gradient descent from the model's weights, and leave it at the step of least estimated risk.

    Args:
        learning_rate: On the mean loss. By default 1 over the largest curvature at the start.
        max_steps: If the risk is still falling there, the status is "not converged".
        folds: The number of shadow runs. By default one for each row or group for least squares, and 20 otherwise.

    The other arguments are those of `Regularized` and its `fit`.
    """
    settings = ((2 if folds is None else folds, 1), (max_steps, 0), (1 if learning_rate is None else learning_rate, 0))
    if not all(isinstance(value, Real) and low < float(value) < math.inf for value, low in settings):
        raise InputError("stop_early needs folds of 2 or more, max_steps of 1 or more and a positive learning_rate.")
    if ranks.count() > 1:
        raise InputError("stop_early needs all its rows in one process. Call it outside torch.distributed.")
    layout = Layout(model, loss)
    layout.require_float64("stop_early")
    check_data_shaped(layout.model, own_loop=True)
    with full_precision(layout.device), modes_kept(model), undone_on_error(model):
        model.eval()
        examples = Examples(data, layout, unpack, sample_weight, groups)
        prepare(loss, examples)
        loss, link = canonical(loss, examples.sample_output, examples.sample.targets)
        whole = examples.joined()
        problem = bound_problem(GeneralMap(layout, whole, link), loss, examples, whole, layout.read())
        problem.losses.require_apart()
        runs = shadow_runs(problem, folds, checked_limit(memory_limit, layout.device))
        theta, stopping = _descend(runs, learning_rate or _safe_rate(problem), int(max_steps))
        layout.write(theta)
    return stopping


def _descend(runs: Runs, rate: float, max_steps: int) -> tuple[Tensor, Stopping]:
    curves: list[list[float]] = []
    best, best_theta, status = 0, runs.theta(), Status.NOT_CONVERGED
    for step in range(max_steps + 1):
        left_out, training, gradients = runs.measure()
        curves.append(summarise(left_out, training.mean(), runs.problem.groups))
        size, slope = float(training.abs().mean()), float(gradients[-1].norm())
        if not step:
            first_size, first_slope = size, slope
        if not size <= BLOWN_UP * first_size:
            raise FitError(f"Gradient descent diverged at step {step}. Pass a learning_rate below {rate:.3g}.")
        if curves[step][0] < curves[best][0]:
            best, best_theta = step, runs.theta()
        if step >= PATIENCE * best + EXTRA_STEPS or slope <= FINISHED * first_slope:
            status = Status.AT_ZERO if best == step else Status.CONVERGED if best else Status.AT_INFINITY
            break
        runs.positions = runs.positions - rate * gradients
    if status is Status.NOT_CONVERGED and best < 0.8 * max_steps:
        status = Status.CONVERGED if best else Status.AT_INFINITY
    clearly_better = curves[best][0] - curves[best][1] - PERFECT * first_size
    if status is not Status.NOT_CONVERGED and _on_plateau(runs, rate, clearly_better):
        status = Status.NOT_CONVERGED
    return best_theta, Stopping(best, status, rate, *best_theta.new_tensor(curves).T)


def _on_plateau(runs: Runs, rate: float, enough: float) -> bool:
    """Whether a far longer run would take the risk below `enough`.

    Under features of unequal scale the risk rests once the steep directions are fitted. The gradient then points
    along the shallow ones, so one long step stands for many short ones.
    """
    for _ in range(SETTLING_STEPS):
        runs.positions = runs.positions - rate * runs.measure()[2]
    origin, (_, training, gradients) = runs.positions, runs.measure()
    ceiling = training.mean() + 1e-9 * training.abs().mean()
    for leap in range(1, LEAPS):
        runs.positions = origin - 4**leap * rate * gradients
        left_out, training, _ = runs.measure()
        if not training.mean() <= ceiling:
            break
        if summarise(left_out, training.mean(), runs.problem.groups)[0] < enough:
            return True
    return False


def _safe_rate(problem: Problem) -> float:
    """1 over the largest eigenvalue of the mean loss's Gauss-Newton matrix, by power iteration."""
    point = problem.at(problem.start)
    # A robust loss is flat far from its targets, and bends more once the run has come near them.
    curvature = point.curvature.maximum(point.curvature_unit / 4)
    if isinstance(problem.losses.family, Logistic | Softmax):  # so does a saturated one; half its most is stable
        curvature = curvature.maximum(problem.losses.curvature(torch.zeros_like(point.outputs)) / 2)
    vector = problem.layout.noise(0)
    for _ in range(POWER_STEPS):
        nudge = 1e-4 / vector.norm()
        change = (problem.map.outputs(point.theta + nudge * vector) - point.outputs) * 1e4
        vector = problem.map.pull(point.theta, curvature * change) / problem.n
    largest = float(vector.norm())
    if not 0 < largest < math.inf:
        raise FitError("The outputs do not move with the starting weights. Initialise the model at random.")
    return 1 / largest
