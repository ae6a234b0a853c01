"""Least squares on shared features, for which nothing as large as rows x outputs has to be made."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from .affine import AffineMap
from .designs import SharedDesign
from .problem import Point, Problem


class Origin(Point):
    """The start, whose parameters are too small to move an output. The outputs' common curvature is held once."""

    design: SharedDesign
    is_quadratic = True

    def __init__(self, problem: Problem, design: SharedDesign, offset: Tensor | None) -> None:
        theta, targets, weights = problem.start, problem.losses.targets, problem.losses.weights
        super().__init__(problem, theta, theta.new_zeros(()).expand_as(targets) if offset is None else offset)
        self.design, self.targets = design, targets if offset is None else targets - offset
        share = 2 / targets.shape[1]
        self.weights = theta.new_full((problem.n,), share) if weights is None else share * weights
        self.curvature = self.moved_curvature = self.weights[:, None].expand_as(targets)

    @classmethod
    def of(cls, problem: Problem) -> "Origin | None":
        if not (problem.is_least_squares and isinstance(problem.map, AffineMap)):
            return None
        design = problem.map.jacobian
        if not isinstance(design, SharedDesign) or design.index.numel() != design.size or problem.start.norm() > 1e-15:
            return None
        return cls(problem, design, problem.map.offset)

    @cached_property
    def values(self) -> Tensor:
        return torch.linalg.vector_norm(self.targets, dim=1).square() * self.weights / 2

    @cached_property
    def loads(self) -> Tensor:
        """(D,): the diagonal of X^T W X."""
        return self.design.features.squares(self.weights[:, None])[:, 0]

    @cached_property
    def diagonal(self) -> Tensor:
        return torch.empty_like(self.theta).index_put_((self.design.index,), self.loads)


class Deferred(Point):
    """A point of the same problem, whose parameters and outputs are only made if they are read."""

    is_quadratic = True

    def __init__(self, origin: Origin, theta: Callable[[], Tensor], residuals: Callable[[], Tensor]) -> None:
        self.problem, self._theta, self._residuals = origin.problem, theta, residuals
        self.design, self.curvature = origin.design, origin.curvature

    @cached_property
    def theta(self) -> Tensor:  # type: ignore[override]
        return self._theta()

    @cached_property
    def outputs(self) -> Tensor:  # type: ignore[override]
        return self.problem.losses.targets - self._residuals()
