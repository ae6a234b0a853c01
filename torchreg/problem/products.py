"""Large dense matrix products."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

TILE = 96  # narrower tiles save more of a symmetric product, but multiply less efficiently
THREADED_ENTRIES = 2**20
SHORT_ROW = 32  # entries; too few to vectorise over
ONEDNN_WORK = 2e6  # multiplications; below, setting it up costs more than it saves


def float32_is_full(device: torch.device) -> bool:
    """False if the user lets float32 products run in TF32 or bfloat16, which keep three digits or fewer."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. On AMD processors MKL leaves wide instructions unused, and gives a vector only one thread."""
    if _suits_onednn(left, right):
        return _onednn_product(left, right)
    threads = torch.get_num_threads() if left.is_cpu and max(left.numel(), right.numel()) >= THREADED_ENTRIES else 1
    if threads > 1 and right.shape[1] == 1 and len(left) >= threads and left.is_contiguous():
        slabs, rest = _slabs(left, threads)
        return torch.cat([(right.T.expand(threads, 1, -1) @ slabs.mT).reshape(-1, 1), rest @ right])
    if threads > 1 and len(left) == 1 and len(right) >= threads and right.is_contiguous():
        (slabs, rest), (weights, last) = _slabs(right, threads), _slabs(left.T.contiguous(), threads)
        return (weights.mT @ slabs).sum(0).addmm_(last.T, rest)
    return left @ right


def by_columns(matrix: Tensor) -> Tensor:
    """The same matrix, stored column after column if its rows are short."""
    return matrix.mT.contiguous().mT if matrix.shape[-1] < SHORT_ROW else matrix


def _slabs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Equal runs of rows as a batch, whose members do get a thread each; and the rows left over."""
    end = len(matrix) // count * count
    return matrix[:end].unflatten(0, (count, -1)), matrix[end:]


def _packed(matrix: Tensor) -> Tensor:
    """With gaps between its rows, oneDNN would take a kernel that is a thousand times slower."""
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    large = left.numel() * right.shape[1] >= ONEDNN_WORK
    return large and left.dtype == torch.float32 and left.is_cpu and _has_onednn_product()


@cache
def _has_onednn_product() -> bool:
    """The operator is private, so another build of PyTorch may lack it or mean something else by it."""
    matrix = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    try:
        return _onednn_product(matrix, matrix.T).equal(matrix @ matrix.T)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """The operator that torch.compile emits. F.linear reaches oneDNN only through copies, which cost half the gain."""
    return torch.ops.mkldnn._linear_pointwise(_packed(left), _packed(right.T), None, "none", [], "")


def lower_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, of which only the lower triangle is certain to be filled."""
    size, onednn = len(left), _suits_onednn(left, right.T)
    tiles = min(size // (2 * TILE if onednn else TILE), 8)
    if tiles < 2:
        return product(left, right.T)
    if onednn:  # or each tile would be packed anew
        left, right = left.contiguous(), right.contiguous()
    lower = left.new_zeros(size, size)
    for start, stop in pairwise(size * tile // tiles for tile in range(tiles + 1)):
        lower[start:, start:stop] = product(left[start:], right[start:stop].T)
    return lower


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix from a sum of `lower_product`s."""
    return lower if len(lower) < 2 * TILE else lower.tril().add_(lower.tril(-1).T)
