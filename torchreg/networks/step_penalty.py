"""The penalty as a training loop evaluates it, at every step."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..regularizers.l2 import L2Penalty
from ..regularizers.penalties import Penalties, Strengths

MOST_JOINED = 2**17  # entries; past it, copying the weights costs more than the saved operations


def step_penalty(penalties: Penalties, per_example: Strengths) -> Callable[[], Tensor]:
    """A function that gives the penalty of the model's present weights."""
    trained, (first, *others) = penalties.layout.trained, penalties.items
    weights = [trained[name] for name in first.parameters]
    plain = type(first) is L2Penalty and not (others or first.labels or first.centers) and first.matrix is None
    small = sum(weight.numel() for weight in weights) <= MOST_JOINED
    if not (plain and small and penalties.layout.dtype == penalties.dtype):
        return lambda: penalties.value(trained, per_example)
    half = per_example[0] / 2

    # A small model's step is spent on dispatching operations, and this form has the fewest.
    def joined() -> Tensor:
        flat = torch.cat([weight.reshape(-1) for weight in weights])
        return half * flat.dot(flat)

    return joined
