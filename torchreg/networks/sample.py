"""A few hundred examples drawn evenly from all the data, on every rank alike."""

from collections import defaultdict
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from .. import ranks
from ..data.batches import Batch, Batches
from ..data.tensors import join_rows, leaves, map_arrays, same_values
from ..errors import InputError

TELLING_ROWS = 64  # no shuffle leaves this many targets in place


class Sample(NamedTuple):
    batch: Batch
    n: int  # examples in all the data
    paired: bool  # the second half holds other augmentations of the first half's examples


class Source:
    """This rank's shard, read by position. A loader over an indexed dataset loads only the rows asked for."""

    def __init__(self, batches: Batches) -> None:
        self.batches, self.device = batches, batches.layout.device
        loader: Any = batches.source
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self.loader = loader if indexed and loader.batch_sampler is not None else None
        plain = (
            self.loader is not None and type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate
        )
        self._tensors = loader.dataset if plain else None  # whose rows can be taken all at once
        self.keys: list[Any] = []  # the sampler's, so that rows which it leaves out are never read
        if self.loader is not None:
            self.keys = sorted(chain.from_iterable(self.loader.batch_sampler))
        self.size = len(self.keys) or sum(batch.size for batch in batches)
        self.first, self.n = ranks.span(self.size, self.device)
        if self.n < 2:
            raise InputError("Learning a strength takes at least two examples.")

    @cached_property
    def augments(self) -> bool:
        own = self._stream_augments() if self.loader is None else self._tensors is None and self.batches.augments
        return any(ranks.gathered(own, self.device))

    def _stream_augments(self) -> bool:
        """Whether two passes begin with other inputs for the same targets. A shuffled stream cannot be told."""
        if self.batches.whole is not None or isinstance(self.batches.source, list):
            return False
        first, second = (self._beginning() for _ in range(2))
        targets = leaves(first.targets)
        varied = any((part != part[:1]).any() for part in targets if part.ndim)
        return varied and same_values(targets, second.targets) and not same_values(first, second)

    def _beginning(self) -> Batch:
        parts: list[Batch] = []
        for batch in self.batches:
            parts.append(batch)
            if sum(part.size for part in parts) >= TELLING_ROWS:
                break
        return join_commonest_shape(parts)

    def draw(self, rows: int, seed: int) -> Sample:
        copies = 2 if self.augments else 1
        chosen = self.own(shuffled(self.n, seed)[: rows // copies].sort().values)
        parts = [self.read(chosen) for _ in range(copies)] if len(chosen) else []
        by_rank = ranks.gathered(parts, self.device)
        in_order = [batch for copy in range(copies) for parts in by_rank if parts for batch in parts[copy]]
        batch = map_arrays(Tensor.to_dense, join_commonest_shape(in_order))  # sparse rows have few derivatives
        return Sample(batch, self.n, self.augments)

    def own(self, positions: Tensor) -> Tensor:
        """Of positions among all n examples, those in this shard, counted from its start."""
        positions = positions - self.first
        return positions[(positions >= 0) & (positions < self.size)]

    def read(self, positions: Tensor) -> list[Batch]:
        if self.loader is not None:
            keys = [self.keys[position] for position in positions.tolist()]
            try:
                return [self.batches.convert(self._load(keys))]
            except InputError:
                for key in keys:  # so that the error names the row of the dataset, not of the sample
                    self.batches.convert(self._load([key]), key if isinstance(key, int) else 0)
                raise
        parts, start = [], 0
        for batch in self.batches:
            inside = positions[(positions >= start) & (positions < start + batch.size)] - start
            parts += [batch.rows(inside.to(self.device))] if len(inside) else []
            start += batch.size
        return parts

    def _load(self, keys: list[Any]) -> Any:
        assert self.loader is not None
        if self._tensors is not None:
            return list(self._tensors[torch.tensor(keys, device="cpu")])
        return self.loader.collate_fn([self.loader.dataset[key] for key in keys])


def shuffled(n: int, seed: int) -> Tensor:
    """The same order on every rank and device, without touching the global random state."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed), device="cpu")


def batch_shape(batch: Batch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in leaves(batch))


def join_commonest_shape(batches: list[Batch]) -> Batch:
    """Batches that were padded to different lengths cannot be joined."""
    by_shape = defaultdict(list)
    for batch in batches:
        by_shape[batch_shape(batch)].append(batch)
    return join_rows(max(by_shape.values(), key=lambda alike: sum(batch.size for batch in alike)))
