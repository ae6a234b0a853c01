"""What a way of fitting states of itself, so that a plan can compare them before anything is allocated.

Work is counted in multiply-adds of a large float64 matrix product. The rates were measured on one CPU core.
"""

import math
from typing import NamedTuple

READ = 15.0  # an entry that has to come from memory
CALL = 1e5  # one small PyTorch operation
STEP = 40 * CALL  # the operations of one step of a fit
FITS = 6  # in a usual search
HEAP_BYTES = 2**25  # glibc keeps smaller arrays on its heap, where freed ones leave about as much in holes


def resident(copies: float, entries: float) -> float:
    """The bytes that the process grows by for float64 arrays that are made anew again and again."""
    return copies * (8 * entries + min(8 * entries, HEAP_BYTES))


class Cost(NamedTuple):
    bytes: float
    fit: float  # each refit from a nearby fit
    setup: float = 0.0  # once for a problem
    scores: float = math.inf  # the one-step scores of a whole search; infinite if there are none
