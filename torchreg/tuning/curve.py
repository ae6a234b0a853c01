"""Carry the curve of scores past one standard error above its minimum, and find where it crosses that level."""

import math

from ..problem.families import Poisson
from ..result import CurvePoint, Status
from .estimators import Trial, summarise
from .loop import Found, Loop

FAR = 4.0  # in log strength
MOST_FITS = 6  # on each side, and twice as many to find the crossing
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
        error = _rule_error(self.best)
        level = self.best.risk + error
        # A scan's predictions only say where to look first.
        self._fit(min((at for at, point in self.points.items() if at > 0 and point.risk > level), default=FAR))
        for fits in range(2 * MOST_FITS + 1):
            low = max(at for at, trial in self._trials.items() if trial.risk <= level)
            high = min((at for at in self._trials if at > low), default=None)
            short = level - self._trials[low].risk
            if short < 2 * LEVEL * error or fits == 2 * MOST_FITS or (high is None and low > 3 * FAR):
                break
            if high is None:
                self._fit(low + FAR / 2)
            else:
                share = (short - LEVEL * error) / (self._trials[high].risk - self._trials[low].risk)
                self._fit(low + (high - low) * min(max(share, 0.2), 0.8))
        status = Status.AT_INFINITY if high is None and low > 3 * FAR else Status.CONVERGED
        kept = self.found.status in (Status.NOT_CONVERGED, Status.AT_INFINITY)
        return self._found(self._trials[low], self.found.status if kept else status)

    def _fit(self, position: float) -> Trial:
        near = self._trials[min(self._trials, key=lambda at: abs(at - position))]
        trial = self.loop.step(self.loop.penalties.scaled(self.best.strengths, math.exp(position)), near)
        trial = self._trials[position] = trial.raised(self.best.flattery)
        self.points[position] = CurvePoint(self.size * math.exp(position), trial.risk, trial.risk_error)
        return trial

    def _found(self, trial: Trial, status: Status) -> Found[Trial]:
        return Found(trial, status, tuple(sorted(point for point in self.points.values() if math.isfinite(point.risk))))


def _rule_error(trial: Trial) -> float:
    """Most of the spread of Poisson losses is a term in the counts alone, so theirs is that of the deviance."""
    problem, rows = trial.point.problem, slice(None) if trial.scored is None else trial.scored
    if not isinstance(problem.losses.family, Poisson):
        return trial.risk_error
    deviances = trial.left_out.values - problem.losses.values(problem.losses.targets.clamp(min=1e-300).log())
    groups = None if problem.groups is None else problem.groups[rows].unique(return_inverse=True)[1]
    return summarise(deviances[rows], deviances[0], groups)[1]
