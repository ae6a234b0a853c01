"""One re-iterable of checked batches, whatever form the data came in."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from .. import ranks
from ..batch import Batch
from ..errors import InputError
from ..memory import LEAST_REFUSED, require
from ..tensors import check_finite, check_resolved, is_array, join_rows, leaves, map_arrays, stored_bytes
from ..wrapped.layout import Layout
from .reader import BatchReader, Unpack

DATASET_BATCH = 256
PROBE_ROWS = 8
PART = 2**23  # bytes
EMPTY = "The data is empty, or is an iterator that has been used up. Pass some examples."


class Examples:
    """Batches on the model's device, with floating-point inputs in its dtype. Nothing changes them.

    `whole` is the single batch of data that came as tensors. It is None for a loader, and for tensors whose copy on
    that device and in that dtype would take over a quarter of `limit`, which are converted in parts. `sample`
    is the first few rows and `sample_output` the model's output on them, in eval mode.
    """

    def __init__(
        self,
        data: Any,
        layout: Layout,
        unpack: Unpack | None = None,
        sample_weight: Any = None,
        groups: Any = None,
        limit: float = math.inf,
    ) -> None:
        self.layout = layout
        self._float_from_ndim = 99  # integer inputs with at least this many dimensions are features
        if type(data) is TensorDataset:
            data = data.tensors
        elif isinstance(data, list) and data and all(map(is_array, data)):
            data = tuple(data)
        in_memory = isinstance(data, tuple) or (isinstance(data, Mapping) and unpack is not None)
        self._read = BatchReader(layout, unpack, sample_weight, groups, in_memory)
        self.source: Iterable[Any] = self._parts(self._batch(data), limit / 4) if in_memory else _reiterable(data)
        self.whole: Batch | None = None
        self._begun: Iterator[Any] | None = None
        first = self._first_rows()
        self.whole = first if in_memory and len(list(self.source)) == 1 else None
        self.sample = first.rows(slice(PROBE_ROWS))
        shapes = [tuple(part.shape) for part in leaves(self.sample_output)]
        if not any(shape[:1] == (self.sample.size,) for shape in shapes):
            raise InputError(
                f"The model must give one row of output per example, but for {self.sample.size} examples it gave "
                f"shape {', '.join(map(str, shapes)) or 'None'}. Give the inputs the shape (n, features)."
            )

    def __iter__(self) -> Iterator[Batch]:
        if self.whole is not None:
            yield self.whole
            return
        seen = 0
        raws, self._begun = self._begun or self.source, None
        for raw in raws:
            batch = self.convert(raw, seen)
            size = batch.size
            seen += size
            if size:
                yield batch
        if not seen:
            raise InputError(EMPTY)

    def _peek(self) -> Batch:
        """The first rows. The first pass takes up where this stops, so a stream loses nothing."""
        raws, taken = iter(self.source), []
        parts: list[Batch] = []
        for raw in raws:
            batch = self._batch(raw)
            taken.append(raw)
            if batch.size and (not parts or batch.row_shapes == parts[0].row_shapes):
                parts.append(batch)
            if parts and max(len(taken), sum(part.size for part in parts)) >= PROBE_ROWS:
                break
        if not parts:
            raise InputError(EMPTY)
        # Persistent workers have one iterator, which anyone who iterates the loader restarts.
        self._begun = None if getattr(self.source, "persistent_workers", False) else chain(taken, raws)
        return join_rows(parts)

    def joined(self) -> Batch:
        """One pass over the data, as a single batch."""
        return join_rows(list(self))

    def within(self, limit: float) -> list[Batch]:
        """One pass, refused as soon as a loader's batches take more than `limit` bytes."""
        batches, size = [], 0
        for batch in self:
            batches.append(batch)
            size += (
                0 if self.whole is not None else 2 * sum(stored_bytes(tensor) for tensor in leaves(batch))
            )  # and joined
            require(size, limit, "Holding the loader's data for exact fits", 'Use path="network"')
        return batches

    def held(self) -> "Examples":
        """One pass, kept in memory, for readers that must see the same rows in the same order."""
        return self.of(self.joined())

    def pooled(self, inputs: bool = True) -> "Examples":
        """Every rank's examples on each rank, with their inputs or only their targets."""
        if ranks.count() == 1:
            return self
        local = join_rows([batch if inputs else batch._replace(args=(), kwargs={}) for batch in self])
        everything = self.of(self.from_all_ranks(local))
        first = ranks.gathered((self.sample, self.sample_output), self.layout.device)[0]
        everything.sample, everything.sample_output = first
        return everything

    def from_all_ranks(self, local: Batch) -> Batch:
        device = self.layout.device
        if local.groups is not None:  # each rank has numbered the labels in the order in which it met them
            by_rank = ranks.gathered(list(self._read.group_ids), device)
            ids = {label: at for at, label in enumerate(dict.fromkeys(chain.from_iterable(by_rank)))}
            common = torch.tensor([ids[label] for label in by_rank[ranks.own()]], device=device)
            local = local._replace(groups=common[local.groups])
        return join_rows(ranks.gathered(local, device))

    def of(self, whole: Batch) -> "Examples":
        """Of the same model, with these rows, which have been checked."""
        other = copy.copy(self)
        other.whole, other.source, other._begun = whole, [whole], None
        return other

    def convert(self, raw: Any, first_row: int = 0) -> Batch:
        """Check one batch as the user's loader gives it."""
        return _finite(self._cast(self._batch(raw)), first_row)

    def _is_feature(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() or tensor.ndim >= self._float_from_ndim

    def _batch(self, raw: Any) -> Batch:
        return raw if isinstance(raw, Batch) else Batch(*self._read(raw))

    def _parts(self, whole: Batch, budget: float) -> list[Batch]:
        device, dtype = self.layout.device, self.layout.dtype
        moved = [
            part
            for part in leaves(whole[:2])
            if not part.is_sparse and (part.device != device or (self._is_feature(part) and part.dtype != dtype))
        ]
        needed = sum(part.numel() for part in moved) * dtype.itemsize
        return (
            [whole]
            if needed <= max(budget, LEAST_REFUSED)
            else list(whole.split(math.ceil(whole.size * PART / needed)))
        )

    def _cast(self, batch: Batch) -> Batch:
        device, dtype = self.layout.device, self.layout.dtype
        inputs = map_arrays(lambda tensor: tensor.to(device, dtype if self._is_feature(tensor) else None), batch[:2])
        wide = self.layout.wide
        labels = map_arrays(
            lambda tensor: tensor.to(device, wide if tensor.dtype == torch.float64 else None), batch[2:]
        )
        return Batch(*inputs, *labels)

    def _first_rows(self) -> Batch:
        """Integers may be ids or counts. Find the least casting with which the model runs."""
        given = self._peek()
        rows, errors = given.rows(slice(PROBE_ROWS)), []
        first = _finite(self._cast(given))
        for ndim in (self._float_from_ndim, 2, 1):
            self._float_from_ndim = ndim
            probe = self._cast(rows)
            try:
                self.sample_output = self.layout.model(*probe.args, **probe.kwargs)
                break
            except (RuntimeError, TypeError, IndexError, ValueError) as error:
                errors.append(error)
        else:
            raise _refusal(given, errors[0]) from errors[0]
        for what, part in (("inputs", rows[:2]), ("targets", rows.targets)):
            for tensor in filter(self._is_feature, leaves(part)):
                check_resolved(tensor, self.layout.dtype, what)
        return self._cast(first) if errors else first


def _finite(batch: Batch, first_row: int = 0) -> Batch:
    check_finite((batch.args, batch.kwargs), "inputs", first_row)
    check_finite(batch.targets, "targets", first_row)
    check_finite(batch.weights, "sample weights", first_row)
    return batch


def _refusal(batch: Batch, error: Exception) -> InputError:
    """Why the model cannot run on the batch."""
    shapes = [tuple(tensor.shape) for tensor in leaves((batch.args, batch.kwargs))]
    listed = ", ".join(map(str, shapes[:4])) + ", ..." * (len(shapes) > 4)
    advice = (
        " Each input is one array with a row per example: give a lone feature the shape (n, 1), stack a list of "
        "rows, and put a list of single examples in a DataLoader."
    )
    flat = all(len(shape) < 2 for shape in shapes) and not isinstance(error, InputError)
    return InputError(f"The model cannot take inputs of shape {listed}: {str(error).rstrip('.')}.{advice * flat}")


def _reiterable(data: Any) -> Iterable[Any]:
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=DATASET_BATCH)
    if isinstance(data, Iterator):
        raise InputError(
            "The data is an iterator, which is used up after one pass. Pass a list of batches or a DataLoader."
        )
    if is_array(data) or isinstance(data, str) or not isinstance(data, Iterable):
        raise InputError(
            f"The data is a {type(data).__name__}. Pass a tuple (x, y), a Dataset or a re-iterable of batches."
        )
    return data
