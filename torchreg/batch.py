"""Some examples, as the model and the loss read them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .tensors import join_rows, leaves, take_rows


class Batch(NamedTuple):
    """The model is called as `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any
    weights: Tensor | None = None
    groups: Tensor | None = None

    @property
    def size(self) -> int:
        return next((len(tensor) for tensor in leaves(self) if tensor.ndim), 0)

    @property
    def row_shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape[1:] for tensor in leaves(self))

    def rows(self, rows: slice | Tensor) -> "Batch":
        return take_rows(self, rows)

    def split(self, rows: int) -> Iterator["Batch"]:
        size = self.size
        for start in range(0, size, rows):
            yield self if size <= rows else self.rows(slice(start, start + rows))


def join_commonest_shape(batches: list[Batch]) -> Batch:
    """Batches that were padded to different lengths cannot be joined."""
    by_shape = defaultdict(list)
    for batch in batches:
        by_shape[batch.row_shapes].append(batch)
    return join_rows(max(by_shape.values(), key=lambda alike: sum(batch.size for batch in alike)))
