"""What a fit returns: plain numbers and tensors that never read the model again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import map_arrays

MOST_LISTED = 8


class Status(Enum):
    CONVERGED = "converged"
    AT_ZERO = "at zero"  # less regularization keeps scoring better
    AT_INFINITY = "at infinity"  # the penalised parameters add nothing
    NOT_CONVERGED = "not converged"

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
        """By value. Some Python versions pickle by `getattr`, which `torch.load` refuses."""
        return Status, (self.value,)


class Terms(NamedTuple):
    """Signed parts of the risk.

    For the paper's methods they are Theorem 1's terms over n^2 and sum to the relative risk. Otherwise they
    are parts of the score's slope in log strength, and cancel at its minimum.
    """

    squared_bias: float
    variance_reduction: float
    alignment: float
    cross: float = 0.0


class Step(NamedTuple):
    """One strength that the search tried."""

    strength: Tensor
    risk: float
    training_loss: float
    terms: Terms | None = None


class CurvePoint(NamedTuple):
    """The estimated risk at an overall strength (the geometric mean, if there are many)."""

    strength: float
    risk: float
    standard_error: float


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Strengths are in the unit of `mean loss + strength * r / n`."""

    strength: Tensor
    strength_by_name: Mapping[str, Tensor]
    risk: float  # the estimated mean loss on new data
    risk_error: float  # its standard error
    training_loss: float
    terms: Terms | None  # None when held-out rows, not derivatives, gave the score
    status: Status
    history: tuple[Step, ...]
    curve: tuple[CurvePoint, ...]
    penalised: tuple[str, ...]
    n: int
    method: str
    path: str  # "affine", "general" or "network"
    curvature: str
    score: str
    plugin_strength: Tensor | None = None  # the paper's estimate, before negative values are set to 0
    plan: str = ""  # what was chosen, and why

    @property
    def optimism(self) -> float:
        return self.risk - self.training_loss

    @property
    def relative_risk(self) -> float | None:
        """For the paper's methods, the predicted risk minus that of the unregularized fit."""
        return sum(self.terms) if self.terms and self.plugin_strength is not None else None

    @property
    def weight_decay(self) -> Tensor:
        """For SGD or Adam, on the penalised parameters; after `attach`, for the optimizer that was attached."""
        return self.strength / self.n

    def to(self, device: torch.device | str) -> "Result":
        """The same result, with its strengths on `device`."""
        names = ("strength", "strength_by_name", "history", "plugin_strength")
        return replace(
            self, **map_arrays(lambda tensor: tensor.to(device), {name: getattr(self, name) for name in names})
        )

    def __repr__(self) -> str:
        named = self.strength_by_name
        rows = [(f"strength {name}", _describe(value)) for name, value in named.items()]
        if not 1 < len(rows) <= MOST_LISTED:
            rows = [("strength", _describe(self.strength))]
        if self.method == "attach":  # a decoupled decay is no penalty, so it has no strength to show
            rows = [("weight decay", _describe(self.weight_decay))]
        if self.plugin_strength is not None:
            rows.append(("plugin value", _describe(self.plugin_strength)))
        rows += [
            ("status", self.status.value),
            ("estimated risk", f"{self.risk:.6g} +- {self.risk_error:.2g}"),
            ("  training loss", f"{self.training_loss:.6g}"),
            ("  optimism", f"{self.optimism:.6g}"),
        ]
        if self.terms:
            rows += [(name.replace("_", " "), f"{value:+.3g}") for name, value in self.terms._asdict().items()]
        more = len(self.penalised) - MOST_LISTED
        rows += [
            ("penalised", ", ".join(self.penalised[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")),
            ("method", f"{self.method}, {len(self.history)} fits on {self.n:,} examples"),
            ("score", self.score),
            ("curvature", f"{self.curvature} ({self.path} path)"),
        ]
        rows += [("plan", self.plan)] * bool(self.plan)
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)


# A checkpoint that holds a result then opens with `torch.load`'s default, `weights_only=True`.
torch.serialization.add_safe_globals([Result, Status, Step, Terms, CurvePoint])


def _describe(strength: Tensor) -> str:
    if strength.numel() == 1:
        return f"{float(strength):.5g}"
    shape = " x ".join(map(str, strength.shape))
    return f"{shape} values from {float(strength.min()):.3g} to {float(strength.max()):.3g}"
