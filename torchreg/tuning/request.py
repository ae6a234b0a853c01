"""One call of `fit`, with its inputs checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..data.examples import Examples
from ..problem.example_loss import LossFunction
from ..regularizers.penalties import Penalties, Strengths
from ..report import Reporter
from .loop import Outcome

# Sets the wrapper's strengths (None for no penalty) and n, and runs the user's loop for a share of a full run.
Trainer = Callable[[Strengths | None, int, float], None]
Guess = Strengths | float  # near the best: the strengths themselves, or a factor on the starting ones


@dataclass(frozen=True)
class FitRequest:
    loss: LossFunction
    penalties: Penalties
    examples: Examples
    method: str
    strengths: Strengths | None  # the wrapper's own, if it has any
    reporter: Reporter
    limit: int
    trainer: Trainer | None = None
    path: str | None = None  # the user's choice
    rule: str = "minimum"
    guess: Guess | None = None


class DataShapedModel(nn.Module):
    """A model that takes its shape from the training data, such as a kernel expansion."""

    def check_regularizer(self, regularizer: Any) -> None:
        """Refuse one that has no meaning for this model."""

    def adapt(self, request: FitRequest, solve: Callable[[FitRequest], Outcome]) -> Outcome:
        """Set the model up from `request.examples` and fit it by one or more calls of `solve`.

        Resize parameters and buffers through `.data`, so that an error can undo it.
        """
        raise NotImplementedError
