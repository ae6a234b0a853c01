"""All strengths as one vector of free numbers. A symmetric matrix contributes its upper triangle."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..regularizers.base import Penalty
from ..regularizers.penalties import Penalties, Strengths
from ..regularizers.terms import PenaltyTerm


class Coordinates:
    def __init__(self, penalties: Penalties) -> None:
        self.penalties = penalties
        self.sizes = [len(_free(item.dense(item.unit()))) for item in penalties]
        self.size = sum(self.sizes)

    def flatten(self, strengths: Strengths) -> Tensor:
        return torch.cat([_free(strength) for strength in strengths])

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        return [_shaped(item, part) for item, part in zip(self.penalties, vector.split(self.sizes), strict=True)]

    def terms(self) -> Iterator[PenaltyTerm]:
        """The regularizer r_j that each coordinate multiplies."""
        for item, size in zip(self.penalties, self.sizes, strict=True):
            for unit in torch.eye(size, dtype=torch.float64, device=item.layout.device):
                yield item.term(_shaped(item, unit))

    def allowed(self, vector: Tensor) -> Tensor:
        """The nearest strengths that are zero or more, or positive semi-definite."""
        return self.flatten([_nearest_allowed(strength) for strength in self.unflatten(vector)])


def _free(strength: Tensor) -> Tensor:
    return strength[_upper(len(strength), strength.device)] if strength.ndim == 2 else strength.reshape(-1)


def _shaped(item: Penalty, free: Tensor) -> Tensor:
    if len(item.shape) < 2:
        return free.view(item.shape)
    upper = free.new_zeros(item.shape).index_put(_upper(item.shape[0], free.device), free)
    return upper + upper.triu(1).T


def _upper(side: int, device: torch.device) -> tuple[Tensor, ...]:
    return torch.triu_indices(side, side, device=device).unbind()


def _nearest_allowed(strength: Tensor) -> Tensor:
    if strength.ndim < 2:
        return strength.clamp(min=0)
    values, vectors = torch.linalg.eigh(strength)
    return vectors * values.clamp(min=0) @ vectors.T
