"""One block for each task, joined by a few shared directions.

A task matrix is a multiple of Id minus a low-rank part. So A = blockdiag(C_k^-1) - U U^T, and by Woodbury

    A^-1 = C + C U (Id - U^T C U)^-1 U^T C

Column (r, j) of U holds B[k, r] at feature j of each task k, if direction r acts on that feature. So block (r, s) of
U^T C U is the sum of B[k, r] B[k, s] C_k. Nothing of size (K D)^2 or K^2 is formed.
"""

import copy
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..cost import FITS, READ, STEP, Cost
from ..problem.designs import HeadDesign
from ..problem.features import chunk_rows
from ..problem.problem import Point
from ..regularizers.hessian import Coupling, Factored, PenaltyHessian
from ..regularizers.task_affinity import most_directions
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, newton_work, patience_for
from .block import multiple_of
from .factor import Factor
from .leave_out import scalar_shifts

HELD_FITS = 5  # whose curvature a search keeps at once


def couples_only_tasks(penalty: PenaltyHessian, index: Tensor) -> bool:
    """Whether each coupling joins one column of the weight across all its rows."""
    columns, joined = _columns(index), [each.index for each in penalty.couplings]
    return all(each.shape[1] == len(index) and index.T[columns[each[:, 0]]].equal(each) for each in joined)


def _columns(index: Tensor) -> Tensor:
    """For each parameter, its column in `index`."""
    return index.new_empty(index.numel()).index_put_((index,), torch.arange(index.shape[1], device=index.device))


class TasksForm(Form):
    def __init__(self) -> None:
        self._grams: tuple[Tensor, Tensor] | None = None
        self._latest: tuple[PenaltyTerm, Tasks] | None = None
        self._splits: dict[int, tuple[Tensor, Factored]] = {}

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
        whole = sum(tasks**2 for each in penalty.couplings if not isinstance(each, Factored))
        if 40 * whole > limit:  # for its eigenvectors
            return
        form = cls()
        # A matrix that the user gave may be of any rank, and a search gives a learned one some.
        ranks = [form._factored(*pair).directions.shape[1] for pair in enumerate(penalty.couplings)]
        rank = sum(ranks) + (most_directions(tasks, columns) if 0 in ranks else 0)
        shared = columns * rank
        grams = point.outputs.numel() * columns**2
        inverses = tasks * columns**2 * (3 * columns + 4 * READ) + shared**2 * (tasks + shared)
        form.work = inverses + (0 if point.is_quadratic else grams)
        form.patience = patience_for(form.work, point)
        scores = tasks * columns**2 * (3 * columns + 4 * READ) + 2 * grams + (0 if point.is_quadratic else form.work)
        size = 8 * (HELD_FITS + 3) * (tasks * columns**2 + 2 * shared**2) + 40 * whole
        form.cost = Cost(size, newton_work(form.work + STEP, point), 4 * grams, FITS * scores)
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
        directions, acts = [diagonal.new_zeros(len(diagonal), 1)], [torch.zeros_like(diagonal[:1], dtype=torch.bool)]
        acts[0][0, 0] = True  # an idle direction, so that there is always one
        for position, coupling in enumerate(penalty.couplings):
            factored, where = self._factored(position, coupling), columns[coupling.index[:, 0]]
            diagonal[:, where] += factored.level
            directions.append(factored.level.sqrt() * factored.directions)
            acts.append(torch.zeros_like(acts[0]).index_fill_(1, where, True).expand(factored.directions.shape[1], -1))
        idle = int(any(map(len, acts[1:])))
        self._latest = None  # freed before the next is made
        tasks = Tasks(point, design, self._grams[1], diagonal, torch.cat(directions[idle:], 1), torch.cat(acts[idle:]))
        self._latest = term, tasks
        return tasks

    def _factored(self, position: int, coupling: Coupling) -> Factored:
        """A whole matrix is split once for all its multiples."""
        if isinstance(coupling, Factored):
            return coupling
        factor = multiple_of(coupling.matrix, self._splits[position][0]) if position in self._splits else None
        if factor is None:
            self._splits[position], factor = (coupling.matrix, coupling.factored()), 1.0
        split = self._splits[position][1]
        return Factored(coupling.index, factor * split.level, split.directions)


