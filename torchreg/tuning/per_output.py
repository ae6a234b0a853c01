"""The search for a strength per output, or per band and output, of a least-squares fit.

Each output's overall strength comes from its own score, shrunk towards the others'. The relative strengths of its
bands come from the evidence, and are rounded to a few shapes that outputs share, since each takes an eigenbasis.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..curvature.smoother import Smoother
from ..curvature.spectrum import REACH, Spectrum, reciprocal
from ..problem.features import chunk_rows
from ..regularizers.evidence import SPACING, group_strengths, pooled_posterior
from ..result import CurvePoint, Status
from .estimators import Searcher, Trial
from .loop import Found, Loop
from .ridge import Part, Ridge

ROUNDS = 2  # of new shapes
MARGIN = 4.0  # in log strength: how far past the span of a basis the fit still differs from its limit
SCORED_EVERY = 4  # of the grid's points; the score is smooth between them
AT_ONCE = 6  # strengths in one pass over the rows; each holds a copy of the weights
CURVE_POINTS = 12  # to either side
FLATTERY = 1.0  # nats that an output's score gains by chance from a strength of its own
STEPS = 10  # of k-means, and of estimating a share by EM


class PerOutput(Ridge):
    shaped_by = "the outputs' own scores"

    def searcher(self, usual: Searcher) -> Searcher:
        return self._search

    def _search(self, loop: Loop[Trial]) -> Found[Trial]:
        # Begin between the scales of the largest and the smallest features, so that one basis reaches both.
        table = units = self.bands.table(self.strengths) * max(math.exp(self.lowest_scale() / 2), REACH**-0.5)
        choice = self._choose(table)
        if len(table) > 1:
            table, even = choice.table, self.smoothed(choice.table).parts
            for _ in range(ROUNDS):
                wanted, freedom = _by_evidence(self.smoothed(table).parts, table, self.bands.members)
                sizes = (units / wanted).mean(0)
                shaped = units / _shared_shapes(units / wanted / sizes, freedom, self.shapes)
                self.smoothed(shaped)  # bases at one overall strength, whose multiples can be compared
                table = shaped / sizes
            choice = choice.or_better(self._choose(shaped))
            self.smoothed(choice.table, even)
        trial = loop.step(self.bands.strengths(choice.table, self.penalties), None)
        size, totals = float(self.penalties.items[0].summary(trial.strengths[0])), choice.nearby.exp().sum(0)
        risks = enumerate((trial.risk * totals / totals[CURVE_POINTS]).tolist(), -CURVE_POINTS)
        curve = tuple(CurvePoint(size * math.exp(SPACING * at), risk, trial.risk_error) for at, risk in risks)
        end = float(choice.ends.mean())
        return Found(trial, {-1.0: Status.AT_ZERO, 1.0: Status.AT_INFINITY}.get(end, Status.CONVERGED), curve)

    def _choose(self, table: Tensor) -> "Choice":
        """Each output's multiple of its column, on a grid. The bases are made at these very strengths."""
        parts = self.smoothed(table).parts
        bases = [part.smoother.basis for part in parts]
        spans = [Spectrum(basis, basis.data_curvature, basis.penalty_curvature).span() or (1, 1) for basis in bases]
        # The less noise an output has, the less shrinkage it takes to spoil its fit.
        noise = max(min(part.smoother.unexplained() for part in parts), 1 / REACH**2)
        low = math.log(min(span[0] for span in spans)) + min(math.log(noise) / 2 - MARGIN / 2, -MARGIN)
        low = max(low, SPACING - math.log(bases[0].reach))
        high = min(math.log(max(span[1] for span in spans)), math.log(REACH)) + MARGIN
        steps = math.ceil((high - low) / SPACING / SCORED_EVERY) * SCORED_EVERY
        positions = low + SPACING * torch.arange(steps + 1, dtype=table.dtype, device=table.device)
        rows = int((self.start.weights > 0).sum())
        scores, freedom, doubt = table.new_empty(3, table.shape[1], steps + 1)
        for smoother, _ in parts:
            scores[smoother.own] = _log_scores(smoother, positions)
            kept = smoother.kept(positions.exp())
            left = (1 - kept).sum(1) + (rows - kept.shape[1])
            freedom[smoother.own] = kept.sum(1)
            # A score of few degrees of freedom v is sometimes low by chance: E[1 / chi^2_v] = 1 / (v - 2).
            doubt[smoother.own] = 2 * ((1 - kept).square().sum(1) + (rows - kept.shape[1])) / left.square()
        nats = rows / 2
        merits = doubt.nan_to_num_(2).clamp_(0, 2).add_(scores).mul_(-nats)
        posterior = pooled_posterior(merits, positions)
        # The point whose fit is nearest to the posterior mean.
        chosen = (freedom - (posterior * freedom).sum(1, keepdim=True)).abs_().argmin(1)
        common = merits.mean(0)
        best = (common > common.max() - FLATTERY / 1000).nonzero().max()  # the strongest of those that tie
        chosen = chosen.where(merits.gather(1, chosen[:, None]).mean() > common[best] + FLATTERY, best)
        moves = torch.arange(-CURVE_POINTS, CURVE_POINTS + 1, device=chosen.device)
        nearby = scores.gather(1, (chosen[:, None] + moves).clamp_(0, steps))
        ends = (chosen >= steps - SCORED_EVERY).double() - (chosen <= SCORED_EVERY).double()
        return Choice(table * positions[chosen].exp(), nearby, nats, ends)


