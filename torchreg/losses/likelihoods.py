"""Negative log-likelihoods for amounts, counts, ordered levels, unequal noise and survival times."""

import math
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.examples import Examples
from ..errors import InputError
from ..problem import families
from ..problem.coupling import PartialLikelihood, RiskSets
from ..tensors import leaves
from .base import Pointwise, Reduced, checked, counted_targets, shaped_like, spread_of

# Counts that vary no more than a Poisson's have no finite best theta. This much per unit of theta keeps it where the
# log-gamma functions have their digits, and from where a stronger penalty can bring it back.
THETA_CHARGE = 1e-9
# A variance that is predicted too small costs exponentially, so its weights need a harder penalty than the mean's.
# On eight real tables the test loss fell up to about this many spreads per unit of log variance, and was flat beyond.
SPREADS_PER_UNIT = 4.0


class _OfLogMean(Pointwise):
    """The output is the logarithm of the target's mean."""

    log_input = True  # as in `nn.PoissonNLLLoss`

    def outside(self, target: Tensor) -> tuple[Tensor, Tensor, str]:
        return target < 0, target, "targets of 0 or more"

    def adapt(self, examples: Examples) -> None:
        if not counted_targets(examples).any():
            raise InputError("Every target is zero, so no mean can be fitted. Add examples with positive targets.")

    def constant(self, target: Tensor) -> Tensor:
        return target.double().mean().log()


class Tweedie(_OfLogMean):
    """Half the deviance of amounts that may be zero, whose variance grows as their mean to the `power`."""

    def __init__(self, power: float = 1.5, reduction: str = "mean") -> None:
        super().__init__(reduction)
        if not (isinstance(power, Real) and 1 < power <= 2):
            raise InputError(f"power must be above 1 and at most 2; got {power!r}. For 1, use nn.PoissonNLLLoss.")
        self.power: float = float(power)

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        return families.Tweedie(self.power).pointwise(output, target)

    def closed_form(self, target: Tensor) -> tuple[families.Family, Tensor] | None:
        inherited = type(self).pointwise is Tweedie.pointwise
        return (families.Tweedie(self.power), target.reshape(len(target), -1).double()) if inherited else None

    def outside(self, target: Tensor) -> tuple[Tensor, Tensor, str]:
        return (target <= 0, target, "targets above 0") if self.power == 2 else super().outside(target)

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return output.exp(), (output * self.power / 2).exp()


