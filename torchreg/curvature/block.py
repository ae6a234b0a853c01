"""One output's matrix X^T diag(w) X + P, which the primal and the dual both provide."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Block:
    name: str
    hessian = "exact Hessian"

    def solve(self, right: Tensor) -> Tensor:
        """A^-1 times a (D, k) matrix."""
        raise NotImplementedError

    def leverage(self) -> Tensor:
        """x_i^T A^-1 x_i."""
        raise NotImplementedError

    def whitened(self) -> Tensor:
        """Z with Z Z^T = X A^-1 X^T."""
        raise NotImplementedError

    def variances(self) -> Tensor:
        raise NotImplementedError

    def span(self) -> tuple[float, float] | None:
        """As `Curvature.span`."""
        return None

    def path(self, force: Tensor, factors: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """From a fit whose penalty has gradient `force` (D, k), one Newton step to each multiple of the penalty.

        Yields rows, the change of their outputs (factors, rows, k) and their leverage (factors, rows).
        """
        raise NotImplementedError


def multiple_of(penalty: Tensor, reference: Tensor) -> float | None:
    """c such that penalty = c * reference, if there is one."""
    if penalty.shape != reference.shape:
        return None
    factor = penalty.abs().sum() / reference.abs().sum()
    error = ((penalty - factor * reference).abs() - 1e-10 * penalty.abs()).max()
    value = float(torch.where(error <= 0, factor, 0))
    return value or None


def span_of(ratios: Tensor, informative: Tensor) -> tuple[float, float] | None:
    """The range of the data's curvature over the penalty's, in the directions where both are present."""
    low, high = torch.stack([ratios.where(informative, torch.inf).min(), ratios.where(informative, 0).max()]).tolist()
    return (low, high) if low <= high else None
