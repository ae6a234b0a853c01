"""A model on a data set, and a point in its parameter space."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from torch import Tensor

from ..wrapped.layout import Layout
from .designs import Design
from .families import Autodiff, Square
from .losses import Losses


class OutputMap(Protocol):
    """The (n, K) outputs as a function of the flat float64 parameters."""

    @property
    def affine(self) -> bool: ...

    def outputs(self, theta: Tensor) -> Tensor: ...

    def design(self, theta: Tensor) -> Design:
        """The Jacobian at `theta`."""

    def pull(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """J^T u, without forming J."""

    def model_curvature(self, theta: Tensor, gradient: Tensor) -> Tensor | None:
        """sum_i u_i . f_i'', the part of the Hessian that Gauss-Newton leaves out; None if it is zero."""

    def to_model(self, theta: Tensor) -> Tensor:
        """The model's own parameters, if the map works in other coordinates."""


@dataclass(frozen=True)
class Problem:
    layout: Layout
    map: OutputMap
    losses: Losses
    n: int
    start: Tensor
    groups: Tensor | None = None  # ids from 0 up

    @property
    def path(self) -> str:
        return "affine" if self.map.affine else "general"

    @property
    def is_least_squares(self) -> bool:
        return self.map.affine and isinstance(self.losses.family, Square)

    def at(self, theta: Tensor) -> "Point":
        return Point(self, theta, self.map.outputs(theta))

    def reweighted(self, factors: Tensor) -> "Problem":
        return replace(self, losses=self.losses.reweighted(factors))


class Point:
    """Parameters with their outputs. Derivatives are taken when they are first read."""

    def __init__(self, problem: Problem, theta: Tensor, outputs: Tensor) -> None:
        self.problem, self.theta, self.outputs = problem, theta, outputs

    @cached_property
    def values(self) -> Tensor:
        return self.problem.losses.values(self.outputs)

    @cached_property
    def gradient(self) -> Tensor:
        """u: the loss's gradient in each example's outputs."""
        return self.problem.losses.gradient(self.outputs)

    @cached_property
    def curvature(self) -> Tensor:
        """The diagonal of W, the loss's Hessian in each example's outputs, kept positive."""
        losses = self.problem.losses
        curvature = losses.curvature(self.outputs)
        if not isinstance(losses.family, Autodiff):
            return curvature
        # A robust loss is flat or concave far from its target, where a Newton step would have no length.
        floor = 1e-6 * self.curvature_unit
        return curvature.maximum(floor if losses.weights is None else floor * losses.weights[:, None])

    @cached_property
    def curvature_unit(self) -> Tensor:
        """The curvature of a parabola with the losses' typical value and slope."""
        return (self.gradient.square().mean() / self.values.abs().mean()).nan_to_num(1.0, 1.0)

    @cached_property
    def moved_curvature(self) -> Tensor:
        """`curvature` at other outputs, which shows what it depends on."""
        return self.problem.losses.curvature(self.outputs + 1 + self.outputs.new_ones(self.outputs.shape[1]).cumsum(0))

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether the loss is a quadratic function of the parameters."""
        problem = self.problem
        if not isinstance(problem.losses.family, Autodiff):
            return problem.is_least_squares
        return problem.map.affine and problem.losses.family.separable and self.moved_curvature.equal(self.curvature)

    @property
    def is_flat(self) -> bool:
        """Whether the loss is linear in the outputs here, so that Gauss-Newton would see no curvature at all."""
        return isinstance(self.problem.losses.family, Autodiff) and bool(
            self.curvature.mean() < 1e-3 * self.curvature_unit
        )

    @cached_property
    def hessian(self) -> Tensor:
        """W as designs take it: (n, K) if the loss is separable, else (n, K, K)."""
        losses = self.problem.losses
        if losses.family.separable:
            return self.curvature
        hessian = losses.hessian(self.outputs)
        if isinstance(losses.family, Autodiff):
            raised = self.curvature - hessian.diagonal(dim1=1, dim2=2)
            raised[:, raised.shape[1] - losses.family.constants :] = 0  # only their sum over all rows must be positive
            hessian = hessian + raised.diag_embed()
        return hessian

    @cached_property
    def design(self) -> Design:
        return self.problem.map.design(self.theta)

    @cached_property
    def diagonal(self) -> Tensor:
        """Of J^T W J."""
        return self.design.diagonal(self.curvature)

    def shifted(self, shifts: Tensor) -> "Point":
        """Other outputs for the same parameters. If they leave the loss's domain, as a probability can, they are
        held to the range of the present ones."""
        point = Point(self.problem, self.theta, self.outputs + shifts)
        if not isinstance(self.problem.losses.family, Autodiff):
            return point
        with suppress(RuntimeError, ValueError):
            if not point.values.isnan().any():
                return point
        return Point(self.problem, self.theta, point.outputs.clamp(*self.outputs.aminmax(dim=0)))

    def stepped(self, step: Tensor, change: Tensor | None = None) -> "Point":
        """The point at `theta + step`. An affine model adds `change`, J step, to the outputs."""
        if not self.problem.map.affine:
            return self.problem.at(self.theta + step)
        change = self.design.apply(step) if change is None else change
        return Point(self.problem, self.theta + step, self.outputs + change)
