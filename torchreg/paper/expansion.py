"""Theorem 1: regularizing changes the expected risk by L(strength) / n^2, with

    L = R'^T H^-1 R' / 2  -  tr(Sigma R'')  -  2 B^T R'  +  tr(I_lr H^-1)        R = sum_j strength_j r_j

Under a data set's masses its minimiser is the plugin estimate, and under a population's the oracle strength.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..curvature.factor import Factor
from ..errors import FitError
from ..memory import require
from ..problem.problem import Problem
from ..regularizers.hessian import PenaltyHessian
from ..result import Terms
from .coordinates import Coordinates
from .minimum import Minimum, find_minimum
from .sampling import Sampling, sampling_of

NO_SLOPE = 1e-20  # C2 below this share of its sampling noise, or its square of the largest, is rounding error
OVERWHELMING = 1e12  # the regularizer's curvature over the data's, at the strength that stands for infinity
MOST_ROUNDS, AGREED = 40, 1e-6
LEAST_SHARE = 1e-6  # that each regularizer keeps in fixing the flat directions


@dataclass(frozen=True)
class Expansion:
    """The vectors have one entry for each coordinate. `reference` holds the strengths that fixed the flat part."""

    minimum: Minimum
    coordinates: Coordinates
    reference: Tensor
    sampling: Sampling
    slopes: Tensor  # (coordinates, r): r_j' along the sampling directions
    variance: Tensor  # tr(Sigma r'')
    alignment: Tensor  # 2 B^T r'
    cross: Tensor  # tr(I_lr H^-1)
    curvature: Tensor  # tr(H^-1 r'')
    converged: bool = True

    @property
    def c1(self) -> Tensor:
        return self.variance + self.alignment - self.cross

    @property
    def c2(self) -> Tensor:
        return self.slopes @ self.slopes.T

    @cached_property
    def optimum(self) -> Tensor:
        """C2^-1 C1. It can be negative, and it is infinite where r' is 0, since L is then linear."""
        c1, c2 = self.c1, self.c2
        sloped = c2.diagonal() > 0
        solution = Factor(c2).solve(c1.where(sloped, 0)[:, None])[:, 0]
        scale = c2.diagonal().rsqrt().where(sloped, 0)
        if (scale * (c2 @ solution - c1)).norm() > 1e-4 * (scale * c1).norm():
            raise FitError(
                "The plugin's risk has no minimum: the regularizers' gradients are linearly dependent, as when there "
                'are more tasks than features. Use fewer strengths, or the default, method="auto".'
            )
        idle = c1.abs() <= 1e-12 * self.variance.abs().max()
        return solution.where(sloped, (c1 * torch.inf).where(~idle, 0))

    def finite(self, strength: Tensor, n: int) -> Tensor:
        """`strength`, with a number that outweighs n examples in place of infinity."""
        return strength.where(strength.isfinite(), strength.sign() * OVERWHELMING * n / self.curvature.abs())

    def terms(self, strength: Tensor) -> Terms:
        """The signed parts of L."""
        squared_bias = (strength @ self.slopes).square().sum() / 2
        parts = [squared_bias, -strength @ self.variance, -strength @ self.alignment, strength @ self.cross]
        return Terms(*torch.stack(parts).tolist())


def expand(minimum: Minimum, coordinates: Coordinates, reference: Tensor) -> Expansion:
    mass = minimum.mass
    whole = coordinates.penalties.term(coordinates.unflatten(reference)).on_rows(mass)
    minimum = minimum.settled(whole)
    theta = minimum.point.theta
    sampling = sampling_of(minimum.point, mass, minimum.profiled_root(whole))
    covariance, inverse = sampling.covariance, sampling.directions @ sampling.directions.T
    gradients, traces = [], []
    for term in coordinates.terms():
        averaged, cross = term.on_rows(mass), theta.new_zeros(())
        if term.reads_data:  # leaving example i out takes (r'(z_i) - r') / (n - 1) with it
            shares = term.example_gradients(theta) @ sampling.directions
            cross = (len(mass) - 1) * mass @ (shares * sampling.scores).sum(1)
        hessian = averaged.hessian(theta)
        gradients.append(averaged.gradient(theta))
        traces.append(torch.stack([_trace(covariance, hessian), _trace(inverse, hessian), cross]))
    variance, curvature, cross = torch.stack(traces).unbind(1)
    gradient = torch.stack(gradients)
    slopes = gradient @ sampling.directions
    squares = slopes.square().sum(1)
    sloped = (squares > NO_SLOPE * (variance * curvature).abs()) & (squares > NO_SLOPE**2 * squares.max())
    slopes, alignment = slopes * sloped[:, None], 2 * gradient @ sampling.bias * sloped
    return Expansion(minimum, coordinates, reference, sampling, slopes, variance, alignment, cross, curvature)


def expansion_of(problem: Problem, mass: Tensor, coordinates: Coordinates, limit: int) -> Expansion:
    """Fit without regularization and expand there.

    With several strengths and a singular H, the flat part of the fit depends on the strengths' ratios, so
    these are iterated until they agree with the optimum that they lead to.
    """
    _require_memory(problem, coordinates, limit)
    unit = coordinates.flatten([item.dense(item.unit()) for item in coordinates.penalties])
    expansion = expand(find_minimum(problem, mass), coordinates, unit)
    if coordinates.size == 1 or not expansion.minimum.flat.shape[1]:
        return expansion
    for _ in range(MOST_ROUNDS):
        before = expansion.finite(expansion.optimum, problem.n)
        allowed = coordinates.allowed(before)
        if not allowed.any():
            return expansion
        reference = (expansion.reference + allowed / allowed.abs().max() + LEAST_SHARE * unit) / 2
        expansion = expand(expansion.minimum, coordinates, reference)
        if (expansion.finite(expansion.optimum, problem.n) - before).norm() <= AGREED * before.norm():
            return expansion
    return replace(expansion, converged=False)


def _trace(matrix: Tensor, hessian: PenaltyHessian) -> Tensor:
    """tr(matrix r'')."""
    coupled = ((matrix[index[:, :, None], index[:, None]] * block).sum() for index, block in hessian.couplings)
    return sum(coupled, matrix.diagonal() @ hessian.base)


def _require_memory(problem: Problem, coordinates: Coordinates, limit: int) -> None:
    size, count = problem.layout.size, coordinates.size
    outputs = problem.map.outputs(problem.start).shape[1]
    per_example = 4 * size + (0 if problem.losses.family.separable else 5 * outputs**2)
    require(
        8 * (14 * size**2 + problem.n * per_example + 3 * size * count + 5 * count**2),
        limit,
        f"The paper's expansion for {size:,} parameters, {count:,} free strengths and {problem.n:,} examples",
        'Use the default, method="auto"',
    )
