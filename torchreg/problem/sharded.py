"""Exact fits across the ranks of `torch.distributed`.

A linear head's features stay on their rank, and sums over them are all-reduced. Targets and outputs, a few
numbers for each example, are known to all ranks, so that they run the same search and reach the same strength.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import ranks
from ..data.examples import Examples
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
        product = matrix.new_zeros(self.rows, matrix.shape[1])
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


def sharded_problem(
    head: Head, loss: LossFunction, examples: Examples, penalised: Tensor, limit: int
) -> Problem | None:
    """None for a head with a row per task or more features than examples, which need all rows at once."""
    device = examples.layout.device
    local, labels = read_head(head, examples, penalised, limit)
    design = local.jacobian
    if not isinstance(design, SharedDesign):
        return None
    features = Sharded(design.features, device)
    if features.columns > features.rows:
        return None
    offset = local.outputs(design.index.new_zeros(examples.layout.size, dtype=torch.float64))
    offsets = torch.cat(ranks.gathered(offset, device))
    design = SharedDesign(features, design.index, examples.layout.size)
    whole = AffineMap(design, offsets if offsets.any() else None, local.centre)
    return bound_problem(whole, loss, examples, examples.from_all_ranks(labels), 1e-20 * examples.layout.noise(0))
