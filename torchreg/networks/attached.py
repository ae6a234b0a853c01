"""Learn a decoupled weight decay from inside an optimizer's steps, while the user's loop runs."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..data.loaders import Proxy, length
from ..data.reader import Unpack
from ..errors import InputError
from ..problem.example_loss import LossFunction
from ..regularizers.penalties import Penalties
from ..report import Reporter, log_step
from ..result import Result, Status
from .forces import Forces
from .loop_inputs import LoopInputs
from .monitor import LATEST_REJOIN, Monitor, Run
from .shrinkage import Shrinkage
from .summary import Readings

# A level is a total shrinkage. It moves by factors, and near zero by steps, as level + OFFSET does.
OFFSET, HIGHEST = 0.5, 200.0
START, HIGHEST_START = 0.25, 2.0  # times the root of the passes after the first: what is seen once is not memorised
UNTRAINED = 0.2  # the highest level for a model that has not begun to learn
INTEGRAL, PROPORTIONAL = 0.6, 0.8  # gains on the imbalance
WARMING = 0.25  # of the run. Until then the outputs are timid for lack of training, which says nothing of the decay
COOLING, MARGIN = 0.6, 1.4  # outputs grow bolder as the rate cools, so until then they are kept timid


class Attached:
    """`state` is plain data. A run that is given it continues the same."""

    def __init__(self, loss: LossFunction, penalties: Penalties, unpack: Unpack | None, run: Run, limit: int) -> None:
        self.loss, self.penalties, self.unpack, self.run, self.limit = loss, penalties, unpack, run, limit
        self.length, self.shrinkage = run.length, Shrinkage(run.optimizers, penalties)
        self.drawn = 0  # batches since the last step
        self.hooks: list[Any] = []
        Reporter(run.writer)  # refuses a wrong one now
        self.state: dict[str, Any] = {
            "batches": length(run.loader),
            "done": 0,  # in the unit of the run's length
            "batches_per_step": 0,
            "holding": run.validation is None,
            "integral": 0.0,
            "anchor": None,  # the latest forces from rows that the model had not seen
            "history": [],
            "rows": {},
            "shrinkage": self.shrinkage.state,
        }

    def start(self, saved: dict[str, Any] | None) -> None:
        """Begin, or go on from a state that was saved on the same data, before the end of this run."""
        if saved is not None and saved["done"] < self.length and saved["batches"] == self.state["batches"]:
            self.shrinkage.load(saved["shrinkage"])
            self.state = saved
        self.monitor = Monitor(self.loss, self.penalties.layout, self.unpack, self.run, self.limit, self.state["rows"])
        self.monitor.split.holding = self.state["holding"]
        self.stop()
        self.inputs = LoopInputs()
        self.hooks.append(self.inputs)
        for optimizer in self.run.optimizers:
            self.hooks.append(optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)))
            self.hooks.append(optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)))

    def stop(self) -> None:
        self.shrinkage.after_step()
        while self.hooks:
            self.hooks.pop().remove()

    def result(self) -> Result | None:
        state, n = self.state, round(self.state["rows"]["n"])
        if not state["history"]:
            return None
        name = "held-back rows" if self.run.validation is None else "validation rows"
        readings = Readings(self.penalties, Reporter(progress=False), "your loop", name, "you attached its optimizer")
        for decays, forces in state["history"]:
            readings.record(self._unpacked([n * decay for decay in decays]), Forces(*forces))
        status = Status.CONVERGED if self.shrinkage.highest else Status.AT_ZERO
        finished = state["done"] > LATEST_REJOIN * self.length
        return readings.outcome("attach", status if finished else Status.NOT_CONVERGED, n).result

    def _unpacked(self, values: list[float]) -> list[Tensor]:
        return self.penalties.unpack(
            torch.tensor(values, dtype=self.penalties.dtype, device=self.penalties.layout.device)
        )

    def _before_step(self, *_: Any) -> None:
        self.inputs.check()
        self.shrinkage.before_step()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.shrinkage.after_step()
        if optimizer is not self.run.optimizers[0]:
            return
        state, split, drawn, self.drawn = self.state, self.monitor.split, max(self.drawn, 1), 0
        if split.holding and not split.in_use:
            raise InputError("The loop must read the loader that attach returns: loader = reg.attach(...).")
        # Batches that were skipped after a resume, or read for an evaluation, are no part of a step.
        state["batches_per_step"] = state["batches_per_step"] or drawn
        advance = 1 if self.run.steps else min(drawn, state["batches_per_step"])
        self.shrinkage.advance(advance / self.length)
        before, state["done"] = state["done"], state["done"] + advance
        if state["done"] >= self.length:
            self.inputs.remove()
        due = [self.monitor.readings * min(done, self.length) // self.length for done in (before, state["done"])]
        if due[1] > due[0]:
            self.shrinkage.apply()
            self._correct(due[1] / self.monitor.readings)

    def _correct(self, progress: float) -> None:
        state, monitor = self.state, self.monitor
        live = state["holding"] or self.run.validation is not None or state["anchor"] is None
        restraints = [forces[0] for _, forces in state["history"][-2:]]
        forces = monitor.forces(None if live else Forces(*state["anchor"]), restraints, self.shrinkage.offsets)
        if forces is None:
            return
        imbalance, limits = forces.imbalance(MARGIN if progress < COOLING else 1.0), self.shrinkage.limits()
        start = min(START * math.sqrt(max(monitor.visits / state["rows"]["n"] - 1, 0)), HIGHEST_START) + OFFSET
        if not state["rows"]["begun"]:
            limits = {name: min(limit, UNTRAINED) for name, limit in limits.items()}
        if live:  # without new rows a mistake would add up
            highest = math.log(max((min(max(limits.values()), HIGHEST) + OFFSET) / start, 1))
            lowest = 0 if progress < WARMING else math.log(OFFSET / start)
            state["integral"] = max(min(state["integral"] + INTEGRAL * imbalance, highest), lowest)
            state["anchor"] = list(forces)
        self.shrinkage.set_level(
            max(start * math.exp(state["integral"] + PROPORTIONAL * imbalance) - OFFSET, 0), limits
        )
        state["history"].append([self.shrinkage.decays(self.penalties.size), list(forces)])
        state["holding"] = monitor.split.holding = state["holding"] and progress < 0.99 * monitor.rejoin
        if self.run.writer is not None and (result := self.result()) is not None:
            decays = self.penalties.by_name(self._unpacked(state["history"][-1][0]))
            log_step(self.run.writer, result.history[-1], decays, state["done"], "weight_decay")


class Counted(Proxy):
    """The loader to train on. It tells the run how many batches make a step."""

    def __init__(self, attached: Attached) -> None:
        super().__init__(attached.run.loader)
        self._attached = attached

    def __iter__(self) -> Iterator[Any]:
        attached = self._attached
        attached.drawn = 0
        for batch in attached.monitor.source:
            attached.drawn += 1
            attached.inputs.draw(attached.penalties.layout.model, partial(attached.monitor.read, batch))
            yield batch
