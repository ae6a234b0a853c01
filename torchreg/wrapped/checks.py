"""Refuse, by name, the layers for which an example's derivative has no right answer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..batch import Batch
from ..errors import InputError
from ..tensors import leaves
from .trace import traced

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
    if layer := _first_difference(model, first, again, slice(None)):
        if reads.seen and not _first_difference(model, first, _trace(model, sample), slice(None)):
            raise InputError(
                f"{layer} turns a trained value into a Python number, by .item(), float() or .tolist(), "
                "which hides it from differentiation. Keep it a tensor."
            )
        raise InputError(
            f"{layer} is random even in eval mode, so the model is not one function of its parameters. "
            "Use nn.Dropout, or pass training=self.training to F.dropout."
        )
    copies = sample.rows(torch.zeros(sample.size, dtype=torch.long, device=leaves(sample)[0].device))
    if layer := _first_difference(model, first, _trace(model, copies), slice(1)):
        raise InputError(
            f"{layer} mixes the examples of a batch even in eval mode, so one cannot be left out. "
            "Make each row of its output depend on that example alone; sequence layers may need batch_first=True."
        )


def trains_differently(model: nn.Module) -> bool:
    """Whether it is another function in training than in eval mode, where exact fits are made."""
    return any(isinstance(module, _TRAINED_DIFFERENTLY) and _is_active(module) for module in model.modules())


def _is_active(module: nn.Module) -> bool:
    """Dropout that drops something, or batch normalisation that is not frozen."""
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return any(flags) if flags else bool(getattr(module, "p", True))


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


def _trace(model: nn.Module, batch: Batch) -> list[tuple[nn.Module, list[Tensor], list[Tensor]]]:
    """Each layer, the model last, with those of its inputs and outputs that have a row for each example."""

    def by_example(values: Any) -> list[Tensor]:
        dense = (part for part in leaves(values) if not (part.is_nested or part.is_sparse))
        return [part.detach() for part in dense if part.shape[:1] == (batch.size,)]

    with traced(list(model.modules())[1:], copy=True) as calls:
        output = model(*batch.args, **batch.kwargs)
    layers = [(module, by_example(inputs), by_example(values)[:1]) for module, inputs, values in calls]
    return [*layers, (model, [], by_example(output)[:1])]


def _first_difference(model: nn.Module, first: list[Any], second: list[Any], rows: slice) -> str | None:
    """If the model's outputs differ on `rows`, the innermost layer that makes a difference from equal inputs."""

    def differs(one: Tensor, other: Tensor) -> bool:
        if one.shape != other.shape or not one.is_floating_point():
            return False
        tolerance = torch.finfo(one.dtype).eps ** 0.5 * one.nan_to_num(0, 0, 0).abs().max()
        return bool(((one[rows] - other[rows]).abs() > 4 * tolerance).any())

    if not any(map(differs, first[-1][2], second[-1][2])):
        return None
    culprits = (
        layer
        for (layer, inputs, outputs), (_, other_inputs, other_outputs) in zip(first, second, strict=False)
        if any(map(differs, outputs, other_outputs)) and not any(map(differs, inputs, other_inputs))
    )
    culprit = next(culprits, model)
    return _label(next(name for name, module in model.named_modules() if module is culprit), culprit)
