"""A K x K matrix of strengths over a weight with one row per task.

A search holds it factored, as the (K, 1 + rank) tensor `level` [1 | B] for the matrix `level` (Id - B B^T).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError
from ..wrapped.layout import Layout
from .base import Penalty, Posterior, Regularizer
from .evidence import GroupEvidence
from .hessian import LEAST_GAP, Coupling, Factored, PenaltyHessian
from .patterns import Patterns, matching
from .terms import PenaltyTerm, Quadratic

WIDEST_RATIO = 1e3  # times K, between the matrix's eigenvalues; float32 could not store a wider one
ROWS_AT_ONCE = 128
DENSE_SIZE, SHARED_SIZE = 1500, 600  # parameters up to which any rank is affordable; rank x features beyond


@dataclass(frozen=True)
class TaskAffinity(Regularizer):
    """r = tr(W^T strength W) / 2, for a (tasks, features) weight W and a positive semi-definite strength.

    A negative entry draws two tasks together. The tasks' intercepts shrink towards their own mean, with a
    separate strength named "intercepts", since a small task may hold one class only.

    Args:
        params: A name pattern of the weight. By default that of the model's `MultiTaskLinear`, or its only matrix.
    """

    params: Patterns | None = None

    def bind(self, layout: Layout) -> list[Penalty]:
        names = list(layout.trained) if self.params is None else matching(layout, self.params)
        weights = [name for name in names if len(layout.shapes[name]) == 2]
        heads = [name for name in weights if hasattr(layout.model.get_submodule(name.rpartition(".")[0]), "tasks")]
        if len(heads or weights) != 1:
            raise InputError(
                f"TaskAffinity needs one trained weight with a row per task, but found {heads or weights}. "
                "Name it with params=."
            )
        weight = (heads or weights)[0]
        module, dot, _ = weight.rpartition(".")
        bias, tasks = f"{module}{dot}bias", layout.shapes[weight][0]
        has_intercepts = tasks > 1 and layout.shapes.get(bias) == (tasks,)
        return [TaskMatrix(layout, weight)] + ([TaskIntercepts(layout, bias)] if has_intercepts else [])


def most_directions(tasks: int, features: int) -> int:
    """That can get a strength of their own: the mean over tasks, and contrasts between them."""
    affordable = tasks if tasks * features <= DENSE_SIZE else max(3, SHARED_SIZE // features)
    return min(affordable, tasks - 1, features)


def _coupled(layout: Layout, coupling: Coupling) -> PenaltyTerm:
    return Quadratic(PenaltyHessian(coupling.index.new_zeros(layout.size, dtype=layout.wide), (coupling,)))


def _mean(layout: Layout, tasks: int) -> Tensor:
    """(K, 1): the unit vector along which all tasks move together."""
    return torch.full((tasks, 1), tasks**-0.5, dtype=layout.wide, device=layout.device)


class TaskMatrix(Penalty):
    name = "tasks"

    def __init__(self, layout: Layout, weight: str) -> None:
        super().__init__(layout, (weight,))
        self.index = layout.positions()[weight].T
        self.shape = (self.index.shape[1],) * 2

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        weight = parameters[self.parameters[0]].to(strength.dtype).T
        # The terms nearly cancel where tasks are alike, which half precision would not survive.
        with torch.autocast(weight.device.type, enabled=False):
            return (weight * self._coupling(strength).times(weight)).sum() / 2

    def unit(self) -> Tensor:
        return torch.ones(self.shape[0], 1, dtype=self.layout.wide, device=self.layout.device)

    def dense(self, strength: Tensor, out: Tensor | None = None) -> Tensor:
        if not isinstance(coupling := self._coupling(strength), Factored):
            return super().dense(strength, out)
        out = strength.new_empty(self.shape) if out is None else out
        for rows, part in zip(out.split(ROWS_AT_ONCE), coupling.directions.split(ROWS_AT_ONCE), strict=True):
            rows.copy_((part @ coupling.directions.T).mul_(-coupling.level))
        out.diagonal().copy_(coupling.diagonal())
        return out

    def sizes(self, strength: Tensor) -> Tensor:
        return self._coupling(strength).diagonal().clone()

    def term(self, strength: Tensor) -> PenaltyTerm:
        return _coupled(self.layout, self._coupling(strength))

    def _coupling(self, strength: Tensor) -> Coupling:
        if strength.shape == self.shape:
            return Coupling(self.index, strength)
        level = strength[0, 0]
        return Factored(self.index, level, strength[:, 1:] / level.where(level > 0, 1))

    def reshaped(self, strength: Tensor, posterior: Posterior) -> Tensor:
        """One strength for the tasks' mean and one for all contrasts between tasks."""
        return self._updated(strength, posterior, 1, step=0.6)

    def refined(self, strength: Tensor, posterior: Posterior) -> Tensor:
        """Each contrast that stands out from the noise gets its own strength too.

        This is done once: a contrast that has been favoured would stand out again.
        """
        return self._updated(strength, posterior, most_directions(*self.index.T.shape), step=1.0)

    def _updated(self, strength: Tensor, posterior: Posterior, most: int, step: float) -> Tensor:
        """The groups are `most` directions among the tasks, and last all the others together."""
        features, tasks = self.index.shape
        if tasks == 1:
            return strength
        weights = posterior.theta[self.index] / posterior.dispersion[self.index].mean().sqrt()
        basis, coupling = _mean(self.layout, tasks), self._coupling(strength)
        if most > 1:  # the contrasts by falling size; QR keeps those of size zero off the mean
            contrasts = torch.linalg.svd(weights - weights.mean(1, keepdim=True), full_matrices=False).Vh[: most - 1]
            basis = torch.linalg.qr(torch.cat([basis, contrasts.T], 1)).Q

        def with_rest(along: Tensor, total: Tensor) -> Tensor:
            return torch.cat([along, (total - along.sum())[None]])

        counts = with_rest(basis.new_ones(most), basis.new_tensor(tasks))
        now = with_rest((coupling.times(basis.T) * basis.T).sum(1), coupling.diagonal().sum()) / counts
        spread = posterior.covariance_sum(self.index, basis).diagonal()
        freedom = features * counts - now * with_rest(spread, posterior.variances()[self.index].sum())
        along = weights @ basis
        squares = torch.cat([along.square().sum(0), (weights - along @ basis.T).square().sum()[None]])
        groups = GroupEvidence(now, features * counts, freedom, squares)
        variances = _spiked_variances(groups, tasks) ** step / now ** (1 - step)
        relief = 1 - variances[-1] / variances[:-1]
        directions = (basis * relief.clamp(min=0).sqrt())[:, relief > LEAST_GAP]
        if 1 + directions.shape[1] == tasks:  # a square tensor is read as the matrix itself
            return Factored(self.index, 1 / variances[-1], directions).matrix
        return torch.cat([self.unit(), directions], 1) / variances[-1]


