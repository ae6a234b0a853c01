"""The Jacobian J of the outputs in the flat parameters, in the structure that the model gives it.

Loss curvature W is (n, K) when the outputs do not interact, and (n, K, K) when they do.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from ..cost import CALL, READ
from .features import Features, chunk_rows


class Design:
    size: int  # parameters
    work: float  # of `apply` and `pull` together

    def apply(self, direction: Tensor) -> Tensor:
        """J d, as (n, K)."""
        raise NotImplementedError

    def pull(self, gradient: Tensor) -> Tensor:
        """J^T u, as (p,)."""
        raise NotImplementedError

    def gram(self, curvature: Tensor) -> Tensor:
        """J^T W J."""
        raise NotImplementedError

    def diagonal(self, curvature: Tensor) -> Tensor:
        """The diagonal of `gram` for (n, K) curvature."""
        raise NotImplementedError

    def rotated(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """J M for a (p, m) matrix, in chunks of shape (rows, K, m)."""
        raise NotImplementedError

    def kernels(self, root: Tensor) -> Tensor:
        """J_i R R^T J_i^T, as (n, K, K)."""
        return torch.cat([torch.einsum("nkm,njm->nkj", chunk, chunk) for _, chunk in self.rotated(root)])

    def apply_each(self, directions: Tensor) -> Tensor:
        """J_i d_i for (n, p) directions."""
        identity = torch.eye(self.size, dtype=directions.dtype, device=directions.device)
        return torch.cat([(chunk * directions[rows, None]).sum(2) for rows, chunk in self.rotated(identity)])


class HeadDesign(Design):
    """A weight matrix over fixed features. `index[k]` is where row k, bias last, stands in the flat vector."""

    def __init__(self, index: Tensor, size: int) -> None:
        self.index, self.size = index, size

    @cached_property
    def _is_sliced(self) -> bool:
        """Whether the flat vector is the weight and then the bias, and long enough for slices to beat indices."""
        if self.size * READ < CALL:
            return False
        flat = torch.cat([self.index[:, :-1].flatten(), self.index[:, -1]])
        return flat.equal(torch.arange(self.size, device=flat.device))

    def gather(self, vector: Tensor) -> Tensor:
        """`vector[index]`."""
        if not self._is_sliced:
            return vector.take(self.index)
        count = len(self.index)
        return torch.cat([vector[:-count].view(count, -1), vector[-count:, None]], 1)

    def scatter(self, rows: Tensor) -> Tensor:
        """A flat vector from values shaped like `index`, or like one of its rows."""
        if not self._is_sliced:
            return rows.new_zeros(self.size).index_put_((self.index,), rows)
        vector, count = rows.new_empty(self.size), len(self.index)
        vector[:-count].view(count, -1).copy_(rows[..., :-1])
        vector[-count:] = rows[..., -1]
        return vector

    def row_sums(self, values: Tensor) -> Tensor:
        """For each row of the weight, the sum of an (n, K) quantity over the outputs that it gives."""
        return values.sum(0)

    def row_grams(self, curvature: Tensor) -> Tensor:
        """The diagonal blocks of `gram`, one for each row of the weight."""
        raise NotImplementedError

    def row_leverage(self, covariances: Tensor) -> Tensor:
        """x_i^T C_k x_i for each output, given one matrix for each row of the weight."""
        raise NotImplementedError

    def gram(self, curvature: Tensor) -> Tensor:
        gram = curvature.new_zeros(self.size, self.size)
        return gram.index_put_((self.index[:, :, None], self.index[:, None, :]), self.row_grams(curvature))


class SharedDesign(HeadDesign):
    """Every row of the weight gives one output for every example, as in `nn.Linear`."""

    def __init__(self, features: Features, index: Tensor, size: int) -> None:
        super().__init__(index, size)
        self.features, self.work = features, features.product_work(len(index))

    def apply(self, direction: Tensor) -> Tensor:
        return self.features.times(self.gather(direction).T)

    def pull(self, gradient: Tensor) -> Tensor:
        return self.scatter(self.features.transposed_times(gradient).T)

    def row_grams(self, curvature: Tensor) -> Tensor:
        if (curvature == curvature[:, :1]).all():
            return self.features.gram(curvature[:, 0]).expand(len(self.index), -1, -1)
        return torch.stack([self.features.gram(column) for column in curvature.T])

    def row_leverage(self, covariances: Tensor) -> Tensor:
        roots = torch.linalg.cholesky_ex(covariances).L
        chunks = self.features.rotated(roots.transpose(0, 1).flatten(1))
        return torch.cat([chunk.view(len(chunk), len(roots), -1).square().sum(2) for _, chunk in chunks])

    def gram(self, curvature: Tensor) -> Tensor:
        if curvature.ndim == 2:
            return super().gram(curvature)
        count, width = self.index.shape
        blocks = curvature.new_empty(count, width, count, width)
        for k, j in combinations_with_replacement(range(count), 2):
            blocks[k, :, j] = blocks[j, :, k] = self.features.gram(curvature[:, k, j])
        flat = self.index.reshape(-1)
        gram = curvature.new_zeros(self.size, self.size)
        return gram.index_put_((flat[:, None], flat), blocks.view(len(flat), -1))

    def diagonal(self, curvature: Tensor) -> Tensor:
        return self.scatter(self.features.squares(curvature).T)

    def rotated(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for rows, chunk in self.features.rotated(matrix[self.index.T].flatten(1)):
            yield rows, chunk.view(len(chunk), len(self.index), -1)

    def kernels(self, root: Tensor) -> Tensor:
        """One quadratic form for each pair of outputs, which takes half the products of `rotated`."""
        count, width = self.index.shape
        first, second = torch.triu_indices(count, count, device=root.device)
        blocks = (root @ root.T)[self.index[first].T[:, :, None], self.index[second]]  # (D, pairs, D)
        pair_of = first.new_empty(count, count)
        pair_of[first, second] = pair_of[second, first] = torch.arange(len(first), device=root.device)
        identity = torch.eye(width, dtype=root.dtype, device=root.device)
        parts = []
        for _, chunk in self.features.rotated(torch.cat([identity[:, None], blocks], 1).flatten(1)):
            chunk = chunk.view(len(chunk), -1, width)
            parts.append(chunk[:, 1:].mul_(chunk[:, :1]).sum(2))
        return torch.cat(parts)[:, pair_of]

    def apply_each(self, directions: Tensor) -> Tensor:
        identity = torch.eye(self.index.shape[1], dtype=directions.dtype, device=directions.device)
        chunks = self.features.rotated(identity)
        return torch.cat([(directions[rows][:, self.index] * chunk[:, None]).sum(2) for rows, chunk in chunks])


class TaskDesign(HeadDesign):
    """Each example has one output, from the row of its own task.

    The examples are held in equal pages that each belong to one task, so that every product is one batched call.
    """

    def __init__(self, matrix: Tensor, tasks: Tensor, index: Tensor, size: int) -> None:
        super().__init__(index, size)
        counts = tasks.bincount(minlength=len(index))
        self.page = max(8, len(tasks) // (2 * len(index)))
        pages = -(-counts // self.page)
        self.owner = torch.arange(len(index), device=tasks.device).repeat_interleave(pages)
        skipped = (pages * self.page - counts).cumsum(0) - (pages * self.page - counts)
        self.slot = tasks.argsort(stable=True).argsort() + skipped[tasks]
        self.pages = self._paged(matrix)
        self.work = 4 * READ * self.pages.numel()

    def apply(self, direction: Tensor) -> Tensor:
        return self._unpaged(self.pages @ direction[self.index][self.owner, :, None])

    def pull(self, gradient: Tensor) -> Tensor:
        return self.scatter(self._by_task(self._paged(gradient).mT @ self.pages)[:, 0])

    def row_sums(self, values: Tensor) -> Tensor:
        return self._by_task(self._paged(values).sum((1, 2)))

    def row_grams(self, curvature: Tensor) -> Tensor:
        return self._by_task((self.pages * self._paged(curvature)).mT @ self.pages)

    def row_leverage(self, covariances: Tensor) -> Tensor:
        step = chunk_rows(4 * covariances[0].numel(), covariances.device, least=1)
        parts = zip(self.pages.split(step), self.owner.split(step), strict=True)
        return self._unpaged(torch.cat([(x @ covariances[owner]).mul_(x).sum(2, keepdim=True) for x, owner in parts]))

    def diagonal(self, curvature: Tensor) -> Tensor:
        return self.scatter(self._by_task(self._paged(curvature).mT @ self.pages.square())[:, 0])

    def rotated(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), self._unpaged(self.pages @ matrix[self.index[self.owner]])[:, None]

    def _paged(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(len(self.owner) * self.page, rows.shape[1])
        return padded.index_copy_(0, self.slot, rows).view(len(self.owner), self.page, -1)

    def _unpaged(self, pages: Tensor) -> Tensor:
        return pages.flatten(0, 1)[self.slot]

    def _by_task(self, pages: Tensor) -> Tensor:
        return pages.new_zeros(len(self.index), *pages.shape[1:]).index_add_(0, self.owner, pages)
