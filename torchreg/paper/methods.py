"""The paper's methods by name."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import FitError, InputError
from ..problem.problem import Problem
from ..regularizers.penalties import Penalties
from ..report import Reporter
from ..result import CurvePoint, Status, Step, Terms
from ..tuning.methods import choose_scorer
from ..tuning.outcome import Outcome, outcome
from ..tuning.scorers import Folds
from .coordinates import Coordinates
from .expansion import Expansion, expansion_of
from .influence import excess, oracle_factor
from .minimum import USE_AUTO

# The paper's cross-validation: 3 folds, and 21 multiples from 1e5 down to 1e-5.
FOLDS = 3
MULTIPLES = tuple(10 ** (half / 2) for half in range(10, -11, -1))


def plugin(problem: Problem, penalties: Penalties, reporter: Reporter, limit: int) -> Outcome:
    """The minimiser of Theorem 1's risk, with sample averages at the unregularized fit."""
    expansion = _empirical_expansion(problem, penalties, limit)
    return _refit("plugin", expansion, expansion.optimum, expansion.optimum, reporter, limit)


def oracle_plugin(problem: Problem, penalties: Penalties, reporter: Reporter, limit: int) -> Outcome:
    """The plugin times c*, which allows for the plugin's dependence on the same data as the fit."""
    expansion = _empirical_expansion(problem, penalties, limit)
    estimate = expansion.optimum
    if estimate.isfinite().all():
        estimate = estimate * oracle_factor(sum(expansion.terms(estimate)), excess(expansion))
    return _refit("oracle_plugin", expansion, estimate, estimate, reporter, limit)


def plugin_cv(problem: Problem, penalties: Penalties, reporter: Reporter, limit: int) -> Outcome:
    """The plugin's relative strengths, from all the data, at the multiple that cross-validates best."""
    expansion = _empirical_expansion(problem, penalties, limit)
    coordinates, start = expansion.coordinates, expansion.minimum.point
    estimate = expansion.finite(expansion.optimum, problem.n)
    # Negative values count by their size. Set to 0, they would stay unregularized at every multiple.
    shape = coordinates.allowed(estimate) + coordinates.allowed(-estimate)
    folds = Folds(start, penalties, penalties.term(coordinates.unflatten(shape)), limit, FOLDS, FOLDS)
    curve = []
    for multiple in MULTIPLES:
        strengths = coordinates.unflatten(multiple * shape)
        trial = folds(strengths, None)
        reporter.step(Step(penalties.public(strengths), trial.risk, trial.training_loss), penalties.by_name(strengths))
        curve.append(CurvePoint(float(penalties.items[0].summary(strengths[0])), trial.risk, trial.risk_error))
    best = min(range(len(curve)), key=lambda place: curve[place].risk)
    found = _refit("plugin_cv", expansion, expansion.optimum, MULTIPLES[best] * shape, reporter, limit)
    ends = {0: Status.AT_INFINITY, len(curve) - 1: Status.AT_ZERO}
    status = ends.get(best, Status.CONVERGED) if found.result.status is Status.CONVERGED else found.result.status
    return replace(found, result=replace(found.result, status=status, curve=tuple(reversed(curve))))


def _empirical_expansion(problem: Problem, penalties: Penalties, limit: int) -> Expansion:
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
    return expansion_of(problem, mass, Coordinates(penalties), limit)


def _refit(
    method: str, expansion: Expansion, estimate: Tensor, wanted: Tensor, reporter: Reporter, limit: int
) -> Outcome:
    """Fit at the allowed strengths nearest to `wanted`, and report `estimate` as it is."""
    coordinates, start = expansion.coordinates, expansion.minimum.point
    penalties, n = coordinates.penalties, start.problem.n
    used = coordinates.allowed(expansion.finite(wanted, n))
    strengths = coordinates.unflatten(used)
    # Theorem 1 gives only a difference of risks, and only while strength / n is small, so the risk is scored.
    scorer = choose_scorer(start, penalties, strengths, limit, once=True)
    trial = scorer(strengths, None)
    point, converged = scorer.final_fit(trial)
    terms = Terms(*(term / n**2 for term in expansion.terms(used)))
    step = Step(penalties.public(strengths), trial.risk, trial.training_loss, terms)
    reporter.step(step, penalties.by_name(strengths))
    if not (converged and expansion.converged):
        status = Status.NOT_CONVERGED
    elif (wanted == torch.inf).any():
        status = Status.AT_INFINITY
    else:
        status = Status.CONVERGED if used.any() else Status.AT_ZERO
    return outcome(
        point,
        penalties,
        strengths,
        reporter,
        risk=trial.risk,
        risk_error=trial.risk_error,
        terms=terms,
        status=status,
        curve=(),
        method=method,
        curvature=trial.curvature.name,
        score=scorer.name,
        plugin_strength=penalties.public(coordinates.unflatten(estimate)).to(penalties.dtype),
    )


PAPER_METHODS: dict[str, Callable[[Problem, Penalties, Reporter, int], Outcome]] = {
    method.__name__: method for method in (plugin, oracle_plugin, plugin_cv)
}