def _spiked_variances(groups: GroupEvidence, tasks: int) -> Tensor:
    """Prior variances along the mean, the largest contrasts, and all the rest.

    The contrasts were chosen to look large. With c = contrasts / features, noise alone reaches (1 + sqrt c)^2
    times its level (Marchenko-Pastur). Above that edge, the excess is cut to what the true direction and
    its overlap with the sample's account for.
    """
    signal, precision, most = groups.signal, groups.precision, len(groups.signal) - 1
    # Collinear features count for less than their number, but for more than their degrees of freedom.
    ratio = (tasks - 1) / math.sqrt(float(groups.sizes[0] * (groups.freedom[1:].sum() / (tasks - 1)).clamp(min=1e-3)))
    edge = (1 + math.sqrt(ratio)) ** 2
    place = torch.arange(most + 1, device=signal.device)
    standing = place < min(2, most)  # the largest contrast must not raise the level that it is judged by
    for _ in range(3):
        level = groups.pooled_variance(~standing)
        observed = signal / (1 + precision * level)
        standing = (place == 0) | ((observed > edge) & (place < most))
    middle = observed + 1 - ratio
    excess = (middle + (middle.square() - 4 * observed).clamp(min=0).sqrt()) / 2 - 1
    overlap = (1 - ratio / excess.square()) / (1 + ratio / excess)
    variances = level + (excess * overlap * (level + 1 / precision)).where(standing, 0).clamp(min=0)
    variances[0] = ((signal[0] - 1) / precision[0]).maximum(level)
    return variances.clamp(min=variances.max() / (WIDEST_RATIO * tasks))


class TaskIntercepts(Penalty):
    name, auxiliary = "intercepts", True

    def __init__(self, layout: Layout, bias: str) -> None:
        super().__init__(layout, (bias,))
        self.index = layout.positions()[bias][None]
        self.mean = _mean(layout, self.index.shape[1])

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        bias = parameters[self.parameters[0]].to(strength.dtype)
        return strength * (bias - bias.mean()).square().sum() / 2

    def term(self, strength: Tensor) -> PenaltyTerm:
        return _coupled(self.layout, Factored(self.index, strength, self.mean))

    def reshaped(self, strength: Tensor, posterior: Posterior) -> Tensor:
        bias, size = posterior.theta[self.index], strength.new_full((1,), len(self.mean) - 1)
        squares = (bias - bias.mean()).square().sum() / posterior.dispersion[self.index].mean()
        spread = posterior.variances()[self.index].sum() - posterior.covariance_sum(self.index, self.mean)[0]
        groups = GroupEvidence(strength[None], size, size - strength * spread, squares[None])
        return 1 / groups.pooled_variance(size > 0)
