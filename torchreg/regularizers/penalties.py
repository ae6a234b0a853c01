"""All of a wrapper's penalties, and the forms in which their strengths are given, stored and reported."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.examples import Examples
from ..errors import InputError
from ..tensors import as_tensor
from ..wrapped.layout import Layout
from .base import Penalty, Regularizer
from .custom import Custom, PenaltyFunction
from .l2 import positive_semidefinite
from .patterns import suggestion
from .terms import PenaltyTerm, Sum

AnyRegularizer = Regularizer | PenaltyFunction | Mapping[str, Regularizer | PenaltyFunction]
Strengths = Sequence[Tensor]  # one float64 tensor for each penalty
MOST_KEPT = 2**16  # entries of a matrix in each step of a history


class Penalties:
    def __init__(self, regularizer: AnyRegularizer, layout: Layout) -> None:
        self.layout, self.regularizer = layout, regularizer
        self.dtype = torch.promote_types(layout.dtype, torch.float32)  # of stored and reported strengths
        self.keyed = isinstance(regularizer, Mapping)
        self.items: list[Penalty] = []
        self.entry_of: list[int] = []  # the penalties of one regularizer share their overall scale
        entries = regularizer if isinstance(regularizer, Mapping) else {"": regularizer}
        if not entries:
            raise InputError("The dict of regularizers is empty, so no parameter is penalised.")
        for position, (key, entry) in enumerate(entries.items()):
            for penalty in _as_regularizer(entry).bind(layout):
                if self.keyed:
                    penalty.name = f"{key}/{penalty.name}" if penalty.auxiliary else str(key)
                self.items.append(penalty)
                self.entry_of.append(position)
        self.entries, self.size = len(entries), sum(math.prod(item.shape) for item in self)
        self.items[0].alone = len(self.items) == 1
        self.prepared = False

    def __iter__(self) -> Iterator[Penalty]:
        return iter(self.items)

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(name for name in self.layout.trained if any(name in item.parameters for item in self))

    @property
    def has_relative_sizes(self) -> bool:
        """Whether some penalty has several strengths."""
        return any(math.prod(item.shape) > 1 for item in self)

    def prepare(self, examples: Examples) -> None:
        for penalty in self:
            penalty.prepare(examples)
        self.prepared = True

    def mask(self) -> Tensor:
        """True for each flat parameter that a penalty reads."""
        mask = torch.zeros(self.layout.size, dtype=torch.bool, device=self.layout.device)
        views = self.layout.unflatten(mask)
        for name in self.parameters:
            views[name].fill_(True)
        return mask

    def value(self, parameters: Mapping[str, Tensor], strengths: Strengths) -> Tensor:
        first, *others = (item.value(parameters, strength) for item, strength in self.paired(strengths))
        return sum(others, first)

    def term(self, strengths: Strengths) -> PenaltyTerm:
        terms = [item.term(strength) for item, strength in self.paired(strengths)]
        return terms[0] if len(terms) == 1 else Sum(terms)

    def paired(self, strengths: Strengths) -> Iterator[tuple[Penalty, Tensor]]:
        return zip(self.items, strengths, strict=True)

    def scaled(self, strengths: Strengths, factors: float | Sequence[float]) -> list[Tensor]:
        """`factors` is one number, or one for each regularizer."""
        each = factors if isinstance(factors, Sequence) else [factors] * self.entries
        return [strength * each[entry] for strength, entry in zip(strengths, self.entry_of, strict=True)]

    def pack(self, strengths: Strengths) -> Tensor:
        """Flat. A factored matrix is multiplied out in place, in the dtype in which it will be kept."""
        if all(strength.shape == item.shape for item, strength in self.paired(strengths)):
            return torch.cat([strength.reshape(-1) for strength in strengths])
        flat = strengths[0].new_empty(self.size, dtype=self.dtype)
        for (item, strength), part in zip(self.paired(strengths), self.unpack(flat), strict=True):
            item.dense(strength, part)
        return flat

    def unpack(self, flat: Tensor) -> list[Tensor]:
        if len(flat) != self.size:
            raise InputError(
                f"There are {len(flat)} stored strengths, but the regularizer takes {self.size}. "
                "Fit again, or set the strength."
            )
        sizes = [math.prod(item.shape) for item in self]
        return [part.view(item.shape) for item, part in zip(self, flat.split(sizes), strict=True)]

    def public(self, strengths: Strengths) -> Tensor:
        """`result.strength`: the regularizer's own shape, or flat and in order for a dict."""
        return self._shown([item.dense(strength) for item, strength in self.paired(strengths)])

    def brief(self, strengths: Strengths) -> Tensor:
        """`public` for a history, which keeps only the diagonal of a large matrix."""
        return self._shown(self._briefly(strengths))

    def by_name(self, strengths: Strengths, brief: bool = False) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        for item, strength in self.paired(self._briefly(strengths) if brief else strengths):
            spread = item.labels and not self.keyed
            whole = strength if brief else item.dense(strength)
            named |= zip(item.labels, whole.unbind(), strict=True) if spread else [(item.name, whole)]
        return named

    def _briefly(self, strengths: Strengths) -> Strengths:
        pairs = self.paired(strengths)
        return [item.sizes(each) if math.prod(item.shape) > MOST_KEPT else item.dense(each) for item, each in pairs]

    def _shown(self, strengths: Strengths) -> Tensor:
        shown = [strength for item, strength in self.paired(strengths) if not item.auxiliary]
        return torch.cat([strength.reshape(-1) for strength in shown]) if self.keyed else shown[0]

    def parse(self, given: Any) -> list[Tensor]:
        """Strengths from one number for all, or from the form of `public` or `by_name`."""
        if isinstance(given, str):
            raise InputError(f"A strength is a number, not {given!r}. Leave it out to have it learned.")
        if isinstance(given, Mapping):
            values = self._from_names(given)
        else:
            shown = [item for item in self if not item.auxiliary]
            tensor = as_tensor(given)
            sizes = [math.prod(item.shape) for item in shown]
            if tensor.numel() not in (1, sum(sizes)):
                raise InputError(f"The regularizer takes {sum(sizes)} strengths, but {tensor.numel()} were given.")
            parts = [tensor] * len(shown) if tensor.numel() == 1 else tensor.reshape(-1).split(sizes)
            values = {item.name: part for item, part in zip(shown, parts, strict=True)}
        strengths: list[Tensor] = []
        for position, item in enumerate(self):
            if item.name in values:
                strengths.append(self._checked(item, values[item.name]))
            elif item.auxiliary:  # as large as its regularizer's main strength, unless it is named
                strengths.append(self.items[position - 1].summary(strengths[-1]) * item.unit())
            else:
                raise InputError(f"No strength was given for {item.name!r}.")
        return strengths

    def _from_names(self, given: Mapping[str, Any]) -> dict[str, Any]:
        main = self.items[0]
        labels = () if self.keyed else main.labels
        known = [*labels, *(item.name for item in self)]
        for name in given.keys() - set(known):
            raise InputError(f"There is no strength named {name!r}. {suggestion(str(name), known)}")
        if labels and given.keys() >= set(labels):
            return {main.name: [float(given[label]) for label in labels]}
        return dict(given)

    def _checked(self, item: Penalty, value: Any) -> Tensor:
        tensor, like = as_tensor(value), (self.layout.device, self.layout.wide)
        if tensor.numel() not in (1, math.prod(item.shape)):
            raise InputError(f"The strength of {item.name!r} must have shape {item.shape}, not {tuple(tensor.shape)}.")
        if len(item.shape) == 2 and tensor.numel() > 1:
            return positive_semidefinite(tensor.reshape(item.shape), "A matrix of strengths").to(*like)
        if not (tensor.isfinite() & (tensor >= 0)).all():
            raise InputError(f"A strength must be finite and zero or more; got {tensor.tolist()}.")
        return tensor.to(*like).reshape(item.shape if tensor.numel() > 1 else ()) * item.unit()


def _as_regularizer(entry: Any) -> Regularizer:
    if isinstance(entry, Regularizer):
        return entry
    if isinstance(entry, type) or not callable(entry):
        raise InputError(
            f"A regularizer must be an instance such as torchreg.L2(), a function of the named parameters, "
            f"or a dict of these; got {entry!r}."
        )
    return Custom(entry)
