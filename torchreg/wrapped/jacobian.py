"""The model as a function of its trained parameters, and each example's derivatives in them."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vjp, vmap

from ..batch import Batch
from ..tensors import flatten_outputs, leaves, to_dtype, with_leaves
from .layers import differentiable, is_recurrent
from .layout import Layout

ByName = Mapping[str, Tensor]


class Forward:
    """Gives the (n, K) matrix of outputs, computed in `dtype` and passed through `link`."""

    def __init__(self, layout: Layout, dtype: torch.dtype, link: Callable[[Tensor], Tensor] = lambda f: f) -> None:
        self.layout, self.dtype, self.link = layout, dtype, link
        self._vectorises = True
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

    def __call__(self, parameters: ByName, batch: Batch) -> Tensor:
        state = {key: parameters[name].to(self.dtype) for key, name in self._trained.items()} | self._fixed
        args, kwargs = to_dtype(batch[:2], self.dtype)
        output = functional_call(self.layout.model, state, args, kwargs, tie_weights=False)
        return self.link(flatten_outputs(output, batch.size))

    def jacobians(self, parameters: ByName, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        """J_i^T v for each example i and each of its directions v, by name, as (n, directions, *shape).

        `directions` is (n, directions, K). With the shape (blocks, directions, rows, K), consecutive rows form
        blocks, and each direction sums over a block. Trained parameters that are not given keep their values.
        """
        directions = directions[:, :, None] if directions.ndim == 3 else directions
        inputs, rows = batch._replace(targets=None, weights=None, groups=None), directions.shape[2]
        constants = {name: parameter.detach() for name, parameter in self.layout.trained.items()}

        def outputs(varied: ByName, block: Batch) -> Tensor:
            return self({**constants, **varied}, block)

        def of_block(varied: ByName, along: Tensor, *tensors: Tensor) -> Any:
            values, pull = vjp(partial(outputs, block=with_leaves(inputs, tensors)), varied)[:2]
            return vmap(pull)(along.to(values.dtype))[0]

        with differentiable(self.layout.model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            if self._vectorises:
                # A recurrent layer makes its first state unbatched, unless its weights are batched too.
                axis = 0 if is_recurrent(self.layout.model) else None
                varied = {name: value.detach() for name, value in parameters.items()}
                if axis is not None:
                    varied = {name: value.expand(len(directions), *value.shape) for name, value in varied.items()}
                try:
                    blocks = [tensor.unflatten(0, (-1, rows)) for tensor in leaves(inputs)]
                    return vmap(of_block, (axis, 0, *[0] * len(blocks)))(varied, directions, *blocks)
                except (RuntimeError, ValueError, TypeError, IndexError):
                    self._vectorises = False  # branches on the data, checkpoints, custom functions
            each = [
                _pulled(partial(outputs, block=block), parameters, along)
                for block, along in zip(inputs.split(rows), directions, strict=True)
            ]
        return dict(zip(parameters, map(torch.stack, zip(*each, strict=True)), strict=True))


def _pulled(function: Callable[[ByName], Tensor], parameters: ByName, directions: Tensor) -> list[Tensor]:
    """By plain autograd, which can differentiate every model."""
    with torch.enable_grad():
        varied = {name: value.detach().requires_grad_() for name, value in parameters.items()}
        outputs = function(varied)
        each = [derivatives((outputs * along).sum(), list(varied.values()), keep=True) for along in directions]
    return [torch.stack(parts) for parts in zip(*each, strict=True)]


def derivatives(total: Tensor, tensors: list[Tensor], keep: bool = False) -> list[Tensor]:
    """Zeros for the tensors on which `total` does not depend. `keep` keeps the graph."""
    if not tensors or not total.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return list(torch.autograd.grad(total, tensors, retain_graph=keep, materialize_grads=True))


def _slots(module: nn.Module, prefix: str) -> chain[tuple[str, Tensor]]:
    return chain(
        module.named_parameters(prefix, recurse=False, remove_duplicate=False),
        module.named_buffers(prefix, recurse=False, remove_duplicate=False),
    )
