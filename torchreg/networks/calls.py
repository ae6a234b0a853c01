"""A network's trained affine layers, in the order in which it calls them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..wrapped.layers import eager
from ..wrapped.layout import Layout

BatchNorm = nn.modules.batchnorm._BatchNorm
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
KINDS = (nn.Linear, nn.RNN, nn.GRU, nn.LSTM, *CONVOLUTIONS)


@dataclass(frozen=True, eq=False)
class Affine:
    """`weight @ input + bias` inside `module`. The bias is None unless it is trained."""

    module: nn.Module
    weight_name: str
    weight: Tensor
    bias_name: str | None
    bias: Tensor | None
    following: nn.Module | None  # the traced module that takes its output as it is
    stage: int  # batch normalisations before it

    @property
    def is_plain(self) -> bool:
        """Whether the module does nothing else with its input."""
        stock = any(type(self.module).forward is kind.forward for kind in KINDS)
        return stock and not getattr(self.module, "bidirectional", False)

    @property
    def batch_norm(self) -> Any:
        """The following module, if in training it takes out each output's mean and scale."""
        norm = self.following
        return norm if isinstance(norm, BatchNorm) and norm.num_features == len(self.weight) else None

    def by_column(self, inputs: Tensor) -> Tensor:
        """One row for each example and position."""
        inputs = inputs.movedim(1, -1) if isinstance(self.module, CONVOLUTIONS) else inputs
        return inputs.reshape(-1, inputs.shape[-1])


class Call(NamedTuple):
    module: nn.Module
    input: Any
    output: Any


def trace_calls(model: nn.Module, probe: Batch) -> list[Call]:
    """Of the modules with trained parameters of their own, or batch statistics."""
    calls: list[Call] = []

    def record(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        calls.append(Call(module, args[0] if args else None, output))

    with ExitStack() as stack, eager():
        for module in model.modules():
            trained = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
            gainless = isinstance(module, BatchNorm) and not module.affine
            if (trained or gainless) and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(record))
        model(*probe.args, **probe.kwargs)
    return calls


def affine_layers(layout: Layout, calls: list[Call]) -> list[Affine]:
    """Those that are called once."""
    name_of = {id(parameter): name for name, parameter in layout.trained.items()}
    counts, layers, stage = Counter(call.module for call in calls), [], 0
    for module, _, output in calls:
        stage += isinstance(module, BatchNorm)
        if counts[module] > 1 or not isinstance(module, KINDS):
            continue
        untouched = isinstance(output, Tensor) and not output._version  # by an in-place activation
        following = next((call.module for call in calls if untouched and call.input is output), None)
        for suffix in ("", "_ih_l0", "_ih_l0_reverse"):
            weight, bias = (name_of.get(id(module._parameters.get(kind + suffix))) for kind in ("weight", "bias"))
            if weight is not None:
                trained = layout.trained
                layers.append(Affine(module, weight, trained[weight], bias, trained.get(bias or ""), following, stage))
    return layers


def inputs_of(
    layers: list[Affine], model: nn.Module, batches: Iterable[Batch], may_fail: bool = False
) -> dict[Affine, Tensor]:
    """What each layer receives, if that is a plain tensor."""
    found = defaultdict(list)

    def record(layer: Affine, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and not args[0].is_nested:
            found[layer].append(args[0].to_dense())

    with ExitStack() as stack, eager():
        for layer in layers:
            stack.enter_context(layer.module.register_forward_pre_hook(partial(record, layer)))
        for batch in batches:
            with suppress(*(Exception,) * may_fail):
                model(*batch.args, **batch.kwargs)
    return {layer: torch.cat(parts) for layer, parts in found.items()}
