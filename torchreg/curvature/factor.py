"""The inverse of a symmetric matrix that may be singular."""

from functools import cached_property

import torch
from torch import Tensor

FLAT = 1e-13  # curvature below this, with the diagonal scaled to 1, is rounding error
FAST_PIVOT = 1e-3  # float32 rounding is about 1e-6 of the diagonal, so leverage keeps 3 digits


class Factor:
    """Cholesky if the matrix is positive definite. Otherwise a generalised inverse that leaves out the flat
    directions and flips the negative ones."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self._lower, failed = torch.linalg.cholesky_ex(matrix)
        self.smallest_pivot = float(((self._lower.diagonal().square() / matrix.diagonal()).min()).where(failed == 0, 0))
        self.definite = self.smallest_pivot > FLAT

    def solve(self, right: Tensor) -> Tensor:
        if not self.definite:
            return self.root @ (self.root.T @ right)
        half = torch.linalg.solve_triangular(self._lower, right, upper=False)
        return torch.linalg.solve_triangular(self._lower.T, half, upper=True)

    @cached_property
    def root(self) -> Tensor:
        """R with R R^T = the inverse."""
        if self.definite:
            identity = torch.eye(len(self.matrix), dtype=self.matrix.dtype, device=self.matrix.device)
            return torch.linalg.solve_triangular(self._lower.T, identity, upper=True)
        values, vectors = self._spectrum
        sizes = values.abs()
        return vectors * sizes.rsqrt().where(sizes > FLAT * sizes.max(), 0)

    @property
    def indefinite(self) -> bool:
        return not self.definite and bool(self._spectrum[0][0] < -1e-9 * self._spectrum[0][-1])

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        diagonal = self.matrix.diagonal().abs()
        scale = diagonal.rsqrt().where(diagonal > 0, 0)[:, None]
        values, vectors = torch.linalg.eigh((scale * self.matrix * scale.T).nan_to_num(0, 0, 0))
        return values, scale * vectors
