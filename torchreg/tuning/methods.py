"""`method="auto"` and `method="fixed"` on a problem whose fits torchreg makes itself."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from ..curvature.choose import choose_form
from ..errors import FitError, InputError
from ..problem.problem import Point, Problem
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import Term
from ..report import Reporter
from ..result import Status
from .audit import is_plainly_off, one_step_holds
from .outcome import Outcome, outcome
from .scorers import Folds, OneStep, Scorer, Trial
from .search import Search
from .start import starting_strengths

FOLDS, CHEAP_FOLDS = 5, 10
ENOUGH_HELD_OUT = 1500  # rows; fewer folds are fitted if they already hold so many
PLENTY_HELD_OUT = 10_000

Guess = Strengths | float  # near the best: the strengths themselves, or a factor on the starting ones


def auto(problem: Problem, penalties: Penalties, reporter: Reporter, limit: int, guess: Guess | None = None) -> Outcome:
    units = torch.arange(problem.n, device=problem.start.device) if problem.groups is None else problem.groups
    counted = units if problem.losses.weights is None else units[problem.losses.weights > 0]
    if counted.min() == counted.max():
        raise InputError("Learning a strength takes at least two examples, or two groups if groups= is given.")
    start = starting_point(problem)
    spread: list[float] | None
    strengths, spread = starting_strengths(start, penalties)
    if guess is not None:
        strengths, spread = penalties.scaled(strengths, guess) if isinstance(guess, float) else list(guess), None
    for scorer in _scorers(start, penalties, strengths, limit):
        search = Search(scorer, penalties, start, reporter)
        trial, status = _tune(search, strengths, spread)
        if not isinstance(scorer, OneStep) or one_step_holds(trial, scorer):
            break
    # With constant features, say, every strength gives the same fit.
    risks = [point.risk for point in search.curve]
    is_idle = len(risks) > 1 and max(risks) - min(risks) <= 1e-12 * abs(trial.risk) and problem.map.affine
    return conclude(search, trial, Status.AT_INFINITY if is_idle else status, "auto")


def _scorers(start: Point, penalties: Penalties, strengths: Strengths, limit: int) -> Iterator[Scorer]:
    """From the cheapest to the surest. The next is asked for only if an audit rejects the last."""
    scorer, term = choose_scorer(start, penalties, strengths, limit), penalties.term(strengths)
    # With a penalty that reads the data one step often fails, which is cheaper to learn before a search.
    if not isinstance(scorer, OneStep) or not term.reads_data or one_step_holds(scorer(strengths, None), scorer):
        yield scorer
    yield from _surer_than(scorer, start, penalties, term, limit)


def _surer_than(scorer: Scorer, start: Point, penalties: Penalties, term: Term, limit: int) -> Iterator[Scorer]:
    if isinstance(scorer, OneStep) and scorer.form.rough:
        whole = choose_form(start, term, limit, whole=True)
        if not whole.rough:
            yield OneStep(start, penalties, whole)
    folds = FOLDS if scorer.costly else CHEAP_FOLDS
    yield Folds(start, penalties, term, limit, folds, _folds_to_fit(start.problem.n, folds))


def _folds_to_fit(n: int, folds: int) -> int:
    return min(folds, math.ceil(ENOUGH_HELD_OUT * folds / n))


def _tune(search: Search, strengths: Strengths, spread: list[float] | None) -> tuple[Trial, Status]:
    if search.penalties.entries == 1:
        trial, status = search.scale(strengths, spread=spread)
    else:
        # A likelihood starts at a scale of its own, from which a common factor would only lead it away.
        is_scaled = search.penalties.term(strengths).reads_data
        trial = search.evaluate(strengths, None) if is_scaled else search.scale(strengths, spread=spread)[0]
        trial, status = search.scale((trial := search.balance(trial)).strengths, trial, None)
    if any(math.prod(item.shape) > 1 for item in search.penalties):
        if status is not Status.CONVERGED:  # at either end the evidence says nothing about relative sizes
            trial = search.evaluate(strengths, trial)
        trial, status = search.scale(*search.reshape(trial))
    return trial, status


def fixed(problem: Problem, penalties: Penalties, strengths: Strengths, reporter: Reporter, limit: int) -> Outcome:
    start = starting_point(problem)
    # Without a penalty, more parameters than outputs have many perfect fits or none. Take the limit of weak ones.
    limiting = len(start.theta) >= start.outputs.numel() and not penalties.pack(strengths).any()
    used = penalties.scaled(starting_strengths(start, penalties)[0], 1e-9) if limiting else strengths
    search = Search(choose_scorer(start, penalties, used, limit, once=True), penalties, start, reporter)
    trial = search.evaluate(used, None)
    if isinstance(search.scorer, OneStep) and is_plainly_off(trial, search.scorer):
        surer = next(_surer_than(search.scorer, start, penalties, penalties.term(used), limit))
        search = Search(surer, penalties, start, reporter)
        trial = search.evaluate(used, trial)
    exists = not limiting or trial.point.curvature.equal(start.curvature)
    return conclude(search, trial, Status.CONVERGED if exists else Status.NOT_CONVERGED, "fixed", strengths)


def starting_point(problem: Problem) -> Point:
    """Zero for an affine model, unless the loss has a pole there; else the model's own weights."""
    point = problem.at(problem.start)
    if problem.map.affine and not point.gradient.abs().max() < 1e15 * (1 + point.values.abs().max()):
        point = problem.at(problem.layout.read())
    if not point.values.isfinite().all():
        raise FitError(
            f"The loss is not finite for row {int((~point.values.isfinite()).nonzero()[0])} at the starting weights. "
            "Check that the model's outputs and the targets lie where the loss is defined."
        )
    return point


def choose_scorer(start: Point, penalties: Penalties, strengths: Strengths, limit: int, once: bool = False) -> Scorer:
    term = penalties.term(strengths)
    form = choose_form(start, term, limit)
    if form.exact and not (term.reads_data and start.problem.groups is not None):
        return OneStep(start, penalties, form)
    n = start.problem.n
    folds = max(FOLDS, n // PLENTY_HELD_OUT)
    return Folds(start, penalties, term, limit, folds, 1 if once else _folds_to_fit(n, folds))


def conclude(search: Search, trial: Trial, status: Status, method: str, given: Strengths | None = None) -> Outcome:
    if not math.isfinite(trial.risk):
        raise FitError("The fit diverged: its estimated risk is not finite at any strength. Rescale the inputs.")
    if search.reporter.writer is not None and search.reporter.steps[-1].risk != trial.risk:
        search.record(trial)  # a dashboard's last value is the answer
    point, converged = search.scorer.final_fit(trial)
    # Separated classes have no minimum without a penalty: the fit ends only because their loss rounds to 0.
    converged = converged and bool(point.curvature.sum() > 1e-12 * search.start.curvature.sum())
    found = outcome(
        point,
        search.penalties,
        given or trial.strengths,
        search.reporter,
        risk=trial.risk,
        risk_error=trial.risk_error,
        terms=None,
        status=status if converged else Status.NOT_CONVERGED,
        curve=tuple(search.curve),
        method=method,
        curvature=trial.curvature.name,
        score=search.scorer.name,
    )
    return replace(found, terms=partial(search.scorer.terms, trial))
