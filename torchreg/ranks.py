"""Collective operations over the processes of `torch.distributed`. With one process they change nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .tensors import map_arrays

_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Within this context, a rank fits its data by itself."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _ALONE.get() else 1


def own() -> int:
    return dist.get_rank() if count() > 1 else 0


def gathered(tree: Any, device: torch.device) -> list[Any]:
    """Every rank's value, in rank order, with its tensors on `device`."""
    if count() == 1:
        return [tree]
    trees: list[Any] = [None] * count()
    # A copy, because a view would be pickled with all of its storage.
    dist.all_gather_object(trees, map_arrays(lambda tensor: tensor.to("cpu", copy=True), tree))
    return map_arrays(lambda tensor: tensor.to(device), trees)


def span(rows: int, device: torch.device) -> tuple[int, int]:
    """With the shards laid end to end: where this rank's `rows` begin, and how many there are in all."""
    sizes = gathered(rows, device)
    return sum(sizes[: own()]), sum(sizes)


def summed(tensor: Tensor) -> Tensor:
    """The sum over the ranks. It may overwrite `tensor`."""
    if count() > 1:
        dist.all_reduce(tensor := tensor.contiguous())
    return tensor


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with that of rank 0."""
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(shared := tensor.detach().contiguous(), 0)
        tensor.detach().copy_(shared)


def in_turn(chunks: Iterator[Tensor], like: Tensor) -> Iterator[Tensor]:
    """Every rank's chunks of rows, in rank order. `like` gives their width and dtype."""
    for rank in range(count()):
        while True:
            chunk = next(chunks, like).to(like.dtype).contiguous() if rank == own() else like
            dist.broadcast(rows := torch.full((1,), len(chunk), device=like.device), rank)
            if not rows:
                break
            chunk = chunk if rank == own() else like.new_empty(int(rows), like.shape[1])
            dist.broadcast(chunk, rank)
            yield chunk
