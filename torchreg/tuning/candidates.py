"""Rank the ways to fit and score a problem, by the work and the accuracy that each states."""

import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from ..cost import FITS
from ..curvature.approximate import DiagonalForm
from ..curvature.base import Form, step_work
from ..curvature.choose import fastest_to_fit, offered_forms, search_bytes
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm
from .estimators import ExactEstimator, LeaveOneOut
from .folds import rows_per_class
from .held_out import Folds
from .loose_folds import LooseFolds
from .one_shot import FEWEST_CLASSES, OneShot
from .per_output import PerOutput
from .ridge import Ridge

FOLDS, CHEAP_FOLDS = 5, 10
ENOUGH_HELD_OUT = 1500  # rows; fewer folds are fitted if they already hold so many
PLENTY_HELD_OUT = 10_000
LOOSE_STEPS = 4  # the work of a loose refit, whose steps are in float32. Separable classes take more
# A row that leaves so small a class makes it rarer than the others, and is then blamed for that. Folds that take
# one row of every class keep the balance.
FEW_ROWS = range(2, 5)
# Leave-one-out scores every row at the full size, which is worth this much more work than folds. The time of a
# fit jumps by this factor where the plan changes.
WORTH_OF_ONE_STEP = 2.0


class Evidence(IntEnum):
    """What an estimate rests on. A higher one can check a lower one."""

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
    # One fit at one strength needs no eigenbasis.
    needless = every_row or (once and not penalties.has_relative_sizes)
    closed = [] if needless else [*_closed_form(start, penalties, strengths, limit)]
    if closed and (closed[0].work < FITS * step_work(start) or search_bytes(start) > limit):
        return closed  # a search by refits could not be faster, or could not be made
    term = penalties.term(strengths)
    forms = offered_forms(start, term, limit)
    shots = rows_per_class(start.problem)
    if shots == 1 and start.problem.n >= FEWEST_CLASSES:
        return [Candidate(OneShot.name, 1, Evidence.REFITS, partial(OneShot, start, penalties, strengths, limit))]
    couples = start.problem.losses.family.couples  # then no row leaves by a step, and the loss needs every row's output
    candidates = [_folds(start, penalties, term, forms, limit, once, every_row or couples)]
    candidates += _loose_folds(start, penalties, term, forms, once, every_row)
    if shots not in FEW_ROWS and not couples:
        candidates = [*(closed or _one_step(start, penalties, term, forms)), *candidates]
    return sorted(candidates, key=lambda candidate: candidate.price)


def comparison(chosen: Candidate, candidates: list[Candidate]) -> str:
    """Why it was chosen, in words."""
    rivals = [other for other in candidates if other.name != chosen.name]
    if not rivals:
        return "no other estimate is needed or fits in memory"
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
            yield Candidate(
                "one-step leave-one-out", work, Evidence.ONE_STEP, partial(LeaveOneOut, start, penalties, form)
            )


def _folds(
    start: Point, penalties: Penalties, term: PenaltyTerm, forms: list[Form], limit: int, once: bool, every_row: bool
) -> Candidate:
    form = fastest_to_fit(forms)
    folds, used = _fold_counts(start, form, ENOUGH_HELD_OUT, every_row)
    setups = used + 1 if form.exact else 2
    work = setups * form.cost.setup + (used * FITS + 2) * form.cost.fit  # the last fit is tighter
    build = partial(Folds, start, penalties, term, limit, folds, 1 if once and form.costly and not every_row else used)
    return Candidate("held-out folds", work, Evidence.REFITS, build)


def _loose_folds(
    start: Point, penalties: Penalties, term: PenaltyTerm, forms: list[Form], once: bool, every_row: bool
) -> Iterator[Candidate]:
    # Slopes and the evidence are differences of fits, so several strengths need every digit.
    if penalties.entries > 1 or penalties.has_relative_sizes or not term.quadratic:
        return
    if not all(form.costly for form in forms):  # a small problem keeps its exact fits
        return
    # The Kronecker form comes first if it fits, and is a diagonal one for as long as that serves.
    for form in [form for form in forms if isinstance(form, DiagonalForm) and form.rounds][:1]:
        rows = ENOUGH_HELD_OUT / math.log2(max(start.outputs.shape[1], 2))  # a choice among more classes tells more
        folds, used = _fold_counts(start, form, rows, every_row)
        work = (used * FITS + 4) * LOOSE_STEPS * step_work(start)
        build = partial(LooseFolds, form, penalties, folds, used, not once)
        yield Candidate("held-out folds", work, Evidence.REFITS, build)


def _fold_counts(start: Point, form: Form, rows: float, every_row: bool) -> tuple[int, int]:
    """How many folds the examples are cut into, and how many of those hold `rows` examples."""
    n = start.problem.n
    folds = max(FOLDS, n // PLENTY_HELD_OUT) if form.costly or not start.problem.map.affine else CHEAP_FOLDS
    if (shots := rows_per_class(start.problem)) in FEW_ROWS:
        folds = shots
    return folds, folds if every_row else min(folds, math.ceil(rows * folds / n))
