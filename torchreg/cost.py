"""What a way of fitting states of itself, so that a plan can compare them before anything is allocated.

Work is counted in multiply-adds of a large float64 matrix product. The rates were measured on one CPU core.
"""

import math
from typing import NamedTuple

READ = 15.0  # an entry that has to come from memory
CALL = 1e5  # one small PyTorch operation
STEP = 40 * CALL  # the operations of one step of a fit
FITS = 6  # in a usual search


class Cost(NamedTuple):
    bytes: float
    fit: float  # each refit from a nearby fit
    setup: float = 0.0  # once for a problem
    scores: float = math.inf  # the one-step scores of a whole search; infinite if there are none
