"""Kernels, and the finite basis in which a kernel expansion is a linear model with an L2 penalty.

With centres Z and K(Z, Z) = L L^T, the features of x are L^-1 K(Z, x). A weight w on them is the expansion
with coefficients c = L^-T w, and |w|^2 = c^T K(Z, Z) c is its RKHS norm.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..wrapped.layout import seeded_normal

Kernel = Callable[[Tensor, Tensor], Tensor]

DEPENDENT = 1e-13  # a centre with less of its K(z, z) left unexplained by the others adds only rounding error
NOT_A_KERNEL = 1e-4  # an error of the factorization that rounding cannot explain, even in float32


def gaussian(a: Tensor, b: Tensor, width: float) -> Tensor:
    """exp(-|a - b|^2 / (2 width^2))."""
    middle = b.mean(0)  # an offset would cost the expanded square its digits
    a, b = (a - middle) / width, (b - middle) / width
    exponent = torch.addmm(b.square().sum(1) / -2, a, b.T).sub_(a.square().sum(1, keepdim=True) / 2)
    # Below the lower bound, products of the values would be subnormal numbers, which are slow on a CPU.
    return exponent.clamp_(-80, 0).exp_()


def polynomial(a: Tensor, b: Tensor, width: float, degree: int) -> Tensor:
    """(1 + a . b / width^2)^degree."""
    return (1 + (a / width) @ (b / width).T) ** degree


def spread_rows(points: Tensor, count: int) -> Tensor:
    """Up to `count` distinct rows, evenly spaced along a fixed projection, so that row order does not matter."""
    direction = seeded_normal(points.shape[1:], 0, points.device)
    projection, order = torch.cat([(part * direction).sum(1) for part in points.split(4096)]).sort()
    order = order[projection.diff(prepend=projection[:1] - torch.inf) > 0]
    if len(order) <= count:
        return order
    return order[(2 * torch.arange(count, device=order.device) + 1) * len(order) // (2 * count)]


class Basis(NamedTuple):
    """Of the candidate centres, `kept` are linearly independent, and `lower` is their L."""

    kept: Tensor
    lower: Tensor

    def features(self, similarities: Tensor) -> Tensor:
        """From K(x, kept centres)."""
        return torch.linalg.solve_triangular(self.lower.T, similarities, upper=True, left=False)


def factorize(gram: Tensor) -> tuple[Basis, Tensor]:
    """The basis and the candidates' own features, by a pivoted Cholesky factorization that stops at the rank."""
    from scipy.linalg.lapack import dpstrf  # torch has none

    if not gram.sum().isfinite():
        raise InputError("The kernel gave values that are not finite. Rescale the inputs or lower the degree.")
    # With a unit diagonal, a few large points do not make all others look like rounding error.
    scale = gram.diagonal().clamp(min=1e-300).sqrt()
    unit = (gram / scale).div_(scale[:, None])
    factor, pivots, rank, _ = dpstrf(unit.cpu().numpy().T, tol=DEPENDENT)
    order = torch.as_tensor(pivots - 1, device=gram.device).long()
    lower = torch.as_tensor(factor[:rank].T, device=gram.device).tril_().mul_(scale[order, None])
    features = lower[order.argsort()]
    probe = seeded_normal((len(gram),), 0, gram.device)
    exact = unit @ probe
    if not rank or not (features @ (probe / scale @ features) / scale - exact).norm() < NOT_A_KERNEL * exact.norm():
        raise InputError(
            "The kernel's matrix on the data is zero, or is not symmetric and positive semi-definite, so it defines "
            "no norm. Use a true kernel, or pass its values on fixed points as feature_map=."
        )
    return Basis(order[:rank], lower[:rank]), features
