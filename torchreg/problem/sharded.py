"""Exact fits across the ranks of `torch.distributed`.

A linear head's features stay on their rank, and sums over them are all-reduced. Targets and outputs, a few
numbers for each example, are known to all ranks, so that they run the same search and reach the same strength.
"""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import ranks
from ..data.batches import Batch, Batches
from ..data.tensors import join_rows
from .affine import AffineMap, read_head
from .build import bound_problem
from .designs import SharedDesign
from .example_loss import LossFunction
from .features import Features
from .head import Head
from .problem import Problem


class Sharded(Features):
    """The rows of every rank, laid end to end."""

    def __init__(self, local: Features, device: torch.device) -> None:
        first, self.rows = ranks.span(local.rows, device)
        self.local, self.own = local, slice(first, first + local.rows)
        self.columns, self.sparse, self.device = local.columns, local.sparse, device

    def round(self, budget: float) -> None:
        self.local.round(budget)

    def unround(self) -> bool:
        return any(ranks.gathered(self.local.unround(), self.device))

    def times(self, matrix: Tensor) -> Tensor:
        product = matrix.new_zeros(self.rows, matrix.shape[1], dtype=torch.float64)
        product[self.own] = self.local.times(matrix)
        return ranks.summed(product)

    def transposed_times(self, matrix: Tensor) -> Tensor:
        return ranks.summed(self.local.transposed_times(matrix[self.own]))

    def gram(self, weights: Tensor, fast: bool = False) -> Tensor:
        return ranks.summed(self.local.gram(weights[self.own], fast))

    def squares(self, weights: Tensor) -> Tensor:
        return ranks.summed(self.local.squares(weights[self.own]))

    def rotated(self, matrix: Tensor, fast: bool = False) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        like = matrix.new_empty(0, matrix.shape[1], dtype=torch.float32 if fast else torch.float64)
        for chunk in ranks.in_turn((chunk for _, chunk in self.local.rotated(matrix, fast)), like):
            yield slice(start, start + len(chunk)), chunk
            start += len(chunk)


def sharded_problem(head: Head, loss: LossFunction, batches: Batches, penalised: Tensor, limit: int) -> Problem | None:
    """None for a head with a row per task or more features than examples, which need all rows at once."""
    device = batches.layout.device
    local, labels = read_head(head, batches, penalised, limit)
    design = local.jacobian
    if not isinstance(design, SharedDesign):
        return None
    features = Sharded(design.features, device)
    if features.columns > features.rows:
        return None
    offset = local.outputs(design.index.new_zeros(batches.layout.size, dtype=torch.float64))
    offsets = torch.cat(ranks.gathered(offset, device))
    design = SharedDesign(features, design.index, batches.layout.size)
    whole = AffineMap(design, offsets if offsets.any() else None, local.centre)
    return bound_problem(whole, loss, batches, _from_all_ranks(labels, batches), 1e-20 * batches.layout.noise(0))


def pooled(batches: Batches, inputs: bool = True) -> Batches:
    """Every rank's examples on each rank, with their inputs or only their targets."""
    if ranks.count() == 1:
        return batches
    local = join_rows([batch if inputs else batch._replace(args=(), kwargs={}) for batch in batches])
    everything = copy.copy(batches)
    everything.whole = _from_all_ranks(local, batches)
    everything.source = [everything.whole]
    everything.sample, everything.sample_output = ranks.gathered(
        (batches.sample, batches.sample_output), batches.layout.device
    )[0]
    return everything


def _from_all_ranks(local: Batch, batches: Batches) -> Batch:
    device = batches.layout.device
    if local.groups is not None:  # each rank has numbered the labels in the order in which it met them
        by_rank = ranks.gathered(list(batches.group_ids), device)
        ids = {label: at for at, label in enumerate(dict.fromkeys(label for labels in by_rank for label in labels))}
        common = torch.tensor([ids[label] for label in by_rank[ranks.own()]], device=device)
        local = local._replace(groups=common[local.groups])
    return join_rows(ranks.gathered(local, device))
