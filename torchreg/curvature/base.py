"""The two classes that a new curvature form implements."""

from enum import Enum, auto

from torch import Tensor

from ..problem.problem import Point
from ..regularizers.terms import Term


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

    def covariance_sum(self, index: Tensor) -> Tensor:
        """The sum of A^-1[row, row] over the rows of `index`."""
        return self.variances()[index].sum(0).diag()

    def span(self) -> tuple[float, float] | None:
        """The factors on the penalty between which the fit changes; None if `scan` is not offered."""
        return None

    def scan(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The score and its standard error at multiples of the penalty, with the loss's curvature frozen."""
        raise NotImplementedError


class Form:
    """Makes the `Curvature` at any point of one problem, and keeps what can serve the next."""

    cost: float  # multiplications in one factorization
    patience = 1  # refit steps that one factorization should serve
    exact = True  # False if it is only a preconditioner and cannot score
    rough = False  # True if its score leaves out the coupling of classes
    drifts = False  # True if its approximation depends on what it was asked before

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        raise NotImplementedError

    @property
    def costly(self) -> bool:
        """Whether arithmetic outweighs Python's overhead, so that precision beyond the noise costs time."""
        return self.cost > 3e6


class Reused(Form):
    """One factorization for every step, where the fit will barely move."""

    cost, patience = float("inf"), 30

    def __init__(self, curvature: Curvature) -> None:
        self.curvature = curvature

    def __call__(self, point: Point, term: Term, purpose: Purpose) -> Curvature:
        return self.curvature


def patience_for(cost: float, pass_entries: float) -> int:
    """Refit steps, each two memory-bound passes over the data, that take as long as one factorization."""
    steps = cost / (15 * pass_entries + 4e6)
    return 1 if steps < 1 else min(3 + int(steps), 30)
