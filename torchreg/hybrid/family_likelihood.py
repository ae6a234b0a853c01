"""The likelihood of an `ExponentialFamily`, with its derivatives in closed form.

log Z = logsumexp_y a_y has the Hessian E[a_y''] + Cov[a_y'] over the model's own p(y), whatever the data.
The first part keeps the features apart, and the second has rank classes - 1.
"""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..errors import InputError
from ..problem.designs import SharedDesign
from ..problem.families import Softmax
from ..problem.features import Dense, Sparse, WithIntercept
from ..regularizers.hessian import Coupling, PenaltyHessian
from ..regularizers.terms import PenaltyTerm
from ..wrapped.layout import Layout
from .exponential import ExponentialFamily, ScaleDerivatives, Statistics
from .likelihood import Likelihood, LikelihoodTerm


class FamilyLikelihood(Likelihood):
    def __init__(self, model: ExponentialFamily, layout: Layout, data: Batch, on_training_rows: bool) -> None:
        super().__init__(layout, None, data, on_training_rows)
        if not isinstance(self.inputs, Tensor) or self.inputs.ndim != 2:
            raise InputError(f"{type(model).__name__} takes one input, of shape (n, features).")
        self.model, self.x = model, self.inputs.to(layout.wide)
        self.memberships = None if self.targets is None else model.memberships(self.targets).to(layout.wide)
        positions = layout.positions()
        # Where each class's weights, with its bias last, and the log scales stand in the flat vector.
        self.index = torch.cat([positions["weight"], *([] if model.bias is None else [positions["bias"][:, None]])], 1)
        self.scale_index = None if model.scale is None else positions[model.scale]

    def check(self) -> None:
        self.model.check(self.x)
        if self.memberships is not None and ((self.memberships.sum(1) - 1).abs() > 1e-4).any():
            raise InputError(
                f"The targets must be class indices from 0 to {self.model.out_features - 1}, or class probabilities. "
                "Give inputs without a label to Generative(unlabeled=)."
            )

    def term(self, strength: Tensor, weights: Tensor) -> PenaltyTerm:
        return FamilyTerm(self, strength, weights)

    def gradients(self, theta: Tensor) -> Tensor:
        assert self.memberships is not None
        x, parameters = self.x.to_dense(), self.layout.unflatten(theta)
        parts = {"weight": (self.memberships[:, :, None] * x[:, None]).flatten(1), "bias": self.memberships}
        if self.model.scale is not None:
            parts[self.model.scale] = self.model.log_base(parameters, x.square())
        return torch.cat([parts[name] for name in parameters], 1)

    def statistics_under(self, weights: Tensor, memberships: Tensor) -> Statistics:
        shares = memberships * weights[:, None]
        by_class = self._features.transposed_times(shares).T
        squares = torch.zeros_like(by_class[0, :-1]) if self.model.scale is None else weights @ self.x.square()
        return Statistics(by_class, squares)

    @cached_property
    def statistics(self) -> Statistics:
        """Without labels, every example counts towards the first class: only the sums over classes are read."""
        first = F.pad(torch.ones_like(self.weights)[:, None], (0, self.model.out_features - 1))
        return self.statistics_under(self.weights, first if self.memberships is None else self.memberships)

    @cached_property
    def design(self) -> SharedDesign:
        features = self._features.inner if self.model.bias is None else self._features
        return SharedDesign(features, self.index, self.layout.size)

    @cached_property
    def _features(self) -> WithIntercept:
        return WithIntercept(Sparse(self.x) if self.x.is_sparse else Dense.of(self.x))


class _Moments(NamedTuple):
    """Within each class, shaped like the likelihood's `index`."""

    prior: Tensor  # p(y), as a column
    mean: Tensor
    variance: Tensor
    scale: ScaleDerivatives | None


