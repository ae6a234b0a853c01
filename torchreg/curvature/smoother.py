"""Ridge regression of several outputs in one basis, at any multiples c of its penalty.

With b = Z^T W y, the fit has coordinates b / (d + c s). Residuals are made in pieces, and never held whole.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.features import chunk_rows
from ..problem.least_squares import Origin
from ..problem.products import product
from .downdate import Batch, batches
from .leave_out import LEAST_REMAINDER
from .precision import LEAST_SHARE
from .spectrum import Basis, reciprocal

OUTPUTS_AT_ONCE = 256  # wide enough for a fast product


class Piece(NamedTuple):
    """`fitted` and `left_out` are residuals, as (rows, factors, outputs)."""

    rows: slice | Tensor
    factors: slice
    outputs: slice | Tensor  # among the smoother's own
    fitted: Tensor
    left_out: Tensor


class Smoother:
    """Factors are (G, 1), or (G, k) with one for each output."""

    def __init__(self, origin: Origin, basis: Basis, outputs: Tensor | None, dtype: torch.dtype, centred: bool) -> None:
        """`outputs` lists its own, if not all. Residuals are made in `dtype`.

        `centred` says that the features' means were taken off, which was an intercept's fit that each row must leave.
        """
        self.origin, self.basis, self.outputs, self.dtype = origin, basis, outputs, dtype
        self.own = slice(None) if outputs is None else outputs
        self.targets = origin.targets[:, self.own]
        self.count = self.targets.shape[1]
        self.parts = [slice(start, start + OUTPUTS_AT_ONCE) for start in range(0, self.count, OUTPUTS_AT_ONCE)]
        self.projected = _joined([self._project(self.targets[:, part]) for part in self.parts])
        self.means = self.targets.mean(0) if centred else None
        self.least_remainder = 1.0  # 1 - leverage, where it was a float32 difference

    def listed(self, part: slice | Tensor) -> slice | Tensor:
        """Some of its own outputs, by their places among all."""
        return part if self.outputs is None else self.outputs[part]

    def parameters(self, factors: Tensor, part: slice) -> Tensor:
        """(D, k), for one row of factors and one of `parts`."""
        basis, stiffness = self.basis, self.basis.penalty_curvature[:, None] * _columns(factors, part)
        inverse = reciprocal(basis.data_curvature[:, None] + stiffness)
        coordinates = inverse * self.projected[:, part]
        parameters = basis.parameters(coordinates)
        for _ in range(3 if basis.rounded else 0):  # each step gains the three digits or more that the basis has
            residuals = self.targets[:, part] - self.origin.design.features.times(parameters)
            pull = stiffness * coordinates
            if basis.complete:  # or the rounding of Z^T W Z would stay
                pull = self._project(torch.cat([chunk @ pull for _, chunk in basis.turned]))
            step = inverse * (self._project(residuals) - pull)
            change = basis.parameters(step)
            coordinates, parameters = coordinates + step, parameters + change
            if step.norm() <= LEAST_SHARE / 10 * coordinates.norm():
                break
        return parameters

    def pieces(self, factors: Tensor, held: Tensor | None = None) -> Iterator[Piece]:
        """`held` are other factors for the step that leaves a row out. With groups they must be one row."""
        if self.origin.problem.groups is not None:
            return self._without_groups(factors, factors if held is None else held)
        return self._without_rows(factors, held)

    def residuals(self, factors: Tensor, left_out: bool) -> Tensor:
        """(n, k), whole, for one row of factors."""
        whole = factors.new_empty(self.origin.problem.n, self.count)
        for rows, _, outputs, *both in self.pieces(factors):
            whole[rows[:, None] if isinstance(rows, Tensor) else rows, outputs] = both[left_out][:, 0].double()
        return whole

    def _without_rows(self, factors: Tensor, held: Tensor | None) -> Iterator[Piece]:
        basis, dtype, columns, width = self.basis, self.dtype, [], min(self.count, OUTPUTS_AT_ONCE)
        for part in self.parts:
            gain = self._gain(factors, part)
            steps = (gain * self.projected[:, None, part]).to(dtype).neg_()
            own, places = _columns(factors if held is None else held, part), None
            if own.shape[1] > 1:  # strengths from a grid repeat, and so do their leverages
                own, places = own.unique(return_inverse=True)
            gain = gain if held is None and places is None else self._gain(own.view(-1, 1), part)
            columns.append((part, gain.to(dtype), places, steps))
        together = min(len(factors), OUTPUTS_AT_ONCE // width)
        for rows, chunk in basis.chunks(together * width):
            chunk = chunk.to(dtype)
            loads = chunk.square().mul_(-basis.weights[rows, None].to(dtype))
            for part, gain, places, steps in columns:
                remainders, targets = _times(loads, gain), self.targets[rows, None, part].to(dtype)
                if rest := (not basis.complete) - (self.means is not None) / self.origin.problem.n:
                    remainders += rest
                    if dtype != torch.float64:
                        self.least_remainder = min(self.least_remainder, float(remainders.min()))
                means = None if self.means is None else self.means[part].to(dtype)
                remainders.clamp_(min=LEAST_REMAINDER)
                if places is not None:
                    remainders = remainders[..., 0].gather(1, places.view(1, -1).expand(len(chunk), -1))
                    remainders = remainders.view(len(chunk), *places.shape)
                remainders = remainders.expand(-1, len(factors), -1)
                for some in (slice(start, start + together) for start in range(0, len(factors), together)):
                    fitted = _times(chunk, steps[:, some])
                    fitted = fitted if basis.complete else fitted.add_(targets)
                    left_out = (fitted if means is None else fitted - means) / remainders[:, some]
                    if means is not None:  # no strength can fit them, so only their square counts
                        left_out = left_out.hypot(means).copysign_(left_out)
                    yield Piece(rows, some, part, fitted, left_out)

    def _without_groups(self, factors: Tensor, held: Tensor) -> Iterator[Piece]:
        """Each distinct `held` factor takes one factorization."""
        dtype, width = self.dtype, chunk_rows(self.origin.problem.n * len(factors), factors.device, least=32)
        for value in held.unique():
            outputs = (held[0] == value).expand(self.count).nonzero()[:, 0]
            for batch in self._batches:
                remove = batch.remover(self._gain(value.view(1, 1), slice(None))[:, 0, 0], dtype)
                turned, scales = batch.turned.flatten(0, 1).to(dtype), batch.scales.view(-1, 1, 1).to(dtype)
                for part in outputs.split(width):
                    fitted = _times(turned, (self._gain(factors, part) * -self.projected[:, None, part]).to(dtype))
                    if not self.basis.complete:
                        fitted.addcmul_(self.targets[batch.padded.view(-1, 1), part][:, None].to(dtype), scales)
                    both = fitted, remove(fitted.view(*batch.padded.shape, -1)).view_as(fitted)
                    yield Piece(batch.rows, slice(None), part, *(each.div_(scales)[batch.present] for each in both))

    @cached_property
    def _batches(self) -> list[Batch]:
        groups, turned = self.origin.problem.groups, torch.cat([chunk for _, chunk in self.basis.turned])
        assert groups is not None
        return [Batch(rows, turned, self.basis.weights, self.basis.complete) for rows in batches(groups)]

    def kept(self, factors: Tensor) -> Tensor:
        """(G, r): the share of each direction that the fit keeps, at a vector of factors."""
        data = self.basis.rough_curvature
        return reciprocal(data + factors[:, None] * self.basis.penalty_curvature) * data

    def noise(self, factors: Tensor) -> Tensor:
        """Each output's variance times w, at its own factor."""
        left = (self.origin.weights > 0).sum() - self.kept(factors).sum(1)
        return (self._residual_squares(factors) / left).clamp(min=1e-300)

    def _residual_squares(self, factors: Tensor | float) -> Tensor:
        """e^T W e, without a pass over the rows."""
        stiffness = self.basis.penalty_curvature[:, None] * factors
        inverse = reciprocal(self.basis.rough_curvature[:, None] + stiffness)
        if self.basis.complete:
            return (stiffness * inverse * self.projected).square_().sum(0)
        explained = (inverse * (1 + stiffness * inverse) * self.projected.square()).sum(0)
        return (self.squares - explained).maximum(1e-14 * self.squares)

    def unexplained(self) -> float:
        """The least share of an output's square that survives in its residuals, as float32 would form them."""
        squares, basis = self.squares, self.basis
        left = self._residual_squares(1e30 if basis.complete else 1 / basis.reach)
        in_range = squares.float().pow(3).log().isfinite()
        return float((left / squares * in_range).where(squares > 0, 1).min())

    @cached_property
    def squares(self) -> Tensor:
        """y^T W y."""
        return torch.cat([self.origin.weights @ self.targets[:, part].square() for part in self.parts])

    def _gain(self, factors: Tensor, part: slice | Tensor) -> Tensor:
        """(r, G, outputs): 1 / (d + c s), less 1 for a complete basis."""
        stiffness = self.basis.penalty_curvature[:, None, None] * _columns(factors, part)
        total = stiffness + self.basis.data_curvature[:, None, None]
        return stiffness.div_(total).neg_() if self.basis.complete else reciprocal(total)

    def _project(self, values: Tensor) -> Tensor:
        """Z^T W times an (n, k) matrix."""
        weighted = self.origin.weights[:, None] * values
        if self.basis.complete:
            return torch.cat([chunk for _, chunk in self.basis.turned]).T @ weighted
        return self.basis.coordinates(self.origin.design.features.transposed_times(weighted))


def _columns(factors: Tensor, part: slice | Tensor) -> Tensor:
    return factors[:, part] if factors.shape[1] > 1 else factors


def _times(rows: Tensor, stack: Tensor) -> Tensor:
    return product(rows, stack.flatten(1)).view(len(rows), *stack.shape[1:])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
