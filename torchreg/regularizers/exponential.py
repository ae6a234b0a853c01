"""Joint models whose class scores are linear, for which the likelihood needs only sufficient statistics.

    log p(x, y) = weight[y] . x + bias[y] + log_base(x^2) - log Z        Z = sum_y exp(bias[y] + log_masses[y])

The Hessian of log Z is the covariance of the features under the model, whatever the data.
"""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..layout import Layout
from ..problem.designs import SharedDesign
from ..problem.families import Softmax
from ..problem.features import Dense, Sparse, WithIntercept
from .hessian import Coupling, PenaltyHessian
from .likelihood import Likelihood, LikelihoodTerm
from .terms import Differentiated, Term

Parameters = Mapping[str, Tensor]


class ExponentialFamily(nn.Linear):
    """`model(x)` gives the class scores. Within a class the features are independent."""

    def log_masses(self, parameters: Parameters) -> Tensor:
        """(classes,): the log of exp(weight[y] . x + log_base) summed or integrated over x."""
        raise NotImplementedError

    def moments(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """The mean and variance of each feature in each class."""
        raise NotImplementedError

    def log_base(self, parameters: Parameters, squares: Tensor) -> Tensor | float:
        """The part that all classes share. It is linear in the squared features, so it commutes with their mean."""
        return 0.0

    def check(self, x: Tensor) -> None:
        """Refuse features for which the likelihood is undefined or has no maximum."""

    def class_scores(self, parameters: Parameters) -> Tensor:
        """log p(y) + log Z."""
        return self.log_masses(parameters) + parameters.get("bias", 0.0)

    def log_prob(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """log p(x, y) for each row, or log p(x) without targets."""
        parameters, scores = dict(self.named_parameters()), self(inputs)
        chosen = scores.logsumexp(1) if targets is None else (scores * self.memberships(targets)).sum(1)
        return chosen + self.log_base(parameters, inputs * inputs) - self.class_scores(parameters).logsumexp(0)

    def memberships(self, targets: Tensor) -> Tensor:
        """(n, classes), from class indices or class probabilities."""
        if targets.shape[1:] == (self.out_features,):
            return targets
        return targets.reshape(len(targets), -1)[:, :1] == torch.arange(self.out_features, device=targets.device)

    @staticmethod
    def has_closed_forms(layout: Layout) -> bool:
        """Whether the model is such a family, unaltered and with every parameter trained."""
        model, kind = layout.model, type(layout.model)
        return (
            isinstance(model, ExponentialFamily)
            and kind.forward is nn.Linear.forward
            and getattr(kind, "log_prob", None) is ExponentialFamily.log_prob
            and layout.trained.keys() == dict(model.named_parameters()).keys() >= {"weight"}
        )


class FamilyLikelihood(Likelihood):
    @property
    def model(self) -> ExponentialFamily:
        assert isinstance(self.layout.model, ExponentialFamily)
        return self.layout.model

    @cached_property
    def x(self) -> Tensor:
        assert isinstance(self.inputs, Tensor)
        return self.inputs.double()

    @cached_property
    def memberships(self) -> Tensor:
        return self.model.memberships(self.targets).double()

    @cached_property
    def index(self) -> Tensor:
        """Positions in the flat vector of each class's weights, with its bias last."""
        positions = self.layout.positions()
        return torch.cat([positions["weight"], *([positions["bias"][:, None]] if "bias" in positions else [])], 1)

    @property
    def only_head(self) -> bool:
        return self.index.numel() == self.layout.size

    @cached_property
    def design(self) -> SharedDesign:
        features = Sparse(self.x) if self.x.is_sparse else Dense.of(self.x)
        return SharedDesign(
            features if self.model.bias is None else WithIntercept(features), self.index, self.layout.size
        )

    def check(self) -> None:
        if not isinstance(self.inputs, Tensor) or self.inputs.ndim != 2:
            raise InputError(f"{type(self.model).__name__} takes one input, of shape (n, features).")
        self.model.check(self.x)
        if self.targets is not None and ((self.memberships.sum(1) - 1).abs() > 1e-4).any():
            raise InputError(
                f"The targets must be class indices from 0 to {self.model.out_features - 1}, or class probabilities. "
                "Give inputs without a label to Generative(unlabeled=)."
            )

    def term(self, strength: Tensor, weights: Tensor) -> Term:
        return FamilyTerm(self, strength, weights)

    def gradients(self, theta: Tensor) -> Tensor:
        if not self.only_head:
            return super().gradients(theta)
        weights = (self.memberships[:, :, None] * self.x.to_dense()[:, None]).flatten(1)
        return weights if self.model.bias is None else torch.cat([weights, self.memberships], 1)

    def statistics(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The mean squared features, and the mean gradient of the labelled class's score."""
        if weights is self.weights:
            return self._own_statistics
        return self._statistics(weights)

    @cached_property
    def _own_statistics(self) -> tuple[Tensor, Tensor]:
        return self._statistics(self.weights)

    def _statistics(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        squares = weights[:0] if self.only_head else ((self.x * self.x).t() @ weights[:, None])[:, 0]
        if self.targets is None:
            return squares, weights[:0]
        shares = self.memberships * weights[:, None]
        return squares, torch.cat([(self.x.t() @ shares).T, shares.sum(0)[:, None]], 1)[:, : self.index.shape[1]]


class FamilyTerm(LikelihoodTerm):
    """With labels, an evaluation costs O(p) however many examples there are."""

    likelihood: FamilyLikelihood

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        return self.likelihood.statistics(self.weights)

    def mean_log_prob(self, theta: Tensor) -> Tensor:
        if self.likelihood.targets is None:
            return self._shared(theta) + self.weights @ self._scores(theta).logsumexp(1)
        return self._shared(theta) + (self.statistics[1] * theta[self.likelihood.index]).sum()

    def hessian(self, theta: Tensor) -> PenaltyHessian:
        likelihood = self.likelihood
        if likelihood.only_head:
            hessian = self._covariance(theta)
        else:
            hessian = Differentiated(lambda at: -self.strength * self._shared(at)).hessian(theta)
        if likelihood.targets is not None:
            return hessian
        # The variation that is left once x is known does not count.
        posterior = Softmax().hessian(self._scores(theta), self.weights)
        gram = likelihood.design.gram(-self.strength * self.weights[:, None, None] * posterior)
        return hessian + PenaltyHessian(torch.zeros_like(theta), (_over_everything(gram),))

    def diagonal(self, theta: Tensor) -> Tensor:
        prior, _, variance = self._moments(theta)
        # Outside the head stand log scales, whose information is 1/2.
        diagonal = torch.full_like(theta, 0.5)
        diagonal[self.likelihood.index] = prior * variance
        return self.strength * diagonal

    def stiff_directions(self, theta: Tensor) -> Tensor:
        """The variation between the classes. It sums over all features, so it dwarfs that within them."""
        prior, mean, _ = self._moments(theta)
        root = (self.strength * prior).sqrt()
        between = root[:, 0].diag() - prior * root.T  # its square is the class indicators' covariance
        return theta.new_zeros(len(theta), len(prior)).index_put_(
            (self.likelihood.index,), mean[:, :, None] * between[:, None]
        )

    def _scores(self, theta: Tensor) -> Tensor:
        parameters = self.likelihood.layout.unflatten(theta)
        return self.likelihood.x @ parameters["weight"].T + parameters.get("bias", 0.0)

    def _shared(self, theta: Tensor) -> Tensor:
        model, parameters = self.likelihood.model, self.likelihood.layout.unflatten(theta)
        return model.log_base(parameters, self.statistics[0]) - model.class_scores(parameters).logsumexp(0)

    def _moments(self, theta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """p(y) as a column, and the moments within each class with the bias's constant feature last."""
        model, parameters = self.likelihood.model, self.likelihood.layout.unflatten(theta)
        mean, variance = model.moments(parameters)
        if model.bias is not None:
            mean, variance = nn.functional.pad(mean, (0, 1), value=1.0), nn.functional.pad(variance, (0, 1))
        return model.class_scores(parameters).softmax(0)[:, None], mean, variance

    def _covariance(self, theta: Tensor) -> PenaltyHessian:
        stiff = self.stiff_directions(theta)
        return PenaltyHessian(self.diagonal(theta), (_over_everything(stiff @ stiff.T),))


def _over_everything(matrix: Tensor) -> Coupling:
    return Coupling(torch.arange(len(matrix), device=matrix.device)[None], matrix)
