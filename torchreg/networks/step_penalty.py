"""The penalty as a training loop evaluates it, at every step, and what must not stand beside it."""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..regularizers.l2 import L2Penalty
from ..regularizers.penalties import Penalties, Strengths
from ..tensors import map_arrays

MOST_JOINED = 2**17  # entries; past it, copying the weights costs more than the saved operations


def step_penalty(penalties: Penalties, per_example: Strengths) -> Callable[[], Tensor]:
    """A function that gives the penalty of the model's present weights."""
    trained, (first, *others) = penalties.layout.trained, penalties.items
    weights = [trained[name] for name in first.parameters]
    plain = type(first) is L2Penalty and not (others or first.labels or first.centers) and first.matrix is None
    small = sum(weight.numel() for weight in weights) <= MOST_JOINED
    if not (plain and small and penalties.layout.dtype == penalties.dtype):
        return lambda: full_penalty(penalties, per_example)
    half = per_example[0] / 2

    # A small model's step is spent on dispatching operations, and this form has the fewest.
    def joined() -> Tensor:
        flat = torch.cat([weight.reshape(-1) for weight in weights])
        return half * flat.dot(flat)

    return joined


def full_penalty(penalties: Penalties, per_example: Strengths) -> Tensor:
    """In float32 at least: in half precision a sum of squares overflows, and products with a matrix cancel."""
    weights = {name: weight.to(penalties.dtype) for name, weight in penalties.layout.trained.items()}
    with torch.autocast(penalties.layout.device.type, enabled=False):
        return penalties.value(weights, per_example)


def check_optimizer(optimizer: torch.optim.Optimizer, penalties: Penalties) -> None:
    name_of = {id(penalties.layout.trained[name]): name for name in penalties.parameters}
    for group in optimizer.param_groups:
        decayed = [name_of[id(parameter)] for parameter in group["params"] if id(parameter) in name_of]
        if decayed and isinstance(optimizer, torch.optim.SparseAdam):
            raise InputError(
                f"SparseAdam cannot take the dense gradient that reg.penalty() gives {decayed[0]}. "
                "Use reg.attach(optimizer, loader, epochs=...) in place of penalty and update."
            )
        if decayed and group.get("weight_decay"):
            raise InputError(
                f"{type(optimizer).__name__} has weight_decay={group['weight_decay']:g} on {decayed[0]}, which "
                "reg.penalty() already regularizes. Build it with weight_decay=0; AdamW's default is 0.01. "
                "Or keep it, and learn it with reg.attach."
            )


class _Touch(torch.autograd.Function):
    """A zero that depends on the weights, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return (None,) * ctx.count


def reaching_all(penalties: Penalties, output: Any) -> Any:
    """DDP takes a weight that the output does not reach for unused, and fails when the penalty then reaches it."""
    weights = [penalties.layout.trained[name] for name in penalties.parameters]
    zero = _Touch.apply(*weights)
    if isinstance(output, MutableMapping):  # in place, to keep its class
        for key, value in list(output.items()):
            output[key] = reaching_all(penalties, value) if isinstance(value, Tensor) else value
        return output
    return map_arrays(lambda part: part + zero if part.requires_grad else part, output)
