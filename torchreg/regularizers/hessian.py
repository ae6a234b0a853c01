"""A penalty's Hessian, kept in the structure that curvature forms exploit."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Coupling:
    """The (m, m) `matrix` acts on each row of `theta[index]`; `index` is (rows, m)."""

    index: Tensor
    matrix: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.index, self.matrix))


@dataclass(frozen=True)
class PenaltyHessian:
    """diag(base) plus the couplings."""

    base: Tensor
    couplings: tuple[Coupling, ...] = ()

    def __add__(self, other: "PenaltyHessian") -> "PenaltyHessian":
        return PenaltyHessian(self.base + other.base, self.couplings + other.couplings)

    def __mul__(self, factor: Tensor) -> "PenaltyHessian":
        couplings = tuple(Coupling(index, factor * matrix) for index, matrix in self.couplings)
        return PenaltyHessian(factor * self.base, couplings)

    def __matmul__(self, vector: Tensor) -> Tensor:
        product = self.base * vector
        for index, matrix in self.couplings:
            product = product.index_put((index,), vector[index] @ matrix, accumulate=True)
        return product

    def diagonal(self) -> Tensor:
        diagonal = self.base
        for index, matrix in self.couplings:
            diagonal = diagonal.index_put((index,), matrix.diagonal(), accumulate=True)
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
        return all(bool((owner[index] == owner[index[:, :1]]).all()) for index, _ in self.couplings)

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
