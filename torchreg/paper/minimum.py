"""The unregularized fit, around which the paper expands, and the reasons why there may be none.

Each example has a `mass`: 1/n in a data set, or its probability in a population.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..curvature.base import Curvature, Form, Purpose
from ..curvature.coupled import CoupledForm
from ..errors import FitError
from ..newton import TIGHT, refit
from ..problem.problem import Point, Problem
from ..regularizers.hessian import PenaltyHessian
from ..regularizers.terms import PenaltyTerm, Quadratic
from ..tuning.start import starting_point

FLAT = 1e-12  # curvature below this share of the largest is rounding error
VANISHED = 1e-9  # the share of its starting curvature that a direction keeps on its way to infinity
DRIFT = 0.1  # a Newton step changes H by 1 - 1/e on the way to infinity, and by nothing at a minimum
CHORD_STEPS = 4

USE_AUTO = 'The paper\'s methods expand around that fit. Use the default, method="auto", which needs none.'
_UNBOUNDED = (
    "No unregularized fit exists: the loss keeps falling as some weights grow without bound. The data are separable "
    "or quasi-separable (a feature or category occurs with one class, or with zero counts, only), or a unit of a "
    f"non-linear model degenerates. {USE_AUTO}"
)
_SADDLE = f"The unregularized fit stopped at a saddle point of the loss, not at a minimum. {USE_AUTO}"
_CURVED = (
    "The unregularized fit is not unique, and the equally good ones do not lie along straight lines, as when layers "
    f"can trade scale or units are saturated. {USE_AUTO}"
)


@dataclass(frozen=True)
class Minimum:
    """A minimiser of `mass @ losses`. Its Hessian H has the null space `flat`, and `root.T @ H @ root` is Id."""

    point: Point
    mass: Tensor
    reference: Tensor  # the Gauss-Newton matrix under the loss's curvature at the starting outputs
    hessian: Tensor
    root: Tensor
    flat: Tensor

    @classmethod
    def at(cls, point: Point, mass: Tensor, reference: Tensor) -> "Minimum":
        hessian = point.design.gram(_by_mass(loss_hessian(point), mass))
        model_curvature = point.problem.map.model_curvature(point.theta, _by_mass(point.gradient, mass))
        hessian = hessian if model_curvature is None else hessian + model_curvature
        if not hessian.isfinite().all():
            raise FitError(_UNBOUNDED)
        # A direction is flat only if the loss ignores it everywhere. One that has merely lost its
        # curvature keeps that of the reference.
        total = hessian + reference
        scale = total.diagonal().abs().rsqrt().nan_to_num(posinf=1)[:, None]
        values, vectors = torch.linalg.eigh(scale * total * scale.T)
        vectors, curved = scale * vectors, values.abs() > FLAT * values[-1]
        if not curved.any():
            raise FitError(f"The loss does not depend on the parameters, so no unregularized fit exists. {USE_AUTO}")
        basis = vectors[:, curved] * values[curved].abs().rsqrt()
        shares, turn = torch.linalg.eigh(basis.T @ hessian @ basis)
        if shares[0] < VANISHED:
            raise FitError(_SADDLE if shares[0] < -1e-3 else _UNBOUNDED)
        flat = torch.linalg.qr(vectors[:, ~curved]).Q
        return cls(point, mass, reference, hessian, basis @ turn * shares.rsqrt(), flat)

    def moved_to(self, mass: Tensor, steps: int = CHORD_STEPS) -> "Minimum":
        """The minimum under nearby masses, by Newton steps that keep this Hessian."""
        point = self.point
        for _ in range(steps):
            gradient = point.problem.map.pull(point.theta, _by_mass(point.gradient, mass))
            point = point.stepped(-self.root @ (gradient @ self.root))
        return Minimum.at(point, mass, self.reference)

    def settled(self, term: PenaltyTerm) -> "Minimum":
        """Of the fits that the loss cannot tell apart, the one that the regularizer prefers."""
        if not self.flat.shape[1]:
            return self
        point = refit(self.point, term, _FlatForm(self.flat), TIGHT).point
        if point.problem.map.affine:
            return replace(self, point=point)
        before = self.point.values
        if self.mass @ (point.values - before).abs() > 1e-6 * (self.mass @ before.abs()):
            raise FitError(_CURVED)
        return Minimum.at(point, self.mass, self.reference)

    def profiled_root(self, term: PenaltyTerm) -> Tensor:
        """P root, with P = Id - N (N^T r'' N)^-1 N^T r'': the flat part follows as the regularizer asks."""
        if not self.flat.shape[1]:
            return self.root
        along = _Flat(self.flat, term.hessian(self.point.theta))
        return self.root - self.flat @ (along.inverse @ (along.pushed.T @ self.root))


def find_minimum(problem: Problem, mass: Tensor) -> Minimum:
    start = starting_point(problem)
    weighted = Point(problem.reweighted(problem.n * mass), start.theta, start.outputs)
    nothing = Quadratic(PenaltyHessian(torch.zeros_like(start.theta)))
    try:
        fit, converged = refit(weighted, nothing, CoupledForm(1 if problem.map.affine else 20), TIGHT)
    except FitError as error:
        raise FitError(_UNBOUNDED) from error
    point = Point(problem, fit.theta, fit.outputs)
    rough = Minimum.at(point, mass, point.design.gram(_by_mass(start.hessian, mass)))
    polished = rough.moved_to(mass, steps=2)
    drift = rough.root.T @ (polished.hessian - rough.hessian) @ rough.root
    if not drift.norm() < DRIFT:
        raise FitError(_UNBOUNDED)
    if not converged:
        raise FitError(f"The unregularized fit did not converge. {USE_AUTO}")
    return polished


def loss_hessian(point: Point) -> Tensor:
    """W as designs take it, without the floor that `Point.hessian` puts under a robust loss."""
    losses = point.problem.losses
    return losses.curvature(point.outputs) if losses.family.separable else losses.hessian(point.outputs)


def _by_mass(derivative: Tensor, mass: Tensor) -> Tensor:
    return derivative * mass.view(-1, *[1] * (derivative.ndim - 1))


class _Flat(Curvature):
    """The regularizer's curvature within the flat directions N."""

    def __init__(self, flat: Tensor, penalty: PenaltyHessian) -> None:
        matrix = penalty.added_to(flat.new_zeros(len(flat), len(flat)))
        self.flat, self.pushed = flat, matrix @ flat
        values, vectors = torch.linalg.eigh(flat.T @ self.pushed)
        # What the regularizer ignores too, such as a shift of free softmax biases, stays where it is.
        felt = values.abs() > FLAT * matrix.abs().max()
        self.inverse = vectors * values.abs().reciprocal().where(felt, 0) @ vectors.T

    def solve(self, vector: Tensor) -> Tensor:
        return self.flat @ (self.inverse @ (vector @ self.flat))


class _FlatForm(Form):
    """Confines a refit to the flat directions."""

    def __init__(self, flat: Tensor) -> None:
        self.flat = flat

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        return _Flat(self.flat, term.hessian(point.theta))
