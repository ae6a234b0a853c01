"""The trained parameters of a model as one flat vector."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError


def checked_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    return model


def checked_device(name: Any) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f'The device {name!r} cannot be used here: {error}. Use "cpu".') from error


def widest_float(device: torch.device) -> torch.dtype:
    """Float64, or float32 on a device that has none, such as Apple's MPS."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and `DistributedDataParallel`, which `torch.func` cannot enter."""
    while True:
        if "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        elif isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        else:
            return model


class Layout:
    """Names, shapes and positions of the parameters that require gradients.

    Those of the loss, `of_loss`, stand last in the flat vector. They are not in `trained`, so no penalty sees them.
    """

    def __init__(self, model: nn.Module, loss: object = None) -> None:
        self.model = unwrap(checked_module(model))
        named = dict(self.model.named_parameters())
        if any(nn.parameter.is_lazy(parameter) for parameter in named.values()):
            raise InputError("The model has lazy parameters. Call it once on a batch before wrapping it.")
        self.trained = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        if not self.trained:
            raise InputError("The model has no trainable parameter. Set requires_grad=True on at least one.")
        if any(parameter.is_inference() for parameter in self.trained.values()):
            raise InputError("The model was built under inference_mode, so it cannot be trained. Build it outside.")
        devices = {parameter.device for parameter in named.values()}
        if len(devices) > 1:
            raise InputError(
                f"The model's parameters lie on several devices ({', '.join(sorted(map(str, devices)))}). "
                "Move them to one with model.to(device)."
            )
        first = next(iter(self.trained.values()))
        self.device, self.dtype = first.device, first.dtype
        self.wide = widest_float(self.device)  # of strengths and flat vectors
        self.shapes = {name: parameter.shape for name, parameter in self.trained.items()}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        in_model = set(map(id, named.values()))
        in_loss = loss.named_parameters() if isinstance(loss, nn.Module) else ()
        self.of_loss = {name: value for name, value in in_loss if value.requires_grad and id(value) not in in_model}
        self.loss_sizes = [parameter.numel() for parameter in self.of_loss.values()]
        self.size = sum(self.sizes) + sum(self.loss_sizes)

    def require_float64(self, what: str) -> None:
        if self.wide != torch.float64:
            raise InputError(f"{what} computes in float64, which {self.device} has not. Move the model to the CPU.")

    def flatten(self, parameters: Mapping[str, Tensor]) -> Tensor:
        """One vector, in this layout's order."""
        of_loss = [parameter.detach().reshape(-1).to(self.device) for parameter in self.of_loss.values()]
        return torch.cat([parameters[name].reshape(-1) for name in self.shapes] + of_loss).to(self.wide)

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        """Views of `theta` by parameter name."""
        parts = theta.split(self.sizes + self.loss_sizes)[: len(self.sizes)]
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def positions(self) -> dict[str, Tensor]:
        """For each parameter, where its entries stand in the flat vector."""
        return self.unflatten(torch.arange(self.size, device=self.device))

    def read(self) -> Tensor:
        return self.flatten(self.trained).detach()

    def write(self, theta: Tensor) -> None:
        with torch.no_grad():
            for name, value in self.unflatten(theta).items():
                self.trained[name].copy_(value)
            tail = theta.split(self.sizes + self.loss_sizes)[len(self.sizes) :]
            for parameter, value in zip(self.of_loss.values(), tail, strict=True):
                parameter.copy_(value.view_as(parameter))

    def noise(self, seed: int) -> Tensor:
        """A standard normal vector for probing."""
        return seeded_normal((self.size,), seed, self.device)


def seeded_normal(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    """Standard normal numbers that leave the global random state alone."""
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device, dtype=widest_float(device))
