"""torchreg's own training of a network: Adam on minibatches, in step on every rank."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice

import torch
from torch import Tensor, nn

from .. import ranks
from ..batch import Batch, join_commonest_shape
from ..data.sample import shuffled
from ..regularizers.penalties import Strengths
from ..tensors import leaves
from .learner import Learner
from .step_penalty import step_penalty

RATE = 0.07  # Adam's step is this over the root of a layer's inputs, so that wide layers move their outputs no faster
NARROW = 24  # inputs; narrower layers get no longer steps
EPSILON = 1e-8  # Adam's, for a loss of size 1
BETAS = (0.9, 0.99)  # the gradients shrink fast on clean data, and the steps must not shrink with them
WARM_UP = 10  # steps
BATCH_SCALE, LARGEST_BATCH = 8, 512  # a minibatch has sqrt(BATCH_SCALE * n) examples


class Training:
    def __init__(self, learner: Learner) -> None:
        self.learner, self.layout, self.source = learner, learner.layout, learner.source
        self.rate, self.epsilon = RATE, EPSILON
        # Adam moves these from zero in standard coordinates, and the parameters then take the same step.
        self._moves = {name: torch.zeros_like(self.layout.trained[name]) for name in learner.units}
        self._stepped = list((self.layout.trained | self._moves).values())
        self.held = self._held_in_memory()
        if self.held is not None:
            if ranks.count() == 1:
                learner.loss.check_variety(learner.examples.sample_output, self.held.targets)
            size = min(math.sqrt(BATCH_SCALE * self.source.n), LARGEST_BATCH, learner.chunk)
            steps = math.ceil(self.source.n / size)
        else:
            steps = math.ceil(self.source.size / next(iter(learner.examples)).size)
        self.epoch = max(ranks.gathered(steps, self.layout.device))  # steps
        self._minibatches = self._stream() if self.held is None else self._shuffle(self.held)

    def restart(self) -> None:
        """Begin with a new optimizer."""
        by_width: dict[int, list[Tensor]] = {}
        for parameter in self._stepped:
            width = math.prod(parameter.shape[1:])
            by_width.setdefault(max(width, NARROW), []).append(parameter)
        groups = [{"params": parameters, "width": width} for width, parameters in by_width.items()]
        self.optimizer = torch.optim.Adam(
            groups, betas=BETAS, eps=self.epsilon, fused=self.layout.device.type in ("cpu", "cuda")
        )
        self.steps = 0

    def run(self, strengths: Strengths | None, epochs: int, phases: tuple[float, float] = (0, 0)) -> float:
        """Train on, between two `phases` from 0 to 1 of a cosine schedule. Returns the mean loss of the minibatches."""
        penalties, parameters = self.learner.penalties, list(self.layout.trained.values())
        per_example = [(strength / self.source.n).to(penalties.dtype) for strength in strengths or ()]
        penalty = step_penalty(penalties, per_example) if per_example and not ranks.own() else None
        steps, total = epochs * self.epoch, torch.zeros((), device=self.layout.device)
        _set_training_modes(self.layout.model)
        with torch.enable_grad(), _without_denormals():
            for step, (batch, share) in enumerate(islice(self._minibatches, steps)):
                self.steps += 1
                rate = self.rate * min(1, self.steps / WARM_UP)
                rate *= (1 + math.cos(math.pi * (phases[0] + (phases[1] - phases[0]) * step / steps))) / 2
                for group in self.optimizer.param_groups:
                    group["lr"] = rate / math.sqrt(group["width"])
                objective = self._mean_loss(batch) * share if share else 0 * parameters[0].sum()
                total = total + objective.detach()
                self._descend(objective if penalty is None else objective + penalty(), parameters)
        ranks.copy_from_first(self.layout.model.buffers())
        return float(ranks.summed(total)) / steps

    def _descend(self, objective: Tensor, parameters: list[nn.Parameter]) -> None:
        gradients = [part.to_dense() for part in torch.autograd.grad(objective, parameters, materialize_grads=True)]
        if ranks.count() > 1:
            flat = ranks.summed(torch.cat([gradient.flatten() for gradient in gradients]))
            gradients = [
                part.view_as(like) for part, like in zip(flat.split(self.layout.sizes), gradients, strict=True)
            ]
        units = self.learner.units
        for name, parameter, gradient in zip(self.layout.trained, self._stepped, gradients, strict=True):
            gradient = units[name].to_standard_gradient(gradient) if name in units else gradient
            # The fused step reads both tensors in memory order.
            alike = gradient.stride() == parameter.stride()
            parameter.grad = gradient if alike else torch.empty_like(parameter).copy_(gradient)
        self.optimizer.step()
        for name, move in self._moves.items():
            self.layout.trained[name].detach().add_(units[name].to_parameter(move))
            move.zero_()

    def _mean_loss(self, batch: Batch) -> Tensor:
        loss = self.learner.loss
        output = self.layout.model(*batch.args, **batch.kwargs)
        if self.steps <= self.epoch and isinstance(output, Tensor):
            loss.check_range(output, batch.targets)
        values, mass = loss(output, batch.targets), loss.mass(output, batch.targets)
        if batch.weights is not None:
            values, mass = values * batch.weights, batch.weights if mass is None else mass * batch.weights
        return values.mean() if mass is None else values.sum() / mass.sum().clamp(min=1e-30)

    def _held_in_memory(self) -> Batch | None:
        """The shard as one batch, if every rank's is fixed, of one shape and small enough."""
        examples, source = self.learner.examples, self.source
        held = examples.whole
        fixed = isinstance(examples.source, list) or (source.loader is not None and not source.augments)
        row = sum(math.prod(tensor.shape[1:]) * tensor.element_size() for tensor in leaves(examples.sample))
        if held is None and fixed and 2 * row * source.size <= self.learner.limit / 2:
            parts = list(examples) if source.loader is None else source.read(torch.arange(source.size, device="cpu"))
            held = join_commonest_shape(parts)
        usable = held is not None and held.size == source.size
        return held if all(ranks.gathered(usable, self.layout.device)) else None

    def _shuffle(self, held: Batch) -> Iterator[tuple[Batch, float]]:
        """Each rank takes its own rows of the minibatches that one process would form."""
        for epoch in count():
            for positions in shuffled(self.source.n, epoch).tensor_split(self.epoch):
                own = self.source.own(positions) if ranks.count() > 1 else positions
                # Batch normalisation needs two rows, and a repeated row leaves the mean loss as it is.
                rows = own.repeat(2) if len(own) == 1 else own
                yield held.rows(rows.to(self.layout.device)), len(own) / len(positions)

    def _stream(self) -> Iterator[tuple[Batch, float]]:
        for batch in self.source.stream():
            for part in batch.split(self.learner.chunk):
                rows = part.rows(torch.zeros(2, dtype=torch.long, device="cpu")) if part.size == 1 else part
                yield rows, self.source.size / self.source.n


def _set_training_modes(model: nn.Module) -> None:
    """Train mode, except in the parts whose parameters are all frozen."""
    model.train()
    for module in model.modules():
        flags = [parameter.requires_grad for parameter in module.parameters()]
        if flags and not any(flags):
            module.eval()


@contextmanager
def _without_denormals() -> Iterator[None]:
    """The weights of dead units decay into the denormal range, where a CPU is many times slower."""
    was_flushing = not torch.full((1,), 1e-30, dtype=torch.float32, device="cpu").mul(1e-10).item()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
