"""Start a network at its targets' mean and scale, which Adam's short steps would take thousands of epochs to reach."""

from dataclasses import replace

import torch
from torch import Tensor

from ..problem.families import Poisson, Square
from ..problem.losses import Losses

ORDINARY = 3.0  # targets whose spread is within this factor of 1 keep their unit
FAR = 2.0  # in that unit; an intercept that is nearer than this is left to Adam
MAD_TO_DEVIATION = 1.48  # of a normal distribution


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


def target_unit(losses: Losses, outputs: Tensor, has_intercept: bool) -> float:
    targets = located_targets(losses, outputs)
    if targets is None:
        return 1.0
    targets = _counted(losses, targets)
    deviations = targets - _typical(losses, targets) if has_intercept else targets
    spread = float(deviations.square().mean().sqrt())
    if not isinstance(losses.family, Square):  # a robust loss is chosen for outliers, which must not set the unit
        spread = MAD_TO_DEVIATION * float(deviations.abs().median()) or spread
    return spread if spread and not 1 / ORDINARY <= spread <= ORDINARY else 1.0


def intercept_shift(losses: Losses, outputs: Tensor, unit: float) -> Tensor | None:
    """What to add to each output, if that is far."""
    targets = located_targets(losses, outputs)
    if targets is not None:
        shift = _typical(losses, _counted(losses, targets - outputs))
    elif isinstance(losses.family, Poisson):
        shift = (losses.targets.mean(0) / outputs.exp().mean(0)).log().nan_to_num(0, 0, 0)
    else:
        shift = -(losses.gradient(outputs).sum(0) / losses.curvature(outputs).sum(0)).nan_to_num(0, 0, 0)
    return shift if shift.abs().max() > FAR * unit else None


def _typical(losses: Losses, values: Tensor) -> Tensor:
    return values.mean(0) if isinstance(losses.family, Square) else values.median(0).values


def _counted(losses: Losses, values: Tensor) -> Tensor:
    return values if losses.weights is None else values[losses.weights > 0]
