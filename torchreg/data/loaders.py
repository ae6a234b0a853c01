"""Copies of a user's loader that read other rows, through its own `__iter__`, collation and workers."""

import zlib
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ..errors import InputError

LONGEST_STREAM = 2**14  # batches without a length, past which a stream is taken to be endless
Keys = list[Any]  # of one batch's rows in the dataset


class Proxy:
    """Stands for a loader or sampler in all but its iteration, and to `isinstance` for PyTorch's own."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._inner.__class__ if isinstance(self._inner, DataLoader | BatchSampler) else type(self)

    def __bool__(self) -> bool:
        return True


def batch_sampler(loader: Any) -> Any:
    """What gives the keys of each batch; None for a stream, whose rows cannot be asked for."""
    held = getattr(loader, "__dict__", {})
    if any(isinstance(value, Iterator) for name, value in held.items() if name != "_iterator"):
        return None  # a copy would share the iterator that it keeps open
    if name := _inner(loader):
        return batch_sampler(held[name])
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler


def resampled(loader: Any, sampler: Iterable[Keys], once: bool = False) -> Any:
    """`loader` with another batch sampler. A copy that is read `once` keeps no workers alive."""
    other = object.__new__(type(loader))
    other.__dict__.update(loader.__dict__)
    if name := _inner(loader):
        other.__dict__[name] = resampled(loader.__dict__[name], sampler, once)
        return other
    slot = "batch_sampler" if loader.batch_sampler is not None else "sampler"
    other.__dict__.update({slot: sampler, "_iterator": None}, persistent_workers=loader.persistent_workers and not once)
    return other


def _inner(loader: Any) -> str | None:
    """Where a wrapper, such as one that moves batches to a device, keeps the `DataLoader` that it passes on."""
    names = [name for name, value in getattr(loader, "__dict__", {}).items() if isinstance(value, DataLoader)]
    passes_on = len(names) == 1 and length(loader) is not None and length(loader) == length(vars(loader)[names[0]])
    return names[0] if passes_on else None


def length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream without a length
        return None


def check_ends(batches: Any) -> None:
    stream = isinstance(batches, Iterable) and not isinstance(batches, Iterator) and length(batches) is None
    if stream and next(islice(batches, LONGEST_STREAM, None), None) is not None:
        raise InputError(
            f"The data has no length and gave over {LONGEST_STREAM:,} batches, so its examples cannot be counted. "
            "Give it a __len__ if it ends, or use reg.attach(optimizer, loader, steps=...)."
        )


def plain(keys: Any) -> Keys:
    """Keys that can be compared and saved: a sampler may give tensors or NumPy's integers."""
    keys = list(keys)
    return [key.item() for key in keys] if keys and isinstance(keys[0], Tensor | np.generic) else keys


def tickets(keys: Any) -> np.ndarray:
    """A fixed number in [0, 1) for each key. Multiples of the golden ratio spread any run of integers evenly."""
    if len(keys) and not isinstance(keys[0], int | np.integer):
        keys = [zlib.crc32(repr(key).encode()) for key in keys]
    return (np.asarray(keys, np.int64).view(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) / 2.0**64


def chunked(keys: Keys, size: int) -> list[Keys]:
    """Even batches of at most `size` keys."""
    count = -(-len(keys) // size)
    return [keys[start::count] for start in range(count)]
