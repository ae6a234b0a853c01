"""The regressor and the classifier."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array
from torch import Tensor, nn

from .. import losses
from ..errors import InputError
from ..problem.example_loss import as_module
from .base import ArrayInspection, Estimator, Task, as_numpy


def _has_log_link(loss: Any) -> bool:
    return getattr(as_module(loss), "log_input", False)


class RegularizedRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Minimises `mean loss + strength * |w|^2 / (2 n)`, with the strength learned from the training data.

    Args:
        loss: "square", "absolute", "epsilon_insensitive", "poisson", "negative_binomial", "gamma", "tweedie",
            "gaussian" (with a predicted variance), or any loss that `Regularized` takes.
        kernel: None for a linear model. This, `width`, `degree` and `centres` are those of `KernelMachine`.
        per: "model" for one strength; "feature" or "output" for one each; a dict from group names to column
            names or positions; or one group label per column.
        strength: Fixes the strength. For the square loss it is 2 * alpha / outputs of `Ridge`.
        fit_intercept: Whether to add an unpenalised constant.
        device: Where the fit runs. Inputs and predictions are NumPy's wherever that is.

    Attributes:
        result_: The `Result`, with the estimated risk and the status.
        model_: The fitted `Regularized` module.
    """

    _LOSSES = {  # noqa: RUF012
        "square": nn.MSELoss,
        "absolute": losses.SmoothAbsolute,
        "epsilon_insensitive": losses.SmoothEpsilonInsensitive,
        "poisson": nn.PoissonNLLLoss,
        "negative_binomial": losses.NegativeBinomial,
        "gamma": losses.Gamma,
        "tweedie": losses.Tweedie,
        "gaussian": losses.Gaussian,
    }

    def __init__(
        self,
        loss: Any = "square",
        *,
        kernel: Any = None,
        width: float | None = None,
        degree: int = 3,
        centres: int | None = None,
        per: Any = "model",
        strength: Any = None,
        fit_intercept: bool = True,
        device: Any = None,
    ) -> None:
        self.loss, self.per, self.strength, self.fit_intercept, self.device = loss, per, strength, fit_intercept, device
        self.kernel, self.width, self.degree, self.centres = kernel, width, degree, centres

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, exposure: Any = None) -> Self:
        """Learn the strength and fit. Rows with the same id in `groups` are left out together.

        `exposure` is the time or size to which each row's mean is proportional, under a loss with a log link.
        """
        if exposure is not None and not _has_log_link(self._loss()):
            raise InputError('exposure= needs the loss "poisson", "negative_binomial", "gamma" or "tweedie".')
        return self._fit(X, y, sample_weight, groups, exposure)

    def inspect(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, exposure: Any = None
    ) -> ArrayInspection:
        """As `Regularized.inspect`. Pass the arguments that `fit` had."""
        return self._inspect(X, y, sample_weight, groups, exposure)

    def predict(self, X: Any, exposure: Any = None, return_std: bool = False) -> Any:
        """The targets' means. With `return_std`, under the loss "gaussian", also their standard deviations."""
        outputs = self._outputs(X, exposure)
        if isinstance(loss := self.model_.loss, losses.Gaussian):
            mean, deviation = (self._by_output(as_numpy(part).T).T for part in loss.moments(outputs))
            return (mean, deviation) if return_std else mean
        if return_std:
            raise InputError('return_std needs loss="gaussian". For other losses, see inspect(X, y).interval.')
        return self._by_output(as_numpy(outputs.exp() if _has_log_link(loss) else outputs).T).T

    def _task(self, y: np.ndarray, weights: np.ndarray | None, reset: bool) -> Task:
        y, loss = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), self._loss()
        if reset:
            self._flat = y.ndim == 1
        return loss, 2 if isinstance(loss, losses.Gaussian) else y.size // len(y), y, weights

    def _by_output(self, values: np.ndarray) -> np.ndarray:
        return values[0] if self._flat else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = _has_log_link(
            self._LOSSES.get(self.loss, object)() if isinstance(self.loss, str) else self.loss
        )
        return tags


