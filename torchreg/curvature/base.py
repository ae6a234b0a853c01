"""The two classes that a new curvature form implements."""

import math
from collections.abc import Iterable
from enum import Enum, auto

from torch import Tensor

from ..cost import READ, STEP, Cost
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm

MOST_PATIENCE, NON_LINEAR_PATIENCE = 30, 20


class Purpose(Enum):
    STEP = auto()  # to precondition a refit, so an earlier or rougher matrix will do
    SCORE = auto()
    SCAN = auto()  # to score, and to predict the score at other strengths


class Curvature:
    """A, factorized at one point and one penalty."""

    name: str

    def solve(self, vector: Tensor) -> Tensor:
        """A^-1 v."""
        raise NotImplementedError

    def shifts(self) -> Tensor:
        """(n, K): how one Newton step moves each example's outputs when it, or its group, is left out."""
        raise NotImplementedError

    def variances(self) -> Tensor:
        """The diagonal of A^-1."""
        raise NotImplementedError

    def covariance_sum(self, index: Tensor, directions: Tensor | None = None) -> Tensor:
        """S, the sum of A^-1[row, row] over the rows of `index`; or U^T S U for these `directions` U."""
        variances = self.variances()[index].sum(0)
        return variances.diag() if directions is None else directions.T * variances @ directions

    def span(self) -> tuple[float, float] | None:
        """The factors on the penalty between which the fit changes; None if `scan` is not offered."""
        return None

    def scan(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The score and its standard error at multiples of the penalty, with the loss's curvature frozen."""
        raise NotImplementedError


class Form:
    """Makes the `Curvature` at any point of one problem, and keeps what can serve the next."""

    cost: Cost
    work = math.inf  # of one factorization
    patience = 1  # refit steps that one factorization should serve
    exact = True  # False if it is only a preconditioner and cannot score
    rough = False  # True if it leaves out the coupling of classes
    drifts = False  # True if its approximation depends on what it was asked before

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterable["Form"]:
        """The forms of this kind that suit the problem, each with its `cost`. Nothing large is made yet."""
        raise NotImplementedError

    def begin(self) -> None:
        """Called once it has been chosen."""

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        raise NotImplementedError

    @property
    def fitter(self) -> str:
        return "Newton's method" if self.exact else "preconditioned L-BFGS"

    @property
    def costly(self) -> bool:
        """Whether arithmetic outweighs Python's overhead, so that precision beyond the noise costs time."""
        return self.work > STEP


class Reused(Form):
    """One factorization for every step, where the fit will barely move."""

    patience = MOST_PATIENCE

    def __init__(self, curvature: Curvature) -> None:
        self.curvature = curvature

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        return self.curvature


def step_work(point: Point) -> float:
    """One refit step: J and its transpose, the loss, and L-BFGS's sums over the parameters."""
    return STEP + point.design.work + READ * (10 * point.outputs.numel() + 25 * len(point.theta))


def patience_for(work: float, point: Point) -> int:
    """Refit steps that take as long as one factorization."""
    steps = work / step_work(point)
    if point.problem.losses.family.couples:  # the matrix only resembles the Hessian, which remembered steps mend
        steps += 10
    if not point.problem.map.affine:  # L-BFGS learns what Gauss-Newton leaves out, and a renewal forgets it
        return NON_LINEAR_PATIENCE
    return 1 if steps < 1 else min(3 + int(steps), MOST_PATIENCE)


def newton_work(work: float, point: Point) -> float:
    """A refit with exact factorizations of this work. Dear ones are renewed less often."""
    step = step_work(point)
    if not point.problem.map.affine:
        return 2 * (work + NON_LINEAR_PATIENCE * step)
    return work + 2 * step if point.is_quadratic else min(4 * (work + step), 1.5 * work + 12 * step)