class Tasks(Curvature):
    name = "task blocks with shared directions, exact Hessian"

    def __init__(
        self, point: Point, design: HeadDesign, grams: Tensor, diagonal: Tensor, directions: Tensor, acts: Tensor
    ) -> None:
        """`directions` is B, and `acts` (rank, D) says on which features each acts."""
        self.point, self.design, self.directions = point, design, directions
        self.active = acts.flatten().nonzero()[:, 0]
        (tasks, width), rank = diagonal.shape, len(acts)
        step = chunk_rows(4 * width**2 + rank**2, grams.device, least=1)
        self.parts = [slice(start, start + step) for start in range(0, tasks, step)]
        entries = grams.diagonal(dim1=1, dim2=2)
        # A task without examples, or with collinear ones, is flat where it has no penalty.
        diagonal = diagonal.where(diagonal > 0, (1e-11 * entries).where(entries > 0, 1))
        self.blocks = grams.new_empty(grams.shape)
        for part in self.parts:
            matrices = grams[part].mT.clone(memory_format=torch.contiguous_format)
            matrices.diagonal(dim1=1, dim2=2).add_(diagonal[part])
            # The matrices are symmetric, and their transposes lie as LAPACK wants them.
            self.blocks[part] = torch.cholesky_inverse(torch.linalg.cholesky_ex(matrices.mT).L).mT
        shared = self._reach(directions).flatten(1)[:, self.active].neg_()
        shared.diagonal().add_(1)
        self.shared = Factor(shared)

    def _pairs(self, part: slice, others: Tensor) -> Tensor:
        return (self.directions[part, :, None] * others[part, None]).flatten(1)

    def _reach(self, others: Tensor) -> Tensor:
        """U^T C times each column of a (K, m) matrix, laid at each feature: (columns of U, m, D)."""
        rank, count, width = self.directions.shape[1], others.shape[1], self.blocks.shape[1]
        sums = others.new_zeros(rank * count, width**2)
        for part in self.parts:
            sums.addmm_(self._pairs(part, others).T, self.blocks[part].flatten(1))
        return sums.view(rank, count, width, width).transpose(1, 2).flatten(0, 1)[self.active]

    def _spread(self, values: Tensor) -> Tensor:
        """(rank, D, m) from a row for each column of U."""
        rank, width = self.directions.shape[1], self.blocks.shape[1]
        return values.new_zeros(rank * width, values.shape[1]).index_copy_(0, self.active, values).view(rank, width, -1)

    def solve(self, vector: Tensor) -> Tensor:
        own = (vector[self.design.index][:, None] @ self.blocks)[:, 0]
        pooled = self.shared.solve((self.directions.T @ own).view(-1, 1)[self.active])
        spread = self.directions @ self._spread(pooled)[:, :, 0]
        return self.design.scatter(own + (spread[:, None] @ self.blocks)[:, 0])

    @property
    def covariances(self) -> Tensor:
        """The diagonal blocks of A^-1."""
        root = self._spread(self.shared.root)
        inverse = torch.einsum("rim,sjm->rsij", root, root).reshape(len(root) ** 2, -1)
        covariances = torch.empty_like(self.blocks)
        for part in self.parts:
            blocks = self.blocks[part]
            middle = (self._pairs(part, self.directions) @ inverse).view_as(blocks)
            torch.baddbmm(blocks, blocks @ middle, blocks, out=covariances[part])
        return covariances

    @cached_property
    def _leverages_and_variances(self) -> tuple[Tensor, Tensor]:
        covariances = self.covariances
        return self.design.row_leverage(covariances), self.design.scatter(covariances.diagonal(dim1=1, dim2=2))

    def shifts(self) -> Tensor:
        return scalar_shifts(self._leverages_and_variances[0], self.point.gradient, self.point.curvature)

    def variances(self) -> Tensor:
        return self._leverages_and_variances[1]

    def covariance_sum(self, index: Tensor, directions: Tensor | None = None) -> Tensor:
        columns = _columns(self.design.index)[index[:, 0]]
        own = self.blocks.diagonal(dim1=1, dim2=2)[:, columns].sum(1)
        directions = torch.ones_like(own).diag() if directions is None else directions
        reach = self._reach(directions)[:, :, columns]
        whitened = self.shared.whiten(reach.flatten(1)).view_as(reach).transpose(0, 1).flatten(1)
        return directions.T * own @ directions + whitened @ whitened.T
