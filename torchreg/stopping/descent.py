"""Gradient descent that stops at the step of least estimated risk, with no rows set aside."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .. import ranks
from ..data.batches import Batches, Unpack
from ..errors import FitError, InputError
from ..fitting import check_adaptive, prepare
from ..memory import checked_limit
from ..problem.build import bound_problem
from ..problem.example_loss import LossFunction
from ..problem.general import GeneralMap
from ..problem.links import canonical
from ..problem.problem import Problem
from ..result import Status
from ..tuning.scorers import summarise
from ..wrapped.guard import full_precision, modes_kept, undone_on_error
from ..wrapped.layout import Layout
from .runs import Runs, shadow_runs

# The risk varies with the logarithm of time, so the run goes on to a multiple of the best step so far.
PATIENCE, EXTRA_STEPS = 3, 100
FINISHED = 1e-7  # of the first gradient's length
BLOWN_UP = 1e6  # times the first loss
POWER_STEPS = 20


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
    if (
        (folds is not None and folds < 2)
        or max_steps < 1
        or not (learning_rate is None or 0 < learning_rate < math.inf)
    ):
        raise InputError("stop_early needs folds of 2 or more, max_steps of 1 or more and a positive learning_rate.")
    if ranks.count() > 1:
        raise InputError("stop_early needs all its rows in one process. Call it outside torch.distributed.")
    layout = Layout(model)
    check_adaptive(layout.model, own_loop=True)
    with full_precision(layout.device), modes_kept(model), undone_on_error(model):
        model.eval()
        batches = Batches(data, layout, unpack, sample_weight, groups)
        prepare(loss, batches)
        loss, link = canonical(loss, batches.sample_output)
        whole = batches.joined()
        problem = bound_problem(GeneralMap(layout, whole, link), loss, batches, whole, layout.read())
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
    return best_theta, Stopping(best, status, rate, *best_theta.new_tensor(curves).T)


def _safe_rate(problem: Problem) -> float:
    """1 over the largest eigenvalue of the mean loss's Gauss-Newton matrix, by power iteration."""
    point = problem.at(problem.start)
    # A robust loss is flat far from its targets, and bends more once the run has come near them.
    curvature = point.curvature.maximum(point.curvature_unit / 4)
    vector = problem.layout.noise(0)
    for _ in range(POWER_STEPS):
        nudge = 1e-4 / vector.norm()
        change = (problem.map.outputs(point.theta + nudge * vector) - point.outputs) * 1e4
        vector = problem.map.pull(point.theta, curvature * change) / problem.n
    largest = float(vector.norm())
    if not 0 < largest < math.inf:
        raise FitError("The outputs do not move with the starting weights. Initialise the model at random.")
    return 1 / largest
