"""Move the strengths towards their balance, one sample at a time, within the memory limit."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import ranks
from ..batch import Batch
from ..data.examples import Examples
from ..data.sample import Sampler
from ..errors import InputError
from ..problem.example_loss import ExampleLoss, LossFunction
from ..problem.links import canonical
from ..regularizers.penalties import Penalties, Strengths
from ..result import Step
from ..tensors import leaves, to_dtype
from ..wrapped.guard import full_precision, modes_kept, random_state_kept
from ..wrapped.layers import eager
from .balance import Reading, SampledLoss, read
from .gram import Rows
from .prior import Prior
from .units import Evenness, Units, evenness

FEWEST_ROWS, USUAL_ROWS, MOST_ROWS = 16, 160, 1024
ROWS_PER_ROOT = 5  # of n; leverages are extrapolated from the sample, so it grows with the data
LATE, LATE_GROWTH = 10, 1.6  # from this call on, readings are far apart and can afford more rows
LAST_GROWTH = 2.4  # for the reported reading, whose errors no later one averages out
OUTPUT_COPIES = 12  # of the (rows, outputs) float64 matrix that a reading holds at once
RISE, FALL = 3.0, 4.0  # the longest steps; a strength that comes too early does more harm than one that comes late
DAMPING = 0.7  # a stronger penalty lowers the strength that is wanted, so the full step overshoots
RANGE = (1e-30, 1e30)


class Lesson(NamedTuple):
    strengths: Strengths  # to train with from now on
    reading: Reading  # taken at the strengths before
    step: Step


class Learner:
    """Construct it with the model in eval mode."""

    def __init__(self, loss: LossFunction, penalties: Penalties, examples: Examples, limit: int) -> None:
        if examples.sample.groups is not None:
            raise InputError(
                "groups= is not supported for networks, whose risk is estimated from a sample of single examples. "
                "Leave it out, or freeze all but the last layer."
            )
        self.penalties, self.examples, self.limit = penalties, examples, limit
        self.layout, self.source = examples.layout, Sampler(examples)
        if self.source.n < 2:
            raise InputError("Learning a strength takes at least two examples.")
        output, targets = to_dtype(examples.sample_output, torch.float64), examples.sample.targets
        self.loss = ExampleLoss(loss, output, targets)
        # Readings step in logits, where a step cannot leave the loss's domain.
        natural, self._link = canonical(loss, output)
        self.sampled_loss = SampledLoss(natural, output, targets)
        inputs, outputs, activations = _bytes_per_example(examples)
        self.units: Units = {}
        self.optimism = 0.0  # at the latest reading
        self.chunk = max(2, int(limit / 4 / activations))
        fitting = int(limit / 2 / (inputs + OUTPUT_COPIES * outputs + min(activations, 8 * self.layout.size)))
        self._most_rows = min(ranks.gathered(max(FEWEST_ROWS, min(fitting, MOST_ROWS)), self.layout.device))

    def rows(self, growth: float = 1.0) -> int:
        """The size of a sample."""
        return min(round(growth * max(USUAL_ROWS, ROWS_PER_ROOT * self.source.n**0.5)), self._most_rows)

    def learn(self, strengths: Strengths | None, call: int, growth: float | None = None) -> Lesson:
        """`strengths` are those that training has used, if any. Nothing about the model changes."""
        rows = self.rows(growth or (LATE_GROWTH if call >= LATE else 1))
        active = strengths is not None and bool(self.penalties.pack(strengths).any())
        even = evenness(self.penalties, self.units)
        current = even.strengths
        if active and strengths is not None:
            current = [strength if strength.ndim == 2 else strength.clamp(min=RANGE[0]) for strength in strengths]
        reading = self._read(current, even, active, rows, call)
        learned = [_stepped(now, wanted, active) for now, wanted in zip(current, reading.wanted, strict=True)]
        self.optimism = ranks.gathered(reading.risk - reading.training_loss, self.layout.device)[0]
        ranks.copy_from_first(learned)  # batch statistics and rounding differ between ranks
        shown = self.penalties.public(learned).to(self.penalties.dtype)
        return Lesson(learned, reading, Step(shown, reading.risk, reading.training_loss, reading.terms))

    def rows_of(self, batch: Batch) -> Rows:
        return Rows(self.layout, batch, self.chunk, self.limit / 4, self._link)

    def _read(self, strengths: Strengths, even: Evenness, active: bool, rows: int, seed: int) -> Reading:
        model, device = self.layout.model, self.layout.device
        with full_precision(device), modes_kept(model), random_state_kept(device, self.examples.source):
            model.eval()
            sample = self.source.draw(rows, seed)
            return read(
                self.rows_of(sample.batch), sample, self.sampled_loss, Prior(self.penalties, strengths, even), active
            )


def _stepped(now: Tensor, wanted: Tensor, limited: bool) -> Tensor:
    factor = (wanted / now if now.ndim < 2 else wanted.trace() / now.trace()).nan_to_num(1.0)
    stepped = now * ((factor**DAMPING).clamp(1 / FALL, RISE) if limited else factor.clamp(*RANGE))
    return stepped.clamp(*RANGE) if now.ndim < 2 else stepped


def _bytes_per_example(examples: Examples) -> tuple[float, float, float]:
    """Of the data, the float64 outputs, and what a backward pass keeps, as measured on a few rows."""
    sample, model = examples.sample, examples.layout.model
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with eager(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        output = model(*sample.args, **sample.kwargs)
    for parameter in model.parameters():
        kept.pop(parameter.data_ptr(), None)
    inputs = sum(tensor.numel() * tensor.element_size() for tensor in leaves(sample))
    outputs = 8 * sum(tensor.numel() for tensor in leaves(output))
    # Twice what is saved, for the gradients that flow back through it.
    return inputs / sample.size, outputs / sample.size, (2 * sum(kept.values()) + outputs) / sample.size


def is_due(call: int) -> bool:
    """Calls 1, 2, 3, 5, 8, 12, 18, 27, 41, ...: the weights change ever more slowly, and so does the balance."""
    due = 1
    while due < call:
        due += (due + 1) // 2
    return due == call
