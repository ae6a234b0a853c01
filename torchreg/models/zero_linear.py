"""A linear layer for fits that the library sets up itself."""

import torch
from torch import nn


def zero_linear(features: int, outputs: int, bias: bool, dtype: torch.dtype, device: torch.device) -> nn.Linear:
    """An `nn.Linear` of zeros, whose making leaves the global random state alone."""
    linear = nn.Linear(features, outputs, bias, device="meta")
    for name, parameter in list(linear.named_parameters()):
        setattr(linear, name, nn.Parameter(torch.zeros(parameter.shape, dtype=dtype, device=device)))
    return linear
