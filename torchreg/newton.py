"""Minimise summed loss + penalty from a warm start.

L-BFGS over a curvature form that is renewed every `form.patience` steps. With a patience of 1 this is
Newton's method; with a dear factorization the remembered steps make up for its age.
"""

import math
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from .curvature.base import Form, Purpose
from .curvature.softmax import Solve, with_exact_shift
from .errors import FitError
from .problem.designs import SharedDesign
from .problem.problem import Point
from .regularizers.terms import Linear, PenaltyTerm, Sum

# Tolerances on the Newton decrement, as a share of the objective's size.
TIGHT, LOOSE = 1e-13, 1e-9
SETTLED = 1e-6  # from here on the curvature no longer changes, and a stalled search has met rounding error
PUSH = 1e-4  # the decrement that a probing force brings
MEMORY = 12
MOST_NEWTON_STEPS, MOST_STEPS = 200, 2000


class Fit(NamedTuple):
    point: Point
    converged: bool


def refit(point: Point, term: PenaltyTerm, form: Form, tolerance: float | None = None) -> Fit:
    if tolerance is None:
        tolerance = LOOSE if form.costly else TIGHT
    value, size = _objective(point, term)
    if not math.isfinite(value):
        raise FitError(
            "The loss or the regularizer is not finite at the starting weights. "
            "Check that the model's outputs and the targets lie where the loss is defined."
        )
    rounding, decrement = _rounding(point), math.inf
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=MEMORY)
    gradient = _gradient(point, term)
    solve, age = _preconditioner(point, term, form), 0
    for _ in range(MOST_NEWTON_STEPS if form.patience == 1 else MOST_STEPS):
        direction = -_inverse_times(gradient, solve, pairs, rescale=not form.exact)
        decrement, before = -float(gradient @ direction), decrement
        if not math.isfinite(decrement):
            raise FitError("The fit diverged: its gradient is not finite. Rescale the inputs or smooth the loss.")
        # Newton's decrement falls at every step near a minimum, until it meets the gradient's rounding error.
        stuck = form.patience == 1 and before <= decrement <= LOOSE * size
        if stuck or abs(decrement) <= max(tolerance * _scale(point, term, size), TIGHT * size) + rounding:
            return Fit(point.stepped(direction) if form.exact else point, True)
        found = _line_search(point, term, direction, value, decrement, size)
        if found is None and not age:
            return Fit(point, abs(decrement) <= SETTLED * size + rounding)
        if found is not None:
            previous, previous_gradient = point, gradient
            point, value, size = found
            gradient, age = _gradient(point, term), age + 1
            if size < 1e-9 * decrement:  # the step took nearly all of the objective
                rounding = _rounding(point)
        settled = form.patience == 1 and age == 1 and decrement <= SETTLED * size
        if found is None or (age >= form.patience and not settled):
            solve, age = _preconditioner(point, term, form), 0
            pairs.clear()
        elif form.patience > 1:
            step, change = point.theta - previous.theta, gradient - previous_gradient
            product = step @ change
            pairs.append((step, change, product.reciprocal().where(product > 0, 0)))
    return Fit(point, False)


def confirmed(fit: Fit, term: PenaltyTerm, form: Form, tolerance: float | None = None) -> Fit:
    """Finish in float64 a fit that was made on a float32 copy of the features."""
    point = fit.point
    if not (point.problem.map.affine and isinstance(point.design, SharedDesign) and point.design.features.unround()):
        return fit
    return refit(point.problem.at(point.theta), term, form, tolerance)


def response(point: Point, term: PenaltyTerm, form: Form, force: Tensor) -> Tensor:
    """A^-1 force at a fit, to a few percent, as how far a refit moves under a small multiple of that force."""
    guess = form(point, term, Purpose.STEP).solve(force)
    if (form.exact and not form.rough and point.problem.map.affine) or not force @ guess > 0:
        return guess
    multiple = (PUSH * point.values.norm(1) / (force @ guess)).sqrt()
    pushed = Sum([term, Linear(-multiple * force - _gradient(point, term), point.theta)])
    return (refit(point, pushed, form, PUSH / 1000).point.theta - point.theta) / multiple


def _preconditioner(point: Point, term: PenaltyTerm, form: Form) -> Solve:
    solve = form(point, term, Purpose.STEP).solve
    return solve if form.patience == 1 else with_exact_shift(solve, point, term)


def _objective(point: Point, term: PenaltyTerm) -> tuple[float, float]:
    """Its value, and its size: losses may be negative and cancel."""
    values = point.values
    loss, size, penalty = torch.stack([values.sum(), values.norm(1), term.value(point.theta)]).tolist()
    return loss + penalty, size + abs(penalty)


def outruns_float32(point: Point) -> bool:
    """Whether the residuals are so small beside the outputs that float32 would blur them."""
    return bool(point.values.norm(1) < 1e15 * _rounding(point))


def _scale(point: Point, term: PenaltyTerm, size: float) -> float:
    """What a tolerance is a share of. A likelihood as the penalty is mostly a constant, which must not count."""
    return size if term.quadratic else float(point.values.norm(1))


def _rounding(point: Point) -> float:
    """The objective's own rounding error at a perfect fit, where it has no size to compare with."""
    return 1e-24 * float((point.curvature * point.outputs.square()).sum())


def _gradient(point: Point, term: PenaltyTerm) -> Tensor:
    return point.problem.map.pull(point.theta, point.gradient) + term.gradient(point.theta)


def _inverse_times(vector: Tensor, solve: Solve, pairs: deque[tuple[Tensor, Tensor, Tensor]], rescale: bool) -> Tensor:
    """The two-loop recursion."""
    weights = []
    for step, change, inverse in reversed(pairs):
        weights.append(inverse * (step @ vector))
        vector = torch.addcmul(vector, weights[-1], change, value=-1)
    vector = solve(vector)
    if pairs and rescale:
        _, change, inverse = pairs[-1]
        vector = vector / (inverse * (change @ solve(change))).where(inverse > 0, 1)
    for (step, change, inverse), weight in zip(pairs, reversed(weights), strict=True):
        vector = torch.addcmul(vector, weight - inverse * (change @ vector), step)
    return vector


def _line_search(
    point: Point, term: PenaltyTerm, direction: Tensor, value: float, decrement: float, size: float
) -> tuple[Point, float, float] | None:
    """Backtrack to a sufficient decrease. An affine model needs one pass over its features for all trials."""
    change = point.design.apply(direction) if point.problem.map.affine else None
    length = 1.0
    while length * decrement > 1e-16 * size:
        trial = point.stepped(direction, change)
        trial_value, trial_size = _objective(trial, term)
        if math.isfinite(trial_value) and trial_value <= value - 1e-4 * length * decrement:
            return trial, trial_value, trial_size
        # The minimum of the parabola through both values and the starting slope.
        excess = trial_value - value + length * decrement
        cut = min(max(length * decrement / (2 * excess), 0.1), 0.5) if 0 < excess < math.inf else 0.1
        length, direction = cut * length, cut * direction
        change = None if change is None else cut * change
    return None
