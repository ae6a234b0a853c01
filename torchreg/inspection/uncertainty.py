"""Leverage and standard errors, from the penalised Hessian A at the fit.

The outputs at x have the covariance dispersion * J(x) A^-1 J(x)^T: that of the posterior, when the penalty is read as a
prior. Unlike the variance over refits, it also allows for the bias that the penalty brings.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..curvature.base import Purpose
from ..curvature.choose import offered_forms
from ..curvature.coupled import Coupled
from ..curvature.outputs import Outputs
from ..curvature.tasks import Tasks
from ..data.examples import Examples
from ..errors import InputError, MemoryLimitError
from ..problem.affine import AffineMap
from ..problem.constants import WithConstants
from ..problem.designs import HeadDesign
from ..problem.families import Logistic, Poisson, Softmax
from ..problem.general import GeneralMap
from ..problem.head import Head, find_head
from ..problem.links import Link
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm


class Uncertainty:
    def __init__(self, point: Point, left_out: Point, term: PenaltyTerm, examples: Examples, limit: int) -> None:
        if point.problem.losses.family.couples:
            raise InputError(
                "A loss that couples the examples gives left-out outputs, but no leverage or standard errors."
            )
        forms = [form for form in offered_forms(point, term, limit) if form.exact]
        if not forms:
            raise MemoryLimitError(
                f"Leverage and standard errors need the Hessian of {len(point.theta):,} parameters, which is past the "
                "memory limit. Raise memory_limit=, or use fewer features."
            )
        form = min(forms, key=lambda form: (form.rough, form.work))
        self.point, self.left_out, self.examples = point, left_out, examples
        self.curvature = form(point, term, Purpose.SCORE)

    @cached_property
    def leverage(self) -> Tensor:
        """tr(J_i A^-1 J_i^T W_i)."""
        curvature = self.curvature
        if isinstance(curvature, Outputs):
            return (torch.stack([block.leverage() for block in curvature.blocks], 1) * curvature.weights).sum(1)
        if isinstance(curvature, Tasks):
            return (curvature.design.row_leverage(curvature.covariances) * self.point.curvature).sum(1)
        assert isinstance(curvature, Coupled)
        kernels, hessian = self.point.design.kernels(curvature.factor.root), curvature.hessian
        return (kernels * (hessian if hessian.ndim == 3 else hessian.diag_embed())).sum((1, 2))

    def standard_errors(self, batch: Batch, link: Link) -> Tensor:
        """(rows, K), of the outputs as the model gives them."""
        jacobian = self._jacobian(batch, link)
        if isinstance(self.point.problem.losses.family, Softmax):  # only differences of logits have a meaning
            jacobian = jacobian - jacobian.mean(1, keepdim=True)
        rows = jacobian.flatten(0, 1).T
        solved = self._solve(rows)
        variances = (rows * solved).sum(0).view(jacobian.shape[:2]) * self._dispersion
        errors = (variances + self._between_rows(solved).view_as(variances)).clamp(min=0).sqrt()
        return errors * self._link_slope(batch, link)

    @cached_property
    def _dispersion(self) -> Tensor | float:
        """1 for a likelihood. Otherwise Pearson's estimate, which is 2 RSS / (n - effective parameters) for MSE."""
        point, losses = self.point, self.point.problem.losses
        if isinstance(losses.family, Logistic | Poisson | Softmax) or losses.family.constants:
            return 1.0
        weights = torch.ones_like(point.values) if losses.weights is None else losses.weights
        slopes, curvatures = (
            part[weights > 0] / weights[weights > 0, None] for part in (point.gradient, point.curvature)
        )
        freedom = (len(slopes) - self.leverage.sum() / slopes.shape[1]).clamp(min=1e-12)
        return weights[weights > 0] @ slopes.square() / curvatures.mean(0) / freedom

    def _between_rows(self, solved: Tensor) -> Tensor:
        """What the covariances within groups add to a variance, from the left-out slopes of their rows."""
        groups = self.left_out.problem.groups
        alone = solved.new_zeros(solved.shape[1])
        if groups is None:
            return alone
        together = solved.new_zeros(int(groups.max()) + 1, solved.shape[1])
        for rows, chunk in self.point.design.rotated(solved):
            pulls = (self.left_out.gradient[rows, :, None] * chunk).sum(1)
            together.index_add_(0, groups[rows], pulls)
            alone += pulls.square().sum(0)
        return (together.square().sum(0) - alone).clamp(min=0)

    def _solve(self, right: Tensor) -> Tensor:
        curvature = self.curvature
        if isinstance(curvature, Coupled):
            return curvature.factor.solve(right)
        if not isinstance(curvature, Outputs):
            return torch.stack([curvature.solve(column) for column in right.T], 1)
        solved = torch.zeros_like(right)
        for output, index in enumerate(curvature.design.index):
            used = right[index].any(0).nonzero()[:, 0]
            block = curvature.blocks[output % len(curvature.blocks)]
            solved[index[:, None], used] = block.solve(right[index[:, None], used])
        return solved

    def _jacobian(self, batch: Batch, link: Link) -> Tensor:
        """(rows, K, p), in the coordinates of the fit."""
        layout, output_map = self.examples.layout, self.point.problem.map
        output_map = output_map.inner if isinstance(output_map, WithConstants) else output_map
        if head := find_head(layout, self.examples.sample, link):
            jacobian = _head_jacobian(head, batch)
        else:
            jacobian = torch.cat([chunk for _, chunk in GeneralMap(layout, batch, link).jacobians(self._theta)])
        if isinstance(output_map, AffineMap) and output_map.centre is not None:
            assert isinstance(output_map.jacobian, HeadDesign)
            index = output_map.jacobian.index
            jacobian[:, :, index[:, :-1]] -= jacobian[:, :, index[:, -1:]] * output_map.centre
        return jacobian

    def _link_slope(self, batch: Batch, link: Link) -> Tensor | float:
        """A probability's standard error is its logit's times the sigmoid's slope; a rate's likewise."""
        if link.natural is Link().natural:
            return 1.0
        with torch.enable_grad():
            natural = GeneralMap(self.examples.layout, batch, link).outputs(self._theta).requires_grad_()
            return torch.autograd.grad(link.inverse(natural).sum(), natural)[0]

    @property
    def _theta(self) -> Tensor:
        return self.point.problem.map.to_model(self.point.theta)


def _head_jacobian(head: Head, batch: Batch) -> Tensor:
    features, tasks, _ = next(head.inputs(iter([batch]), batch.size))[1]
    features = features.to_dense().double()
    features = nn.functional.pad(features, (0, 1), value=1.0) if head.has_bias else features
    index = head.index[None] if tasks is None else head.index[tasks.long(), None]
    index = index.expand(len(features), -1, -1)
    jacobian = features.new_zeros(*index.shape[:2], head.layout.size)
    return jacobian.scatter_(2, index, features[:, None].expand_as(index))
