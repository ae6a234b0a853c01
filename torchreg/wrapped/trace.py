"""Record what a model's layers take and give during its calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .layers import eager


class Call(NamedTuple):
    module: nn.Module
    inputs: tuple[Any, ...]  # positional, then by keyword
    output: Any


@contextmanager
def traced(modules: Iterable[nn.Module], copy: bool = False) -> Iterator[list[Call]]:
    """The calls of `modules` within this context, in the order in which they return.

    With `copy` the model goes on with a copy of each output, so that an in-place activation spares the record.
    """
    calls: list[Call] = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        calls.append(Call(module, (*args, *kwargs.values()), output))
        return output.clone() if copy and isinstance(output, Tensor) else None

    with ExitStack() as stack, eager():
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield calls


def activation_entries(run: Callable[[], object], rows: int) -> int:
    """The numbers that a backward pass through `run` keeps for each of its `rows` examples."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and any(size % rows == 0 for size in tensor.shape[:2]):  # else they are weights
            kept[tensor.data_ptr()] = tensor.numel()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        run()
    return sum(kept.values()) // rows
