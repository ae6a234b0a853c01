"""Choose the path of a fit from what the model computes, however it is written."""

from typing import NamedTuple

import torch

from . import ranks
from .curvature.choose import PARAMETER_COPIES
from .data.examples import Examples
from .data.sample import Sampler
from .errors import InputError, MemoryLimitError
from .memory import LEAST_REFUSED
from .networks.objective import needs_training
from .paper.methods import PAPER_METHODS
from .problem.build import general_problem, head_problem
from .problem.example_loss import LossFunction
from .problem.general import GeneralMap, TransformError
from .problem.head import Head, find_head
from .problem.links import canonical
from .problem.probes import has_hidden_units, has_kinks, is_affine
from .problem.problem import Problem
from .problem.sharded import sharded_problem
from .problem.shared_head import find_shared_head
from .result import Result, Status
from .tensors import join_rows
from .tuning.request import FitRequest
from .wrapped.checks import trains_differently

PATHS = ("affine", "general", "network")
AFFINE = "the model is affine in its trained parameters"
TOO_LARGE = "exact fits would pass the memory limit"
# Hidden units have long curved valleys, along which a search by exact fits takes about this many passes over the data
# for each parameter. Training by Adam takes the work of about `TRAINING_PASSES`.
PASSES_PER_PARAMETER, TRAINING_PASSES = 10, 400
# Exact fits of hidden units gain nothing on noisy data. They pay where training leaves less than this share of its
# first loss, since what is left is then Adam's own error; and then they may take a minute's work.
NOISELESS, MOST_WORK = 0.01, 1e12


class Route(NamedTuple):
    reason: str
    problem: Problem | None = None  # for exact fits; without one, the model is trained as a network
    trains_first: bool = False  # exact fits start where that training ends; without a problem, only if they pay
    pooled: bool = False  # every rank needs all the examples


class Verdict(NamedTuple):
    """What a few rows show of the model."""

    obstacle: str | None = None  # to exact fits
    head: Head | None = None
    affine: bool = False
    hidden: bool = False  # it has hidden units


def choose_route(request: FitRequest, trained: Result | None = None) -> Route:
    """Also prepares the penalties, on the examples that the route reads. `trained` is of a network's training."""
    examples = request.examples
    held = examples.held() if any(penalty.reads_rows for penalty in request.penalties) else examples
    for penalty in request.penalties if request.trainer is None else ():
        penalty.initialise(held)
    request.penalties.prepare(held)
    verdict = judge(request, trained)
    if verdict.obstacle:
        return Route(verdict.obstacle, trains_first=verdict.hidden)
    route = _exact_route(request, held, verdict)
    # Asked last, since a stream may allow only the one pass that an exact fit takes.
    if _is_free(request) and (route.problem or route.pooled) and Sampler(examples).augments:
        return Route("the data differs from pass to pass")
    return route


def exact_problem(request: FitRequest) -> Problem:
    """For the paper's methods."""
    problem = _exact_route(request, request.examples, judge(request)).problem
    assert problem is not None
    problem.losses.require_apart()
    return problem


def judge(request: FitRequest, trained: Result | None = None) -> Verdict:
    examples, layout, free = request.examples, request.examples.layout, _is_free(request)
    if request.trainer is not None or request.path == "network":
        return Verdict("you gave trainer=" if request.trainer else "you gave path=")
    if free and layout is not request.penalties.layout:
        return Verdict("the model reads a whole graph at once")
    if free and needs_training(request.loss, examples.sample_output, examples.sample.targets):
        return Verdict("the loss cannot be read example by example")
    if free and sum(layout.loss_sizes) > TRAINING_PASSES:  # the Hessian takes a pass for each
        return Verdict("the loss has too many parameters for exact fits")
    link = canonical(request.loss, examples.sample_output, examples.sample.targets)[1]
    if request.path != "general" and (head := find_head(layout, examples.sample, link)):
        return Verdict(head=head, affine=True)
    if free and trains_differently(layout.model):
        return Verdict("the model has dropout or batch statistics")
    if free and 8 * PARAMETER_COPIES * layout.size > max(request.limit, LEAST_REFUSED):
        return Verdict(TOO_LARGE)
    probe = GeneralMap(layout, examples.sample, link, request.limit)
    if request.path != "general" and is_affine(probe, layout):
        return Verdict(affine=True)
    hidden = any(ranks.gathered(has_hidden_units(probe, layout), layout.device))
    passes = PASSES_PER_PARAMETER * layout.size
    if free and hidden and passes > TRAINING_PASSES and not (trained and _exact_fits_pay(trained, probe, passes)):
        return Verdict(f"exact fits would take {passes / TRAINING_PASSES:,.1f} times the work", hidden=True)
    if free and any(ranks.gathered(has_kinks(probe, layout), layout.device)):
        return Verdict("the model has kinks, as a ReLU has")
    try:
        probe.check_transforms()
    except TransformError:
        if not free:
            raise
        return Verdict("torch.func cannot differentiate the model")
    return Verdict(hidden=hidden)


def _is_free(request: FitRequest) -> bool:
    """Whether the plan may choose to train the model as a network."""
    return request.path is None and request.method not in PAPER_METHODS


def _exact_route(request: FitRequest, examples: Examples, verdict: Verdict) -> Route:
    layout, limit = examples.layout, request.limit
    loss, link = canonical(request.loss, examples.sample_output, examples.sample.targets)
    if verdict.head is not None:
        return _of_head(request, examples, verdict.head, loss)
    if ranks.count() > 1:
        return Route("", pooled=True)
    try:
        batches = examples.within(limit / 2)
    except MemoryLimitError:
        if not _is_free(request):
            raise
        return Route(TOO_LARGE)
    if _is_free(request) and len({batch.row_shapes for batch in batches}) > 1:
        return Route("the batches differ in shape")
    data = join_rows(batches)
    general = GeneralMap(layout, data, link, limit)
    general.affine = verdict.affine and is_affine(general, layout, (1.0,))  # on every row
    if request.path == "affine" and not general.affine:
        raise InputError('The model is not affine in its trained parameters. Leave path= out, or use "general".')
    if general.affine and (head := find_shared_head(general)):
        return _of_head(request, examples.of(data), head, loss)
    problem = general_problem(general, loss, examples, data)
    reason = "you gave path=" if request.path else AFFINE if general.affine else "the model is smooth"
    # Newton's method is local, and a hidden unit whose weights are all zero has no gradient to revive it.
    return Route(reason, problem, verdict.hidden and request.method not in PAPER_METHODS)


def _exact_fits_pay(trained: Result, probe: GeneralMap, passes: int) -> bool:
    first = trained.history[0].training_loss
    unsettled = trained.status is Status.NOT_CONVERGED or 0 <= trained.risk < NOISELESS * first
    possible = ranks.count() == 1 and probe.layout.wide == torch.float64
    return unsettled and possible and passes * probe.work_on(trained.n) <= MOST_WORK


def _of_head(request: FitRequest, examples: Examples, head: Head, loss: LossFunction) -> Route:
    penalties = request.penalties
    if ranks.count() == 1:
        return Route(AFFINE, head_problem(head, loss, examples, penalties.mask(), request.limit))
    shards = request.method not in PAPER_METHODS and not any(penalty.reads_rows for penalty in penalties)
    problem = sharded_problem(head, loss, examples, penalties.mask(), request.limit) if shards else None
    return Route(AFFINE, problem, pooled=problem is None)
