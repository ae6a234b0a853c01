"""Minimise a dear, smooth function of one log strength, which may have its infimum at either end."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..result import Status

LONGEST_STEP = 3.0
GROWTH = 2.5
MOST_EVALUATIONS = 40
CLOSE = 1.5  # over a longer stretch, a score that only levels off can look like a dip
GOLDEN = 0.382
POWERS = (-1.0, -0.5, -0.25, 0.01, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Precision:
    position: float  # in log strength
    gain: float  # a smaller predicted fall in the score is not worth a refit
    flat: float  # a smaller fall over a longest step means that the end has been reached
    enough: float = -math.inf  # a score below which the data can tell nothing apart


def vertex(points: list[tuple[float, float]]) -> tuple[float, float] | None:
    """Where a parabola through the first three points is lowest, and its second derivative; None unless convex.

    With many examples the score is a parabola in the strength, and with few in its log or its inverse.
    So the parabola is taken in the power of the strength that best predicts a fourth point, if there is one.
    """
    origin, used = points[0][0], points[:4]
    fits = []
    for power in POWERS if len(used) > 3 else (0.25,):
        a, b, c, *others = (math.expm1(power * (position - origin)) / power for position, _ in used)
        if len({a, b, c}) < 3:  # far points that this power cannot tell apart
            continue
        slope = (used[1][1] - used[0][1]) / (b - a)
        half_second = ((used[2][1] - used[1][1]) / (c - b) - slope) / (c - a)
        miss = sum(abs(used[0][1] + (d - a) * (slope + half_second * (d - b)) - used[3][1]) for d in others)
        fits.append((miss, power, (a + b) / 2, slope, half_second))
    _, power, middle, slope, half_second = min(fits, default=(0, 1, 0, 0, 0))
    ratio = 1 + power * (middle - slope / (2 * half_second)) if 0 < half_second < math.inf else 0
    return (origin + math.log(ratio) / power, 2 * half_second * ratio**2) if ratio > 0 else None


def nearest_first(points: list[tuple[float, float]], position: float) -> list[tuple[float, float]]:
    return sorted(points, key=lambda point: abs(point[0] - position))


def minimise(
    evaluate: Callable[[float], float],
    seen: dict[float, float],
    step: float,
    bounds: tuple[float, float],
    precision: Precision,
    is_spent: Callable[[], bool] = lambda: False,
) -> Status:
    """Walk downhill from the best of `seen` in growing steps, then close in with parabolas. Fills `seen`."""
    while len(seen) < MOST_EVALUATIONS:
        points = sorted(seen.items())
        place = min(range(len(points)), key=lambda at: points[at][1])
        best = points[place][0]
        if place == 0 and (points[0][1] < precision.enough or is_spent()):
            return Status.AT_ZERO
        if 0 < place < len(points) - 1:
            following, last = _inside(points, place, precision)
            if following is not None:
                seen[following] = evaluate(following)
            if last:
                return Status.CONVERGED
            continue
        upward = place == len(points) - 1
        inward = points[::-1] if upward else points
        if (best >= bounds[1] if upward else best <= bounds[0]) or _levelled(inward, precision):
            return Status.AT_INFINITY if upward else Status.AT_ZERO
        if (dip := _passed_dip(inward)) is not None:
            if dip[1] * (dip[0] - best) ** 2 / 2 < precision.gain:
                return Status.CONVERGED
            seen[dip[0]] = evaluate(dip[0])
            continue
        following = min(best + step, bounds[1]) if upward else max(best - step, bounds[0])
        seen[following] = evaluate(following)
        if seen[following] <= seen[best]:
            step = min(GROWTH * step, LONGEST_STEP)
    return Status.NOT_CONVERGED


def _passed_dip(inward: list[tuple[float, float]]) -> tuple[float, float] | None:
    """The `vertex` of the first three points, if they are close and the outermost has already stepped over it."""
    found = vertex(inward) if len(inward) == 3 and abs(inward[0][0] - inward[2][0]) < CLOSE else None
    return found if found and (found[0] - inward[0][0]) * (found[0] - inward[1][0]) < 0 else None


def _levelled(inward: list[tuple[float, float]], precision: Precision) -> bool:
    if len(inward) < 3 or abs(inward[0][0] - inward[1][0]) < 2:
        return False
    last, before = inward[1][1] - inward[0][1], inward[2][1] - inward[1][1]
    return last <= precision.flat and last <= max(before, 1e-3 * precision.flat)


def _inside(points: list[tuple[float, float]], place: int, precision: Precision) -> tuple[float | None, bool]:
    """The next position within the bracket, if any, and whether it is the last."""
    (low, at_low), (best, at_best), (high, at_high) = points[place - 1 : place + 2]
    if high - low < precision.position or max(at_low, at_high) - at_best <= 1e-3 * precision.gain:
        return None, True
    wider = high - best if high - best > best - low else low - best
    nearest = nearest_first(points, best)
    found = vertex(nearest)
    if found is None or not low < found[0] < high:
        nearest = points[place - 1 : place + 2]
        found = vertex(nearest)
    if found is None:
        return best + GOLDEN * wider, False
    target, second_derivative = found
    distance = abs(target - best)
    # The score bends on a scale of about 1 in log strength, which bounds the parabola's own error.
    doubt = 0.3 * math.prod(abs(position - best) for position, _ in nearest[:3] if position != best)
    if doubt < 1 and second_derivative * (distance + doubt) ** 2 / 2 < precision.gain:
        return None, True
    if distance + doubt < precision.position:
        return (target if distance > 0.1 * precision.position else None), True
    if distance < 0.3 * min(doubt, 1) or min(target - low, high - target) < 0.01 * precision.position:
        return best + math.copysign(min(max(doubt, precision.position), GOLDEN * abs(wider)), wider), False
    return target, False
