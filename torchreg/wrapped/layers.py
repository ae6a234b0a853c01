"""Right derivatives of every order through PyTorch's layers.

Several fused kernels have missing or silently wrong higher derivatives. They are swapped for their plain
formulas while torchreg runs the model, which itself is never edited.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


def _standardised(values: Tensor, dimensions: tuple[int, ...], eps: float) -> Tensor:
    centred = values - values.mean(dimensions, keepdim=True)
    return centred * (centred.square().mean(dimensions, keepdim=True) + eps).rsqrt()


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    output = _standardised(input, tuple(range(-len(normalized_shape), 0)), eps)
    output = output if weight is None else output * weight
    return output if bias is None else output + bias


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    by_channel = (-1, *[1] * (input.ndim - 2))
    output = _standardised(input, tuple(range(2, input.ndim)), eps)
    output = output if weight is None else output * weight.view(by_channel)
    return output if bias is None else output + bias.view(by_channel)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.ndim) if axis != dim]  # dim=-1 means the whole tensor
    squares = v.square().sum(others, keepdim=True) if others else v.square()
    return g * v * squares.rsqrt()


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, *_: Any, **__: Any) -> Tensor:
    """Dense, with the padding row a constant at every order, as it is in training."""
    rows = torch.embedding(weight, input)
    if padding_idx is None:
        return rows
    return rows.where((input != padding_idx % len(weight))[..., None], rows.detach())


def _embedding_bag(input: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor:
    if input.ndim != 2:  # bags by offsets have no row per example, so they never reach torchreg as a batch
        options["sparse"] = False
        return F.embedding_bag(input, weight, offsets, **options)
    padding, scales = options.get("padding_idx"), options.get("per_sample_weights")
    kept = (input != (-1 if padding is None else padding % len(weight)))[..., None]
    rows = torch.embedding(weight, input) * (1 if scales is None else scales[..., None])
    mode = options.get("mode", "mean")
    if mode == "max":
        return rows.where(kept, -torch.inf).amax(1).where(kept.any(1), 0)
    total = (rows * kept).sum(1)
    return total if mode == "sum" else total / kept.sum(1).clamp(min=1)


_PLAIN: dict[Any, Callable[..., Tensor]] = {
    F.layer_norm: _layer_norm,
    F.instance_norm: _instance_norm,
    torch._weight_norm: _weight_norm,
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
}


class _PlainFormulas(TorchFunctionMode):
    """Under any such mode, attention layers also leave their fused inference path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _PLAIN.get(func, func)(*args, **(kwargs or {}))


def _shared(setting: Callable[[], Iterator[None]]) -> Callable[[], AbstractContextManager[None]]:
    """For a setting of the whole process: the first thread to enter makes it, and the last to leave undoes it."""
    lock, stack, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def context() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                stack.enter_context(contextmanager(setting)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return context


@_shared
def eager() -> Iterator[None]:
    """Run compiled modules without their compiled code, which they keep for later."""
    # Without that module nothing is compiled, and its import takes a second.
    with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


@_shared
def _plain_attention() -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH):
        yield


@_shared
def _plain_recurrence() -> Iterator[None]:
    """The fused kernels lack second derivatives, and cuDNN's has no backward pass in eval mode."""
    with ExitStack() as stack:
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        yield


def is_recurrent(model: nn.Module) -> bool:
    return any(isinstance(module, nn.RNNBase) for module in model.modules())


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Calls of `model` in this context can be differentiated to any order, also under `torch.func`."""
    with _plain_recurrence() if is_recurrent(model) else nullcontext(), eager(), _plain_attention(), _PlainFormulas():
        yield
