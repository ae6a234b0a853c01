"""A model and its loss as the user wrote them, read as a mean loss that is a function of the predictions."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..data.examples import PROBE_ROWS
from ..data.graph import find_mask, has_rows
from ..errors import InputError
from ..problem.example_loss import ExampleLoss, LossFunction, as_module, is_built_in
from ..problem.links import IDENTITY, canonical
from ..tensors import leaves, map_arrays, with_leaves
from ..wrapped.guard import modes_kept
from ..wrapped.layers import eager
from ..wrapped.trace import traced

BatchNorm = nn.modules.batchnorm._BatchNorm
Parts = list[Tensor]


class Loss(NamedTuple):
    mean: Tensor
    shares: Tensor | None = None  # each example's part of the mean, if the loss tells
    weights: Tensor | None = None  # each example's part of the mean's denominator, if they differ


class Prediction(NamedTuple):
    """`parts` are leaves of the graph of `loss`. `at` gives the loss of other such leaves."""

    parts: Parts
    loss: Loss
    at: Callable[[Parts], Loss]


def own_loss(output: Any, _: Any) -> Tensor:
    """Of a model that returns its loss: alone, first in a tuple, or under the name "loss"."""
    found = output[0] if isinstance(output, tuple | list) else output
    found = found.get("loss") if isinstance(found, Mapping) else getattr(found, "loss", found)
    if not isinstance(found, Tensor) or found.ndim:
        raise InputError(
            "Without loss=, the model must return its mean loss, as a Hugging Face model does when the batch holds "
            '"labels". Otherwise pass loss=.'
        )
    return found


def needs_training(loss: LossFunction, output: Any, targets: Any) -> bool:
    """Whether only the network path can read this output: it holds a loss, or the logits of many tokens."""
    scalar = any(not part.ndim for part in leaves(output))
    named = is_built_in(as_module(loss)) and _named_logits(output) is not output
    return loss is own_loss or scalar or named or _has_classes_last(loss, output, targets)


class Objective(nn.Module):
    """Calling it gives the predictions: the model's output, or that of its last layer if the model goes on from there.

    It is made from one batch, with the model in eval mode. Unless it is `strict`, it takes any loss that runs.
    """

    head: Any
    function: Any

    def __init__(self, model: nn.Module, loss: LossFunction, batch: Batch, strict: bool) -> None:
        super().__init__()
        self.model, self.link = model, IDENTITY
        batch = batch.rows(slice(PROBE_ROWS // 2)) if has_rows(batch) and find_mask(batch) is None else batch
        with traced(part for part in model.modules() if part._parameters and part is not model) as calls:
            output = model(*batch.args, **batch.kwargs)
        heads = [call.module for call in calls if _is_prediction(call.output)]
        self._built_in = is_built_in(as_module(loss))
        self._tokens = self._built_in and _has_classes_last(loss, _named_logits(output), batch.targets)
        opaque = not self._built_in and (loss is own_loss or not _is_plain(output))
        if opaque and not heads:
            raise InputError("No layer of the model gives predictions. Return them, and pass their loss as loss=.")
        self.__dict__.update(head=heads[-1] if opaque else None, function=as_module(loss))
        output = self._read(output)
        self.examples = self.natural = None if opaque else self._checked(loss, output, batch, strict)
        self.separable = self.examples is not None and not self.examples.couples
        if self.examples is not None:
            natural, self.link = canonical(loss, output, batch.targets)
            self.natural = self.examples if self.link is IDENTITY else ExampleLoss(natural, output, batch.targets)
        elif opaque:
            self._loss(None, output, batch)  # so that its own error comes before any training

    def _checked(self, loss: LossFunction, output: Any, batch: Batch, strict: bool) -> ExampleLoss | None:
        """None for a loss that must be called just as the user's loop calls it."""
        try:
            return ExampleLoss(loss, output, batch.targets, may_couple=True)
        except InputError as refusal:
            if (strict and self._built_in) or isinstance(loss, type):
                raise
            try:
                self._loss(None, output, batch)
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
                raise refusal from None
            return None

    def forward(self, *args: Any, **kwargs: Any) -> Parts:
        if self.head is None:
            return self._parts(self._read(self.model(*args, **kwargs)))
        with traced([self.head], copy=True) as calls:
            self.model(*args, **kwargs)
        return [call.output for call in calls]

    def mean(self, batch: Batch, check: bool = False) -> Tensor:
        """The loss to train on."""
        output = self._read(self.model(*batch.args, **batch.kwargs))
        if check and self.examples is not None and isinstance(output, Tensor):
            self.examples.check_range(output, batch.targets)
        return self._loss(self.examples, output, batch).mean

    def predict(self, batch: Batch, check: bool = False) -> Prediction:
        """Call it without gradients: they are recorded only from the predictions on."""
        if self.head is not None:
            return Prediction(*self._from_head(batch, None), lambda parts: self._from_head(batch, parts)[1])
        output = self._read(self.model(*batch.args, **batch.kwargs))
        if check and self.examples is not None and isinstance(output, Tensor):
            self.examples.check_range(output, batch.targets)
        parts = [part.detach().requires_grad_() for part in self._parts(output)]
        frame = map_arrays(lambda part: part.new_empty(0) if _is_prediction(part) else part, output)

        def at(values: Parts) -> Loss:
            given = iter(values)
            filled = with_leaves(frame, [next(given) if _is_prediction(part) else part for part in leaves(frame)])
            with torch.enable_grad():
                return self._loss(self.natural, filled, batch)

        return Prediction(parts, at(parts), at)

    def _from_head(self, batch: Batch, given: Parts | None) -> tuple[Parts, Loss]:
        parts: Parts = []

        def cut(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            parts.append(_wide(output.detach()).requires_grad_() if given is None else given[len(parts)])
            torch.set_grad_enabled(True)  # until the context below ends
            return parts[-1].to(output.dtype, copy=True)

        with torch.no_grad(), self.head.register_forward_hook(cut):
            return parts, self._loss(self.examples, self.model(*batch.args, **batch.kwargs), batch)

    def _read(self, output: Any) -> Any:
        logits = _named_logits(output) if self._built_in else output
        return logits.movedim(-1, 1) if self._tokens else logits

    def _parts(self, output: Any) -> Parts:
        """In logits and log rates, where the output's scale is its confidence."""
        parts = [_wide(part) for part in leaves(output) if _is_prediction(part)]
        if self.link.inverse is torch.sigmoid:
            parts = [part.clamp(max=1 - torch.finfo(part.dtype).eps) for part in parts]
        return [self.link.natural(part) for part in parts]

    def _loss(self, examples: ExampleLoss | None, output: Any, batch: Batch) -> Loss:
        if examples is None:
            values, weights = self.function(output, batch.targets), None
        elif examples.own is not None and examples.own.reduces and (batch.weights is None or examples.couples):
            values, weights = examples.mean(output, batch.targets), None
        else:
            values, weights = examples(output, batch.targets), examples.mass(output, batch.targets)
        if not values.ndim:
            if batch.weights is not None:
                raise InputError("sample_weight= needs a loss for each example, but this one gives only their mean.")
            return Loss(values)
        values = values if values.ndim == 1 else values.flatten(1).mean(1)
        if batch.weights is not None:
            given = batch.weights.to(values.dtype)
            values, weights = values * given, given if weights is None else weights * given
        shares = values / (len(values) if weights is None else weights.sum().clamp(min=1e-30))
        return Loss(shares.sum(), shares, weights)


@contextmanager
def evaluating(model: nn.Module, batch_statistics: bool = False) -> Iterator[None]:
    """Eval mode without gradients. Running statistics lag behind the weights, so a batch's own may stand in."""
    norms = [part for part in model.modules() if batch_statistics and part.training and isinstance(part, BatchNorm)]
    with ExitStack() as stack, modes_kept(model), eager(), torch.inference_mode(False), torch.no_grad():
        for part in model.modules():  # not by `eval()`, which a layer may override to merge its weights
            part.training = False
        for norm in norms:
            stack.callback(setattr, norm, "track_running_stats", norm.track_running_stats)
            norm.training, norm.track_running_stats = not isinstance(norm, nn.SyncBatchNorm), False
        yield


def _is_prediction(part: Any) -> bool:
    return isinstance(part, Tensor) and part.is_floating_point() and part.ndim > 0


def _is_plain(output: Any) -> bool:
    """Whether it is made of predictions alone, in containers that can be built again."""
    if type(output) is dict or isinstance(output, tuple | list):
        return all(map(_is_plain, output.values() if isinstance(output, dict) else output))
    return isinstance(output, Tensor) and output.ndim > 0


def _named_logits(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _has_classes_last(loss: Any, logits: Any, labels: Any) -> bool:
    """(batch, tokens, vocabulary), where PyTorch's losses expect the classes second."""
    if not isinstance(as_module(loss), nn.CrossEntropyLoss | nn.NLLLoss) or not isinstance(logits, Tensor):
        return False
    shape = getattr(labels, "shape", ())[1:]
    return logits.ndim > 2 and shape == logits.shape[1:-1] and shape != logits.shape[2:]


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
