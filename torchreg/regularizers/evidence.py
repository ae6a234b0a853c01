"""The relative sizes of many strengths, from the evidence, shrunk as far as the data asks.

Minimising the score over hundreds of strengths overfits it. Instead each group's log strength is taken as a
draw from one distribution, whose centre and width are inferred as well. Where the groups look alike the
width comes out near 0 and they all get the same strength; where a few stand out it is wide.
"""

import torch
from torch import Tensor

REACH, SPACING = 12.0, 0.4  # of the grid of log strengths around the current centre
WIDTHS = (0.2, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
WIDTH_PRIOR = 1.0  # nats that the evidence must pay per unit of width


def group_strengths(strength: Tensor, sizes: Tensor, freedom: Tensor, squares: Tensor) -> Tensor:
    """One update. Per group: its parameter count, effective degrees of freedom and |w|^2 / dispersion.

    A group is treated as `size` equal directions. With the other groups held, each direction has precision
    s from the data, keeps the share s / (s + strength) of its unpenalised estimate z, and z is normal with
    variance 1/s + 1/strength.
    """
    kept = (freedom / sizes).clamp(1e-9, 1 - 1e-9)
    precision = strength * kept / (1 - kept)
    signal = precision * squares / (sizes * kept.square())  # s z^2
    informed = kept > 1e-8

    offsets = torch.arange(-REACH, REACH + SPACING / 2, SPACING, dtype=strength.dtype, device=strength.device)
    grid = (strength.log() * freedom.clamp(min=0)).sum() / freedom.clamp(min=1e-300).sum() + offsets
    shrink = torch.sigmoid(grid - precision.log()[:, None])  # strength / (s + strength), (groups, grid)
    log_likelihood = (sizes * informed / 2)[:, None] * (shrink.log() - signal[:, None] * shrink)
    likelihood = log_likelihood.softmax(1).clamp(min=1e-250)

    widths = strength.new_tensor(WIDTHS)
    priors = (-0.5 * ((offsets[:, None] - offsets) / widths[:, None, None]).square()).softmax(2).flatten(0, 1)
    marginals = likelihood @ priors.T  # (groups, widths x centres)
    belief = (marginals.log().sum(0) - WIDTH_PRIOR * widths.repeat_interleave(len(grid))).softmax(0)
    posterior = likelihood * ((belief / marginals) @ priors)

    # The strength whose fit is the posterior mean.
    mean_kept = (posterior * torch.sigmoid(precision.log()[:, None] - grid)).sum(1)
    updated = precision * (posterior * shrink).sum(1) / mean_kept
    return updated.where(informed, strength)
