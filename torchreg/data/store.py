"""Matrices that are read a chunk at a time, so that they stay within their share of memory."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor


class RowStore:
    """A tall matrix, appended and read chunk by chunk in a fixed order."""

    def __init__(self, budget: float) -> None:
        self.rows = 0
        self._budget = budget
        self._held: list[Tensor] = []
        self._spilled: list[tuple[int, torch.Size]] = []  # file offset and shape
        self._file: IO[bytes] | None = None

    def append(self, chunk: Tensor) -> None:
        """The first chunk always stays in memory."""
        self.rows += len(chunk)
        self._budget -= chunk.nbytes
        if self._budget >= 0 or not self._held:
            self._held.append(chunk)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the store
            weakref.finalize(self, self._file.close)
        self._spilled.append((self._file.seek(0, 2), chunk.shape))
        self._file.write(chunk.contiguous().cpu().numpy().data)

    @property
    def first(self) -> Tensor:
        return self._held[0]

    def columns(self, columns: slice) -> Tensor:
        parts = [chunk[:, columns].clone() if self._spilled else chunk[:, columns] for _, chunk in self]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        start = 0
        for chunk in self._chunks():
            yield slice(start, start + len(chunk)), chunk
            start += len(chunk)

    def _chunks(self) -> Iterator[Tensor]:
        yield from self._held
        for offset, shape in self._spilled:
            assert self._file is not None
            chunk = torch.empty(shape, dtype=self.first.dtype, device="cpu")
            self._file.seek(offset)
            self._file.readinto(chunk.numpy().data)  # type: ignore[attr-defined]
            yield chunk.to(self.first.device)


class ConvertedRows(RowStore):
    """`matrix - centre` in another dtype, made anew from the caller's own matrix whenever it is read."""

    def __init__(self, matrix: Tensor, centre: Tensor | None, dtype: torch.dtype, step: int) -> None:
        super().__init__(0)
        self.rows, self._matrix, self._centre, self._dtype, self._step = len(matrix), matrix, centre, dtype, step
        self._held = [matrix[:1].to(dtype)]

    def columns(self, columns: slice) -> Tensor:
        part = self._matrix[:, columns].to(self._dtype)
        return part if self._centre is None else part - self._centre[columns].to(self._dtype)

    def _chunks(self) -> Iterator[Tensor]:
        """Each overwrites the last: new ones would fragment the heap, which then grows as if all were kept."""
        buffer = self.first.new_empty(min(self._step, self.rows), self._matrix.shape[1])
        for part in self._matrix.split(self._step):
            chunk = buffer[: len(part)].copy_(part)
            yield chunk if self._centre is None else chunk.sub_(self._centre)
