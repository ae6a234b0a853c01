"""Apply a decoupled weight decay beside any optimizer's steps."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import ranks
from ..errors import InputError
from ..regularizers.l2 import L2Penalty
from ..regularizers.penalties import Penalties

# Smaller shrinkage is saved up: it would be lost to rounding, and a pass over the weights costs time.
LEAST_SHRINKAGE, LEAST_ROUNDINGS = 2e-3, 4
WATCHED = 128  # entries of each weight, which show how much of it this run has put there
HEAD_SHARE = 0.2  # of the decay, for the last layer: it then keeps the outputs bold while the rest is held back more
LEARNED_DECAY = 10.0  # the most total shrinkage for a weight that is half learned and half as it began


class Shrinkage:
    """Shrinks each weight by its level x its group's learning rate / the highest rate, per half of the run.

    A level is thus the total shrinkage of a run whose rate falls evenly to zero. `state` is plain data.
    """

    def __init__(self, optimizers: Sequence[Optimizer], penalties: Penalties) -> None:
        self.optimizers, trained = optimizers, penalties.layout.trained
        group_of = {id(weight): at for at, group in enumerate(self.groups) for weight in group["params"]}
        # A group that has no decay, beside one that has, was exempted on purpose.
        decays = [bool(group.get("weight_decay", True)) for group in self.groups]
        decays = decays if any(group.get("weight_decay") for group in self.groups) else [True] * len(decays)
        self.position = _positions(penalties)
        self.centres: dict[str, Tensor] = {}
        for penalty in penalties:
            centres = getattr(penalty, "centers", {})
            self.centres |= {name: centre.to(trained[name]) for name, centre in centres.items()}
        self.group = {name: group_of[id(weight)] for name, weight in trained.items() if id(weight) in group_of}
        self.named = [name for name in self.position if name in self.group and decays[self.group[name]]]
        if not self.named:
            raise InputError("The optimizer holds none of the weights that the regularizer names. Build it from them.")
        matrices = [name for name in self.named if trained[name].ndim > 1]
        self.head = matrices[-1] if len(matrices) > 1 else None
        self.taken = {self.group[name] for name in self.named}
        self.weights: dict[str, Tensor] = {name: trained[name] for name, at in self.group.items() if at in self.taken}
        coarsest = max(torch.finfo(weight.dtype).eps for weight in self.weights.values())
        self.least = max(LEAST_SHRINKAGE, LEAST_ROUNDINGS * coarsest)
        self.own_decay: dict[int, Any] = {}
        rates = [group.get(key) for group in self.groups for key in ("lr", "initial_lr", "max_lr")]
        self.state: dict[str, Any] = {
            "peak": max((float(rate) for rate in rates if rate is not None), default=1.0),
            "owed": [0.0] * len(self.groups),  # by each group, at level 1
            "rates": [0.0] * len(self.groups),  # their sum, likewise
            "all_rates": [0.0] * len(self.groups),
            "levels": dict.fromkeys(self.named, 0.0),
            "totals": dict.fromkeys(self.named, 0.0),
            "start": {name: self._watched(name).tolist() for name in self.named},
        }
        self.highest = 0.0

    def load(self, state: dict[str, Any]) -> None:
        if state["levels"].keys() != set(self.named) or len(state["owed"]) != len(self.groups):
            raise InputError("The saved run decayed other weights. Resume with the same regularizer and optimizer.")
        self.state, self.highest = state, max(state["levels"].values())

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Loading an optimizer's state replaces them."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def before_step(self) -> None:
        """The optimizer's own decay is off for the length of a step, so that its saved state stays the user's."""
        groups = self.groups
        for at in self.taken:
            if groups[at].get("weight_decay"):
                self.own_decay[at], groups[at]["weight_decay"] = groups[at]["weight_decay"], 0.0

    def after_step(self) -> None:
        groups = self.groups
        while self.own_decay:
            at, decay = self.own_decay.popitem()
            groups[at]["weight_decay"] = decay

    def advance(self, share: float) -> None:
        """Account for a step that was this share of the run."""
        state, groups = self.state, self.groups
        for at in self.taken:
            rate = 1.0 if groups[at].get("lr") is None else float(groups[at]["lr"])
            state["peak"] = max(state["peak"], rate)
            state["owed"][at] += 2 * share * rate / (state["peak"] or 1)
            state["rates"][at] += rate / (1 - _momentum(groups[at]))
        if max(state["owed"]) * max(self.highest, self.least) >= self.least:
            self.apply()

    @torch.no_grad()
    def apply(self) -> None:
        state, groups, plain, factors = self.state, self.groups, [], []
        for name, weight in self.weights.items():
            at = self.group[name]
            if name in state["levels"]:
                amount = state["owed"][at] * state["levels"][name]
                state["totals"][name] += amount
            else:  # it keeps the decay that its group had
                amount = state["rates"][at] * float(groups[at].get("weight_decay") or 0)
            if not amount or weight.grad is None:  # as in PyTorch, a weight that was not used is left alone
                continue
            if name in self.centres:
                weight.lerp_(self.centres[name], -math.expm1(-amount))
            else:
                plain.append(weight)
                factors.append(math.exp(-amount))
        if plain:
            torch._foreach_mul_(plain, factors)
        for at in self.taken:
            state["all_rates"][at] += state["rates"][at]
            state["owed"][at] = state["rates"][at] = 0.0

    def set_level(self, level: float, limits: dict[str, float]) -> None:
        self.state["levels"] = {
            name: min(level * (HEAD_SHARE if name == self.head else 1), limits[name]) for name in self.named
        }
        self.highest = max(self.state["levels"].values())

    def limits(self) -> dict[str, float]:
        """The highest level for each weight. Decay takes from what a weight began with, which training may not be
        able to put back: it is pretrained, or has hardly started to learn. A gain follows the median matrix.
        """
        watched = [self._watched(name) for name in self.named]
        now = (
            torch.cat([part.to(watched[0].device) for part in watched])
            .cpu()
            .double()
            .split([len(part) for part in watched])
        )
        limits = {}
        for name, values in zip(self.named, now, strict=True):
            start = values.new_tensor(self.state["start"][name]) * math.exp(-self.state["totals"][name])
            learned, kept = float((values - start).square().sum()), float(start.square().sum())
            limits[name] = LEARNED_DECAY * learned / kept if kept > 0 else math.inf
        matrices = sorted(limit for name, limit in limits.items() if self.weights[name].ndim > 1)
        gains = [name for name in limits if matrices and self.weights[name].ndim < 2]
        limits |= dict.fromkeys(gains, matrices[len(matrices) // 2] if matrices else 0)
        return ranks.gathered(limits, torch.device("cpu"))[0]

    def decays(self, count: int) -> list[float]:
        """For each strength, the optimizer's constant `weight_decay` that would have shrunk its weights as much."""
        shrunk, rates = [0.0] * count, [0.0] * count
        for name in self.named:
            shrunk[self.position[name]] += self.state["totals"][name] * self.weights[name].numel()
            rates[self.position[name]] += self.state["all_rates"][self.group[name]] * self.weights[name].numel()
        return [total / rate if rate else 0.0 for total, rate in zip(shrunk, rates, strict=True)]

    def offsets(self) -> dict[str, Tensor]:
        return {name: self.weights[name].detach() - self.centres.get(name, 0) for name in self.named}

    def _watched(self, name: str) -> Tensor:
        """Of a sharded weight, those of rank 0 count."""
        tensors = [self.weights[name], *([self.centres[name]] if name in self.centres else [])]
        flat = [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().flatten() for tensor in tensors]
        weight, *centre = (values[:: len(values) // WATCHED | 1].float() for values in flat)
        return weight - centre[0] if centre else weight


def _positions(penalties: Penalties) -> dict[str, int]:
    """For each penalised weight, where its strength stands among all."""
    positions: dict[str, int] = {}
    start = 0
    for penalty in penalties:
        if (
            type(penalty) is not L2Penalty
            or penalty.matrix is not None
            or any(ids.numel() > 1 for ids in penalty.ids.values())
        ):
            raise InputError(
                'attach learns one decay for each whole weight, so it takes L2 with per= "model", "layer" or groups '
                "of names. For this regularizer, add reg.penalty() to the loss and call reg.update."
            )
        positions |= {name: start + (int(penalty.ids[name]) if penalty.labels else 0) for name in penalty.parameters}
        start += len(penalty.labels) or 1
    return positions


def _momentum(group: dict[str, Any]) -> float:
    """SGD's momentum repeats its decay, as it does the gradient."""
    return group["momentum"] if "dampening" in group else 0.0
