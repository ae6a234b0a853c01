"""Prediction intervals from the left-out residuals: the jackknife, which needs no calibration split."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..problem.example_loss import DataShapedLoss, as_module, is_built_in
from ..problem.losses import Losses
from ..tensors import leaves

_OF_RESIDUALS = (nn.MSELoss, nn.HuberLoss, nn.SmoothL1Loss)


class Intervals:
    """Residuals are measured in the standard deviations that the loss predicts, so larger counts get more room."""

    def __init__(self, loss: Any, left_out: Tensor, losses: Losses) -> None:
        self.loss, self.left_out, self.losses = as_module(loss), left_out, losses

    def around(self, outputs: Tensor, level: float) -> tuple[Tensor, Tensor]:
        mean, deviation = self._moments(self.left_out)
        scores, order = ((self.losses.targets.reshape(mean.shape) - mean).abs() / deviation).sort(0)
        weights = torch.ones_like(scores[:, 0]) if self.losses.weights is None else self.losses.weights
        # The new row counts as one more of typical weight, whose residual may be the largest of all.
        needed = level * (weights.sum() + weights.square().sum() / weights.sum()) * (1 - 1e-12)
        rank = (weights[order].cumsum(0) < needed).sum(0, keepdim=True)
        reach = nn.functional.pad(scores, (0, 0, 0, 1), value=torch.inf).gather(0, rank)
        mean, deviation = self._moments(outputs)
        low, high = mean - reach * deviation, mean + reach * deviation
        return low.clamp(min=0) if hasattr(self.loss, "log_input") else low, high

    def _moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        loss, targets = self.loss, self.losses.targets
        if isinstance(loss, DataShapedLoss) and (moments := loss.moments(outputs)):
            return moments
        if isinstance(loss, nn.PoissonNLLLoss):
            return outputs.exp(), (outputs / 2).exp()
        if isinstance(loss, nn.GaussianNLLLoss):
            mean, variance = outputs.tensor_split([leaves(targets)[0][0].numel()], 1)
            return mean, variance.clamp(min=loss.eps).sqrt()
        # The user's own function is taken for a regression if it has one real target for each output.
        matched = isinstance(targets, Tensor) and targets.numel() == self.left_out.numel()
        if isinstance(loss, _OF_RESIDUALS) or (not is_built_in(loss) and matched and len(targets.unique()) > 2):
            return outputs, torch.ones_like(outputs)
        raise InputError(
            "interval is for regression, where the outputs predict the targets. For classes, levels or survival "
            "times, use standard_error."
        )
