"""The one loop of every method: a search proposes strengths, and an estimator fits them and estimates the risk."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ..regularizers.penalties import Penalties, Strengths
from ..report import Reporter
from ..result import CurvePoint, Result, Status, Step, Terms


@dataclass(frozen=True)
class Estimate:
    """Of the fit at some strengths. Each estimator adds what its searches read."""

    strengths: Strengths
    risk: float
    risk_error: float
    training_loss: float


E = TypeVar("E", bound=Estimate)


class FinalFit(NamedTuple):
    """The fit on all the data. `theta` is in the model's own coordinates."""

    theta: Tensor
    n: int
    training_loss: float
    converged: bool
    curvature: str


class Estimator(Generic[E]):
    """Estimates the risk of the fits that its fitter makes."""

    name: str
    fitter: str

    def __call__(self, strengths: Strengths, near: E | None, scan: bool = False) -> E:
        """Fit, starting from `near`, and estimate. `scan` says that other strengths will be predicted from it."""
        raise NotImplementedError

    def terms(self, estimate: E) -> Terms | None:
        return None

    def final_fit(self, estimate: E) -> FinalFit:
        raise NotImplementedError


class Found(NamedTuple, Generic[E]):
    estimate: E
    status: Status
    curve: tuple[CurvePoint, ...] = ()


@dataclass(frozen=True)
class Plan(Generic[E]):
    """How one fit is made. `reason` says why, for the user."""

    path: str
    estimator: Estimator[E]
    search: Callable[["Loop[E]"], Found[E]]
    reason: str
    criterion: str = ""  # what chooses the strengths, if that is more than the estimator

    def __str__(self) -> str:
        return f"{self.path} path: {self.estimator.fitter}, scored by {self.estimator.name}, because {self.reason}"


@dataclass(frozen=True)
class Outcome:
    """What every method hands back to the wrapper."""

    theta: Tensor
    strengths: Strengths
    result: Result
    terms: Callable[[], Terms | None] | None = None  # they cost two scores, which a discarded fit need not pay
    grouped: bool = False  # whether the score left rows out in groups

    def with_terms(self) -> "Outcome":
        result = self.result if self.terms is None else replace(self.result, terms=self.terms())
        return Outcome(self.theta, self.strengths, result)


class Loop(Generic[E]):
    def __init__(self, plan: Plan[E], penalties: Penalties, reporter: Reporter) -> None:
        self.plan, self.estimator, self.penalties, self.reporter = plan, plan.estimator, penalties, reporter

    def step(self, strengths: Strengths, near: E | None, scan: bool = False, terms: Terms | None = None) -> E:
        """`terms` are given by a search that has its own."""
        estimate = self.estimator(strengths, near, scan)
        self.record(estimate, terms)
        return estimate

    def record(self, estimate: E, terms: Terms | None = None) -> None:
        logged = self.reporter.writer is not None
        terms = terms or (self.estimator.terms(estimate) if logged else None)
        shown = self.penalties.brief(estimate.strengths).to(self.penalties.dtype)
        step = Step(shown, estimate.risk, estimate.training_loss, terms)
        self.reporter.step(step, self.penalties.by_name(estimate.strengths, brief=True) if logged else {})

    def run(self) -> Found[E]:
        return self.plan.search(self)

    def outcome(self, found: Found[E], method: str) -> Outcome:
        plan, penalties, estimate = self.plan, self.penalties, found.estimate
        if self.reporter.writer is not None and self.reporter.steps[-1].risk != estimate.risk:
            self.record(estimate)  # a dashboard's last value is the answer
        fit = self.estimator.final_fit(estimate)
        shown = penalties.unpack(penalties.pack(estimate.strengths).to(penalties.dtype))
        result = Result(
            strength=penalties.public(shown),
            strength_by_name=penalties.by_name(shown),
            risk=estimate.risk,
            risk_error=estimate.risk_error,
            training_loss=fit.training_loss,
            terms=None,
            status=found.status if fit.converged and math.isfinite(estimate.risk) else Status.NOT_CONVERGED,
            history=tuple(self.reporter.steps),
            curve=found.curve,
            penalised=penalties.parameters,
            n=fit.n,
            method=method,
            path=plan.path,
            curvature=fit.curvature,
            score=plan.criterion or self.estimator.name,
            plan=str(plan),
        )
        return Outcome(fit.theta, estimate.strengths, result, lambda: self.estimator.terms(estimate))
