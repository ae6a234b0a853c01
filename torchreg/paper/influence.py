"""Theorem 2: what it costs to estimate the strength from the training data.

    E = E[ l'(z)^T H^-1 R' psi(z) ]        L_plugin = L* + E        c* = 1 + E / (2 L*)

psi is the plugin's full influence function: H, I and B move with the data as well as the fit. E is linear in
psi, so each strength needs one derivative, along the masses tilted by l'(z)^T H^-1 r', instead of one for
each example. Differences take it, because autodiff would need the model's fourth derivative.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .expansion import Expansion, expand
from .minimum import Minimum

STEP = 5e-4  # in standard errors of the fit; the stencil's error goes with its fourth power


def influence(expansion: Expansion, tilt: Tensor) -> Tensor:
    """E[tilt(z) psi(z)]: the derivative of the optimum as each mass is multiplied by 1 + t tilt."""
    mass = expansion.minimum.mass
    tilt = tilt - mass @ tilt
    return _derivative(expansion, tilt, lambda step: expansion.minimum.moved_to(mass * (1 + step * tilt)))


def excess(expansion: Expansion) -> float:
    """E."""
    tilts = (expansion.sampling.scores @ slope for slope in expansion.slopes)
    return sum(float(influence(expansion, tilt)[place]) for place, tilt in enumerate(tilts))


def excess_at_fixed_distribution(expansion: Expansion) -> float:
    """Theorem 3's E, for a plugin that knows the distribution and estimates only the parameters."""
    minimum, sampling = expansion.minimum, expansion.sampling

    def along(slope: Tensor) -> Tensor:
        motion = -sampling.directions @ (sampling.spreads * slope)
        return _derivative(
            expansion,
            sampling.scores @ slope,
            lambda step: Minimum.at(minimum.point.stepped(step * motion), minimum.mass, minimum.reference),
        )

    return sum(float(along(slope)[place]) for place, slope in enumerate(expansion.slopes))


def oracle_factor(least_risk: float, excess: float) -> float:
    """c*, the multiple of the plugin strength with the lowest risk. `least_risk` is L*."""
    return 1 + excess / (2 * least_risk) if least_risk else 1.0


def _derivative(expansion: Expansion, tilt: Tensor, moved: Callable[[float], Minimum]) -> Tensor:
    size = float((len(tilt) * expansion.minimum.mass @ tilt.square()).sqrt())
    if not size:
        return torch.zeros_like(expansion.optimum)
    step = STEP / size
    far_below, below, above, far_above = (
        expand(moved(multiple * step), expansion.coordinates, expansion.reference).optimum
        for multiple in (-2, -1, 1, 2)
    )
    return (8 * (above - below) - (far_above - far_below)) / (12 * step)
