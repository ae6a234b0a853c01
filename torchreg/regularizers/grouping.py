"""Which strength applies to each entry of the penalised parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..wrapped.layout import Layout
from .patterns import matching, suggestion

Per = str | Mapping[str, Any] | Sequence[Any]
_KINDS = ("model", "layer", "feature", "output")


class Grouping(NamedTuple):
    labels: tuple[str, ...]  # empty for one strength
    ids: dict[str, Tensor]  # per parameter, positions in `labels` that broadcast to its shape


def group(layout: Layout, names: tuple[str, ...], per: Per) -> Grouping:
    if isinstance(per, Mapping):
        return _named(layout, names, per)
    if np.ndim(per) == 1:
        column_labels = np.asarray(per).astype(str)
        _sole_matrix(layout, names, len(column_labels))
        columns = {str(label): np.flatnonzero(column_labels == label) for label in dict.fromkeys(column_labels)}
        return _named(layout, names, columns)
    if not isinstance(per, str) or per not in _KINDS:
        raise InputError(f"Unknown per={per!r}. {suggestion(str(per), _KINDS)}")
    if per == "model":
        return Grouping((), {})
    if per == "layer":
        layers = {name: name.rpartition(".")[0] or name for name in names}
        labels = tuple(dict.fromkeys(layers.values()))
        return Grouping(labels, {name: _id(layout, labels.index(layer)) for name, layer in layers.items()})
    return _along(layout, names, 1 if per == "feature" else 0)


def _id(layout: Layout, position: int) -> Tensor:
    return torch.full((1,), position, device=layout.device)


def _along(layout: Layout, names: tuple[str, ...], axis: int) -> Grouping:
    labels: list[str] = []
    ids = {}
    for name in names:
        shape = layout.shapes[name] or (1,)
        dimension = min(axis, len(shape) - 1)
        positions = torch.arange(shape[dimension], device=layout.device) + len(labels)
        ids[name] = positions.view(-1, *[1] * (len(shape) - 1 - dimension))
        labels += [f"{name}[{position}]" for position in range(shape[dimension])]
    return Grouping(tuple(labels), ids)


def _named(layout: Layout, names: tuple[str, ...], groups: Mapping[str, Any]) -> Grouping:
    """Each group lists name patterns or feature columns. What none lists forms the group "rest"."""
    ids = {name: _id(layout, -1) for name in names}
    for position, (label, members) in enumerate(groups.items()):
        is_pattern = not isinstance(members, slice) and np.asarray(members).dtype.kind == "U"
        chosen = [name for name in matching(layout, members) if name in ids] if is_pattern else []
        taken = [ids[name] for name in chosen]
        if is_pattern:
            ids |= {name: _id(layout, position) for name in chosen}
        else:
            name = _sole_matrix(layout, names)
            width = layout.shapes[name][-1]
            try:
                columns = np.arange(width)[members if isinstance(members, slice) else np.asarray(members)]
            except IndexError as error:
                raise InputError(f"Group {label!r} must list columns from 0 to {width - 1}: {error}") from error
            where = torch.as_tensor(columns, device=layout.device).reshape(-1)
            ids[name] = ids[name].expand(width).clone()
            taken = [ids[name][where]] if len(where) else []
            ids[name][where] = position
        if not taken:
            raise InputError(f"Group {label!r} holds no penalised parameter.")
        if any((earlier >= 0).any() for earlier in taken):
            raise InputError(f"Group {label!r} overlaps an earlier group. Each weight belongs to one group.")
    labels = tuple(map(str, groups))
    if any((positions < 0).any() for positions in ids.values()):
        ids = {name: positions.where(positions >= 0, len(labels)) for name, positions in ids.items()}
        labels += ("rest" if "rest" not in labels else "ungrouped",)
    return Grouping(labels, ids)


def _sole_matrix(layout: Layout, names: tuple[str, ...], width: int | None = None) -> str:
    matrices = [name for name in names if len(layout.shapes[name]) == 2]
    matrices = matrices or [name for name in names if len(layout.shapes[name]) == 1]
    if len(matrices) != 1:
        raise InputError(f"Groups of columns need one penalised weight, not {matrices}. Choose it with params=.")
    if width not in (None, layout.shapes[matrices[0]][-1]):
        raise InputError(f"per= has {width} labels, but {matrices[0]} has {layout.shapes[matrices[0]][-1]} columns.")
    return matrices[0]
