"""Preconditioners for problems too large to factorize. They cannot score, so held-out rows do."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..cost import Cost
from ..problem.designs import HeadDesign, SharedDesign
from ..problem.features import Features
from ..problem.problem import Point
from ..problem.products import float32_is_full
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, step_work
from .factor import Factor
from .primal import diagonalize

DIAGONAL_FLOOR = 1e-6  # of a low-rank part's diagonal that stays in the diagonal, or Woodbury's two terms would cancel
# Usual steps in a refit. Sparse columns are nearly orthogonal, and dense ones seldom are.
SPARSE_STEPS, DENSE_STEPS, KRONECKER_STEPS = 10, 60, 25


class DiagonalForm(Form):
    exact, patience = False, 12

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        form, design = cls(), point.design
        sparse = isinstance(design, SharedDesign) and design.features.sparse
        form.cost = Cost(0, (SPARSE_STEPS if sparse else DENSE_STEPS) * step_work(point))
        yield form

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        design, low_rank = point.design, term.low_rank_part(point.theta)
        diagonal = point.diagonal + term.diagonal(point.theta) + DIAGONAL_FLOOR * low_rank.square().sum(1)
        is_head = isinstance(design, HeadDesign) and design.index.numel() == design.size
        base = Centred(diagonal, point) if is_head else Diagonal(diagonal)
        return PlusLowRank(base, low_rank) if low_rank.numel() else base


class Diagonal(Curvature):
    name = "diagonal preconditioner"

    def __init__(self, diagonal: Tensor) -> None:
        self.inverse = diagonal.reciprocal().where(diagonal > 0, 0)

    def solve(self, vector: Tensor) -> Tensor:
        return self.inverse * vector

    def variances(self) -> Tensor:
        return self.inverse


class Centred(Diagonal):
    """Each row of a head has the block diag(variances) + m m^T, with m the features' weighted mean.

    Counts and other positive features all move together along m, which a plain diagonal would not see.
    """

    def __init__(self, diagonal: Tensor, point: Point) -> None:
        assert isinstance(point.design, HeadDesign)
        self.design, index = point.design, point.design.index
        masses = self.design.row_sums(point.curvature).clamp(min=1e-300)
        means = self.design.pull(point.curvature)[index] / masses.sqrt()[:, None]
        centred = diagonal - self.design.scatter(means.square())
        super().__init__(centred.maximum(DIAGONAL_FLOOR * diagonal))
        scaled = means * self.inverse[index]
        self.correction = scaled * (1 + (scaled * means).sum(1, keepdim=True)).rsqrt()

    def solve(self, vector: Tensor) -> Tensor:
        along = (self.correction * vector[self.design.index]).sum(1, keepdim=True)
        return self.inverse * vector - self.design.scatter(along * self.correction)

    def variances(self) -> Tensor:
        return self.inverse - self.design.scatter(self.correction.square())


class PlusLowRank(Curvature):
    """Another preconditioner's matrix plus U U^T, which the Woodbury identity inverts."""

    def __init__(self, base: Curvature, low_rank: Tensor) -> None:
        self.base, self.name = base, base.name
        scaled = torch.stack([base.solve(column) for column in low_rank.T])
        values, vectors = torch.linalg.eigh(scaled @ low_rank)
        self.correction = (vectors * (1 + values).rsqrt()).T @ scaled

    def solve(self, vector: Tensor) -> Tensor:
        return self.base.solve(vector) - (self.correction @ vector) @ self.correction

    def variances(self) -> Tensor:
        return self.base.variances()


class KroneckerForm(Form):
    """Every output's block is taken as a multiple of one Gram matrix, plus a multiple of one penalty."""

    exact, patience = False, 25

    def __init__(self, features: Features, fast: bool, limit: int) -> None:
        self.features, self.fast, self.limit = features, fast, limit
        self._basis: tuple[Tensor, Tensor] | None = None

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        design = point.design
        if not isinstance(design, SharedDesign) or design.index.numel() != design.size or term.dense:
            return
        features, columns = design.features, design.features.columns
        if columns <= features.rows and not features.sparse:
            form = cls(features, float32_is_full(point.theta.device), limit)
            step = step_work(point) + 4 * design.size * columns
            form.cost = Cost(48 * columns**2, KRONECKER_STEPS * step, features.gram_work(False) / 2 + 6 * columns**3)
            yield form

    def begin(self) -> None:
        if self.fast:
            self.features.round(self.limit / 4)

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        design = point.design
        assert isinstance(design, SharedDesign)
        penalties = term.diagonal(point.theta)[design.index]
        if self._basis is None:
            weights = point.curvature.mean(1)
            gram = design.features.gram(weights / weights.sum(), self.fast)
            gram.diagonal().mul_(1 + 1e-5)  # above float32 rounding
            penalty = penalties.mean(0) / weights.sum()
            vectors = diagonalize(Factor(gram + penalty.diag()), penalty)[1]
            self._basis = vectors, (gram @ vectors * vectors).sum(0)
        vectors, spectrum = self._basis
        diagonal = point.curvature.sum(0)[:, None] * spectrum + penalties @ vectors.square()
        return Kronecker(design, vectors, diagonal.reciprocal().where(diagonal > 0, 0))


class Kronecker(Curvature):
    name = "Kronecker preconditioner"

    def __init__(self, design: SharedDesign, vectors: Tensor, inverse: Tensor) -> None:
        self.design, self.vectors, self.inverse = design, vectors, inverse

    def solve(self, vector: Tensor) -> Tensor:
        return self.design.scatter((vector[self.design.index] @ self.vectors * self.inverse) @ self.vectors.T)

    def variances(self) -> Tensor:
        return self.design.scatter(self.inverse @ self.vectors.square().T)
