"""scikit-learn estimators: a linear model or a kernel machine whose strength is learned."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor, nn

from . import losses
from .errors import InputError
from .models.kernel_machine import KernelMachine
from .models.zero_linear import zero_linear
from .problem.example_loss import as_module
from .regularized import Regularized
from .regularizers.l2 import L2
from .regularizers.patterns import suggestion
from .result import Status
from .tensors import as_tensor
from .wrapped.layout import checked_device

__all__ = ["RegularizedClassifier", "RegularizedRegressor"]

_INPUTS: dict[str, Any] = {"accept_sparse": ("csr", "csc", "coo"), "dtype": (np.float64, np.float32)}


class _Estimator(BaseEstimator):
    """What the two estimators share. Each subclass has its own `__init__`, from which scikit-learn reads."""

    _LOSSES: Mapping[str, Callable[[], nn.Module]]
    loss: Any
    kernel: Any
    width: float | None
    degree: int
    centres: int | None
    per: Any
    strength: Any
    fit_intercept: bool
    device: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn the strength and fit. Rows with the same id in `groups` are left out together."""
        with _unchanged_on_error(self), torch.inference_mode(False):
            # The core looks for NaN itself, and names the row.
            several = isinstance(self, MultiOutputMixin)
            X, y = validate_data(
                self, X, y, multi_output=several, ensure_all_finite=False, ensure_min_samples=2, **_INPUTS
            )
            if sample_weight is not None:
                sample_weight = np.full(len(y), sample_weight) if isinstance(sample_weight, Real) else sample_weight
                sample_weight = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
                if sample_weight.shape != y.shape[:1]:
                    raise InputError(f"sample_weight needs shape {y.shape[:1]}, not {sample_weight.shape}.")
            loss, outputs, targets, weights = self._task(y, sample_weight)
            model = self._model(outputs, torch.float32 if X.dtype == np.float32 else torch.float64)
            self.model_ = Regularized(model, loss, L2(per=self._per()), self.strength)
            method = "auto" if self.strength is None else "fixed"
            self.result_ = self.model_.fit((X, targets), method=method, sample_weight=weights, groups=groups)
        if self.result_.status is Status.NOT_CONVERGED:
            warnings.warn("The fit did not converge. Rescale the features.", ConvergenceWarning, stacklevel=2)
        return self

    @property
    def strength_(self) -> Any:
        """One number, or an array in the order of `strength_by_name_`."""
        strength = _numpy(self.result_.strength)
        return strength if strength.ndim else float(strength)

    @property
    def strength_by_name_(self) -> dict[str, float]:
        """With `per="feature"` and a DataFrame, the keys are its column names."""
        return {name: float(strength) for name, strength in self.result_.strength_by_name.items()}

    @property
    def coef_(self) -> np.ndarray:
        if self.kernel not in (None, "linear"):
            raise AttributeError("Only a linear model has coef_. See model_.model.coefficients.")
        return self._by_output(_numpy(self.model_.get_parameter("model.weight")))

    @property
    def intercept_(self) -> np.ndarray:
        weight, bias = self.model_.get_parameter("model.weight"), self.model_.model.bias
        return self._by_output(_numpy(bias if isinstance(bias, Tensor) else weight.new_zeros(len(weight))))

    @property
    def width_(self) -> float:
        if self.kernel not in ("gaussian", "polynomial"):
            raise AttributeError("Only the Gaussian and polynomial kernels have width_.")
        return float(self.model_.get_buffer("model.width"))

    def _task(self, y: np.ndarray, weights: np.ndarray | None) -> tuple[Any, int, np.ndarray, np.ndarray | None]:
        """The loss, the number of outputs, the targets as that loss reads them, and the weights."""
        raise NotImplementedError

    def _by_output(self, values: np.ndarray) -> np.ndarray:
        return values

    def _loss(self) -> Any:
        if not isinstance(self.loss, str):
            return as_module(copy.deepcopy(self.loss))  # a fit may store a width in it
        if self.loss not in self._LOSSES:
            raise InputError(f"Unknown loss {self.loss!r}. {suggestion(self.loss, self._LOSSES)}")
        return self._LOSSES[self.loss]()

    def _model(self, outputs: int, dtype: torch.dtype) -> nn.Module:
        device = checked_device(self.device or "cpu")
        if self.kernel in (None, "linear"):
            return zero_linear(self.n_features_in_, outputs, self.fit_intercept, dtype, device)
        settings: dict[str, Any] = {"width": self.width, "degree": self.degree, "centres": self.centres}
        return KernelMachine(self.kernel, outputs, **settings, bias=self.fit_intercept, device=device, dtype=dtype)

    def _per(self) -> Any:
        """`per` with a DataFrame's column names as labels, and as positions where groups list them."""
        names = list(getattr(self, "feature_names_in_", ()))
        if isinstance(self.per, str):
            return names if self.per == "feature" and names else self.per
        if not isinstance(self.per, Mapping):
            return self.per

        def position(column: Any) -> Any:
            if isinstance(column, str) and column not in names:
                advice = suggestion(column, names) if names else "Fit on a DataFrame, or give positions."
                raise InputError(f"per= names the column {column!r}, which the data does not have. {advice}")
            return names.index(column) if isinstance(column, str) else column

        return {
            label: columns if isinstance(columns, slice) else [*map(position, np.array(columns, object, ndmin=1))]
            for label, columns in self.per.items()
        }

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        with _unchanged_on_error(self):
            X = validate_data(self, X, reset=False, **_INPUTS)
        with torch.no_grad():
            return self.model_(as_tensor(X).to(self.model_.get_parameter("model.weight")))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.kernel in (None, "linear")
        return tags


class RegularizedRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Minimises `mean loss + strength * |w|^2 / (2 n)`, with the strength learned from the training data.

    Args:
        loss: "square", "absolute", "epsilon_insensitive", "poisson", or any loss that `Regularized` takes.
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

    def predict(self, X: Any) -> np.ndarray:
        """Under the Poisson loss these are rates, not their logarithms."""
        outputs = self._outputs(X)
        outputs = outputs.exp() if getattr(self.model_.loss, "log_input", False) else outputs
        return self._by_output(_numpy(outputs).T).T

    def _task(self, y: np.ndarray, weights: np.ndarray | None) -> tuple[Any, int, np.ndarray, np.ndarray | None]:
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        self._flat = y.ndim == 1
        return self._loss(), y.size // len(y), y, weights

    def _by_output(self, values: np.ndarray) -> np.ndarray:
        return values[0] if self._flat else values

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson" or isinstance(as_module(self.loss), nn.PoissonNLLLoss)
        return tags


class RegularizedClassifier(ClassifierMixin, _Estimator):
    """As `RegularizedRegressor`, for labels of any type.

    Args:
        loss: "logistic", "hinge", "exponential", or any loss that `Regularized` takes. With more than two classes
            "logistic" is the softmax, and other losses set each class against the rest, with labels 1 and -1.
        strength: Fixes the strength. For "logistic" it is 1 / C of `LogisticRegression`.
        class_weight: "balanced" or a dict by label. It multiplies `sample_weight`.
    """

    _LOSSES = {  # noqa: RUF012
        "logistic": nn.BCEWithLogitsLoss,
        "hinge": losses.SmoothHinge,
        "exponential": losses.Exponential,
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

    def decision_function(self, X: Any) -> np.ndarray:
        """One score per class; for two classes, the one score that is positive for the second."""
        return _numpy(self._scores(X))

    def predict(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def _has_probabilities(self) -> bool:
        likelihoods = nn.BCEWithLogitsLoss | nn.CrossEntropyLoss | losses.Logistic
        return self.loss == "logistic" or isinstance(as_module(self.loss), likelihoods)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        scores = self._scores(X).double()
        if scores.ndim == 1:
            scores = torch.stack([-scores, scores], 1)
        elif isinstance(self.model_.loss, nn.CrossEntropyLoss):
            return _numpy(scores.log_softmax(1))
        return _numpy(nn.functional.logsigmoid(scores).log_softmax(1))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        return np.exp(self.predict_log_proba(X))

    def _scores(self, X: Any) -> Tensor:
        outputs = self._outputs(X)
        return (outputs.diff() if outputs.shape[1] == 2 else outputs).squeeze(1)

    def _task(self, y: np.ndarray, weights: np.ndarray | None) -> tuple[Any, int, np.ndarray, np.ndarray | None]:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        count = len(self.classes_)
        if count < 2:
            raise InputError("The targets hold only one class. A classifier needs examples of at least two.")
        if self.class_weight is not None:
            weights = compute_sample_weight(self.class_weight, y) * (1 if weights is None else weights)
        loss = nn.CrossEntropyLoss() if self.loss == "logistic" and count > 2 else self._loss()
        if isinstance(loss, nn.CrossEntropyLoss):
            return loss, count, labels, weights
        targets = labels[:, None] == (np.arange(count) if count > 2 else 1)
        # With labels -1 and 1, the sign of the output decides under any loss, the square loss too.
        return loss, targets.shape[1], targets if isinstance(loss, nn.BCEWithLogitsLoss) else 2 * targets - 1, weights


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


@contextmanager
def _unchanged_on_error(estimator: BaseEstimator) -> Iterator[None]:
    """Also turns scikit-learn's own refusals into `InputError`, which is still a `ValueError`."""
    state = dict(vars(estimator))
    try:
        yield
    except BaseException as error:
        estimator.__dict__ = state
        if isinstance(error, ValueError) and not isinstance(error, InputError):
            raise InputError(str(error)) from error
        raise
