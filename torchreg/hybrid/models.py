"""Linear classifiers that are also generative models, for the `Generative` regularizer."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..errors import FitError, InputError
from .exponential import ExponentialFamily, Parameters, ScaleDerivatives, Statistics


class BernoulliHybrid(ExponentialFamily):
    """Logistic regression and naive Bayes in one set of weights, for binary features.

    Built as `nn.Linear(features, classes)`. `model(x)` gives class scores for `nn.CrossEntropyLoss`, and
    p(x_j = 1 | y) is `sigmoid(weight[y, j])`. If a feature never occurs in some class, naive Bayes has no finite
    weight for it, so pair `Generative()` with `L2()` on sparse data.
    """

    def log_masses(self, parameters: Parameters) -> Tensor:
        return F.softplus(parameters["weight"], threshold=40).sum(1)

    def moments(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        chance = parameters["weight"].sigmoid()
        return chance, chance * (-parameters["weight"]).sigmoid()

    def check(self, x: Tensor) -> None:
        least, most = x.aminmax() if not x.is_sparse else F.pad(x.coalesce().values(), (0, 1)).aminmax()
        if least < 0 or most > 1:
            raise InputError(
                f"BernoulliHybrid needs features from 0 to 1, but they run from {float(least):g} to {float(most):g}. "
                "Binarise them, or use GaussianHybrid."
            )

    def check_bounded(self, statistics: Statistics) -> None:
        ones, shares = statistics.by_class[:, :-1], statistics.by_class[:, -1:]
        constant = (shares > 0) & ((ones <= 0) | (ones >= shares * (1 - 1e-12)))
        if constant.any():
            label, feature = constant.nonzero()[0].tolist()
            raise FitError(
                f"Feature {feature} never varies in class {label}, so naive Bayes has no finite weight for it. "
                'Add a second regularizer: {"generative": Generative(), "l2": L2()}.'
            )


class GaussianHybrid(ExponentialFamily):
    """Logistic regression and Gaussian naive Bayes in one set of weights.

    `model(x)` gives class scores for `nn.CrossEntropyLoss`. In class y, feature j is normal with the variance
    `exp(-log_precision[j])`, which all classes share, and the mean `centre[j]` + `weight[y, j]` times that
    variance. A fit with `Generative` sets `centre` to the features' mean, so that `L2` draws the classes towards
    each other and not towards 0. One `L2` strength for the whole model leaves `log_precision` alone.
    """

    scale = "log_precision"
    unshared = (scale,)  # it is not in the units of the weights
    centre: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("centre", self.weight.new_zeros(self.in_features))

    def centred(self, x: Tensor) -> Tensor:
        if x.is_sparse:
            raise InputError("GaussianHybrid needs dense features. Call to_dense(), or use BernoulliHybrid.")
        if x.shape[-1] != self.in_features:  # one column would broadcast
            raise InputError(f"GaussianHybrid takes {self.in_features} features, not {x.shape[-1]}.")
        return x - self.centre

    def initialise(self, x: Tensor, weights: Tensor | None) -> None:
        x = x.flatten(0, -2).double()
        shares = x.new_full((len(x),), 1 / len(x)) if weights is None else (weights / weights.sum()).nan_to_num()
        self.centre.copy_(shares @ x)
        variances = shares @ self.centred(x).square()
        self.get_parameter(self.scale).copy_(-variances.log().nan_to_num(0, 0, 0))

    def log_masses(self, parameters: Parameters) -> Tensor:
        log_precision = parameters["log_precision"]
        spread = (math.log(2 * math.pi) - log_precision).sum()
        return (parameters["weight"].square() @ (-log_precision).exp() + spread) / 2

    def moments(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        variance = (-parameters["log_precision"]).exp().expand_as(parameters["weight"])
        return parameters["weight"] * variance, variance

    def scale_derivatives(self, parameters: Parameters) -> ScaleDerivatives:
        mean = self.moments(parameters)[0]
        second = parameters["weight"] * mean / 2
        return ScaleDerivatives(-second - 0.5, -mean, second)

    def check(self, x: Tensor) -> None:
        constant = (x == x[:1]).all(0)
        if constant.any():
            raise InputError(
                f"Feature {int(constant.nonzero()[0])} is constant, so its Gaussian likelihood has no maximum. Drop it."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A state without a centre is of a model centred on 0."""
        state_dict.setdefault(prefix + "centre", self.centre.new_zeros(self.in_features))
        super()._load_from_state_dict(state_dict, prefix, *args)
