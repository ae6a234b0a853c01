"""The search over strengths: their overall scale by the score, their relative sizes by the evidence."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..problem.families import Logistic, Softmax
from ..regularizers.penalties import Strengths
from ..result import CurvePoint, Status
from .descent import descend
from .estimators import ExactEstimator, Trial
from .line import LONGEST_STEP, Precision, minimise
from .loop import Found, Loop
from .relative_sizes import between, reshape, verdict
from .scale_search import ScaleSearch
from .scan import BELOW, WIDEST, scan
from .start import PROBE_GAP

MOST_LABEL_NOISE = 2.0
MOST_DESCENTS, LEAP = 4, 4.0
MOST_RESCUES, RESCUE = 12, 2.0  # steps in log strength, which cover targets on a scale down to 1e-5
JOINT_GAIN = 0.05  # nats
NEAR_STEP, SCANNED_STEP = 0.7, 0.3  # in log strength
PLATEAU = 0.01  # twice the penalty, in nats for each parameter; near the best strength it is about their freedom
PLATEAU_PROBES = [-PROBE_GAP * step for step in range(1, 8)]
JOINT_WIDTH = 3.0  # of the Gaussian pull between the log strengths of a dict's regularizers


def minimise_risk(loop: Loop[Trial], strengths: Strengths, spread: list[float] | None) -> Found[Trial]:
    """From `strengths`. `spread` is as `Search.scale` takes it."""
    search, penalties = Search(loop), loop.penalties
    if penalties.entries == 1:
        trial, status = search.scale(strengths, spread=spread)
    else:
        # A likelihood starts at a scale of its own, from which a common factor would only lead it away.
        is_scaled = penalties.term(strengths).reads_data
        trial = loop.step(strengths, None) if is_scaled else search.scale(strengths, spread=spread)[0]
        trial, status = search.scale((trial := search.joint(trial)).strengths, trial, None)
    if penalties.has_relative_sizes:
        trial, status = search.relative_sizes(trial, status, strengths)
    # With constant features, say, every strength gives the same fit.
    risks = [point.risk for point in search.curve]
    is_idle = len(risks) > 1 and max(risks) - min(risks) <= 1e-12 * abs(trial.risk) and trial.point.problem.map.affine
    return Found(trial, Status.AT_INFINITY if is_idle else status, tuple(search.curve))


class Search:
    def __init__(self, loop: Loop[Trial]) -> None:
        assert isinstance(loop.estimator, ExactEstimator)
        self.evaluate, self.penalties = loop.step, loop.penalties
        self.estimator, self.start = loop.estimator, loop.estimator.start
        self.curve: list[CurvePoint] = []

    def scale(
        self, strengths: Strengths, near: Trial | None = None, spread: Sequence[float] | None = ()
    ) -> tuple[Trial, Status]:
        """The best common multiple of `strengths`. `spread` are the log factors at which other dips may lie.

        A `spread` of None says that the best is near, so that only an exact scan is worth its cost.
        """
        scans = spread is not None or self.start.problem.is_least_squares
        first, costly = self.evaluate(strengths, near, scan=scans), self.estimator.costly
        for _ in range(MOST_RESCUES):  # no strength undoes a collapse, so these fits start afresh
            if not first.collapsed:
                break
            strengths = self.penalties.scaled(strengths, math.exp(RESCUE))
            first = self.evaluate(strengths, None, scan=scans)
        exact = first.point.curvature.equal(self.start.curvature)

        def fit(factor: float, near: Trial) -> Trial:
            return self.evaluate(self.penalties.scaled(strengths, factor), near)

        along, status = ScaleSearch(first, fit, self._precision(first, exact)), None
        if spread is not None and along.precision.enough > -math.inf and self._is_on_plateau(first):
            spread = max(spread, PLATEAU_PROBES, key=len)
        found = scan(first.curvature, self.start.theta.device, exact, exact * (1 if costly else 2)) if scans else None
        if found is None:
            along.evaluate(NEAR_STEP if spread is None else self._evidence_step(first))
            along.probe(spread or ())
        else:
            status = along.follow(found, exact, costly, spread or ())
        if status is None:
            lowest = min(spread or [0]) - WIDEST - (0 if exact else BELOW)  # a rough scan may end above the dip
            bounds = (lowest, math.log(first.point.problem.n) + WIDEST)
            status = minimise(
                along.evaluate,
                along.seen,
                SCANNED_STEP if found else NEAR_STEP,
                bounds,
                along.precision,
                along.is_spent,
            )
        if along.retreat():
            status = Status.AT_ZERO
        along.add_predictions(found)
        size = float(self.penalties.items[0].summary(strengths[0]))
        curve = {at: CurvePoint(size * math.exp(at), *rest) for at, *rest in reversed(along.points)}
        self.curve = sorted(point for point in curve.values() if math.isfinite(point.risk))
        return along.best, status

    def relative_sizes(self, simple: Trial, status: Status, start: Strengths) -> tuple[Trial, Status]:
        """Many strengths, unless one does as well."""
        curve, size = self.curve, self.penalties.items[0].summary
        # At either end the evidence says nothing about relative sizes.
        origin = simple if status is Status.CONVERGED else self.evaluate(start, simple)
        shape, near = reshape(origin, self.penalties, self.evaluate)
        rich, rich_status = self.scale(shape, near)
        factor = float(size(rich.strengths[0]) / size(shape[0]))
        share, least, error = verdict(simple, rich, factor, origin.strengths, self.estimator)
        if not share:
            self.curve = curve
            return simple, status
        if share < 1:
            rich, rich_status = self.scale(between(origin.strengths, rich.strengths, share), rich)
        flattery = max(least - rich.risk, 0)
        self.curve = [point._replace(risk=point.risk + flattery) for point in self.curve]
        error = math.hypot(rich.risk_error, min(error, flattery))
        return replace(rich.raised(flattery), risk_error=error), rich_status

    def joint(self, trial: Trial) -> Trial:
        """The scales of a dict's regularizers, jointly, by the score's gradient.

        The summed score over the dispersion is a negative log-likelihood, to which a weak pull between the
        log scales is added so that many of them cannot chase its noise.
        """
        strengths, entries = trial.strengths, self.penalties.entries
        is_log_loss = isinstance(trial.point.problem.losses.family, Logistic | Softmax)
        # An overconfident start would overstate the noise of labels, and with it the pull.
        nats = trial.point.problem.n / min(trial.dispersion, MOST_LABEL_NOISE if is_log_loss else math.inf)
        level, best, lowest, best_at = trial.risk, trial, 0.0, np.zeros(entries)

        def value_at(positions: np.ndarray) -> float:
            nonlocal trial, best, lowest, best_at
            if np.array_equal(positions, best_at):
                trial = best
                return lowest
            trial = self.evaluate(self.penalties.scaled(strengths, np.exp(positions).tolist()), best)
            value = nats * (trial.risk - level) + float(np.var(positions)) * entries / (2 * JOINT_WIDTH**2)
            if value < lowest:
                best, lowest, best_at = trial, value, positions
            return value

        def objective(positions: np.ndarray) -> tuple[float, np.ndarray]:
            value = value_at(positions)
            slopes = np.array([self.estimator.slope(trial, entry) for entry in range(entries)])
            return value, nats * slopes + (positions - positions.mean()) / JOINT_WIDTH**2

        # One that is far too weak has no slope, so each is also tried much stronger. Among several likelihoods
        # one may have a dip of its own, which only shows when the others give way.
        leaps = np.eye(entries)
        if entries > 2 and not self.penalties.term(strengths).quadratic:
            leaps = 1.25 * (leaps - 1 / entries)
        for _ in range(MOST_DESCENTS):
            descend(objective, best_at, JOINT_GAIN)
            bottom, there = lowest, best_at
            if min(value_at(there + leap) for leap in LEAP * leaps) > bottom - JOINT_GAIN:
                break
        return best

    def _is_on_plateau(self, trial: Trial) -> bool:
        """Whether hardly a direction is at this strength's scale, as when one factor in all columns drowns the rest."""
        term, point = self.penalties.term(trial.strengths), trial.point
        return term.quadratic and 2 * float(term.value(point.theta)) < PLATEAU * min(len(point.theta), point.problem.n)

    def _evidence_step(self, trial: Trial) -> float:
        """Where to look second. The evidence is highest where theta . r' matches n times the optimism."""
        if (own := self.estimator.first_step(trial)) is not None:
            return math.copysign(min(max(abs(own), NEAR_STEP), LONGEST_STEP), own)
        term = self.penalties.term(trial.strengths)
        size = 2 * float(term.value(trial.point.theta))
        wanted = trial.point.problem.n * (trial.risk - trial.training_loss)
        if not term.quadratic or not 0 < wanted < math.inf or size <= 0:
            return 1.0
        step = 1.3 * math.log(wanted / size)  # the fixed-point step falls short
        return math.copysign(min(max(abs(step), 0.5), LONGEST_STEP), step)

    def _precision(self, trial: Trial, quadratic: bool) -> Precision:
        noise = min(trial.dispersion, abs(trial.risk))
        n, blind = trial.point.problem.n, self.start.values
        # If all examples together lose less than one blind guess, the classes are separable, and a weaker
        # penalty only raises the price of a mistake that is too rare to have been seen.
        family = trial.point.problem.losses.family
        alike = not quadratic and torch.allclose(blind, blind[0]) and bool((trial.point.values >= 0).all())
        classifies = isinstance(family, Logistic | Softmax) or alike
        enough = float(blind.mean()) / n if classifies else -math.inf
        if self.estimator.costly:
            if trial.scored is None or not classifies:
                return Precision(0.15, 3e-4 * noise, 1e-4 * noise, enough)
            # Choosing on held-out rows costs half a nat of their summed loss, so a far smaller gain is noise.
            return Precision(
                0.4, max(3e-4 * noise, 0.15 * min(trial.dispersion, 1) / len(trial.scored)), 1e-4 * noise, enough
            )
        return Precision(0.005, 1e-13 * noise, 1e-5 * noise / n, enough)
