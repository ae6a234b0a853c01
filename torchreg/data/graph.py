"""One batch that is a whole graph, of which a mask picks the nodes that train."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..tensors import is_array, leaves, map_arrays, take_rows
from ..wrapped.layout import Layout
from .examples import Examples
from .reader import BatchReader, Unpack

IGNORED = -100  # the default `ignore_index` of PyTorch's losses


class Mask(NamedTuple):
    """A boolean vector among the targets, or labels that are `IGNORED` outside the mask."""

    values: Tensor

    @property
    def nodes(self) -> Tensor:
        return (self.values if self.values.dtype == torch.bool else self.values != IGNORED).nonzero()[:, 0]

    def narrowed(self, nodes: Tensor) -> Tensor:
        blank = torch.full_like(self.values, False if self.values.dtype == torch.bool else IGNORED)
        return blank.index_copy(0, nodes.to(blank.device), self.values[nodes.to(blank.device)])


def has_rows(batch: Batch) -> bool:
    """Whether each of its tensors has one row per example."""
    return len({len(tensor) for tensor in leaves(batch) if tensor.ndim}) == 1


def find_mask(batch: Batch) -> Mask | None:
    """None unless the nodes are joined, by a list of edges or a square matrix."""
    vectors = [tensor for tensor in leaves(batch.targets) if tensor.ndim == 1]
    masks = [tensor for tensor in vectors if tensor.dtype == torch.bool]
    masks = masks or [tensor for tensor in vectors if tensor.dtype == torch.long and (tensor == IGNORED).any()]
    if not masks:
        return None
    square = any(tensor.shape == 2 * masks[-1].shape for tensor in leaves(batch[:2]))
    return Mask(masks[-1]) if square or not has_rows(batch) else None


def with_mask(tree: Any, old: Mask, new: Tensor) -> Any:
    """A shallow copy of a batch in any container, with `new` wherever it has the mask."""
    if isinstance(tree, Tensor):
        alike = tree.shape == old.values.shape and tree.dtype == old.values.dtype
        return new.to(tree.device) if alike and tree.equal(old.values.to(tree.device)) else tree
    if isinstance(tree, tuple | list):
        items = [with_mask(item, old, new) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    keyed = isinstance(tree, Mapping) or (hasattr(tree, "keys") and hasattr(tree, "__setitem__"))
    if not keyed and not getattr(tree, "__dict__", None):
        return tree
    other: Any = copy.copy(tree)
    slots = other if keyed else vars(other)
    for key in list(slots.keys()):
        slots[key] = with_mask(slots[key], old, new)
    return other


class OnNodes(nn.Module):
    """The model as a function of node numbers, so that each node is an ordinary example."""

    def __init__(self, model: nn.Module, graph: Batch) -> None:
        super().__init__()
        self.model, self.graph = model, graph

    def forward(self, nodes: Tensor) -> Any:
        return take_rows(self.model(*self.graph.args, **self.graph.kwargs), nodes)


def as_examples(
    data: Any, layout: Layout, unpack: Unpack | None, sample_weight: Any, groups: Any, limit: float
) -> Examples:
    """Of a whole graph, the nodes in its mask, with a layout of their own. Of any other data, its rows."""
    raw = data[0] if isinstance(data, list) and len(data) == 1 else data
    several = isinstance(raw, tuple | list) and len(leaves(raw)) > 2 and is_array(raw[0])
    if (several or (unpack is not None and raw is not data)) and sample_weight is None and groups is None:
        graph = Batch(*BatchReader(layout, unpack, None, None, True).fields(raw))
        if (mask := find_mask(graph)) is not None:
            graph = map_arrays(lambda part: part.to(layout.device), graph)
            nodes, layout = mask.nodes.to(layout.device), copy.copy(layout)
            layout.model = OnNodes(layout.model, graph._replace(targets=None))
            return Examples((nodes, take_rows(graph.targets, nodes)), layout)
    return Examples(data, layout, unpack, sample_weight, groups, limit)
