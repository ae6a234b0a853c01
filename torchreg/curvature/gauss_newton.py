"""Gauss-Newton in the dual, for any model with more parameters than outputs: the Jacobian's rows are the features."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..cost import FITS, Cost
from ..problem.features import Dense
from ..problem.general import ModelDesign
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, newton_work, patience_for
from .dual import Dual, RowGram
from .leave_out import example_shifts, group_shifts, scalar_shifts


class GaussNewtonDualForm(Form):
    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        design, side = point.design, point.outputs.numel()
        if not isinstance(design, ModelDesign) or side > design.size or term.reads_data or term.dense or point.is_flat:
            return
        penalty = term.hessian(point.theta)
        if penalty.couplings or int((penalty.base <= 0).sum()) > side / 2:
            return
        form = cls()
        form.work = design.jacobian_work + side * design.entries / 2 + side**3 / 3
        form.patience = patience_for(form.work, point)
        whole = side > point.problem.n or point.problem.groups is not None  # such scores need an eigenbasis
        scores = FITS * (form.work + (5 if whole else 0.5) * side**3)
        form.cost = Cost(8 * (12 * side**2 + 5 * design.entries), newton_work(form.work, point), scores=scores)
        yield form

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        return GaussNewtonDual(point, term)


class GaussNewtonDual(Curvature):
    name = "n x n dual, Gauss-Newton"

    def __init__(self, point: Point, term: PenaltyTerm) -> None:
        assert isinstance(point.design, ModelDesign)
        self.point, jacobian, weights = point, point.design.jacobian, point.hessian
        self.unturn: Tensor | None = None
        if weights.ndim == 3:  # turn each example's outputs to those that do not interact
            weights, self.unturn = torch.linalg.eigh(weights)
            jacobian = self.unturn.mT @ jacobian
        self.weights, features = weights.clamp(min=0), Dense.of(jacobian.flatten(0, 1))
        self.block = Dual(RowGram(features))(self.weights.flatten(), term.hessian(point.theta).base, Purpose.SCORE)

    def solve(self, vector: Tensor) -> Tensor:
        return self.block.solve(vector[:, None])[:, 0]

    def shifts(self) -> Tensor:
        gradient, groups, weights = self.point.gradient, self.point.problem.groups, self.weights
        if gradient.shape[1] == 1 and groups is None:
            return scalar_shifts(self.block.leverage()[:, None], gradient, weights)
        if self.unturn is not None:
            gradient = (gradient[:, None] @ self.unturn)[:, 0]
        whitened = self.block.whitened().unflatten(0, gradient.shape)
        if groups is None:
            shifts = example_shifts(whitened @ whitened.mT, gradient, weights)
        else:
            shifts = group_shifts(whitened, gradient, weights, groups)
        return shifts if self.unturn is None else (self.unturn @ shifts[:, :, None])[:, :, 0]

    def variances(self) -> Tensor:
        return self.block.variances()
