"""Losses that read probabilities or rates are rewritten to read logits or log rates.

The objective is the same. But a Newton step in the logit never leaves the loss's domain, and a linear layer
followed by a sigmoid becomes an affine model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .example_loss import LossFunction, as_module, is_built_in
from .function_loss import FunctionLoss


def _unchanged(outputs: Tensor) -> Tensor:
    return outputs


class Link(NamedTuple):
    """Between the model's (n, K) outputs and those that the rewritten loss reads."""

    natural: Callable[[Tensor], Tensor] = _unchanged
    inverse: Callable[[Tensor], Tensor] = _unchanged


IDENTITY = Link()
LOGIT = Link(lambda chance: chance.logit(1e-16), torch.sigmoid)


class PoissonOfLogRate(nn.PoissonNLLLoss):
    """Keeps the `eps` that PyTorch adds to a rate, but not to the exponential of a log rate."""

    def forward(self, log_input: Tensor, target: Tensor) -> Tensor:
        return super().forward(log_input.exp(), target)


def canonical(loss: LossFunction, output: Any, target: Any = None) -> tuple[LossFunction, Link]:
    """`output` and `target` are a few rows. Without targets, a loss function of the user's stays as it is."""
    if not isinstance(output, Tensor):
        return loss, IDENTITY
    weight = getattr(loss, "weight", None)
    if (type(loss) is nn.BCELoss or loss is F.binary_cross_entropy) and _are_chances(output):
        return nn.BCEWithLogitsLoss(weight), LOGIT
    if type(loss) is nn.PoissonNLLLoss and not loss.log_input and (output > 0).all():
        return PoissonOfLogRate(False, loss.full, eps=loss.eps), Link(torch.log, torch.exp)
    is_likelihood = (type(loss) is nn.NLLLoss or loss is F.nll_loss) and output.ndim == 2
    if is_likelihood and (output.logsumexp(1).abs() < 1e-3).all():
        rewritten = nn.CrossEntropyLoss(weight, ignore_index=getattr(loss, "ignore_index", -100))
        return rewritten, Link(inverse=lambda logits: logits.log_softmax(1))
    if target is not None and (own := _of_chances(loss, output, target)):
        return lambda logits, target: (own.mean if own.reduces else own)(logits.sigmoid(), target), LOGIT
    return loss, IDENTITY


def _are_chances(output: Tensor) -> bool:
    return bool(((output >= 0) & (output <= 1)).all())


def _of_chances(loss: LossFunction, output: Tensor, target: Any) -> FunctionLoss | None:
    """The user's own loss, if it hands the model's outputs as they are to a binary cross-entropy."""
    trained = isinstance(loss, nn.Module) and next(loss.parameters(), None) is not None
    if trained or isinstance(loss, type) or is_built_in(as_module(loss)) or not _are_chances(output):
        return None
    own = FunctionLoss(loss, output, target)
    return own if own.chances is not None and own.chances.flatten().equal(output.flatten()) else None
