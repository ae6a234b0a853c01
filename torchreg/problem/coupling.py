"""Losses in which an example's value depends on the other examples: Cox's partial likelihood, or the user's own.

No example can be removed by a step of its own, so held-out folds score them. Their held-out outputs are pooled, and
the loss is taken once over all rows.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import InputError
from ..tensors import take_rows
from ..wrapped.layout import seeded_normal
from .columns import OfColumns
from .example_loss import STAND_INS
from .families import Autodiff, Family

BLOCKS = 20  # of the jackknife, which then knows a standard error to about a sixth


class OnRows(Protocol):
    """The summed loss of some weighted rows. `curvature` is a positive diagonal that resembles its Hessian."""

    def values(self, outputs: Tensor) -> Tensor: ...

    def gradient(self, outputs: Tensor) -> Tensor: ...

    def curvature(self, outputs: Tensor) -> Tensor: ...


class CoupledFamily(Family):
    couples = True
    by_row = True  # whether `values` are the examples' own
    ignores_shift: Tensor | bool  # for each output

    def on_rows(self, targets: Any, weights: Tensor | None) -> OnRows:
        raise NotImplementedError


class PartialLikelihood(CoupledFamily):
    """Targets are (n, 2): the time, and 1 for an event or 0 for a censored time."""

    ignores_shift = True

    def __init__(self, efron: bool) -> None:
        self.efron = efron

    def on_rows(self, targets: Tensor, weights: Tensor | None) -> "RiskSets":
        return RiskSets(targets, weights, self.efron)


class RiskSets:
    """Sorts the times once; after that each call is a few running sums.

    Under Efron's rule the k-th of d tied events finds k / d of their hazard already gone. Under Breslow's, none.
    """

    def __init__(self, targets: Tensor, weights: Tensor | None, efron: bool) -> None:
        times, events = targets.unbind(1)
        self.weights = torch.ones_like(events) if weights is None else weights
        distinct, self.time = (-times).unique(return_inverse=True)  # the latest first
        self.zeros = torch.zeros_like(distinct)
        self.counted = events * self.weights
        self.died = self.counted.nonzero()[:, 0]
        self.died = self.died[self.time[self.died].argsort(stable=True)]
        self.when = self.time[self.died]
        self.ties = self._by_time(self.when, torch.ones_like(events[self.died]))[self.when]
        rank = torch.arange(len(self.when), device=times.device) - torch.searchsorted(self.when, self.when)
        self.gone = rank / self.ties * efron
        self.shares = self._by_time(self.when, self.counted[self.died])[self.when] / self.ties

    def values(self, outputs: Tensor) -> Tensor:
        scores, _, at_risk = self._sums(outputs)
        return self.counted * (self._by_time(self.when, at_risk.log() / self.ties)[self.time] - scores)

    def gradient(self, outputs: Tensor) -> Tensor:
        return self.curvature(outputs) - self.counted[:, None]

    def curvature(self, outputs: Tensor) -> Tensor:
        """Each example's expected number of events: the curvature if the baseline hazard were known."""
        _, hazards, at_risk = self._sums(outputs)
        jumps = self.shares / at_risk
        baseline = self._by_time(self.when, jumps).flip(0).cumsum(0).flip(0)[self.time]
        spared = self._by_time(self.when, jumps * self.gone)[self.time] * (self.counted > 0)
        return (hazards * (baseline - spared))[:, None]

    def _sums(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log hazards and weighted hazards by example, and the hazard at risk by event."""
        scores = outputs[:, 0] - outputs.detach().max()
        hazards = self.weights * scores.exp()
        tied = self._by_time(self.when, hazards[self.died])[self.when]
        return scores, hazards, self._by_time(self.time, hazards).cumsum(0)[self.when] - self.gone * tied

    def _by_time(self, time: Tensor, values: Tensor) -> Tensor:
        return self.zeros.to(values.dtype).index_add(0, time, values)


class CoupledFunction(CoupledFamily):
    """The user's own loss, which is called on the rows that count."""

    def __init__(self, function: OfColumns, outputs: Tensor, targets: Any) -> None:
        """`outputs` are rows of the model's, one for each target."""
        self.function, self.constants = function, function.constants
        self.by_row = function.loss.own is None or not function.loss.own.reduces
        self.summed = Autodiff(function, outputs, targets)
        slopes = self.summed.gradient(outputs, targets)
        self.ignores_shift = slopes.sum(0).abs() < 1e-9 * slopes.abs().sum(0)
        if self.ignores_shift.any():  # the slopes also cancel where a shift happens to be at its best
            bends = self.summed.products(outputs, targets, [self.ignores_shift.to(outputs.dtype)])[0]
            self.ignores_shift &= bends.abs().sum(0) < 1e-9 * self.bend(outputs, targets) * len(outputs)
        if not self.bend(outputs, targets).any():
            raise InputError(f"The loss has no curvature in the model's output. {STAND_INS}")

    def bend(self, outputs: Tensor, targets: Any) -> Tensor:
        """For each output, the mean size of the Hessian along random directions."""
        noise = seeded_normal(outputs.shape, 0, outputs.device).sign()
        noise[:, self.function.width :] = 1  # the rows share the loss's own parameters
        model = torch.arange(outputs.shape[1], device=outputs.device) < self.function.width
        directions = [noise * model, noise * ~model][: 1 + bool(self.constants)]
        products = self.summed.products(outputs, targets, directions)
        return (
            torch.stack([(one * other).mean(0) for one, other in zip(directions, products, strict=True)]).sum(0).abs()
        )

    def on_rows(self, targets: Any, weights: Tensor | None) -> "_OnKeptRows":
        return _OnKeptRows(self, targets, weights)


class _OnKeptRows:
    def __init__(self, family: CoupledFunction, targets: Any, weights: Tensor | None) -> None:
        self.family, self.whole = family, weights is None or bool(weights.all())
        self.rows: slice | Tensor = slice(None) if weights is None else weights.nonzero()[:, 0]
        self.weight = 1.0 if weights is None else float(weights.max())
        if weights is not None and not (weights[self.rows] == self.weight).all():
            raise InputError(
                "A loss function that couples the examples cannot take sample_weight=. "
                "Pass the weights to it as a further column of the targets."
            )
        self.targets = take_rows(targets, self.rows)

    def values(self, outputs: Tensor) -> Tensor:
        kept, function = outputs[self.rows], self.family.function
        if self.family.by_row:
            return self._placed(function(kept, self.targets), outputs[:, 0])
        mean = function.mean(kept, self.targets)
        return self._placed(mean + (self._deviations(kept) if self.whole else 0), outputs[:, 0])

    def gradient(self, outputs: Tensor) -> Tensor:
        return self._placed(self.family.summed.gradient(outputs[self.rows], self.targets), outputs)

    def curvature(self, outputs: Tensor) -> Tensor:
        return self._placed(self.family.bend(outputs[self.rows], self.targets), outputs)

    def _deviations(self, outputs: Tensor) -> Tensor:
        """A loss that is one number has no values by example. These have mean 0 and its jackknife standard error."""
        count = min(BLOCKS, len(outputs))
        block = seeded_normal((len(outputs),), 0, outputs.device).argsort() % count
        without = [self.family.function.mean(*take_rows((outputs, self.targets), block != at)) for at in range(count)]
        deviations = -torch.stack(without)[block] * (count - 1) * (len(outputs) / count) ** 0.5
        return (deviations - deviations.nanmean()).nan_to_num(0, 0, 0)

    def _placed(self, values: Tensor, like: Tensor) -> Tensor:
        placed = torch.zeros_like(like)
        placed[self.rows] = self.weight * values
        return placed
