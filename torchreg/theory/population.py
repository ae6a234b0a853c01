"""A known distribution of examples, and Theorem 1 under it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..data.examples import Examples
from ..errors import InputError
from ..fitting import prepare
from ..memory import checked_limit
from ..paper.coordinates import Coordinates
from ..paper.expansion import Expansion, expansion_of
from ..plan import exact_problem
from ..regularized import Regularized
from ..report import Reporter
from ..tensors import as_tensor
from ..tuning.request import FitRequest
from ..wrapped.guard import full_precision


@dataclass(frozen=True)
class Population:
    """`outcomes` is data as `fit` takes it, in a fixed order. Without `probabilities` all are equally likely."""

    outcomes: Any
    probabilities: Any = None

    @classmethod
    def from_sampler(cls, sampler: Callable[[int], Any], size: int = 20_000) -> "Population":
        """Stand in for a continuous distribution by `sampler(size)`, a tuple of that many examples."""
        return cls(sampler(size))

    def mass(self, n: int, like: Tensor) -> Tensor:
        if self.probabilities is None:
            return like.new_full((n,), 1 / n)
        mass = as_tensor(self.probabilities).to(like).reshape(-1)
        if len(mass) != n or not (mass >= 0).all() or not (mass.sum() - 1).abs() < 1e-5:
            raise InputError(
                f"probabilities must hold one value of 0 or more for each of the {n} outcomes and sum to 1, "
                f"but there are {len(mass)} that sum to {float(mass.sum()):g}."
            )
        return mass / mass.sum()


@contextmanager
def expanded(reg: Regularized, population: Population, memory_limit: int | None) -> Iterator[Expansion]:
    """The expansion at the risk's minimiser. `reg` keeps its weights and whatever data it has seen."""
    if not isinstance(reg, Regularized) or not isinstance(population, Population):
        raise InputError("Pass torchreg.Regularized(model, loss, regularizer) and theory.Population(outcomes).")
    reg.penalties.layout.require_float64("The theory")
    with full_precision(reg.penalties.layout.device):
        reg = copy.deepcopy(reg).eval()  # a regularizer or loss may remember the data that it sees
        penalties, layout = reg.penalties, reg.penalties.layout
        if not all(layout.sizes):
            raise InputError(f"{type(layout.model).__name__} takes its shape from the data. Fit it first.")
        examples = Examples(population.outcomes, layout, reg.unpack).held()
        limit = checked_limit(memory_limit, layout.device)
        prepare(reg.loss, examples)
        penalties.prepare(examples)
        problem = exact_problem(FitRequest(reg.loss, penalties, examples, "plugin", None, Reporter(), limit))
        yield expansion_of(problem, population.mass(problem.n, problem.start), Coordinates(penalties), limit)
