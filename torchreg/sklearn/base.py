"""What the two estimators share."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor, nn

from ..errors import InputError
from ..inspection.record import Inspection
from ..models.kernel_machine import KernelMachine
from ..models.zero_linear import zero_linear
from ..problem.example_loss import ExampleLoss, as_module
from ..regularized import Regularized
from ..regularizers.l2 import L2
from ..regularizers.patterns import suggestion
from ..tensors import as_tensor, check_finite
from ..wrapped.layout import checked_device
from .rows import repeat_ids

Task = tuple[Any, int, np.ndarray, np.ndarray | None]
_INPUTS: dict[str, Any] = {"accept_sparse": ("csr", "csc"), "dtype": (np.float64, np.float32)}


class LinearWithOffset(nn.Module):
    """Takes over the parameters of a linear model, under their own names."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias) + offset


class Estimator(BaseEstimator):
    """Each subclass has its own `__init__`, from which scikit-learn reads."""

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
    _mean_weight = 1.0  # the core's weights average 1, and scikit-learn's count as they are

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, exposure: Any = None) -> Self:
        with _unchanged_on_error(self), torch.inference_mode(False):
            inputs, y, weights = self._checked(X, y, sample_weight, exposure, reset=True)
            given = inputs[0], y
            if weights is not None and groups is None and not weights.all():
                inputs, y, weights = [part[weights > 0] for part in inputs], y[weights > 0], weights[weights > 0]
            loss, outputs, targets, weights = self._task(y, weights, reset=True)
            ids = None if groups is not None else repeat_ids(inputs[0], np.c_[targets, *inputs[1:]])
            if ids is not None:
                first = np.unique(ids)
                weights = np.bincount(ids, weights)[first]
                inputs, targets = [part[first] for part in inputs], targets[first]
            if len(targets) < len(given[1]):
                self._check_rows(*given, loss, outputs)
            self._mean_weight = 1.0 if weights is None else float(weights.mean())
            model = self._model(outputs, torch.float32 if inputs[0].dtype == np.float32 else torch.float64, exposure)
            self.model_ = Regularized(model, loss, L2(per=self._per()), self.strength)
            self.model_.to(self.model_.get_parameter("model.weight").device)
            self.model_.strengths = self.model_.strengths / self._mean_weight
            method = "auto" if self.strength is None else "fixed"
            self.result_ = self.model_.fit((*inputs, targets), method=method, sample_weight=weights, groups=groups)
        return self

    def _inspect(self, X: Any, y: Any, sample_weight: Any, groups: Any, exposure: Any = None) -> "ArrayInspection":
        if not hasattr(self, "model_"):
            raise InputError("inspect describes a fitted estimator. Call fit first.")
        with _unchanged_on_error(self):
            inputs, y, weights = self._checked(X, y, sample_weight, exposure, reset=False)
            targets, weights = self._task(y, weights, reset=False)[2:]
        groups = repeat_ids(inputs[0], np.c_[targets, *inputs[1:]]) if groups is None else groups
        # The same objective, over all the rows that were given.
        reg = copy.deepcopy(self.model_)
        reg.strengths = reg.strengths * (self._mean_weight / (1 if weights is None else weights.mean()))
        reg.examples = torch.full_like(reg.examples, len(y))
        return ArrayInspection(self, reg.inspect((*inputs, targets), sample_weight=weights, groups=groups))

    def _check_rows(self, X: Any, y: np.ndarray, loss: Any, outputs: int) -> None:
        """The core would number a bad row among those that it is given, not among the user's."""
        check_finite(as_tensor(X), "inputs")
        if isinstance(self, MultiOutputMixin):  # a classifier's targets are its own codes
            targets = as_tensor(y).double()
            output = targets.new_zeros(len(y), outputs)
            ExampleLoss(loss, output[:2], targets[:2], may_couple=True).check_range(output, targets)

    def _checked(
        self, X: Any, y: Any, weights: Any, exposure: Any, reset: bool
    ) -> tuple[list[Any], np.ndarray, np.ndarray | None]:
        """The model's inputs, the targets and the weights. The core looks for NaN in X itself, and names the row."""
        several = isinstance(self, MultiOutputMixin)
        X, y = validate_data(
            self, X, y, reset, multi_output=several, ensure_all_finite=False, ensure_min_samples=2, **_INPUTS
        )
        if weights is not None:
            weights = _per_row("sample_weight", weights, len(y))
            if (weights < 0).any() or not weights.any():
                raise InputError("sample_weight must be zero or more, and the weights must not all be zero.")
        return [X, *_offsets(exposure, len(y))], y, weights

    @property
    def strength_(self) -> Any:
        """One number, or an array in the order of `strength_by_name_`."""
        strength = as_numpy(self.result_.strength) * self._mean_weight
        return strength if strength.ndim else float(strength)

    @property
    def strength_by_name_(self) -> dict[str, float]:
        """With `per="feature"` and a DataFrame, the keys are its column names."""
        return {name: float(value) * self._mean_weight for name, value in self.result_.strength_by_name.items()}

    @property
    def coef_(self) -> np.ndarray:
        if self.kernel not in (None, "linear"):
            raise AttributeError("Only a linear model has coef_. See model_.model.coefficients.")
        return self._by_output(as_numpy(self.model_.get_parameter("model.weight")))

    @property
    def intercept_(self) -> np.ndarray:
        weight, bias = self.model_.get_parameter("model.weight"), self.model_.model.bias
        return self._by_output(as_numpy(bias if isinstance(bias, Tensor) else weight.new_zeros(len(weight))))

    @property
    def width_(self) -> float:
        if self.kernel not in ("gaussian", "polynomial"):
            raise AttributeError("Only the Gaussian and polynomial kernels have width_.")
        return float(self.model_.get_buffer("model.width"))

    def _task(self, y: np.ndarray, weights: np.ndarray | None, reset: bool) -> Task:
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

    def _model(self, outputs: int, dtype: torch.dtype, exposure: Any) -> nn.Module:
        device = checked_device(self.device or "cpu")
        if self.kernel in (None, "linear"):
            linear = zero_linear(self.n_features_in_, outputs, self.fit_intercept, dtype, device)
            return linear if exposure is None else LinearWithOffset(linear)
        if exposure is not None:
            raise InputError("exposure= needs a linear model. With a kernel, fit the rates and weigh them by it.")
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

    def _inputs(self, X: Any, exposure: Any = None) -> list[Tensor]:
        """New rows as the model takes them. Without an exposure, predictions are for one unit of it."""
        check_is_fitted(self)
        has_offset = isinstance(self.model_.model, LinearWithOffset)
        if exposure is not None and not has_offset:
            raise InputError("The estimator was fitted without exposure=, so it takes none now.")
        with _unchanged_on_error(self):
            X = validate_data(self, X, reset=False, **_INPUTS)
            offsets = _offsets(1.0 if has_offset and exposure is None else exposure, X.shape[0])
        return [as_tensor(part).to(self.model_.get_parameter("model.weight")) for part in (X, *offsets)]

    def _outputs(self, X: Any, exposure: Any = None) -> Tensor:
        inputs = self._inputs(X, exposure)
        with torch.no_grad():
            return self.model_(*inputs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.kernel in (None, "linear")
        return tags


class ArrayInspection:
    """`torchreg.Inspection` in NumPy arrays, without the axis of the outputs if there is only one."""

    def __init__(self, estimator: Estimator, inspection: Inspection) -> None:
        self._estimator, self._inspection = copy.copy(estimator), inspection
        self.outputs, self.losses = as_numpy(inspection.outputs.squeeze(1)), as_numpy(inspection.losses)

    @property
    def leverage(self) -> np.ndarray:
        return as_numpy(self._inspection.leverage)

    @property
    def effective_parameters(self) -> float:
        return self._inspection.effective_parameters

    def standard_error(self, X: Any) -> np.ndarray:
        return as_numpy(self._inspection.standard_error(*self._estimator._inputs(X)).squeeze(1))

    def interval(self, X: Any, level: float = 0.9, exposure: Any = None) -> tuple[np.ndarray, np.ndarray]:
        low, high = self._inspection.interval(*self._estimator._inputs(X, exposure), level=level)
        return as_numpy(low.squeeze(1)), as_numpy(high.squeeze(1))


def _per_row(name: str, values: Any, rows: int) -> np.ndarray:
    values = np.full(rows, values) if isinstance(values, Real) else values
    values = check_array(values, ensure_2d=False, dtype=np.float64, input_name=name)
    if values.shape != (rows,):
        raise InputError(f"{name} needs shape {(rows,)}, not {values.shape}.")
    return values


def _offsets(exposure: Any, rows: int) -> list[np.ndarray]:
    """The column of log exposures, if there are any."""
    if exposure is None:
        return []
    exposure = _per_row("exposure", exposure, rows)
    if (exposure <= 0).any():
        row = int((exposure <= 0).argmax())
        raise InputError(f"The exposure in row {row} is {exposure[row]:g}. It must be above 0: drop that row.")
    return [np.log(exposure)[:, None]]


def as_numpy(tensor: Tensor) -> np.ndarray:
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
