"""Convert, check, slice and join nested tensors."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError, PrecisionWarning

_BARELY_SUPPORTED = (torch.uint16, torch.uint32, torch.uint64)  # PyTorch cannot even compare them
FEWEST_STEPS = 10  # of a dtype's grid, across a column's spread
LARGE = 100  # smaller columns that hardly vary are saturated, not offset


def is_array(value: Any) -> bool:
    """A tensor, or a NumPy, pandas or SciPy container."""
    return hasattr(value, "__array__") or hasattr(value, "tocoo")


def from_numbers(value: Any) -> Any:
    """A list or range of numbers, or of such lists, as an array. Anything else stays as it is."""
    first = value
    while isinstance(first, list | tuple | range) and first:
        first = first[0]
    if first is value or not isinstance(first, Real | np.generic):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        if leaves(value):  # several inputs, of which the first is a number
            return value
        raise InputError("The rows of the data differ in length. Pad them to one length.") from error


def as_tensor(value: Any) -> Tensor:
    """Share memory where possible. Sparse input becomes COO, the layout whose rows can be selected."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise InputError("The data is complex. Pass its real and imaginary parts as columns.")
        value = value.long() if value.dtype in _BARELY_SUPPORTED else value.detach()
        if value.is_inference():  # autograd refuses to save those
            with torch.inference_mode(False):
                value = value.clone()
        return value if value.layout == torch.strided else value.to_sparse().coalesce()
    if hasattr(value, "tocoo"):
        ordered = value.tocsr(copy=True)
        ordered.sum_duplicates()
        coo = ordered.tocoo()
        where, values = as_tensor(np.stack([coo.row, coo.col])), as_tensor(coo.data)
        return torch.sparse_coo_tensor(
            where, values, coo.shape, device=values.device, check_invariants=False, is_coalesced=True
        )
    if np.ma.isMaskedArray(value) and value.mask.any():
        value = np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        if array.dtype.kind == "O" and hasattr(value, "isna"):  # pandas' NA, so that its row can be named
            array = np.where(np.asarray(value.isna()), np.nan, array)
        try:
            array = array.astype(np.float64, casting="unsafe" if array.dtype.kind == "O" else "safe")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The data holds values that are not real numbers ({error}). "
                "Encode text as numbers, and fill or drop missing values."
            ) from error
    if not array.dtype.isnative or array.dtype.itemsize > 8 or (array.dtype.kind == "u" and array.dtype.itemsize > 1):
        array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    if min(array.strides, default=0) < 0 or not array.flags.writeable:
        array = array.copy(order="K")
    return torch.from_numpy(array)


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each array in nested tuples, lists and mappings; keep everything else."""
    if is_array(tree):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_arrays(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_arrays(function, value) for value in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def leaves(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_arrays(found.append, tree)
    return found


def stored_bytes(tensor: Tensor) -> int:
    return tensor._values().nbytes + tensor._indices().nbytes if tensor.is_sparse else tensor.nbytes


def same_values(first: Any, second: Any) -> bool:
    """Whether two trees hold equal tensors. Sparse ones are not compared."""
    return all(one.is_sparse or one.equal(other) for one, other in zip(leaves(first), leaves(second), strict=True))


def with_leaves(tree: Any, values: Sequence[Any]) -> Any:
    """`tree` with its arrays replaced, in order."""
    remaining = iter(values)
    return map_arrays(lambda _: next(remaining), tree)


def take_rows(tree: Any, rows: slice | Tensor) -> Any:
    def take(tensor: Tensor) -> Tensor:
        if tensor.is_sparse and isinstance(rows, slice):
            start, stop, _ = rows.indices(len(tensor))
            return tensor.narrow_copy(0, start, stop - start)
        if tensor.is_sparse:
            return tensor.index_select(0, torch.arange(len(tensor), device=tensor.device)[rows])
        return tensor[rows] if tensor.ndim else tensor

    return map_arrays(take, tree)


def join_rows(trees: Sequence[Any]) -> Any:
    if len(trees) == 1:
        return trees[0]
    columns = list(zip(*map(leaves, trees), strict=True))
    for parts in columns:
        shapes = {tuple(part.shape[1:]) for part in parts}
        if len(shapes) > 1:
            raise InputError(f"The batches differ in shape beyond their first dimension: {sorted(shapes)}.")
    return with_leaves(trees[0], [torch.cat(parts) if parts[0].ndim else parts[0] for parts in columns])


def flatten_outputs(output: Any, rows: int | None = None) -> Tensor:
    """The model's output, a tensor or several, as one (n, K) matrix. Give `rows` if a lone row may be squeezed."""
    parts = [part.reshape(rows or len(part), -1) for part in leaves(output)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def unflatten_outputs(outputs: Tensor, like: Any) -> Any:
    shapes = [part.shape[1:] for part in leaves(like)]
    parts = outputs.split([math.prod(shape) for shape in shapes], 1)
    return with_leaves(like, [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)])


def to_dtype(tree: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors."""
    return map_arrays(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def check_finite(tree: Any, what: str, first_row: int = 0) -> None:
    for tensor in leaves(tree):
        values = tensor._values() if tensor.is_sparse else tensor
        # One sum clears ordinary data without a mask as large as the data.
        if not values.is_floating_point() or values.sum().isfinite():
            continue
        bad = (~torch.atleast_1d(values).isfinite()).nonzero()
        if len(bad):
            row = int(tensor._indices()[0, bad[0, 0]] if tensor.is_sparse else bad[0, 0])
            kind = "NaN" if torch.atleast_1d(values)[tuple(bad[0])].isnan() else "infinity"
            raise InputError(f"Found {kind} in row {first_row + row} of the {what}. Fill or drop that row.")


def check_resolved(tensor: Tensor, dtype: torch.dtype, what: str) -> None:
    """Warn of a column whose offset leaves `dtype` too few digits for its variation."""
    if tensor.dtype.itemsize <= dtype.itemsize or tensor.is_sparse or not tensor.ndim or len(tensor) < 2:
        return
    low, high = tensor.aminmax(dim=0)
    if not (large := high.abs() > LARGE).any():
        return
    shares = ((high - low) / high.abs().double()).reshape(-1)
    # Less than 1e-13 is a constant with rounding error of its own.
    blurred = large.reshape(-1) & (shares > 1e-13) & (shares < FEWEST_STEPS * torch.finfo(dtype).eps)
    if blurred.any():
        column = int(blurred.nonzero()[0])
        warnings.warn(
            f"Column {column} of the {what} varies so little around {float(high.reshape(-1)[column]):g} that a "
            f"{dtype} model rounds its variation away. Subtract its mean, or use model.double().",
            PrecisionWarning,
            stacklevel=2,
        )
