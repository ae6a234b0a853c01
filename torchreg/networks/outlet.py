"""Start a network at its targets' mean and scale, which Adam's short steps would take thousands of epochs to reach."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.families import Poisson, Square
from ..problem.losses import Losses

FAR = 2.0  # in the targets' spread; an intercept that is nearer than this is left to Adam
MAD_TO_DEVIATION = 1.48  # of a normal distribution
ORDINARY = 3.0  # a last layer whose outputs must be within this factor of size 1 keeps its unit
REACH = (0.03, 10.0)  # the sizes that do not defeat Adam


class Outlet(NamedTuple):
    """How the last affine layer reaches the targets."""

    spread: float  # of the targets, or 0
    gain: float  # from the layer's outputs to the model's, which may undo a standardisation of its own
    linear: bool  # whether that gain is constant

    @property
    def unit(self) -> float:
        return self.spread / self.gain or 1.0

    @property
    def rescaled(self) -> bool:
        return self.linear and not 1 / ORDINARY <= self.unit <= ORDINARY

    @property
    def in_reach(self) -> bool:
        return self.linear or REACH[0] <= self.unit <= REACH[1]


def located_targets(losses: Losses, outputs: Tensor) -> Tensor | None:
    """The targets as a matrix, if the loss depends only on their difference from the outputs."""
    targets = losses.targets
    if not isinstance(targets, Tensor) or targets.numel() != outputs.numel():
        return None
    targets = targets.double()
    matrix, step = targets.reshape(outputs.shape), targets.std()
    try:
        here, there = (
            replace(losses, targets=targets + shift).values(matrix.roll(1, 0) + shift) for shift in (0, step)
        )
    except (RuntimeError, ValueError, IndexError):  # such as a loss that takes labels
        return None
    return matrix if torch.allclose(here, there, rtol=1e-4, atol=1e-4 * float(here.abs().mean())) else None


def target_spread(losses: Losses, without: Tensor, has_intercept: bool) -> float:
    """Of what the last layer must add to the outputs `without` it; 0 if the targets set no scale."""
    targets = located_targets(losses, without)
    if targets is None:
        return 0.0
    wanted = _counted(losses, targets - without)
    deviations = wanted - _typical(losses, wanted) if has_intercept else wanted
    spread = float(deviations.square().mean().sqrt())
    if isinstance(losses.family, Square):
        return spread
    # A robust loss is chosen for outliers, which must not set the unit.
    return MAD_TO_DEVIATION * float(deviations.abs().median()) or spread


def intercept_shift(losses: Losses, outputs: Tensor, spread: float) -> Tensor | None:
    """What to add to each output, if that is far."""
    targets = located_targets(losses, outputs)
    if targets is not None:
        shift = _typical(losses, _counted(losses, targets - outputs))
    elif isinstance(losses.family, Poisson):
        shift = (losses.targets.mean(0) / outputs.exp().mean(0)).log().nan_to_num(0, 0, 0)
    else:
        shift = -(losses.gradient(outputs).sum(0) / losses.curvature(outputs).sum(0)).nan_to_num(0, 0, 0)
    return shift if shift.abs().max() > FAR * (spread or 1) else None


def _typical(losses: Losses, values: Tensor) -> Tensor:
    return values.mean(0) if isinstance(losses.family, Square) else values.median(0).values


def _counted(losses: Losses, values: Tensor) -> Tensor:
    return values if losses.weights is None else values[losses.weights > 0]
