"""Directions in which the data's curvature and the penalty are both diagonal, so that every strength is cheap.

With V the directions, Z = X V the turned features, Z^T W Z = diag(d) and V^T P V = diag(s):

    X (X^T W X + c P)^-1 X^T = Z diag(1 / (d + c s)) Z^T
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..cost import CALL, resident
from ..problem.features import Features, chunk_rows

LEAST_WEIGHT = 1e-10  # of the largest, where a row is divided by its weight
REACH = 1e9  # a smaller multiple of the penalty is lost in the rounding of a float64 Gram matrix


class Basis:
    weights: Tensor  # w
    penalty_curvature: Tensor  # s
    dtype = torch.float64  # of Z
    reach = REACH
    rounded = False  # whether it comes from float32 products
    complete = False  # Z W Z^T = Id, so that a residual needs no subtraction from the targets

    @property
    def data_curvature(self) -> Tensor:
        """d."""
        raise NotImplementedError

    @property
    def rough_curvature(self) -> Tensor:
        """d, without a pass over the rows."""
        return self.data_curvature

    @property
    def turned(self) -> Iterable[tuple[slice, Tensor]]:
        """Z, by rows."""
        raise NotImplementedError

    def coordinates(self, force: Tensor) -> Tensor:
        """V^T times a (D, k) matrix."""
        raise NotImplementedError

    def parameters(self, coordinates: Tensor) -> Tensor:
        """V times an (r, k) matrix."""
        raise NotImplementedError

    def chunks(self, width: int) -> Iterator[tuple[slice, Tensor]]:
        """`turned`, in pieces whose product with a matrix of this width stays in the cache."""
        step = chunk_rows(width, self.weights.device, least=64)
        for rows, chunk in self.turned:
            for start in range(rows.start, rows.stop, step):
                stop = min(start + step, rows.stop)
                yield slice(start, stop), chunk[start - rows.start : stop - rows.start]


class Spectrum(NamedTuple):
    """One block in a basis: its own d, and s at its own strength."""

    basis: Basis
    data: Tensor
    penalty: Tensor

    def span(self) -> tuple[float, float] | None:
        """The range of the data's curvature over the penalty's, in the directions where both are present."""
        ratios = [ratio for ratio in (self.data / self.penalty).tolist() if 1 / self.basis.reach < ratio < math.inf]
        return (min(ratios), max(ratios)) if ratios else None

    def path(self, force: Tensor, factors: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """From a fit whose penalty has gradient `force` (D, k), one Newton step to each multiple of the penalty.

        Yields rows, the change of their outputs (factors, rows, k) and their leverage (factors, rows).
        """
        basis = self.basis
        inverses = reciprocal(self.data + factors[:, None] * self.penalty)
        steps = ((1 - factors)[:, None] * inverses)[:, None] * (basis.coordinates(force).T * (self.penalty > 0))
        steps, inverses = steps.flatten(0, 1).to(basis.dtype), (inverses - int(basis.complete)).to(basis.dtype)
        for rows, chunk in basis.chunks(len(steps)):
            change = (steps @ chunk.T).view(len(factors), -1, len(chunk)).mT
            leverage = (inverses @ chunk.square().T).double()
            yield rows, change.double(), leverage + 1 / basis.weights[rows] if basis.complete else leverage


def basis_work(features: Features, dual: bool, fast: bool) -> float:
    """The Gram matrix, its eigenvectors and the turned features. Float32 products are three times as fast."""
    side = features.rows if dual else features.columns
    products = features.gram_work(dual) + (0 if dual else features.product_work(side))
    return products / (1 + 2 * fast) + (4.5 / (1 + fast) if dual else 7) * side**3 + 40 * CALL


def basis_bytes(side: int) -> float:
    """The Gram matrix, a factor and its inverse, and the eigensolver's input, output and work space."""
    return resident(8, side**2)


def row_scales(weights: Tensor, least: float = LEAST_WEIGHT) -> Tensor:
    """(n, 1): S, the roots of the weights, kept from zero."""
    return weights.clamp(min=least * weights.max()).sqrt()[:, None]


def reciprocal(values: Tensor) -> Tensor:
    """Zero in a direction without any curvature."""
    return values.reciprocal().where(values > 0, 0)
