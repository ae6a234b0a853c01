"""A loss as a function of one (n, K) matrix: the model's outputs, and then the loss's own parameters."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..tensors import flatten_outputs, unflatten_outputs
from .example_loss import ExampleLoss
from .families import derivative
from .function_loss import Parameters, RowByRow, of_one_row


class OfColumns:
    """Each row has its own copy of the parameters, so that it has its own derivatives in them and can be left out."""

    def __init__(self, loss: ExampleLoss, output: Any, parameters: Parameters) -> None:
        """`output` is the model's on a few rows, and `sample` the matrix that stands for them."""
        self.loss, self.output = loss, output
        outputs = flatten_outputs(output)
        self._like = {name: value.detach().to(outputs)[None] for name, value in parameters.items()}
        copies = [value.reshape(1, -1).expand(len(outputs), -1) for value in self._like.values()]
        self.sample = torch.cat([outputs, *copies], 1) if copies else outputs
        self.width, self.constants = outputs.shape[1], self.sample.shape[1] - outputs.shape[1]
        self._apart = RowByRow(partial(of_one_row, loss.mean, copies=2 if loss.own else 1))

    def __call__(self, outputs: Tensor, targets: Any) -> Tensor:
        """One value per example."""
        output, copies = unflatten_outputs(outputs[:, : self.width], self.output), outputs[:, self.width :]
        if not self.constants or self.loss.couples or (not copies.requires_grad and (copies == copies[:1]).all()):
            return self.loss(output, targets, self._shared(copies))
        return self._apart(output, targets, unflatten_outputs(copies, self._like))

    def total(self, outputs: Tensor, targets: Any) -> Tensor:
        """The sum of those values, for their first and second derivatives, by the fewest calls of the loss."""
        if not self.constants or self.loss.couples:
            return len(outputs) * self.mean(outputs, targets)
        copies = outputs[:, self.width :]
        if self._apart.vectorises or not (copies == copies[:1]).all():
            return self(outputs, targets).sum()
        # A loss that vmap cannot run is expanded to second order around the parameters that the rows share.
        shared = copies[0].detach().requires_grad_()
        values = self.loss(
            unflatten_outputs(outputs[:, : self.width], self.output), targets, self._shared(shared[None])
        )
        slopes, change = _by_row(values, shared), copies - shared.detach()
        bends = torch.stack([_by_row(column, shared) for column in slopes.T], 1).detach()
        return values.sum() + (change * (slopes + (bends @ change[:, :, None])[:, :, 0] / 2)).sum()

    def mean(self, outputs: Tensor, targets: Any) -> Tensor:
        output = unflatten_outputs(outputs[:, : self.width], self.output)
        return self.loss.mean(output, targets, self._shared(outputs[:, self.width :]))

    def _shared(self, copies: Tensor) -> Parameters | None:
        if not self.constants:
            return None
        return {name: value[0] for name, value in unflatten_outputs(copies.mean(0, True), self._like).items()}


def _by_row(values: Tensor, parameters: Tensor) -> Tensor:
    """(n, m): each value's slopes, as the slopes of the weighted sum's gradient in the weights."""
    weights = torch.ones_like(values).requires_grad_()
    gradient = derivative(weights @ values, parameters, True)
    return torch.stack([derivative(entry, weights, True) for entry in gradient], 1)
