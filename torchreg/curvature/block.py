"""One output's matrix X^T diag(w) X + P, which the primal and the dual both provide."""

import torch
from torch import Tensor

from .spectrum import Spectrum


class Block:
    name: str
    hessian = "exact Hessian"
    spectrum: Spectrum | None = None  # if it can predict the fit at other strengths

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


def multiple_of(penalty: Tensor, reference: Tensor) -> float | None:
    """c such that penalty = c * reference, if there is one."""
    if penalty.shape != reference.shape:
        return None
    factor = penalty.abs().sum() / reference.abs().sum()
    error = ((penalty - factor * reference).abs() - 1e-10 * penalty.abs()).max()
    value = float(torch.where(error <= 0, factor, 0))
    return value or None
