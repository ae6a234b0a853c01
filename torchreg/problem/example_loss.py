"""Any loss as a function that gives one value per example."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.examples import Examples
from ..errors import InputError
from ..tensors import leaves, to_dtype
from .domain import refuse_targets
from .families import Family
from .function_loss import FunctionLoss, Parameters, called

LossFunction = Callable[..., Tensor]

_MODULE_OF_FUNCTION: dict[Any, type[nn.Module]] = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.huber_loss: nn.HuberLoss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.soft_margin_loss: nn.SoftMarginLoss,
}
_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_BINARY = (nn.BCEWithLogitsLoss, nn.BCELoss)
_ALWAYS_RUN = (nn.MSELoss, nn.BCEWithLogitsLoss, nn.CrossEntropyLoss, nn.PoissonNLLLoss)  # without weights
STAND_INS = "Use a smooth stand-in from torchreg.losses: SmoothAbsolute, SmoothHinge or SmoothEpsilonInsensitive."
COUPLED = (
    "The loss couples the examples: the value for one depends on the others. Such a loss needs the exact fits of "
    'fit, with method="auto" or "fixed". For a network, freeze all but the last layer.'
)
_STAND_IN_OF: dict[Any, str] = {
    nn.L1Loss: "SmoothAbsolute",
    nn.HingeEmbeddingLoss: "SmoothHinge",
    nn.MarginRankingLoss: "SmoothHinge",
    nn.MultiMarginLoss: "SmoothHinge",
    nn.MultiLabelMarginLoss: "SmoothHinge",
}


class DataShapedLoss(nn.Module):
    """A loss that reads the targets before a fit. What it learns lies in buffers, which the wrapper saves."""

    couples = False  # whether an example's value depends on the other examples
    one_minimum = False  # True promises it, of a loss whose outputs or parameters interact

    def adapt(self, examples: Examples) -> None:
        """Check the targets as a whole, and take settings from them."""

    def outside(self, target: Any) -> tuple[Tensor, Tensor, str] | None:
        """If some targets are not allowed: a mask of those, the values that it marks, and what is allowed."""

    def closed_form(self, target: Any) -> tuple[Family, Tensor] | None:
        """Its derivatives, if they are written out, and the (n, ...) targets as those read them."""

    def constant(self, target: Any) -> Tensor | None:
        """The best output for all examples alike, if it may lie far from 0."""

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor] | None:
        """For regression: the targets' predicted mean, and their standard deviation up to a common factor."""


def as_module(loss: Any) -> Any:
    """The `torch.nn` loss that a function of `torch.nn.functional` stands for; any other loss as it is."""
    return _MODULE_OF_FUNCTION[loss]() if isinstance(loss, Hashable) and loss in _MODULE_OF_FUNCTION else loss


def is_built_in(loss: Any) -> bool:
    """Whether it is, or derives from, a loss of `torch.nn` or of `torchreg.losses`, whose conventions are known."""
    return isinstance(loss, DataShapedLoss) or any(
        kind.__module__ == nn.MSELoss.__module__ and not kind.__name__.startswith("_") for kind in type(loss).__mro__
    )


