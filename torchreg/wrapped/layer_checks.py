"""Refuse, by name, the layers for which an example's derivative has no right answer."""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..data.batches import Batch
from ..data.tensors import leaves
from ..errors import InputError
from .layers import eager

Trace = list[tuple[str, Tensor]]  # the values that pass between layers, each with the layer that made it
_KINKED = re.compile("relu|hard|max_pool|threshold")
_TRAINED_DIFFERENTLY = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)
_TO_PYTHON = (Tensor.item, Tensor.__float__, Tensor.tolist)


def check_layers(model: nn.Module, sample: Batch) -> None:
    """`model` is in eval mode. It is run on the few rows of `sample`."""
    for name, module in model.named_modules():
        _check_settings(_label(name, module), module)
    reads = _AlteredReads()
    first = _trace(model, sample)
    with reads, torch.enable_grad():
        again = _trace(model, sample)
    if layer := _first_difference(first, again, slice(None)):
        if reads.seen and not _first_difference(first, _trace(model, sample), slice(None)):
            raise InputError(
                f"{layer} turns a trained value into a Python number, by .item(), float() or .tolist(), "
                "which hides it from differentiation. Keep it a tensor."
            )
        raise InputError(
            f"{layer} is random even in eval mode, so the model is not one function of its parameters. "
            "Use nn.Dropout, or pass training=self.training to F.dropout."
        )
    copies = sample.rows(torch.zeros(sample.size, dtype=torch.long, device=first[-1][1].device))
    if layer := _first_difference(first, _trace(model, copies), slice(1)):
        raise InputError(
            f"{layer} mixes the examples of a batch even in eval mode, so one cannot be left out. "
            "Make each row of its output depend on that example alone; sequence layers may need batch_first=True."
        )


def is_smooth(model: nn.Module, sample: Batch) -> bool:
    """Whether Newton's method in eval mode suits it: it has no kinks, and it is the same function in training."""
    if any(isinstance(module, _TRAINED_DIFFERENTLY) and _is_active(module) for module in model.modules()):
        return False
    with eager(), torch.enable_grad(), _Kinks() as kinks:
        model(*sample.args, **sample.kwargs)
    return not kinks.seen


def _is_active(module: nn.Module) -> bool:
    """Dropout that drops something, or batch normalisation that is not frozen."""
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return any(flags) if flags else bool(getattr(module, "p", True))


class _Kinks(TorchFunctionMode):
    """Notices a function with a corner whose input depends on a trained parameter."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if _KINKED.search(getattr(func, "__name__", "")):
            self.seen |= any(part.requires_grad for part in leaves(output))
        return output


def _label(name: str, module: nn.Module) -> str:
    return f"Layer {name!r} ({type(module).__name__})" if name else f"The model ({type(module).__name__})"


def _check_settings(layer: str, module: nn.Module) -> None:
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
        raise InputError(
            f"{layer} has no running statistics, so it mixes the examples of a batch even in eval mode. "
            "Set track_running_stats=True, or use GroupNorm."
        )
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.max_norm or module.scale_grad_by_freq):
        raise InputError(
            f"{layer} uses max_norm or scale_grad_by_freq, so its gradient is not the derivative of its output. "
            "Leave those options out: the penalty limits the rows' size."
        )


class _AlteredReads(TorchFunctionMode):
    """Falsify the Python numbers that are read from differentiable tensors. Mere logging changes no output."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TO_PYTHON and args[0].requires_grad:
            self.seen = True
            return func(1.5 * args[0].detach())
        return func(*args, **(kwargs or {}))


def _trace(model: nn.Module, batch: Batch) -> Trace:
    trace: Trace = []
    running = [_label("", model)]

    def record(values: Any) -> None:
        dense = (part for part in leaves(values) if not (part.is_nested or part.is_sparse))
        by_example = [part for part in dense if part.shape[:1] == (batch.size,)]
        trace.extend((running[-1], part.detach().clone()) for part in by_example[:1])

    def enter(layer: str, _: nn.Module, args: Any) -> None:
        record(args)  # the work of the enclosing layer
        running.append(layer)

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        record(output)
        running.pop()

    with ExitStack() as stack, eager():
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, _label(name, module))))
                stack.enter_context(module.register_forward_hook(leave))
        record(model(*batch.args, **batch.kwargs))
    return trace


def _first_difference(first: Trace, second: Trace, rows: slice) -> str | None:
    """If the model's outputs differ on `rows`, the layer in which the difference arises."""

    def differ(one: Tensor, other: Tensor) -> bool:
        if one.shape != other.shape or not one.is_floating_point():
            return False
        tolerance = torch.finfo(one.dtype).eps ** 0.5 * one.nan_to_num(0, 0, 0).abs().max()
        return bool(((one[rows] - other[rows]).abs() > 4 * tolerance).any())

    if not differ(first[-1][1], second[-1][1]):
        return None
    pairs = zip(first, second, strict=False)
    return next((layer for (layer, one), (_, other) in pairs if differ(one, other)), first[-1][0])
