"""Find the one linear layer through which the trained parameters reach the output.

The test is numerical, so it holds for any module with a 2-D `weight` that computes `x @ weight.T + bias`,
or one row of it for each example when it has `tasks` and is called as `head(x, task)`. A head that first moves its
inputs says how, by a method `centred(x)`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..tensors import leaves
from ..wrapped.jacobian import Forward
from ..wrapped.layout import Layout
from ..wrapped.trace import Call, traced
from .links import IDENTITY, Link


class HeadInput(NamedTuple):
    """outputs = head(features, tasks) + offset."""

    features: Tensor
    tasks: Tensor | None
    offset: Tensor | None


@dataclass(frozen=True)
class Head:
    """A weight matrix over features that no trained parameter changes. As it stands, they are the model's input."""

    layout: Layout
    index: Tensor  # positions in the flat vector of each row of the weight, with its bias last
    has_bias: bool

    def inputs(self, batches: Iterator[Batch], rows: int) -> Iterator[tuple[Batch, HeadInput]]:
        """Run what precedes the head once, on at most about `rows` examples at a time."""
        return ((batch, HeadInput(batch.args[0], None, None)) for batch in batches)


@dataclass(frozen=True)
class LayerHead(Head):
    module: nn.Module
    weight: str
    bias: str | None
    link: Link

    def inputs(self, batches: Iterator[Batch], rows: int) -> Iterator[tuple[Batch, HeadInput]]:
        forward = Forward(self.layout, self.layout.dtype, self.link.natural)
        zeroed = {
            name: torch.zeros_like(parameter) if name in (self.weight, self.bias) else parameter
            for name, parameter in self.layout.trained.items()
        }
        for batch in batches:
            for chunk in batch.split(rows):
                with traced([self.module]) as calls:
                    offset = forward(zeroed, chunk)
                features, tasks = _features_and_tasks(calls[0])
                features = features if features.is_floating_point() else features.to(self.layout.dtype)
                yield chunk, HeadInput(features, tasks, offset)


def find_head(layout: Layout, sample: Batch, link: Link) -> Head | None:
    name_of = {id(parameter): name for name, parameter in layout.trained.items()}
    layers = [
        module
        for module in layout.model.modules()
        if id(weight := module._parameters.get("weight")) in name_of and weight is not None and weight.ndim == 2
    ]
    if len(layers) != 1:
        return None
    model, positions = layout.model, layout.positions()
    name, bias = name_of[id(layers[0].weight)], name_of.get(id(layers[0]._parameters.get("bias")))
    if bias and layout.shapes[bias] != layout.shapes[name][:1]:
        return None
    index = positions[name] if bias is None else torch.cat([positions[name], positions[bias][:, None]], 1)
    head = LayerHead(layout, index, bias is not None, layers[0], name, bias, link)
    plain = type(model) is nn.Linear and not model._forward_hooks and not model._forward_pre_hooks
    if plain and link is IDENTITY and (head.bias or model.bias is None) and sample.args and sample.args[0].ndim == 2:
        return Head(layout, index, head.has_bias)
    return head if _is_affine_head(head, sample) else None


def _is_affine_head(head: LayerHead, sample: Batch) -> bool:
    layout = head.layout
    with traced([head.module]) as calls:
        layout.model(*sample.args, **sample.kwargs)
    shapes = [[tensor.shape for tensor in leaves(call.inputs)[:1]] for call in calls]
    if shapes != [[(sample.size, layout.shapes[head.weight][1])]]:
        return False
    features, tasks, offset = next(head.inputs(iter([sample]), sample.size))[1]
    assert offset is not None
    if tasks is not None and tasks.shape != (sample.size,):
        return False
    forward = Forward(layout, layout.dtype)
    noise = layout.noise(0)
    # Both signs and a large scale, so that a clamp or ReLU after the head shows itself.
    for scale in (1.0, -1e4, 1e4):
        parameters = layout.unflatten((scale * noise).to(layout.dtype))
        # A product of matrices may round to TF32, so each kind of head is copied in its own way.
        weight, bias = (
            parameters[head.weight],
            parameters[head.bias] if head.bias else offset.new_zeros(len(head.index)),
        )
        if tasks is None:
            expected = features.to(layout.dtype) @ weight.T + bias
        else:
            expected = ((features * weight[tasks.long()]).sum(1) + bias[tasks.long()])[:, None]
        outputs = forward(parameters, sample)
        if outputs.shape != expected.shape:
            return False
        expected = head.link.inverse(expected + offset)
        tolerance = 100 * torch.finfo(layout.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(outputs, expected.to(outputs), rtol=0, atol=tolerance):
            return False
    return True


def _features_and_tasks(call: Call) -> tuple[Tensor, Tensor | None]:
    features, *others = leaves(call.inputs)
    tasks = others[0].reshape(-1) if others and hasattr(call.module, "tasks") else None
    return getattr(call.module, "centred", lambda x: x)(features), tasks
