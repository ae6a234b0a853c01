"""One re-iterable of checked batches, whatever form the data came in."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ..errors import InputError
from ..wrapped.layout import Layout
from .tensors import as_tensor, check_finite, is_array, join_rows, leaves, map_arrays, take_rows

Unpack = Callable[[Any], tuple[Any, Any]]
DATASET_BATCH = 256
PROBE_ROWS = 8
EMPTY = "The data is empty, or is an iterator that has been used up. Pass some examples."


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

    def rows(self, rows: slice | Tensor) -> "Batch":
        return take_rows(self, rows)

    def split(self, rows: int) -> Iterator["Batch"]:
        size = self.size
        for start in range(0, size, rows):
            yield self if size <= rows else self.rows(slice(start, start + rows))


class Batches:
    """Batches on the model's device, with floating-point inputs in its dtype.

    `whole` is the single batch of data that came as tensors, and None for a loader. `sample` is the first few
    rows and `sample_output` the model's output on them, for which the model must be in eval mode.
    """

    def __init__(
        self,
        data: Any,
        layout: Layout,
        unpack: Unpack | None = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> None:
        self.layout, self.unpack = layout, unpack
        self._extras = {"sample_weight": sample_weight, "groups": groups}
        self._group_ids: dict[Any, int] = {}
        self._float_from_ndim = 99  # integer inputs with at least this many dimensions are features
        if type(data) is TensorDataset:
            data = data.tensors
        elif isinstance(data, list) and data and all(map(is_array, data)):
            data = tuple(data)
        self._in_memory = isinstance(data, tuple) or (isinstance(data, Mapping) and unpack is not None)
        self.source: Iterable[Any] = [data] if self._in_memory else _reiterable(data)
        self.whole: Batch | None = None
        self._begun: Iterator[Any] | None = None
        first = self._cast_integer_features(self._peek())
        self.whole = first if self._in_memory else None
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
            taken.append(raw)
            batch = self.convert(raw, sum(part.size for part in parts))
            if batch.size and (not parts or _shapes(batch) == _shapes(parts[0])):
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

    @cached_property
    def augments(self) -> bool:
        """Whether a loader gives other values for the same examples on each pass."""
        loader = self.source
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            return False
        dataset: Any = loader.dataset
        if isinstance(dataset, IterableDataset):
            return False
        rows = range(min(len(dataset), 2 * PROBE_ROWS))
        draws = [self.convert(loader.collate_fn([dataset[row] for row in rows])) for _ in range(2)]
        return not all(a.is_sparse or a.equal(b) for a, b in zip(*map(leaves, draws), strict=True))

    def convert(self, raw: Any, first_row: int = 0) -> Batch:
        """Check one batch as the user's loader gives it."""
        weights, groups = (self._extra(raw, name) for name in self._extras)
        inputs, targets = self.unpack(raw) if self.unpack else self._split(raw)
        args, kwargs = self._arguments(inputs)
        args, kwargs = map_arrays(self._input, (args, kwargs))
        if isinstance(targets, list) and not leaves(targets):
            targets = np.asarray(targets)
        batch = Batch(
            args,
            kwargs,
            map_arrays(lambda values: self._on_device(as_tensor(values)), targets),
            None if weights is None else self._weights(weights),
            None if groups is None else self._groups(groups),
        )
        lengths = [len(tensor) for tensor in leaves(batch) if tensor.ndim]
        if len(set(lengths)) > 1:
            raise InputError(
                f"The inputs, targets, weights and groups of a batch differ in length: {lengths}. "
                "Each needs one row per example, along its first dimension."
            )
        check_finite((args, kwargs), "inputs", first_row)
        check_finite(batch.targets, "targets", first_row)
        check_finite(batch.weights, "sample weights", first_row)
        return batch

    def _split(self, raw: Any) -> tuple[Any, Any]:
        if not isinstance(raw, tuple | list) or len(raw) < 2:
            raise InputError(
                f"A batch must be (inputs..., target), but this one is a {type(raw).__name__}. "
                "Pass unpack=, a function from a batch to (inputs, targets)."
            )
        taken = {key % len(raw) for key in self._extras.values() if isinstance(key, int)}
        *inputs, targets = (part for position, part in enumerate(raw) if position not in taken)
        return inputs[0] if len(inputs) == 1 else tuple(inputs), targets

    @cached_property
    def _forward(self) -> inspect.Signature:
        return inspect.signature(self.layout.model.forward)

    def _arguments(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Spread a tuple or dict over the arguments of `forward` if it fits them, else pass it whole."""
        if isinstance(inputs, list) and not leaves(inputs):
            return (np.asarray(inputs),), {}
        if not isinstance(inputs, Mapping | tuple | list):
            return (inputs,), {}
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
        try:
            self._forward.bind(*args, **kwargs)
        except TypeError:
            return (inputs,), {}
        return args, kwargs

    def _on_device(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta or self.layout.device.type == "meta":
            raise InputError(
                f"The data is on device {tensor.device} and the model on {self.layout.device}. "
                "Put both on a device that holds values."
            )
        return tensor.to(self.layout.device)

    def _input(self, values: Any) -> Tensor:
        tensor = self._on_device(as_tensor(values))
        is_feature = tensor.is_floating_point() or tensor.ndim >= self._float_from_ndim
        return tensor.to(self.layout.dtype) if is_feature else tensor

    def _cast_integer_features(self, first: Batch) -> Batch:
        """Integers may be ids or counts. Find the least casting with which the model runs."""
        errors = []
        for ndim in (self._float_from_ndim, 2, 1):
            self._float_from_ndim = ndim
            args, kwargs = map_arrays(self._input, (first.args, first.kwargs))
            try:
                probe_args, probe_kwargs = take_rows((args, kwargs), slice(PROBE_ROWS))
                self.sample_output = self.layout.model(*probe_args, **probe_kwargs)
            except (RuntimeError, TypeError, IndexError, ValueError) as error:
                errors.append(error)
            else:
                return first._replace(args=args, kwargs=kwargs)
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in leaves((first.args, first.kwargs)))
        raise InputError(f"The model cannot take inputs of shape {shapes}: {errors[0]}") from errors[0]

    def _extra(self, raw: Any, name: str) -> Any:
        given = self._extras[name]
        if given is None:
            return None
        if callable(given):
            return given(raw)
        if isinstance(given, int | str):
            try:
                return raw[given]
            except (LookupError, TypeError) as error:
                raise InputError(f"{name}={given!r} is not a position or key of the batch.") from error
        if not self._in_memory:
            raise InputError(
                f"With a loader, {name} must come from the batch, because shuffling would misalign an array. "
                "Pass its position or key in the batch, or a function of the batch."
            )
        return given

    def _weights(self, values: Any) -> Tensor:
        weights = self._on_device(as_tensor(values)).double().reshape(-1)
        if (weights < 0).any():
            raise InputError("sample_weight has negative values. Weights must be zero or more.")
        return weights

    def _groups(self, values: Any) -> Tensor:
        labels: Sequence[Any] = values.tolist() if hasattr(values, "tolist") else list(values)
        if any(label is None or str(label) in ("nan", "<NA>", "NaT") for label in labels):
            raise InputError("groups has missing ids. Give each such row an id of its own.")
        ids = [self._group_ids.setdefault(str(label), len(self._group_ids)) for label in labels]
        return torch.tensor(ids, device=self.layout.device, dtype=torch.long)


def _shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in leaves(batch)]


def _reiterable(data: Any) -> Iterable[Any]:
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=DATASET_BATCH)
    if isinstance(data, Iterator):
        raise InputError(
            "The data is an iterator, which is used up after one pass. Pass a list of batches or a DataLoader."
        )
    if is_array(data) or not isinstance(data, Iterable):
        raise InputError(
            f"The data is a {type(data).__name__}. Pass a tuple (x, y), a Dataset or a re-iterable of batches."
        )
    return data
