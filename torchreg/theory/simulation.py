"""The true relative risk at a finite n: draw samples, fit each with and without regularization, and compare."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from ..errors import FitError, InputError
from ..memory import checked_limit, require
from ..paper.expansion import Expansion, expand
from ..paper.influence import excess, oracle_factor
from ..paper.minimum import Minimum
from ..regularized import Regularized
from ..regularizers.patterns import suggestion
from .batched import BatchedFits
from .population import Population, expanded

ESTIMATORS = ("oracle", "plugin", "oracle_plugin")
DRAWS_PER_CONTROL = 20  # with fewer, estimating the controls' coefficients adds more noise than they remove


@dataclass(frozen=True, eq=False)
class Simulation:
    """Means over the samples for which every fit exists. Multiply risks by n^2 to compare with an `Analysis`."""

    relative_risk: dict[Any, float]  # risk with regularization - risk without, by estimator
    standard_error: dict[Any, float]
    bias: dict[str, Tensor]  # of the unregularized fit
    dropped: float  # the share of samples without a fit, such as separable ones


def simulate(
    reg: Regularized,
    population: Population,
    n: int,
    estimators: Mapping[Any, Any] | Sequence[Any] | None = None,
    draws: int | None = 1000,
    seed: int = 0,
    memory_limit: int | None = None,
) -> Simulation:
    """Fit `reg`'s model to samples of `n` examples from `population`. `reg` is left as it is.

    Args:
        estimators: A list, or a dict by any name. Each is a fixed strength; "oracle", "plugin" or "oracle_plugin",
            which are the default; or a function from the unregularized fit's named parameters to a strength. As in
            the theory, negative strengths are used as they are, and "oracle_plugin" takes c* from the population.
            The two plugins expand each sample in turn; everything else is batched.
        draws: How many samples. `None` enumerates every possible sample, which is exact.
    """
    if n < 1 or (draws is not None and draws < 2):
        raise InputError(f"A simulation needs n of at least 1 and at least 2 draws; got n={n} and draws={draws}.")
    n, draws, estimators = int(n), draws and int(draws), estimators or ESTIMATORS
    if not isinstance(estimators, Mapping):
        estimators = {each: each for each in ([estimators] if isinstance(estimators, str) else estimators)}
    for name in {each for each in estimators.values() if isinstance(each, str)} - set(ESTIMATORS):
        raise InputError(f"Unknown estimator {name!r}. {suggestion(name, ESTIMATORS)}")
    with expanded(reg, population, memory_limit) as expansion:
        start, mass = expansion.minimum.point, expansion.minimum.mass
        needed = 32 * len(mass) * min(draws or math.comb(n + len(mass) - 1, n), 10**15)
        require(needed, checked_limit(memory_limit, mass.device), "The table of samples", "Set fewer draws=")
        counts, chances = _every_sample(mass, n) if draws is None else _random_samples(mass, n, draws, seed)
        fits = BatchedFits(expansion.minimum, expansion.coordinates, n)
        free = fits.fit(counts)
        exists = free.isfinite().all(1)
        if not exists.any():
            raise FitError(f"No sample of {n} examples has an unregularized fit to compare with. Raise n.")
        counts, chances, free = counts[exists], chances[exists], free[exists]
        rules, baseline = _Strengths(expansion, counts, free, n), fits.risks(free, mass)
        columns = [fits.risks(fits.fit(counts, rules.of(each)), mass) - baseline for each in estimators.values()]
        differences = torch.stack(columns, 1)
        kept = differences.isfinite().all(1)
        if not kept.any():
            raise FitError("The regularized fits diverge in every sample. Check that the strengths are not negative.")
        dropped = 0.0 if exists.all() and kept.all() else max(1 - float(chances[kept].sum()), 0.0)
        differences, chances = differences[kept], chances[kept] / chances[kept].sum()
        if draws is not None and not dropped:
            differences = _without_first_order_noise(differences, counts @ expansion.sampling.scores)
        errors = differences.std(0) / len(differences) ** 0.5 if draws else torch.zeros_like(differences[0])
        return Simulation(
            dict(zip(estimators, (chances @ differences).tolist(), strict=True)),
            dict(zip(estimators, errors.tolist(), strict=True)),
            start.problem.layout.unflatten(start.problem.map.to_model(chances @ free[kept] - start.theta)),
            dropped,
        )


class _Strengths:
    """Each sample's strengths, as rows of coordinates."""

    def __init__(self, expansion: Expansion, counts: Tensor, free: Tensor, n: int) -> None:
        self.expansion, self.counts, self.free, self.n = expansion, counts, free, n
        self._plugins: Tensor | None = None

    def of(self, estimator: Any) -> Tensor:
        expansion, coordinates = self.expansion, self.expansion.coordinates
        if callable(estimator):
            return self._by_rule(estimator)
        if not isinstance(estimator, str):
            return coordinates.flatten(coordinates.penalties.parse(estimator)).expand(len(self.free), -1)
        if estimator == "oracle":
            return expansion.finite(expansion.optimum, self.n).expand(len(self.free), -1)
        if self._plugins is None:
            self._plugins = torch.stack(list(map(self._plugin, self.free, self.counts)))
        if estimator == "plugin":
            return self._plugins
        return self._plugins * oracle_factor(sum(expansion.terms(expansion.optimum)), excess(expansion))

    def _plugin(self, theta: Tensor, counts: Tensor) -> Tensor:
        whole = self.expansion
        try:
            minimum = Minimum.at(whole.minimum.point.problem.at(theta), counts / self.n, whole.minimum.reference)
            sample = expand(minimum, whole.coordinates, whole.reference)
            return sample.finite(sample.optimum, self.n)
        except FitError:
            return torch.full_like(whole.reference, torch.nan)

    def _by_rule(self, rule: Callable[[dict[str, Tensor]], Tensor]) -> Tensor:
        coordinates, problem = self.expansion.coordinates, self.expansion.minimum.point.problem

        def strength(theta: Tensor) -> Tensor:
            value = rule(problem.layout.unflatten(problem.map.to_model(theta))) + theta.new_zeros(())
            return coordinates.flatten(coordinates.penalties.unpack(value.reshape(-1)))

        return vmap(strength)(self.free)


def _random_samples(mass: Tensor, n: int, draws: int, seed: int) -> tuple[Tensor, Tensor]:
    counts = np.random.default_rng(seed).multinomial(n, mass.tolist(), draws)
    return mass.new_tensor(counts), mass.new_full((draws,), 1 / draws)


def _every_sample(mass: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """All ways to put bars between n stars, with their multinomial probabilities."""
    slots = n + len(mass) - 1
    counts = mass.new_tensor([(-1, *bars, slots) for bars in combinations(range(slots), len(mass) - 1)]).diff() - 1
    return counts, (math.lgamma(n + 1) + (counts.xlogy(mass) - (counts + 1).lgamma()).sum(1)).exp()


def _without_first_order_noise(differences: Tensor, gradients: Tensor) -> Tensor:
    """The differences are of order n^-3/2 and their mean of order n^-2. The excess is linear in the sample's
    gradient at the true parameter, whose mean is 0, so that gradient serves as a control variate."""
    if len(gradients) < DRAWS_PER_CONTROL * gradients.shape[1]:
        return differences
    centred = gradients - gradients.mean(0)
    return differences - gradients @ (torch.linalg.pinv(centred) @ differences)
