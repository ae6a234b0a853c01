"""The whole p x p matrix: any model, loss and penalty, while p is small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..cost import FITS, READ, STEP, Cost, resident
from ..problem.families import Autodiff
from ..problem.general import ModelDesign
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, newton_work, patience_for
from .factor import Factor
from .leave_out import example_shifts, group_shifts
from .softmax import with_biases_pinned


class CoupledForm(Form):
    """The exact Hessian where that is positive semi-definite, else Gauss-Newton."""

    def __init__(self, patience: int = 1) -> None:
        self.patience, self._takes_model_curvature = patience, True
        self._hessian: Tensor | None = None
        self._gram: Tensor | None = None

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        problem, (n, count), size = point.problem, point.outputs.shape, len(point.theta)
        design, jacobian, products = point.design, 0.0, n * size**2
        if isinstance(design, ModelDesign):
            jacobian, products = design.jacobian_work, design.entries * size // 2
        work = jacobian + products + size**3 / 3
        stored = size * (n * count if problem.groups is not None else n if term.reads_data else 0)
        interacting = 0 if problem.losses.family.separable else n * count**2
        form = cls(patience_for(work, point))
        form.work = work - jacobian
        scores = FITS * (2 * work + 2 * size**3 / 3 + n * count**3 * READ)
        scores += 2 * newton_work(work, point)  # it has no scan, so the curve takes two fits more
        form.cost = Cost(resident(9, size**2) + 24 * (stored + interacting), newton_work(work, point), scores=scores)
        # The rest of the Hessian takes a pass for each parameter, which is paid if a refit costs more.
        form._takes_model_curvature = size * (design.work - STEP) <= form.cost.fit
        yield form

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        penalty = term.hessian(point.theta)
        hessian = point.hessian
        reusable = point.problem.map.affine and self._hessian is not None and self._hessian.equal(hessian)
        if self._gram is None or not reusable:
            self._hessian, self._gram = hessian, point.design.gram(hessian)
        matrix = with_biases_pinned(penalty.added_to(self._gram), point)
        flat = point.is_flat
        wanted = flat or (purpose is not Purpose.STEP and self._takes_model_curvature)
        model_curvature = point.problem.map.model_curvature(point.theta, point.gradient) if wanted else None
        if model_curvature is not None:
            factor = Factor(matrix + model_curvature)
            if flat or not factor.indefinite:
                return Coupled(factor, point, hessian, term, "exact Hessian")
        factor = Factor(matrix)
        name = "exact Hessian" if point.problem.map.affine else "Gauss-Newton"
        if hessian.ndim == 3 and isinstance(point.problem.losses.family, Autodiff) and factor.indefinite:
            values, vectors = torch.linalg.eigh(hessian)
            hessian = (vectors * values.clamp(min=0)[:, None]) @ vectors.mT
            factor, name = Factor(penalty.added_to(point.design.gram(hessian))), "Gauss-Newton"
        return Coupled(factor, point, hessian, term, name)


class Coupled(Curvature):
    def __init__(self, factor: Factor, point: Point, hessian: Tensor, term: PenaltyTerm, name: str) -> None:
        self.factor, self.point, self.hessian, self.term = factor, point, hessian, term
        self.name = f"p x p, {name}"

    def solve(self, vector: Tensor) -> Tensor:
        return self.factor.solve(vector[:, None])[:, 0]

    def shifts(self) -> Tensor:
        point, root = self.point, self.factor.root
        if point.problem.groups is not None:
            whitened = torch.cat([chunk for _, chunk in point.design.rotated(root)])
            return group_shifts(whitened, point.gradient, self.hessian, point.problem.groups)
        push: Tensor | float = 0.0
        if self.term.reads_data:
            push = point.design.apply_each(self.term.example_gradients(point.theta) @ (root @ root.T))
        return example_shifts(point.design.kernels(root), point.gradient, self.hessian, push)

    def variances(self) -> Tensor:
        return self.factor.root.square().sum(1)

    def covariance_sum(self, index: Tensor, directions: Tensor | None = None) -> Tensor:
        rows = self.factor.root[index.T].flatten(1)
        rows = rows if directions is None else directions.T @ rows
        return rows @ rows.T
