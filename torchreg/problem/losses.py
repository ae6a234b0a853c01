"""The loss bound to a data set's targets and weights, as a function of the (n, K) matrix of outputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..tensors import take_rows
from ..wrapped.layout import seeded_normal
from .columns import OfColumns
from .coupling import CoupledFamily, CoupledFunction, OnRows
from .example_loss import COUPLED, STAND_INS, DataShapedLoss, ExampleLoss, LossFunction
from .families import Autodiff, Family, Logistic, Poisson, Softmax, Square
from .function_loss import Parameters, tiled
from .links import PoissonOfLogRate

FAR = 1e4  # in losses: beyond every corner, yet near enough to place one to twelve digits
CORNERS = 12  # meetings of tangents; each halves the corners that lie between them


@dataclass(frozen=True)
class Losses:
    """`values(outputs).mean()` is the user's mean loss, with class and sample weights."""

    family: Family
    targets: Any
    weights: Tensor | None = None

    def values(self, outputs: Tensor) -> Tensor:
        values = self.family.values(outputs, self.targets)
        return values if self.weights is None else values * self.weights

    def gradient(self, outputs: Tensor) -> Tensor:
        return self._weighted(self.family.gradient(outputs, self.targets))

    def curvature(self, outputs: Tensor) -> Tensor:
        return self._weighted(self.family.curvature(outputs, self.targets))

    def hessian(self, outputs: Tensor) -> Tensor:
        return self._weighted(self.family.hessian(outputs, self.targets))

    def rows(self, rows: slice | Tensor) -> "Losses":
        return Losses(self.family, *take_rows((self.targets, self.weights), rows))

    def reweighted(self, factors: Tensor) -> "Losses":
        return replace(self, weights=factors if self.weights is None else factors * self.weights)

    def require_apart(self) -> None:
        """For methods that take the examples one by one."""
        if self.family.couples:
            raise InputError(COUPLED)

    def centred(self, outputs: Tensor) -> Tensor:
        """Without a common shift that the loss ignores, so that the outputs of different fits can be pooled."""
        return outputs

    def _weighted(self, derivative: Tensor) -> Tensor:
        if self.weights is None:
            return derivative
        return derivative * self.weights.view(-1, *[1] * (derivative.ndim - 1))


@dataclass(frozen=True)
class CoupledLosses(Losses):
    """A row of zero weight also leaves the values of the other rows. `curvature` only serves as a preconditioner."""

    family: CoupledFamily

    @cached_property
    def _bound(self) -> OnRows:
        return self.family.on_rows(self.targets, self.weights)

    def values(self, outputs: Tensor) -> Tensor:
        return self._bound.values(outputs)

    def gradient(self, outputs: Tensor) -> Tensor:
        return self._bound.gradient(outputs)

    def curvature(self, outputs: Tensor) -> Tensor:
        return self._bound.curvature(outputs)

    def centred(self, outputs: Tensor) -> Tensor:
        return outputs - self.family.ignores_shift * outputs.mean(0)


def bind_loss(
    loss: ExampleLoss, output: Any, targets: Any, weights: Tensor | None, n: int, parameters: Parameters | None = None
) -> Losses:
    """`output` is the model's float64 output on the first rows; `targets` and `weights` cover all n.

    The loss's own `parameters`, if they are given, are read from further columns of the outputs.
    """
    loss.check_range(output, targets)
    mass = loss.mass(output, targets)
    if mass is not None and (mass == 1).all():
        mass = None
    counted = mass if weights is None else weights if mass is None else weights * mass
    if counted is not None:
        if not counted.any():
            raise InputError("Every example has zero weight or an ignored label, so nothing can be fitted.")
        weights = (torch.ones_like(counted) if weights is None else weights) * (n / counted.sum())
    loss.check_variety(output, targets, None if counted is None else counted > 0)

    family, read = (None if parameters else _closed_form(loss, output, targets)) or (None, None)
    if family is not None:
        losses = (
            CoupledLosses(family, read, weights) if isinstance(family, CoupledFamily) else Losses(family, read, weights)
        )
        return losses if mass is None else losses.reweighted(mass)

    function = OfColumns(loss, output, parameters or {})
    if loss.own is not None and loss.may_couple:  # a few rows may not have shown it, if events are rare
        loss.own.examine(tiled(output, n), targets)
    if loss.couples:
        return CoupledLosses(CoupledFunction(function, tiled(function.sample, n), targets), targets, weights)
    sample_targets = take_rows(targets, slice(len(function.sample)))
    family = Autodiff(function, function.sample, sample_targets)
    family.one_minimum |= getattr(loss.function, "one_minimum", False)
    if loss.own is not None and _is_cornered(family, function.sample, sample_targets):
        raise InputError(f"The loss has no curvature in the model's output. {STAND_INS}")
    return Losses(family, targets, weights)


def best_constant(loss: LossFunction, targets: Any, offset: Tensor | None) -> Tensor | None:
    """Where intercepts should start. Under a log link, Newton's method needs a step for each factor e from there."""
    if isinstance(loss, nn.PoissonNLLLoss) and (loss.log_input or type(loss) is PoissonOfLogRate):
        constant: Tensor | None = targets.double().mean().log()
    else:
        constant = loss.constant(targets) if isinstance(loss, DataShapedLoss) else None
    return constant if constant is None or offset is None else constant - offset.mean(0)


def _closed_form(loss: ExampleLoss, output: Any, targets: Any) -> tuple[Family, Tensor] | None:
    function, kind = loss.function, type(loss.function)
    family: Family
    if isinstance(function, DataShapedLoss):
        return function.closed_form(loss.align(output, targets))
    if kind is nn.MSELoss:
        family = Square()
    elif kind is nn.BCEWithLogitsLoss and function.weight is None and function.pos_weight is None:
        family = Logistic()
    elif kind is nn.PoissonNLLLoss and function.log_input and not function.full:
        family = Poisson()
    elif kind is nn.CrossEntropyLoss and output.ndim == 2 and not function.label_smoothing:
        labels = loss.align(output, targets)[:, None]
        return (Softmax(), labels * (labels != function.ignore_index)) if loss.takes_labels(output, targets) else None
    else:
        return None
    return family, loss.align(output, targets).reshape(len(targets), -1)


def _is_cornered(family: Autodiff, sample: Tensor, targets: Any) -> bool:
    """Whether the slope changes without any curvature. A plainly linear loss is smooth: its model has the bend.

    Nearly every loss bends at the model's own outputs, which settles it. One that is straight there has no edge to its
    domain, and its corner, rounded or not, lies where the tangents from either side meet.
    """
    noise = seeded_normal(sample.shape, 0, sample.device)
    noise[:, sample.shape[1] - family.constants :] = 0

    def bends(at: Tensor) -> bool:
        return bool((family.products(at, targets, [noise])[0] * noise).nan_to_num().any())

    def tangent(position: Tensor) -> Tensor:
        """Its height at the sample and its slope along the noise, for each row."""
        at = sample + position[:, None] * noise
        slope = (family.gradient(at, targets) * noise).sum(1)
        return torch.stack([family.values(at, targets) - slope * position, slope])

    if bends(sample):
        return False
    reach = FAR * (1 + family.values(sample, targets).abs())
    low, high = tangent(-reach), tangent(reach)
    if not (low[1] - high[1]).nan_to_num().any():
        return False
    for _ in range(CORNERS):
        meeting = ((low[0] - high[0]) / (high[1] - low[1])).nan_to_num(0, 0, 0)
        if bends(sample + meeting[:, None] * noise):
            return False
        middle = tangent(meeting)
        low = middle.where(middle[1] != high[1], low)
    return True