class Choice(NamedTuple):
    table: Tensor
    nearby: Tensor  # (K, 2 CURVE_POINTS + 1): log scores around it
    nats: float  # that a unit of log score is worth
    ends: Tensor  # -1 or 1 at an end of the grid

    def or_better(self, other: "Choice") -> "Choice":
        """For each output the one that scores better, given how often `other` does."""
        gains = self.nats * (self.nearby - other.nearby)[:, CURVE_POINTS]
        share = gains.new_tensor(0.5)
        for _ in range(STEPS):
            chances = torch.sigmoid(gains + share.logit())
            share = chances.mean()
        better = chances > 0.5
        table, nearby = other.table.where(better, self.table), other.nearby.where(better[:, None], self.nearby)
        return Choice(table, nearby, self.nats, other.ends.where(better, self.ends))


def _log_scores(smoother: Smoother, positions: Tensor) -> Tensor:
    """(k, grid): the log of each output's score."""
    from scipy.interpolate import Akima1DInterpolator

    scored, weights = positions[::SCORED_EVERY], smoother.origin.weights
    sums = scored.new_zeros(len(scored), smoother.count)
    step = AT_ONCE if smoother.origin.problem.groups is None else 1
    for part, factors in zip(sums.split(step), scored[:, None].exp().split(step), strict=True):
        for piece in smoother.pieces(factors):
            losses = piece.left_out.square_().flatten(1)
            part[piece.factors, piece.outputs] += (weights[piece.rows].to(losses) @ losses).view(piece.fitted.shape[1:])
    logs = sums.nan_to_num_(math.inf).clamp_(1e-300, 1e300).log_()
    # A spline would ring where a weak penalty makes the score soar.
    curves = Akima1DInterpolator(scored.cpu().numpy(), logs.cpu().numpy())
    return torch.from_numpy(curves(positions.cpu().numpy())).to(scored.device).T


def _by_evidence(parts: list[Part], table: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """One update of every strength, and each output's degrees of freedom."""
    freedom, squares = torch.empty_like(table), torch.empty_like(table)
    for part in parts:
        smoother, basis = part.smoother, part.smoother.basis
        own = smoother.own
        factors, data = part.own(table)[0] / part.strengths[0], basis.rough_curvature
        identity = torch.eye(len(data), dtype=data.dtype, device=data.device)
        directions = map(basis.parameters, identity.split(chunk_rows(members.shape[1], data.device, 32), 1))
        loads = torch.cat([members @ some.square() for some in directions], 1)  # each band's part of s
        loads = part.strengths[:, None] * loads * (basis.penalty_curvature > 0)
        inverse = reciprocal(data[:, None] + basis.penalty_curvature[:, None] * factors)
        freedom[:, own] = (loads * reciprocal(loads.sum(0)) * data) @ inverse
        dispersion = smoother.noise(factors)
        squares[:, own] = members @ basis.parameters(inverse * smoother.projected).square() / dispersion
    # Each band has a distribution of its own over the outputs.
    sizes = members.sum(1, keepdim=True).expand_as(table)
    return torch.stack([*map(group_strengths, table, sizes, freedom, squares)]), freedom.sum(0)


def _shared_shapes(shapes: Tensor, weights: Tensor, count: int) -> Tensor:
    """Each column replaced by the nearest of `count`, by weighted k-means from the points farthest apart.

    Distances are between fourth roots: a band's share of the prior variance matters less the smaller it is.
    """
    if len(weights) <= count:
        return shapes
    points = shapes.T**0.25
    centres = (weights @ points / weights.sum().clamp(min=1e-300)).clamp(min=points.amin(0))[None]
    for _ in range(count - 1):
        centres = torch.cat([centres, points[(weights * torch.cdist(points, centres).amin(1).square()).argmax(), None]])
    for _ in range(STEPS):
        shares = torch.nn.functional.one_hot(torch.cdist(points, centres).argmin(1), count).T * weights
        centres = (shares @ points / shares.sum(1, keepdim=True)).where(shares.sum(1, keepdim=True) > 0, centres)
    centres = centres**4
    return (centres / centres.mean(1, keepdim=True))[torch.cdist(points, centres**0.25).argmin(1)].T
