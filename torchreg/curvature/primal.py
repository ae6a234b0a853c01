"""The D x D form of one output, for at least as many rows as features."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from ..data.store import RowStore
from ..problem.features import Features
from .base import Purpose
from .block import Block, multiple_of
from .factor import Factor
from .precision import LEAST_SHARE, Precision
from .spectrum import REACH, Basis, Spectrum, reciprocal

DRIFT_LEVERAGE = 0.5  # a row with more turns the eigenvectors by itself
MOST_TURNED_ANEW = 300  # columns up to which a product is faster than a temporary file
STEP_DRIFT, SCORE_DRIFT = 0.5, 0.15


class Primal:
    """Makes blocks, reusing the Gram matrix and an eigenbasis for as long as they are accurate.

    With many more rows than features, a change in w barely turns the eigenvectors, and putting the new
    diagonal in the old basis costs O(nD) where a new factorization costs O(nD^2).
    """

    def __init__(self, features: Features, budget: float, fast: bool = False) -> None:
        """`fast` allows float32 products, and `budget` is the memory for the turned features."""
        self.features, self.budget, self.precision = features, budget, Precision(features, fast)
        self._may_drift = fast and features.rows > 10 * features.columns
        self._weights: Tensor | None = None
        self._gram: Tensor | None = None
        self._basis: PrimalBasis | None = None

    def __call__(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Block:
        basis, fast = self._basis, self.precision.fast
        factor = None if basis is None else basis.factor(penalty)
        if basis is not None and factor is not None:
            if weights.equal(basis.weights):
                return Spectral(basis, basis.data_curvature, factor)
            if self._may_drift and basis.drift(weights) < SCORE_DRIFT:
                return Spectral(basis, basis.diagonal(weights), factor)
        if purpose is Purpose.STEP or (purpose is Purpose.SCORE and not self._may_drift):
            block: Block = Cholesky(self.features, self._factor(weights, penalty, purpose), self.precision.fast)
        else:
            self._basis = self.basis(weights, penalty)
            block = Spectral(self._basis, self._basis.data_curvature, 1.0)
        if purpose is not Purpose.STEP and (fast or self._may_drift):
            highest = float((block.leverage() * weights).max())
            self._may_drift &= highest < DRIFT_LEVERAGE
            if self._gives_way(1 - highest):
                return self(weights, penalty, purpose)
        return block

    def basis(self, weights: Tensor, penalty: Tensor) -> "PrimalBasis":
        factor = self._factor(weights, penalty, Purpose.SCAN)
        basis = PrimalBasis(self.features, factor, weights, penalty, self.precision.fast, self.budget)
        return self.basis(weights, penalty) if basis.rounded and self._gives_way(basis.faintest()) else basis

    def _factor(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Factor:
        old = self._weights
        stale = old is None or not weights.equal(old)
        if stale and old is not None and purpose is Purpose.STEP and self._may_drift:
            stale = bool((weights - old).abs().sum() > STEP_DRIFT * weights.sum())
        if stale or self._gram is None:
            self._weights, self._gram = weights, self.features.gram(weights, self.precision.fast)
        factor = Factor(self._gram + (penalty if penalty.ndim == 2 else penalty.diag()))
        return self._factor(weights, penalty, purpose) if self._gives_way(factor.smallest_pivot) else factor

    def _gives_way(self, share: float) -> bool:
        if gives_way := self.precision.gives_way(share):
            self._gram = self._basis = None
        return gives_way


class Cholesky(Block):
    name = "p x p"

    def __init__(self, features: Features, factor: Factor, fast: bool) -> None:
        self.features, self.factor, self.fast = features, factor, fast

    def solve(self, right: Tensor) -> Tensor:
        return self.factor.solve(right)

    def leverage(self) -> Tensor:
        return self._leverage

    @cached_property
    def _leverage(self) -> Tensor:
        chunks = self.features.rotated(self.factor.root, self.fast)
        return torch.cat([torch.linalg.vector_norm(chunk, dim=1) for _, chunk in chunks]).double().square()

    def whitened(self) -> Tensor:
        return self.features.times(self.factor.root)

    def variances(self) -> Tensor:
        return self.factor.root.square().sum(1)


def diagonalize(factor: Factor, penalty: Tensor) -> tuple[Tensor, Tensor]:
    """s and V with V^T (H + P) V = Id and V^T P V = diag(s), from the factor of H + P.

    Neither H nor P needs an inverse of its own, so free intercepts and collinear features are no trouble.
    """
    root = factor.root
    shares, turn = torch.linalg.eigh(root.T @ (penalty @ root if penalty.ndim == 2 else penalty[:, None] * root))
    return shares.clamp(0, 1).where(shares > 1e-14 * shares[-1], 0), root @ turn


class PrimalBasis(Basis):
    """Scaled so that d + s = 1. The features are turned when they are first read."""

    def __init__(
        self, features: Features, factor: Factor, weights: Tensor, penalty: Tensor, fast: bool, budget: float
    ) -> None:
        self.features, self.weights, self.penalty, self.budget = features, weights, penalty, budget
        self.rounded, self.reach = fast, 1 / LEAST_SHARE if fast else REACH
        self.penalty_curvature, self.vectors = diagonalize(factor, penalty)
        self.dtype = torch.float32 if fast else torch.float64

    @cached_property
    def data_curvature(self) -> Tensor:
        return self.rough_curvature if self.rounded else self.diagonal(self.weights)

    @property
    def rough_curvature(self) -> Tensor:
        return 1 - self.penalty_curvature

    @property
    def turned(self) -> Iterable[tuple[slice, Tensor]]:
        return self._stored or self.features.rotated(self.vectors, self.rounded)

    @cached_property
    def _stored(self) -> RowStore | None:
        rows, columns = self.features.rows, self.features.columns
        if columns <= MOST_TURNED_ANEW and rows * columns * self.dtype.itemsize > self.budget:
            return None
        store = RowStore(self.budget)
        for _, chunk in self.features.rotated(self.vectors, self.rounded):
            store.append(chunk)
        return store

    def coordinates(self, force: Tensor) -> Tensor:
        return self.vectors.T @ force

    def parameters(self, coordinates: Tensor) -> Tensor:
        return self.vectors @ coordinates

    def factor(self, penalty: Tensor) -> float | None:
        factor = multiple_of(penalty, self.penalty)
        return factor if factor is not None and 1 / self.reach <= factor <= 1e12 else None

    def faintest(self) -> float:
        """The least d, leaving aside directions in which float64 finds the features flat too."""
        faint = self.vectors[:, self.data_curvature < LEAST_SHARE]
        chunks = self.features.rotated(faint) if faint.numel() else ()
        seen = sum((self.weights[rows] @ chunk.square() for rows, chunk in chunks), faint.new_zeros(1))
        return float(seen.where(seen > 1 / REACH, 1).min())

    def diagonal(self, weights: Tensor) -> Tensor:
        weights = weights.to(self.dtype)
        first, *others = ((weights[rows] @ chunk.square()).double() for rows, chunk in self.turned)
        return sum(others, first)

    def leverage(self, inverse: Tensor) -> Tensor:
        inverse = inverse.to(self.dtype)
        return torch.cat([chunk.square() @ inverse for _, chunk in self.turned]).double()

    def drift(self, weights: Tensor) -> float:
        """The relative change in w, beyond a common factor, of the rows that carry the curvature."""
        now, then = weights * self.own_leverage, self.weights * self.own_leverage
        return float((now / now.sum() - then / then.sum()).abs().sum())

    @cached_property
    def own_leverage(self) -> Tensor:
        return self.leverage(torch.ones_like(self.penalty_curvature))


class Spectral(Block):
    name = "p x p eigenbasis"

    def __init__(self, basis: PrimalBasis, data_curvature: Tensor, factor: float) -> None:
        self.basis, self.spectrum = basis, Spectrum(basis, data_curvature, factor * basis.penalty_curvature)
        self._is_own = factor == 1 and data_curvature is basis.data_curvature
        self.inverse = reciprocal(data_curvature + self.spectrum.penalty)

    def solve(self, right: Tensor) -> Tensor:
        return self.basis.vectors @ (self.inverse[:, None] * (self.basis.vectors.T @ right))

    def leverage(self) -> Tensor:
        return self.basis.own_leverage if self._is_own else self.basis.leverage(self.inverse)

    def whitened(self) -> Tensor:
        return torch.cat([chunk for _, chunk in self.basis.turned]).double() * self.inverse.sqrt()

    def variances(self) -> Tensor:
        return self.basis.vectors.square() @ self.inverse
