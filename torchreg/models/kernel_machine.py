"""A kernel expansion whose L2 penalty is its RKHS norm."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..errors import InputError
from ..regularizers.l2 import L2
from ..regularizers.patterns import suggestion
from ..tensors import check_finite, join_rows, map_arrays
from ..tuning.loop import Outcome
from ..tuning.request import DataShapedModel, FitRequest
from ..wrapped.layout import widest_float
from .kernel_fit import HELD_ENTRIES, KernelFit
from .kernels import Kernel, gaussian, polynomial

KERNELS = ("gaussian", "polynomial", "linear")
MAPPED_ROWS = 4096


class KernelMachine(DataShapedModel):
    """f(x) = sum_i c_i K(x, centres_i) + bias, with outputs of shape (n, outputs).

    `Regularized(KernelMachine(), loss).fit(data)` takes the centres from the data and penalises c^T K c / 2.
    Until then the expansion is empty. `weight` holds f in an orthonormal basis, so its squared norm is c^T K c.

    Args:
        kernel: "gaussian", exp(-|a - b|^2 / (2 width^2)); "polynomial", (1 + a . b / width^2)^degree; "linear",
            a . b; or a function from two float64 matrices of rows to the matrix of their kernel values.
            The default is "gaussian", or "linear" if there is a feature map.
        outputs: One for each target or class.
        width: Learned by the same score as the strength, unless it is given.
        degree: Of the polynomial kernel.
        feature_map: A fixed function or module, applied to the inputs before the kernel.
        centres: How many training rows serve as centres. By default up to 2,000; a search for the width stops
            at 500 if the score has all but ceased to fall.
        bias: Whether to add an unpenalised constant.
    """

    centres: Tensor
    lower: Tensor  # L of K(centres, centres) = L L^T
    width: Tensor

    def __init__(
        self,
        kernel: str | Kernel | None = None,
        outputs: int = 1,
        *,
        width: float | None = None,
        degree: int = 3,
        feature_map: Callable[[Tensor], Tensor] | None = None,
        centres: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        kernel = kernel if kernel is not None else "gaussian" if feature_map is None else "linear"
        _check_settings(kernel, width, outputs=outputs, degree=degree, centres=1 if centres is None else centres)
        self.outputs, self.degree, self.most_centres, self.learns_width = outputs, degree, centres, width is None
        self.weight = nn.Parameter(torch.zeros(outputs, 0, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_zeros(outputs)) if bias else None
        self.kernel, self.feature_map = kernel, feature_map
        for name in ("centres", "lower"):
            self.register_buffer(name, torch.zeros(0, 0, dtype=torch.float64, device=self._exact_device))
        self.register_buffer("width", self.lower.new_full((), width or math.nan))

    @property
    def coefficients(self) -> Tensor:
        """c, with one row for each row of `centres` and one column for each output."""
        if self.kernel == "linear":
            raise InputError("A linear kernel keeps no centres. Its `weight` is sum_i c_i x_i.")
        return torch.linalg.solve_triangular(self.lower.T, self.weight.to(self.lower.device).double().T, upper=True)

    def forward(self, x: Tensor) -> Tensor:
        points = self._points(x)
        known = self.weight.shape[1] if self.kernel == "linear" else self.centres.shape[1]
        if not known:
            values = self.weight.new_zeros(len(points), self.outputs)
        elif known != points.shape[1]:
            raise InputError(f"The kernel machine was fitted on {known} features, not {points.shape[1]}.")
        elif self.kernel == "linear":
            values = points.to(self.weight.dtype) @ self.weight.T
        else:
            centres, coefficients, width = self.centres, self.coefficients, float(self.width)
            parts = points.to(centres.device).double().split(HELD_ENTRIES // 4 // len(centres))
            values = torch.cat([self._similarities(part, centres, width) @ coefficients for part in parts])
        values = values.to(self.weight.dtype).to(self.weight.device)
        return values if self.bias is None else values + self.bias

    def check_regularizer(self, regularizer: Any) -> None:
        plain = isinstance(regularizer, L2) and regularizer.center is None and regularizer.matrix is None
        if not (plain and isinstance(regularizer.per, str) and regularizer.per in ("model", "output")):
            raise InputError(
                'A kernel machine is penalised by its RKHS norm: use L2(), or L2(per="output"). '
                "For another penalty, compute the features yourself and fit an nn.Linear."
            )
        expected = ["weight"] + ["bias"] * (self.bias is not None)
        if [name for name, parameter in self.named_parameters() if parameter.requires_grad] != expected:
            raise InputError(
                "A kernel machine trains its weight and bias, and nothing else. Leave those two trainable, and "
                "freeze the kernel and the feature map with requires_grad_(False)."
            )

    def adapt(self, request: FitRequest, solve: Callable[[FitRequest], Outcome]) -> Outcome:
        data = join_rows([self._mapped(part) for batch in request.examples for part in self._parts(batch)])
        points = data.args[0]
        check_finite(points, "features")
        fit = KernelFit(request, solve, data, self.outputs, self.bias is not None)
        if self.kernel == "linear":
            outcome, columns = fit.linear(points, points.shape[1], request.reporter), points.shape[1]
        else:
            if self.learns_width and isinstance(self.kernel, str):
                found = fit.search(self._similarities, self._scale_of(points), self.most_centres)
            else:
                found = fit.at(self._similarities, float(self.width), self.most_centres, request.reporter)
            self.centres.data, self.lower.data = found.centres, found.lower.clone()  # not a view of all features
            self.width.fill_(found.width)
            outcome, columns = found.outcome, len(found.centres)
        self.weight.data, self.weight.grad = self.weight.new_zeros(self.outputs, columns), None
        return outcome

    def extra_repr(self) -> str:
        return f"kernel={self.kernel!r}, outputs={self.outputs}, width={self.width:.4g}, centres={len(self.centres)}"

    @property
    def _exact_device(self) -> torch.device:
        """The model's, unless that has no float64."""
        return self.weight.device if widest_float(self.weight.device) == torch.float64 else torch.device("cpu")

    def _parts(self, batch: Batch) -> list[Batch]:
        return [batch] if self.feature_map is None else list(batch.split(MAPPED_ROWS))

    def _mapped(self, batch: Batch) -> Batch:
        return batch._replace(args=(self._points(*batch.args, **batch.kwargs).double(),), kwargs={})

    def _points(self, x: Tensor) -> Tensor:
        points = x if self.feature_map is None else self.feature_map(x)
        if not isinstance(points, Tensor):
            raise InputError(f"The kernel reads one tensor, not a {type(points).__name__}. Give one by feature_map=.")
        if not points.is_sparse:
            return points.flatten(1) if points.ndim > 1 else points[:, None]
        if self.kernel != "linear":
            raise InputError('Only kernel="linear" takes sparse inputs. Make them dense, or reduce them first.')
        return points

    def _similarities(self, a: Tensor, b: Tensor, width: float) -> Tensor:
        if isinstance(self.kernel, str):
            return gaussian(a, b, width) if self.kernel == "gaussian" else polynomial(a, b, width, self.degree)
        values = self.kernel(a, b)
        if not isinstance(values, Tensor) or values.shape != (len(a), len(b)):
            got = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise InputError(f"For {len(a)} and {len(b)} rows the kernel must give a tensor of that shape, not {got}.")
        return values.double()

    def _scale_of(self, points: Tensor) -> float:
        """The root mean square distance of the points from their mean; from 0 for the polynomial kernel."""
        squares = points.var(0, correction=0) if self.kernel == "gaussian" else points.square().mean(0)
        return float(squares.sum().sqrt()) or 1.0

    def _apply(self, *args: Any, **kwargs: Any) -> "KernelMachine":
        """Move the buffers with the model, but keep them float64: L is too ill-conditioned to round."""
        buffers, self._buffers = self._buffers, {}
        super()._apply(*args, **kwargs)
        self._buffers = map_arrays(lambda buffer: buffer.to(self._exact_device), buffers)
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Take the saved expansion's size."""
        for name in ("centres", "lower", "weight"):
            if (saved := state_dict.get(prefix + name)) is not None and saved.ndim == 2:
                own = getattr(self, name)
                shape = (self.outputs, saved.shape[1]) if name == "weight" else saved.shape
                if own.shape != shape:
                    own.data, own.grad = own.new_zeros(shape), None
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_settings(kernel: Any, width: float | None, **counts: int) -> None:
    if not callable(kernel) and kernel not in KERNELS:
        raise InputError(f"Unknown kernel {kernel!r}. {suggestion(str(kernel), KERNELS)}")
    if width is not None and kernel not in ("gaussian", "polynomial"):
        raise InputError("Only the Gaussian and polynomial kernels have a width. Leave width= out.")
    if width is not None and not (isinstance(width, Real) and 0 < width < math.inf):
        raise InputError(f"width must be positive and finite, or None to learn it; got {width!r}.")
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"{name} must be a whole number of 1 or more; got {count!r}.")
