"""Quadratic penalties."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..tensors import as_tensor, check_finite
from ..wrapped.layout import Layout, unwrap
from .base import Penalty, Posterior, Regularizer
from .evidence import group_strengths
from .grouping import Per, group
from .hessian import Coupling, PenaltyHessian
from .patterns import Patterns, selected
from .terms import PenaltyTerm, Quadratic


class L2(Regularizer):
    """r = |w - center|^2 / 2, or (w - center)^T matrix (w - center) / 2.

    Args:
        params: Name patterns of the parameters to penalise; all by default.
        exclude: Name patterns to exempt as well as the biases. `exclude=()` exempts nothing.
        per: "model" for one strength; "layer", "feature" or "output" for one each; a dict from group names
            to name patterns or feature columns; or a sequence with one group label per feature.
        center: What to shrink towards: a module or a dict of tensors by name, or one tensor for a
            single penalised parameter. It is copied here, so it may be the model itself.
        matrix: A positive semi-definite matrix over the last dimension of each penalised parameter, or over
            all its entries.
    """

    def __init__(
        self,
        params: Patterns | None = None,
        exclude: Patterns | None = None,
        per: Per = "model",
        center: Any = None,
        matrix: Any = None,
    ) -> None:
        self.params, self.exclude, self.per = params, exclude, per
        if isinstance(center, nn.Module):
            center = dict(unwrap(center).named_parameters())
        if isinstance(center, Mapping):
            center = {name: as_tensor(value).clone() for name, value in center.items()}
        elif center is not None:
            center = as_tensor(center).clone()
        check_finite(center, "center")
        self.center: dict[str, Tensor] | Tensor | None = center
        self.matrix = None if matrix is None else positive_semidefinite(matrix, "The penalty matrix")
        if matrix is not None and not (isinstance(per, str) and per in ("model", "layer", "output")):
            raise InputError('A penalty matrix couples the features, so per= must be "model", "layer" or "output".')

    def bind(self, layout: Layout) -> list[Penalty]:
        return [L2Penalty(self, layout)]


class L2Penalty(Penalty):
    name = "l2"

    def __init__(self, spec: L2, layout: Layout) -> None:
        shared = isinstance(spec.per, str) and spec.per == "model"
        super().__init__(layout, selected(layout, spec.params, spec.exclude, shared))
        self.labels, self.ids = group(layout, self.parameters, spec.per)
        self.shape = (len(self.labels),) if self.labels else ()
        self.centers = {name: self._center(spec.center, name) for name in self.parameters if spec.center is not None}
        self.matrix = None if spec.matrix is None else spec.matrix.to(layout.device, layout.wide)
        for name in self.parameters if self.matrix is not None else ():
            shape = layout.shapes[name]
            allowed = {shape[-1]} if spec.per == "output" else {shape[-1], shape.numel()}
            if spec.matrix is not None and len(spec.matrix) not in allowed:
                raise InputError(f"The penalty matrix has {len(spec.matrix)} rows, but {name} is {tuple(shape)}.")

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        total: Any = 0
        for name in self.parameters:
            offset = parameters[name] - self.centers[name].to(parameters[name]) if self.centers else parameters[name]
            pulled = offset
            if self.matrix is not None:
                pulled = (offset.reshape(-1, len(self.matrix)) @ self.matrix.to(offset)).view(offset.shape)
            if self.labels and self.ids[name].numel() > 1:
                total = total + (strength[self.ids[name]] * offset * pulled).sum()
            else:
                factor = strength[self.ids[name]].sum() if self.labels else strength
                total = total + factor * offset.reshape(-1).dot(pulled.reshape(-1))
        return total / 2

    def term(self, strength: Tensor) -> PenaltyTerm:
        weights = strength[self.group_of] * self.mask if self.labels else strength * self.mask
        if self.matrix is None:
            return Quadratic(PenaltyHessian(weights), self.center)
        positions = self.layout.positions()
        indices = [positions[name].reshape(-1, len(self.matrix)) for name in self.parameters]
        if self.labels:
            indices = [row[None] for index in indices for row in index]
        couplings = tuple(Coupling(index, weights[index[0, 0]] * self.matrix) for index in indices)
        return Quadratic(PenaltyHessian(torch.zeros_like(weights), couplings), self.center)

    def reshaped(self, strength: Tensor, posterior: Posterior) -> Tensor:
        if len(self.labels) < 2:
            return strength

        def by_group(values: Tensor) -> Tensor:
            return torch.zeros_like(strength).index_add_(0, self.group_of, values * self.mask)

        unit = self.term(self.unit())
        offset = posterior.theta if self.center is None else posterior.theta - self.center
        squares = by_group(offset * unit.gradient(posterior.theta) / posterior.dispersion)
        if self.matrix is None:
            sizes, spread = by_group(self.mask), by_group(posterior.variances())
        else:
            sizes = by_group(self.mask) * torch.linalg.matrix_rank(self.matrix, hermitian=True) / len(self.matrix)
            spread = torch.zeros_like(strength)
            for index, matrix in unit.hessian(offset).couplings:
                spread[self.group_of[index[0, 0]]] += (posterior.covariance_sum(index) * matrix).sum()
        return group_strengths(strength, sizes, sizes - strength * spread, squares)

    @cached_property
    def mask(self) -> Tensor:
        return self._flat(dict.fromkeys(self.parameters, 1.0))

    @cached_property
    def group_of(self) -> Tensor:
        """For each flat parameter, the position of its strength; 0 where `mask` is 0."""
        return self._flat(self.ids).long()

    @cached_property
    def center(self) -> Tensor | None:
        return self._flat(self.centers) if self.centers else None

    def _flat(self, values: Mapping[str, Any]) -> Tensor:
        flat = torch.zeros(self.layout.size, dtype=self.layout.wide, device=self.layout.device)
        views = self.layout.unflatten(flat)
        for name, value in values.items():
            views[name][...] = value
        return flat

    def _center(self, center: Any, name: str) -> Tensor:
        if isinstance(center, dict) and name not in center:
            raise InputError(f"center has no value for {name}. Add one, or exempt that parameter with exclude=.")
        value = center[name] if isinstance(center, dict) else center
        try:
            return value.to(self.layout.device, self.layout.wide).expand(self.layout.shapes[name])
        except RuntimeError as error:
            shapes = f"{tuple(value.shape)}, but the parameter is {tuple(self.layout.shapes[name])}"
            raise InputError(f"The center of {name} has shape {shapes}.") from error


def positive_semidefinite(values: Any, what: str) -> Tensor:
    matrix = as_tensor(values).to_dense()
    rounding = 10 * torch.finfo(matrix.dtype if matrix.is_floating_point() else torch.float64).eps
    matrix = matrix.double()
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or not matrix.isfinite().all():
        raise InputError(f"{what} must be square and finite; got shape {tuple(matrix.shape)}.")
    tolerance = max(rounding, 1e-10) * len(matrix) * matrix.abs().max().clamp(min=1e-300)
    lifted = matrix + tolerance * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    if (matrix - matrix.T).abs().max() > tolerance or torch.linalg.cholesky_ex(lifted).info:
        raise InputError(f"{what} must be symmetric and positive semi-definite.")
    return (matrix + matrix.T) / 2
