"""Large dense matrix products."""

from itertools import pairwise

import torch
from torch import Tensor

TILE = 96  # narrower tiles save more of a symmetric product, but multiply less efficiently
ONEDNN_SIDE, ONEDNN_WORK = 2, 2e6  # below either, setting it up costs more than it saves


def float32_is_full(device: torch.device) -> bool:
    """False if the user lets float32 products run in TF32 or bfloat16, which keep three digits or fewer."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right. For float32 oneDNN does it, since MKL leaves the widest instructions of AMD processors unused."""
    if not _suits_onednn(left, right):
        return left @ right
    # The operator that torch.compile emits. F.linear reaches oneDNN only through copies, which cost half the gain.
    return torch.ops.mkldnn._linear_pointwise(_packed(left), _packed(right.T), None, "none", [], "")


def _packed(matrix: Tensor) -> Tensor:
    """With gaps between its rows, oneDNN would take a kernel that is a thousand times slower."""
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if left.dtype != torch.float32 or not left.is_cpu or not torch.backends.mkldnn.is_available():
        return False
    return min(*left.shape, right.shape[1]) >= ONEDNN_SIDE and left.numel() * right.shape[1] >= ONEDNN_WORK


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
