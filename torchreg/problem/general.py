"""The general path: outputs and their derivatives for any smooth module, from `torch.func`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import grad, jacrev, vjp

from ..batch import Batch
from ..errors import InputError
from ..tensors import to_dtype
from ..wrapped.jacobian import Forward
from ..wrapped.layers import differentiable
from ..wrapped.layout import Layout
from .designs import JacobianDesign
from .links import IDENTITY, Link

ROWS_PER_PASS = 4096
DIRECTIONS_PER_PASS = 32


class TransformError(InputError):
    """Plain autograd can differentiate the model, but `torch.func` cannot."""


class GeneralMap:
    """Runs the model in float64, unless its own code insists on its dtype."""

    affine = False

    def __init__(self, layout: Layout, data: Batch, link: Link = IDENTITY) -> None:
        self.layout = layout
        self.forward = Forward(layout, torch.float64, link.natural)
        data = data._replace(targets=None, weights=None, groups=None)
        sample = data.rows(slice(2))
        try:
            self.width = self.forward(layout.trained, sample).shape[1]
        except RuntimeError:
            self.forward = Forward(layout, layout.dtype, lambda outputs: link.natural(outputs.double()))
            self.width = self.forward(layout.trained, sample).shape[1]
        self._inputs = [to_dtype(chunk, self.forward.dtype) for chunk in data.split(ROWS_PER_PASS)]
        self._check_transforms(sample)

    def _check_transforms(self, inputs: Batch) -> None:
        try:
            vjp(lambda theta: self._run(theta, inputs), self.layout.read())
        except RuntimeError as error:
            raise TransformError(
                f"torch.func cannot differentiate the model: {error} Turn off activation checkpointing, give each "
                'autograd.Function a setup_context, or use method="auto", which needs neither.'
            ) from error

    def outputs(self, theta: Tensor) -> Tensor:
        return torch.cat([self._run(theta, inputs) for inputs in self._inputs])

    def pull(self, theta: Tensor, gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            at = theta.detach().requires_grad_()
            parts = [torch.autograd.grad(product(at), at)[0] for product in self._products(gradient)]
        return sum(parts[1:], parts[0])

    def design(self, theta: Tensor) -> JacobianDesign:
        return JacobianDesign(torch.cat([self._jacobian(theta, inputs) for inputs in self._inputs]))

    def model_curvature(self, theta: Tensor, gradient: Tensor) -> Tensor:
        parts = [jacrev(grad(product), chunk_size=DIRECTIONS_PER_PASS)(theta) for product in self._products(gradient)]
        return sum(parts[1:], parts[0])

    def to_model(self, theta: Tensor) -> Tensor:
        return theta

    def _run(self, theta: Tensor, inputs: Batch) -> Tensor:
        with differentiable(self.layout.model):
            return self.forward(self.layout.unflatten(theta), inputs).double()

    def _products(self, gradient: Tensor) -> list[Callable[[Tensor], Tensor]]:
        """u . f(theta) for each chunk of rows."""

        def product(inputs: Batch, part: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda theta: (self._run(theta, inputs) * part).sum()

        return list(map(product, self._inputs, gradient.split(ROWS_PER_PASS)))

    def _jacobian(self, theta: Tensor, inputs: Batch) -> Tensor:
        units = torch.eye(self.width, dtype=theta.dtype, device=theta.device).expand(inputs.size, -1, -1)
        parts = self.forward.jacobians(self.layout.unflatten(theta), inputs, units).values()
        return torch.cat([part.reshape(*units.shape[:2], -1) for part in parts], 2)
