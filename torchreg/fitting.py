"""Check a request, and run it along the route that the plan gives."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from . import ranks
from .data.examples import Examples
from .errors import ConvergenceWarning, InputError
from .inspection.record import Inspection
from .networks.methods import fit_network
from .paper.methods import PAPER_METHODS
from .plan import PATHS, choose_route
from .problem.example_loss import DataShapedLoss, LossFunction
from .regularizers.patterns import suggestion
from .result import Status
from .tuning.loop import Outcome
from .tuning.methods import auto, fixed
from .tuning.request import DataShapedModel, FitRequest
from .wrapped.checks import check_layers

METHODS = {"auto": auto, "fixed": fixed, **PAPER_METHODS}
RULES = ("minimum", "one_standard_error")


def check_options(method: str, path: str | None, has_strength: bool, trainer: object) -> None:
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. {suggestion(str(method), METHODS)}")
    if trainer is not None and not callable(trainer):
        raise InputError(f"trainer= must be a function train(reg, fraction), not a {type(trainer).__name__}.")
    if trainer is not None and method in PAPER_METHODS:
        raise InputError(f'method={method!r} needs exact fits, which trainer= cannot promise. Use method="auto".')
    if path is not None and path not in PATHS:
        raise InputError(f"Unknown path {path!r}. {suggestion(str(path), PATHS)}")
    if trainer is not None and path not in (None, "network"):
        raise InputError(f"path={path!r} makes its own exact fits, so it takes no trainer=. Leave one of them out.")
    if path == "network" and method in PAPER_METHODS:
        raise InputError(f'method={method!r} needs exact fits, which path="network" cannot promise. Use method="auto".')
    if method == "fixed" and not has_strength:
        raise InputError('method="fixed" needs a strength. Pass strength= to Regularized, or set reg.strength.')


def prepare(loss: LossFunction, examples: Examples) -> None:
    """Check the model's layers, and let a loss that depends on the data see it."""
    model = examples.layout.model
    if isinstance(loss, DataShapedLoss):
        loss.adapt(examples.pooled(inputs=False))
    if type(model) is not nn.Linear and not isinstance(model, DataShapedModel):
        check_layers(model, examples.sample)


def check_data_shaped(model: nn.Module, own_loop: bool) -> None:
    for name, module in model.named_modules():
        if isinstance(module, DataShapedModel) and any(parameter.requires_grad for parameter in module.parameters()):
            shaped = f"{type(module).__name__} takes its shape from the data"
            if name:
                raise InputError(f"{shaped}, so it cannot be layer {name!r}. Make it the whole model.")
            if own_loop:
                raise InputError(f"{shaped}, so it cannot train in your own loop. Call fit without trainer=.")


def run(request: FitRequest) -> Outcome:
    model, device = request.examples.layout.model, request.examples.layout.device
    if request.rule not in RULES:
        raise InputError(f"Unknown rule {request.rule!r}. {suggestion(str(request.rule), RULES)}")
    if request.rule != "minimum" and request.method != "auto":
        raise InputError(f'rule={request.rule!r} reads the curve of method="auto", which {request.method!r} has not.')
    ranks.meet(device)
    ranks.copy_from_first([*model.parameters(), *model.buffers()])
    request = replace(request, limit=min(ranks.gathered(request.limit, device)))
    prepare(request.loss, request.examples)
    if isinstance(model, DataShapedModel):
        outcome = _on_all_data(request, partial(model.adapt, solve=_solve))
    else:
        outcome = _solve(request)
    ranks.copy_from_first([outcome.theta, *outcome.strengths])
    if outcome.result.status is Status.NOT_CONVERGED:
        message = f"The fit did not converge ({outcome.result.plan}). Check the model on held-out data."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return outcome.with_terms()


def inspect(request: FitRequest, n: int) -> Inspection:
    """Of the model as it stands, which a fit at `request.strengths` on these `n` examples has left."""
    request = replace(request, examples=request.examples.pooled())
    layout = request.examples.layout
    fitted = layout.read()
    with ranks.alone():
        try:
            route = choose_route(request)
        finally:
            layout.write(fitted)  # a regularizer may have given the model a start of its own
        if route.problem is None:
            raise InputError(
                f"inspect needs exact fits, but this model is trained as a network, because {route.reason}. "
                "Freeze all but its last layer, fit again, and inspect that."
            )
        return Inspection(request, route.problem, n)


def _solve(request: FitRequest) -> Outcome:
    route = choose_route(request)
    if route.pooled:
        return _on_all_data(request, _solve)
    if route.problem is None and request.rule != "minimum":
        raise InputError(
            f"rule={request.rule!r} reads a curve of exact fits, but the model is trained as a network, because "
            f'{route.reason}. Leave rule= out, or pass path="general" if the model is smooth.'
        )
    method = METHODS[request.method]
    if route.problem is not None and not route.trains_first:
        if request.method in PAPER_METHODS:
            route.problem.losses.require_apart()
        return method(request, route.problem, route.reason)
    trained = fit_network(request, route.reason)
    if route.problem is None and route.trains_first:
        route = choose_route(request, trained.result)
    if route.problem is None:
        return trained
    exact = method(replace(request, guess=trained.strengths), replace(route.problem, start=trained.theta), route.reason)
    free = request.path is None and request.method == "auto" and request.rule == "minimum"
    # The training's own risk is too low on dependent rows that it was not told of.
    if not free or (exact.grouped and route.problem.groups is None):
        return exact
    return trained if exact.result.status is Status.NOT_CONVERGED or trained.result.risk < exact.result.risk else exact


def _on_all_data(request: FitRequest, method: Callable[[FitRequest], Outcome]) -> Outcome:
    """Each rank receives the others' examples and does the whole job."""
    request = replace(request, examples=request.examples.pooled())
    with ranks.alone():
        return method(request)
