"""A network's trained affine layers, in the order in which it calls them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..wrapped.layout import Layout
from ..wrapped.trace import Call, traced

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


def trace_calls(model: nn.Module, probe: Batch) -> list[Call]:
    """Of the modules with trained parameters of their own, or batch statistics."""

    def matters(module: nn.Module) -> bool:
        trained = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        return trained or (isinstance(module, BatchNorm) and not module.affine)

    with traced(filter(matters, model.modules())) as calls:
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
        following = next((call.module for call in calls if untouched and call.inputs[0] is output), None)
        for suffix in ("", "_ih_l0", "_ih_l0_reverse"):
            weight, bias = (name_of.get(id(module._parameters.get(kind + suffix))) for kind in ("weight", "bias"))
            if weight is not None:
                trained = layout.trained
                layers.append(Affine(module, weight, trained[weight], bias, trained.get(bias or ""), following, stage))
    return layers


def inputs_of(
    layers: list[Affine], model: nn.Module, examples: Iterable[Batch], may_fail: bool = False
) -> dict[Affine, Tensor]:
    """What each layer receives, if that is a plain tensor."""
    with traced({layer.module for layer in layers}) as calls:
        for batch in examples:
            with suppress(*(Exception,) * may_fail):
                model(*batch.args, **batch.kwargs)
    found = defaultdict(list)
    for module, (first, *_), _ in calls:
        if isinstance(first, Tensor) and not first.is_nested:
            found[module].append(first.to_dense())
    return {layer: torch.cat(found[layer.module]) for layer in layers if layer.module in found}
