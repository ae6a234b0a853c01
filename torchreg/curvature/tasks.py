"""One block for each task, joined by a few shared directions.

A task matrix is a multiple of Id minus a low-rank part. So A = blockdiag(C_k^-1) - U U^T, and by Woodbury

    A^-1 = C + C U (Id - U^T C U)^-1 U^T C

Column (r, j) of U holds `loadings[k, j, r]` at feature j of each task k. Nothing of size (K D)^2 is formed.
"""

from functools import cached_property

import torch
from torch import Tensor

from ..problem.designs import HeadDesign
from ..problem.problem import Point
from ..regularizers.hessian import PenaltyHessian
from ..regularizers.terms import Term
from .base import Curvature, Form, Purpose
from .block import multiple_of
from .factor import Factor
from .leave_out import scalar_shifts

LEAST_LOADING = 1e-6  # of the largest eigenvalue; a smaller gap is the rounding of a stored strength
CHUNK_ENTRIES = 2**22


def couples_only_tasks(penalty: PenaltyHessian, index: Tensor) -> bool:
    """Whether each coupling joins one column of the weight across all its rows."""
    columns = _columns(index)
    return all(
        each.shape[1] == len(index) and index.T[columns[each[:, 0]]].equal(each) for each, _ in penalty.couplings
    )


def _columns(index: Tensor) -> Tensor:
    return index.flatten().argsort() % index.shape[1]


def low_rank_split(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """a and B with matrix = a Id - B B^T."""
    values, vectors = torch.linalg.eigh(matrix)
    below = values < (1 - LEAST_LOADING) * values[-1]
    return values[-1], vectors[:, below] * (values[-1] - values[below]).sqrt()


class TasksForm(Form):
    def __init__(self, cost: float, patience: int) -> None:
        self.cost, self.patience = cost, patience
        self._grams: tuple[Tensor, Tensor] | None = None
        self._splits: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        design, penalty = point.design, term.hessian(point.theta)
        assert isinstance(design, HeadDesign)
        if self._grams is None or not self._grams[0].equal(point.curvature):
            self._grams = point.curvature, design.row_grams(point.curvature)
        diagonal, columns = penalty.base[design.index], _columns(design.index)
        loadings = diagonal.new_zeros(*diagonal.shape, 1)
        used = torch.zeros_like(design.index[0])  # directions that each column has taken
        for position, (index, matrix) in enumerate(penalty.couplings):
            level, directions = self._split(position, matrix)
            where = columns[index[:, 0]]
            start = int(used[where].max())
            stop = start + directions.shape[1]
            loadings = torch.nn.functional.pad(loadings, (0, max(stop - loadings.shape[2], 0)))
            loadings[:, where, start:stop] = directions[:, None]
            diagonal[:, where] += level
            used[where] = stop
        return Tasks(point, design, self._grams[1], diagonal, loadings)

    def _split(self, position: int, matrix: Tensor) -> tuple[Tensor, Tensor]:
        factor = multiple_of(matrix, self._splits[position][0]) if position in self._splits else None
        if factor is None:
            self._splits[position], factor = (matrix, *low_rank_split(matrix)), 1.0
        _, level, directions = self._splits[position]
        return factor * level, factor**0.5 * directions


class Tasks(Curvature):
    name = "task blocks with shared directions, exact Hessian"

    def __init__(self, point: Point, design: HeadDesign, grams: Tensor, diagonal: Tensor, loadings: Tensor) -> None:
        self.point, self.design, self.loadings = point, design, loadings
        blocks = grams.clone()
        entries = blocks.diagonal(dim1=1, dim2=2)
        # A task without examples, or with collinear ones, is flat where it has no penalty.
        entries += diagonal.where(diagonal > 0, (1e-11 * entries).where(entries > 0, 1))
        self.blocks = torch.cholesky_inverse(torch.linalg.cholesky_ex(blocks).L)
        rank, width = loadings.shape[2], loadings.shape[1]
        shared = torch.stack(
            [torch.einsum("kij,kjs->isj", loadings[:, :, r, None] * self.blocks, loadings) for r in range(rank)]
        )
        identity = torch.eye(rank * width, dtype=blocks.dtype, device=blocks.device)
        self.shared = Factor(identity - shared.reshape(rank * width, -1))

    def solve(self, vector: Tensor) -> Tensor:
        own = self.blocks @ vector[self.design.index][:, :, None]
        pooled = self.shared.solve((self.loadings * own).sum(0).T.reshape(-1, 1))
        spread = (self.loadings * pooled.view(-1, own.shape[1]).T).sum(2, keepdim=True)
        return self.design.scatter((own + self.blocks @ spread)[:, :, 0])

    @cached_property
    def covariances(self) -> Tensor:
        """The diagonal blocks of A^-1."""
        _, width, rank = self.loadings.shape
        inverse = (self.shared.root @ self.shared.root.T).view(rank, width, rank, width)
        middle = torch.zeros_like(self.blocks)
        for r in range(rank):
            middle += self.loadings[:, :, r, None] * torch.einsum("isj,kjs->kij", inverse[r], self.loadings)
        return self.blocks + self.blocks @ middle @ self.blocks

    def shifts(self) -> Tensor:
        return scalar_shifts(self.design.row_leverage(self.covariances), self.point.gradient, self.point.curvature)

    def variances(self) -> Tensor:
        return self.design.scatter(self.covariances.diagonal(dim1=1, dim2=2))

    def covariance_sum(self, index: Tensor) -> Tensor:
        columns = _columns(self.design.index)[index[:, 0]]
        tasks, width, rank = self.loadings.shape
        total = self.blocks[:, columns, columns].sum(1).diag()
        for part in columns.split(max(1, CHUNK_ENTRIES // (tasks * width * rank))):
            reach = (self.blocks[:, part, None] * self.loadings.mT[:, None]).flatten(2)  # rows of C U
            whitened = (reach @ self.shared.root).flatten(1)
            total += whitened @ whitened.T
        return total
