"""One block for each output of a linear head. Exact if the outputs do not interact in the loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..problem.designs import SharedDesign
from ..problem.problem import Point
from ..regularizers.terms import Term
from .base import Curvature, Form, Purpose
from .block import Block
from .leave_out import group_shifts, scalar_shifts

BlockMaker = Callable[[Tensor, Tensor, Purpose], Block]


class OutputsForm(Form):
    def __init__(
        self, makers: list[BlockMaker], cost: float, patience: int, drifts: bool = False, rough: bool = False
    ) -> None:
        self.makers, self.cost, self.patience = makers, cost, patience
        self.drifts, self.rough = drifts, rough

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        assert isinstance(point.design, SharedDesign)
        weights, count = point.curvature, len(self.makers)
        if not point.problem.losses.family.separable:
            # Softmax moves only differences of outputs, on which equally likely classes have this curvature.
            weights = weights * (count / (count - 1))
        penalties = term.hessian(point.theta).by_row(point.design.index)
        if count == 1 or ((weights == weights[:, :1]).all() and (penalties == penalties[:1]).all()):
            return Outputs([self.makers[0](weights[:, 0], penalties[0], purpose)], point, weights, term)
        purpose = Purpose.SCORE if purpose is Purpose.SCAN else purpose  # several blocks offer no scan
        blocks = [
            make(column, penalty, purpose)
            for make, column, penalty in zip(self.makers, weights.T.contiguous(), penalties, strict=True)
        ]
        return Outputs(blocks, point, weights, term)


class Outputs(Curvature):
    """`blocks` has one entry if all outputs share their matrix."""

    def __init__(self, blocks: list[Block], point: Point, weights: Tensor, term: Term) -> None:
        assert isinstance(point.design, SharedDesign)
        self.blocks, self.point, self.weights, self.term, self.design = blocks, point, weights, term, point.design
        exact = point.problem.losses.family.separable
        self.name = f"{blocks[0].name}, {blocks[0].hessian if exact else 'one block per class'}"

    def solve(self, vector: Tensor) -> Tensor:
        right = vector[self.design.index].T
        if len(self.blocks) == 1:
            return self.design.scatter(self.blocks[0].solve(right).T)
        columns = [block.solve(column) for block, column in zip(self.blocks, right.split(1, 1), strict=True)]
        return self.design.scatter(torch.cat(columns, 1).T)

    def shifts(self) -> Tensor:
        gradient, groups = self.point.gradient, self.point.problem.groups
        if groups is None:
            leverage = torch.stack([block.leverage() for block in self.blocks], 1)
            return scalar_shifts(leverage, gradient, self.weights)
        shifts = []
        for output in range(gradient.shape[1]):
            if output < len(self.blocks):
                whitened = self.blocks[output].whitened()[:, None]
            shifts.append(group_shifts(whitened, gradient[:, output, None], self.weights[:, output, None], groups))
        return torch.cat(shifts, 1)

    def variances(self) -> Tensor:
        return self.design.scatter(torch.stack([block.variances() for block in self.blocks]))

    def covariance_sum(self, index: Tensor) -> Tensor:
        units = torch.zeros_like(self.point.theta)
        columns = [self.solve(units.index_fill(0, column, 1))[index].sum(0) for column in index.T]
        return torch.stack(columns)

    def span(self) -> tuple[float, float] | None:
        offered = len(self.blocks) == 1 and self.term.quadratic and self.point.problem.groups is None
        return self.blocks[0].span() if offered and self.point.problem.losses.family.separable else None

    def scan(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        point, n = self.point, self.point.problem.n
        force = self.term.gradient(point.theta)[self.design.index].T
        # Sums of differences from the training loss keep the variance's digits.
        level = point.values.mean()
        total, squares = torch.zeros_like(factors), torch.zeros_like(factors)
        for rows, change, leverage in self.blocks[0].path(force, factors):
            weights = self.weights[rows]
            shifts = scalar_shifts(leverage[:, :, None], torch.addcmul(point.gradient[rows], weights, change), weights)
            values = point.problem.losses.rows(rows).values(shifts.add_(change).add_(point.outputs[rows])) - level
            total += values.sum(1)
            squares += values.square_().sum(1)
        return level + total / n, (squares / n - (total / n).square()).clamp(min=0).sqrt() / max(n - 1, 1) ** 0.5
