"""The coordinates in which Adam steps: those that the parameters would have on standardised data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..regularizers.l2 import L2Penalty
from ..regularizers.penalties import Penalties, Strengths


@dataclass(frozen=True)
class Unit:
    """A linear map from standard coordinates to one parameter.

    A weight of shape (outputs, columns, taps...) may first lose part of its component along `direction`.
    """

    scale: Tensor  # broadcasts to the parameter
    direction: Tensor | None = None  # (outputs, columns, 1), with rows of length 1
    lost: Tensor | None = None  # (outputs, taps, taps), symmetric

    def to_parameter(self, standard: Tensor) -> Tensor:
        return self.scale * self._damped(standard)

    def to_standard_gradient(self, gradient: Tensor) -> Tensor:
        return self._damped(self.scale * gradient)

    def times(self, factor: float) -> "Unit":
        return replace(self, scale=self.scale * factor)

    def _damped(self, values: Tensor) -> Tensor:
        if self.direction is None or self.lost is None:
            return values
        along = self.direction.mT @ values.reshape(*values.shape[:2], -1)
        return values - (self.direction * (along @ self.lost)).view(values.shape)


Units = Mapping[str, Unit]  # only of the parameters whose unit is not 1


class Evenness(NamedTuple):
    """How the strengths act in standard coordinates, where one that covers several units cannot treat them alike."""

    strengths: Strengths  # those that weigh on their most affected parameters as strength 1 would on standard data
    slack: dict[str, Tensor]  # at most 1: the share of that weight that reaches each parameter


def evenness(penalties: Penalties, units: Units) -> Evenness:
    strengths: list[Tensor] = []
    slack: dict[str, Tensor] = {}
    for penalty in penalties:
        if units.keys().isdisjoint(penalty.parameters):
            strengths.append(penalty.unit())
            continue
        one = penalty.unit().new_ones(())
        squares = {name: units[name].scale.double().square() if name in units else one for name in penalty.parameters}
        ids = penalty.ids if isinstance(penalty, L2Penalty) and penalty.labels else {}
        largest = one.new_zeros(len(penalty.labels) if ids else 1)
        for name, square in squares.items():
            where, square = torch.broadcast_tensors(ids.get(name, one.long() - 1), square)
            largest.scatter_reduce_(0, where.flatten(), square.flatten(), "amax")
        strengths.append(penalty.unit() / (largest.where(largest > 0, 1) if ids else largest[0]))
        slack |= {name: square / largest[ids.get(name, 0)] for name, square in squares.items()}
    return Evenness(strengths, slack)
