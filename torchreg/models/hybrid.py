"""Linear classifiers that are also generative models, for the `Generative` regularizer."""

import math

import torch.nn.functional as F
from torch import Tensor

from ..errors import FitError, InputError
from ..regularizers.exponential import ExponentialFamily, Parameters, ScaleDerivatives, Statistics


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
    `exp(-log_precision[j])`, which all classes share, and the mean `weight[y, j]` times that variance.
    Beside `Generative()`, write `L2("weight")`: plain `L2()` would also pull the variances towards 1.
    """

    scale = "log_precision"

    def log_masses(self, parameters: Parameters) -> Tensor:
        log_precision = parameters["log_precision"]
        spread = (math.log(2 * math.pi) - log_precision).sum()
        return (parameters["weight"].square() @ (-log_precision).exp() + spread) / 2

    def moments(self, parameters: Parameters) -> tuple[Tensor, Tensor]:
        variance = (-parameters["log_precision"]).exp().expand_as(parameters["weight"])
        return parameters["weight"] * variance, variance

    def scale_derivatives(self, parameters: Parameters) -> ScaleDerivatives:
        mean = self.moments(parameters)[0]
        bend = parameters["weight"] * mean / 2
        return ScaleDerivatives(-bend - 0.5, -mean, bend)

    def check(self, x: Tensor) -> None:
        if x.is_sparse:
            raise InputError("GaussianHybrid needs dense features. Call to_dense(), or use BernoulliHybrid.")
        constant = (x == x[:1]).all(0)
        if constant.any():
            raise InputError(
                f"Feature {int(constant.nonzero()[0])} is constant, so its Gaussian likelihood has no maximum. Drop it."
            )
