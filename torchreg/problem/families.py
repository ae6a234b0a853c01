"""Derivatives of the loss in the model's outputs: closed forms for the common losses, autodiff for the rest.

Outputs are (..., n, K) and values (..., n). `curvature` is the diagonal of `hessian`.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..wrapped.layout import seeded_normal
from .products import SHORT_ROW

WHOLE_HESSIAN = 16  # outputs up to which one pass finds the Hessian and its diagonal, which are wanted together


class Family:
    """A mean over outputs of one function each, unless `separable` is False."""

    separable = True
    couples = False  # whether an example's value depends on the other examples
    one_minimum = True  # whether an affine model's fit can be taken to end at the same place from any start
    constants = 0  # how many of the last outputs are the loss's own parameters

    def values(self, outputs: Tensor, targets: Any) -> Tensor:
        raise NotImplementedError

    def gradient(self, outputs: Tensor, targets: Any) -> Tensor:
        raise NotImplementedError

    def curvature(self, outputs: Tensor, targets: Any) -> Tensor:
        raise NotImplementedError

    def hessian(self, outputs: Tensor, targets: Any) -> Tensor:
        return torch.diag_embed(self.curvature(outputs, targets))


def _mean(values: Tensor) -> Tensor:
    return values.squeeze(-1) if values.shape[-1] == 1 else values.mean(-1)


def _share(slopes: Tensor) -> Tensor:
    return slopes if slopes.shape[-1] == 1 else slopes / slopes.shape[-1]


class Square(Family):
    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _mean((outputs - targets).square())

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets) * (2 / outputs.shape[-1])

    def curvature(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.full_like(outputs, 2 / outputs.shape[-1])


class Logistic(Family):
    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # With the sign folded in, a confident correct label keeps its tiny loss instead of rounding to 0.
        upper = targets.round()
        softplus = F.softplus(outputs * (1 - 2 * upper), threshold=40)
        return _mean(torch.addcmul(softplus, outputs, upper - targets))

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _share(outputs.sigmoid() - targets)

    def curvature(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _share(outputs.sigmoid() * (-outputs).sigmoid())


class Poisson(Family):
    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _mean(torch.addcmul(outputs.exp(), outputs, targets, value=-1))

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _share(outputs.exp() - targets)

    def curvature(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _share(outputs.exp())


class Tweedie(Family):
    """Half the deviance of targets whose variance is their mean to the `power`, from 1 (excluded) to 2.

    The outputs are log means.
    """

    def __init__(self, power: float) -> None:
        self.power = power

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _mean(self.pointwise(outputs, targets))

    def pointwise(self, outputs: Tensor, targets: Tensor) -> Tensor:
        (rising, falling), power = self._parts(outputs, targets), self.power
        if power == 2:
            return falling + outputs - targets.log() - 1
        return rising / (2 - power) + (falling - targets ** (2 - power) / (2 - power)) / (power - 1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _share(torch.sub(*self._parts(outputs, targets)))

    def curvature(self, outputs: Tensor, targets: Tensor) -> Tensor:
        rising, falling = self._parts(outputs, targets)
        return _share((2 - self.power) * rising + (self.power - 1) * falling)

    def _parts(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return ((2 - self.power) * outputs).exp(), targets * ((1 - self.power) * outputs).exp()


def _over_classes(function: Callable[[Tensor, int], Tensor], outputs: Tensor) -> Tensor:
    """A few classes are too short a row to vectorise over, so they go first: five times faster on a CPU."""
    if outputs.shape[-1] >= SHORT_ROW:
        return function(outputs, -1)
    values = function(outputs.mT, -2).mT
    return values.contiguous() if outputs.is_contiguous() else values


class Softmax(Family):
    """Cross-entropy with class indices of shape (n, 1)."""

    separable = False

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return -_over_classes(torch.log_softmax, outputs).gather(-1, targets.expand(*outputs.shape[:-1], 1)).squeeze(-1)

    def gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _over_classes(torch.softmax, outputs).scatter_add(-1, targets, outputs.new_full(targets.shape, -1.0))

    def curvature(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chance = _over_classes(torch.softmax, outputs)
        return chance * (1 - chance)

    def hessian(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chance = _over_classes(torch.softmax, outputs)
        return torch.diag_embed(chance) - chance[:, :, None] * chance[:, None, :]


class ColumnLoss(Protocol):
    constants: int

    def __call__(self, outputs: Tensor, targets: Any) -> Tensor: ...

    def total(self, outputs: Tensor, targets: Any) -> Tensor: ...


class Autodiff(Family):
    """Examples do not mix, so the gradient of the summed loss holds every example's own.

    Plain autograd does it, because the first `torch.func.grad` costs a second of imports.
    The results stay differentiable if `outputs` requires gradients.
    """

    def __init__(self, function: ColumnLoss, outputs: Tensor, targets: Any) -> None:
        """`outputs` and `targets` are a few rows, on which the coupling of outputs is probed."""
        self.function, self.constants = function, function.constants
        self.separable = outputs.shape[1] == 1
        self._latest: tuple[Tensor, int, Any, Tensor] | None = None
        if not self.separable and not self.constants:
            first, second = (seeded_normal(outputs.shape, seed, outputs.device) for seed in (0, 1))
            along_first, along_second = self.products(outputs, targets, [first, second])
            self.separable = torch.allclose(along_first * second, along_second * first, rtol=1e-7, atol=0)
        self.one_minimum = self.separable

    def values(self, outputs: Tensor, targets: Any) -> Tensor:
        if outputs.ndim == 3:
            return torch.stack([self.function(candidate, targets) for candidate in outputs])
        return self.function(outputs, targets)

    def gradient(self, outputs: Tensor, targets: Any) -> Tensor:
        with torch.enable_grad():
            at = self._leaf(outputs)
            return derivative(self.function.total(at, targets), at, outputs.requires_grad)

    def curvature(self, outputs: Tensor, targets: Any) -> Tensor:
        if self.separable:
            return self.products(outputs, targets, [torch.ones_like(outputs)])[0]
        if outputs.shape[1] <= WHOLE_HESSIAN:
            return self.hessian(outputs, targets).diagonal(dim1=1, dim2=2)
        units = torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)
        return torch.stack([self.products(outputs, targets, [unit])[0] @ unit for unit in units], 1)

    def hessian(self, outputs: Tensor, targets: Any) -> Tensor:
        latest = self._latest
        if latest and latest[0] is outputs and latest[1] == outputs._version and latest[2] is targets:
            return latest[3]
        units = torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)
        hessian = torch.stack(self.products(outputs, targets, list(units)), 1)
        if outputs.shape[1] <= WHOLE_HESSIAN and not outputs.requires_grad:
            self._latest = outputs, outputs._version, targets, hessian
        return hessian

    def products(self, outputs: Tensor, targets: Any, directions: list[Tensor]) -> list[Tensor]:
        """The Hessian times each direction."""
        with torch.enable_grad():
            at = self._leaf(outputs)
            gradient = derivative(self.function.total(at, targets), at, True)
            try:
                return [derivative((gradient * along).sum(), at, outputs.requires_grad) for along in directions]
            except RuntimeError as error:
                if "not implemented" not in str(error):
                    raise
                raise InputError(f"PyTorch has no second derivative of the loss: {error}. Write it out.") from error

    @staticmethod
    def _leaf(outputs: Tensor) -> Tensor:
        # Losses written with abs and clamp have wrong derivatives at exactly 0, where fits start.
        return (outputs + 1e-30).requires_grad_()


def derivative(value: Tensor, at: Tensor, differentiable: bool) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(at)
    return torch.autograd.grad(value, at, retain_graph=True, create_graph=differentiable, materialize_grads=True)[0]
