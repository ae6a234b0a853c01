"""Choose the path of a fit from what the model computes, however it is written."""

from typing import NamedTuple

from . import ranks
from .data.examples import Examples
from .data.sample import Sampler
from .errors import InputError, MemoryLimitError
from .paper.methods import PAPER_METHODS
from .problem.build import general_problem, head_problem
from .problem.general import GeneralMap, TransformError
from .problem.head import find_head
from .problem.links import canonical
from .problem.probes import has_kinks, is_affine
from .problem.problem import Problem
from .problem.sharded import sharded_problem
from .tuning.request import FitRequest
from .wrapped.checks import trains_differently

PATHS = ("affine", "general", "network")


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
    return problem


def _by_model(request: FitRequest, examples: Examples, free: bool) -> Route:
    """Unless it is `free` to, it chooses no network training."""
    layout, penalties, limit = examples.layout, request.penalties, request.limit
    loss, link = canonical(request.loss, examples.sample_output)
    head = None if request.path == "general" else find_head(layout, examples.sample, link)
    reason = "the model is affine in its trained parameters"
    if head is not None and ranks.count() == 1:
        return Route(reason, head_problem(head, loss, examples, penalties.mask(), limit))
    if head is not None:
        shards = request.method not in PAPER_METHODS and not any(penalty.reads_rows for penalty in penalties)
        problem = sharded_problem(head, loss, examples, penalties.mask(), limit) if shards else None
        return Route(reason, problem, pooled=problem is None)
    try:
        probe = GeneralMap(layout, examples.sample, link)
    except TransformError:
        if not free:
            raise
        return Route("torch.func cannot differentiate the model")
    affine = is_affine(probe, layout)
    if request.path == "affine" and not affine:
        raise InputError('The model is not affine in its trained parameters. Use path="general", or leave path= out.')
    hidden = not affine and sum(len(shape) > 1 for shape in layout.shapes.values()) > 1
    if free:
        obstacle = None
        if not affine and trains_differently(layout.model):
            obstacle = "the model has dropout or batch statistics"
        elif layout.size > (5000 if affine else 200):
            obstacle = "exact fits would take too long"
        elif not affine and has_kinks(probe, layout):
            obstacle = "the model has kinks, as a ReLU has"
        elif len({batch.row_shapes for batch in examples}) > 1:
            obstacle = "the batches differ in shape"
        if obstacle := next(filter(None, ranks.gathered(obstacle, layout.device)), None):
            return Route(obstacle)
    reason = "you gave path=" if request.path else reason if affine else "the model is smooth"
    if ranks.count() > 1:
        return Route(reason, pooled=True)
    try:
        problem = general_problem(loss, link, examples, limit, affine and request.path != "general")
    except MemoryLimitError:
        if not free:
            raise
        return Route("exact fits would pass the memory limit")
    # Newton's method is local, and a hidden unit whose weights are all zero has no gradient to revive it.
    return Route(
        reason, problem, trains_first=hidden and problem.groups is None and request.method not in PAPER_METHODS
    )
