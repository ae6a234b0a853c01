"""The fits along one ray of strengths, whose positions are log factors on the first."""

import math
from collections.abc import Callable, Iterable
from itertools import takewhile

import numpy as np

from ..result import Status
from .estimators import Trial
from .line import LONGEST_STEP, Precision
from .scan import BELOW, WIDEST, Scan

INTERPOLATES = 0.03  # the training loss, as a share of the risk
TIED = 0.25  # standard errors
OVERFIT = 0.2  # the optimism, as a share of the noise
RESOLVED = 1e-16  # the same share for a single row, which is (1 - leverage)^2
SPENT = 1e-10  # a mean log loss of which float64 keeps only six digits
UNSCANNED = 3.0  # so far below its best fit, a scan with a frozen curvature says little


class ScaleSearch:
    def __init__(self, first: Trial, fit: Callable[[float, Trial], Trial], precision: Precision) -> None:
        """`fit` takes a factor on the first strengths, and a trial to start from."""
        self._fit, self.precision = fit, precision
        self.best = self._latest = first
        self._best_at = self._latest_at = 0.0
        self.seen = {0.0: first.risk}
        self.points = [(0.0, first.risk, first.risk_error)]  # fitted or predicted, for the result's curve

    def evaluate(self, position: float) -> float:
        closer = abs(position - self._latest_at) < abs(position - self._best_at) and not self._latest.collapsed
        trial = self._fit(math.exp(position), self._latest if closer else self.best)
        self._latest, self._latest_at, self.seen[position] = trial, position, trial.risk
        self.points.append((position, trial.risk, trial.risk_error))
        if trial.risk < self.best.risk:
            self.best, self._best_at = trial, position
        return trial.risk

    def is_spent(self) -> bool:
        """Whether a classifier's best fit is so sure of its rows that a weaker penalty would be lost in rounding."""
        return self.precision.enough > -math.inf and self.best.training_loss < SPENT

    def probe(self, positions: Iterable[float]) -> bool:
        """Try ever weaker strengths. Returns whether one of them is clearly the best so far."""
        before = self.best.risk
        for position in positions:
            if _interpolates(self._latest):
                break
            if position < self._best_at and self.evaluate(position) > self.best.risk + 2 * self.best.risk_error:
                trial = self._latest
                if trial.risk - trial.training_loss > OVERFIT * min(trial.dispersion, abs(trial.risk)):
                    break  # a weaker penalty only frees more
        return self.best.risk < before - self.precision.gain

    def retreat(self) -> bool:
        """For classes, go back to a far stronger penalty that scores about as well. Returns whether there is one.

        Where a rare feature separates its few rows, ever larger weights lower the score a little, and raise the
        price of a mistake that is too rare to have been seen without bound.
        """
        allowed = self.best.risk + min(self.precision.enough, TIED * self.best.risk_error)
        rivals = [at for at, risk in self.seen.items() if at > self._best_at + UNSCANNED and risk <= allowed]
        if not rivals or self._best_at >= -UNSCANNED:
            return False
        goal = min(max(rivals), 0)
        # In short steps, since a fit that nearly separates is a poor start for a distant one.
        for at in np.linspace(self._best_at, goal, math.ceil((goal - self._best_at) / LONGEST_STEP) + 1)[1:]:
            self.best = self._fit(math.exp(at), self.best)
        return True

    def add_predictions(self, found: Scan | None) -> None:
        """Continue the curve on both sides of the fits with a scan's scores, where they say what the fits say."""
        if found is None or len(self.points) > len(self.seen) or not found.points:
            return
        positions, scores, _ = zip(*found.points, strict=True)
        for side, edge in ((-1, min(self.seen)), (1, max(self.seen))):
            offset = self.seen[edge] - float(np.interp(edge, positions, scores))
            beyond = [(at, score + offset, error) for at, score, error in found.points if side * (at - edge) > 0.1]
            self.points += takewhile(lambda point: point[1] >= self.best.risk, beyond[::side])

    def follow(self, found: Scan, exact: bool, costly: bool, spread: Iterable[float]) -> Status | None:
        """Fit where a scan predicts the best score. Returns the status if that settles it."""
        if abs(found.best) > 1e-6:
            self.evaluate(found.best)
        trial, gain = self._latest, self.precision.gain
        # A scan from the scale of the largest features does not reach the dip of far smaller ones.
        reached = found.bounds[0] + BELOW / 2 if exact else min(self._best_at, found.best) - UNSCANNED
        if self.probe(position for position in spread if position < reached):
            return None
        miss = abs(trial.risk - found.predicted)
        # At the weak end of the grid, the score may still be falling, or the grid have run out of digits.
        falling = exact and found.best == found.bounds[0]
        falling = falling and (found.best <= -WIDEST or found.points[0][1] < 0.999 * found.points[1][1])
        if exact and not falling and miss <= max(gain, 1e-6 * abs(trial.risk)):
            self.best, self.points = trial, self.points + found.points
            ends = dict(zip(found.bounds, (Status.AT_ZERO, Status.AT_INFINITY), strict=True))
            return ends.get(found.best, Status.CONVERGED)
        if costly and miss <= gain and found.best not in found.bounds:
            return Status.CONVERGED
        return None


def _interpolates(trial: Trial) -> bool:
    """Whether all the rows, or some, are fitted so closely that a weaker penalty's score would be rounding error."""
    values = trial.point.values
    return 0 <= trial.training_loss < INTERPOLATES * trial.risk or bool(
        (values.abs() < RESOLVED * (trial.left_out.values - values)).any()
    )
