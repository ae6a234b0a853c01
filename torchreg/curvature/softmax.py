"""Adding the same vector to every class's weights changes no softmax, so only the penalty bends that way."""

from collections.abc import Callable

from torch import Tensor

from ..problem.designs import SharedDesign
from ..problem.families import Softmax
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm

Solve = Callable[[Tensor], Tensor]


def _class_rows(point: Point) -> Tensor | None:
    is_softmax = isinstance(point.problem.losses.family, Softmax) and point.problem.map.affine
    return point.design.index if is_softmax and isinstance(point.design, SharedDesign) else None


def with_biases_pinned(matrix: Tensor, point: Point) -> Tensor:
    """Give curvature to the common shift of free biases, which spares an eigendecomposition."""
    if (rows := _class_rows(point)) is not None:
        last = rows[:, -1]
        block = matrix[last[:, None], last]
        is_flat = block.sum().abs() < 1e-10 * block.trace()
        matrix[last[:, None], last] += is_flat * block.diagonal().min()
    return matrix


def with_exact_shift(solve: Solve, point: Point, term: PenaltyTerm) -> Solve:
    """Solve the classes' mean apart from their differences, if the penalty treats all classes alike.

    A form that ignores the coupling of classes credits the mean with the data's curvature, and crawls along it.
    """
    rows = _class_rows(point)
    if rows is None or not term.quadratic or rows.numel() != len(point.theta):
        return solve
    hessian, design = term.hessian(point.theta), point.design
    penalty = hessian.base[rows]
    if hessian.couplings or not (penalty == penalty[0]).all():
        return solve
    assert isinstance(design, SharedDesign)
    inverse = penalty[0].reciprocal().where(penalty[0] > 0, 0)

    def separately(vector: Tensor) -> Tensor:
        mean = vector[rows].mean(0)
        differences = solve(design.scatter(vector[rows] - mean))[rows]
        return design.scatter(differences - differences.mean(0) + inverse * mean)

    return separately
