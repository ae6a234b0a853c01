"""Linear classifiers that are also generative models, for the `Generative` regularizer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..regularizers.exponential import ExponentialFamily, Parameters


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


class GaussianHybrid(ExponentialFamily):
    """Logistic regression and Gaussian naive Bayes in one set of weights.

    `model(x)` gives class scores for `nn.CrossEntropyLoss`. In class y, feature j is normal with the variance
    `exp(-log_precision[j])`, which all classes share, and the mean `weight[y, j]` times that variance.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, classes, bias, device, dtype)
        self.log_precision = nn.Parameter(self.weight.new_zeros(in_features))

    def log_masses(self, parameters: Parameters) -> Tensor:
        log_precision = parameters["log_precision"]
        spread = (math.log(2 * math.pi) - log_precision).sum()
        return (parameters["weight"].square() @ (-log_precision).exp() + spread) / 2

    def moments(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        variance = (-parameters["log_precision"]).exp().expand_as(parameters["weight"])
        return parameters["weight"] * variance, variance

    def log_base(self, parameters: Parameters, squares: Tensor) -> Tensor:
        return -(squares @ parameters["log_precision"].exp()) / 2

    def check(self, x: Tensor) -> None:
        if x.is_sparse:
            raise InputError("GaussianHybrid needs dense features. Call to_dense(), or use BernoulliHybrid.")
        constant = (x == x[:1]).all(0)
        if constant.any():
            raise InputError(
                f"Feature {int(constant.nonzero()[0])} is constant, so its Gaussian likelihood has no maximum. Drop it."
            )
