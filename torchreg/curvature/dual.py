"""The n x n form of one output, for more features than rows and a diagonal penalty.

With S = diag(w)^1/2, G = X P^-1 X^T over the penalised columns, and F the unpenalised columns times S:

    B = Id + S G S        M = B^-1 - B^-1 F (F^T B^-1 F)^-1 F^T B^-1        S X A^-1 X^T S = Id - M
"""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..problem.features import Features
from .base import Purpose
from .block import Block, multiple_of, span_of
from .factor import FAST_PIVOT, Factor

LEAST_WEIGHT = 1e-10  # of the largest; leverage is divided by w
FAST_LOAD = 1e6  # tr S G S; a solve is a difference that loses this factor, and float32 has seven digits
LIGHT_SHARE, LIGHT_LOAD = 0.01, 0.1  # bounds on the rows left out: their share of w and of w G, and each one's w G


class RowGram:
    """G for one shape of penalty, which every output and strength can share."""

    def __init__(self, features: Features, fast: bool = False) -> None:
        self.features, self.fast = features, fast
        self._penalty: Tensor | None = None

    def use_float64(self) -> None:
        self.fast, self._penalty = False, None
        self.features.unround()

    def scale_for(self, penalty: Tensor) -> float:
        """c such that G = `matrix` / c."""
        factor = None if self._penalty is None else multiple_of(penalty, self._penalty)
        if factor is not None:
            return factor
        self._penalty = penalty
        self.matrix = self.features.row_gram(penalty.reciprocal().where(penalty > 0, 0), self.fast)
        self.free = (penalty == 0).nonzero()[:, 0]
        units = penalty.new_zeros(len(penalty), len(self.free))
        units[self.free] = torch.eye(len(self.free), dtype=penalty.dtype, device=penalty.device)
        self.free_columns = self.features.times(units)
        return 1.0


