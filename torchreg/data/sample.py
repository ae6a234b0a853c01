"""Examples by position: even samples of all the data, endless minibatches, and whether passes differ."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, TensorDataset, default_collate

from .. import ranks
from ..batch import Batch, join_commonest_shape
from ..errors import InputError
from ..tensors import leaves, map_arrays, same_values
from .examples import PROBE_ROWS, Examples

TELLING_ROWS = 64  # no shuffle leaves this many targets in place


class Sample(NamedTuple):
    batch: Batch
    n: int  # examples in all the data
    paired: bool  # the second half holds other augmentations of the first half's examples


class Sampler:
    """This rank's shard, read by position. A loader over an indexed dataset loads only the rows asked for."""

    def __init__(self, examples: Examples) -> None:
        self.examples, self.device = examples, examples.layout.device
        loader: Any = examples.source
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        self.loader = loader if indexed and loader.batch_sampler is not None else None
        plain = (
            self.loader is not None and type(loader.dataset) is TensorDataset and loader.collate_fn is default_collate
        )
        self._tensors = loader.dataset if plain else None  # whose rows can be taken all at once

    @cached_property
    def keys(self) -> list[Any]:
        """The sampler's, so that rows which it leaves out are never read."""
        return [] if self.loader is None else sorted(chain.from_iterable(self.loader.batch_sampler))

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
        own = self._stream_augments() if self.loader is None else self._tensors is None and self._loader_augments()
        return any(ranks.gathered(own, self.device))

    def _loader_augments(self) -> bool:
        assert self.loader is not None
        rows = list(range(min(len(self.loader.dataset), 2 * PROBE_ROWS)))
        return not same_values(*(self.examples.convert(self._load(rows)) for _ in range(2)))

    def _stream_augments(self) -> bool:
        """Whether two passes begin with other inputs for the same targets. A shuffled stream cannot be told."""
        if self.examples.whole is not None or isinstance(self.examples.source, list):
            return False
        if next(iter(self.examples.source), None) is None:  # a stream that can be read only once
            return False
        first, second = (self._beginning() for _ in range(2))
        targets = leaves(first.targets)
        varied = any((part != part[:1]).any() for part in targets if part.ndim)
        return varied and same_values(targets, second.targets) and not same_values(first, second)

    def _beginning(self) -> Batch:
        parts: list[Batch] = []
        for batch in self.examples:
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
        positions = positions - self._span[0]
        return positions[(positions >= 0) & (positions < self.size)]

    def read(self, positions: Tensor) -> list[Batch]:
        if self.loader is not None:
            keys = [self.keys[position] for position in positions.tolist()]
            try:
                return [self.examples.convert(self._load(keys))]
            except InputError:
                for key in keys:  # so that the error names the row of the dataset, not of the sample
                    self.examples.convert(self._load([key]), key if isinstance(key, int) else 0)
                raise
        parts, start = [], 0
        for batch in self.examples:
            inside = positions[(positions >= start) & (positions < start + batch.size)] - start
            parts += [batch.rows(inside.to(self.device))] if len(inside) else []
            start += batch.size
        return parts

    def stream(self) -> Iterator[Batch]:
        """Pass after pass, shuffled if the loader reads an indexed dataset in order."""
        raw, loader = self.examples.source, self.loader
        if loader is not None and isinstance(loader.sampler, SequentialSampler) and loader.batch_size:
            options = {name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")}
            raw = DataLoader(loader.dataset, loader.batch_size, shuffle=True, **options)
        while True:
            batch = None
            for batch in map(self.examples.convert, raw):
                yield batch
            if batch is None:
                raise InputError("The data gave no batches on a later pass. Pass a list of batches or a DataLoader.")

    def _load(self, keys: list[Any]) -> Any:
        assert self.loader is not None
        if self._tensors is not None:
            return list(self._tensors[torch.tensor(keys, device="cpu")])
        return self.loader.collate_fn([self.loader.dataset[key] for key in keys])


def shuffled(n: int, seed: int) -> Tensor:
    """The same order on every rank and device, without touching the global random state."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed), device="cpu")
