"""Minimise summed loss + penalty from a warm start.

L-BFGS over a curvature form that is renewed every `form.patience` steps. With a patience of 1 this is
Newton's method; with a dear factorization the remembered steps make up for its age.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .curvature.approximate import HARMLESS_EXCESS, DiagonalForm
from .curvature.base import Form, Purpose
from .curvature.secant import InverseHessian
from .errors import FitError
from .problem.designs import SharedDesign
from .problem.families import Logistic, Softmax
from .problem.problem import Point
from .problem.products import by_columns
from .regularizers.hessian import PenaltyHessian
from .regularizers.terms import Linear, PenaltyTerm, Quadratic, Sum
from .tensors import to_dtype

# Tolerances on the Newton decrement, as a share of the objective's size.
TIGHT, LOOSE = 1e-13, 1e-9
SETTLED = 1e-6  # from here on the curvature no longer changes, and a stalled search has met rounding error
PUSH = 1e-4  # the decrement that a probing force brings
# Float32 rounds each log loss by 1e-7, which must be small beside the tolerance and beside the mean loss.
FLOAT32_TOLERANCE, FLOAT32_LOSS = 1e-5, 1e-4
MEMORY = 12
# Of the fall that the slope promises. A preconditioner's step can be far too long and still lower a log loss a little.
SUFFICIENT, ROUGH_SUFFICIENT = 1e-4, 0.2
LEAST_SCALE = 0.2  # one sharp bend shrinks L-BFGS's scale, and its decrement with it, far from any minimum
OUTDATED = 0.5  # once the objective has fallen to this share, other rows carry the curvature
MOST_NEWTON_STEPS, MOST_STEPS = 200, 2000


class Fit(NamedTuple):
    point: Point
    converged: bool


def refit(point: Point, term: PenaltyTerm, form: Form, tolerance: float | None = None) -> Fit:
    if tolerance is None:
        tolerance = LOOSE if form.costly else TIGHT
    if _float32_serves(point, form, tolerance):
        problem, losses = point.problem, point.problem.losses
        targets, weights = to_dtype((losses.targets, losses.weights), torch.float32)
        rounded = replace(problem, losses=replace(losses, targets=targets, weights=weights))
        outputs = by_columns(point.outputs.float())
        found, converged = _descend(Point(rounded, point.theta, outputs), term, form, tolerance)
        if converged and _float32_serves(found, form, tolerance):
            return Fit(Point(problem, found.theta, found.outputs.double()), True)
        point = problem.at(found.theta)
    return _descend(point, term, form, tolerance)


def _float32_serves(point: Point, form: Form, tolerance: float) -> bool:
    if not (isinstance(form, DiagonalForm) and form.rounds and tolerance >= FLOAT32_TOLERANCE):
        return False
    return bool(point.values.mean() > FLOAT32_LOSS)


def _trusted(tolerance: float, form: Form) -> float:
    """A preconditioner that overstates the curvature understates the decrement, and would end a loose fit early."""
    if not (isinstance(form, DiagonalForm) and form.rounds and form.excess > HARMLESS_EXCESS):
        return tolerance
    return max(tolerance * HARMLESS_EXCESS / form.excess, min(tolerance, LOOSE))


def _descend(point: Point, term: PenaltyTerm, form: Form, tolerance: float) -> Fit:
    """In the dtype of the outputs. Only the parameters and the penalty are always float64."""
    value, size = _objective(point, term)
    if not math.isfinite(value):
        raise FitError(
            "The loss or the regularizer is not finite at the starting weights. "
            "Check that the model's outputs and the targets lie where the loss is defined."
        )
    rounding, decrement = _rounding(point), math.inf
    gradient = _gradient(point, term)
    inverse, age, renewed_at = _inverse_hessian(point, term, form, gradient, 1.0), 0, size
    for _ in range(MOST_NEWTON_STEPS if form.patience == 1 else MOST_STEPS):
        direction = inverse.direction()
        decrement, before = -float(gradient @ direction), decrement
        if not math.isfinite(decrement):
            raise FitError("The fit diverged: its gradient is not finite. Rescale the inputs or smooth the loss.")
        # Newton's decrement falls at every step near a minimum, until it meets the gradient's rounding error.
        stuck = form.patience == 1 and before <= decrement <= LOOSE * size
        enough = max(_trusted(tolerance, form) * _scale(point, term, size), TIGHT * size) + rounding
        near = abs(decrement) <= enough and (form.exact or LEAST_SCALE * (gradient @ inverse.solved) <= enough)
        if stuck or near or size <= rounding:
            return Fit(point.stepped(direction) if form.exact else point, True)
        if direction.dtype == torch.float32 and size < FLOAT32_LOSS * len(point.outputs):
            break
        found = _line_search(point, term, direction, value, decrement, size, form)
        if found is None and not age:
            return Fit(point, abs(decrement) <= SETTLED * size + rounding)
        if found is not None:
            point, value, size, direction = found
            gradient, age = _gradient(point, term), age + 1
            if size < 1e-9 * decrement:  # the step took nearly all of the objective
                rounding = _rounding(point)
        settled = form.patience == 1 and age == 1 and decrement <= SETTLED * size
        outdated = not form.exact and size < OUTDATED * renewed_at and not point.is_quadratic
        if found is None or outdated or (age >= form.patience and not settled):
            scale = 1.0 if found is None else inverse.scale
            inverse, age, renewed_at = _inverse_hessian(point, term, form, gradient, scale), 0, size
        else:
            inverse.advance(direction, gradient)
    return Fit(point, False)


def confirmed(fit: Fit, term: PenaltyTerm, form: Form, tolerance: float | None = None) -> Fit:
    """Finish in float64 a fit that was made on a float32 copy of the features."""
    point = fit.point
    if not (point.problem.map.affine and isinstance(point.design, SharedDesign) and point.design.features.unround()):
        return fit
    exact = point.problem.at(point.theta)
    if tolerance and _float32_serves(point, form, tolerance):
        if fit.converged and (exact.values - point.values).sum().abs() <= tolerance * point.values.sum():
            return Fit(exact, True)
        tolerance = FLOAT32_TOLERANCE / 2
    return refit(exact, term, form, tolerance)


def response(point: Point, term: PenaltyTerm, form: Form, force: Tensor) -> Tensor:
    """A^-1 force at a fit, to a few percent, as how far a refit moves under a small multiple of that force."""
    guess = form(point, term, Purpose.STEP).solve(force)
    if (form.exact and point.problem.map.affine) or not force @ guess > 0:
        return guess
    multiple = (PUSH * point.values.norm(1) / (force @ guess)).sqrt()
    pushed = Sum([term, Linear(-multiple * force - _gradient(point, term), point.theta)])
    return (refit(point, pushed, form, PUSH / 1000).point.theta - point.theta) / multiple


def _inverse_hessian(
    point: Point, term: PenaltyTerm, form: Form, gradient: Tensor, scale: float | None
) -> InverseHessian:
    if not point.problem.map.affine:
        # Levenberg's damping: no step is longer than the parameters, and it vanishes with the gradient.
        damping = gradient.norm() / point.theta.norm().clamp(min=1)
        term = Sum([term, Quadratic(PenaltyHessian(damping.expand(len(point.theta))))])
    solve = form(point, term, Purpose.STEP).solve
    if form.patience == 1:
        return InverseHessian(solve, gradient, 0, None)
    return InverseHessian(solve, gradient, MEMORY, None if form.exact else scale)


def _objective(point: Point, term: PenaltyTerm) -> tuple[float, float]:
    """Its value, and its size: losses may be negative and cancel."""
    values = point.values
    loss, size, penalty = torch.stack([values.sum(), values.abs().sum(), term.value(point.theta)]).tolist()
    return loss + penalty, size + abs(penalty)


def outruns_float32(point: Point) -> bool:
    """Whether the residuals are so small beside the outputs that float32 would blur them."""
    return bool(point.values.norm(1) < 1e-9 * (point.curvature * point.outputs.square()).sum())


def _scale(point: Point, term: PenaltyTerm, size: float) -> float:
    """What a tolerance is a share of. A likelihood as the penalty is mostly a constant, which must not count."""
    return size if term.quadratic else float(point.values.abs().sum())


def _rounding(point: Point) -> float:
    """The objective's own rounding error at a perfect fit, where it has no size to compare with."""
    if isinstance(point.problem.losses.family, Logistic | Softmax):  # 1 - p has no digits left
        return 1e-16 * len(point.outputs)
    return 1e-24 * float((point.curvature * point.outputs.square()).sum())


