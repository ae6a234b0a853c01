"""Find the inputs, targets, weights and groups in one batch, as the user's loader gives it."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..tensors import as_tensor, from_numbers, leaves, map_arrays
from ..wrapped.layout import Layout

Unpack = Callable[[Any], tuple[Any, Any]]


class BatchReader:
    """`in_memory` says that there is one batch, so that weights and groups may come as arrays beside it."""

    def __init__(self, layout: Layout, unpack: Unpack | None, sample_weight: Any, groups: Any, in_memory: bool) -> None:
        if unpack is not None and not callable(unpack):
            raise InputError(f"unpack= must be a function from a batch to (inputs, targets); got {unpack!r}.")
        self.layout, self.unpack, self._in_memory = layout, unpack, in_memory
        self._extras = {"sample_weight": sample_weight, "groups": groups}
        self.group_ids: dict[Any, int] = {}

    def __call__(self, raw: Any) -> tuple[Any, ...]:
        """As `fields`, checked to have one row per example."""
        batch = self.fields(raw)
        lengths = [len(tensor) for tensor in leaves(batch) if tensor.ndim]
        if len(set(lengths)) > 1:
            raise InputError(
                f"The inputs, targets, weights and groups of a batch differ in length: {lengths[:8]}. "
                "Each needs one row per example, along its first dimension."
            )
        return batch

    def fields(self, raw: Any) -> tuple[Any, ...]:
        """The fields of a `Batch`, as tensors in their own dtypes and on their own devices."""
        weights, groups = (self._extra(raw, name) for name in self._extras)
        inputs, targets = self._unpacked(raw)
        if isinstance(targets, list) and not leaves(targets):
            targets = np.asarray(targets)  # text too, to be refused by name
        return (
            *map_arrays(self._tensor, self._arguments(inputs)),
            map_arrays(lambda values: self._tensor(values).to_dense(), from_numbers(targets)),
            None if weights is None else self._weights(weights),
            None if groups is None else self._groups(groups),
        )

    def _unpacked(self, raw: Any) -> tuple[Any, Any]:
        if self.unpack is not None:
            pair = self.unpack(raw)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError("unpack= must return the pair (inputs, targets). Put several inputs in a tuple.")
            return from_numbers(pair[0]), pair[1]
        if isinstance(raw, Mapping) and "labels" in raw:
            extras = [key for key in self._extras.values() if isinstance(key, str)]
            dropped = extras + ["labels"] * ("labels" not in self._forward.parameters)  # a decoder reads them
            named = {key: value for key, value in raw.items() if key not in dropped}
            lone = len(named) == 1 and named.keys().isdisjoint(self._forward.parameters)
            return next(iter(named.values())) if lone else named, raw["labels"]
        if not isinstance(raw, tuple | list) or len(raw) < 2:
            raise InputError(
                f'A batch must be (inputs..., target) or a dict with "labels", but this one is a {type(raw).__name__}. '
                "Pass unpack=, a function from a batch to (inputs, targets)."
            )
        taken = {key % len(raw) for key in self._extras.values() if isinstance(key, int)}
        if len(raw) - len(taken) < 2:
            raise InputError(
                "An integer for sample_weight= or groups= is a position in the batch, which must hold that beside "
                "its inputs and target. Otherwise give one value per example."
            )
        *inputs, targets = (from_numbers(part) for position, part in enumerate(raw) if position not in taken)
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

    def _tensor(self, values: Any) -> Tensor:
        tensor = as_tensor(values)
        if tensor.is_meta or self.layout.device.type == "meta":
            raise InputError(
                f"The data is on device {tensor.device} and the model on {self.layout.device}. "
                "Put both on a device that holds values."
            )
        return tensor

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
        weights = self._tensor(values).cpu().double().reshape(-1)
        if (weights < 0).any():
            raise InputError("sample_weight has negative values. Weights must be zero or more.")
        return weights

    def _groups(self, values: Any) -> Tensor:
        """Several columns of ids form one id together."""
        labels = np.atleast_1d(values.numpy(force=True) if isinstance(values, Tensor) else values)
        if any(label is None or str(label) in ("nan", "<NA>", "NaT") for label in labels.ravel().tolist()):
            raise InputError("groups has missing ids. Give each such row an id of its own.")
        ids = [self.group_ids.setdefault(str(label), len(self.group_ids)) for label in labels.tolist()]
        return torch.tensor(ids, device="cpu", dtype=torch.long)