class FamilyTerm(LikelihoodTerm):
    """With labels, an evaluation costs O(p) however many examples there are."""

    likelihood: FamilyLikelihood

    @cached_property
    def statistics(self) -> Statistics:
        likelihood = self.likelihood
        if self.weights is likelihood.weights or likelihood.memberships is None:
            return likelihood.statistics
        return likelihood.statistics_under(self.weights, likelihood.memberships)

    def mean_log_prob(self, theta: Tensor) -> Tensor:
        model, parameters = self.likelihood.model, self.likelihood.layout.unflatten(theta)
        if self.likelihood.memberships is not None:
            return model.mean_log_prob(parameters, self.statistics)
        shared = model.log_base(parameters, self.statistics.squares).sum() - model.class_scores(parameters).logsumexp(0)
        return shared + self.weights @ self._scores(theta).logsumexp(1)

    def gradient(self, theta: Tensor) -> Tensor:
        """The model's expected statistics, less the data's."""
        likelihood, (prior, mean, _, scale) = self.likelihood, self._moments(theta)
        statistics = self.statistics
        if likelihood.memberships is None:
            statistics = likelihood.statistics_under(self.weights, self._scores(theta).softmax(1))
        head = prior * mean - statistics.by_class[:, : mean.shape[1]]
        return self.strength * self._flat(head, scale and (prior * scale.slope).sum(0) - self._log_base(theta))

    def diagonal(self, theta: Tensor) -> Tensor:
        prior, _, variance, scale = self._moments(theta)
        return self.strength * self._flat(
            prior * variance, scale and (prior * scale.second).sum(0) - self._log_base(theta)
        )

    def low_rank_part(self, theta: Tensor) -> Tensor:
        """The variation between the classes. It sums over all features, so it dwarfs that within them."""
        prior, mean, _, scale = self._moments(theta)
        root = (self.strength * prior).sqrt()
        between = root[:, 0].diag() - prior * root.T  # its square is the class indicators' covariance
        return self._flat(mean[:, :, None] * between[:, None], scale and scale.slope.T @ between)

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        likelihood, low_rank = self.likelihood, self.low_rank_part(theta)
        matrix = low_rank @ low_rank.T
        if likelihood.scale_index is not None:
            prior, _, _, scale = self._moments(theta)
            assert scale is not None
            weights, mixed = likelihood.index[:, : len(likelihood.scale_index)], self.strength * prior * scale.mixed
            matrix[weights, likelihood.scale_index] += mixed
            matrix[likelihood.scale_index, weights] += mixed
        if likelihood.memberships is None:  # the variation that is left once x is known does not count
            posterior = Softmax().hessian(self._scores(theta), self.weights)
            matrix -= likelihood.design.gram(self.strength * self.weights[:, None, None] * posterior)
        everything = torch.arange(len(theta), device=theta.device)[None]
        return PenaltyHessian(self.diagonal(theta), (Coupling(everything, matrix),))

    def _scores(self, theta: Tensor) -> Tensor:
        parameters = self.likelihood.layout.unflatten(theta)
        return self.likelihood.x @ parameters["weight"].T + parameters.get("bias", 0.0)

    def _log_base(self, theta: Tensor) -> Tensor:
        return self.likelihood.model.log_base(self.likelihood.layout.unflatten(theta), self.statistics.squares)

    def _moments(self, theta: Tensor) -> _Moments:
        model, parameters = self.likelihood.model, self.likelihood.layout.unflatten(theta)
        mean, variance = model.moments(parameters)
        if model.bias is not None:
            mean, variance = F.pad(mean, (0, 1), value=1.0), F.pad(variance, (0, 1))
        scale = None if model.scale is None else model.scale_derivatives(parameters)
        return _Moments(model.class_scores(parameters).softmax(0)[:, None], mean, variance, scale)

    def _flat(self, head: Tensor, scales: Tensor | None) -> Tensor:
        likelihood = self.likelihood
        flat = head.new_empty(likelihood.layout.size, *head.shape[2:]).index_put_((likelihood.index,), head)
        if scales is not None:
            flat[likelihood.scale_index] = scales
        return flat
