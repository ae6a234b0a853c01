"""Row chunks that move to a temporary file when they outgrow their share of memory."""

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