class Gamma(Tweedie):
    """Half the deviance of positive amounts whose standard deviation grows as their mean."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(2.0, reduction)


class NegativeBinomial(_OfLogMean):
    """Counts with the variance mean + mean^2 / theta. `theta` is learned with the model, unless it is given."""

    one_minimum = True

    def __init__(self, theta: float | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        start = 0.0 if theta is None else math.log(checked("theta", theta))
        self.log_theta = nn.Parameter(torch.tensor(start, device="cpu"), theta is None)

    @property
    def theta(self) -> float:
        return math.exp(self.log_theta.item())

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        log_theta = self.log_theta.to(output)
        theta, odds = log_theta.exp(), output - log_theta
        ways = (target + theta).lgamma() - theta.lgamma() - (target + 1).lgamma()
        return (target + theta) * F.softplus(odds, threshold=40) - target * odds - ways + THETA_CHARGE * theta

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor]:
        mean = output.exp()
        return mean, (mean + mean.square() / self.theta).sqrt()


class Ordinal(Pointwise):
    """Ordered levels 0 to `levels` - 1, by proportional odds: P(level <= k) = sigmoid(cuts[k] - output).

    The cuts are learned with the model.
    """

    one_minimum = True

    def __init__(self, levels: int, reduction: str = "mean") -> None:
        super().__init__(reduction)
        if not isinstance(levels, Integral) or levels < 2:
            raise InputError(f"levels must be a whole number of 2 or more; got {levels!r}.")
        cuts = (torch.arange(1, levels, device="cpu") / levels).logit()  # all equally likely
        self.levels: int = int(levels)
        self.steps: Tensor = nn.Parameter(torch.cat([cuts[:1], cuts.diff().log()]))  # the first cut, then log gaps

    @property
    def cuts(self) -> Tensor:
        return torch.cat([self.steps[:1], self.steps[1:].exp()]).cumsum(0)

    def log_probabilities(self, output: Tensor) -> Tensor:
        """Of each level, along a new last dimension; an output of shape (n, 1) gives (n, levels)."""
        output = output.squeeze(1) if output.ndim == 2 else output
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which loses no digits in the tails.
        below, gaps = self.cuts.to(output) - output[..., None], self.steps[1:].exp().to(output)
        widths = F.pad((-(-gaps).expm1()).log(), (1, 1))
        return F.pad(F.logsigmoid(below), (0, 1)) + F.pad(F.logsigmoid(-below), (1, 0)) + widths

    def pointwise(self, output: Tensor, target: Tensor) -> Tensor:
        chosen = self.log_probabilities(output.reshape(-1)).gather(1, target.reshape(-1, 1).long())
        return -chosen.reshape(output.shape)

    def outside(self, target: Tensor) -> tuple[Tensor, Tensor, str]:
        bad = (target < 0) | (target >= self.levels) | (target != target.long())
        return bad, target, f"whole levels from 0 to {self.levels - 1}"

    def adapt(self, examples: Examples) -> None:
        if len(counted_targets(examples).unique()) < 2:
            raise InputError("The targets hold only one level. An ordinal model needs examples of at least two.")


class Gaussian(Reduced):
    """A normal distribution for each target, from two outputs: its mean, and its log variance times `unit`.

    `unit` defaults to four times the targets' spread, which every fit measures, and is 1 until then. Both outputs are
    then in the targets' units, so that one strength suits both whatever those are.
    """

    unit: Tensor

    def __init__(self, unit: float | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self._measures = unit is None
        given = 1.0 if unit is None else checked("unit", unit)
        self.register_buffer("unit", torch.tensor(given, dtype=torch.float64, device="cpu"))

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        mean, log_variance = self._read(output)
        squares = (shaped_like(mean, target) - mean).square()
        return self.reduced((squares * (-log_variance).exp() + log_variance + math.log(2 * math.pi)) / 2)

    def moments(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted mean and standard deviation."""
        mean, log_variance = self._read(output)
        return mean, (log_variance / 2).exp()

    def adapt(self, examples: Examples) -> None:
        targets = counted_targets(examples)
        if (targets == targets[0]).all():
            raise InputError("The targets are all equal, so no variance can be fitted.")
        if self._measures:
            self.unit.fill_(SPREADS_PER_UNIT * spread_of(targets))

    def constant(self, target: Tensor) -> Tensor:
        variance, mean = torch.var_mean(target.double(), correction=0)
        return torch.stack([mean, variance.log() * float(self.unit)])

    def _read(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if output.ndim != 2 or output.shape[1] != 2:
            raise InputError(
                f"Gaussian needs two outputs per example, for the mean and the variance, not {tuple(output.shape[1:])}."
            )
        return output[:, :1], output[:, 1:] / float(self.unit)


class Cox(Reduced):
    """Minus Cox's log partial likelihood. The output is a log relative hazard.

    The targets are two columns, or a pair: the time, and 1 if the event happened then or 0 if the example was
    censored. `ties` is "efron" or "breslow".
    """

    couples = True

    def __init__(self, ties: str = "efron", reduction: str = "mean") -> None:
        super().__init__(reduction)
        if ties not in ("efron", "breslow"):
            raise InputError(f'ties must be "efron" or "breslow", not {ties!r}.')
        self.ties = ties

    def forward(self, output: Tensor, target: Any) -> Tensor:
        table = _survival_table(target)
        if output.numel() != len(table):
            raise InputError(f"Cox needs one output per example, not shape {tuple(output.shape)} for {len(table)}.")
        return self.reduced(RiskSets(table, None, self.ties == "efron").values(output.reshape(-1, 1)).to(output.dtype))

    def closed_form(self, target: Any) -> tuple[families.Family, Tensor]:
        return PartialLikelihood(self.ties == "efron"), _survival_table(target).double()

    def outside(self, target: Any) -> tuple[Tensor, Tensor, str]:
        table = _survival_table(target)
        bad = torch.stack([table[:, 0] < 0, (table[:, 1] != 0) & (table[:, 1] != 1)], 1)
        return bad, table, "a time of 0 or more, and then 1 for an event or 0 for a censored time"

    def adapt(self, examples: Examples) -> None:
        events = [
            _survival_table(batch.targets)[:, 1] * (1 if batch.weights is None else batch.weights) for batch in examples
        ]
        if not torch.cat(events).any():
            raise InputError("There are no events: every time is censored. Cox's likelihood needs at least one.")


def _survival_table(target: Any) -> Tensor:
    parts = [part.reshape(len(part), -1) for part in leaves(target)]
    if sum(part.shape[1] for part in parts) != 2:
        raise InputError("Cox needs two targets per example, the time and the event: pass (x, (time, event)).")
    table = torch.cat(parts, 1)
    return table if table.is_floating_point() else table.double()
