"""Preconditioners for problems too large to factorize. They cannot score, so held-out rows do."""

import torch
from torch import Tensor

from ..problem.designs import SharedDesign
from ..problem.problem import Point
from ..problem.products import float32_is_full
from ..regularizers.terms import Term
from .base import Curvature, Form, Purpose
from .factor import Factor
from .primal import diagonalize


class DiagonalForm(Form):
    exact, patience, cost = False, 50, float("inf")

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        stiff = term.stiff_directions(point.theta)
        return Diagonal(point.design.diagonal(point.curvature) + term.diagonal(point.theta), stiff)


class Diagonal(Curvature):
    name = "diagonal preconditioner"

    def __init__(self, diagonal: Tensor, stiff: Tensor) -> None:
        """The matrix is diag(diagonal) + stiff stiff^T, which the Woodbury identity inverts."""
        diagonal = diagonal + 1e-6 * stiff.square().sum(1)  # or its two terms would cancel
        self.inverse = diagonal.reciprocal().where(diagonal > 0, 0)
        scaled = stiff.T * self.inverse
        values, vectors = torch.linalg.eigh(scaled @ stiff)
        self.relief = (vectors * (1 + values).rsqrt()).T @ scaled

    def solve(self, vector: Tensor) -> Tensor:
        return self.inverse * vector - (self.relief @ vector) @ self.relief

    def variances(self) -> Tensor:
        return self.inverse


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
