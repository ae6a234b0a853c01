"""One Newton step that removes an example or a group: shift = (Id - K W)^-1 K u, with K = J A^-1 J^T."""

import torch
from torch import Tensor

LEAST_REMAINDER = 1e-13  # 1 - leverage, for an example that alone decides an unpenalised parameter
GROUP_ENTRIES = 2**23


def scalar_shifts(leverage: Tensor, gradient: Tensor, curvature: Tensor) -> Tensor:
    """Outputs that do not interact."""
    return leverage * gradient / (1 - leverage * curvature).clamp(min=LEAST_REMAINDER)


def example_shifts(kernels: Tensor, gradient: Tensor, hessian: Tensor, push: Tensor | float = 0.0) -> Tensor:
    """Outputs that interact. `push` is J A^-1 times any further gradient that leaves with the example."""
    first_order = (kernels * gradient[:, None]).sum(2) + push
    if gradient.shape[1] == 1:
        return first_order / (1 - kernels[:, 0] * hessian).clamp(min=LEAST_REMAINDER)
    product = kernels @ hessian if hessian.ndim == 3 else kernels * hessian[:, None]
    return _solve_removed(product, first_order[:, :, None])[:, :, 0]


def group_shifts(whitened: Tensor, gradient: Tensor, hessian: Tensor, groups: Tensor) -> Tensor:
    """`whitened` is (n, K, m). Groups of one size are solved together."""
    if hessian.ndim == 3:
        # With W = S S^T, turn to outputs S^T f, whose curvature is 1, and read the step off in the parameters.
        values, vectors = torch.linalg.eigh(hessian)
        turned = (vectors * values.clamp(min=0).sqrt()[:, None]).mT @ whitened
    else:
        turned = hessian.sqrt()[:, :, None] * whitened
    forces = (gradient[:, None] @ whitened)[:, 0]
    counts = groups.bincount()
    order = (counts[groups] * len(counts) + groups).argsort(stable=True)
    shifts = torch.empty_like(gradient)
    sizes, repeats = counts.unique(return_counts=True)
    width = whitened.shape[2]
    for size, members in zip(sizes.tolist(), order.split((sizes * repeats).tolist()), strict=True):
        for rows in members.view(-1, size).split(max(1, GROUP_ENTRIES // (size * whitened[0].numel()))):
            block, step = turned[rows].flatten(1, 2), forces[rows].sum(1)[:, :, None]
            if block.shape[1] < width:
                step = step + block.mT @ _solve_removed(block @ block.mT, block @ step)
            else:
                step = _solve_removed(block.mT @ block, step)
            shifts[rows] = (whitened[rows] @ step[:, None])[..., 0]
    return shifts


def _solve_removed(share: Tensor, right: Tensor) -> Tensor:
    """(Id - share)^-1 right."""
    matrix = -share
    matrix.diagonal(dim1=1, dim2=2).add_(1 + LEAST_REMAINDER)
    return torch.linalg.solve_ex(matrix, right).result
