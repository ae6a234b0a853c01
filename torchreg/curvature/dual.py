"""The n x n form of one output, for more features than rows and a diagonal penalty.

With S = diag(w)^1/2, G = X P^-1 X^T over the penalised columns, and F the unpenalised columns times S:

    B = Id + S G S        M = B^-1 - B^-1 F (F^T B^-1 F)^-1 F^T B^-1        S X A^-1 X^T S = Id - M
"""

from functools import reduce

import torch
from torch import Tensor

from ..problem.features import Features, chunk_rows
from .base import Purpose
from .block import Block, multiple_of
from .factor import FLAT, Factor
from .precision import LEAST_SHARE, Precision
from .spectrum import LEAST_WEIGHT, Basis, Spectrum, reciprocal, row_scales

LIGHT_SHARE, LIGHT_LOAD = 0.01, 0.1  # bounds on the rows left out: their share of w and of w G, and each one's w G


class RowGram:
    """G for one shape of penalty, which every output and strength can share."""

    def __init__(self, features: Features, fast: bool = False) -> None:
        self.features, self.precision = features, Precision(features, fast)
        self._penalty: Tensor | None = None

    def gives_way(self, share: float) -> bool:
        if gives_way := self.precision.gives_way(share):
            self._penalty = None
        return gives_way

    def scale_for(self, penalty: Tensor) -> float:
        """c such that G = `matrix` / c."""
        factor = None if self._penalty is None else multiple_of(penalty, self._penalty)
        if factor is not None:
            return factor
        self._penalty = penalty
        self.matrix = self.features.row_gram(reciprocal(penalty), self.precision.fast)
        self.free = (penalty == 0).nonzero()[:, 0]
        units = penalty.new_zeros(len(penalty), len(self.free))
        units[self.free] = torch.eye(len(self.free), dtype=penalty.dtype, device=penalty.device)
        self.free_columns = self.features.times(units)
        return 1.0


class Dual:
    """Makes blocks. While w stays the same, one eigenbasis serves every scan."""

    def __init__(self, gram: RowGram, thins: bool = False) -> None:
        """`thins` lets it leave out the rows that have next to no curvature, as most have under a hinge."""
        self.gram, self.thins = gram, thins
        self._basis: DualBasis | None = None

    def __call__(self, weights: Tensor, penalty: Tensor, purpose: Purpose) -> Block:
        gram, factor, scale = self.gram, self.gram.scale_for(penalty), row_scales(weights)
        loads = weights * gram.matrix.diagonal() / factor
        rows = _heavy_rows(weights, loads) if self.thins else None
        inner = _factor_of(gram.matrix, scale, factor) if rows is None else Thinned(gram, scale, factor, rows)
        # A solve is a difference that keeps 1 / tr S G S, but a refit corrects it and needs only its first digit.
        if gram.precision.fast and gram.gives_way(min(inner.smallest_pivot, float(1 / LEAST_SHARE / loads.sum()))):
            return self(weights, penalty, purpose)
        if isinstance(inner, Thinned):
            return ThinnedBlock(gram, inner.scale, penalty, inner)
        block = DualBlock(gram, scale, penalty, inner)
        if purpose is Purpose.SCAN:
            old = self._basis
            multiple = multiple_of(penalty, old.penalty) if old and scale.equal(old.scale) else None
            basis = self._basis = old if old and multiple else DualBasis(gram, scale, penalty)
            block.spectrum = Spectrum(basis, basis.data_curvature, (multiple or 1) * basis.penalty_curvature)
        return block

    def basis(self, weights: Tensor, penalty: Tensor) -> "DualBasis":
        """For least squares, where the outputs of a row without weight need not be right."""
        basis = DualBasis(self.gram, row_scales(weights, LEAST_WEIGHT**2), penalty)
        return self.basis(weights, penalty) if basis.rounded and self.gram.gives_way(basis.faintest) else basis