class Dual:
    """Makes blocks. While w stays the same, one eigenbasis of S G S serves every strength."""

    def __init__(self, gram: RowGram, thins: bool = False) -> None:
        """`thins` lets it leave out the rows that have next to no curvature, as most have under a hinge."""
        self.gram, self.thins = gram, thins
        self._basis: tuple[Tensor, Tensor, Tensor, Tensor] | None = None

    def __call__(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Block:
        factor = self.gram.scale_for(penalty)
        scale = weights.clamp(min=LEAST_WEIGHT * weights.max()).sqrt()[:, None]
        loads = weights * self.gram.matrix.diagonal() / factor
        rows = _heavy_rows(weights, loads) if self.thins else None
        inner = (
            self._inner(weights, scale, factor, purpose) if rows is None else Thinned(self.gram, scale, factor, rows)
        )
        if self.gram.fast and (inner.smallest_pivot < FAST_PIVOT or loads.sum() > FAST_LOAD):
            self.gram.use_float64()
            return self(weights, penalty, purpose)
        if isinstance(inner, Thinned):
            return ThinnedBlock(self.gram, inner.scale, penalty, inner)
        return DualBlock(self.gram, scale, penalty, inner)

    def _inner(self, weights: Tensor, scale: Tensor, factor: float, purpose: Purpose) -> "Factor | Eigen":
        basis = self._basis
        if basis is None or basis[0] is not self.gram.matrix or not weights.equal(basis[1]):
            if purpose is not Purpose.SCAN:
                return _factor_of(self.gram.matrix, scale, factor)
            basis = self._basis = (self.gram.matrix, weights, *self._eigenbasis(scale))
        return Eigen(basis[2] / factor, basis[3])

    def _eigenbasis(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        matrix = (scale * self.gram.matrix).mul_(scale.T)
        size = matrix.trace().clamp(min=1e-300)  # keeps float32 in range
        matrix /= size
        values, vectors = torch.linalg.eigh(matrix.float() if self.gram.fast else matrix)
        return values.clamp(min=0).double() * size, vectors.double()


def _factor_of(gram: Tensor, scale: Tensor, factor: float) -> Factor:
    matrix = (scale / factor * gram).mul_(scale.T)
    matrix.diagonal().add_(1)
    return Factor(matrix)


def _heavy_rows(weights: Tensor, loads: Tensor) -> Tensor | None:
    """The rows that hold nearly all of the curvature, if they are few enough to be worth picking out."""
    loads, order = loads.sort()
    shares = torch.maximum(loads.cumsum(0) / loads.sum(), weights[order].cumsum(0) / weights.sum())
    light = int(((shares < LIGHT_SHARE) & (loads < LIGHT_LOAD)).sum())
    return order[light:].sort().values if light > len(order) / 3 else None


class Thinned:
    """B with w set to zero outside `rows`, with the interface of a `Factor`."""

    def __init__(self, gram: RowGram, scale: Tensor, factor: float, rows: Tensor) -> None:
        self.gram, self.factor, self.rows = gram.matrix, factor, rows
        self.scale = torch.zeros_like(scale).index_copy_(0, rows, scale[rows])
        self.heavy = _factor_of(self.gram.index_select(0, rows).index_select(1, rows), scale[rows], factor)
        self.smallest_pivot = self.heavy.smallest_pivot

    def solve(self, right: Tensor) -> Tensor:
        return right.index_copy(0, self.rows, self.heavy.solve(right[self.rows]))

    @property
    def root(self) -> Tensor:
        """Without the columns of the light rows, which S sends to zero."""
        return self.gram.new_zeros(len(self.gram), len(self.rows)).index_copy_(0, self.rows, self.heavy.root)


class Eigen:
    """B = U diag(1 + values) U^T, with the interface of a `Factor`."""

    def __init__(self, values: Tensor, vectors: Tensor) -> None:
        self.values, self.vectors = values, vectors

    def solve(self, right: Tensor) -> Tensor:
        return self.vectors @ (self.vectors.T @ right / (1 + self.values[:, None]))

    @property
    def smallest_pivot(self) -> float:
        """Also low if rounding would blur the small eigenvalues. Centred features make the first one zero."""
        spread = self.values[:2].max() / self.values[-1].clamp(min=1e-300)
        return float(torch.minimum((1 + self.values[0]) / (1 + self.values.mean()), 10 * spread))

    @property
    def root(self) -> Tensor:
        return self.vectors * (1 + self.values).rsqrt()


class DualBlock(Block):
    name = "n x n dual"

    def __init__(self, gram: RowGram, scale: Tensor, penalty: Tensor, inner: Factor | Eigen | Thinned) -> None:
        self.features, self.free, self.scale, self.inner = gram.features, gram.free, scale, inner
        self.prior = penalty.reciprocal().where(penalty > 0, 0)[:, None]
        self.free_columns, self.columns = gram.free_columns, scale * gram.free_columns
        self.solved_columns = inner.solve(self.columns)
        self.free_covariance = _inverse(self.columns.T @ self.solved_columns)

    def solve(self, right: Tensor) -> Tensor:
        pushed = self.inner.solve(self.scale * self.features.times(self.prior * right))
        free = self.free_covariance @ (right[self.free] - self.columns.T @ pushed)
        dual = pushed + self.solved_columns @ free
        solution = self.prior * (right - self.features.transposed_times(self.scale * dual))
        return solution.index_put_((self.free,), free)

    def leverage(self) -> Tensor:
        profiled = (self.solved_columns @ self.free_covariance * self.solved_columns).sum(1)
        return (1 - self.inner.root.square().sum(1) + profiled) / self.scale[:, 0].square()

    def whitened(self) -> Tensor:
        hat = -self._residual_maker
        hat.diagonal().add_(1)
        values, vectors = torch.linalg.eigh(hat)
        return vectors * values.clamp(min=0).sqrt() / self.scale

    def variances(self) -> Tensor:
        explained = self.features.transposed_times(self.scale * self.inner.root).square().sum(1)
        through_free = self.features.transposed_times(self.scale * self.solved_columns)
        explained -= (through_free @ self.free_covariance * through_free).sum(1)
        prior = self.prior[:, 0]
        return (prior - prior.square() * explained).index_put_((self.free,), self.free_covariance.diagonal())

    def span(self) -> tuple[float, float] | None:
        if not isinstance(self.inner, Eigen):
            return None
        return span_of(self.inner.values, self.inner.values > 1e-12 * self.inner.values[-1])

    def path(self, force: Tensor, factors: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        assert isinstance(self.inner, Eigen)
        vectors = self.inner.vectors
        inverses = 1 / (1 + self.inner.values / factors[:, None])
        columns = vectors.T @ self.columns
        solved = inverses[:, :, None] * columns
        covariances = _inverse(columns.T @ solved)
        pushed = vectors.T @ (self.scale * self.features.times(self.prior * force))
        dual = inverses[:, :, None] * pushed - solved @ (covariances @ (solved.mT @ pushed))
        change = (1 / factors - 1)[:, None, None] * _turned(vectors, dual) / self.scale
        solved = _turned(vectors, solved)
        remainder = inverses @ vectors.square().T - (solved @ covariances * solved).sum(2)
        yield slice(None), change, (1 - remainder) / self.scale[:, 0].square()

    @cached_property
    def _residual_maker(self) -> Tensor:
        """M."""
        root = self.inner.root
        return root @ root.T - self.solved_columns @ self.free_covariance @ self.solved_columns.T


class ThinnedBlock(DualBlock):
    hessian = "Hessian of the rows with curvature"
    inner: Thinned

    def leverage(self) -> Tensor:
        """The prior variance less what the heavy rows explain, which needs no division by w."""
        gram, rows, factor = self.inner.gram, self.inner.rows, self.inner.factor
        reach = gram.index_select(0, rows).mul_(self.scale[rows] / factor)
        free = self.free_columns - reach.T @ self.solved_columns[rows]
        explained = torch.linalg.vector_norm(self.inner.heavy.whiten(reach), dim=0).square()
        return gram.diagonal() / factor - explained + (free @ self.free_covariance * free).sum(1)


def _turned(vectors: Tensor, stack: Tensor) -> Tensor:
    """`vectors` times each matrix of a stack, as one product."""
    return (stack.mT.flatten(0, 1) @ vectors.T).view(stack.mT.shape).mT


def _inverse(matrices: Tensor) -> Tensor:
    return matrices.reciprocal() if matrices.shape[-1] <= 1 else torch.linalg.pinv(matrices, hermitian=True)
