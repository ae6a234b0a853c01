"""What every method hands back to the wrapper."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..report import Reporter
from ..result import CurvePoint, Result, Status, Terms


@dataclass(frozen=True)
class Outcome:
    """`theta` is in the model's own coordinates."""

    theta: Tensor
    strengths: Strengths
    result: Result
    terms: Callable[[], Terms | None] | None = None  # they cost two scores, which a discarded fit need not pay

    def with_terms(self) -> "Outcome":
        result = self.result if self.terms is None else replace(self.result, terms=self.terms())
        return Outcome(self.theta, self.strengths, result)


def outcome(
    point: Point,
    penalties: Penalties,
    strengths: Strengths,
    reporter: Reporter,
    *,
    risk: float,
    risk_error: float,
    terms: Terms | None,
    status: Status,
    curve: tuple[CurvePoint, ...],
    method: str,
    curvature: str,
    score: str,
    plugin_strength: Tensor | None = None,
) -> Outcome:
    problem = point.problem
    shown = [strength.to(penalties.dtype) for strength in strengths]
    result = Result(
        strength=penalties.public(shown),
        strength_by_name=penalties.by_name(shown),
        risk=risk,
        risk_error=risk_error,
        training_loss=float(point.values.mean()),
        terms=terms,
        status=status,
        history=tuple(reporter.steps),
        curve=curve,
        penalised=penalties.parameters,
        n=problem.n,
        method=method,
        path="affine" if problem.map.affine else "general",
        curvature=curvature,
        score=score,
        plugin_strength=plugin_strength,
    )
    return Outcome(problem.map.to_model(point.theta), strengths, result)
