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
from .tensors import join_rows
from .tuning.request import FitRequest
from .wrapped.checks import trains_differently

PATHS = ("affine", "general", "network")
AFFINE = "the model is affine in its trained parameters"
NO_TRANSFORMS = "torch.func cannot differentiate the model"
# Hidden units have long curved valleys, along which an exact fit takes about one pass over the data for each
# parameter. Training by Adam takes the work of about this many.
TRAINING_PASSES = 200


class Route(NamedTuple):
    reason: str
    problem: Problem | None = None  # for exact fits; without one, the model is trained as a network
    trains_first: bool = False  # exact fits start where that training ends
    pooled: bool = False  # every rank needs all the examples


def choose_route(request: FitRequest) -> Route:
    """Also prepares the penalties, on the examples that the route reads."""
    examples, free = request.examples, request.path is None and request.method not in PAPER_METHODS
    trains = request.trainer is not None or request.path == "network"
    held = examples.held() if any(penalty.reads_rows for penalty in request.penalties) else examples
    for penalty in request.penalties if request.trainer is None else ():
        penalty.initialise(held)
    request.penalties.prepare(held)
    if trains:
        return Route("you gave trainer=" if request.trainer else "you gave path=")
    route = _by_model(request, held, free)
    # Asked last, since a stream may allow only the one pass that an exact fit takes.
    if free and (route.problem or route.pooled) and Sampler(examples).augments:
        return Route("the data differs from pass to pass")
    return route


def exact_problem(request: FitRequest) -> Problem:
    problem = _by_model(request, request.examples, False).problem
    assert problem is not None
    problem.losses.require_apart()
    return problem


def _by_model(request: FitRequest, examples: Examples, free: bool) -> Route:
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
        if free and hidden and layout.size > TRAINING_PASSES:
            return Route(f"exact fits of hidden units would take {layout.size / TRAINING_PASSES:.2g} times the work")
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
    general.affine = affine = affine and is_affine(general, layout)  # on every row
    if request.path == "affine" and not affine:
        raise InputError('The model is not affine in its trained parameters. Leave path= out, or use "general".')
    if affine and (head := find_shared_head(general)):
        return _of_head(request, examples.of(data), head, loss)
    problem = general_problem(general, loss, examples, data)
    reason = "you gave path=" if request.path else AFFINE if affine else "the model is smooth"
    # Newton's method is local, and a hidden unit whose weights are all zero has no gradient to revive it.
    apart = problem.groups is None and not problem.losses.family.couples
    return Route(reason, problem, hidden and apart and request.method not in PAPER_METHODS)


def _of_head(request: FitRequest, examples: Examples, head: Head, loss: LossFunction) -> Route:
    penalties = request.penalties
    if ranks.count() == 1:
        return Route(AFFINE, head_problem(head, loss, examples, penalties.mask(), request.limit))
    shards = request.method not in PAPER_METHODS and not any(penalty.reads_rows for penalty in penalties)
    problem = sharded_problem(head, loss, examples, penalties.mask(), request.limit) if shards else None
    return Route(AFFINE, problem, pooled=problem is None)
