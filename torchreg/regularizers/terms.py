"""A penalty at a given strength, as a function of the flat parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor
from torch.func import grad, jacrev

from ..wrapped.layout import seeded_normal
from .hessian import Coupling, PenaltyHessian

DIRECTIONS_PER_PASS = 64
DIAGONAL_PROBES = 4


class PenaltyTerm:
    """sum_j strength_j r_j(theta): the penalty that is added to the summed loss."""

    quadratic = False
    reads_data = False  # whether leaving an example out changes it

    def value(self, theta: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, theta: Tensor) -> Tensor:
        raise NotImplementedError

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        raise NotImplementedError

    @property
    def dense(self) -> bool:
        """Whether `hessian` forms a p x p matrix."""
        return False

    def diagonal(self, theta: Tensor) -> Tensor:
        """The Hessian's diagonal, or an estimate of it that costs O(p) memory."""
        return self.hessian(theta).diagonal()

    def low_rank_part(self, theta: Tensor) -> Tensor:
        """(p, k): a few columns U, for a Hessian that is close to `diagonal` + U U^T."""
        return theta.new_zeros(len(theta), 0)

    def example_gradients(self, theta: Tensor) -> Tensor:
        """If it `reads_data`: (n, p), how much of the gradient goes when each example is left out."""
        raise NotImplementedError

    def on_rows(self, kept: Tensor) -> "PenaltyTerm":
        """The term on the training examples marked 1 in `kept`."""
        return self


@dataclass(frozen=True)
class Quadratic(PenaltyTerm):
    """(theta - center)^T matrix (theta - center) / 2."""

    matrix: PenaltyHessian
    center: Tensor | None = None
    quadratic = True

    def value(self, theta: Tensor) -> Tensor:
        offset = theta if self.center is None else theta - self.center
        return offset @ (self.matrix @ offset) / 2

    def gradient(self, theta: Tensor) -> Tensor:
        return self.matrix @ (theta if self.center is None else theta - self.center)

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        return self.matrix


@dataclass(frozen=True)
class Linear(PenaltyTerm):
    """slope . (theta - origin)."""

    slope: Tensor
    origin: Tensor
    quadratic = True

    def value(self, theta: Tensor) -> Tensor:
        return self.slope @ (theta - self.origin)

    def gradient(self, theta: Tensor) -> Tensor:
        return self.slope

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        return PenaltyHessian(torch.zeros_like(theta))


class Differentiated(PenaltyTerm):
    """Any smooth function. `separable` promises a diagonal Hessian."""

    def __init__(self, function: Callable[[Tensor], Tensor], separable: bool = False) -> None:
        self.function, self.separable = function, separable

    def value(self, theta: Tensor) -> Tensor:
        return self.function(theta)

    def gradient(self, theta: Tensor) -> Tensor:
        with torch.enable_grad():
            at = theta.detach().requires_grad_()
            return torch.autograd.grad(self.function(at), at)[0]

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        if self.separable:
            return PenaltyHessian(self.product(theta, torch.ones_like(theta)))
        matrix = jacrev(grad(self.function), chunk_size=DIRECTIONS_PER_PASS)(theta)
        everything = torch.arange(len(theta), device=theta.device)[None]
        return PenaltyHessian(torch.zeros_like(theta), (Coupling(everything, matrix),))

    @property
    def dense(self) -> bool:
        return not self.separable

    def diagonal(self, theta: Tensor) -> Tensor:
        if self.separable:
            return self.hessian(theta).base
        # Row norms of the Hessian from sign probes: positive, and at least the diagonal on average.
        signs = seeded_normal((DIAGONAL_PROBES, len(theta)), 0, theta.device).sign()
        return torch.stack([self.product(theta, sign) for sign in signs]).square().mean(0).sqrt()

    def product(self, theta: Tensor, direction: Tensor) -> Tensor:
        """The Hessian times `direction`."""
        with torch.enable_grad():
            at = theta.detach().requires_grad_()
            gradient = torch.autograd.grad(self.function(at), at, create_graph=True)[0]
            if not gradient.requires_grad:
                return torch.zeros_like(theta)
            return torch.autograd.grad(gradient, at, direction, materialize_grads=True)[0]


class Sum(PenaltyTerm):
    def __init__(self, parts: Sequence[PenaltyTerm]) -> None:
        self.parts = parts
        self.quadratic = all(part.quadratic for part in parts)
        self.reads_data = any(part.reads_data for part in parts)

    def value(self, theta: Tensor) -> Tensor:
        return reduce(add, (part.value(theta) for part in self.parts))

    def gradient(self, theta: Tensor) -> Tensor:
        return reduce(add, (part.gradient(theta) for part in self.parts))

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        return reduce(add, (part.hessian(theta) for part in self.parts))

    @property
    def dense(self) -> bool:
        return any(part.dense for part in self.parts)

    def diagonal(self, theta: Tensor) -> Tensor:
        return reduce(add, (part.diagonal(theta) for part in self.parts))

    def low_rank_part(self, theta: Tensor) -> Tensor:
        return torch.cat([part.low_rank_part(theta) for part in self.parts], 1)

    def example_gradients(self, theta: Tensor) -> Tensor:
        return reduce(add, (part.example_gradients(theta) for part in self.parts if part.reads_data))

    def on_rows(self, kept: Tensor) -> PenaltyTerm:
        return Sum([part.on_rows(kept) for part in self.parts])
