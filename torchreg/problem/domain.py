"""Check a loss's arguments before they reach a kernel. CUDA answers a bad one with an assert that ends the process."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..errors import InputError


def refuse_targets(bad: Tensor, target: Tensor, needs: str, first_row: int = 0, rows: int | None = None) -> None:
    """Name the first row in which `bad` holds. Give the number of `rows` if they may have been flattened."""
    if bad.any():
        at = int(bad.reshape(-1).nonzero()[0])
        row = first_row + at * (rows or len(bad)) // bad.numel()
        raise InputError(
            f"The target in row {row} is {target.reshape(-1)[at].item():g}, out of range: {needs}. Recode the targets."
        )


class CheckedCalls(TorchFunctionMode):
    """Refuses labels and probabilities that are out of range, in whatever a loss calls on `rows` examples."""

    def __init__(self, rows: int, first_row: int = 0) -> None:
        super().__init__()
        self.rows, self.first_row = rows, first_row
        self.chances: Tensor | None = None  # what a binary cross-entropy has read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.binary_cross_entropy:
            self.chances, target = args[:2]
            self._refuse((target < 0) | (target > 1), target, "targets from 0 to 1")
            if not ((args[0] >= 0) & (args[0] <= 1)).all():
                raise InputError(
                    "binary_cross_entropy needs probabilities, but the model gives other values. "
                    "Use binary_cross_entropy_with_logits."
                )
        elif func in (F.cross_entropy, F.nll_loss):
            self._check_index(args[1], args[0].shape[min(args[0].ndim - 1, 1)], kwargs["ignore_index"])
        elif func is F.multi_margin_loss:
            self._check_index(args[1], args[0].shape[-1])
        elif func is F.embedding:
            self._check_index(args[0], len(args[1]))
        elif func is F.one_hot:
            classes = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
            self._check_index(args[0], classes if classes > 0 else int(args[0].max()) + 1)
        elif func in (torch.gather, Tensor.gather, torch.index_select, Tensor.index_select):
            given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
            self._check_index(given["index"], given["input"].shape[given["dim"]])
        elif func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            for size, index in zip(args[0].shape, indices, strict=False):
                if index is None or index is ... or getattr(index, "dtype", None) == torch.bool:
                    break  # later indices no longer match their dimensions
                self._check_index(index, size, lowest=-size)
        return func(*args, **kwargs)

    def _check_index(self, index: Any, size: int, ignored: int = 0, lowest: int = 0) -> None:
        if isinstance(index, Tensor) and not index.is_floating_point():
            bad = ((index < lowest) | (index >= size)) & (index != ignored)
            self._refuse(bad, index, f"class indices from 0 to {size - 1}")

    def _refuse(self, bad: Tensor, target: Tensor, allowed: str) -> None:
        refuse_targets(bad, target, f"the loss needs {allowed}", self.first_row, self.rows)


class NanOutsideChances(TorchFunctionMode):
    """A trial step may take a probability out of its range. The loss is then NaN, as a logarithm's would be."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.binary_cross_entropy:
            return func(*args, **(kwargs or {}))
        inside = (args[0] >= 0) & (args[0] <= 1)
        values = func(args[0].where(inside, 0.5), *args[1:], **(kwargs or {}))
        return values.where(inside if values.ndim else inside.all(), torch.nan)
