"""Choose the path of a fit from what the model computes, however it is written."""

from typing import NamedTuple

from . import ranks
from .curvature.choose import PARAMETER_COPIES
from .data.examples import Examples
from .data.sample import Sampler
from .errors import InputError, MemoryLimitError
from .memory import require_floor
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
NO_TRANSFORMS = "torch.func cannot differentiate the model"
# Hidden units have long curved valleys, along which a search by exact fits takes about this many passes over the data
# for each parameter. Training by Adam takes the work of about `TRAINING_PASSES`.
PASSES_PER_PARAMETER, TRAINING_PASSES = 10, 400
# Exact fits of hidden units gain nothing on noisy data. They pay where training leaves less than this share of a
# constant prediction's loss, since what is left is then Adam's own error; and then they may take a minute's work.
NOISELESS, MOST_WORK = 0.01, 1e12


class Route(NamedTuple):
    reason: str
    problem: Problem | None = None  # for exact fits; without one, the model is trained as a network
    trains_first: bool = False  # exact fits start where that training ends; without a problem, only if they pay
    pooled: bool = False  # every rank needs all the examples


def choose_route(request: FitRequest, trained: Result | None = None) -> Route:
    """Also prepares the penalties, on the examples that the route reads. `trained` is of a network's training."""
    examples, free = request.examples, request.path is None and request.method not in PAPER_METHODS
    trains = request.trainer is not None or request.path == "network"
    held = examples.held() if any(penalty.reads_rows for penalty in request.penalties) else examples
    for penalty in request.penalties if request.trainer is None else ():
        penalty.initialise(held)
    request.penalties.prepare(held)
    if trains:
        return Route("you gave trainer=" if request.trainer else "you gave path=")
    route = _by_model(request, held, free, trained)
    # Asked last, since a stream may allow only the one pass that an exact fit takes.
    if free and (route.problem or route.pooled) and Sampler(examples).augments:
        return Route("the data differs from pass to pass")
    return route


def exact_problem(request: FitRequest) -> Problem:
    problem = _by_model(request, request.examples, False).problem
    assert problem is not None
    problem.losses.require_apart()
    return problem


def _by_model(request: FitRequest, examples: Examples, free: bool, trained: Result | None = None) -> Route:
    """Unless it is `free` to, it chooses no network training."""
    layout, limit = examples.layout, request.limit
    loss, link = canonical(request.loss, examples.sample_output, examples.sample.targets)
    if free and sum(layout.loss_sizes) > TRAINING_PASSES:  # the Hessian takes a pass for each
        return Route("the loss has too many parameters for exact fits")
    head = None if request.path == "general" else find_head(layout, examples.sample, link)
    if head is not None:
        return _of_head(request, examples, head, loss)
    if free and trains_differently(layout.model):
        return Route("the model has dropout or batch statistics")
    try:
        require_floor(8 * PARAMETER_COPIES * layout.size, limit, f"An exact fit of {layout.size:,} parameters")
        probe = GeneralMap(layout, examples.sample, link, limit)
        affine = request.path != "general" and is_affine(probe, layout)
        hidden = not affine and any(ranks.gathered(has_hidden_units(probe, layout), layout.device))
        passes = PASSES_PER_PARAMETER * layout.size
        dear = free and hidden and passes > TRAINING_PASSES
        if dear and (trained is None or not _exact_fits_pay(trained, probe, examples, passes)):
            return Route(f"exact fits would take {passes / TRAINING_PASSES:.2g} times the work", trains_first=True)
        if free and not affine and any(ranks.gathered(has_kinks(probe, layout), layout.device)):
            return Route("the model has kinks, as a ReLU has")
        probe.check_transforms()
        if ranks.count() > 1:
            return Route("", pooled=True)
        batches = examples.within(limit / 2)
    except (MemoryLimitError, TransformError) as error:
        if not free:
            raise
        return Route("exact fits would pass the memory limit" if isinstance(error, MemoryLimitError) else NO_TRANSFORMS)
    if free and len({batch.row_shapes for batch in batches}) > 1:
        return Route("the batches differ in shape")
    data = join_rows(batches)
    general = GeneralMap(layout, data, link, limit)
    general.affine = affine = affine and is_affine(general, layout, (1.0,))  # on every row
    if request.path == "affine" and not affine:
        raise InputError('The model is not affine in its trained parameters. Leave path= out, or use "general".')
    if affine and (head := find_shared_head(general)):
        return _of_head(request, examples.of(data), head, loss)
    problem = general_problem(general, loss, examples, data)
    reason = "you gave path=" if request.path else AFFINE if affine else "the model is smooth"
    # Newton's method is local, and a hidden unit whose weights are all zero has no gradient to revive it.
    apart = problem.groups is None and not problem.losses.family.couples
    return Route(reason, problem, hidden and apart and request.method not in PAPER_METHODS)


def _exact_fits_pay(trained: Result, probe: GeneralMap, examples: Examples, passes: int) -> bool:
    first = trained.history[0].training_loss
    unsettled = trained.status is Status.NOT_CONVERGED or 0 <= trained.risk < NOISELESS * first
    return unsettled and ranks.count() == 1 and passes * probe.work_on(trained.n) <= MOST_WORK


def _of_head(request: FitRequest, examples: Examples, head: Head, loss: LossFunction) -> Route:
    penalties = request.penalties
    if ranks.count() == 1:
        return Route(AFFINE, head_problem(head, loss, examples, penalties.mask(), request.limit))
    shards = request.method not in PAPER_METHODS and not any(penalty.reads_rows for penalty in penalties)
    problem = sharded_problem(head, loss, examples, penalties.mask(), request.limit) if shards else None
    return Route(AFFINE, problem, pooled=problem is None)
