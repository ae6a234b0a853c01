"""Send a fit down the path that suits its model, by the method asked for."""

from dataclasses import dataclass

from .adaptive import Adaptive
from .data.batches import Batches
from .errors import InputError
from .paper.methods import PAPER_METHODS
from .problem.build import general_problem, head_problem
from .problem.example_loss import LossFunction
from .problem.head import find_head
from .problem.links import canonical
from .problem.problem import Problem
from .regularizers.patterns import suggestion
from .regularizers.penalties import Penalties, Strengths
from .report import Reporter
from .tuning.methods import Outcome, auto, fixed

METHODS = ("auto", "fixed", *PAPER_METHODS)


@dataclass(frozen=True)
class Job:
    """One call of `fit`, with its inputs checked."""

    loss: LossFunction
    penalties: Penalties
    batches: Batches
    method: str
    strengths: Strengths | None  # the wrapper's own, if it has any
    reporter: Reporter
    limit: int


def check_method(method: str, has_strength: bool) -> None:
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. {suggestion(str(method), METHODS)}")
    if method == "fixed" and not has_strength:
        raise InputError('method="fixed" needs a strength. Pass strength= to Regularized, or set reg.strength.')


def run(job: Job) -> Outcome:
    model = job.batches.layout.model
    return model.adapt(job, solve) if isinstance(model, Adaptive) else solve(job)


def solve(job: Job) -> Outcome:
    for penalty in job.penalties:
        penalty.prepare(job.batches)
    problem = build_problem(job)
    if job.method == "fixed":
        assert job.strengths is not None
        return fixed(problem, job.penalties, job.strengths, job.reporter, job.limit)
    return PAPER_METHODS.get(job.method, auto)(problem, job.penalties, job.reporter, job.limit)


def build_problem(job: Job) -> Problem:
    loss, link = canonical(job.loss, job.batches.sample_output)
    head = find_head(job.batches.layout, job.batches.sample, link)
    if head is None:
        return general_problem(loss, link, job.batches, job.limit)
    return head_problem(head, loss, job.batches, job.penalties.mask(), job.limit)