class DualBasis(Basis):
    """The free columns, and the eigenvectors U of S G S at right angles to them: Z = S^-1 U, d = 1, s = 1 / value."""

    complete = True

    def __init__(self, gram: RowGram, scale: Tensor, penalty: Tensor) -> None:
        factor = gram.scale_for(penalty)
        self.features, self.free, self.penalty, self.rounded = gram.features, gram.free, penalty, gram.precision.fast
        self.prior, self.scale = reciprocal(penalty)[:, None], scale
        self.weights = self.scale[:, 0].square()
        matrix = (self.scale * gram.matrix).mul_(self.scale.T)
        size = matrix.trace().clamp(min=1e-300)  # keeps float32 in range
        matrix /= size
        columns = self.scale * gram.free_columns
        self._free_fit = _inverse(columns.T @ columns) @ columns.T
        reach = self._free_fit @ matrix
        self._free_reach = reach * (size / factor)
        # Project the free columns out on both sides, and set them apart with an eigenvalue of -1.
        half = reach - reach @ self._free_fit.T @ columns.T / 2 + self._free_fit / 2
        matrix.addmm_(columns, half, alpha=-1).addmm_(half.T, columns.T, alpha=-1)
        values, vectors = torch.linalg.eigh(matrix.float() if self.rounded else matrix)
        values, penalised = values.double(), values > -0.5
        self._turned = vectors.double().div_(self.scale)
        self.penalty_curvature = (factor / size / values.clamp(min=1e-30)).where(penalised, 0)
        # Rounding goes by the largest value, and a tenth of it shows in a small one.
        largest = values[-1].maximum(1 - values.clamp(min=0).sum())
        self.faintest = float(10 * values.where(penalised, 1).min() / largest) if self.rounded else 1.0

    @property
    def data_curvature(self) -> Tensor:
        return torch.ones_like(self.penalty_curvature)

    @property
    def turned(self) -> list[tuple[slice, Tensor]]:
        return [(slice(0, len(self._turned)), self._turned)]

    def coordinates(self, force: Tensor) -> Tensor:
        """For a force that is zero on the free columns."""
        pushed = self.weights[:, None] * self.features.times(self.prior * force)
        return self.penalty_curvature[:, None] * (self._turned.T @ pushed)

    def parameters(self, coordinates: Tensor) -> Tensor:
        dual = self.scale * (self._turned @ (self.penalty_curvature[:, None] * coordinates))
        free = self._free_fit * self.scale.T @ self._turned @ coordinates - self._free_reach @ dual
        return self.features.transposed_times(self.scale * dual).mul_(self.prior).index_put_((self.free,), free)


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


class DualBlock(Block):
    name = "n x n dual"

    def __init__(self, gram: RowGram, scale: Tensor, penalty: Tensor, inner: Factor | Thinned) -> None:
        self.features, self.free, self.scale, self.inner = gram.features, gram.free, scale, inner
        self.prior = reciprocal(penalty)[:, None]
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
        root = self.inner.root
        hat = (self.solved_columns @ self.free_covariance @ self.solved_columns.T).addmm_(root, root.T, alpha=-1)
        hat.diagonal().add_(1 + FLAT)
        lower, failed = torch.linalg.cholesky_ex(hat)
        if not failed:
            return lower / self.scale
        values, vectors = torch.linalg.eigh(hat)
        return vectors * values.clamp(min=0).sqrt() / self.scale

    def variances(self) -> Tensor:
        parts = (self.scale * self.inner.root).split(chunk_rows(len(self.prior), self.scale.device, least=32), 1)
        explained = reduce(Tensor.add_, (self.features.transposed_times(part).square_().sum(1) for part in parts))
        through_free = self.features.transposed_times(self.scale * self.solved_columns)
        explained -= (through_free @ self.free_covariance * through_free).sum(1)
        prior = self.prior[:, 0]
        return (prior - prior.square() * explained).index_put_((self.free,), self.free_covariance.diagonal())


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


def _inverse(matrices: Tensor) -> Tensor:
    return matrices.reciprocal() if matrices.shape[-1] <= 1 else torch.linalg.pinv(matrices, hermitian=True)
