"""A generative log-likelihood as the regularizer of a discriminative fit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..data.batches import Batches
from ..data.tensors import is_array
from ..errors import InputError
from ..layout import Layout
from .base import Penalty, Regularizer
from .exponential import ExponentialFamily, FamilyLikelihood
from .hessian import PenaltyHessian
from .likelihood import Likelihood, LogProb
from .terms import Quadratic, Term


class Generative(Regularizer):
    """r = -mean_i log_prob(model, inputs_i, targets_i). At strength n it weighs as much as the loss.

    Args:
        log_prob: A function `(model, inputs, targets)` that gives one log-likelihood per example. By default
            the model's own `log_prob(inputs, targets)`.
        unlabeled: Inputs to average over instead of the training pairs, with targets `None`: an array, a tuple
            of arrays, a `Dataset` or a re-iterable of batches of inputs.
        unlabeled_weight: How much each of them counts, in the forms that `sample_weight` takes.
    """

    def __init__(self, log_prob: LogProb | None = None, unlabeled: Any = None, unlabeled_weight: Any = None) -> None:
        if log_prob is not None and not callable(log_prob):
            raise InputError("log_prob must be a function (model, inputs, targets). Pass inputs as unlabeled=.")
        if unlabeled is None and unlabeled_weight is not None:
            raise InputError("unlabeled_weight needs unlabeled=. Weigh training pairs with fit(sample_weight=).")
        self.log_prob, self.unlabeled, self.unlabeled_weight = log_prob, unlabeled, unlabeled_weight

    def bind(self, layout: Layout) -> list[Penalty]:
        if self.log_prob is None and not callable(getattr(layout.model, "log_prob", None)):
            raise InputError(
                f"{type(layout.model).__name__} has no method log_prob(inputs, targets). "
                "Add one, or pass Generative(log_prob=)."
            )
        return [GenerativePenalty(self, layout)]


class GenerativePenalty(Penalty):
    """Zero until it has seen the data, which is no part of a `state_dict`."""

    name = "generative"

    def __init__(self, spec: Generative, layout: Layout) -> None:
        super().__init__(layout, tuple(layout.trained))
        self.spec = spec
        self.likelihood: Likelihood | None = None

    def prepare(self, batches: Batches) -> None:
        spec, layout = self.spec, self.layout
        if spec.unlabeled is None:
            # The loss must see the same rows in the same order, which a shuffling loader would not give twice.
            data = batches.whole = batches.joined()
        else:
            source = (spec.unlabeled,) if is_array(spec.unlabeled) else spec.unlabeled
            try:
                data = Batches(source, layout, _without_targets, spec.unlabeled_weight).joined()
            except InputError as error:
                raise InputError(f"In unlabeled=: {error}") from error
        closed_form = spec.log_prob is None and ExponentialFamily.has_closed_forms(layout)
        likelihood = (FamilyLikelihood if closed_form else Likelihood)(
            layout, spec.log_prob, data, spec.unlabeled is None
        )
        likelihood.check()
        self.likelihood = likelihood

    def natural_strength(self, n: int) -> Tensor:
        """Somewhat less than the loss weighs. Far below it the score is flat, and a search would stay there."""
        return n / 3 * self.unit()

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        return self.term(strength).value(self.layout.flatten(parameters)).to(strength.dtype)

    def term(self, strength: Tensor) -> Term:
        if self.likelihood is None:
            return Quadratic(PenaltyHessian(strength.new_zeros(self.layout.size, dtype=torch.float64)))
        return self.likelihood.term(strength, self.likelihood.weights)


def _without_targets(batch: Any) -> tuple[Any, None]:
    if isinstance(batch, tuple | list):
        batch = batch[0] if len(batch) == 1 else tuple(batch)
    return batch, None
