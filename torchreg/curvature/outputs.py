"""One block for each output of a linear head. Exact if the outputs do not interact in the loss."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..cost import CALL, FITS, READ, Cost, resident
from ..problem.designs import SharedDesign
from ..problem.features import chunk_rows
from ..problem.least_squares import Origin
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, newton_work, patience_for
from .block import Block
from .downdate import downdate_work, shared_shifts
from .dual import Dual, RowGram
from .leave_out import group_shifts, scalar_shifts
from .precision import float32_pays
from .primal import Primal
from .spectrum import basis_bytes

THINNED_FROM = 800  # rows, in the dual
MOST_LOAD = 1e8  # of one column, over that of all the others


class OutputsForm(Form):
    def __init__(self, point: Point, dual: bool, distinct: int, limit: int) -> None:
        """`distinct` is 1 if the outputs share one block, and else their number."""
        assert isinstance(point.design, SharedDesign)
        self.features, self.limit = point.design.features, limit
        problem, features = point.problem, self.features
        n, columns, quadratic = features.rows, features.columns, point.is_quadratic
        side = n if dual else columns
        self.fast = float32_pays(features, dual, quadratic, point.theta.device)
        self.drifts, self.rough = self.fast and not dual, not problem.losses.family.separable
        gram = RowGram(features, self.fast)
        thins = n >= THINNED_FROM and not quadratic and problem.groups is None
        self._maker = lambda: Dual(gram, thins) if dual else Primal(features, limit / 8 / distinct, self.fast)
        self.makers = [self._maker()]

        product, calls = features.gram_work(dual) / (1 + self.fast), 20 * CALL * (distinct - 1)
        self.work = distinct * (side**3 + 2 * features.gram_work(dual) / (distinct if dual else 1))
        renewal = distinct * (side**3 / 3 + 4 * READ * side**2 + (0 if dual or quadratic else product)) + calls
        self.patience = patience_for(distinct * n**3 / 3 if dual else self.work, point)
        leverages = 0 if dual else features.product_work(side) / (1 + self.fast)
        scores = FITS * (distinct * (side**3 / 3 + leverages) + renewal)
        if distinct == 1:  # one eigenbasis serves a scan, and all of a quadratic's scores
            scores = 4 * side**3 + leverages + (0 if quadratic else scores)
        size = basis_bytes(side) + 32 * side**2 * (distinct - 1)
        if problem.groups is not None:
            each = downdate_work(problem.groups, side, point.outputs.shape[1] // distinct) + dual * 1.3 * side**3
            scores, size = scores + FITS * distinct * each, size + resident(3, n * side)
        share = 0.5 if self.drifts and not quadratic and n > 10 * columns else 1  # `Primal` then reuses its basis
        if self.rough:  # blocks of coupled classes fit slowly and score badly, and serve only `inspect`
            share = math.inf
        self.cost = Cost(
            size,
            share * newton_work(renewal, point),
            product if dual or quadratic else 0,
            share * scores,
        )

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        design = point.design
        if not isinstance(design, SharedDesign) or design.index.numel() != design.size or term.reads_data:
            return
        if (term.dense and 48 * design.size**2 > limit) or not (penalty := term.hessian(point.theta)).separates(
            design.index
        ):
            return
        count, rows, distinct = point.outputs.shape[1], penalty.base[design.index], 1
        if count > 1:  # outputs share one block if their curvature does not depend on the fit
            moved = point.moved_curvature
            alike = point.problem.losses.family.separable and (moved == moved[:, :1]).all() and (rows == rows[:1]).all()
            distinct = 1 if alike else count
        yield cls(point, False, distinct, limit)
        if not penalty.couplings and suits_dual(point, rows):
            yield cls(point, True, distinct, limit)

    def begin(self) -> None:
        if self.fast:
            self.features.round(self.limit / 4)

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        assert isinstance(point.design, SharedDesign)
        weights, count = point.curvature, point.outputs.shape[1]
        if not point.problem.losses.family.separable:
            # Softmax moves only differences of outputs, on which equally likely classes have this curvature.
            weights = weights * (count / (count - 1))
        penalties = term.hessian(point.theta).by_row(point.design.index)
        if count == 1 or ((weights == weights[:, :1]).all() and (penalties == penalties[:1]).all()):
            return Outputs([self.makers[0](weights[:, 0], penalties[0], purpose)], point, weights, term)
        purpose = Purpose.SCORE if purpose is Purpose.SCAN else purpose  # several blocks offer no scan
        self.makers += [self._maker() for _ in range(count - len(self.makers))]
        blocks = [
            make(column, penalty, purpose)
            for make, column, penalty in zip(self.makers, weights.T.contiguous(), penalties, strict=True)
        ]
        return Outputs(blocks, point, weights, term)


def suits_dual(point: Point, penalties: Tensor) -> bool:
    """The dual takes a diagonal penalty, (K, D) or (1, D), that is positive on nearly all columns."""
    n, design = point.problem.n, point.design
    assert isinstance(design, SharedDesign)
    if design.features.columns <= n / 2 or int((penalties <= 0).sum(1).max()) > max(1, n / 10):
        return False
    loads = ((point.loads if isinstance(point, Origin) else point.diagonal[design.index]) / penalties)[penalties > 0]
    loads = loads[loads > 0]
    # It adds up the columns, so one in far larger units would drown the others in its rounding error.
    return not len(loads) or bool(loads.max() < MOST_LOAD * len(loads) * loads.median())


class Outputs(Curvature):
    """`blocks` has one entry if all outputs share their matrix."""

    def __init__(self, blocks: list[Block], point: Point, weights: Tensor, term: PenaltyTerm) -> None:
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
        if len(self.blocks) < gradient.shape[1]:
            return shared_shifts(self.blocks[0].whitened(), gradient, self.weights[:, 0], groups)
        each = zip(self.blocks, gradient.split(1, 1), self.weights.split(1, 1), strict=True)
        return torch.cat([group_shifts(block.whitened()[:, None], u, w, groups) for block, u, w in each], 1)

    def variances(self) -> Tensor:
        return self.design.scatter(torch.stack([block.variances() for block in self.blocks]))

    def covariance_sum(self, index: Tensor, directions: Tensor | None = None) -> Tensor:
        units = torch.zeros_like(self.point.theta)
        columns = [self.solve(units.index_fill(0, column, 1))[index].sum(0) for column in index.T]
        return torch.stack(columns) if directions is None else directions.T @ torch.stack(columns) @ directions

    def span(self) -> tuple[float, float] | None:
        offered = len(self.blocks) == 1 and self.term.quadratic and self.point.problem.groups is None
        spectrum = self.blocks[0].spectrum
        return spectrum.span() if spectrum and offered and self.point.problem.losses.family.separable else None

    def scan(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        point, n, spectrum = self.point, self.point.problem.n, self.blocks[0].spectrum
        assert spectrum is not None
        if len(factors) > (most := chunk_rows(self.design.size // 4, factors.device, least=1)):
            scores, errors = zip(*map(self.scan, factors.split(most)), strict=True)
            return torch.cat(scores), torch.cat(errors)
        force = self.term.gradient(point.theta)[self.design.index].T
        # Sums of differences from the training loss keep the variance's digits.
        level = point.values.mean()
        total, squares = torch.zeros_like(factors), torch.zeros_like(factors)
        for rows, change, leverage in spectrum.path(force, factors):
            weights = self.weights[rows]
            shifts = scalar_shifts(leverage[:, :, None], torch.addcmul(point.gradient[rows], weights, change), weights)
            values = point.problem.losses.rows(rows).values(shifts.add_(change).add_(point.outputs[rows])) - level
            total += values.sum(1)
            squares += values.square_().sum(1)
        return level + total / n, (squares / n - (total / n).square()).clamp(min=0).sqrt() / max(n - 1, 1) ** 0.5
