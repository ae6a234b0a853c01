"""The user's own loss function or module: how to call it, and whether it couples the examples."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from ..errors import InputError
from ..tensors import flatten_outputs, leaves, map_arrays, take_rows, unflatten_outputs, with_leaves
from ..wrapped.jacobian import derivatives
from .domain import CheckedCalls, NanOutsideChances

Parameters = Mapping[str, Tensor]


def called(loss: Any, parameters: Parameters | None, *arguments: Any) -> Any:
    """With `parameters` in place of the loss's own. Its other tensors follow the output's dtype and device."""
    like, state = leaves(arguments)[0], {}
    for name, value in (*loss.named_parameters(), *loss.named_buffers()) if isinstance(loss, nn.Module) else ():
        if (cast := value.to(like.device, like.dtype if value.is_floating_point() else None)) is not value:
            state[name] = cast
    state.update(parameters or {})
    return functional_call(loss, state, arguments) if state else loss(*arguments)


def tiled(output: Any, rows: int) -> Any:
    """So many rows that repeat those of `output`, and so lie in the loss's domain."""
    first = leaves(output)[0]
    return output if len(first) == rows else take_rows(output, torch.arange(rows, device=first.device) % len(first))


def of_one_row(
    mean: Callable[..., Tensor], output: Any, target: Any, parameters: Parameters | None = None, copies: int = 2
) -> Tensor:
    """The user's loss is shown two copies of the row, since it may squeeze a lone one away."""
    return mean(*map_arrays(lambda part: part.expand(copies, *part.shape), (output, target)), parameters)


class RowByRow:
    """Calls `function(*trees, **common)` on each row of the trees alone, and stacks the results."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.vectorises = function, True

    def __call__(self, *trees: Any, **common: Any) -> Tensor:
        def of_row(*tensors: Tensor) -> Tensor:
            return self.function(*with_leaves(trees, tensors), **common)

        if self.vectorises:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return vmap(of_row)(*leaves(trees))
            except (RuntimeError, ValueError):
                self.vectorises = False  # it branches on its data, or selects by a mask
        return torch.stack([of_row(*row) for row in zip(*leaves(trees), strict=True)])


class FunctionLoss:
    """The function may give one value per example or per output, or their mean or sum."""

    _shape: tuple[int, ...] | None
    _floats: bool

    def __init__(self, loss: Any, output: Any, target: Any) -> None:
        """Tries the ways to call it on a few rows. (n, 1) against (n,) silently mixes the examples, so a way under
        which none mix comes first."""
        self.chances: Tensor | None = None
        self._sums_outputs = getattr(loss, "reduction", None) == "batchmean"
        self._alone = RowByRow(partial(of_one_row, self.mean))
        cause, coupled = "", None
        for way in _ways(loss, output, target):
            self.function, self._shape, self._floats = way
            try:
                self.chances = self.check_range(output, target)
                self.examine(output, target)
                if not self.couples and self._agrees(loss, output, target):
                    return
                if self.couples and self.function is loss and self._raw(output, target).squeeze().ndim < 2:
                    coupled = coupled or way
                cause = cause or "its values for one example depend on the other examples"
            except InputError:
                raise
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
                cause = cause or f"it raised {error!r}"
        if coupled is None:
            raise InputError(f"The loss must give one value per example, or their mean, but {cause}.")
        self.function, self._shape, self._floats = coupled
        self.examine(output, target)

    def __call__(self, output: Any, target: Any, parameters: Parameters | None = None) -> Tensor:
        if self.reduces:
            return self._alone(output, target, parameters=parameters)
        values = self._raw(output, target, parameters).reshape(len(leaves(output)[0]), -1)
        return values.sum(1) if self._sums_outputs else values.mean(1)

    def mean(self, output: Any, target: Any, parameters: Parameters | None = None) -> Tensor:
        if not self.reduces:
            return self(output, target, parameters).mean()
        return self._raw(output, target, parameters).reshape(()) / (len(leaves(output)[0]) if self._sums else 1)

    def align(self, output: Any, target: Any) -> Any:
        dtype = leaves(output)[0].dtype
        target = map_arrays(
            lambda t: t.to(dtype) if self._floats or t.is_floating_point() or t.dtype == torch.bool else t, target
        )
        return target if self._shape is None else target.reshape(self._shape)

    def check_range(self, output: Any, target: Any, first_row: int = 0) -> Tensor | None:
        """Returns the probabilities that a binary cross-entropy inside it has read, if any."""
        rows = len((leaves(target) or leaves(output))[0])
        arguments = tiled(output, rows), self.align(output, target)
        with torch.no_grad(), CheckedCalls(rows, first_row) as calls:
            called(self.function, None, *arguments)
        return calls.chances

    def examine(self, output: Any, target: Any) -> None:
        """The examples are apart if two halves of them give the values and slopes that they give together."""
        rows, values = len(leaves(output)[0]), self._raw(output, target)
        self.reduces, self._sums, self.couples = values.ndim == 0 or values.numel() == 1 < rows, False, False
        if not self.reduces and values.numel() % rows:
            raise ValueError(f"for {rows} examples it returned shape {tuple(values.shape)}")
        if not _close(values, self._raw(output, target)):
            raise InputError("The loss is random: two calls give different values. Fix its draws, or call loss.eval().")
        if rows < 2:
            return
        for sums in (False, True) if self.reduces else (False,):
            self._sums = sums
            halves = (take_rows((output, target), part) for part in (slice(rows // 2), slice(rows // 2, None)))
            totals, slopes = zip(*(self._summed(*half) for half in halves), strict=True)
            if all(map(_close, self._summed(output, target), (sum(totals), torch.cat(slopes)))):
                return
        self._sums, self.couples = False, True

    def _summed(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        """The summed loss, and its slope in the flattened outputs."""
        with torch.enable_grad():
            at = flatten_outputs(output).detach().requires_grad_()
            given = unflatten_outputs(at, output), target
            total = self.mean(*tiled(given, max(len(at), 2))) * len(at)
            return total.detach(), derivatives(total, [at])[0]

    def _agrees(self, loss: Any, output: Any, target: Any) -> bool:
        """Whether a module, with its reduction turned off, still gives the parts of its own value."""
        if self.function is loss:
            return True
        values, own = self._raw(output, target), called(loss, None, output, self.align(output, target))
        return any(_close(own, total) for total in (values.mean(), values.sum(), values.sum() / len(values)))

    def _raw(self, output: Any, target: Any, parameters: Parameters | None = None) -> Tensor:
        with nullcontext() if self.chances is None else NanOutsideChances():
            return called(self.function, parameters, output, self.align(output, target))


def _ways(loss: Any, output: Any, target: Any) -> Iterator[tuple[Any, tuple[int, ...] | None, bool]]:
    """The function, a shape for the targets, and whether integer targets become floats."""
    functions = [loss]
    if getattr(loss, "reduction", "none") in ("mean", "sum", "batchmean"):
        functions.insert(0, copy.copy(loss))
        functions[0].reduction = "none"
    column = isinstance(target, Tensor) and target.numel() == len(leaves(output)[0])
    for function, floats, shape in product(functions, (False, True), [None, (-1, 1), (-1,)] if column else [None]):
        yield function, shape, floats


def _close(first: Any, second: Any) -> bool:
    scale = float(first.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second.to(first), rtol=1e-5, atol=1e-5 * scale + 1e-12, equal_nan=True)
