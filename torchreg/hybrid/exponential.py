"""Joint models whose class scores are linear, for which the likelihood needs only sufficient statistics.

log p(x, y) = weight[y] . x + bias[y] + log_base(x^2) - log Z        Z = sum_y exp(bias[y] + log_masses[y])
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..wrapped.layout import Layout

Parameters = Mapping[str, Tensor]


class Statistics(NamedTuple):
    """Means over a set of examples. All are zero for none."""

    by_class: Tensor  # (classes, features + 1): of x in the example's own class and 0 elsewhere, with a 1 appended
    squares: Tensor  # (features,)


class ScaleDerivatives(NamedTuple):
    """Of `log_masses`, as (classes, features), in a parameter that gives each feature a log scale."""

    slope: Tensor
    mixed: Tensor  # also in the weight
    second: Tensor


class ExponentialFamily(nn.Linear):
    """`model(x)` gives the class scores. Within a class the features are independent.

    The buffers hold the training data's statistics, so that a loaded `state_dict` has the same penalty.
    """

    scale: str | None = None  # the name of the parameter of log scales, if there is one
    class_statistics: Tensor
    mean_squares: Tensor

    def __init__(
        self,
        in_features: int,
        classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, classes, bias, device, dtype)
        self.register_buffer("class_statistics", self.weight.new_zeros(classes, in_features + 1))
        self.register_buffer("mean_squares", self.weight.new_zeros(in_features))
        if self.scale is not None:
            self.register_parameter(self.scale, nn.Parameter(self.weight.new_zeros(in_features)))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.centred(input))

    def centred(self, x: Tensor) -> Tensor:
        """The features that the weight multiplies, and that the likelihood describes."""
        return x

    def initialise(self, x: Tensor, weights: Tensor | None) -> None:
        """For a family with a scale: take the origin and the starting scales from the training inputs."""

    def log_masses(self, parameters: Parameters) -> Tensor:
        """(classes,): the log of exp(weight[y] . x + log_base) summed or integrated over x."""
        raise NotImplementedError

    def moments(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        """The mean and variance of each feature in each class."""
        raise NotImplementedError

    def scale_derivatives(self, parameters: Parameters) -> ScaleDerivatives:
        raise NotImplementedError

    def check(self, x: Tensor) -> None:
        """Refuse features for which the likelihood is undefined."""

    def check_bounded(self, statistics: Statistics) -> None:
        """Refuse data on which the likelihood has no maximum, when no other regularizer gives it one."""

    def log_base(self, parameters: Parameters, squares: Tensor) -> Tensor:
        """-exp(scale) x^2 / 2 for each feature, which is also its own first and second derivative in the scale."""
        return torch.zeros_like(squares) if self.scale is None else -squares * parameters[self.scale].exp() / 2

    def class_scores(self, parameters: Parameters) -> Tensor:
        """log p(y) + log Z."""
        return self.log_masses(parameters) + parameters.get("bias", 0.0)

    def log_prob(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """log p(x, y) for each row, or log p(x) without targets."""
        parameters, scores = dict(self.named_parameters()), self(inputs)
        chosen = scores.logsumexp(1) if targets is None else (scores * self.memberships(targets)).sum(1)
        if self.scale is not None:
            chosen = chosen + self.log_base(parameters, self.centred(inputs).square()).sum(1)
        return chosen - self.class_scores(parameters).logsumexp(0)

    def mean_log_prob(self, parameters: Parameters, statistics: Statistics) -> Tensor:
        """The mean of `log_prob` over labelled examples, at a cost that does not depend on their number."""
        by_class, squares = statistics
        normalised = parameters.get("bias", 0.0) - self.class_scores(parameters).logsumexp(0)
        total = (by_class[:, :-1] * parameters["weight"]).sum() + (by_class[:, -1] * normalised).sum()
        return total if self.scale is None else total + self.log_base(parameters, squares).sum()

    def memberships(self, targets: Tensor) -> Tensor:
        """(n, classes), from class indices or class probabilities."""
        if targets.shape[1:] == (self.out_features,):
            return targets
        return targets.reshape(len(targets), -1)[:, :1] == torch.arange(self.out_features, device=targets.device)

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.class_statistics, self.mean_squares)


def closed_form_model(layout: Layout) -> ExponentialFamily | None:
    """The model, if it is such a family, unaltered and with every parameter trained."""
    model = layout.model
    if not isinstance(model, ExponentialFamily):
        return None
    unaltered = type(model).forward is ExponentialFamily.forward and type(model).log_prob is ExponentialFamily.log_prob
    trained = layout.trained.keys() == dict(model.named_parameters()).keys()
    return (
        model
        if unaltered and trained and "weight" in layout.trained.keys() <= {"weight", "bias", model.scale}
        else None
    )
