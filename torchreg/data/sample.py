"""Examples by position: even samples of all the data, endless passes, and whether passes differ."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset, default_collate

from .. import ranks
from ..batch import Batch, join_commonest_shape
from ..errors import InputError
from ..tensors import leaves, map_arrays, same_values
from .examples import PROBE_ROWS, Examples
from .loaders import Keys, batch_sampler, plain, resampled

TELLING_ROWS = 64  # of a stream, which are looked for in its next pass
FOUND_AGAIN = 0.75  # of them, in a stream that does not augment; it may drop its last batch


class Sample(NamedTuple):
    batch: Batch
    paired: bool  # the second half holds other augmentations of the first half's examples


class Sampler:
    """This rank's shard, read by position. A loader over an indexed dataset loads only the rows asked for."""

    def __init__(self, examples: Examples) -> None:
        self.examples, self.device = examples, examples.layout.device
        self.loader: Any = examples.source
        self.indexed = batch_sampler(self.loader) is not None
        bare = self.indexed and type(self.loader) is DataLoader and self.loader.collate_fn is default_collate
        dataset = getattr(self.loader, "dataset", None)
        self._tensors = dataset if bare and type(dataset) is TensorDataset else None

    @cached_property
    def keys(self) -> Keys:
        """The sampler's, so that rows which it leaves out are never read."""
        return sorted(chain.from_iterable(map(plain, batch_sampler(self.loader)))) if self.indexed else []

    @cached_property
    def size(self) -> int:
        """Examples in this shard."""
        return len(self.keys) or sum(batch.size for batch in self.examples)

    @cached_property
    def _span(self) -> tuple[int, int]:
        return ranks.span(self.size, self.device)

    @property
    def n(self) -> int:
        return self._span[1]

    @cached_property
    def augments(self) -> bool:
        """Whether the same examples come with other values on each pass."""
        if self._tensors is not None or self.examples.whole is not None or isinstance(self.loader, list):
            own = False
        elif self.indexed:
            keys = list(islice(chain.from_iterable(map(plain, batch_sampler(self.loader))), 2 * PROBE_ROWS))
            own = not same_values(*(self._load(keys) for _ in range(2)))
        else:
            own = self._stream_augments()
        return any(ranks.gathered(own, self.device))

    def _stream_augments(self) -> bool:
        """Whether the first rows of one pass fail to come again in the next, wherever it has shuffled them to."""
        if next(iter(self.loader), None) is None:  # a stream that can be read only once
            return False
        missing = set(islice(chain.from_iterable(map(fingerprints, self.examples)), TELLING_ROWS))
        tolerated = (1 - FOUND_AGAIN) * len(missing)
        for batch in self.examples:
            missing.difference_update(fingerprints(batch))
            if len(missing) <= tolerated:
                return False
        return True

    def draw(self, rows: int, seed: int) -> Sample:
        chosen = self.own(shuffled(self.n, seed)[: rows // 2 if self.augments else rows].sort().values)
        copies = [self.read(chosen) if len(chosen) else []]
        if self.augments:
            copies = [[join_commonest_shape(copies[0])] if len(chosen) else []]
            copies.append([self.read(chosen)[0] if self.indexed else self._nearest(first) for first in copies[0]])
        by_rank = ranks.gathered(copies, self.device)
        in_order = [batch for copy in range(len(copies)) for parts in by_rank for batch in parts[copy]]
        batch = map_arrays(Tensor.to_dense, join_commonest_shape(in_order))  # sparse rows have few derivatives
        return Sample(batch, self.augments)

    def _nearest(self, rows: Batch) -> Batch:
        """Other augmentations of `rows` in a stream that may shuffle: the nearest, in units of each tensor's spread."""

        def flat(batch: Batch) -> Tensor:
            parts = [part.to_dense().reshape(batch.size, -1).float() for part in leaves(batch[:3]) if part.ndim]
            return torch.cat([part / unit for part, unit in zip(parts, units, strict=True)], 1)

        inputs, targets = ([part for part in leaves(side) if part.ndim] for side in (rows[:2], rows.targets))
        spreads = [float(part.to_dense().float().var(0).sum().nan_to_num(0)) ** 0.5 or 1.0 for part in inputs + targets]
        units = spreads[: len(inputs)] + [spread / PROBE_ROWS for spread in spreads[len(inputs) :]]
        wanted, best, distance = flat(rows), rows, torch.full((rows.size,), torch.inf, device=self.device)
        for batch in (batch for batch in self.examples if batch.row_shapes == rows.row_shapes):
            distances = torch.cdist(wanted, flat(batch))
            nearer = distances.amin(1) < distance
            choice = torch.where(nearer, rows.size + distances.argmin(1), torch.arange(rows.size, device=self.device))
            best, distance = join_commonest_shape([best, batch]).rows(choice), distance.minimum(distances.amin(1))
        return best

    def own(self, positions: Tensor) -> Tensor:
        """Of positions among all n examples, those in this shard, counted from its start."""
        positions = positions - self._span[0]
        return positions[(positions >= 0) & (positions < self.size)]

    def read(self, positions: Tensor) -> list[Batch]:
        if self.indexed:
            keys = [self.keys[position] for position in positions.tolist()]
            try:
                return [self._load(keys)]
            except InputError:
                for key in keys:  # so that the error names the row of the dataset, not of the sample
                    self._load([key], key if isinstance(key, int) else 0)
                raise
        parts, start = [], 0
        for batch in self.examples:
            inside = positions[(positions >= start) & (positions < start + batch.size)] - start
            parts += [batch.rows(inside.to(self.device))] if len(inside) else []
            start += batch.size
        return parts

    def shuffling(self) -> Any:
        """The loader, or a shuffled copy if it reads an indexed dataset in order."""
        sampler = batch_sampler(self.loader)
        if type(sampler) is not BatchSampler or not isinstance(sampler.sampler, SequentialSampler):
            return self.loader
        return resampled(
            self.loader, BatchSampler(RandomSampler(range(len(sampler.sampler))), sampler.batch_size, False)
        )

    def passes(self, loader: Any) -> Iterator[Batch]:
        while True:
            batch = None
            for batch in map(self.examples.convert, loader):
                yield batch
            if batch is None:
                raise InputError("The data gave no batches on a later pass. Pass a list of batches or a DataLoader.")

    def _load(self, keys: Keys, first_row: int = 0) -> Batch:
        if self._tensors is not None:  # all at once, which is many times faster
            return self.examples.convert(list(self._tensors[torch.tensor(keys, device="cpu")]), first_row)
        (raw,) = resampled(self.loader, [keys], once=True)
        return self.examples.convert(raw, first_row)


def fingerprints(batch: Batch) -> np.ndarray:
    """A hash of each row's inputs and targets. Zeros that pad a row leave it as it is."""
    total = np.zeros(batch.size, np.int64)
    for at, tensor in enumerate(part.to_dense() for part in leaves(batch[:3]) if part.ndim):
        bits = tensor.float().view(torch.int32) if tensor.is_floating_point() else tensor
        values = bits.reshape(len(tensor), -1).numpy(force=True).astype(np.int64)
        factors = np.arange(at, at + values.shape[1]) * 0x1E3779B97F4A7C15 + 0x2545F4914F6CDD1D
        total = total * 31 + values @ (factors ^ (factors >> 29) | 1)
    return total ^ (total >> 32)


def shuffled(n: int, seed: int) -> Tensor:
    """The same order on every rank and device, without touching the global random state."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed), device="cpu")
