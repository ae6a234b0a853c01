"""`method="auto"` and `method="fixed"` on a problem whose fits torchreg makes itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ..errors import FitError, InputError
from ..problem.problem import Problem
from ..result import Status
from .candidates import Candidate, comparison, ranked
from .check import is_plainly_off, one_step_holds
from .estimators import LeaveOneOut, Trial
from .loop import Found, Loop, Outcome, Plan
from .request import FitRequest
from .search import minimise_risk
from .start import starting_point, starting_strengths

Check = Callable[[Trial, LeaveOneOut], bool]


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
    candidates = ranked(start, penalties, strengths, request.limit)
    # With a penalty that reads the data one step often fails, which is cheaper to learn before a search.
    if penalties.term(strengths).reads_data:
        first = candidates[0].build()
        if isinstance(first, LeaveOneOut) and not one_step_holds(first(strengths, None), first):
            candidates = _surer(candidates)
    search = partial(minimise_risk, strengths=strengths, spread=spread)
    return _checked(request, candidates, search, one_step_holds, reason)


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

    candidates = ranked(start, penalties, used, request.limit, once=True)
    outcome = _checked(request, candidates, search, lambda *given: not is_plainly_off(*given), reason)
    shown = [strength.to(penalties.dtype) for strength in given]
    result = replace(outcome.result, strength=penalties.public(shown), strength_by_name=penalties.by_name(shown))
    return replace(outcome, strengths=given, result=result)


def _checked(
    request: FitRequest,
    candidates: list[Candidate],
    search: Callable[[Loop[Trial]], Found[Trial]],
    holds: Check,
    reason: str,
) -> Outcome:
    """Search with the best candidate, and again with a surer one for as long as the estimate fails its check."""
    why = comparison(candidates[0], candidates)
    while True:
        estimator = candidates[0].build()
        shaped = request.method == "auto" and request.penalties.has_relative_sizes
        criterion = f"{estimator.name}, with relative sizes from the evidence" if shaped else ""
        plan = Plan(estimator.start.problem.path, estimator, search, f"{reason}, and {why}", criterion)
        loop = Loop(plan, request.penalties, request.reporter)
        found = loop.run()
        if not isinstance(estimator, LeaveOneOut) or holds(found.estimate, estimator):
            break
        candidates, why = _surer(candidates), "a cheaper estimate failed its check"
    if not math.isfinite(found.estimate.risk):
        raise FitError("The fit diverged: its estimated risk is not finite at any strength. Rescale the inputs.")
    return loop.outcome(found, request.method)


def _surer(candidates: list[Candidate]) -> list[Candidate]:
    return [candidate for candidate in candidates if candidate.evidence > candidates[0].evidence]
