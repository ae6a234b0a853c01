"""Step the strengths of a penalty towards their balance, one reading at a time, within the memory limit."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .. import ranks
from ..batch import Batch
from ..data.examples import Examples
from ..data.graph import OnNodes
from ..data.sample import Sampler
from ..errors import InputError
from ..problem.example_loss import LossFunction
from ..regularizers.penalties import Penalties, Strengths
from ..tensors import leaves, stored_bytes
from ..wrapped.jacobian import derivatives
from ..wrapped.trace import activation_entries
from .forces import OUTPUT_COPIES, Forces
from .leave_out import LeaveOut
from .objective import Objective, evaluating

ByName = Mapping[str, Tensor]
FEWEST_ROWS, MOST_ROWS = 32, 384  # of a sample for the curvature, whose cost grows with their square
ROW_COST = 12  # rows of training that pay for one sampled row, which costs about three
GAIN = 1.2  # on the imbalance, so that a step is a factor of about 3 at most
FIRST_SHARE = 0.5  # of the balancing strength; one that comes too early does more harm than one that comes late
LEAST_SHARE = 0.05  # of the restraint, for a first strength when no overfit shows yet: from zero it could not grow
DORMANT = 1e-6  # of the first strength, until the model has begun to learn: a penalty could hold it at chance
FLOOR = 1e-3  # of an even share, so that weights which have died do not send their strength to infinity
RANGE = (1e-30, 1e30)


class OnlineTuner:
    def __init__(self, loss: LossFunction, penalties: Penalties, examples: Examples, limit: int) -> None:
        self.penalties, self.examples, self.limit = penalties, examples, limit
        self.layout, self.sampler, sample = examples.layout, Sampler(examples), examples.sample
        self.trained = nn.ModuleList([self.layout.model, *([loss] if isinstance(loss, nn.Module) else [])])
        self.units: ByName = {}  # of the weights, where the data is not standard
        with evaluating(self.layout.model):
            self.objective = Objective(self.layout.model, loss, sample, strict=True)
            probe = sample.rows(slice(2))
            parts: list[Tensor] = []
            kept = activation_entries(lambda: parts.extend(self.objective(*probe.args, **probe.kwargs)), probe.size)
        if self.sampler.n < 2:
            raise InputError("Learning a strength takes at least two examples.")
        inputs, outputs = (sum(map(stored_bytes, tensors)) / probe.size for tensors in (leaves(probe), parts))
        self.row_bytes = inputs
        # Twice what a backward pass keeps, for the gradients that flow back through it.
        each = 2 * kept * self.layout.dtype.itemsize + OUTPUT_COPIES * outputs
        chunk = max(2, int(limit / 4 / each))
        if not self.objective.separable and examples.whole is None:  # the loss may depend on the size of a batch
            chunk = min(chunk, max(2, next(iter(examples)).size))
        self.chunk = min(ranks.gathered(chunk, self.layout.device))
        fitting = int(limit / 2 / (inputs + OUTPUT_COPIES * outputs))
        most = FEWEST_ROWS if isinstance(self.layout.model, OnNodes) else MOST_ROWS  # a node costs a whole pass
        self.most_rows = min(ranks.gathered(max(4, min(fitting, most)), self.layout.device))

    def rows(self, epochs: float) -> int:
        """The size of a sample that costs little beside so many epochs."""
        return min(max(FEWEST_ROWS, round(epochs * self.sampler.n / ROW_COST)), self.most_rows)

    def sample(self, rows: int, seed: int) -> LeaveOut:
        drawn = self.sampler.draw(rows, seed)
        return self.leave_out(drawn.batch, drawn.paired)

    def leave_out(self, batch: Batch, paired: bool = False) -> LeaveOut:
        batches, n = list(batch.split(math.ceil(batch.size / math.ceil(batch.size / self.chunk)))), self.sampler.n
        return LeaveOut(self.objective, self.layout, batches, n, self._offsets(), self.units, self.limit / 4, paired)

    def by_curvature(self, strengths: Strengths | None, sample: LeaveOut) -> Forces:
        """At a stationary point the restraint is the penalty's pull, which is known without noise.

        A short run, dropout or gradient noise hold the outputs back too. That lowers the overfit, and so the strength.
        """
        pull, seen = self._pull(strengths, sample) / self.reach(strengths, sample), sample.seen
        if not pull:
            return sample.forces(max(-seen.slope, seen.slope_error))
        # Weights that still shrink under the pull have not met it yet, as when the classes have just separated.
        met = min(pull, abs(seen.slope) + 3 * seen.slope_error) or pull
        return sample.forces(max(met, -seen.slope - seen.slope_error))._replace(restraint=pull)

    def reach(self, strengths: Strengths | None, sample: LeaveOut) -> float:
        """At most 1: the penalty's pull, over what it would be if each strength held all its weights as it does those
        in the largest unit. It cannot restrain the others, and would crush these in trying.
        """
        if not self.units or not sample.informative:
            return 1.0
        units = {name: self.units.get(name, offset.new_ones(())) for name, offset in sample.offsets.items()}
        standard = {name: offset / units[name] for name, offset in sample.offsets.items()}
        # A high power of the units is near enough to their maximum.
        top = max(float(unit.max()) for unit in units.values())
        low, high = (
            self._by_strength({name: (unit / top).expand_as(standard[name]) ** power for name, unit in units.items()})
            for power in (1, 2)
        )
        pulls = self._pulls(strengths or [penalty.unit() for penalty in self.penalties], sample)
        even = pulls * (top**2 * high / low) * self._by_strength(standard) / self._by_strength(sample.offsets)
        return min(float(pulls.sum() / even.maximum(pulls).sum().clamp(min=1e-300)), 1.0) or 1.0

    def stepped(self, strengths: Strengths | None, forces: Forces, sample: LeaveOut, begun: bool) -> Strengths | None:
        """From the strengths that training has used, if any. None while the weights say nothing."""
        if not any(ranks.gathered(sample.informative, self.layout.device)):
            return strengths
        pull = self._pull(strengths, sample)
        wanted = max(FIRST_SHARE * forces.overfit, LEAST_SHARE * max(forces.restraint, forces.error))
        first = pull <= 100 * DORMANT * wanted * self.reach(strengths, sample)
        if first or strengths is None:
            strengths = [penalty.unit() for penalty in self.penalties]
            wanted *= self.reach(None, sample) if self._counts == [1] else 1
            wanted *= 1 if begun or len(sample.offsets) == 1 else DORMANT  # one layer has no plateau to be held on
        else:
            wanted = pull * math.exp(GAIN * forces.imbalance())
        pulls = self._pulls(strengths, sample).clamp(min=1e-300)
        shares = torch.ones_like(pulls) if len(pulls) == 1 else self._shares(pulls, sample, first)
        factors = (wanted * self.sampler.n * sample.depth * shares / shares.sum() / pulls).clamp(*RANGE)
        stepped = []
        for strength, part in zip(strengths, factors.split(self._counts), strict=True):
            moved = strength * part.to(strength.dtype).to(strength.device).reshape(-1 if strength.ndim == 1 else ())
            stepped.append(moved.clamp(*RANGE) if strength.ndim < 2 else moved)
        ranks.copy_from_first(stepped)  # batch statistics and rounding differ between ranks
        return stepped

    def _shares(self, pulls: Tensor, sample: LeaveOut, first: bool) -> Tensor:
        """Of the pull, for each strength: at first by the size of its weights, so that all are held alike.

        The evidence would share it by their effective parameters. The shares go only half way to that, since ReLU
        layers trade scale freely, and the full step has no fixed point.
        """
        sizes = self._by_strength({name: offset / self.units.get(name, 1) for name, offset in sample.offsets.items()})
        if first:
            return sizes
        determined = sum((self._by_strength(draw) for draw in sample.determined()), 0 * sizes)
        sizes, determined = (part / part.sum() for part in (sizes, determined))
        floor = FLOOR / len(sizes)
        return (pulls / pulls.sum() * sizes * ((determined + floor) / (sizes + floor)).sqrt()).sqrt()

    @property
    def _counts(self) -> list[int]:
        """A matrix of strengths keeps its shape, so it counts as one."""
        return [penalty.shape[0] if len(penalty.shape) == 1 else 1 for penalty in self.penalties]

    def _by_strength(self, values: ByName) -> Tensor:
        """The sum of squares of each strength's own entries."""
        totals = []
        for penalty, count in zip(self.penalties, self._counts, strict=True):
            totals.append(torch.full((count,), 1e-300, dtype=torch.float64, device="cpu"))
            for name in penalty.parameters:
                squares = values[name].to(self.penalties.dtype).square()
                ids = getattr(penalty, "ids", {}).get(name)
                if ids is None or ids.numel() == 1:
                    totals[-1][slice(None) if ids is None else int(ids)] += float(squares.sum())
                else:
                    totals[-1].index_add_(
                        0, ids.flatten().cpu(), squares.sum_to_size(ids.shape).flatten().cpu().double()
                    )
        return torch.cat(totals)

    def at_centre(self) -> bool:
        return not any(offset.any() for offset in self._offsets().values())

    def _offsets(self) -> dict[str, Tensor]:
        offsets = {name: self.layout.trained[name].detach() for name in self.penalties.parameters}
        for penalty in self.penalties:
            for name, centre in getattr(penalty, "centers", {}).items():
                offsets[name] = self.layout.trained[name].detach() - centre.to(offsets[name])
        return offsets

    def _pull(self, strengths: Strengths | None, sample: LeaveOut) -> float:
        """The restraint that the penalty supplies, for each example and each layer that multiplies into the output."""
        if strengths is None or not sample.informative:
            return 0.0
        return float(self._pulls(strengths, sample).sum()) / (self.sampler.n * sample.depth)

    def _pulls(self, strengths: Strengths, sample: LeaveOut) -> Tensor:
        """The slope of each strength's penalty in the weights' log scale, by a difference that is exact for L2."""
        dtype = self.penalties.dtype
        weights = {name: weight.detach().to(dtype) for name, weight in self.layout.trained.items()}
        with torch.enable_grad():
            varied = [strength.to(dtype, copy=True).requires_grad_() for strength in strengths]
            below, above = (
                self.penalties.value(
                    weights | {name: weights[name].add(offset, alpha=step) for name, offset in sample.offsets.items()},
                    varied,
                )
                for step in (-0.125, 0.125)
            )
            slopes = derivatives(4 * (above - below), varied)
        parts = [strength.cpu().double() * slope.cpu() for strength, slope in zip(strengths, slopes, strict=True)]
        return torch.cat([part if part.ndim == 1 else part.sum()[None] for part in parts]).abs()


def is_due(call: int) -> bool:
    """Calls 1, 2, 3, 5, 8, 12, 18, 27, 41, ...: the weights change ever more slowly, and so does the balance."""
    due = 1
    while due < call:
        due += (due + 1) // 2
    return due == call
