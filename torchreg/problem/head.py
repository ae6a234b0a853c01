"""Find the one linear layer through which the trained parameters reach the output.

The test is numerical, so it holds for any module with a 2-D `weight` that computes `x @ weight.T + bias`,
or one row of it for each example when it has `tasks` and is called as `head(x, task)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.batches import Batch
from ..regularizers.exponential import ExponentialFamily
from ..wrapped.layout import Layout
from .general import Forward
from .links import IDENTITY, Link
from .losses import flatten_outputs


class HeadInput(NamedTuple):
    """outputs = head(features, tasks) + offset."""

    features: Tensor
    tasks: Tensor | None
    offset: Tensor | None


@dataclass(frozen=True)
class Head:
    layout: Layout
    module: nn.Module
    weight: str
    bias: str | None
    link: Link
    direct: bool = False  # the model's first input is the features and there is no offset

    def index(self) -> Tensor:
        """Positions in the flat vector of each row of the weight, with its bias last."""
        positions = self.layout.positions()
        weight = positions[self.weight]
        return weight if self.bias is None else torch.cat([weight, positions[self.bias].view(-1, 1)], 1)

    def inputs(self, batches: Iterator[Batch], rows: int) -> Iterator[tuple[Batch, HeadInput]]:
        """Run what precedes the head once, on at most `rows` examples at a time."""
        if self.direct:
            yield from ((batch, HeadInput(batch.args[0], None, None)) for batch in batches)
            return
        forward = Forward(self.layout, self.layout.dtype)
        zeroed = {
            name: torch.zeros_like(parameter) if name in (self.weight, self.bias) else parameter
            for name, parameter in self.layout.trained.items()
        }
        for batch in batches:
            for chunk in batch.split(rows):
                with _recorded(self.module) as calls:
                    offset = self.link.natural(flatten_outputs(forward(zeroed, chunk.args, chunk.kwargs), chunk.size))
                features, tasks = calls[0]
                features = features if features.is_floating_point() else features.to(self.layout.dtype)
                yield chunk, HeadInput(features, tasks, offset)


def find_head(layout: Layout, sample: Batch, link: Link) -> Head | None:
    name_of = {id(parameter): name for name, parameter in layout.trained.items()}
    heads = [
        Head(layout, module, name_of[id(weight)], name_of.get(id(module._parameters.get("bias"))), link)
        for module in layout.model.modules()
        if id(weight := module._parameters.get("weight")) in name_of and weight is not None and weight.ndim == 2
    ]
    if len(heads) != 1:
        return None
    head, model = heads[0], layout.model
    plain = type(model) is nn.Linear and not model._forward_hooks and not model._forward_pre_hooks
    if plain and link is IDENTITY and (head.bias or model.bias is None) and sample.args and sample.args[0].ndim == 2:
        return Head(layout, model, head.weight, head.bias, link, direct=True)
    return head if _is_affine_head(head, sample) else None


def _is_affine_head(head: Head, sample: Batch) -> bool:
    layout = head.layout
    with _recorded(head.module) as calls:
        layout.model(*sample.args, **sample.kwargs)
    if len(calls) != 1 or calls[0][0].shape != (sample.size, layout.shapes[head.weight][1]):
        return False
    if head.bias and layout.shapes[head.bias] != layout.shapes[head.weight][:1]:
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
        expected = features.to(layout.dtype) @ parameters[head.weight].T
        expected = expected + parameters[head.bias] if head.bias else expected
        if tasks is not None:
            expected = expected.gather(1, tasks.long()[:, None])
        outputs = flatten_outputs(forward(parameters, sample.args, sample.kwargs))
        if outputs.shape != expected.shape:
            return False
        expected = head.link.inverse(expected + offset)
        tolerance = 100 * torch.finfo(layout.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(outputs, expected.to(outputs), rtol=0, atol=tolerance):
            return False
    return True


@contextmanager
def _recorded(module: nn.Module) -> Iterator[list[tuple[Tensor, Tensor | None]]]:
    """The features and tasks of each call to `module`."""
    calls: list[tuple[Tensor, Tensor | None]] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if tensors:
            is_task = len(tensors) > 1 and hasattr(module, "tasks")
            features = module.centred(tensors[0]) if isinstance(module, ExponentialFamily) else tensors[0]
            calls.append((features, tensors[1].reshape(-1) if is_task else None))

    with module.register_forward_pre_hook(record, with_kwargs=True):
        yield calls
