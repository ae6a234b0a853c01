"""Keep some rows out of a training loop for a while, and keep them and some training rows at hand."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch

from .. import ranks
from ..batch import Batch
from ..errors import InputError
from ..tensors import leaves, stored_bytes, take_rows
from .graph import Mask, has_rows, with_mask
from .loaders import Keys, Proxy, batch_sampler, chunked, length, plain, resampled, tickets
from .sample import fingerprints

Read = Callable[[Any], Batch]
SEEN_PER_NEW, FEWEST_SEEN = 2, 256  # training rows are free to take, so their noise should be the smaller one
WINDOW = 256  # batches, within which a held-back row finds its stand-in


class Split:
    """`new` are batches that the model has not trained on, and `seen` are batches that it has.

    This base class holds nothing back. `state` is plain data, from which a split takes the same rows again.
    """

    def __init__(self, read: Read, limit: float, state: dict[str, Any]) -> None:
        self.read, self.limit, self.state = read, limit, state
        self.new: list[Batch] = []
        self.seen: list[Batch] = []
        self.holding = True
        self.in_use = True  # False while the loader from `wrap` has not been read

    def wrap(self, loader: Any) -> Any:
        """The same number of batches, without the held-back rows while `holding`."""
        return loader

    def share_with_ranks(self) -> None:
        """Every rank calls this together, before it reads `new`."""

    def take(self, raws: Iterable[Any], rows: float = np.inf) -> list[Batch]:
        """The first batches, within half of the memory limit."""
        batches, size = [], 0
        for batch in map(self.read, raws):
            batches.append(batch)
            rows, size = rows - batch.size, size + _bytes(batch)
            if rows <= 0 or size > self.limit / 2:
                break
        return batches


def seen_rows(held: float) -> float:
    return max(SEEN_PER_NEW * held, FEWEST_SEEN)


class KeySplit(Split):
    """For a loader over an indexed dataset. A key's ticket decides, so that all ranks agree."""

    def choose(self, loader: Any, wanted: Callable[[int], float]) -> "KeySplit":
        sampler, device = batch_sampler(loader), torch.device("cpu")
        batches = [plain(keys) for keys in islice(sampler, length(sampler) or WINDOW)]
        if len(self.state.get("new", ())) != ranks.count():
            keys = list(dict.fromkeys(chain.from_iterable(batches)))
            n, drawn = ranks.span(len(keys), device)[1], tickets(keys)
            n = self.state["n"] if "new" in self.state else n  # the same tickets on another number of ranks
            share = wanted(n) / n
            chosen = {"new": drawn < share, "seen": drawn >= max(share, 1 - seen_rows(share * n) / n)}
            for name, where in chosen.items():
                self.state[name] = ranks.gathered([keys[at] for at in where.nonzero()[0]], device)
            self.state.update(n=n, held=share * n)
        new, seen = ([list(map(_hashable, keys)) for keys in self.state[name]] for name in ("new", "seen"))
        self.held, size = set(chain.from_iterable(new)), max(map(len, batches))
        self.new, self.seen = (
            self.take(resampled(loader, chunked(keys[ranks.own()], size), once=True)) for keys in (new, seen)
        )
        self.in_use = False
        return self

    def wrap(self, loader: Any) -> Any:
        return resampled(loader, _Without(batch_sampler(loader), self))


class _Without(Proxy):
    def __init__(self, sampler: Any, split: KeySplit) -> None:
        super().__init__(sampler)
        self._split = split

    def __iter__(self) -> Iterator[Keys]:
        split, batches = self._split, iter(self._inner)
        split.in_use = True
        # Batches of one size keep it. Those grouped by length or class would be spoilt by a stranger.
        refills = hasattr(self._inner, "batch_size")
        while window := [plain(keys) for keys in islice(batches, WINDOW)]:
            spare = cycle(key for keys in reversed(window) for key in keys if key not in split.held)
            for keys in window:
                kept = [key for key in keys if key not in split.held] if split.holding else keys
                yield kept + list(islice(spare, len(keys) - len(kept) if refills else int(not kept))) or keys


