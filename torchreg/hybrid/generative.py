"""A generative log-likelihood as the regularizer of a discriminative fit."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..batch import Batch
from ..data.examples import Examples
from ..errors import InputError
from ..regularizers.base import Penalty, Regularizer
from ..regularizers.hessian import PenaltyHessian
from ..regularizers.terms import PenaltyTerm, Quadratic
from ..tensors import from_numbers, is_array, leaves, map_arrays
from ..wrapped.guard import full_precision, modes_kept
from ..wrapped.layout import Layout
from .exponential import ExponentialFamily, closed_form_model
from .family_likelihood import FamilyLikelihood
from .likelihood import Likelihood, LogProb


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
    """A shipped hybrid keeps its training data's statistics in buffers. Any other likelihood needs the data itself."""

    name = "generative"

    def __init__(self, spec: Generative, layout: Layout) -> None:
        super().__init__(layout, tuple(layout.trained))
        self.spec = spec
        self.family = closed_form_model(layout) if spec.log_prob is None else None
        self.summarised = self.family if spec.unlabeled is None else None
        self.reads_rows = spec.unlabeled is None or isinstance(layout.model, ExponentialFamily)
        self._likelihood: Likelihood | None = None

    def initialise(self, examples: Examples) -> None:
        model = closed_form_model(self.layout)
        if model is not None and model.scale is not None:
            data = examples.pooled().joined()
            model.initialise(leaves(data)[0], data.weights)

    def prepare(self, examples: Examples) -> None:
        training = examples.joined() if self.spec.unlabeled is None else None
        likelihood = self._bound(training)
        likelihood.check()
        if self.summarised is not None and isinstance(likelihood, FamilyLikelihood):
            if self.alone:
                self.summarised.check_bounded(likelihood.statistics)
            for buffer, values in zip(self.summarised.statistics, likelihood.statistics, strict=True):
                buffer.copy_(values)
        elif self.spec.unlabeled is None:
            self.seen = training
        self._likelihood = likelihood

    def natural_strength(self, n: int) -> Tensor:
        """Somewhat less than the loss weighs. Far below it the score is flat, and a search would stay there."""
        return n / 3 * self.unit()

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        if self.summarised is not None:
            return -strength * self.summarised.mean_log_prob(parameters, self.summarised.statistics)
        return self.term(strength).value(self.layout.flatten(parameters)).to(strength.dtype)

    def term(self, strength: Tensor) -> PenaltyTerm:
        if self._likelihood is None and (self.seen is not None or self.spec.unlabeled is not None):
            with full_precision(self.layout.device), modes_kept(self.layout.model):  # in a copied or moved wrapper
                self.layout.model.eval()
                self._likelihood = self._bound(map_arrays(lambda tensor: tensor.to(self.layout.device), self.seen))
        if self._likelihood is None:
            return Quadratic(PenaltyHessian(strength.new_zeros(self.layout.size, dtype=self.layout.wide)))
        return self._likelihood.term(strength, self._likelihood.weights)

    def _bound(self, training: Batch | None) -> Likelihood:
        spec, labelled = self.spec, self.spec.unlabeled is None
        data = training if labelled else self._unlabeled()
        assert data is not None
        if self.family is not None:
            args, kwargs = map_arrays(self.family.centred, data[:2])
            return FamilyLikelihood(self.family, self.layout, data._replace(args=args, kwargs=kwargs), labelled)
        return Likelihood(self.layout, spec.log_prob, data, labelled)

    def _unlabeled(self) -> Batch:
        try:
            source = from_numbers(self.spec.unlabeled)
            source = (source,) if is_array(source) else source
            return Examples(source, self.layout, _without_targets, self.spec.unlabeled_weight).joined()
        except InputError as error:
            raise InputError(f"In unlabeled=: {error}") from error


def _without_targets(batch: Any) -> tuple[Any, None]:
    if isinstance(batch, tuple | list):
        batch = batch[0] if len(batch) == 1 else tuple(batch)
    return batch, None
