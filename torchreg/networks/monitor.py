"""Read the two forces during a user's own run, at a small share of its cost."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, tee
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from .. import ranks
from ..batch import Batch
from ..data.graph import find_mask, has_rows
from ..data.held_back import KeySplit, MaskSplit, Split, StreamSplit, seen_rows
from ..data.loaders import batch_sampler, length
from ..data.reader import BatchReader, Unpack
from ..errors import InputError, TorchregError
from ..problem.example_loss import LossFunction
from ..tensors import is_array, map_arrays
from ..wrapped.guard import random_state_kept
from ..wrapped.layout import Layout
from .forces import OUTPUT_COPIES, Forces, between, has_begun, measure, regrouped, subsample
from .leave_out import LeaveOut
from .objective import Objective, evaluating

HELD_SHARE, MOST_HELD = 0.15, 500
WITHHELD = 0.06  # of all visits to rows, at most. Held-back rows rejoin when they have missed that, or by LATEST_REJOIN
LATEST_REJOIN = 0.8
TELLING_ROWS, AMPLE_ROWS = 40, 100  # fewer held-back rows rejoin sooner; from the second on, they need no curvature
READ_SHARE = 0.2  # rows read for each row trained on, at a third of its cost
FEWEST_READINGS, MOST_READINGS = 5, 20
CURVATURE_SHARE, CURVATURE_ROWS = 0.004, range(48, 129)  # of the rows trained on, for one reading of the curvature


@dataclass(frozen=True)
class Run:
    """What the user says of their loop. `transfer` is what it does to a batch before the model sees it."""

    optimizers: Sequence[Optimizer]
    loader: Any
    epochs: float | None = None
    steps: float | None = None
    validation: Any = None
    writer: Any = None
    transfer: Callable[[Any], Any] = lambda batch: batch
    accumulation: int = 1  # batches in a step, where that is known

    def __post_init__(self) -> None:
        if not self.optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers):
            raise InputError(
                "attach takes the optimizer, and then the loader: reg.attach(optimizer, loader, epochs=20)."
            )
        for name, batches in (("The loader", self.loader), ("validation=", self.validation)):
            rows = isinstance(batches, TensorDataset | Mapping) or is_array(batches)
            rows = rows or (isinstance(batches, tuple) and any(map(is_array, batches)))
            if (rows or not isinstance(batches, Iterable)) and (batches is not None or name == "The loader"):
                raise InputError(f"{name} must give batches. Pass a DataLoader, or [(x, y)] for a single batch.")
        given = [value for value in (self.epochs, self.steps) if value is not None]
        if len(given) != 1 or not isinstance(given[0], int | float) or not 0 < given[0] < math.inf:
            raise InputError("attach needs the run's length: give either epochs= or steps=, as a positive number.")
        if self.steps is None and length(self.loader) is None:
            raise InputError("This loader has no length, so give the run's length as steps=, the optimizer's steps.")

    @property
    def length(self) -> int:
        """In steps, or in batches if it was given in epochs."""
        return math.ceil(self.steps or (self.epochs or 0) * len(self.loader))


class Monitor:
    """`source` is the loader to train on. `state` is plain data, from which a monitor takes the same rows again."""

    first: Batch | None
    visits: int  # rows that the run trains on

    def __init__(
        self, loss: LossFunction, layout: Layout, unpack: Unpack | None, run: Run, limit: int, state: dict[str, Any]
    ) -> None:
        self.loss, self.layout, self.run, self.limit, self.state = loss, layout, run, limit, state
        self.reader = BatchReader(layout, unpack, None, None, False)
        self.sharded: list[Any] = [module for module in layout.model.modules() if hasattr(module, "reshard")]
        with random_state_kept(layout.device, run.loader):
            self.split, loader = self._split()
            self._try(self.first or self.split.seen[0])
            self.first = None
        self.source = self.split.wrap(loader)
        rows = state["held"] + min(seen_rows(state["held"]), state["n"])
        count = min(max(READ_SHARE * self.visits / rows, FEWEST_READINGS), MOST_READINGS)
        self.readings: int = state.setdefault("readings", int(count))

    @property
    def rejoin(self) -> float:
        """The share of the run after which all rows train."""
        held = self.state["held"] or 1
        return min(WITHHELD * self.state["n"] / held, LATEST_REJOIN) * min(held / TELLING_ROWS, 1)

    def read(self, raw: Any) -> Batch:
        return Batch(*self.reader.fields(self.run.transfer(raw)))

    def _split(self) -> tuple[Split, Any]:
        run, state, loader, batches = self.run, self.state, self.run.loader, length(self.run.loader)
        common, sampler = (self.read, self.limit / 4, state), batch_sampler(loader)
        loader, ahead = tee(loader) if isinstance(loader, Iterator) else (loader, loader)
        ahead = iter(ahead if sampler is None else sampler)
        if (first := next(ahead, None)) is None:
            raise InputError("The loader is empty. Pass some examples.")
        self.first = self.read(first) if sampler is None else None
        self.mask = find_mask(self.first) if self.first and batches == 1 else None
        self.batch = len(self.mask.nodes) if self.mask else self.first.size if self.first else len(first)
        self.visits = run.length * run.accumulation * self.batch * ranks.count()
        state.setdefault("n", self.visits if batches is None else batches * self.batch * ranks.count())
        most = min(MOST_HELD, READ_SHARE * self.visits / (3 * FEWEST_READINGS))  # with twice as many seen rows

        def wanted(n: float) -> float:
            return min(HELD_SHARE * n, most)

        if run.validation is not None:
            split, state["held"] = Split(*common), 2 * most
            split.new = split.take(run.validation, state["held"] / ranks.count())
            state["held"] = ranks.span(sum(batch.size for batch in split.new), self.layout.device)[1]
            raws = chain([first], ahead) if sampler is None else loader
            split.seen = split.take(raws, seen_rows(state["held"]) / ranks.count())
            if not split.new:
                raise InputError("validation= gave no batches. Pass a DataLoader or a list of batches.")
            return split, loader
        if self.mask is not None:
            return MaskSplit(*common).choose(first, self.mask, wanted), loader
        if sampler is not None:
            return KeySplit(*common).choose(loader, wanted), loader
        split = StreamSplit(*common).choose(HELD_SHARE, wanted(state["n"]))
        for raw in chain([first], ahead) if batches and state["seen"] else ():  # a resumed run finds its rows again
            split.sift(raw)
        return split, loader

    def forces(
        self, anchor: Forces | None, restraints: list[float], offsets: Callable[[], dict[str, Tensor]]
    ) -> Forces | None:
        """From new rows, or carried on from `anchor`. `restraints` are the latest ones before.

        None if no rows have come yet, or the loss is not finite: the user's loop is the one to deal with that.
        """
        split, device = self.split, self.layout.device
        split.share_with_ranks()
        counts = ranks.gathered((len(split.seen), len(split.new) or anchor is not None), device)
        if not all(map(all if self.sharded else any, zip(*counts, strict=True))):
            return None
        with random_state_kept(device, None):
            seen = measure(*self._prepared(split.seen))
            if anchor is not None:
                forces = anchor.carried_to(seen)
            else:
                forces = self._with_curvature(between(seen, measure(*self._prepared(split.new))), restraints, offsets)
            self.state["begun"] = self.state.get("begun") or has_begun(*self._prepared(split.seen), forces)
        self._reshard()
        return forces if all(map(math.isfinite, forces)) else None

    def _try(self, first: Batch) -> None:
        """Run the model and the loss now, so that a mistake does not wait for the first reading."""
        first = self._moved(first)
        with evaluating(self.layout.model):
            try:
                self.objective = Objective(self.layout.model, self.loss, first, strict=False)
            except (RuntimeError, TypeError, IndexError) as error:
                raise InputError(
                    f"The model or the loss cannot take a batch as the loader gives it: {error}. Pass unpack= to "
                    "Regularized: a function that does to a batch what your loop does, and gives (inputs, targets)."
                ) from error
            probe = first.rows(slice(2)) if has_rows(first) and not self.mask else first
            row = sum(part.nbytes for part in self.objective(*probe.args, **probe.kwargs)) / probe.size
        self._reshard()
        # A loss that may couple its batch keeps the batch's size. Otherwise fewer calls are faster.
        size = self.batch * (4 if self.objective.separable else 1)
        self.fitting = int(self.limit / 2 / (OUTPUT_COPIES * row))  # rows whose outputs fit in memory at once
        self.chunk = max(1, min(size, self.fitting))

    def _reshard(self) -> None:
        """The root of a sharded model keeps its gathered weights after a call, and they would go stale."""
        for module in self.sharded:
            module.reshard()

    def _prepared(self, batches: list[Batch]) -> tuple[Objective, list[Batch]]:
        batches = batches if self.mask else regrouped(batches, self.chunk)
        if self.sharded:  # each call gathers the weights, so all ranks must make as many
            batches = batches[: min(ranks.gathered(len(batches), self.layout.device))]
        return self.objective, list(map(self._moved, batches))

    def _moved(self, batch: Batch) -> Batch:
        """As a loop casts it, for a model in half precision or on a device without float64."""

        def cast(tree: Any, dtype: torch.dtype) -> Any:
            return map_arrays(
                lambda part: part.to(self.layout.device, dtype if part.is_floating_point() else None), tree
            )

        dtype = self.layout.dtype
        return Batch(
            cast(batch.args, dtype),
            cast(batch.kwargs, dtype),
            cast(batch.targets, torch.promote_types(dtype, torch.float32)),
        )

    def _with_curvature(
        self, forces: Forces, restraints: list[float], offsets: Callable[[], dict[str, Tensor]]
    ) -> Forces:
        """Where the held-back rows say too little, and the run is long enough to pay for it."""
        seen, rows = self.split.seen, min(int(CURVATURE_SHARE * self.visits), CURVATURE_ROWS[-1], self.fitting)
        noisy = sum(batch.size for batch in self.split.new) < AMPLE_ROWS and 2 * forces.error > max(forces[:2])
        readable = ranks.count() == 1 and not (self.sharded or self.mask) and all(map(has_rows, seen))
        if not (noisy and readable and rows in CURVATURE_ROWS):
            return forces
        objective, batches = self._prepared([subsample(seen, rows, 0)])
        try:
            sample = LeaveOut(objective, self.layout, batches, self.state["n"], offsets(), {}, self.limit / 4)
            # At a high rate the outputs' scale jitters from step to step, and one restraint with it.
            curvature = sample.forces(
                max((forces.restraint + sum(restraints)) / (1 + len(restraints)), sample.seen.slope_error)
            )
        except (TorchregError, RuntimeError):  # a run must not end for a reading that it can do without
            return forces
        return forces.weighed_with(curvature._replace(restraint=max(forces.restraint, forces.error / 2)))
