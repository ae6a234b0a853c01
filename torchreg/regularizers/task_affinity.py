"""A K x K matrix of strengths over a weight with one row per task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError
from ..wrapped.layout import Layout
from .base import Penalty, Posterior, Regularizer
from .evidence import GroupEvidence
from .hessian import Coupling, PenaltyHessian
from .patterns import Patterns, matching
from .terms import PenaltyTerm, Quadratic

WIDEST_RATIO = 1e3  # times K, between the matrix's eigenvalues; float32 could not store a wider one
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


def _coupled(layout: Layout, index: Tensor, matrix: Tensor) -> PenaltyTerm:
    return Quadratic(PenaltyHessian(matrix.new_zeros(layout.size), (Coupling(index, matrix),)))


class TaskMatrix(Penalty):
    name = "tasks"

    def __init__(self, layout: Layout, weight: str) -> None:
        super().__init__(layout, (weight,))
        self.index = layout.positions()[weight].T
        self.shape = (self.index.shape[1],) * 2

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        weight = parameters[self.parameters[0]].to(strength.dtype)
        return (weight * (strength @ weight)).sum() / 2

    def unit(self) -> Tensor:
        return torch.eye(self.shape[0], dtype=torch.float64, device=self.layout.device)

    def term(self, strength: Tensor) -> PenaltyTerm:
        return _coupled(self.layout, self.index, strength)

    def reshaped(self, strength: Tensor, posterior: Posterior) -> Tensor:
        """One strength for the tasks' mean and one for all contrasts between tasks."""
        return self._updated(strength, posterior, 1, step=0.6)

    def refined(self, strength: Tensor, posterior: Posterior) -> Tensor:
        """Each contrast that stands out from the noise gets its own strength too.

        This is done once: a contrast that has been favoured would stand out again.
        """
        features, tasks = self.index.shape
        affordable = tasks if tasks * features <= DENSE_SIZE else max(3, SHARED_SIZE // features)
        return self._updated(strength, posterior, min(affordable, tasks - 1, features), step=1.0)

    def _updated(self, strength: Tensor, posterior: Posterior, most: int, step: float) -> Tensor:
        features, tasks = self.index.shape
        if tasks == 1:
            return strength
        weights = posterior.theta[self.index] / posterior.dispersion[self.index].mean().sqrt()
        squares, covariance = weights.T @ weights, posterior.covariance_sum(self.index)
        basis = _mean_and_contrasts(squares + covariance)

        def along(matrix: Tensor) -> Tensor:
            return (matrix @ basis * basis).sum(0)

        sizes = torch.full_like(squares[0], features)
        groups = GroupEvidence(along(strength), sizes, sizes - along(strength @ covariance), along(squares))
        variances = _spiked_variances(groups, most) ** step / groups.strength ** (1 - step)
        return (basis / variances) @ basis.T


def _mean_and_contrasts(moments: Tensor) -> Tensor:
    """Orthonormal columns: the mean over tasks, then contrasts by falling second moment."""
    centred = moments - moments.mean(0) - moments.mean(1, keepdim=True) + moments.mean()
    return torch.linalg.eigh(centred + 2 * moments.trace() / len(moments)).eigenvectors.flip(1)


def _spiked_variances(groups: GroupEvidence, most: int) -> Tensor:
    """Prior variances along the mean and the contrasts, of which at most `most` differ from the rest.

    The contrasts were chosen to look large. With c = contrasts / features, noise alone reaches (1 + sqrt c)^2
    times its level (Marchenko-Pastur). Above that edge, the excess is cut to what the true direction and
    its overlap with the sample's account for.
    """
    signal, precision, tasks = groups.signal, groups.precision, len(groups.signal)
    # Collinear features count for less than their number, but for more than their degrees of freedom.
    ratio = (tasks - 1) / math.sqrt(float(groups.sizes[0] * groups.freedom[1:].mean().clamp(min=1e-3)))
    edge = (1 + math.sqrt(ratio)) ** 2
    place = torch.arange(tasks, device=signal.device)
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
        tasks = self.index.shape[1]
        self.centring = torch.eye(tasks, dtype=torch.float64, device=layout.device) - 1 / tasks

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        bias = parameters[self.parameters[0]]
        return strength * (bias - bias.mean()).square().sum() / 2

    def term(self, strength: Tensor) -> PenaltyTerm:
        return _coupled(self.layout, self.index, strength * self.centring)

    def reshaped(self, strength: Tensor, posterior: Posterior) -> Tensor:
        bias, size = posterior.theta[self.index], self.centring.trace()[None]
        squares = (bias - bias.mean()).square().sum() / posterior.dispersion[self.index].mean()
        freedom = size - strength * (posterior.covariance_sum(self.index) * self.centring).sum()
        groups = GroupEvidence(strength[None], size, freedom, squares[None])
        return 1 / groups.pooled_variance(size > 0)
