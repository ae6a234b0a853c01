"""Any loss as a function that gives one value per example."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.examples import Examples
from ..errors import InputError
from ..tensors import leaves, map_arrays, take_rows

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
_STAND_IN_OF: dict[Any, str] = {
    nn.L1Loss: "SmoothAbsolute",
    nn.HingeEmbeddingLoss: "SmoothHinge",
    nn.MarginRankingLoss: "SmoothHinge",
    nn.MultiMarginLoss: "SmoothHinge",
    nn.MultiLabelMarginLoss: "SmoothHinge",
}


class DataShapedLoss(nn.Module):
    """A loss that reads the targets before a fit. What it learns lies in buffers, which the wrapper saves."""

    def adapt(self, examples: Examples) -> None:
        """Check the targets and take settings from them."""
        raise NotImplementedError


def as_module(loss: Any) -> Any:
    """The `torch.nn` loss that a function of `torch.nn.functional` stands for; any other loss as it is."""
    return _MODULE_OF_FUNCTION[loss]() if isinstance(loss, Hashable) and loss in _MODULE_OF_FUNCTION else loss


class ExampleLoss:
    """`self(output, target).sum() / self.mass(output, target).sum()` is the loss with mean reduction.

    The mass is 1 per example, except under class weights and `ignore_index`.
    """

    def __init__(self, loss: LossFunction, output: Any, target: Any) -> None:
        """`output` and `target` are a few rows, on which the loss is tried."""
        if isinstance(loss, type) or not callable(loss):
            raise InputError(f"The loss must be an instance, such as nn.MSELoss(), or a function; got {loss!r}.")
        loss = as_module(loss)
        kind = nn.L1Loss if isinstance(loss, nn.SmoothL1Loss) and not loss.beta else type(loss)
        if stand_in := _STAND_IN_OF.get(kind):
            raise InputError(f"This loss has no curvature. Use its smooth stand-in, torchreg.losses.{stand_in}.")
        self.function: Any = loss
        self._built_in = isinstance(loss, nn.Module) and hasattr(loss, "reduction")
        self._sums_outputs = getattr(loss, "reduction", None) == "batchmean"
        self._by_dtype: dict[torch.dtype, Any] = {}
        self._target_shape: tuple[int, ...] | None = None
        if not self._built_in:
            self._find_target_shape(output, target)
        elif isinstance(output, Tensor) and isinstance(target, Tensor):
            self.check_range(output, target)
            self._check_settings(output, target)
        elif not isinstance(loss, nn.GaussianNLLLoss):
            raise InputError(
                f"{type(loss).__name__} needs one output tensor and one target tensor, but got "
                f"{type(output).__name__} and {type(target).__name__}. Write the loss as a function of both."
            )

    def __call__(self, output: Any, target: Any) -> Tensor:
        target = self.align(output, target)
        if not self._built_in:
            return self.function(output, target).reshape(len(leaves(output)[0]))
        if isinstance(output, Tensor):
            values = self._unreduced(output)(output, target)
        else:  # GaussianNLLLoss, of a model that gives (mean, variance)
            values = self._unreduced(output[0])(output[0], target.reshape(output[0].shape), *output[1:])
        values = values.reshape(len(values), -1)
        return values.sum(1) if self._sums_outputs else values.mean(1)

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
        if not self._built_in:
            target = map_arrays(
                lambda t: t.to(first.dtype) if t.is_floating_point() or t.dtype == torch.bool else t, target
            )
            return target if self._target_shape is None else target.reshape(self._target_shape)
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
        else:
            return
        if bad.any():
            where = tuple(bad.nonzero()[0])
            raise InputError(
                f"The target in row {first_row + int(where[0])} is {target[where].item():g}, out of range: "
                f"{type(loss).__name__} needs {allowed}. Recode the labels."
            )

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
            loss = copy.deepcopy(self.function).to(like) if has_state else copy.copy(self.function)
            if isinstance(weight := getattr(loss, "weight", None), Tensor) and not weight.is_floating_point():
                loss.weight = weight.to(like)
            loss.reduction = "none"
            self._by_dtype[like.dtype] = loss
        return self._by_dtype[like.dtype]

    def _find_target_shape(self, output: Any, target: Any) -> None:
        """(n, 1) against (n,) silently mixes examples, so take the target shape under which none mix."""
        rows = len(leaves(output)[0])
        column = isinstance(target, Tensor) and target.numel() == rows
        cause = ""
        for shape in [None, (-1, 1), (-1,)] if column else [None]:
            self._target_shape = shape
            try:
                values = self.function(output, self.align(output, target))
                if values.shape not in ((rows,), (rows, 1)):
                    cause = cause or f"for {rows} examples it returned shape {tuple(values.shape)}"
                    continue
                alone = [self(*take_rows((output, target), slice(row, row + 2))) for row in range(rows - 1)]
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
                cause = cause or f"it raised {error!r}"
                continue
            values = values.reshape(rows)
            if all(
                torch.allclose(pair, values[row : row + 2], rtol=1e-4, atol=1e-6, equal_nan=True)
                for row, pair in enumerate(alone)
            ):
                return
            cause = cause or "an example's value depends on the other examples"
        raise InputError(
            f"The loss must give one value per example, but {cause}. "
            "Leave out the mean over examples, and sum or average over an example's outputs."
        )
