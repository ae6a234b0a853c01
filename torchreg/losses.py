"""The classic losses of Tikhonov regularization, with smooth stand-ins for those that have corners.

A stand-in replaces each max(0, z) by `width * log(1 + exp(z / width))`. That is at most 0.7 widths too high,
at the corner, and a few widths away the two agree. The score needs the curvature that this gives.
"""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .data.examples import Examples
from .errors import InputError
from .problem.example_loss import DataShapedLoss
from .tensors import as_tensor

__all__ = [
    "Exponential",
    "HalfSquare",
    "Logistic",
    "SmoothAbsolute",
    "SmoothEpsilonInsensitive",
    "SmoothHinge",
    "Square",
    "zero_one_error",
]

SPREAD_SHARE = 0.1  # the default width and epsilon, as a share of the targets' spread
NORMAL_QUARTILE = 0.6745  # makes the median deviation of normal data its standard deviation


class _Pointwise(DataShapedLoss):
    """One function of each output and its target, reduced as in `torch.nn`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise InputError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')
        self.reduction = reduction

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        values = self.pointwise(output, _shaped_like(output, target))
        return values if self.reduction == "none" else getattr(values, self.reduction)()

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def adapt(self, examples: Examples) -> None:
        pass


class Square(_Pointwise):
    """(f - y)^2, as `nn.MSELoss`."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square()


class HalfSquare(_Pointwise):
    """(f - y)^2 / 2. With one output, the strength is ridge regression's usual alpha."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square() / 2


class _OfMargin(_Pointwise):
    """A function of y f, for labels -1 and 1. Labels 0 and 1 are read as -1 and 1."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return self.of_margin(output.where(target > 0, -output))

    def of_margin(self, margin: Tensor) -> Tensor:
        raise NotImplementedError

    def adapt(self, examples: Examples) -> None:
        labels = _counted_targets(examples).unique().tolist()
        if labels in ([-1], [0], [1]):
            raise InputError("The targets hold only one class. A classifier needs examples of at least two.")
        if labels not in ([-1, 1], [0, 1]):
            found = ", ".join(f"{label:g}" for label in labels[:5]) + ", ..." * (len(labels) > 5)
            raise InputError(
                f"{type(self).__name__} needs labels -1 and 1, or 0 and 1, but found {found}. Recode the labels; "
                "for more than two classes, give one output and one column of labels to each."
            )


class Logistic(_OfMargin):
    """log(1 + exp(-y f))."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return _ramp(-margin, 1.0)


class Exponential(_OfMargin):
    """exp(-y f)."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return (-margin).exp()


class SmoothHinge(_OfMargin):
    """max(0, 1 - y f), rounded over `width`. The margin of 1 sets the scale, whatever the data."""

    def __init__(self, width: float = 0.25, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.width = _checked("width", width)

    def of_margin(self, margin: Tensor) -> Tensor:
        return _ramp(1 - margin, self.width)


class SmoothEpsilonInsensitive(_Pointwise):
    """max(0, |f - y| - epsilon), rounded over `width`.

    Each defaults to a tenth of the targets' `spread`, a robust standard deviation that every fit measures
    and stores. Until then, each call measures its own targets.
    """

    spread: Tensor

    def __init__(self, epsilon: float | None = None, width: float | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self._epsilon = epsilon if epsilon is None or epsilon == 0 else _checked("epsilon", epsilon)
        self._width = width if width is None else _checked("width", width)
        self.register_buffer("spread", torch.full((), math.nan, dtype=torch.float64, device="cpu"))

    @property
    def epsilon(self) -> float:
        return self._or_default(self._epsilon)

    @property
    def width(self) -> float:
        return self._or_default(self._width)

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        epsilon, width = self._or_default(self._epsilon, target), self._or_default(self._width, target)
        residual = output - target
        return _ramp(residual - epsilon, width) + _ramp(-residual - epsilon, width)

    def adapt(self, examples: Examples) -> None:
        if self._epsilon is None or self._width is None:
            self.spread.fill_(_spread(_counted_targets(examples)))

    def _or_default(self, given: float | None, target: Tensor | None = None) -> float:
        if given is not None:
            return given
        stored = float(self.spread)
        return SPREAD_SHARE * (_spread(target) if math.isnan(stored) and target is not None else stored)


class SmoothAbsolute(SmoothEpsilonInsensitive):
    """|f - y|, rounded over `width`, which defaults to a tenth of the targets' spread."""

    def __init__(self, width: float | None = None, reduction: str = "mean") -> None:
        super().__init__(0.0, width, reduction)


def zero_one_error(output: Any, target: Any) -> float:
    """The share of wrong labels: by the sign of each output, or by the largest if the targets are class indices.

    It is flat almost everywhere, so it is a metric to report and no loss to fit.
    """
    output = as_tensor(output)
    target = as_tensor(target).to(output.device)
    if output.ndim == 2 and output.shape[1] > 1 and target.numel() == len(output):
        wrong = output.argmax(1) != target.reshape(-1)
    else:
        wrong = (output > 0) != (_shaped_like(output, target) > 0)
    return float(wrong.double().mean())


def _ramp(values: Tensor, width: float) -> Tensor:
    return F.softplus(values, beta=1 / width, threshold=40)


def _spread(targets: Tensor) -> float:
    """The median deviation from each output's median; the mean deviation if most targets are equal."""
    targets = targets.detach().double().reshape(len(targets), -1)
    deviations = (targets - targets.median(0).values).abs()
    return float(deviations.median()) / NORMAL_QUARTILE or float(deviations.mean()) or 1.0


def _counted_targets(examples: Examples) -> Tensor:
    if not isinstance(examples.sample.targets, Tensor):
        raise InputError("The losses of torchreg.losses need one tensor of targets.")
    parts = [batch.targets if batch.weights is None else batch.targets[batch.weights > 0] for batch in examples]
    targets = torch.cat(parts).double()
    if not len(targets):
        raise InputError("Every example has zero weight, so nothing can be fitted.")
    return targets


def _shaped_like(output: Tensor, target: Tensor) -> Tensor:
    """(n,) against (n, 1) would broadcast to (n, n)."""
    if output.squeeze().shape != target.squeeze().shape:
        raise InputError(
            f"Outputs of shape {tuple(output.shape)} need one target each, not shape {tuple(target.shape)}."
        )
    return target.reshape(output.shape).to(output.dtype)


def _checked(name: str, value: float) -> float:
    if not (isinstance(value, Real) and 0 < value < math.inf):
        raise InputError(f"{name} must be positive and finite; got {value!r}.")
    return float(value)
