"""Models and losses whose shape or settings come from the training data, such as a kernel expansion."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from .data.batches import Batches
    from .fitting import Job
    from .tuning.outcome import Outcome


class Adaptive(nn.Module):
    def own_regularizer(self, regularizer: Any) -> Any:
        """What the user's regularizer means for this model."""
        return regularizer

    def adapt(self, job: "Job", solve: Callable[["Job"], "Outcome"]) -> "Outcome":
        """Set the model up from `job.batches` and fit it by one or more calls of `solve`.

        Resize parameters and buffers through `.data`, so that an error can undo it.
        """
        raise NotImplementedError


class AdaptiveLoss(nn.Module):
    """A loss that reads the targets before a fit. What it learns lies in buffers, which the wrapper saves."""

    def adapt(self, batches: "Batches") -> None:
        """Check the targets and take settings from them."""
        raise NotImplementedError
