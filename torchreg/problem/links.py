"""Losses that read probabilities or rates are rewritten to read logits or log rates.

The objective is the same. But a Newton step in the logit never leaves the loss's domain, and a linear layer
followed by a sigmoid becomes an affine model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .example_loss import LossFunction


def _unchanged(outputs: Tensor) -> Tensor:
    return outputs


class Link(NamedTuple):
    """Between the model's (n, K) outputs and those that the rewritten loss reads."""

    natural: Callable[[Tensor], Tensor] = _unchanged
    inverse: Callable[[Tensor], Tensor] = _unchanged


IDENTITY = Link()


def canonical(loss: LossFunction, output: Any) -> tuple[LossFunction, Link]:
    """`output` is the model's on a few rows."""
    if not isinstance(output, Tensor):
        return loss, IDENTITY
    weight = getattr(loss, "weight", None)
    if (type(loss) is nn.BCELoss or loss is F.binary_cross_entropy) and ((output >= 0) & (output <= 1)).all():
        return nn.BCEWithLogitsLoss(weight), Link(lambda chance: chance.logit(1e-16), torch.sigmoid)
    if type(loss) is nn.PoissonNLLLoss and not loss.log_input and (output > 0).all():
        return nn.PoissonNLLLoss(full=loss.full), Link(torch.log, torch.exp)
    is_likelihood = (type(loss) is nn.NLLLoss or loss is F.nll_loss) and output.ndim == 2
    if is_likelihood and (output.logsumexp(1).abs() < 1e-3).all():
        rewritten = nn.CrossEntropyLoss(weight, ignore_index=getattr(loss, "ignore_index", -100))
        return rewritten, Link(inverse=lambda logits: logits.log_softmax(1))
    return loss, IDENTITY
