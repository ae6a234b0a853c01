"""Any log-likelihood on a fixed set of examples, differentiated by the general path."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..data.examples import PROBE_ROWS
from ..errors import InputError
from ..problem.general import GeneralMap
from ..regularizers.terms import Differentiated, PenaltyTerm
from ..wrapped.layout import Layout

LogProb = Callable[[nn.Module, Any, Any], Tensor]


class _Scored(nn.Module):
    """Gives the log-likelihood as a model's output, with the model's own parameters in their own order."""

    def __init__(self, model: nn.Module, log_prob: LogProb | None) -> None:
        super().__init__()
        self.model = model
        self.__dict__["log_prob"] = log_prob or type(model).log_prob  # type: ignore[attr-defined]

    def forward(self, inputs: Any, targets: Any) -> Tensor:
        return self.__dict__["log_prob"](self.model, inputs, targets)


class Likelihood:
    """`on_training_rows` says that the examples are those of the loss, and leave when it leaves them out."""

    def __init__(self, layout: Layout, log_prob: LogProb | None, data: Batch, on_training_rows: bool) -> None:
        self.layout, self.on_training_rows = layout, on_training_rows
        self.scored = _Scored(layout.model, log_prob)
        self.inputs = data.kwargs or (data.args[0] if len(data.args) == 1 else data.args)
        self.targets = data.targets
        weights = torch.ones(data.size, dtype=layout.wide, device=layout.device)
        weights = weights if data.weights is None else data.weights
        if not weights.any():
            raise InputError("Every example of the generative likelihood has zero weight. Give some a positive one.")
        self.weights = weights / weights.sum()

    def check(self) -> None:
        sample = self._examples.rows(slice(PROBE_ROWS))
        try:
            values = self.scored(*sample.args)
        except (RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"log_prob raised {error!r}. It is given the model, and the inputs and targets as they were passed."
            ) from error
        if not isinstance(values, Tensor) or values.shape not in ((sample.size,), (sample.size, 1)):
            raise InputError(
                f"log_prob must give one value per example, but for {sample.size} examples it gave "
                f"{tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__}. "
                "Sum over an example's features, and leave out the mean over examples."
            )
        with torch.enable_grad():
            values = self.log_probs.outputs(self.layout.read().requires_grad_())[:, 0]
        if not values.requires_grad:
            raise InputError("No parameter is penalised: log_prob does not depend on a trained parameter.")
        if not values.isfinite().all():
            raise InputError(
                f"log_prob is not finite for row {int((~values.isfinite()).nonzero()[0])} at the starting weights. "
                "Check that the data lie where the likelihood is defined."
            )

    def term(self, strength: Tensor, weights: Tensor) -> PenaltyTerm:
        """`weights` sum to 1."""
        return LikelihoodTerm(self, strength, weights)

    def gradients(self, theta: Tensor) -> Tensor:
        """(n, p): the gradient of each example's log-likelihood, up to a shift that all share."""
        return self.log_probs.design(theta).jacobian[:, 0]

    @cached_property
    def log_probs(self) -> GeneralMap:
        return GeneralMap(Layout(self.scored), self._examples)

    @property
    def _examples(self) -> Batch:
        return Batch((self.inputs, self.targets), {}, None)


class LikelihoodTerm(Differentiated):
    def __init__(self, likelihood: Likelihood, strength: Tensor, weights: Tensor) -> None:
        super().__init__(lambda theta: -strength * self.mean_log_prob(theta))
        self.likelihood, self.strength, self.weights = likelihood, strength, weights
        self.reads_data = likelihood.on_training_rows

    def mean_log_prob(self, theta: Tensor) -> Tensor:
        return self.weights @ self.likelihood.log_probs.outputs(theta)[:, 0]

    def example_gradients(self, theta: Tensor) -> Tensor:
        # The mean is taken anew over the rest, so an example takes only its difference from the mean with it.
        gradients, n = self.likelihood.gradients(theta), len(self.weights)
        shares = self.strength * self.weights * (n / max(n - 1, 1))
        return (self.weights @ gradients - gradients).mul_(shares[:, None])

    def on_rows(self, kept: Tensor) -> PenaltyTerm:
        if not self.reads_data:
            return self
        weights = self.weights * kept
        return self.likelihood.term(self.strength, weights / weights.sum())
