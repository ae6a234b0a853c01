"""Plain L2 penalties on a linear head, read as a table with a strength for each band of features and each output."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .l2 import L2Penalty
from .penalties import Penalties, Strengths


class Bands(NamedTuple):
    masks: list[Tensor]  # (D,) for each penalty: 1 at the features that it reads
    members: Tensor  # (bands, D): 1 at each band's features
    positions: Tensor | None = None  # (bands, K), in the packed strengths; None for a single strength

    def table(self, strengths: Strengths) -> Tensor:
        return strengths[0].view(1, 1) if self.positions is None else torch.cat(list(strengths))[self.positions]

    def strengths(self, table: Tensor, penalties: Penalties) -> Strengths:
        assert self.positions is not None
        return penalties.unpack(table.new_empty(table.numel()).index_put_((self.positions,), table))


def bands_of(penalties: Penalties, index: Tensor) -> Bands | None:
    """None unless there is one strength in all, or each belongs to one output. `index` is the design's."""
    items = [item for item in penalties if type(item) is L2Penalty and not item.centers and item.matrix is None]
    if len(items) < len(penalties.items):
        return None
    layout, count, single = penalties.layout, len(index), penalties.size == 1
    if count == 1:
        mask = items[0].mask[index]
        return Bands([mask[0]], mask) if single else None
    starts = dict(zip(layout.shapes, accumulate([0, *layout.sizes]), strict=False))
    outputs = torch.arange(count, device=index.device)
    masks, members, positions, taken = [], [], [], 0
    for item in items:
        for name in item.parameters:
            start, size = starts[name], layout.shapes[name].numel()
            member = (index[0] >= start) & (index[0] < start + size)
            columns = member.nonzero()[:, 0].tolist()
            if len(columns) * count != size or len(columns) != columns[-1] + 1 - columns[0]:
                return None
            # Every output must find this parameter at the same features, and its own row of it if strengths differ.
            run = index[:, columns[0] : columns[-1] + 1]
            first, width = (start, size) if single else (start + len(columns) * outputs, len(columns))
            if (run.amin(1) < first).any() or (run.amax(1) >= first + width).any():
                return None
            if not single:
                if not item.labels or not item.ids[name].numel() == len(item.ids[name]) == count:
                    return None
                positions.append(item.ids[name].view(-1) + taken)
            members.append(member.double())
        masks.append(torch.stack(members[-len(item.parameters) :]).sum(0))
        taken += len(item.labels)
    if single:
        return Bands(masks, masks[0][None])
    table, joined = torch.stack(positions), torch.stack(members)
    is_table = len(table.unique()) == table.numel() == taken and joined.sum(0).max() == 1
    return Bands(masks, joined, table) if is_table else None
