"""Turn a model, a loss and data into a `Problem`, by the tuned path where the model allows it."""

import torch
from torch import Tensor

from ..batch import Batch
from ..data.examples import Examples
from ..tensors import to_dtype
from .affine import read_head
from .constants import WithConstants
from .example_loss import ExampleLoss, LossFunction
from .general import GeneralMap
from .head import Head
from .losses import best_constant, bind_loss
from .problem import OutputMap, Problem

PERIOD = 4093  # of the starting weights, which only need to differ from their neighbours


def head_problem(head: Head, loss: LossFunction, examples: Examples, penalised: Tensor, limit: int) -> Problem:
    """`penalised` marks the parameters that a regularizer reads."""
    index, size = head.index, head.layout.size
    output_map, labels = read_head(head, examples, penalised, limit)
    # Starting from zero makes the result independent of the initial weights. Penalties written with a
    # norm have no second derivative at exactly zero.
    start = torch.arange(min(size, PERIOD), dtype=torch.float64, device=index.device).sin_().add_(2).mul_(1e-20)
    start = start.repeat(-(-size // PERIOD))[:size]
    if index.numel() < size:
        start = head.layout.read().index_put_((index,), start[index])
    problem = bound_problem(output_map, loss, examples, labels, start)
    if head.has_bias and (constant := best_constant(loss, labels.targets, output_map.offset)) is not None:
        problem.start[index[:, -1]] = constant
    return problem


def general_problem(general: GeneralMap, loss: LossFunction, examples: Examples, labels: Batch) -> Problem:
    start = 1e-20 * general.layout.noise(0) if general.affine else general.layout.read()
    return bound_problem(general, loss, examples, labels, start)


def bound_problem(
    output_map: OutputMap, loss: LossFunction, examples: Examples, labels: Batch, start: Tensor
) -> Problem:
    layout, sample = examples.layout, examples.sample
    output = to_dtype(examples.sample_output, torch.float64)
    n = len(output_map.outputs(start)) if labels.targets is None else labels.size
    each = ExampleLoss(loss, output, sample.targets, may_couple=True)
    losses = bind_loss(each, output, labels.targets, labels.weights, n, layout.of_loss)
    if count := losses.family.constants:
        output_map, start = WithConstants(output_map, count), torch.cat([start[:-count], layout.read()[-count:]])
    groups = None if labels.groups is None else labels.groups.unique(return_inverse=True)[1]
    return Problem(layout, output_map, losses, n, start, groups)
