"""`method="auto"` and `method="fixed"` on a problem whose fits torchreg makes itself."""

import math
from dataclasses import replace
from functools import partial

import torch

from ..errors import FitError, InputError
from ..problem.problem import Point, Problem
from ..regularizers.penalties import Strengths
from ..result import Status
from .candidates import Candidate, comparison, ranked
from .check import one_step_holds
from .curve import Curve, reaches
from .dependence import dependence
from .estimators import ExactEstimator, LeaveOneOut, Searcher, Trial
from .loop import Found, Loop, Outcome, Plan
from .request import FitRequest
from .search import minimise_risk
from .start import starting_point, starting_strengths


def auto(request: FitRequest, problem: Problem, reason: str) -> Outcome:
    penalties, guess = request.penalties, request.guess
    units = torch.arange(problem.n, device=problem.start.device) if problem.groups is None else problem.groups
    counted = units if problem.losses.weights is None else units[problem.losses.weights > 0]
    if counted.min() == counted.max():
        raise InputError("Learning a strength takes at least two examples, or two groups if groups= is given.")
    start = starting_point(problem)
    spread: list[float] | None
    strengths, spread = starting_strengths(start, penalties)
    if guess is not None:
        strengths, spread = penalties.scaled(strengths, guess) if isinstance(guess, float) else list(guess), None
    search = partial(minimise_risk, strengths=strengths, spread=spread)
    return _outcome(request, *_verified(request, start, strengths, search, reason))


def fixed(request: FitRequest, problem: Problem, reason: str) -> Outcome:
    penalties, given, start = request.penalties, request.strengths, starting_point(problem)
    assert given is not None
    # Without a penalty, more parameters than outputs have many perfect fits or none. Take the limit of weak ones.
    limiting = len(start.theta) >= start.outputs.numel() and not penalties.pack(given).any()
    used = penalties.scaled(starting_strengths(start, penalties)[0], 1e-9) if limiting else given

    def search(loop: Loop[Trial]) -> Found[Trial]:
        trial = loop.step(used, None)
        exists = not limiting or trial.point.curvature.equal(start.curvature)
        return Found(trial, Status.CONVERGED if exists else Status.NOT_CONVERGED)

    outcome = _outcome(request, *_verified(request, start, used, search, reason, once=True))
    shown = [strength.to(penalties.dtype) for strength in given]
    result = replace(outcome.result, strength=penalties.public(shown), strength_by_name=penalties.by_name(shown))
    return replace(outcome, strengths=given, result=result)


def assess(request: FitRequest, problem: Problem) -> Trial:
    """Every row's left-out outputs at `request.strengths`, by the estimator that a search would trust.

    `problem.start` is the fitted model.
    """
    strengths, start = request.strengths, problem.at(problem.start)
    assert strengths is not None

    def search(loop: Loop[Trial]) -> Found[Trial]:
        return Found(loop.step(strengths, None), Status.CONVERGED)

    return _verified(request, start, strengths, search, "", once=True, every_row=True)[1].estimate


def _verified(
    request: FitRequest,
    start: Point,
    strengths: Strengths,
    search: Searcher,
    reason: str,
    once: bool = False,
    every_row: bool = False,
) -> tuple[Loop[Trial], Found[Trial]]:
    """Search with the best candidate. Search again if the rows prove dependent, or real refits refute the score."""
    penalties = request.penalties
    candidates = ranked(start, penalties, strengths, request.limit, once, every_row)
    why = comparison(candidates[0], candidates)
    while True:
        estimator = candidates[0].build()
        # With a penalty that reads the data one step often fails, which is cheaper to learn before a search.
        doubted = not once and isinstance(estimator, LeaveOneOut) and penalties.term(strengths).reads_data
        if not doubted or _holds(estimator(strengths, None), estimator):
            shaped = not once and penalties.has_relative_sizes
            criterion = f"{estimator.name}, with relative sizes from {estimator.shaped_by}" if shaped else ""
            own = search if once else estimator.searcher(search)
            plan = Plan(start.problem.path, estimator, own, f"{reason}, and {why}", criterion)
            loop = Loop(plan, penalties, request.reporter)
            found = loop.run()
            if (dependent := dependence(found.estimate)) is not None:
                start = Point(replace(start.problem, groups=dependent.groups), start.theta, start.outputs)
                reason = f"{reason}, {dependent.description}"
                return _verified(request, start, strengths, search, reason, once, every_row)
            if _holds(found.estimate, estimator, request.method == "auto"):
                return loop, found
        candidates, why = _surer(candidates), "a cheaper estimate failed its check"


def _outcome(request: FitRequest, loop: Loop[Trial], found: Found[Trial]) -> Outcome:
    if not math.isfinite(found.estimate.risk):
        raise FitError("The fit diverged: its estimated risk is not finite at any strength. Rescale the inputs.")
    estimator = loop.estimator
    assert isinstance(estimator, ExactEstimator)
    error = _error(found.estimate)
    if found.curve and request.rule != "minimum":
        curve = Curve(loop, found)
        curve.widened(error)
        found = curve.one_standard_error()
        error = _error(found.estimate)
    elif found.curve and estimator.cheap and request.guess is None and not reaches(found, error):
        found = Curve(loop, found).widened(error)  # not for a guess, which comes from an outer search
    scored, points = found.estimate, found.curve
    trial = estimator.at_full_size(replace(scored, risk_error=error))
    if trial.risk != scored.risk:
        points = tuple(point._replace(risk=point.risk + trial.risk - scored.risk) for point in points)
    status = Status.NOT_CONVERGED if trial.collapsed else found.status
    outcome = loop.outcome(Found(trial, status, points), request.method)
    return replace(outcome, grouped=estimator.start.problem.groups is not None)


def _error(trial: Trial) -> float:
    """The rows' scores share one fit, and the test loss of that fit varies too. Each adds half of `shared`."""
    shared = abs(trial.risk - trial.training_loss) * trial.dispersion / trial.point.problem.n
    return math.sqrt(trial.risk_error**2 + shared)


def _holds(trial: Trial, estimator: ExactEstimator, searched: bool = True) -> bool:
    return not isinstance(estimator, LeaveOneOut) or one_step_holds(trial, estimator, searched)


def _surer(candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.evidence > candidates[0].evidence]