class RegularizedClassifier(ClassifierMixin, Estimator):
    """As `RegularizedRegressor`, for labels of any type.

    Args:
        loss: "logistic", "hinge", "exponential", "ordinal" for numbered levels, or any loss that `Regularized`
            takes. With more than two classes "logistic" is the softmax, and the others but "ordinal" set each class
            against the rest, with labels 1 and -1.
        strength: Fixes the strength. For "logistic" it is 1 / C of `LogisticRegression`.
        class_weight: "balanced" or a dict by label. It multiplies `sample_weight`, which "balanced" counts.
    """

    _LOSSES = {  # noqa: RUF012
        "logistic": nn.BCEWithLogitsLoss,
        "hinge": losses.SmoothHinge,
        "exponential": losses.Exponential,
        "ordinal": lambda: losses.Ordinal(2),
    }

    def __init__(
        self,
        loss: Any = "logistic",
        *,
        kernel: Any = None,
        width: float | None = None,
        degree: int = 3,
        centres: int | None = None,
        per: Any = "model",
        strength: Any = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        device: Any = None,
    ) -> None:
        self.loss, self.per, self.strength, self.fit_intercept, self.device = loss, per, strength, fit_intercept, device
        self.kernel, self.width, self.degree, self.centres = kernel, width, degree, centres
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn the strength and fit. Rows with the same id in `groups` are left out together."""
        return self._fit(X, y, sample_weight, groups)

    def inspect(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> ArrayInspection:
        """As `Regularized.inspect`. Pass the arguments that `fit` had."""
        return self._inspect(X, y, sample_weight, groups)

    def decision_function(self, X: Any) -> np.ndarray:
        """One score per class; for two classes, the one score that is positive for the second."""
        return as_numpy(self._scores(X))

    def predict(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def _has_probabilities(self) -> bool:
        likelihoods = nn.BCEWithLogitsLoss | nn.CrossEntropyLoss | losses.Logistic | losses.Ordinal
        return self.loss in ("logistic", "ordinal") or isinstance(as_module(self.loss), likelihoods)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        scores = self._scores(X).double()
        if scores.ndim == 1:
            scores = torch.stack([-scores, scores], 1)
        elif isinstance(self.model_.loss, nn.CrossEntropyLoss | losses.Ordinal):
            return as_numpy(scores.log_softmax(1))
        return as_numpy(nn.functional.logsigmoid(scores).log_softmax(1))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def _scores(self, X: Any) -> Tensor:
        outputs = self._outputs(X)
        if isinstance(self.model_.loss, losses.Ordinal):
            outputs = self.model_.loss.log_probabilities(outputs)
        return (outputs.diff() if outputs.shape[1] == 2 else outputs).squeeze(1)

    def _task(self, y: np.ndarray, weights: np.ndarray | None, reset: bool) -> Task:
        check_classification_targets(y)
        if reset:
            self.classes_ = np.unique(y)
        count = len(self.classes_)
        labels = self.classes_.searchsorted(y).clip(max=count - 1)
        if count < 2:
            raise InputError("The targets hold only one class. A classifier needs examples of at least two.")
        if self.class_weight == "balanced" and weights is not None:
            totals = np.bincount(labels, weights)
            weights = weights * (totals.mean() / np.where(totals > 0, totals, 1))[labels]
        elif self.class_weight is not None:
            weights = compute_sample_weight(self.class_weight, y) * (1 if weights is None else weights)
        loss = nn.CrossEntropyLoss() if self.loss == "logistic" and count > 2 else self._loss()
        if isinstance(loss, nn.CrossEntropyLoss):
            return loss, count, labels, weights
        if isinstance(loss, losses.Ordinal):
            if self.classes_.dtype.kind not in "biuf":
                raise InputError("Text labels have no order of their own. For an ordinal loss, number the levels.")
            return losses.Ordinal(count), 1, labels, weights
        targets = labels[:, None] == (np.arange(count) if count > 2 else 1)
        # With labels -1 and 1, the sign of the output decides under any loss, the square loss too.
        return loss, targets.shape[1], targets if isinstance(loss, nn.BCEWithLogitsLoss) else 2 * targets - 1, weights
