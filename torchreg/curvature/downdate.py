"""Leave whole groups out of a ridge regression, for any number of outputs at once.

With the rows scaled by the roots of their weights, a group's turned features Z and residuals e, and a = d + c s,
its left-out residuals are (Id - Z diag(1 / a) Z^T)^-1 e = e + Z (diag(a) - Z^T Z)^-1 Z^T e. The smaller side is used.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..cost import CALL, READ
from .leave_out import LEAST_REMAINDER
from .spectrum import LEAST_WEIGHT, reciprocal, row_scales

PADDING = 1.25  # groups whose sizes are within this ratio are padded to one size, and solved in one call


def batches(groups: Tensor) -> Iterator[Tensor]:
    """The rows of each group as (groups, size), where -1 pads."""
    counts, order = groups.bincount(), groups.argsort(stable=True)
    starts, classes = counts.cumsum(0) - counts, _size_classes(counts)
    for size_class in classes.unique():
        members = classes == size_class
        places = torch.arange(int(counts[members].max()), device=groups.device)
        present = places < counts[members, None]
        yield order[(starts[members, None] + places) * present].where(present, -1)


def _size_classes(counts: Tensor) -> Tensor:
    return (counts.double().log() / counts.new_tensor(PADDING, dtype=torch.float64).log()).floor()


def downdate_work(groups: Tensor, side: int, outputs: int) -> float:
    """At one strength."""
    counts = groups.bincount().double()
    solved = counts.clamp(max=side)
    inverses = (counts <= side) * counts.square() * side + 3 * solved**3 + 20 * READ * solved
    each = inverses + 2 * counts * solved * outputs
    return float(each.sum()) + 15 * CALL * len(_size_classes(counts).unique())


def shared_shifts(whitened: Tensor, gradient: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """As `group_shifts`, for outputs that share their curvature and so one factorization for each group."""
    shifts, gain = torch.empty_like(gradient), whitened.new_ones(whitened.shape[1])
    for rows in batches(groups):
        batch = Batch(rows, whitened, weights)
        residuals = gradient[rows] * reciprocal(batch.scales)
        moved = (batch.remover(gain, gain.dtype)(residuals) - residuals) / batch.scales
        shifts[batch.rows] = moved.flatten(0, 1)[batch.present]
    return shifts


class Batch:
    """Groups of about one size."""

    def __init__(self, rows: Tensor, turned: Tensor, weights: Tensor, complete: bool = False) -> None:
        self.present, self.padded, self.complete = (rows >= 0).flatten(), rows, complete
        self.rows = rows.flatten()[self.present]
        self.scales = row_scales(weights, LEAST_WEIGHT**2)[rows] * (rows >= 0)[:, :, None]
        self.turned = turned[rows].double().mul_(self.scales)
        self.grams = self.turned.mT @ self.turned if rows.shape[1] > turned.shape[1] else None

    def remover(self, gain: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """From scaled residuals (groups, size, k) to left-out ones. `gain` is 1 / a, less 1 for a complete basis."""
        if self.grams is None:
            kept = (self.turned * -gain) @ self.turned.mT
            diagonal = kept.diagonal(dim1=1, dim2=2)
            if self.complete:
                diagonal += LEAST_REMAINDER * (diagonal + LEAST_REMAINDER) + ~self.present.view_as(diagonal)
            else:
                diagonal += 1 + LEAST_REMAINDER
            inverse = torch.linalg.inv_ex(kept).inverse.to(dtype)
            return lambda residuals: inverse @ residuals
        roots = gain.sqrt()[:, None]
        kept = (self.grams * -roots).mul_(roots.T)
        kept.diagonal(dim1=1, dim2=2).add_(1 + LEAST_REMAINDER)
        inverse, turned = torch.linalg.inv_ex(kept).inverse.mul_(roots).mul_(roots.T).to(dtype), self.turned.to(dtype)
        return lambda residuals: residuals.baddbmm(turned, inverse @ (turned.mT @ residuals))