class ExampleLoss:
    """`self(output, target).sum() / self.mass(output, target).sum()` is the loss with mean reduction.

    The mass is 1 per example, except under class weights and `ignore_index`.
    """

    def __init__(self, loss: LossFunction, output: Any, target: Any, may_couple: bool = False) -> None:
        """`output` and `target` are a few rows, on which the loss is tried."""
        if isinstance(loss, type) or not callable(loss):
            raise InputError(f"The loss must be an instance, such as nn.MSELoss(), or a function; got {loss!r}.")
        loss = as_module(loss)
        kind = nn.L1Loss if isinstance(loss, nn.SmoothL1Loss) and not loss.beta else type(loss)
        if stand_in := _STAND_IN_OF.get(kind):
            raise InputError(f"This loss has no curvature. Use its smooth stand-in, torchreg.losses.{stand_in}.")
        self.function: Any = loss
        self.may_couple = may_couple
        self._sums_outputs = getattr(loss, "reduction", None) == "batchmean"
        self._by_dtype: dict[torch.dtype, Any] = {}
        self.own = None if is_built_in(loss) else FunctionLoss(loss, output, target)
        if self.couples and not may_couple:
            raise InputError(COUPLED)
        if self.own is not None:
            return
        if isinstance(output, Tensor) and (isinstance(target, Tensor) or self.couples):
            self.check_range(output, target)
            self._check_settings(output, target)
        elif not isinstance(loss, nn.GaussianNLLLoss):
            raise InputError(
                f"{type(loss).__name__} needs one output tensor and one target tensor, but got "
                f"{type(output).__name__} and {type(target).__name__}. Write the loss as a function of both."
            )

    @property
    def couples(self) -> bool:
        """Whether an example's value depends on the other examples."""
        return getattr(self.own or self.function, "couples", False)

    def __call__(self, output: Any, target: Any, parameters: Parameters | None = None) -> Tensor:
        """`parameters` stand in for the loss's own."""
        if self.own is not None:
            return self.own(output, target, parameters)
        target = self.align(output, target)
        if isinstance(output, Tensor):
            values = called(self._unreduced(output), parameters, output, target)
        else:  # GaussianNLLLoss, of a model that gives (mean, variance)
            values = self._unreduced(output[0])(output[0], target.reshape(output[0].shape), *output[1:])
        values = values.reshape(len(values), -1)
        return values.sum(1) if self._sums_outputs else values.mean(1)

    def mean(self, output: Any, target: Any, parameters: Parameters | None = None) -> Tensor:
        """`self(output, target).mean()`, in one call of a function that takes the mean itself."""
        return self.own.mean(output, target, parameters) if self.own else self(output, target, parameters).mean()

    def mass(self, output: Any, target: Any) -> Tensor | None:
        """Each example's part of the mean's denominator; None if that is 1 for all."""
        if not self.takes_labels(output, target):
            return None
        labels = self.align(output, target)
        counted = labels != self.function.ignore_index
        mass = counted.to(output.dtype)
        if self.function.weight is not None:
            mass = mass * self.function.weight.to(output)[labels * counted]
        return mass.reshape(len(mass), -1).mean(1)

    def takes_labels(self, output: Any, target: Any) -> bool:
        """Whether the targets are class indices."""
        return isinstance(self.function, _OVER_CLASSES) and target.shape[1:] != output.shape[1:]

    def align(self, output: Any, target: Any) -> Any:
        """The target in the dtype and shape that the loss needs."""
        first = leaves(output)[0]
        if self.own is not None:
            return self.own.align(output, target)
        if isinstance(self.function, DataShapedLoss):  # which shapes its targets itself
            return to_dtype(target, first.dtype)
        labels = self.takes_labels(output, target)
        shape = (first.shape[:1] + first.shape[2:]) if labels else first.shape
        if [size for size in target.shape[1:] if size != 1] != [size for size in shape[1:] if size != 1]:
            raise InputError(
                f"The model gives outputs of shape {tuple(first.shape[1:])} per example, for which "
                f"{type(self.function).__name__} needs targets of shape {tuple(shape[1:])}, "
                f"not {tuple(target.shape[1:])}."
            )
        return target.reshape(-1, *shape[1:]).to(torch.long if labels else first.dtype)

    def check_range(self, output: Any, target: Any, first_row: int = 0) -> None:
        """Refuse targets for which the loss is undefined or has no minimum."""
        loss = self.function
        if self.own is not None:
            self.own.check_range(output, target, first_row)
            return
        if isinstance(loss, _OVER_CLASSES) and (output.ndim < 2 or output.shape[1] < 2):
            raise InputError(f"{type(loss).__name__} needs one output per class. For one, use BCEWithLogitsLoss.")
        if self.takes_labels(output, target):
            classes = output.shape[1]
            ignored = target == loss.ignore_index
            bad = ((target < 0) | (target.long() >= classes) | (target != target.long())) & ~ignored
            allowed = f"class indices from 0 to {classes - 1}"
        elif isinstance(loss, _BINARY + _OVER_CLASSES):
            bad, allowed = (target < 0) | (target > 1), "targets from 0 to 1"
        elif isinstance(loss, nn.PoissonNLLLoss):
            bad, allowed = target < 0, "counts of 0 or more"
        elif isinstance(loss, nn.SoftMarginLoss):
            bad, allowed = (target != 1) & (target != -1), "labels -1 and 1"
        elif isinstance(loss, DataShapedLoss) and (outside := loss.outside(target)):
            bad, target, allowed = outside
        else:
            return
        refuse_targets(bad, target, f"{type(loss).__name__} needs {allowed}", first_row)

    def check_variety(self, output: Any, target: Any, counted: Tensor | None = None) -> None:
        """Refuse a whole data set whose counted targets hold one class: its best intercept is infinite."""
        if not isinstance(self.function, (*_BINARY, *_OVER_CLASSES, nn.SoftMarginLoss, nn.PoissonNLLLoss)):
            return
        target = target if counted is None else target[counted]
        if isinstance(self.function, nn.PoissonNLLLoss):
            if not target.any():
                raise InputError("Every count is zero, so no rate can be fitted. Add examples with counts.")
        elif (target == target[:1]).all() and (target == target.long()).all():
            raise InputError("The targets hold only one class. A classifier needs examples of at least two.")

    def _check_settings(self, output: Tensor, target: Tensor) -> None:
        """Refuse a `torch.nn` loss whose weights, domain or arguments do not suit the model."""
        loss, name = self.function, type(self.function).__name__
        if isinstance(loss, nn.BCELoss) and ((output < 0) | (output > 1)).any():
            raise InputError("BCELoss needs probabilities, but the model gives other values. Use BCEWithLogitsLoss.")
        if type(loss) in _ALWAYS_RUN and getattr(loss, "weight", None) is getattr(loss, "pos_weight", None) is None:
            return
        try:
            self(output, target)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{name} cannot take outputs of shape {tuple(output.shape[1:])} per example: {error}. Its own "
                "weights need one value per class or output; weigh examples with sample_weight=. Write a loss with "
                "more arguments as a function of (output, target)."
            ) from error

    def _unreduced(self, like: Tensor) -> Any:
        if like.dtype not in self._by_dtype:
            has_state = next(self.function.buffers(), None) is not None
            has_state = has_state and next(self.function.parameters(), None) is None  # those must stay shared
            loss = copy.deepcopy(self.function).to(like) if has_state else copy.copy(self.function)
            if isinstance(weight := getattr(loss, "weight", None), Tensor) and not weight.is_floating_point():
                loss.weight = weight.to(like)
            loss.reduction = "none"
            self._by_dtype[like.dtype] = loss
        return self._by_dtype[like.dtype]
