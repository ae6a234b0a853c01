"""The relative sizes of many strengths, from the evidence, shrunk as far as the data asks.

Minimising the score over hundreds of strengths overfits it. Instead each group's log strength is taken as a
draw from one distribution, whose centre and width are inferred as well. Where the groups look alike the
width comes out near 0 and they all get the same strength; where a few stand out it is wide.
"""

import math

import torch
from torch import Tensor

REACH, SPACING = 12.0, 0.4  # of the grid of log strengths around the current centre
WIDTHS = (0.2, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MOST_GROUPS = 2000  # so many settle the centre and the width
WIDTH_PRIOR = 1.0  # nats that the evidence must pay per unit of width


class GroupEvidence:
    """What the data says of each group's strength while the other groups are held.

    A group is treated as `size` equal directions. Each has a precision s from the data, and keeps the share
    s / (s + strength) of its unpenalised estimate z, which is normal with variance 1/s + 1/strength.
    """

    def __init__(self, strength: Tensor, sizes: Tensor, freedom: Tensor, squares: Tensor) -> None:
        """Per group: its strength, parameter count, effective degrees of freedom and |w|^2 / dispersion."""
        self.kept = (freedom / sizes).clamp(1e-9, 1 - 1e-9)
        self.strength, self.sizes, self.freedom, self.squares = strength, sizes, self.kept * sizes, squares
        self.precision = strength * self.kept / (1 - self.kept)
        self.signal = self.precision * squares / (sizes * self.kept.square())  # s z^2

    def pooled_variance(self, members: Tensor) -> Tensor:
        """The one 1 / strength that suits the groups marked in `members`: a scoring step on their evidence."""
        weights = (self.sizes * (self.kept * self.strength).square()).where(members, 0)
        variance = (weights * (self.signal - 1) / self.precision).sum() / weights.sum()
        # The estimate is negative when noise explains all, so it may fall only so far in one step.
        now = (weights / self.strength).sum() / weights.sum()
        return variance.clamp(now / 8, now * 1e3)


def group_strengths(strength: Tensor, sizes: Tensor, freedom: Tensor, squares: Tensor) -> Tensor:
    """One update, with the arguments of `GroupEvidence`."""
    groups = GroupEvidence(strength, sizes, freedom, squares)
    precision, signal, informed = groups.precision, groups.signal, groups.kept > 1e-8

    offsets = torch.arange(-REACH, REACH + SPACING / 2, SPACING, dtype=strength.dtype, device=strength.device)
    grid = (strength.log() * groups.freedom).sum() / groups.freedom.sum() + offsets
    shrink = torch.sigmoid(grid - precision.log()[:, None])  # strength / (s + strength), (groups, grid)
    log_likelihood = (sizes * informed / 2)[:, None] * (shrink.log() - signal[:, None] * shrink)
    posterior = pooled_posterior(log_likelihood, offsets)

    # The strength whose fit is the posterior mean.
    mean_kept = (posterior * torch.sigmoid(precision.log()[:, None] - grid)).sum(1)
    updated = precision * (posterior * shrink).sum(1) / mean_kept
    return updated.where(informed, strength)


def pooled_posterior(log_likelihood: Tensor, grid: Tensor) -> Tensor:
    """(groups, grid): each group's chances of each log strength, under a normal prior that all of them infer."""
    likelihood = log_likelihood.softmax(1).clamp(min=1e-100)
    widths = grid.new_tensor(WIDTHS)
    priors = (-0.5 * ((grid[:, None] - grid) / widths[:, None, None]).square()).clamp(min=-200).softmax(2).flatten(0, 1)
    sample = likelihood[:: math.ceil(len(likelihood) / MOST_GROUPS)]
    evidence = (sample @ priors.T).log_().sum(0)  # for each width and centre
    belief = (evidence - WIDTH_PRIOR * widths.repeat_interleave(len(grid))).softmax(0)
    priors, belief = priors[belief > 1e-9], belief[belief > 1e-9]
    return likelihood * ((belief / (likelihood @ priors.T)) @ priors)
