"""The limit of n^2 times the relative risk, for the oracle, plugin and oracle-plugin strengths."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..paper.expansion import Expansion
from ..paper.influence import excess, excess_at_fixed_distribution, oracle_factor
from ..regularized import Regularized
from ..result import Terms
from .population import Population, expanded


@dataclass(frozen=True, eq=False)
class Analysis:
    """Risks are L, the limit of n^2 times (risk with regularization - risk without), so negative is good.

    L(s) = s^T c2 s / 2 - c1 . s with c1 = variance + alignment - cross. These five are numbers for one strength;
    for more they run over the free strengths, which for a matrix are its upper triangle.
    """

    strength: Tensor  # the oracle's, shaped as `result.strength`; it can be negative or infinite
    oracle_risk: float  # L*
    excess: float  # E, the plugin's loss against the oracle; NaN if the oracle strength is infinite
    excess_at_fixed_distribution: float  # the same if only the parameters had to be estimated
    variance: Tensor
    alignment: Tensor
    cross: Tensor
    c1: Tensor = field(repr=False)
    c2: Tensor
    parameters: dict[str, Tensor] = field(repr=False)  # the risk's minimiser
    bias: dict[str, Tensor] = field(repr=False)  # B: n times the unregularized fit's bias
    _expansion: Expansion = field(repr=False)

    @property
    def plugin_risk(self) -> float:
        return self.oracle_risk + self.excess

    @property
    def oracle_factor(self) -> float:
        """c*, by which the oracle plugin multiplies the plugin."""
        return oracle_factor(self.oracle_risk, self.excess)

    @property
    def oracle_plugin_risk(self) -> float:
        return self.oracle_factor**2 * self.oracle_risk

    def terms(self, strength: Any) -> Terms:
        """The signed parts of L at a fixed strength, given as `Regularized` takes it."""
        coordinates = self._expansion.coordinates
        return self._expansion.terms(coordinates.flatten(coordinates.penalties.parse(strength)))

    def risk(self, strength: Any) -> float:
        return sum(self.terms(strength))


def analyze(reg: Regularized, population: Population, memory_limit: int | None = None) -> Analysis:
    """Theorems 1 to 3 for `reg`'s model, loss and regularizer when the examples come from `population`.

    The true parameter is the minimiser of the population's risk. It is solved for, from the model's weights if the
    model is not affine, so the model may be misspecified. `reg` is left as it is.
    """
    with expanded(reg, population, memory_limit) as expansion:
        penalties, point, optimum = expansion.coordinates.penalties, expansion.minimum.point, expansion.optimum
        finite = bool(optimum.isfinite().all())
        return Analysis(
            strength=penalties.public(expansion.coordinates.unflatten(optimum)),
            oracle_risk=sum(expansion.terms(optimum)) if finite else -math.inf,
            excess=excess(expansion) if finite else math.nan,
            excess_at_fixed_distribution=excess_at_fixed_distribution(expansion) if finite else math.nan,
            variance=expansion.variance.squeeze(),
            alignment=expansion.alignment.squeeze(),
            cross=expansion.cross.squeeze(),
            c1=expansion.c1.squeeze(),
            c2=expansion.c2.squeeze(),
            parameters=penalties.layout.unflatten(point.problem.map.to_model(point.theta)),
            bias=penalties.layout.unflatten(point.problem.map.to_model(expansion.sampling.bias)),
            _expansion=expansion,
        )
