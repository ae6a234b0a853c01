"""Carry the curve of scores past one standard error above its minimum, and find where it crosses that level."""

import math

from ..result import CurvePoint, Status
from .estimators import Trial
from .loop import Found, Loop

FAR = 4.0  # in log strength
MOST_FITS = 6  # on each side, and again to find the crossing
LEVEL = 0.02  # standard errors; a side that changes less has reached its limit, and a crossing is found


def reaches(found: Found[Trial], error: float) -> bool:
    """Whether both ends of the curve are `error` above its minimum, or so far out that the fit no longer changes."""
    first, last, level = found.curve[0], found.curve[-1], found.estimate.risk + error
    return math.log(last.strength / first.strength) > 4 * FAR or min(first.risk, last.risk) > level


class Curve:
    """Positions are log factors on the strengths that the search found."""

    def __init__(self, loop: Loop[Trial], found: Found[Trial]) -> None:
        self.loop, self.found, self.best = loop, found, found.estimate
        self.size = float(loop.penalties.items[0].summary(self.best.strengths[0]))
        self.points = {math.log(point.strength / self.size): point for point in found.curve if point.strength > 0}
        self.points.pop(min(self.points, key=abs, default=0.0), None)
        self.points[0.0] = CurvePoint(self.size, self.best.risk, self.best.risk_error)
        self._trials = {0.0: self.best}

    def widened(self, error: float) -> Found[Trial]:
        """With fits on each side until the score is `error` higher, or levels off."""
        for side, end in ((1, Status.AT_INFINITY), (-1, Status.AT_ZERO)):
            for _ in range(MOST_FITS if self.found.status is not end else 0):
                outwards = sorted((at for at in self.points if side * at >= 0), key=abs)
                rises = [self.points[at].risk - self.best.risk for at in outwards]
                reach, change = abs(outwards[-1]), abs(rises[-1] - rises[-2:][0])
                # In a dip the score rises ever faster. Far below it, a score that has not risen never will.
                levels = reach >= FAR and (side < 0 or change < min(LEVEL * error, rises[-1] / 2))
                if levels or not max(rises) <= error:
                    break
                aim = reach * math.sqrt(3 * error / rises[-1]) if rises[-1] > 0 else math.inf  # by a parabola
                self._fit(side * (reach + min(max(aim - reach, 1), FAR)))
        return self._found(self.best, self.found.status)

    def one_standard_error(self) -> Found[Trial]:
        """The fit at the largest strength that scores within one standard error of the best."""
        error = self.best.risk_error
        level = self.best.risk + error
        for _ in range(MOST_FITS):
            low = max(at for at, point in self.points.items() if point.risk <= level)
            high = min((at for at in self.points if at > low), default=None)
            if high is None:
                return self._found(self._trials.get(low) or self._fit(low), Status.AT_INFINITY)
            below, above = self.points[low].risk, self.points[high].risk
            if low in self._trials and level - below < 2 * LEVEL * error:
                break
            self._fit(low + (high - low) * min(max((level - LEVEL * error - below) / (above - below), 0.1), 0.9))
            # Real fits overrule the scores that a scan has predicted.
            for at in {low, high} - self._trials.keys() if not self.best.point.problem.is_least_squares else ():
                self._fit(at)
        low = max(at for at, trial in self._trials.items() if self.points[at].risk <= level)
        failed = self.found.status is Status.NOT_CONVERGED
        return self._found(self._trials[low], Status.NOT_CONVERGED if failed else Status.CONVERGED)

    def _fit(self, position: float) -> Trial:
        near = self._trials[min(self._trials, key=lambda at: abs(at - position))]
        trial = self.loop.step(self.loop.penalties.scaled(self.best.strengths, math.exp(position)), near)
        trial = self._trials[position] = trial.raised(self.best.flattery)
        self.points[position] = CurvePoint(self.size * math.exp(position), trial.risk, trial.risk_error)
        return trial

    def _found(self, trial: Trial, status: Status) -> Found[Trial]:
        return Found(trial, status, tuple(sorted(point for point in self.points.values() if math.isfinite(point.risk))))
