"""Collective operations over the processes of `torch.distributed`. With one process they change nothing."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .tensors import map_arrays

PATIENCE = 20.0  # seconds; loading a shard seldom sets ranks further apart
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


def meet(device: torch.device) -> None:
    """Wait for the other ranks, and say so if they are slow to come."""
    if count() > 1:
        advice = "Every rank must make this call. To fit on one rank, call it inside `with torchreg.ranks.alone():`."
        notice = threading.Timer(PATIENCE, warnings.warn, [f"Rank {own()} is waiting for the others. {advice}"])
        notice.start()
        try:
            gathered(None, device)
        finally:
            notice.cancel()


def gathered(tree: Any, device: torch.device) -> list[Any]:
    """Every rank's value, in rank order, with its tensors on `device`."""
    if count() == 1:
        return [tree]
    trees: list[Any] = [None] * count()
    # A copy, because a view would be pickled with all of its storage.
    sent = map_arrays(lambda tensor: tensor.to("cpu", copy=True), tree)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # NCCL sends from the current device
        dist.all_gather_object(trees, sent)
    return map_arrays(lambda tensor: tensor.to(device), trees)


def span(rows: int, device: torch.device) -> tuple[int, int]:
    """With the shards laid end to end: where this rank's `rows` begin, and how many there are in all."""
    sizes = gathered(rows, device)
    return sum(sizes[: own()]), sum(sizes)


def summed(tensor: Tensor) -> Tensor:
    """The sum over the ranks. It may overwrite `tensor`."""
    if count() > 1:
        dist.all_reduce(total := _sendable(tensor))
        return total.to(tensor.device)
    return tensor


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with that of rank 0."""
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(shared := _sendable(tensor.detach()), 0)
        tensor.detach().copy_(shared)


def _sendable(tensor: Tensor) -> Tensor:
    """NCCL takes no tensor from the CPU."""
    return (tensor.cuda() if tensor.is_cpu and dist.get_backend() == "nccl" else tensor).contiguous()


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
