"""One block for each task, joined by a few shared directions.

A task matrix is a multiple of Id minus a low-rank part. So A = blockdiag(C_k^-1) - U U^T, and by Woodbury

    A^-1 = C + C U (Id - U^T C U)^-1 U^T C

Column (r, j) of U holds `loadings[k, j, r]` at feature j of each task k. Nothing of size (K D)^2 is formed.
"""

import copy
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..cost import FITS, STEP, Cost
from ..problem.designs import HeadDesign
from ..problem.features import chunk_rows
from ..problem.problem import Point
from ..regularizers.hessian import PenaltyHessian
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, newton_work, patience_for
from .block import multiple_of
from .factor import Factor
from .leave_out import scalar_shifts

LEAST_LOADING = 1e-6  # of the largest eigenvalue; a smaller gap is the rounding of a stored strength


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
    def __init__(self) -> None:
        self._grams: tuple[Tensor, Tensor] | None = None
        self._latest: tuple[PenaltyTerm, Tasks] | None = None
        self._splits: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        design, problem = point.design, point.problem
        if not isinstance(design, HeadDesign) or design.index.numel() != design.size or len(design.index) == 1:
            return
        if term.reads_data or term.dense or problem.groups is not None or not problem.losses.family.separable:
            return
        (tasks, columns), penalty = design.index.shape, term.hessian(point.theta)
        if not couples_only_tasks(penalty, design.index):
            return
        # A matrix that the user gave may be of any rank.
        shared = sum(len(index) * low_rank_split(matrix)[1].shape[1] for index, matrix in penalty.couplings)
        form = cls()
        form.work = point.outputs.numel() * columns**2 + 2 * tasks * columns**3
        form.patience, renewal = patience_for(form.work, point), form.work + shared**3 + 2 * STEP
        size = 80 * tasks * (columns**2 + tasks) + 32 * shared**2
        form.cost = Cost(size, newton_work(renewal, point), scores=FITS * 2 * renewal)
        yield form

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        design, penalty = point.design, term.hessian(point.theta)
        assert isinstance(design, HeadDesign)
        if self._grams is None or not self._grams[0].equal(point.curvature):
            self._grams, self._latest = (point.curvature, design.row_grams(point.curvature)), None
        if self._latest is not None and self._latest[0] is term and term.quadratic:
            same = copy.copy(self._latest[1])  # least squares has one matrix for the fit and its score
            same.point = point
            return same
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
        self._latest = term, Tasks(point, design, self._grams[1], diagonal, loadings)
        return self._latest[1]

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
        tasks, width, rank = loadings.shape
        step = chunk_rows(4 * width**2 * rank, grams.device, least=1)
        self.parts = [slice(start, start + step) for start in range(0, tasks, step)]
        entries = grams.diagonal(dim1=1, dim2=2)
        # A task without examples, or with collinear ones, is flat where it has no penalty.
        diagonal = diagonal.where(diagonal > 0, (1e-11 * entries).where(entries > 0, 1))
        self.blocks = torch.empty_like(grams)
        shared = torch.eye(rank * width, dtype=grams.dtype, device=grams.device)
        for part in self.parts:
            lower = torch.linalg.cholesky_ex(grams[part] + diagonal[part].diag_embed()).L
            self.blocks[part] = torch.cholesky_inverse(lower)
            shared.view(rank, width, -1).sub_(torch.einsum("kir,kim->rim", loadings[part], self._reach(part)))
        self.shared = Factor(shared)

    def _reach(self, part: slice, columns: slice | Tensor = slice(None)) -> Tensor:
        """Rows of C U, as (tasks, columns, rank * features)."""
        return (self.blocks[part, columns, None] * self.loadings[part].mT[:, None]).flatten(2)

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
        covariances = torch.empty_like(self.blocks)
        for part in self.parts:
            blocks, loadings = self.blocks[part], self.loadings[part]
            middle = torch.zeros_like(blocks)
            for r in range(rank):
                middle.addcmul_(loadings[:, :, r, None], (inverse[r] * loadings.mT[:, None]).sum(2))
            covariances[part] = blocks.baddbmm(blocks @ middle, blocks)
        return covariances

    def shifts(self) -> Tensor:
        return scalar_shifts(self.design.row_leverage(self.covariances), self.point.gradient, self.point.curvature)

    def variances(self) -> Tensor:
        return self.design.scatter(self.covariances.diagonal(dim1=1, dim2=2))

    def covariance_sum(self, index: Tensor) -> Tensor:
        columns = _columns(self.design.index)[index[:, 0]]
        tasks, width, rank = self.loadings.shape
        total = self.blocks[:, columns, columns].sum(1).diag()
        for part in columns.split(chunk_rows(tasks * width * rank, columns.device, least=1)):
            whitened = (self._reach(slice(None), part) @ self.shared.root).flatten(1)
            total += whitened @ whitened.T
        return total
