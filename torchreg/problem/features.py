"""The n x D feature matrix of an affine model, seen only through its products.

`times`, `transposed_times` and `squares` answer in the dtype of their argument, and the rest in float64. With `fast`,
the large products inside are float32.
"""

import warnings
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from ..cost import READ
from ..data.store import RowStore
from .products import SHORT_ROW, float32_is_full, lower_product, mirrored, product

CHUNK_ENTRIES = 2**19  # a chunk and its products stay in the CPU's cache
CUDA_CHUNK_ENTRIES = 2**25
ROUNDED_FROM = 2**20  # bytes; smaller features stay in the cache in any precision


def chunk_rows(columns: int, device: torch.device, least: int = 512) -> int:
    return max(least, (CHUNK_ENTRIES if device.type == "cpu" else CUDA_CHUNK_ENTRIES) // max(columns, 1))


class Features:
    rows: int
    columns: int
    sparse = False

    def product_work(self, columns: int) -> float:
        """Of `times` and `transposed_times` together, with a matrix of so many columns."""
        return self.rows * self.columns * max(READ, columns)

    def gram_work(self, of_rows: bool) -> float:
        """Of `row_gram` or `gram`."""
        return self.rows * self.columns * (self.rows if of_rows else self.columns) / 2

    def round(self, budget: float) -> None:
        """Make a float32 copy, if that fits into `budget` bytes. Products with a float32 matrix read it, and so
        do large ones with any other, unless they would then run in TF32."""

    def unround(self) -> bool:
        """Drop that copy, and say whether there has ever been one."""
        return False

    def times(self, matrix: Tensor) -> Tensor:
        """X M."""
        raise NotImplementedError

    def transposed_times(self, matrix: Tensor) -> Tensor:
        """X^T M."""
        raise NotImplementedError

    def rotated(self, matrix: Tensor, fast: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """X M for a wide M, chunk by chunk, in the dtype of the product."""
        raise NotImplementedError

    def gram(self, weights: Tensor, fast: bool = False) -> Tensor:
        """X^T diag(weights) X."""
        raise NotImplementedError

    def row_gram(self, scales: Tensor, fast: bool = False) -> Tensor:
        """X diag(scales) X^T."""
        raise NotImplementedError

    def squares(self, weights: Tensor) -> Tensor:
        """The diagonal of `gram` for each column of weights: (X * X)^T weights."""
        raise NotImplementedError


class Dense(Features):
    def __init__(self, store: RowStore) -> None:
        self.store = self._read = self._rounded = store  # the copies for float64 and for float32 arguments
        self.rows, self.columns = store.rows, store.first.shape[1]
        self._was_rounded = False

    @classmethod
    def of(cls, matrix: Tensor) -> "Dense":
        store = RowStore(0)
        store.append(matrix)
        return cls(store)

    def round(self, budget: float) -> None:
        size = 4 * self.rows * self.columns
        if self._rounded.first.dtype == torch.float64 and size <= budget:
            self._rounded, self._was_rounded = RowStore(budget), True
            for _, part in self.store:
                self._rounded.append(part.float())
            if size > ROUNDED_FROM and float32_is_full(self.store.first.device):
                self._read = self._rounded

    def unround(self) -> bool:
        self._read = self._rounded = self.store
        return self._was_rounded

    def times(self, matrix: Tensor) -> Tensor:
        store = self._store_for(matrix)
        right = matrix.to(store.first.dtype)
        if matrix.dtype == torch.float32 and 1 < right.shape[1] < SHORT_ROW:  # stored as `by_columns` does
            parts = [product(right.T, part.T).T for _, part in store]
        else:
            parts = [product(part, right) for _, part in store]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(matrix.dtype)

    def transposed_times(self, matrix: Tensor) -> Tensor:
        store = self._store_for(matrix)
        parts = (product(matrix[rows].T.to(part.dtype), part).to(matrix.dtype) for rows, part in store)
        return reduce(Tensor.add_, parts).T

    def _store_for(self, matrix: Tensor) -> RowStore:
        return self._rounded if matrix.dtype == torch.float32 else self._read

    def rotated(self, matrix: Tensor, fast: bool = False) -> Iterator[tuple[slice, Tensor]]:
        matrix = matrix.float() if fast else matrix
        for rows, chunk in self.chunks(fast, max(matrix.shape)):
            yield rows, product(chunk, matrix)

    def gram(self, weights: Tensor, fast: bool = False) -> Tensor:
        weights = weights.float() if fast else weights
        total = None
        for rows, chunk in self.chunks(fast, self.columns):
            part = lower_product((chunk * weights[rows, None]).T, chunk.T)
            total = part.double() if total is None else total.add_(part)
        assert total is not None
        return mirrored(total)

    def row_gram(self, scales: Tensor, fast: bool = False) -> Tensor:
        store, dtype = (self._read, torch.float32) if fast else (self.store, torch.float64)
        width = 2 * chunk_rows(self.rows, scales.device)
        total = scales.new_zeros(self.rows, self.rows)
        largest = scales.max().clamp(min=1e-300)  # keeps float32 in range
        for start in range(0, self.columns, width):
            columns = slice(start, start + width)
            scaled = store.columns(columns).to(dtype) * (scales[columns] / largest).sqrt().to(dtype)
            total += lower_product(scaled, scaled)
        return mirrored(total).mul_(largest)

    def squares(self, weights: Tensor) -> Tensor:
        fast = weights.dtype == torch.float32
        chunks = self.chunks(fast, (1 if fast else 4) * self.columns, least=8)
        return reduce(Tensor.add_, (product(weights[rows].T, chunk.square()) for rows, chunk in chunks)).T

    def chunks(self, fast: bool, width: int, least: int = 512) -> Iterator[tuple[slice, Tensor]]:
        step = chunk_rows(width, self.store.first.device, least)
        for rows, part in self._rounded if fast else self.store:
            for start in range(0, len(part), step):
                chunk = part[start : start + step]
                where = slice(rows.start + start, rows.start + start + len(chunk))
                yield where, chunk.float() if fast else chunk.double()


class Sparse(Features):
    """Held as CSR twice, since the product with a transposed CSR matrix is slow."""

    sparse = True

    def __init__(self, coo: Tensor) -> None:
        self.rows, self.columns = coo.shape
        coo = coo.coalesce()
        # The CPU kernels would convert 64-bit indices on every call.
        rows, columns = coo.indices().to(torch.int32 if max(coo._nnz(), *coo.shape) < 2**31 else torch.int64)
        values, order = coo.values().double(), columns.argsort(stable=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            self._matrix = _csr(_starts(rows, self.rows), columns, values, self.columns)
            self._transpose = _csr(_starts(columns, self.columns), rows[order], values[order], self.rows)
        self._by_dtype = {torch.float64: (self._matrix, self._transpose)}

    def _in(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The matrix and its transpose."""
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self._matrix.to(dtype), self._transpose.to(dtype)
        return self._by_dtype[dtype]

    def product_work(self, columns: int) -> float:
        return self._matrix._nnz() * READ * (2 + columns)

    def gram_work(self, of_rows: bool) -> float:
        counts = (self._transpose if of_rows else self._matrix).crow_indices().diff()
        return 4 * READ * (float(counts.double().square().sum()) + (self.rows if of_rows else self.columns) ** 2)

    def times(self, matrix: Tensor) -> Tensor:
        return _sparse_product(self._in(matrix.dtype)[0], matrix)

    def transposed_times(self, matrix: Tensor) -> Tensor:
        return _sparse_product(self._in(matrix.dtype)[1], matrix)

    def rotated(self, matrix: Tensor, fast: bool = False) -> Iterator[tuple[slice, Tensor]]:
        starts, columns, values = self._matrix.crow_indices(), self._matrix.col_indices(), self._matrix.values()
        step = chunk_rows(matrix.shape[1], matrix.device)
        for start in range(0, self.rows, step):
            pointers = starts[start : start + step + 1]
            held = slice(*pointers[[0, -1]].tolist())
            chunk = _csr(pointers - pointers[0], columns[held], values[held], self.columns)
            yield slice(start, start + len(chunk)), chunk @ matrix

    def gram(self, weights: Tensor, fast: bool = False) -> Tensor:
        return (_scaled(self._transpose, weights[self._transpose.col_indices()]) @ self._matrix).to_dense()

    def row_gram(self, scales: Tensor, fast: bool = False) -> Tensor:
        return (_scaled(self._matrix, scales[self._matrix.col_indices()]) @ self._transpose).to_dense()

    def squares(self, weights: Tensor) -> Tensor:
        transpose = self._in(weights.dtype)[1]
        return _sparse_product(_scaled(transpose, transpose.values()), weights)


def _starts(lines: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(lines.bincount(minlength=count).cumsum(0), (1, 0)).to(lines.dtype)


def _sparse_product(csr: Tensor, matrix: Tensor) -> Tensor:
    return (csr @ matrix[:, 0].contiguous())[:, None] if matrix.shape[1] == 1 else csr @ matrix.contiguous()


def _csr(starts: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    shape = (len(starts) - 1, width)
    return torch.sparse_csr_tensor(starts, columns, values, shape, device=values.device, check_invariants=False)


def _scaled(csr: Tensor, factors: Tensor) -> Tensor:
    return _csr(csr.crow_indices(), csr.col_indices(), csr.values() * factors, csr.shape[1])


class WithIntercept(Features):
    """A last column of ones, without a copy of the data."""

    def __init__(self, inner: Features) -> None:
        self.inner = inner
        self.rows, self.columns, self.sparse = inner.rows, inner.columns + 1, inner.sparse

    def product_work(self, columns: int) -> float:
        return self.inner.product_work(columns)

    def gram_work(self, of_rows: bool) -> float:
        return self.inner.gram_work(of_rows)

    def round(self, budget: float) -> None:
        self.inner.round(budget)

    def unround(self) -> bool:
        return self.inner.unround()

    def times(self, matrix: Tensor) -> Tensor:
        return self.inner.times(matrix[:-1]).add_(matrix[-1])

    def transposed_times(self, matrix: Tensor) -> Tensor:
        return torch.cat([self.inner.transposed_times(matrix).T, matrix.sum(0)[:, None]], 1).T

    def rotated(self, matrix: Tensor, fast: bool = False) -> Iterator[tuple[slice, Tensor]]:
        for rows, chunk in self.inner.rotated(matrix[:-1], fast):
            yield rows, chunk.add_(matrix[-1].to(chunk.dtype))

    def gram(self, weights: Tensor, fast: bool = False) -> Tensor:
        border = self.transposed_times(weights[:, None])
        return torch.cat([torch.cat([self.inner.gram(weights, fast), border[:-1].T]), border], 1)

    def row_gram(self, scales: Tensor, fast: bool = False) -> Tensor:
        return self.inner.row_gram(scales[:-1], fast).add_(scales[-1])

    def squares(self, weights: Tensor) -> Tensor:
        return torch.cat([self.inner.squares(weights), weights.sum(0, keepdim=True)])
