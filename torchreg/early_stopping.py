"""Early stopping as a regularizer: the risk along a gradient-descent run, with no rows set aside.

Beside the run on all the data go shadow runs from the same start, each without one fold. All advance in one
batched pass. The shortcut residual / (1 - leverage) that serves a penalty does not hold for an unfinished run,
not even for least squares, so the runs are real and the estimate is exact cross-validation for any model.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap

from . import ranks
from .data.batches import Batches, Unpack
from .errors import FitError, InputError
from .fitting import check_adaptive, prepare
from .guard import full_precision, modes_kept, undone_on_error
from .layout import Layout
from .memory import default_limit, require
from .problem.build import bound_problem
from .problem.example_loss import LossFunction
from .problem.general import GeneralMap
from .problem.links import canonical
from .problem.problem import Problem
from .result import Status
from .tuning.folds import assign_folds
from .tuning.scorers import summarise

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
    folds: int = 20,
    sample_weight: Any = None,
    groups: Any = None,
    unpack: Unpack | None = None,
    memory_limit: int | None = None,
) -> Stopping:
    """Run full-batch gradient descent from the model's weights, and leave it at the step of least estimated risk.

    Args:
        learning_rate: On the mean loss. By default 1 over the largest curvature at the start.
        max_steps: If the risk is still falling there, the status is "not converged".
        folds: The number of shadow runs. As many as there are rows gives leave-one-out.

    The other arguments are those of `Regularized` and its `fit`.
    """
    if folds < 2 or max_steps < 1 or not (learning_rate is None or 0 < learning_rate < math.inf):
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
        runs = _Runs(problem, folds, memory_limit or default_limit(layout.device))
        theta, stopping = runs.descend(learning_rate or _safe_rate(problem), int(max_steps))
        layout.write(theta)
    return stopping


class _Runs:
    """Run k lacks fold k, and the last run has every row."""

    def __init__(self, problem: Problem, folds: int, limit: int) -> None:
        self.problem, start = problem, problem.at(problem.start)
        if not start.values.isfinite().all():
            raise FitError("The loss is not finite at the starting weights. Rescale the inputs or the weights.")
        self.fold_of = assign_folds(start, int(folds))
        self.count = int(self.fold_of.max()) + 2
        if self.count < 3:
            raise InputError("Early stopping takes at least two examples, or two groups if groups= is given.")
        # A model's activations are taken to be as many as the outputs of its layers.
        layers = sum(shape[0] for shape in problem.layout.shapes.values() if shape)
        needed = 8 * self.count * (4 * problem.layout.size + problem.n * (2 * layers + 8 * start.outputs.shape[1]))
        require(needed, limit, f"Gradient descent in {self.count} runs at once", "Lower folds=")
        self.rows = torch.arange(problem.n, device=start.theta.device)
        self.kept = self.fold_of != torch.arange(self.count, device=self.rows.device)[:, None]
        self.losses = problem.losses.rows(self.rows.repeat(self.count))

    def descend(self, rate: float, max_steps: int) -> tuple[Tensor, Stopping]:
        thetas = self.problem.start.repeat(self.count, 1)
        curves: list[list[float]] = []
        best, best_theta, status = 0, thetas[-1], Status.NOT_CONVERGED
        for step in range(max_steps + 1):
            values, gradients = self._losses_and_gradients(thetas)
            curves.append(summarise(values[self.fold_of, self.rows], values[-1].mean(), self.problem.groups))
            size, slope = float(values[-1].abs().mean()), float(gradients[-1].norm())
            if not step:
                first_size, first_slope = size, slope
            if not size <= BLOWN_UP * first_size:
                raise FitError(f"Gradient descent diverged at step {step}. Pass a learning_rate below {rate:.3g}.")
            if curves[step][0] < curves[best][0]:
                best, best_theta = step, thetas[-1]
            if step >= PATIENCE * best + EXTRA_STEPS or slope <= FINISHED * first_slope:
                status = Status.AT_ZERO if best == step else Status.CONVERGED if best else Status.AT_INFINITY
                break
            thetas = thetas - rate * gradients
        if status is Status.NOT_CONVERGED and best < 0.8 * max_steps:
            status = Status.CONVERGED if best else Status.AT_INFINITY
        return best_theta, Stopping(best, status, rate, *thetas.new_tensor(curves).T)

    def _losses_and_gradients(self, thetas: Tensor) -> tuple[Tensor, Tensor]:
        """Each run's loss on every row, and the gradient of the sum over its own rows, divided by n."""
        with torch.enable_grad():
            at = thetas.detach().requires_grad_()
            try:
                outputs = vmap(self.problem.map.outputs)(at)
            except RuntimeError:  # recurrent layers and sparse inputs
                outputs = torch.stack([self.problem.map.outputs(theta) for theta in at])
        flat = outputs.detach().flatten(0, 1)
        slopes = self.losses.gradient(flat).view_as(outputs).where(self.kept[:, :, None], 0) / self.problem.n
        return self.losses.values(flat).view(self.count, -1), torch.autograd.grad(outputs, at, slopes)[0]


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
