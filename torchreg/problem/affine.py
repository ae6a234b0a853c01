"""The tuned path: for a model that is affine in its trained parameters, take the features once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ranks
from ..batch import Batch
from ..data.examples import Examples
from ..data.store import ConvertedRows, RowStore
from ..memory import require_floor
from ..tensors import check_finite, join_rows, leaves
from .designs import Design, HeadDesign, SharedDesign, TaskDesign
from .features import Dense, Features, Sparse, WithIntercept, chunk_rows
from .head import Head, HeadInput
from .products import float32_is_full

SMALL = 2**19  # entries below which a float64 copy costs less than working around it
STORED_ENTRIES = 2**21  # batches are joined into chunks of about this size
BACKBONE_ENTRIES = 2**22  # input entries that go through a backbone at once
SPARSE_BYTES, TASK_BYTES = 90, 40  # for each feature, at the peak of arranging them for fast products


@dataclass(frozen=True)
class AffineMap:
    """outputs = J theta + offset. `centre` has been taken off the features and is owed to the biases."""

    jacobian: Design
    offset: Tensor | None = None
    centre: Tensor | None = None
    affine: bool = True

    def outputs(self, theta: Tensor) -> Tensor:
        outputs = self.jacobian.apply(theta)
        return outputs if self.offset is None else outputs + self.offset

    def design(self, theta: Tensor) -> Design:
        return self.jacobian

    def pull(self, theta: Tensor, gradient: Tensor) -> Tensor:
        return self.jacobian.pull(gradient)

    def model_curvature(self, theta: Tensor, gradient: Tensor) -> None:
        return None

    def to_model(self, theta: Tensor) -> Tensor:
        if self.centre is None:
            return theta
        assert isinstance(self.jacobian, HeadDesign)
        index = self.jacobian.index
        return theta.index_add(0, index[:, -1], -theta[index[:, :-1]] @ self.centre)


def read_head(head: Head, examples: Examples, penalised: Tensor, limit: int) -> tuple[AffineMap, Batch]:
    """One pass over the data. Returns the map and the data's targets, weights and groups."""
    index, size = head.index, head.layout.size
    free_bias = head.has_bias and not penalised[index[:, -1]].any()
    store, centre = RowStore(limit / 4), None
    whole: list[Tensor] = []  # sparse and per-task features are used whole
    others, seen, entries = [], 0, 0
    for batch, (matrix, tasks, offset) in _chunks(head, examples):
        if type(head) is not Head:
            check_finite((matrix, offset), "features that reach the last layer", seen)
        seen += len(matrix)
        others.append((batch, tasks, offset))
        outputs = seen * (len(index) if tasks is None else 1)
        require_floor(16 * (outputs + size), limit, f"A fit of {outputs:,} outputs in all and {size:,} parameters")
        if matrix.is_sparse or tasks is not None:
            entries += matrix._nnz() if matrix.is_sparse else matrix.numel()
            needed = entries * (SPARSE_BYTES if matrix.is_sparse else TASK_BYTES)
            require_floor(needed, limit, f"Holding {entries:,} {'sparse' if matrix.is_sparse else 'task'} features")
            whole.append(matrix)
            continue
        if not store.rows:
            centre = ranks.gathered(_centre(matrix), matrix.device)[0] if free_bias else None  # one for all ranks
            # Tall float32 data stays float32. The dual form's differences of products need float64.
            tall = matrix.numel() > SMALL and (examples.whole is None or len(matrix) > 4 * matrix.shape[1])
            kept = tall and float32_is_full(matrix.device)
            dtype = torch.promote_types(matrix.dtype, torch.float32) if kept else torch.float64
        rows = ConvertedRows(matrix, centre, dtype, chunk_rows(matrix.shape[1], matrix.device, least=1))
        copies = centre is not None or dtype != matrix.dtype
        if copies and examples.whole is not None and type(head) is Head and dtype.itemsize * matrix.numel() > limit / 4:
            store = rows
        else:
            store.append(rows.columns(slice(None)))

    labels, tasks, offset = join_rows(others)
    offset = offset.double() if offset is not None and offset.any() else None
    design: Design
    if tasks is not None:
        matrix = torch.cat(whole).to_dense().double()
        centre = _centre(matrix) if free_bias else None
        matrix = matrix if centre is None else matrix - centre
        matrix = _with_ones(matrix) if head.has_bias else matrix
        design = TaskDesign(matrix, tasks.long(), index, size)
    else:
        design = SharedDesign(_features(store, whole, head.has_bias), index, size)
    return AffineMap(design, offset, None if centre is None else centre.double()), labels


def _features(store: RowStore, sparse: list[Tensor], intercept: bool) -> Features:
    if not sparse and store.rows * store.first.shape[1] <= SMALL:
        matrix = torch.cat([part for _, part in store])
        return Dense.of(_with_ones(matrix) if intercept else matrix)
    features = Sparse(join_rows(sparse)) if sparse else Dense(store)
    return WithIntercept(features) if intercept else features


def _with_ones(matrix: Tensor) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, 1), value=1.0)


def _centre(matrix: Tensor) -> Tensor | None:
    """A shift for features far from 0, which cost digits. Any shift is exact, so a few rows decide."""
    sample = matrix[:: max(1, len(matrix) // 32)]
    mean = sample.mean(0)
    return mean if (mean.square() > 9 * (sample - mean).square().mean(0)).any() else None


def _chunks(head: Head, examples: Examples) -> Iterator[tuple[Batch, HeadInput]]:
    """The head's inputs in chunks large enough for fast products, without the model's own inputs."""
    widest = max(math.prod(tensor.shape[1:]) for tensor in leaves(examples.sample))
    waiting: list[tuple[Batch, HeadInput]] = []
    entries = 0
    for batch, inputs in head.inputs(iter(examples), max(16, min(BACKBONE_ENTRIES // widest, 4096))):
        waiting.append((batch._replace(args=(), kwargs={}), inputs))
        entries += inputs.features.numel()
        if entries >= STORED_ENTRIES:
            yield join_rows(waiting)
            waiting, entries = [], 0
    if waiting:
        yield join_rows(waiting)
