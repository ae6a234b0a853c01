"""Rank the ways to fit and score a problem, by the work and the accuracy that each states."""

import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from ..cost import FITS
from ..curvature.base import Form, step_work
from ..curvature.choose import fastest_to_fit, offered_forms, search_bytes
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm
from .estimators import ExactEstimator, LeaveOneOut
from .folds import rows_per_class
from .held_out import Folds
from .one_shot import FEWEST_CLASSES, OneShot
from .per_output import PerOutput
from .ridge import Ridge

FOLDS, CHEAP_FOLDS = 5, 10
ENOUGH_HELD_OUT = 1500  # rows; fewer folds are fitted if they already hold so many
PLENTY_HELD_OUT = 10_000
# A row that leaves so small a class makes it rarer than the others, and is then blamed for that. Folds that take
# one row of every class keep the balance.
FEW_ROWS = range(2, 5)
# Leave-one-out scores every row at the full size, which is worth this much more work than folds. The time of a
# fit jumps by this factor where the plan changes.
WORTH_OF_ONE_STEP = 2.0


class Evidence(IntEnum):
    """What an estimate rests on. A higher one can check a lower one."""

    ROUGH_STEP = 0  # one Newton step that leaves out the coupling of classes
    ONE_STEP = 1
    REFITS = 2


class Candidate(NamedTuple):
    name: str
    work: float
    evidence: Evidence
    build: Callable[[], ExactEstimator]

    @property
    def price(self) -> float:
        return self.work * (WORTH_OF_ONE_STEP if self.evidence is Evidence.REFITS else 1)


def ranked(
    start: Point, penalties: Penalties, strengths: Strengths, limit: int, once: bool = False, every_row: bool = False
) -> list[Candidate]:
    """The best first. `once` says that there will be one fit and no search, and `every_row` that all are scored."""
    closed = [] if once else [*_closed_form(start, penalties, strengths, limit)]
    if closed and (closed[0].work < FITS * step_work(start) or search_bytes(start) > limit):
        return closed  # a search by refits could not be faster, or could not be made
    term = penalties.term(strengths)
    forms = offered_forms(start, term, limit)
    shots = rows_per_class(start.problem)
    if shots == 1 and start.problem.n >= FEWEST_CLASSES:
        return [Candidate(OneShot.name, 1, Evidence.REFITS, partial(OneShot, start, penalties, strengths, limit))]
    couples = start.problem.losses.family.couples  # then no row leaves by a step, and the loss needs every row's output
    candidates = [_folds(start, penalties, term, forms, limit, once, every_row or couples)]
    if shots not in FEW_ROWS and not couples:
        candidates = [*(closed or _one_step(start, penalties, term, forms)), *candidates]
    return sorted(candidates, key=lambda candidate: candidate.price)


def comparison(chosen: Candidate, candidates: list[Candidate]) -> str:
    """Why it was chosen, in words."""
    rivals = [other for other in candidates if other.name != chosen.name]
    if not rivals:
        return "no cheaper estimate suits these data within the memory limit"
    return f"{rivals[0].name} would take {rivals[0].work / chosen.work:.2g} times the work"


def _closed_form(start: Point, penalties: Penalties, strengths: Strengths, limit: int) -> Iterator[Candidate]:
    """Least squares in the cheaper of its two eigenbases. It gives the one-step score without the refits."""
    offers = (PerOutput if penalties.has_relative_sizes else Ridge).offers(start, penalties, strengths, limit)
    if fitting := [ridge for ridge in offers if ridge.cost.bytes <= limit]:
        ridge = min(fitting, key=lambda ridge: ridge.cost.setup + ridge.cost.scores)
        yield Candidate(ridge.name, ridge.cost.setup + ridge.cost.scores, Evidence.ONE_STEP, lambda: ridge)


def _one_step(start: Point, penalties: Penalties, term: PenaltyTerm, forms: list[Form]) -> Iterator[Candidate]:
    for form in forms:
        if form.cost.scores < math.inf and not (term.reads_data and start.problem.groups is not None):
            work = form.cost.setup + FITS * form.cost.fit + form.cost.scores
            evidence = Evidence.ROUGH_STEP if form.rough else Evidence.ONE_STEP
            yield Candidate("one-step leave-one-out", work, evidence, partial(LeaveOneOut, start, penalties, form))


def _folds(
    start: Point, penalties: Penalties, term: PenaltyTerm, forms: list[Form], limit: int, once: bool, every_row: bool
) -> Candidate:
    form, n = fastest_to_fit(forms), start.problem.n
    folds = max(FOLDS, n // PLENTY_HELD_OUT) if form.costly else CHEAP_FOLDS
    if (shots := rows_per_class(start.problem)) in FEW_ROWS:
        folds = shots
    used = folds if every_row else min(folds, math.ceil(ENOUGH_HELD_OUT * folds / n))
    work = (used + 1) * form.cost.setup + (used * FITS + 2) * form.cost.fit  # the last fit is tighter
    build = partial(Folds, start, penalties, term, limit, folds, 1 if once and form.costly and not every_row else used)
    return Candidate("held-out folds", work, Evidence.REFITS, build)
