"""Adding the same vector to every class's weights changes no softmax, so only the penalty bends that way."""

from torch import Tensor

from ..problem.designs import SharedDesign
from ..problem.families import Softmax
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm


def _class_rows(point: Point) -> Tensor | None:
    family = point.problem.losses.family
    if family.separable or not point.problem.map.affine or not isinstance(point.design, SharedDesign):
        return None
    # Smoothed and soft labels ignore the shift too, which shows in slopes that sum to zero.
    ignores = isinstance(family, Softmax) or point.gradient.sum(1).norm() < 1e-10 * point.gradient.norm()
    return point.design.index if ignores else None


def with_biases_pinned(matrix: Tensor, point: Point) -> Tensor:
    """Give curvature to the common shift of free biases, which spares an eigendecomposition."""
    if (rows := _class_rows(point)) is not None:
        last = rows[:, -1]
        block = matrix[last[:, None], last]
        is_flat = block.sum().abs() < 1e-10 * block.trace()
        matrix[last[:, None], last] += is_flat * block.diagonal().min()
    return matrix


def shift_inverse(point: Point, term: PenaltyTerm) -> Tensor | None:
    """The inverse Hessian of the classes' mean weights, a diagonal, if the penalty treats all classes alike.

    A preconditioner that ignores the coupling of classes credits the mean with the data's curvature, and crawls
    along it.
    """
    if _class_rows(point) is None or not term.quadratic:
        return None
    hessian, design = term.hessian(point.theta), point.design
    assert isinstance(design, SharedDesign)
    penalty = design.gather(hessian.base)
    if hessian.couplings or not penalty[1:].equal(penalty[:-1]):
        return None
    return penalty[0].reciprocal().where(penalty[0] > 0, 0).to(point.outputs.dtype)
