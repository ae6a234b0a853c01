"""A penalty's Hessian, kept in the structure that curvature forms exploit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

LEAST_GAP = 1e-6  # below the largest eigenvalue, as a share of it; a smaller one is the rounding of a stored strength


class Coupling:
    """The (m, m) `matrix` acts on each row of `theta[index]`; `index` is (rows, m)."""

    def __init__(self, index: Tensor, matrix: Tensor) -> None:
        self.index, self.matrix = index, matrix

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.index, self.matrix))

    def scaled(self, factor: Tensor) -> "Coupling":
        return Coupling(self.index, factor * self.matrix)

    def times(self, rows: Tensor) -> Tensor:
        return rows @ self.matrix

    def diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def factored(self) -> "Factored":
        values, vectors = torch.linalg.eigh(self.matrix)
        below = values < (1 - LEAST_GAP) * values[-1]
        return Factored(self.index, values[-1], vectors[:, below] * (1 - values[below] / values[-1]).sqrt())


class Factored(Coupling):
    """`level` (Id - B B^T) for a few `directions` B. The matrix is only made if it is read."""

    def __init__(self, index: Tensor, level: Tensor, directions: Tensor) -> None:
        self.index, self.level, self.directions = index, level, directions

    @cached_property
    def matrix(self) -> Tensor:  # type: ignore[override]
        return self.times(torch.eye(len(self.directions), dtype=self.level.dtype, device=self.level.device))

    def scaled(self, factor: Tensor) -> Coupling:
        return Factored(self.index, factor * self.level, self.directions)

    def times(self, rows: Tensor) -> Tensor:
        return self.level * rows.addmm(rows @ self.directions, self.directions.T, alpha=-1)

    def diagonal(self) -> Tensor:
        return self.level * (1 - self.directions.square().sum(1))

    def factored(self) -> "Factored":
        return self


@dataclass(frozen=True)
class PenaltyHessian:
    """diag(base) plus the couplings."""

    base: Tensor
    couplings: tuple[Coupling, ...] = ()

    def __add__(self, other: "PenaltyHessian") -> "PenaltyHessian":
        return PenaltyHessian(self.base + other.base, self.couplings + other.couplings)

    def __mul__(self, factor: Tensor) -> "PenaltyHessian":
        return PenaltyHessian(factor * self.base, tuple(each.scaled(factor) for each in self.couplings))

    def __matmul__(self, vector: Tensor) -> Tensor:
        product = self.base * vector
        for each in self.couplings:
            product = product.index_put((each.index,), each.times(vector[each.index]), accumulate=True)
        return product

    def diagonal(self) -> Tensor:
        diagonal = self.base
        for each in self.couplings:
            diagonal = diagonal.index_put((each.index,), each.diagonal(), accumulate=True)
        return diagonal

    def added_to(self, gram: Tensor) -> Tensor:
        """A new p x p matrix."""
        total = gram.clone()
        total.diagonal().add_(self.base)
        for index, matrix in self.couplings:
            total.index_put_((index[:, :, None], index[:, None, :]), matrix, accumulate=True)
        return total

    def separates(self, rows: Tensor) -> bool:
        """Whether no coupling joins two of `rows`, a partition of the parameters."""
        if not self.couplings:
            return True
        owner = rows.flatten().argsort() // rows.shape[1]
        return all(bool((owner[each.index] == owner[each.index[:, :1]]).all()) for each in self.couplings)

    def by_row(self, rows: Tensor) -> Tensor:
        """The Hessian of each row that it `separates`: (K, D) if diagonal, else (K, D, D)."""
        if not self.couplings:
            return self.base[rows]
        place = rows.flatten().argsort()
        owner, column = place // rows.shape[1], place % rows.shape[1]
        blocks = torch.diag_embed(self.base[rows])
        for index, matrix in self.couplings:
            where = (owner[index][:, :1, None], column[index][:, :, None], column[index][:, None, :])
            blocks.index_put_(where, matrix, accumulate=True)
        return blocks
