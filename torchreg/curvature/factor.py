"""The inverse of a symmetric matrix that may be singular."""

from functools import cached_property

import torch
from torch import Tensor

FLAT = 1e-13  # curvature below this, with the diagonal scaled to 1, is rounding error
WHOLE_INVERSE = 200


class Factor:
    """Cholesky if the matrix is positive definite. Otherwise a generalised inverse that leaves out the flat
    directions and flips the negative ones."""

    def __init__(self, matrix: Tensor) -> None:
        self._lower, failed = torch.linalg.cholesky_ex(matrix)
        self.smallest_pivot = float(((self._lower.diagonal().square() / matrix.diagonal()).min()).where(failed == 0, 0))
        self.definite = self.smallest_pivot > FLAT
        self._matrix = None if self.definite else matrix

    def whiten(self, right: Tensor) -> Tensor:
        """`root`^T times a matrix."""
        return torch.linalg.solve_triangular(self._lower, right, upper=False) if self.definite else self.root.T @ right

    def solve(self, right: Tensor) -> Tensor:
        if not self.definite:
            return self.root @ (self.root.T @ right)
        return torch.linalg.solve_triangular(self._lower.T, self.whiten(right), upper=True)

    @cached_property
    def root(self) -> Tensor:
        """R with R R^T = the inverse."""
        if self.definite:
            return _triangular_inverse(self._lower).T
        values, vectors = self._spectrum
        sizes = values.abs()
        return vectors * sizes.rsqrt().where(sizes > FLAT * sizes.max(), 0)

    @property
    def indefinite(self) -> bool:
        return not self.definite and bool(self._spectrum[0][0] < -1e-9 * self._spectrum[0][-1])

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        assert self._matrix is not None
        diagonal = self._matrix.diagonal().abs()
        scale = diagonal.rsqrt().where(diagonal > 0, 0)[:, None]
        values, vectors = torch.linalg.eigh((scale * self._matrix * scale.T).nan_to_num(0, 0, 0))
        return values, scale * vectors


def _triangular_inverse(lower: Tensor) -> Tensor:
    """By halves, since one solve against the identity spends most of its work on zeros."""
    size, half = len(lower), len(lower) // 2
    if size <= WHOLE_INVERSE:
        identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False)
    inverse = lower.new_zeros(size, size)
    inverse[:half, :half] = first = _triangular_inverse(lower[:half, :half])
    inverse[half:, half:] = second = _triangular_inverse(lower[half:, half:])
    inverse[half:, :half].addmm_(second, lower[half:, :half] @ first, alpha=-1)
    return inverse
