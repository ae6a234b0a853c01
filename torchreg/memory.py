"""The working-memory limit that decides between curvature forms."""

import math

import torch

from .errors import InputError, MemoryLimitError

CPU_LIMIT = 2**31
CUDA_SHARE = 0.5  # of the memory that is free when the fit starts
LEAST_REFUSED = 2**24  # bytes; less is lost among the allocations of Python and PyTorch
PARAMETER_COPIES, OUTPUT_COPIES = 40, 12  # measured at the peak of a search


def default_limit(device: torch.device) -> int:
    """Bytes that a fit may use beyond the model and the caller's data."""
    if device.type == "cuda":
        return int(CUDA_SHARE * torch.cuda.mem_get_info(device)[0])
    return CPU_LIMIT


def checked_limit(limit: object, device: torch.device) -> int:
    if limit is None:
        return default_limit(device)
    if not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise InputError(f"memory_limit must be a positive number of bytes, such as 2**30; got {limit!r}.")
    return int(limit)


def require(needed: float, limit: float, what: str, advice: str) -> None:
    """Refuse a job before it allocates more than `limit` bytes."""
    if needed > limit:
        raise MemoryLimitError(
            f"{what} needs about {needed / 2**20:,.0f} MB, past the memory limit of "
            f"{limit / 2**20:,.0f} MB. {advice}, or raise memory_limit=."
        )


def require_room(parameters: int, outputs: int, limit: int) -> None:
    """For what every exact fit holds, whatever its curvature."""
    needed = 8 * (PARAMETER_COPIES * parameters + OUTPUT_COPIES * outputs)
    what = f"An exact fit of {parameters:,} parameters" + f" and {outputs:,} outputs in all" * bool(outputs)
    require(needed, max(limit, LEAST_REFUSED), what, "Fit fewer at a time")
