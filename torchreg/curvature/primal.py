"""The D x D form of one output, for at least as many rows as features."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..data.store import RowStore
from ..problem.features import Features
from .base import Purpose
from .block import Block, multiple_of, span_of
from .factor import FAST_PIVOT, Factor

FAST_LEVERAGE = 0.99  # nearer to 1, the difference from 1 needs float64
DRIFT_LEVERAGE = 0.5  # a row with more turns the eigenvectors by itself
MOST_TURNED_ANEW = 300  # columns up to which a product is faster than a temporary file
FAST_REACH, REACH = 1e3, 1e9
STEP_DRIFT, SCORE_DRIFT = 0.5, 0.15


class Primal:
    """Makes blocks, reusing the Gram matrix and an eigenbasis for as long as they are accurate.

    With many more rows than features, a change in w barely turns the eigenvectors, and putting the new
    diagonal in the old basis costs O(nD) where a new factorization costs O(nD^2).
    """

    def __init__(self, features: Features, budget: float, fast: bool = False) -> None:
        """`fast` allows float32 products, and `budget` is the memory for the turned features."""
        self.features, self.budget = features, budget
        self.fast, self._may_drift = fast, fast and features.rows > 10 * features.columns
        self._weights: Tensor | None = None
        self._gram: Tensor | None = None
        self._basis: Basis | None = None

    def __call__(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Block:
        basis = self._basis
        factor = None if basis is None else basis.factor(penalty)
        if basis is not None and factor is not None:
            if weights.equal(basis.weights):
                return Spectral(basis, basis.data_curvature, factor)
            if self._may_drift and basis.drift(weights) < SCORE_DRIFT:
                return Spectral(basis, basis.diagonal(weights), factor)
        cholesky = self._factor(weights, penalty, purpose)
        if purpose is Purpose.STEP or (purpose is Purpose.SCORE and not self._may_drift):
            block: Block = Cholesky(self.features, cholesky, self.fast)
        else:
            self._basis = Basis(self.features, cholesky, weights, penalty, self.fast, self.budget)
            block = Spectral(self._basis, self._basis.data_curvature, 1.0)
        if purpose is not Purpose.STEP and (self.fast or self._may_drift):
            highest = float((block.leverage() * weights).max())
            self._may_drift &= highest < DRIFT_LEVERAGE
            if self.fast and (highest > FAST_LEVERAGE or (isinstance(block, Spectral) and block.basis.is_blurred)):
                self._use_float64()
                return self(weights, penalty, purpose)
        return block

    def _factor(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Factor:
        old = self._weights
        stale = old is None or not weights.equal(old)
        if stale and old is not None and purpose is Purpose.STEP and self._may_drift:
            stale = bool((weights - old).abs().sum() > STEP_DRIFT * weights.sum())
        if stale or self._gram is None:
            self._weights, self._gram = weights, self.features.gram(weights, self.fast)
        factor = Factor(self._gram + (penalty if penalty.ndim == 2 else penalty.diag()))
        if self.fast and factor.smallest_pivot < FAST_PIVOT:
            self._use_float64()
            return self._factor(weights, penalty, purpose)
        return factor

    def _use_float64(self) -> None:
        self.fast, self._gram, self._basis = False, None, None
        self.features.unround()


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


class Basis:
    """Directions in which H and P are both diagonal, and the features turned into them."""

    def __init__(
        self, features: Features, factor: Factor, weights: Tensor, penalty: Tensor, fast: bool, budget: float
    ) -> None:
        self.features, self.weights, self.penalty = features, weights, penalty
        self.reach = FAST_REACH if fast else REACH  # a smaller multiple of the penalty is lost in H's rounding
        self.penalty_curvature, self.vectors = diagonalize(factor, penalty)
        self.dtype = torch.float32 if fast else torch.float64
        self._stored: RowStore | None = None
        if features.columns > MOST_TURNED_ANEW or features.rows * features.columns * self.dtype.itemsize <= budget:
            self._stored = RowStore(budget)
            for _, chunk in features.rotated(self.vectors, fast):
                self._stored.append(chunk)
        self.data_curvature = 1 - self.penalty_curvature if fast else self.diagonal(weights)

    @property
    def turned(self) -> Iterable[tuple[slice, Tensor]]:
        return self._stored or self.features.rotated(self.vectors, self.dtype == torch.float32)

    def factor(self, penalty: Tensor) -> float | None:
        factor = multiple_of(penalty, self.penalty)
        return factor if factor is not None and 1 / self.reach <= factor <= 1e12 else None

    @cached_property
    def is_blurred(self) -> bool:
        """Whether the features vary, in a direction that float32 cannot tell from flat, enough for float64 to see."""
        faint = self.vectors[:, self.data_curvature < 1 / self.reach]
        chunks = self.features.rotated(faint) if faint.numel() else ()
        return any(
            (self.weights[rows] @ chunk.square() > 1 / REACH * len(chunk) / len(self.weights)).any()
            for rows, chunk in chunks
        )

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

    def __init__(self, basis: Basis, data_curvature: Tensor, factor: float) -> None:
        self.basis, self.data, self.penalty = basis, data_curvature, factor * basis.penalty_curvature
        self._is_own = factor == 1 and data_curvature is basis.data_curvature
        self.inverse = _reciprocal(self.data + self.penalty)

    def solve(self, right: Tensor) -> Tensor:
        return self.basis.vectors @ (self.inverse[:, None] * (self.basis.vectors.T @ right))

    def leverage(self) -> Tensor:
        return self.basis.own_leverage if self._is_own else self.basis.leverage(self.inverse)

    def whitened(self) -> Tensor:
        return torch.cat([chunk for _, chunk in self.basis.turned]).double() * self.inverse.sqrt()

    def variances(self) -> Tensor:
        return self.basis.vectors.square() @ self.inverse

    def span(self) -> tuple[float, float] | None:
        return span_of(self.data / self.penalty, (self.penalty > 0) & (self.data > self.penalty / self.basis.reach))

    def path(self, force: Tensor, factors: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        inverses = _reciprocal(self.data + factors[:, None] * self.penalty)
        steps = ((1 - factors)[:, None] * inverses)[:, None] * (force.T @ self.basis.vectors * (self.penalty > 0))
        dtype = self.basis.dtype
        steps, inverses = steps.flatten(0, 1).to(dtype), inverses.to(dtype)
        for rows, chunk in self.basis.turned:
            change = (steps @ chunk.T).view(len(factors), -1, len(chunk)).mT
            yield rows, change.double(), (inverses @ chunk.square().T).double()


def _reciprocal(values: Tensor) -> Tensor:
    return values.reciprocal().where(values > 0, 0)
