"""Any regularizer, read near the current weights as a Gaussian prior with a diagonal precision."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..regularizers.penalties import Penalties, Strengths
from .units import Evenness

ByName = Mapping[str, Tensor]


class Prior:
    """For `L2`, `variances` is 1 / strength and `offsets` is w - center. A constant variance is a scalar."""

    def __init__(self, penalties: Penalties, strengths: Strengths, even: Evenness) -> None:
        self.penalties, self.strengths, self.even = penalties, strengths, even.strengths
        layout = penalties.layout
        weights = [layout.trained[name] for name in penalties.parameters]
        generator = torch.Generator(layout.device).manual_seed(0)
        # z * (H z) for random signs z is the diagonal of H: exactly if H is diagonal, and else on average.
        signs = [2 * torch.empty_like(weight).bernoulli_(generator=generator) - 1 for weight in weights]
        with torch.enable_grad():
            value = penalties.value(layout.trained, [strength.to(penalties.dtype) for strength in strengths])
            slopes = torch.autograd.grad(value, weights, create_graph=True, materialize_grads=True)
            along = sum(((slope * sign).sum() for slope, sign in zip(slopes, signs, strict=True)), 0 * value)
            bends = torch.autograd.grad(along, weights, materialize_grads=True)
        self.variances: dict[str, Tensor] = {}
        self.offsets: dict[str, Tensor] = {}
        pulls = []
        for name, slope, bend, sign in zip(penalties.parameters, slopes, bends, signs, strict=True):
            precision = (bend * sign).to(penalties.dtype)
            lowest, highest = precision.aminmax()
            if not 0 < lowest < highest:
                precision = precision.abs().mean()
            self.variances[name] = precision.reciprocal().where(precision > 0, 0)
            self.offsets[name] = slope.detach() * self.variances[name]
            pull = self.offsets[name] * slope.detach()
            if name in even.slack:
                # No strength restrains what it hardly reaches, and to try would crush the other parameters.
                slack = even.slack[name].to(precision)
                self.variances[name], pull = self.variances[name] * slack, pull / slack
            pulls.append(pull.sum())
        self.size = float(torch.stack(pulls).sum())  # strength * |w - center|^2

    def log_precision(self, names: tuple[str, ...]) -> Tensor:
        return -torch.stack([self.variances[name].clamp(min=1e-30).log().mean() for name in names]).mean()

    def shares(self, direction: ByName) -> list[Tensor]:
        """For each strength, its part of direction^T H direction, by a second difference of the penalty."""
        weights = {name: weight.detach() for name, weight in self.penalties.layout.trained.items()}
        with torch.enable_grad():
            strengths = [strength.to(self.penalties.dtype, copy=True).requires_grad_() for strength in self.strengths]
            below, here, above = (
                self.penalties.value(
                    weights | {name: weights[name].add(step, alpha=sign) for name, step in direction.items()}, strengths
                )
                for sign in (-1, 0, 1)
            )
            slopes = torch.autograd.grad(below - 2 * here + above, strengths, materialize_grads=True)
        parts = [strength * slope for strength, slope in zip(self.strengths, slopes, strict=True)]
        return [(part if part.ndim == 1 else part.sum()).clamp(min=0) for part in parts]
