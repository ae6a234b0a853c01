"""The record that `Regularized.inspect` returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler

from ..batch import Batch
from ..data.examples import Examples
from ..errors import InputError
from ..problem.coupling import CoupledFamily
from ..problem.links import canonical
from ..problem.problem import Point, Problem
from ..tensors import flatten_outputs, leaves, to_dtype, unflatten_outputs
from ..tuning.methods import assess
from ..tuning.request import FitRequest
from ..wrapped.guard import full_precision, modes_kept
from ..wrapped.jacobian import Forward
from .intervals import Intervals
from .uncertainty import Uncertainty

# Of the objective: a hundred times what the loosest fit leaves, and what other rows would gain up to n = 10^6 p.
MOST_GAIN = 1e-6
OTHER_DATA = "Pass the data, sample_weight and groups that fit had, and do not change the model in between."


class Inspection:
    """Of one fit. It holds the training features, so it is meant to be used and dropped, not saved.

    Attributes:
        outputs: For each training row, the output of the model that was fitted without that row, or its group.
        losses: Each row's loss at that output, before any sample weight.
    """

    def __init__(self, request: FitRequest, problem: Problem, n: int) -> None:
        examples, strengths = request.examples, request.strengths
        assert strengths is not None
        if problem.n != n:
            raise InputError(f"The model was fitted on {n:,} examples, but this data has {problem.n:,}. {OTHER_DATA}")
        self._examples, self._theta = examples, problem.layout.read()
        self._like = to_dtype(examples.sample_output, torch.float64)
        natural, self._link = canonical(request.loss, examples.sample_output, examples.sample.targets)
        # `to_model` shears the vector, and the opposite shear undoes it.
        fitted = problem.at(2 * self._theta - problem.map.to_model(self._theta))
        trial = assess(request, replace(problem, start=fitted.theta))
        self._term, self._limit = request.penalties.term(strengths), request.limit
        self._point = self._confirmed(fitted, trial.point)
        self._left_out = trial.left_out

        width = flatten_outputs(self._like).shape[1]
        left_out, losses = trial.left_out.outputs[:, :width], problem.losses
        self.outputs: Any = self._shaped(self._link.inverse(left_out))
        self.losses: Tensor = trial.left_out.values
        if isinstance(losses.family, CoupledFamily):
            own = self.losses if losses.weights is None else (self.losses / losses.weights).nan_to_num(0)
            self.losses = own if losses.family.by_row else torch.full_like(own, torch.nan)
        elif losses.weights is not None:
            self.losses = losses.family.values(trial.left_out.outputs, losses.targets)
        self._intervals = Intervals(natural, left_out, losses)

    @property
    def leverage(self) -> Tensor:
        """How far each row's own target moves its fitted output: from 0 to 1, summed over its outputs."""
        return self._uncertainty.leverage

    @property
    def effective_parameters(self) -> float:
        """The sum of the leverages: how many free parameters the penalty has left the model."""
        return float(self.leverage.sum())

    def standard_error(self, *x: Any) -> Any:
        """Of the model's outputs on new inputs, which are given as in a batch, without the target."""
        with self._evaluating():
            errors = torch.cat([self._uncertainty.standard_errors(part, self._link) for part in self._parts(x)])
            return self._shaped(errors)

    def interval(self, *x: Any, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """For regression: `(low, high)`, between which that share of new targets is expected to lie."""
        if len(x) > 1 and isinstance(x[-1], Real):
            x, level = x[:-1], float(x[-1])
        if not (isinstance(level, Real) and 0 < level < 1):
            raise InputError(f"level must lie between 0 and 1, such as 0.9; got {level!r}.")
        layout = self._examples.layout
        with self._evaluating():
            forward, parameters = Forward(layout, layout.dtype), layout.unflatten(self._theta)
            outputs = torch.cat([forward(parameters, part) for part in self._parts(x)]).double()
            low, high = self._intervals.around(self._link.natural(outputs), float(level))
        like = leaves(self._like)[0]
        shape = (-1, *like.shape[1:]) if like[0].numel() == low.shape[1] else low.shape
        return low.reshape(shape), high.reshape(shape)

    def __repr__(self) -> str:
        return (
            f"Inspection of {len(self.losses):,} rows, with a mean left-out loss of {self._left_out.values.mean():.6g}"
        )

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        with self._evaluating():
            return Uncertainty(self._point, self._left_out, self._term, self._examples, self._limit)

    def _confirmed(self, fitted: Point, refitted: Point) -> Point:
        """On the data of the fit, the objective is already at its minimum, but for the weights' rounding."""
        layout, term = fitted.problem.layout, self._term
        refitted = fitted.problem.at(refitted.theta)
        before, after = (point.values.sum() + term.value(point.theta) for point in (fitted, refitted))
        coarsest = max(torch.finfo(value.dtype).eps for value in (*layout.trained.values(), *layout.of_loss.values()))
        rounded = fitted.stepped(coarsest * self._theta.abs() * layout.noise(0).sign())
        rounding = (fitted.curvature * (rounded.outputs - fitted.outputs).square()).sum() + 1e-12 * fitted.values.norm(
            1
        )
        if not before - after <= MOST_GAIN * fitted.values.norm(1) + 10 * rounding:
            raise InputError(f"The model's weights are not the exact fit to this data. {OTHER_DATA}")
        return fitted

    def _parts(self, x: tuple[Any, ...]) -> Iterator[Batch]:
        if not x:
            raise InputError("Pass the new inputs, as they stand in a batch but without the target.")
        layout = self._examples.layout
        new = Examples((x,), layout, unpack=lambda _: (x[0] if len(x) == 1 else x, None)).joined()
        return new.split(max(1, min(4096, self._limit // (64 * layout.size * self._left_out.outputs.shape[1]))))

    def _shaped(self, outputs: Tensor) -> Any:
        return unflatten_outputs(outputs, self._like)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        model: nn.Module = self._examples.layout.model
        with full_precision(self._examples.layout.device), modes_kept(model):
            model.eval()
            yield


def in_row_order(data: Any) -> Any:
    """A shuffling `DataLoader` as one that reads its dataset in order; any other data as it is."""
    if type(data) is not DataLoader or not isinstance(data.sampler, RandomSampler | SubsetRandomSampler):
        return data
    sampler = data.sampler
    rows = range(len(sampler.data_source)) if isinstance(sampler, RandomSampler) else sorted(map(int, sampler.indices))
    kept = ("batch_size", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
    return DataLoader(data.dataset, sampler=rows, **{name: getattr(data, name) for name in kept})
