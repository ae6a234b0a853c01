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
    """Makes blocks, reusing an eigenbasis of S G S while w stays the same."""

    def __init__(self, gram: RowGram) -> None:
        self.gram = gram
        self._basis: tuple[Tensor, Tensor, Tensor, Tensor] | None = None

    def __call__(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Block:
        factor = self.gram.scale_for(penalty)
        scale = weights.clamp(min=LEAST_WEIGHT * weights.max()).sqrt()[:, None]
        inner = self._inner(weights, scale, factor, purpose)
        if self.gram.fast and inner.smallest_pivot < FAST_PIVOT:
            self.gram.use_float64()
            return self(weights, penalty, purpose)
        return DualBlock(self.gram, scale, penalty, inner)

    def _inner(self, weights: Tensor, scale: Tensor, factor: float, purpose: Purpose) -> "Factor | Eigen":
        basis = self._basis
        if basis is None or basis[0] is not self.gram.matrix or not weights.equal(basis[1]):
            matrix = scale * self.gram.matrix * scale.T
            if purpose is not Purpose.SCAN:
                matrix /= factor
                matrix.diagonal().add_(1)
                return Factor(matrix)
            values, vectors = torch.linalg.eigh(matrix)
            basis = self._basis = (self.gram.matrix, weights, values.clamp(min=0), vectors)
        return Eigen(basis[2] / factor, basis[3])


class Eigen:
    """B = U diag(1 + values) U^T, with the interface of a `Factor`."""

    def __init__(self, values: Tensor, vectors: Tensor) -> None:
        self.values, self.vectors = values, vectors

    def solve(self, right: Tensor) -> Tensor:
        return self.vectors @ (self.vectors.T @ right / (1 + self.values[:, None]))

    @property
    def smallest_pivot(self) -> float:
        return float((1 + self.values[0]) / (1 + self.values.mean()))

    @property
    def root(self) -> Tensor:
        return self.vectors * (1 + self.values).rsqrt()


class DualBlock(Block):
    name = "n x n dual"

    def __init__(self, gram: RowGram, scale: Tensor, penalty: Tensor, inner: Factor | Eigen) -> None:
        self.features, self.free, self.scale, self.inner = gram.features, gram.free, scale, inner
        self.prior = penalty.reciprocal().where(penalty > 0, 0)[:, None]
        self.columns = scale * gram.free_columns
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
        return span_of(self.inner.values, self.inner.values > 1e-9 * self.inner.values[-1])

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
        slack = inverses @ vectors.square().T - (solved @ covariances * solved).sum(2)
        yield slice(None), change, (1 - slack) / self.scale[:, 0].square()

    @cached_property
    def _residual_maker(self) -> Tensor:
        """M."""
        root = self.inner.root
        return root @ root.T - self.solved_columns @ self.free_covariance @ self.solved_columns.T


def _turned(vectors: Tensor, stack: Tensor) -> Tensor:
    """`vectors` times each matrix of a stack, as one product."""
    return (stack.mT.flatten(0, 1) @ vectors.T).view(stack.mT.shape).mT


def _inverse(matrices: Tensor) -> Tensor:
    return matrices.reciprocal() if matrices.shape[-1] <= 1 else torch.linalg.pinv(matrices, hermitian=True)
