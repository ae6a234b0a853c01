"""When Newton's method cannot be trusted to find a good minimum from a small network's initial weights.

Those weights suit standardised data: on any other, the units saturate or the penalty switches them off. And a unit
whose weights are all zero has no gradient, so no later fit revives it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.batches import Batches
from ..data.tensors import leaves
from ..regularizers.penalties import Penalties
from .problem import Problem

STANDARD_SCALE, STANDARD_OFFSET = 3.0, 1.5
EXTREME_SCALE = 500.0
COLLAPSED = 1e-3  # of the initial weights' size


def has_hidden_units(problem: Problem) -> bool:
    """Training cannot leave out groups, so with them Newton's method has to do alone."""
    return problem.groups is None and sum(len(shape) > 1 for shape in problem.layout.shapes.values()) > 1


class Scale(NamedTuple):
    """Of the floating-point inputs and targets."""

    factor: float  # by which their spread differs from 1
    offset: float  # their mean, in units of that spread

    @property
    def is_standard(self) -> bool:
        return self.factor <= STANDARD_SCALE and self.offset <= STANDARD_OFFSET

    @property
    def is_extreme(self) -> bool:
        """One strength then leaves a whole layer free, so that there is no sharp minimum for Newton's method."""
        return self.factor > EXTREME_SCALE


def scale_of(batches: Batches) -> Scale:
    data, factor, offset = batches.joined(), 1.0, 0.0
    for tensor in leaves((data.args, data.kwargs, data.targets)):
        if tensor.is_floating_point() and tensor.ndim:
            spread, mean = torch.std_mean(tensor.to_dense().reshape(len(tensor), -1).double(), 0, correction=0)
            if spread.any():
                factor = max(factor, float(spread.max()), 1 / float(spread[spread > 0].median()))
                offset = max(offset, float(mean.abs().max() / spread.max()))
    return Scale(factor, offset)


def has_collapsed(theta: Tensor, problem: Problem, penalties: Penalties) -> bool:
    mask = penalties.mask()
    return bool(theta[mask].norm() < COLLAPSED * problem.start[mask].norm())
