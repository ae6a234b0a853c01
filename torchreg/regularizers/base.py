"""The two classes that a new regularizer implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..batch import Batch
from ..data.examples import Examples
from ..wrapped.layout import Layout
from .terms import Differentiated, PenaltyTerm


@dataclass(frozen=True)
class Posterior:
    """The fit read as a Gaussian posterior with covariance `dispersion * A^-1`, for setting many strengths."""

    theta: Tensor
    dispersion: Tensor  # (p,): the noise level of the output that each parameter serves
    variances: Callable[[], Tensor]  # the diagonal of A^-1
    covariance_sum: Callable[..., Tensor]  # as `Curvature.covariance_sum`


class Penalty:
    """A regularizer bound to a model. Only `value` must be written; the rest adds speed or structure."""

    name = "penalty"
    shape: tuple[int, ...] = ()  # of its strength
    labels: tuple[str, ...] = ()  # of the entries of a vector strength
    auxiliary = False  # its strength is learned and stored, but left out of `result.strength`
    alone = False  # no other penalty stands beside it
    reads_rows = False  # `prepare` and the loss must see the same rows in the same order
    seen: Batch | None = None  # training data that `value` reads, which a copied or moved wrapper keeps

    def __init__(self, layout: Layout, parameters: tuple[str, ...]) -> None:
        self.layout, self.parameters = layout, parameters

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        """sum_j strength_j r_j(parameters), differentiable in both."""
        raise NotImplementedError

    def initialise(self, examples: Examples) -> None:
        """Called before a fit that torchreg makes itself, to give the model a start that suits the data."""

    def prepare(self, examples: Examples) -> None:
        """Called before each fit, to check itself or to read the training data."""

    def unit(self) -> Tensor:
        """The strength that stands for the plain number 1."""
        return torch.ones(self.shape, dtype=self.layout.wide, device=self.layout.device)

    def dense(self, strength: Tensor, out: Tensor | None = None) -> Tensor:
        """A strength in its `shape`, if a search holds it in a smaller form. Any form scales by multiplication."""
        return strength if out is None else out.copy_(strength)

    def sizes(self, strength: Tensor) -> Tensor:
        """The strength, or the diagonal of a matrix."""
        return strength.diagonal() if strength.ndim == 2 else strength

    def natural_strength(self, n: int) -> Tensor | None:
        """Where a search on n examples should begin, if the penalty has a scale of its own."""
        return None

    def term(self, strength: Tensor) -> PenaltyTerm:
        return Differentiated(lambda theta: self.value(self.layout.unflatten(theta), strength))

    def reshaped(self, strength: Tensor, posterior: Posterior) -> Tensor:
        """One step towards the relative sizes, among its own strengths, that the evidence supports."""
        return strength

    def refined(self, strength: Tensor, posterior: Posterior) -> Tensor:
        """A last step, taken once when `reshaped` has settled."""
        return strength

    def summary(self, strength: Tensor) -> Tensor:
        """One number for the overall size of a strength."""
        return self.sizes(strength).log().mean().exp() if strength.ndim else strength


class Regularizer:
    """What the user writes, before any model is known."""

    def bind(self, layout: Layout) -> list[Penalty]:
        raise NotImplementedError
