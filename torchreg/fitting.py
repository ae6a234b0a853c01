"""Send a fit down the path that suits its model, by the method asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from . import ranks
from .adaptive import Adaptive, AdaptiveLoss
from .data.batches import Batches
from .errors import InputError, MemoryLimitError
from .networks.methods import Trainer, fit_network
from .networks.sample import batch_shape
from .paper.methods import PAPER_METHODS
from .problem.build import general_problem, head_problem, is_affine
from .problem.example_loss import LossFunction
from .problem.general import GeneralMap, TransformError
from .problem.head import Head, find_head
from .problem.hidden_units import has_collapsed, has_hidden_units, scale_of
from .problem.links import Link, canonical
from .problem.problem import Problem
from .problem.sharded import pooled, sharded_problem
from .regularizers.patterns import suggestion
from .regularizers.penalties import Penalties, Strengths
from .report import Reporter
from .tuning.methods import Guess, auto, fixed
from .tuning.outcome import Outcome
from .wrapped.layer_checks import check_layers, is_smooth

METHODS = ("auto", "fixed", *PAPER_METHODS)
MOST_NEWTON_PARAMETERS, MOST_AFFINE_PARAMETERS = 200, 5000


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
    trainer: Trainer | None = None
    guess: Guess | None = None  # as `auto` takes it


def check_method(method: str, has_strength: bool, trainer: object) -> None:
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. {suggestion(str(method), METHODS)}")
    if trainer is not None and not callable(trainer):
        raise InputError(f"trainer= must be a function train(reg, fraction), not a {type(trainer).__name__}.")
    if trainer is not None and method in PAPER_METHODS:
        raise InputError(f'method={method!r} needs exact fits, which trainer= cannot promise. Use method="auto".')
    if method == "fixed" and not has_strength:
        raise InputError('method="fixed" needs a strength. Pass strength= to Regularized, or set reg.strength.')


def prepare(loss: LossFunction, batches: Batches) -> None:
    """Check the model's layers, and let a loss that depends on the data see it."""
    model = batches.layout.model
    if isinstance(loss, AdaptiveLoss):
        loss.adapt(pooled(batches, inputs=False))
    if type(model) is not nn.Linear and not isinstance(model, Adaptive):
        check_layers(model, batches.sample)


def check_adaptive(model: nn.Module, own_loop: bool) -> None:
    for name, module in model.named_modules():
        if isinstance(module, Adaptive) and any(parameter.requires_grad for parameter in module.parameters()):
            shaped = f"{type(module).__name__} takes its shape from the data"
            if name:
                raise InputError(f"{shaped}, so it cannot be layer {name!r}. Make it the whole model.")
            if own_loop:
                raise InputError(f"{shaped}, so it cannot train in your own loop. Call fit without trainer=.")


def run(job: Job) -> Outcome:
    model, device = job.batches.layout.model, job.batches.layout.device
    ranks.copy_from_first([*model.parameters(), *model.buffers()])
    job = replace(job, limit=min(ranks.gathered(job.limit, device)))
    prepare(job.loss, job.batches)
    outcome = _on_all_data(job, partial(model.adapt, solve=solve)) if isinstance(model, Adaptive) else solve(job)
    ranks.copy_from_first([outcome.theta, *outcome.strengths])
    return outcome.with_terms()


def solve(job: Job) -> Outcome:
    for penalty in job.penalties:
        penalty.prepare(job.batches)
    loss, link = canonical(job.loss, job.batches.sample_output)
    head = None if job.trainer else find_head(job.batches.layout, job.batches.sample, link)
    if job.method not in PAPER_METHODS and any(ranks.gathered(_trains(job, head, link), job.batches.layout.device)):
        return fit_network(job)
    if ranks.count() > 1:
        reads_data = job.penalties.term([item.unit() for item in job.penalties]).reads_data
        problem = None
        if head is not None and job.method not in PAPER_METHODS and not reads_data:
            problem = sharded_problem(head, loss, job.batches, job.penalties.mask(), job.limit)
        if problem is None:
            return _on_all_data(job, solve)
    else:
        try:
            problem = _local_problem(job, loss, link, head)
        except MemoryLimitError:
            if head is not None or job.method in PAPER_METHODS:
                raise
            return fit_network(job)
    if job.method not in PAPER_METHODS and not problem.map.affine and has_hidden_units(problem):
        return _fit_hidden_units(job, problem)
    return _fit_exactly(job, problem)


def _fit_hidden_units(job: Job, problem: Problem) -> Outcome:
    """Newton's method is local, so where it would lose its way, stochastic training goes first."""
    scale = scale_of(job.batches)
    if scale.is_extreme and job.method == "auto":
        return fit_network(job)
    found = _fit_exactly(job, problem) if scale.is_standard else None
    if found is not None and (job.method == "fixed" or not has_collapsed(found.theta, problem, job.penalties)):
        return found
    trained = fit_network(replace(job, reporter=Reporter(progress=False)))
    polished = _fit_exactly(replace(job, guess=trained.strengths), replace(problem, start=trained.theta))
    return polished if found is None or polished.result.risk < found.result.risk else found


def _fit_exactly(job: Job, problem: Problem) -> Outcome:
    if job.method == "fixed":
        assert job.strengths is not None
        return fixed(problem, job.penalties, job.strengths, job.reporter, job.limit)
    if job.method == "auto":
        return auto(problem, job.penalties, job.reporter, job.limit, job.guess)
    return PAPER_METHODS[job.method](problem, job.penalties, job.reporter, job.limit)


def build_problem(job: Job) -> Problem:
    loss, link = canonical(job.loss, job.batches.sample_output)
    return _local_problem(job, loss, link, find_head(job.batches.layout, job.batches.sample, link))


def _local_problem(job: Job, loss: LossFunction, link: Link, head: Head | None) -> Problem:
    if head is None:
        return general_problem(loss, link, job.batches, job.limit)
    return head_problem(head, loss, job.batches, job.penalties.mask(), job.limit)


def _trains(job: Job, head: Head | None, link: Link) -> bool:
    """Whether stochastic training suits the job better than Newton's method."""
    batches, layout = job.batches, job.batches.layout
    if job.trainer is not None or batches.augments:
        return True
    if head is not None:
        return False
    if layout.size > MOST_AFFINE_PARAMETERS or not is_smooth(layout.model, batches.sample):
        return True
    try:
        general = GeneralMap(layout, batches.sample, link)
    except TransformError:
        return True
    if layout.size > MOST_NEWTON_PARAMETERS and not is_affine(general, layout):
        return True
    return len({batch_shape(batch) for batch in batches}) > 1


def _on_all_data(job: Job, method: Callable[[Job], Outcome]) -> Outcome:
    """Each rank receives the others' examples and does the whole job."""
    job = replace(job, batches=pooled(job.batches))
    with ranks.alone():
        return method(job)
