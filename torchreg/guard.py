"""Leave the user's model as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager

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
def undone_on_error(module: nn.Module) -> Iterator[None]:
    """Put trained weights, buffers and `requires_grad` flags back after any error or Ctrl-C."""
    flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    changing = [parameter for parameter, trained in flags if trained] + list(module.buffers())
    saved = [tensor.detach().clone() for tensor in changing]
    try:
        yield
    except BaseException:
        with torch.no_grad():
            for tensor, value in zip(changing, saved, strict=True):
                if tensor.shape == value.shape:
                    tensor.copy_(value)
                else:
                    tensor.data = value
        for parameter, trained in flags:
            parameter.requires_grad_(trained)
        raise


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Shut out the caller's autocast and inference mode, and record gradients only on request."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), torch.no_grad():
        yield
