"""A gradient-descent run on all the data, beside shadow runs from the same start that each lack one fold.

The shortcut residual / (1 - leverage) that serves a penalty does not hold for an unfinished run, not even for
least squares. So the runs are real, and the estimate is exact cross-validation for any model.
"""

import torch
from torch import Tensor
from torch.func import vmap

from ..errors import FitError, InputError
from ..memory import require
from ..problem.general import GeneralMap
from ..problem.probes import is_affine
from ..problem.problem import Point, Problem
from ..tuning.folds import assign_folds

FOLDS = 20


class Runs:
    """Row k of `positions` is the run without fold k, and the last is the run on every row."""

    def __init__(self, start: Point, fold_of: Tensor) -> None:
        self.problem, self.fold_of, self.count = start.problem, fold_of, int(fold_of.max()) + 2
        if self.count < 3:
            raise InputError("Early stopping takes at least two examples, or two groups if groups= is given.")
        self.positions = start.theta[None]

    def theta(self) -> Tensor:
        """The parameters of the run on every row."""
        return self.positions[-1]

    def measure(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's loss in the run without it and in the full run, and every run's gradient, divided by n."""
        raise NotImplementedError


def shadow_runs(problem: Problem, folds: int | None, limit: int) -> Runs:
    start = problem.at(problem.start)
    if not start.values.isfinite().all():
        raise FitError("The loss is not finite at the starting weights. Rescale the inputs or the weights.")
    if folds is None and 48 * start.outputs.numel() * len(start.theta) <= limit and _is_least_squares(start):
        rows = torch.arange(problem.n, device=start.theta.device)
        return LeastSquaresRuns(start, rows if problem.groups is None else problem.groups)
    return BatchedRuns(start, assign_folds(start, int(folds or FOLDS)), limit)


def _is_least_squares(start: Point) -> bool:
    problem = start.problem
    far = (problem.losses.curvature(start.outputs + shift) for shift in (-1e6, 1e6))
    quadratic = problem.losses.family.separable and all(each.equal(start.curvature) for each in far)
    return quadratic and isinstance(problem.map, GeneralMap) and is_affine(problem.map, problem.layout)


class BatchedRuns(Runs):
    """Any model and loss: all runs advance in one batched pass."""

    def __init__(self, start: Point, fold_of: Tensor, limit: int) -> None:
        super().__init__(start, fold_of)
        problem = start.problem
        # A model's activations are taken to be as many as the outputs of its layers.
        layers = sum(shape[0] for shape in problem.layout.shapes.values() if shape)
        needed = 8 * self.count * (4 * problem.layout.size + problem.n * (2 * layers + 8 * start.outputs.shape[1]))
        require(needed, limit, f"Gradient descent in {self.count} runs at once", "Lower folds=")
        self.rows = torch.arange(problem.n, device=start.theta.device)
        self.kept = self.fold_of != torch.arange(self.count, device=self.rows.device)[:, None]
        self.losses = problem.losses.rows(self.rows.repeat(self.count))
        self.positions = start.theta.repeat(self.count, 1)

    def measure(self) -> tuple[Tensor, Tensor, Tensor]:
        with torch.enable_grad():
            at = self.positions.detach().requires_grad_()
            try:
                outputs = vmap(self.problem.map.outputs)(at)
            except RuntimeError:  # recurrent layers and sparse inputs
                outputs = torch.stack([self.problem.map.outputs(theta) for theta in at])
        flat = outputs.detach().flatten(0, 1)
        slopes = self.losses.gradient(flat).view_as(outputs).where(self.kept[:, :, None], 0) / self.problem.n
        values = self.losses.values(flat).view(self.count, -1)
        return values[self.fold_of, self.rows], values[-1], torch.autograd.grad(outputs, at, slopes)[0]


class LeastSquaresRuns(Runs):
    """In the Hessian's eigenbasis the full gradient costs O(p) and a row's part of it O(p).

    So a step of all n leave-one-out runs costs about as much as a step of one ordinary run.
    """

    def __init__(self, start: Point, fold_of: Tensor) -> None:
        super().__init__(start, fold_of)
        assert isinstance(start.problem.map, GeneralMap)
        jacobian = start.problem.map.design(start.theta).jacobian
        weighted = (start.curvature.sqrt()[:, :, None] * jacobian).flatten(0, 1)
        _, singular, self.basis = torch.linalg.svd(weighted, full_matrices=False)
        self.start, self.turned, self.curvatures = start, jacobian @ self.basis.T, singular.square()
        self.first_gradient = start.gradient.flatten() @ self.turned.flatten(0, 1)
        self.positions = singular.new_zeros(self.count, len(singular))

    def theta(self) -> Tensor:
        return self.start.theta + self.positions[-1] @ self.basis

    def measure(self) -> tuple[Tensor, Tensor, Tensor]:
        losses = self.problem.losses
        left_out = self.start.outputs + (self.turned * self.positions[self.fold_of, None]).sum(2)
        gradients = torch.addcmul(self.first_gradient, self.curvatures, self.positions)
        gradients.index_add_(0, self.fold_of, (losses.gradient(left_out)[:, :, None] * self.turned).sum(1), alpha=-1)
        training = losses.values(self.start.outputs + self.turned @ self.positions[-1])
        return losses.values(left_out), training, gradients / self.problem.n
