"""torchreg's own training of a network: Adam on minibatches, in step on every rank."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from .. import ranks
from ..batch import Batch
from ..regularizers.penalties import Strengths
from .minibatches import Minibatches
from .step_penalty import step_penalty
from .tuner import OnlineTuner

RATE = 0.07  # Adam's step is this over the root of a layer's inputs, so that wide layers move their outputs no faster
NARROW = 24  # inputs; narrower layers get no longer steps
EPSILON = 1e-8  # Adam's, for a loss of size 1
BETAS = (0.9, 0.99)  # the gradients shrink fast on clean data, and the steps must not shrink with them
WARM_UP = 10  # steps


class Training:
    def __init__(self, tuner: OnlineTuner, minibatches: Minibatches, units: dict[str, Tensor]) -> None:
        self.tuner, self.layout, self.minibatches = tuner, tuner.layout, minibatches
        self.units = units
        self.rate, self.epsilon = RATE, EPSILON
        self.weights = self.layout.trained | {f"loss/{name}": value for name, value in self.layout.of_loss.items()}
        set_training_modes(self.layout.model)

    def restart(self) -> None:
        """Begin with a new optimizer."""
        # Adam steps `moves` from zero in standard coordinates. They add up in `exact`, in float32 at least.
        wide = self.tuner.penalties.dtype
        mapped = [name for name, weight in self.weights.items() if name in self.units or weight.dtype.itemsize < 4]
        self.exact = {name: self.weights[name].detach().to(wide) for name in mapped}
        self.moves = {name: torch.zeros_like(exact) for name, exact in self.exact.items()}
        self.stepped = self.weights | self.moves
        by_width: dict[int, list[Tensor]] = {}
        for tensor in self.stepped.values():
            by_width.setdefault(max(math.prod(tensor.shape[1:]), NARROW), []).append(tensor)
        groups = [{"params": tensors, "width": width} for width, tensors in by_width.items()]
        fused = self.layout.device.type in ("cpu", "cuda")
        self.optimizer, self.steps = torch.optim.Adam(groups, betas=BETAS, eps=self.epsilon, fused=fused), 0

    def run(self, strengths: Strengths | None, epochs: int, phases: tuple[float, float] = (0, 0)) -> float:
        """Train on, between two `phases` from 0 to 1 of a cosine schedule. Returns the mean loss of the minibatches."""
        penalties, weights = self.tuner.penalties, list(self.weights.values())
        per_example = [(strength / self.tuner.sampler.n).to(penalties.dtype) for strength in strengths or ()]
        penalty = step_penalty(penalties, per_example) if per_example and not ranks.own() else None
        steps, total = epochs * self.minibatches.epoch, torch.zeros((), device=self.layout.device)
        with torch.enable_grad(), _without_denormals():
            for step, (batch, share) in enumerate(islice(self.minibatches.endless, steps)):
                self.steps += 1
                rate = self.rate * min(1, self.steps / WARM_UP)
                rate *= (1 + math.cos(math.pi * (phases[0] + (phases[1] - phases[0]) * step / steps))) / 2
                for group in self.optimizer.param_groups:
                    group["lr"] = rate / math.sqrt(group["width"])
                objective = self._mean_loss(batch) * share if share else 0 * weights[0].sum()
                total = total + objective.detach()
                self._descend(objective if penalty is None else objective + penalty(), weights)
        ranks.copy_from_first(self.layout.model.buffers())
        return float(ranks.summed(total)) / steps

    def _mean_loss(self, batch: Batch) -> Tensor:
        return self.tuner.objective.mean(batch, check=self.steps <= self.minibatches.epoch)

    def _descend(self, objective: Tensor, weights: list[nn.Parameter]) -> None:
        found = [part.to_dense() for part in torch.autograd.grad(objective, weights, materialize_grads=True)]
        if ranks.count() > 1:
            flat = ranks.summed(torch.cat([part.flatten() for part in found])).split([part.numel() for part in found])
            found = [part.view_as(like).to(like) for part, like in zip(flat, found, strict=True)]
        gradients = dict(zip(self.weights, found, strict=True))
        for name, tensor in self.stepped.items():
            gradient = gradients[name] * self.units[name] if name in self.units else gradients[name]
            # The fused step reads both tensors in memory order.
            alike = gradient.stride() == tensor.stride() and gradient.dtype == tensor.dtype
            tensor.grad = gradient if alike else torch.empty_like(tensor).copy_(gradient)
        self.optimizer.step()
        for name, exact in self.exact.items():
            self.weights[name].detach().copy_(exact.add_(self.moves[name] * self.units.get(name, 1)))
            self.moves[name].zero_()


def set_training_modes(model: nn.Module) -> None:
    """Train mode, except in the parts whose parameters are all frozen."""
    model.train()
    for module in model.modules():
        flags = [parameter.requires_grad for parameter in module.parameters()]
        if flags and not any(flags):
            module.eval()
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass through one in eval mode
            module.train()


@contextmanager
def _without_denormals() -> Iterator[None]:
    """The weights of dead units decay into the denormal range, where a CPU is many times slower.

    The setting belongs to the calling thread.
    """
    was_flushing = not torch.full((1,), 1e-30, dtype=torch.float32, device="cpu").mul(1e-10).item()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
