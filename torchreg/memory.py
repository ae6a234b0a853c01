"""The working-memory limit that decides between curvature forms."""

import math

import torch

from .errors import InputError, MemoryLimitError

CPU_LIMIT = 2**31
CUDA_SHARE = 0.5  # of the memory that is free when the fit starts
LEAST_REFUSED = 2**24  # bytes; less is lost among the allocations of Python and PyTorch


def default_limit(device: torch.device) -> int:
    """Bytes that a fit may use beyond the model and the caller's data."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # free to PyTorch alone
        return int(CUDA_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))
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


def require_floor(needed: float, limit: float, what: str) -> None:
    """For what a fit holds whatever its plan. A tiny limit only steers the plan."""
    if needed > LEAST_REFUSED:
        require(needed, limit, what, "Fit fewer rows or outputs at a time")