def _gradient(point: Point, term: PenaltyTerm) -> Tensor:
    return point.problem.map.pull(point.theta, point.gradient) + term.gradient(point.theta).to(point.outputs.dtype)


def _line_search(
    point: Point, term: PenaltyTerm, direction: Tensor, value: float, decrement: float, size: float, form: Form
) -> tuple[Point, float, float, Tensor] | None:
    """Backtrack to a sufficient decrease. An affine model needs one pass over its features for all trials."""
    change = point.design.apply(direction) if point.problem.map.affine else None
    length, share = 1.0, SUFFICIENT if form.exact else ROUGH_SUFFICIENT
    while length * decrement > torch.finfo(direction.dtype).eps / 2 * size:
        trial = point.stepped(direction, change)
        try:
            trial_value, trial_size = _objective(trial, term)
        except ValueError:  # how torch.distributions says that the step has left the loss's domain
            trial_value = trial_size = math.inf
        if math.isfinite(trial_value) and trial_value <= value - share * length * decrement:
            return trial, trial_value, trial_size, direction
        # The minimum of the parabola through both values and the starting slope.
        excess = trial_value - value + length * decrement
        cut = min(max(length * decrement / (2 * excess), 0.1), 0.5) if 0 < excess < math.inf else 0.1
        length, direction = cut * length, cut * direction
        change = None if change is None else cut * change
    return None
