"""What torchreg's own training reads: endless minibatches, at first without the rows that are held back."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from .. import ranks
from ..batch import Batch, join_commonest_shape
from ..data.held_back import KeySplit, Split, StreamSplit, seen_rows
from ..data.loaders import tickets
from ..data.sample import fingerprints, shuffled
from ..tensors import leaves
from .tuner import OnlineTuner

BATCH_SCALE, LARGEST_BATCH = 8, 512  # a minibatch has sqrt(BATCH_SCALE * n) examples
HELD_SHARE, MOST_HELD, FEWEST_HELD = 0.2, 500, 4  # all rows are trained on while the rate cools, so this costs little
FEWEST_DISTINCT = 40  # rows. Fewer are the cells of a table of counts, which new data repeats as well


class Minibatches:
    """`endless` gives each with its share of the step's mean loss. Rows of one group are held back together."""

    def __init__(self, tuner: OnlineTuner) -> None:
        self.tuner, self.sampler, self.device = tuner, tuner.sampler, tuner.layout.device
        examples, n = tuner.examples, tuner.sampler.n
        self.wanted = min(HELD_SHARE * n, MOST_HELD) * (HELD_SHARE * n >= FEWEST_HELD)
        self.grouped = examples.sample.groups is not None
        self.split = Split(examples.convert, tuner.limit / 4, {})
        if (whole := self._in_memory()) is not None:
            if ranks.count() == 1 and tuner.objective.examples is not None:
                tuner.objective.examples.check_variety(examples.sample_output, whole.targets)
            size = min(math.sqrt(BATCH_SCALE * n), LARGEST_BATCH, tuner.chunk)
            steps = math.ceil(n / size)
            self.endless = self._shuffled(whole, self._hold_back(whole))
        else:
            steps = math.ceil(self.sampler.size / next(iter(examples)).size)
            self.endless = self._streamed(self._held_loader())
        self.epoch = max(ranks.gathered(steps, self.device))  # steps

    def rows(self) -> tuple[list[Batch], list[Batch]]:
        """Seen and new ones, of all ranks."""
        self.split.share_with_ranks()
        by_rank = ranks.gathered((self.split.seen, self.split.new), self.device)
        seen, new = ([batch for pair in by_rank for batch in pair[side] if batch.size] for side in range(2))
        return seen, new

    def _in_memory(self) -> Batch | None:
        """The shard as one batch, if every rank's is fixed, of one shape and small enough."""
        examples, sampler = self.tuner.examples, self.sampler
        whole = examples.whole
        small = 2 * self.tuner.row_bytes * sampler.size <= self.tuner.limit / 4
        if not sampler.augments and whole is None and small and self.tuner.objective.separable:
            whole = join_commonest_shape(sampler.read(torch.arange(sampler.size, device="cpu")))
        usable = whole is not None and whole.size == sampler.size
        return whole if all(ranks.gathered(usable, self.device)) else None

    def _hold_back(self, whole: Batch) -> Tensor:
        """The positions, among all ranks' rows, of those that train from the start."""
        n, units = self.sampler.n, self._units(whole)
        drawn = torch.from_numpy(tickets(units))
        held = drawn < drawn.sort().values[round(self.wanted)]
        held = held if held.any() or not self.wanted else (drawn == drawn.min()) & (drawn < drawn.max())
        order = shuffled(n, 0)
        for name, positions in (
            ("new", order[held[order]][:MOST_HELD]),
            ("seen", order[~held[order]][: round(seen_rows(MOST_HELD))]),
        ):
            rows = int(self.split.limit / 2 / self.tuner.row_bytes) + 2
            own = self.sampler.own(positions[:rows].sort().values)
            setattr(self.split, name, [whole.rows(own.to(self.device))])
        return (~held).nonzero()[:, 0]

    def _units(self, whole: Batch) -> np.ndarray:
        """Of each row of all ranks: its group, or else the first row of which it is a copy."""
        if whole.groups is not None:
            (groups,) = leaves(self.tuner.examples.from_all_ranks(Batch((), {}, None, None, whole.groups)))
            return groups.numpy(force=True)
        parts = whole.split(self.tuner.chunk)
        marks = np.concatenate(
            ranks.gathered([mark for part in parts for mark in fingerprints(part).tolist()], self.device)
        )
        _, first, copy_of = np.unique(marks, return_index=True, return_inverse=True)
        if len(first) < FEWEST_DISTINCT:
            return np.arange(len(marks))
        self.grouped = len(first) < len(marks) / 2
        return first[copy_of]

    def _shuffled(self, whole: Batch, kept: Tensor) -> Iterator[tuple[Batch, float]]:
        """Each rank takes its own rows of the minibatches that one process would form."""
        for epoch in count():
            order = kept[shuffled(len(kept), epoch)] if self.split.holding else shuffled(self.sampler.n, epoch)
            for positions in order.tensor_split(self.epoch):
                own = self.sampler.own(positions) if ranks.count() > 1 else positions
                # Batch normalisation needs two rows, and a repeated row leaves the mean loss as it is.
                rows = own.repeat(2) if len(own) == 1 else own
                yield whole.rows(rows.to(self.device)), len(own) / max(len(positions), 1)

    def _held_loader(self) -> object:
        """Augmented rows of a stream cannot be known again, unless by their group, so none of them is held back."""
        sampler, read, limit = self.sampler, self.split.read, self.split.limit
        loader, grouped = sampler.shuffling(), self.grouped
        if sampler.indexed and not grouped:
            self.split = KeySplit(read, limit, {}).choose(loader, lambda _: self.wanted)
        elif grouped or not sampler.augments:
            self.split = StreamSplit(read, limit, {}).choose(HELD_SHARE, self.wanted / ranks.count())
        return self.split.wrap(loader)

    def _streamed(self, loader: object) -> Iterator[tuple[Batch, float]]:
        for batch in self.sampler.passes(loader):
            for part in batch.split(self.tuner.chunk):
                rows = part.rows(torch.zeros(2, dtype=torch.long, device="cpu")) if part.size == 1 else part
                yield rows, self.sampler.size / self.sampler.n
