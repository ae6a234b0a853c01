"""A loss's own parameters as further outputs of the model, the same for every example.

They stand last in the flat vector. An affine model stays affine, and every solver and score treats them as it
treats an intercept.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .designs import Design
from .problem import OutputMap


@dataclass(frozen=True)
class WithConstants:
    """`inner` takes the whole flat vector, and ignores its last `count` entries."""

    inner: OutputMap
    count: int

    @property
    def affine(self) -> bool:
        return self.inner.affine

    def outputs(self, theta: Tensor) -> Tensor:
        return _appended(self.inner.outputs(theta), theta[-self.count :])

    def design(self, theta: Tensor) -> Design:
        return ConstantsDesign(self.inner.design(theta), self.count)

    def pull(self, theta: Tensor, gradient: Tensor) -> Tensor:
        return _with_sums(self.inner.pull(theta, gradient[:, : -self.count]), gradient[:, -self.count :])

    def model_curvature(self, theta: Tensor, gradient: Tensor) -> Tensor | None:
        return self.inner.model_curvature(theta, gradient[:, : -self.count])

    def to_model(self, theta: Tensor) -> Tensor:
        return self.inner.to_model(theta)


class ConstantsDesign(Design):
    def __init__(self, inner: Design, count: int) -> None:
        self.inner, self.size, self.work = inner, inner.size, inner.work
        self.model, self.own = slice(-count), slice(-count, None)

    def apply(self, direction: Tensor) -> Tensor:
        return _appended(self.inner.apply(direction), direction[self.own])

    def pull(self, gradient: Tensor) -> Tensor:
        return _with_sums(self.inner.pull(gradient[:, self.model]), gradient[:, self.own])

    def diagonal(self, curvature: Tensor) -> Tensor:
        return _with_sums(self.inner.diagonal(curvature[:, self.model]), curvature[:, self.own])

    def gram(self, curvature: Tensor) -> Tensor:
        curvature = curvature if curvature.ndim == 3 else curvature.diag_embed()
        among_outputs = curvature[:, self.model, self.model]
        gram = self.inner.gram(among_outputs[:, 0] if among_outputs.shape[1] == 1 else among_outputs)
        border = torch.stack([self.pull(column) for column in curvature[:, self.own].unbind(1)])
        gram[self.own], gram[:, self.own] = border, border.T
        return gram

    def rotated(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for rows, chunk in self.inner.rotated(matrix):
            yield rows, _appended(chunk, matrix[self.own])

    def kernels(self, root: Tensor) -> Tensor:
        border = torch.cat([chunk for _, chunk in self.rotated(root @ root[self.own].T)])
        above = torch.cat([self.inner.kernels(root), border[:, self.model]], 2)
        return torch.cat([above, border.mT], 1)


def _appended(rows: Tensor, constants: Tensor) -> Tensor:
    return torch.cat([rows, constants.expand(len(rows), *constants.shape)], 1)


def _with_sums(flat: Tensor, columns: Tensor) -> Tensor:
    return flat + pad(columns.sum(0), (len(flat) - columns.shape[1], 0))