class StreamSplit(Split):
    """For any other batches. Rows are collected as they pass, and known again by their values or their group."""

    def choose(self, share: float, rows: float) -> "StreamSplit":
        self.share, self.rows, self.in_use = share, {"new": rows, "seen": seen_rows(rows)}, False
        self.marks = {name: set(self.state.setdefault(name, [])) for name in self.rows}
        self.kept: dict[str, set[int]] = {name: set() for name in self.rows}
        self.met: set[int] = set()  # of the held-back rows, in this pass
        self.size = 0
        self.state.setdefault("held", rows)
        return self

    def wrap(self, loader: Any) -> Any:
        return _Filtered(loader, self)

    def share_with_ranks(self) -> None:
        for name in self.marks:
            self.marks[name] = set().union(*ranks.gathered(self.marks[name], torch.device("cpu")))
            self.state[name] = sorted(self.marks[name])
        if 0 < (held := len(self.marks["new"])) < self.rows["new"] / 2:  # the stream repeats a few rows
            self.state.update(n=held / self.share, held=held)

    def sift(self, raw: Any) -> np.ndarray:
        """Collect a batch's rows, and say which of them are held back."""
        batch = self.read(raw)
        if not has_rows(batch):
            raise InputError(
                "No row can be held back from these batches, whose tensors differ in length. Pass validation=, or "
                "a DataLoader over an indexed dataset."
            )
        marks = fingerprints(batch)
        units = marks if batch.groups is None else batch.groups.numpy(force=True)
        drawn = tickets(units)
        for name, eligible in (("new", drawn < self.share), ("seen", drawn >= 1 - SEEN_PER_NEW * self.share)):
            known, kept, rows = self.marks[name], self.kept[name], []
            for row in eligible.nonzero()[0].tolist():
                unit, mark, room = int(units[row]), int(marks[row]), self.size < self.limit
                if unit not in known and max(len(known), len(kept)) < self.rows[name] and room:
                    known.add(unit)
                    self.state[name].append(unit)
                if unit in known and mark not in kept and len(kept) < self.rows[name] and room:
                    kept.add(mark)
                    rows.append(row)
            if rows:
                getattr(self, name).append(part := batch.rows(torch.tensor(rows, device="cpu")))
                self.size += _bytes(part)
        held = np.array([unit in self.marks["new"] for unit in units.tolist()], bool)
        self.met.update(units[held].tolist())
        return held


class _Filtered(Proxy):
    def __init__(self, loader: Any, split: StreamSplit) -> None:
        super().__init__(loader)
        self._split = split

    def __iter__(self) -> Iterator[Any]:
        split, latest = self._split, None
        known = set(split.marks["new"])  # from earlier passes
        split.in_use, split.met = True, set()
        for raw in self._inner:
            if split.holding and (held := split.sift(raw)).any():
                others = (~held).nonzero()[0]
                rows = np.concatenate([others, np.resize(others, held.sum())])
                raw = take_rows(raw, torch.from_numpy(rows)) if len(others) else latest
            if (latest := raw) is not None:
                yield raw
        if split.holding and len(known & split.met) < len(known) / ranks.count() / 2:
            warnings.warn(
                "The held-back rows did not come again in this pass. If the stream augments them, the model trains "
                "on them unnoticed, and both the decay and the risk come out too low. Pass validation=.",
                stacklevel=2,
            )


class MaskSplit(Split):
    """For one batch that is a whole graph. The held-back nodes leave its mask."""

    def choose(self, raw: Any, mask: Mask, wanted: Callable[[int], float]) -> "MaskSplit":
        nodes, n = mask.nodes.cpu(), len(mask.nodes)
        held = torch.from_numpy(tickets(range(n)) < wanted(n) / n)
        self.batch, new = (with_mask(raw, mask, mask.narrowed(nodes[where])) for where in (~held, held))
        self.new, self.seen, self.in_use = [self.read(new)], [self.read(self.batch)], False
        if any(
            tensor.equal(mask.values) for tensor in leaves(self.seen[0].targets) if tensor.dtype == mask.values.dtype
        ):
            raise InputError("The node mask must be a tensor in the batch, not one that unpack= makes.")
        self.state.update(n=n, held=wanted(n))
        return self

    def wrap(self, loader: Any) -> Any:
        return _Masked(loader, self)


class _Masked(Proxy):
    def __init__(self, loader: Any, split: MaskSplit) -> None:
        super().__init__(loader)
        self._split = split

    def __iter__(self) -> Iterator[Any]:
        self._split.in_use = True
        return iter([self._split.batch] if self._split.holding else self._inner)


def _bytes(batch: Batch) -> int:
    return sum(map(stored_bytes, leaves(batch)))


def _hashable(key: Any) -> Any:
    """A saved tuple comes back as a list."""
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
