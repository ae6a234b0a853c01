"""The classic losses of Tikhonov regularization, with smooth stand-ins for those that have corners.

A stand-in replaces each max(0, z) by `width * log(1 + exp(z / width))`. That is at most 0.7 widths too high,
at the corner, and a few widths away the two agree. The score needs the curvature that this gives.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.examples import Examples
from ..errors import InputError
from ..problem import families
from ..tensors import as_tensor
from .base import Pointwise, checked, counted_targets, shaped_like, spread_of

SPREAD_SHARE = 0.1  # the default width and epsilon, as a share of the targets' spread


class _OfResidual(Pointwise):
    def moments(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return output, torch.ones_like(output)


class Square(_OfResidual):
    """(f - y)^2, as `nn.MSELoss`."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square()

    def closed_form(self, target: Tensor) -> tuple[families.Family, Tensor] | None:
        return (families.Square(), target.reshape(len(target), -1).double()) if type(self) is Square else None


class HalfSquare(_OfResidual):
    """(f - y)^2 / 2. With one output, the strength is ridge regression's usual alpha."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square() / 2


class _OfMargin(Pointwise):
    """A function of y f, for labels -1 and 1. Labels 0 and 1 are read as -1 and 1."""

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return self.of_margin(output.where(target > 0, -output))

    def of_margin(self, margin: Tensor) -> Tensor:
        raise NotImplementedError

    def adapt(self, examples: Examples) -> None:
        labels = counted_targets(examples).unique().tolist()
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

    def closed_form(self, target: Tensor) -> tuple[families.Family, Tensor] | None:
        return (families.Logistic(), (target > 0).reshape(len(target), -1).double()) if type(self) is Logistic else None


class Exponential(_OfMargin):
    """exp(-y f)."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return (-margin).exp()


class SmoothHinge(_OfMargin):
    """max(0, 1 - y f), rounded over `width`. The margin of 1 sets the scale, whatever the data."""

    def __init__(self, width: float = 0.25, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.width = checked("width", width)

    def of_margin(self, margin: Tensor) -> Tensor:
        return _ramp(1 - margin, self.width)


class SmoothEpsilonInsensitive(_OfResidual):
    """max(0, |f - y| - epsilon), rounded over `width`.

    Each defaults to a tenth of the targets' `spread`, a robust standard deviation that every fit measures
    and stores. Until then, each call measures its own targets.
    """

    spread: Tensor

    def __init__(self, epsilon: float | None = None, width: float | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self._epsilon = epsilon if epsilon is None or epsilon == 0 else checked("epsilon", epsilon)
        self._width = width if width is None else checked("width", width)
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
            self.spread.fill_(spread_of(counted_targets(examples)))

    def _or_default(self, given: float | None, target: Tensor | None = None) -> float:
        if given is not None:
            return given
        stored = float(self.spread)
        return SPREAD_SHARE * (spread_of(target) if math.isnan(stored) and target is not None else stored)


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
        wrong = (output > 0) != (shaped_like(output, target) > 0)
    return float(wrong.double().mean())


def _ramp(values: Tensor, width: float) -> Tensor:
    return F.softplus(values, beta=1 / width, threshold=40)
