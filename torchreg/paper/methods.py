"""The paper's methods by name."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import FitError, InputError
from ..problem.problem import Problem
from ..result import CurvePoint, Status, Step, Terms
from ..tuning.candidates import ranked
from ..tuning.estimators import Trial
from ..tuning.held_out import Folds
from ..tuning.loop import Found, Loop, Outcome, Plan
from ..tuning.request import FitRequest
from .coordinates import Coordinates
from .expansion import Expansion, expansion_of
from .influence import excess, oracle_factor
from .minimum import USE_AUTO

# The paper's cross-validation: 3 folds, and 21 multiples from 1e5 down to 1e-5.
FOLDS = 3
MULTIPLES = tuple(10 ** (half / 2) for half in range(10, -11, -1))


def plugin(request: FitRequest, problem: Problem, reason: str) -> Outcome:
    """The minimiser of Theorem 1's risk, with sample averages at the unregularized fit."""
    expansion = _empirical_expansion(request, problem)
    return _refit(request, reason, expansion, expansion.optimum, expansion.optimum, "the plugin")


def oracle_plugin(request: FitRequest, problem: Problem, reason: str) -> Outcome:
    """The plugin times c*, which allows for the plugin's dependence on the same data as the fit."""
    expansion = _empirical_expansion(request, problem)
    estimate = expansion.optimum
    if estimate.isfinite().all():
        estimate = estimate * oracle_factor(sum(expansion.terms(estimate)), excess(expansion))
    return _refit(request, reason, expansion, estimate, estimate, "the oracle plugin")


def plugin_cv(request: FitRequest, problem: Problem, reason: str) -> Outcome:
    """The plugin's relative strengths, from all the data, at the multiple that cross-validates best."""
    expansion = _empirical_expansion(request, problem)
    coordinates, start = expansion.coordinates, expansion.minimum.point
    estimate = expansion.finite(expansion.optimum, problem.n)
    # Negative values count by their size. Set to 0, they would stay unregularized at every multiple.
    shape = coordinates.allowed(estimate) + coordinates.allowed(-estimate)
    penalties = request.penalties
    folds = Folds(start, penalties, penalties.term(coordinates.unflatten(shape)), request.limit, FOLDS, FOLDS)
    curve = []
    for multiple in MULTIPLES:
        strengths = coordinates.unflatten(multiple * shape)
        trial = folds(strengths, None)
        step = Step(penalties.public(strengths), trial.risk, trial.training_loss)
        request.reporter.step(step, penalties.by_name(strengths))
        curve.append(CurvePoint(float(penalties.items[0].summary(strengths[0])), trial.risk, trial.risk_error))
    best = min(range(len(curve)), key=lambda place: curve[place].risk)
    criterion = f"{folds.name}, with relative sizes from the plugin"
    found = _refit(request, reason, expansion, expansion.optimum, MULTIPLES[best] * shape, criterion)
    ends = {0: Status.AT_INFINITY, len(curve) - 1: Status.AT_ZERO}
    status = ends.get(best, Status.CONVERGED) if found.result.status is Status.CONVERGED else found.result.status
    return replace(found, result=replace(found.result, status=status, curve=tuple(reversed(curve))))


def _empirical_expansion(request: FitRequest, problem: Problem) -> Expansion:
    if problem.groups is not None:
        raise InputError('The paper\'s methods assume independent examples. Drop groups=, or use method="auto".')
    weights = problem.losses.weights
    counted = problem.n if weights is None else int(weights.count_nonzero())
    if problem.layout.size >= counted * problem.map.outputs(problem.start).shape[1]:
        raise FitError(
            f"No unregularized fit is determined: {problem.layout.size:,} parameters can reproduce all {counted:,} "
            f"examples (p >= n). {USE_AUTO}"
        )
    mass = problem.start.new_full((problem.n,), 1 / problem.n)
    return expansion_of(problem, mass, Coordinates(request.penalties), request.limit)


def _refit(
    request: FitRequest, reason: str, expansion: Expansion, estimate: Tensor, wanted: Tensor, criterion: str
) -> Outcome:
    """Fit at the allowed strengths nearest to `wanted`, and report `estimate` as it is."""
    coordinates, start = expansion.coordinates, expansion.minimum.point
    penalties, n = coordinates.penalties, start.problem.n
    used = coordinates.allowed(expansion.finite(wanted, n))
    strengths, terms = coordinates.unflatten(used), Terms(*(term / n**2 for term in expansion.terms(used)))
    if not expansion.converged:
        status = Status.NOT_CONVERGED
    elif (wanted == torch.inf).any():
        status = Status.AT_INFINITY
    else:
        status = Status.CONVERGED if used.any() else Status.AT_ZERO

    def search(loop: Loop[Trial]) -> Found[Trial]:
        return Found(estimator.at_full_size(loop.step(strengths, None, terms=terms)), status)

    # Theorem 1 gives only a difference of risks, and only while strength / n is small, so the risk is scored.
    estimator = ranked(start, penalties, strengths, request.limit, once=True)[0].build()
    loop = Loop(Plan(start.problem.path, estimator, search, reason, criterion), penalties, request.reporter)
    outcome = loop.outcome(loop.run(), request.method)
    raw = penalties.public(coordinates.unflatten(estimate)).to(penalties.dtype)
    return Outcome(outcome.theta, strengths, replace(outcome.result, terms=terms, plugin_strength=raw))


PAPER_METHODS: dict[str, Callable[[FitRequest, Problem, str], Outcome]] = {
    method.__name__: method for method in (plugin, oracle_plugin, plugin_cv)
}
