"""The loss bound to a data set's targets and weights, as a function of the (n, K) matrix of outputs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..tensors import flatten_outputs, take_rows, unflatten_outputs
from ..wrapped.layout import seeded_normal
from .example_loss import STAND_INS, ExampleLoss
from .families import Autodiff, Family, Logistic, Poisson, Softmax, Square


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

    def _weighted(self, derivative: Tensor) -> Tensor:
        if self.weights is None:
            return derivative
        return derivative * self.weights.view(-1, *[1] * (derivative.ndim - 1))


def bind_loss(loss: ExampleLoss, output: Any, targets: Any, weights: Tensor | None, n: int) -> Losses:
    """`output` is the model's float64 output on the first rows; `targets` and `weights` cover all n."""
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

    family = _closed_form(loss, output, targets)
    if isinstance(family, Softmax):
        labels = loss.align(output, targets)[:, None]
        losses = Losses(family, labels * (labels != loss.function.ignore_index), weights)
        return losses if mass is None else losses.reweighted(mass)
    if family is not None:
        return Losses(family, loss.align(output, targets).reshape(n, -1), weights)

    def function(outputs: Tensor, targets: Any) -> Tensor:
        return loss(unflatten_outputs(outputs, output), targets)

    sample = flatten_outputs(output)
    sample_targets = take_rows(targets, slice(len(sample)))
    losses = Losses(Autodiff(function, sample, sample_targets), targets, weights)
    if not hasattr(loss.function, "reduction"):
        try:
            cornered = _is_cornered(losses.rows(slice(len(sample))), sample)
        except (RuntimeError, ValueError):  # it refuses some outputs, as no piecewise linear loss does
            cornered = False
        if cornered:
            raise InputError(f"The loss has no curvature in the model's output. {STAND_INS}")
    return losses


def _closed_form(loss: ExampleLoss, output: Any, targets: Any) -> Family | None:
    function, kind = loss.function, type(loss.function)
    if kind is nn.MSELoss:
        return Square()
    if kind is nn.BCEWithLogitsLoss and function.weight is None and function.pos_weight is None:
        return Logistic()
    if kind is nn.PoissonNLLLoss and function.log_input and not function.full:
        return Poisson()
    if kind is nn.CrossEntropyLoss and output.ndim == 2 and not function.label_smoothing:
        return Softmax() if loss.takes_labels(output, targets) else None
    return None


def _is_cornered(losses: Losses, sample: Tensor) -> bool:
    """Whether the slope changes without any curvature. A plainly linear loss is smooth: its model has the bend."""
    noise = seeded_normal(sample.shape, 0, sample.device)
    centres = [sample, torch.zeros_like(sample)]
    if isinstance(losses.targets, Tensor) and losses.targets.numel() == sample.numel():
        centres.append(losses.targets.reshape(sample.shape).double())
    family, targets = losses.family, losses.targets
    for scale in (1, 1e-2, 1e-5, 1e2):
        if any(family.curvature(centre + scale * noise, targets).nan_to_num().any() for centre in centres):
            return False
    # A narrow rounded corner can slip between those probes, but not past bisection on the slope.
    low, high = sample - 1e9 * noise, sample + 1e9 * noise
    start = family.gradient(low, targets)
    if start.equal(family.gradient(high, targets)):
        return False
    for _ in range(90):
        middle = (low + high) / 2
        if family.curvature(middle, targets).nan_to_num().any():
            return False
        unchanged = (family.gradient(middle, targets) == start).all(1, keepdim=True)
        low, high = middle.where(unchanged, low), high.where(unchanged, middle)
    return True
