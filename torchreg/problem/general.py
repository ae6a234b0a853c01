"""The general path: outputs and their derivatives for any smooth module, from `torch.func`."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jacrev, vjp, vmap

from ..data.batches import Batch
from ..data.tensors import leaves, to_dtype, with_leaves
from ..errors import InputError
from ..wrapped.layers import differentiable
from ..wrapped.layout import Layout
from .designs import JacobianDesign
from .links import IDENTITY, Link
from .losses import flatten_outputs

ROWS_PER_PASS = 4096
DIRECTIONS_PER_PASS = 32


class TransformError(InputError):
    """Plain autograd can differentiate the model, but `torch.func` cannot."""


class Forward:
    """The model as a function of its trained parameters, computed in `dtype`."""

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        self.layout, self.dtype = layout, dtype
        name_of = {id(parameter): name for name, parameter in layout.trained.items()}
        # One key for each slot of each distinct module. With the default handling of tied weights,
        # `functional_call` does not restore a module that is registered twice.
        self._trained: dict[str, str] = {}
        self._fixed: dict[str, Tensor] = {}
        for prefix, module in layout.model.named_modules():
            for key, tensor in _slots(module, prefix):
                if id(tensor) in name_of:
                    self._trained[key] = name_of[id(tensor)]
                elif tensor.is_floating_point() and tensor.dtype != dtype != layout.dtype:
                    self._fixed[key] = tensor.detach().to(dtype)

    def __call__(self, parameters: Mapping[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = {key: parameters[name].to(self.dtype) for key, name in self._trained.items()} | self._fixed
        args, kwargs = to_dtype((args, kwargs), self.dtype)
        return functional_call(self.layout.model, state, args, kwargs, tie_weights=False)


def _slots(module: nn.Module, prefix: str) -> chain[tuple[str, Tensor]]:
    return chain(
        module.named_parameters(prefix, recurse=False, remove_duplicate=False),
        module.named_buffers(prefix, recurse=False, remove_duplicate=False),
    )


class GeneralMap:
    """Runs the model in float64, unless its own code insists on its dtype."""

    affine = False

    def __init__(self, layout: Layout, data: Batch, link: Link = IDENTITY) -> None:
        self.layout, self.link = layout, link
        self.forward = Forward(layout, torch.float64)
        sample = data.rows(slice(2))
        try:
            self.forward(layout.trained, sample.args, sample.kwargs)
        except RuntimeError:
            self.forward = Forward(layout, layout.dtype)
        self._inputs = [to_dtype((chunk.args, chunk.kwargs), self.forward.dtype) for chunk in data.split(ROWS_PER_PASS)]
        self._by_example = True
        self._check_transforms((sample.args, sample.kwargs))

    def _check_transforms(self, inputs: Any) -> None:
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

    def bend(self, theta: Tensor, gradient: Tensor) -> Tensor:
        parts = [jacrev(grad(product), chunk_size=DIRECTIONS_PER_PASS)(theta) for product in self._products(gradient)]
        return sum(parts[1:], parts[0])

    def to_model(self, theta: Tensor) -> Tensor:
        return theta

    def _run(self, theta: Tensor, inputs: Any) -> Tensor:
        with differentiable(self.layout.model):
            output = self.forward(self.layout.unflatten(theta), *inputs)
        return self.link.natural(flatten_outputs(output, Batch(inputs[0], inputs[1], None).size).double())

    def _products(self, gradient: Tensor) -> list[Callable[[Tensor], Tensor]]:
        """u . f(theta) for each chunk of rows."""

        def product(inputs: Any, part: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda theta: (self._run(theta, inputs) * part).sum()

        return list(map(product, self._inputs, gradient.split(ROWS_PER_PASS)))

    def _jacobian(self, theta: Tensor, inputs: Any) -> Tensor:
        def alone(theta: Tensor, *example: Tensor) -> Tensor:
            return self._run(theta, with_leaves(inputs, [tensor[None] for tensor in example]))[0]

        if self._by_example:
            tensors = leaves(inputs)
            try:
                return vmap(jacrev(alone), in_dims=(None, *[0] * len(tensors)))(theta, *tensors)
            except (RuntimeError, ValueError, TypeError):  # recurrent layers, branches on the data, squeeze()
                self._by_example = False
        # u -> J^T u is linear, so its own transpose gives the columns of J from passes over the whole batch.
        outputs, pull = vjp(lambda theta: self._run(theta, inputs), theta)[:2]
        push = vjp(lambda gradient: pull(gradient)[0], torch.zeros_like(outputs))[1]
        units = torch.eye(len(theta), dtype=theta.dtype, device=theta.device)
        return vmap(push, out_dims=2, chunk_size=DIRECTIONS_PER_PASS)(units)[0].contiguous()
