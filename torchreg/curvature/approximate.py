"""Preconditioners for problems too large to factorize. They cannot score, so held-out rows do."""

import torch
from torch import Tensor

from ..problem.designs import HeadDesign, SharedDesign
from ..problem.problem import Point
from ..problem.products import float32_is_full
from ..regularizers.terms import Term
from .base import Curvature, Form, Purpose
from .factor import Factor
from .primal import diagonalize

RELIEF_FLOOR = 1e-6  # of a low-rank part's diagonal that stays in the diagonal, or Woodbury's two terms would cancel


class DiagonalForm(Form):
    exact, patience, cost = False, 12, float("inf")

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        design, stiff = point.design, term.stiff_directions(point.theta)
        diagonal = point.diagonal + term.diagonal(point.theta) + RELIEF_FLOOR * stiff.square().sum(1)
        is_head = isinstance(design, HeadDesign) and design.index.numel() == design.size
        base = Centred(diagonal, point) if is_head else Diagonal(diagonal)
        return Stiffened(base, stiff) if stiff.numel() else base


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
        super().__init__(centred.maximum(RELIEF_FLOOR * diagonal))
        scaled = means * self.inverse[index]
        self.relief = scaled * (1 + (scaled * means).sum(1, keepdim=True)).rsqrt()

    def solve(self, vector: Tensor) -> Tensor:
        along = (self.relief * vector[self.design.index]).sum(1, keepdim=True)
        return self.inverse * vector - self.design.scatter(along * self.relief)

    def variances(self) -> Tensor:
        return self.inverse - self.design.scatter(self.relief.square())


class Stiffened(Curvature):
    """Another preconditioner's matrix plus stiff stiff^T, which the Woodbury identity inverts."""

    def __init__(self, base: Curvature, stiff: Tensor) -> None:
        self.base, self.name = base, base.name
        scaled = torch.stack([base.solve(column) for column in stiff.T])
        values, vectors = torch.linalg.eigh(scaled @ stiff)
        self.relief = (vectors * (1 + values).rsqrt()).T @ scaled

    def solve(self, vector: Tensor) -> Tensor:
        return self.base.solve(vector) - (self.relief @ vector) @ self.relief

    def variances(self) -> Tensor:
        return self.base.variances()


class KroneckerForm(Form):
    """Every output's block is taken as a multiple of one Gram matrix, plus a multiple of one penalty."""

    exact, patience, cost = False, 25, float("inf")

    def __init__(self) -> None:
        self._basis: tuple[Tensor, Tensor] | None = None

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        design = point.design
        assert isinstance(design, SharedDesign)
        penalties = term.diagonal(point.theta)[design.index]
        if self._basis is None:
            weights = point.curvature.mean(1)
            gram = design.features.gram(weights / weights.sum(), fast=float32_is_full(weights.device))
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
