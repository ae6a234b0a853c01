"""What the losses share: a reduction, and checks of their targets and settings."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Examples
from ..errors import InputError
from ..problem.example_loss import DataShapedLoss

NORMAL_QUARTILE = 0.6745  # makes the median deviation of normal data its standard deviation


class Reduced(DataShapedLoss):
    """Gives the mean of its values, their sum or all of them, as the losses of `torch.nn` do."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
        self.reduction = reduction

    def reduced(self, values: Tensor) -> Tensor:
        return values if self.reduction == "none" else getattr(values, self.reduction)()

    def _apply(self, *args: Any, **kwargs: Any) -> "Reduced":
        """The buffers are settings that are read as Python numbers, so they stay on the CPU in float64."""
        buffers, self._buffers = self._buffers, {}
        super()._apply(*args, **kwargs)
        self._buffers = buffers
        return self


class Pointwise(Reduced):
    """One function of each output and its target."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.reduced(self.pointwise(output, shaped_like(output, target)))

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError


def spread_of(targets: Tensor) -> float:
    """The median deviation from each output's median; the mean deviation if most targets are equal."""
    targets = targets.detach().double().reshape(len(targets), -1)
    deviations = (targets - targets.sort(0).values[(len(targets) - 1) // 2]).abs()
    return float(deviations.median()) / NORMAL_QUARTILE or float(deviations.mean()) or 1.0


def counted_targets(examples: Examples) -> Tensor:
    if not isinstance(examples.sample.targets, Tensor):
        raise InputError("The losses of torchreg.losses need one tensor of targets.")
    parts = [batch.targets if batch.weights is None else batch.targets[batch.weights > 0] for batch in examples]
    targets = torch.cat(parts).double()
    if not len(targets):
        raise InputError("Every example has zero weight, so nothing can be fitted.")
    return targets


def shaped_like(output: Tensor, target: Tensor) -> Tensor:
    """(n,) against (n, 1) would broadcast to (n, n)."""
    if output.squeeze().shape != target.squeeze().shape:
        raise InputError(
            f"Outputs of shape {tuple(output.shape)} need one target each, not shape {tuple(target.shape)}."
        )
    return target.reshape(output.shape).to(output.dtype)


def checked(name: str, value: float) -> float:
    if not (isinstance(value, Real) and 0 < value < math.inf):
        raise InputError(f"{name} must be positive and finite; got {value!r}.")
    return float(value)
