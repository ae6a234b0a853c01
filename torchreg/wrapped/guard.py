"""Leave the user's model as it was found."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def modes_kept(module: nn.Module) -> Iterator[None]:
    """Restore each submodule's train or eval mode on the way out."""
    modes = [(child, child.training) for child in module.modules()]
    try:
        yield
    finally:
        for child, training in modes:
            child.training = training


@contextmanager
def gradients_kept(module: nn.Module) -> Iterator[None]:
    """Hand back each parameter's `.grad` on the way out."""
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


class Snapshot:
    """A copy of a module's trained weights, buffers and `requires_grad` flags.

    `replaces_own` promises that the module's own buffers are only ever replaced, so that they need no copy.
    """

    def __init__(self, module: nn.Module, replaces_own: bool = False) -> None:
        self._flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
        self._weights = [(parameter, parameter.detach().clone()) for parameter, trained in self._flags if trained]
        self._buffers = [
            (owner, name, buffer, buffer if replaces_own and owner is module else buffer.clone())
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]

    def restore(self) -> None:
        for owner, name, buffer, _ in self._buffers:
            setattr(owner, name, buffer)
        for tensor, value in self._weights + [(buffer, value) for _, _, buffer, value in self._buffers]:
            if tensor.shape == value.shape:
                tensor.detach().copy_(value)
            else:
                tensor.data = value.clone()
        for parameter, trained in self._flags:
            parameter.requires_grad_(trained)

    def weights_moved(self) -> bool:
        return not all(parameter.equal(value) for parameter, value in self._weights)


@contextmanager
def undone_on_error(module: nn.Module, replaces_own: bool = False) -> Iterator[None]:
    """Put trained weights, buffers and `requires_grad` flags back after any error or Ctrl-C."""
    snapshot = Snapshot(module, replaces_own)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Shut out the caller's autocast and inference mode, and record gradients only on request."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), torch.no_grad():
        yield


@contextmanager
def random_state_kept(device: torch.device, loader: Any) -> Iterator[None]:
    """Restore the generators of PyTorch, NumPy and Python, and those of a DataLoader and its sampler."""
    sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, sampler, getattr(sampler, "sampler", None), getattr(loader, "sampler", None))
    with ExitStack() as stack:
        accelerators = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for owner in owners:
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        yield
