"""Turn a model, a loss and data into a `Problem`, by the tuned path where the model allows it."""

import torch
from torch import Tensor

from ..data.batches import Batch, Batches
from ..data.tensors import to_dtype
from ..memory import require
from ..wrapped.layout import Layout
from .affine import AffineMap, read_head
from .designs import SharedDesign
from .example_loss import ExampleLoss, LossFunction
from .families import Poisson
from .features import Dense
from .general import GeneralMap
from .head import Head
from .links import Link
from .losses import bind_loss, flatten_outputs
from .problem import OutputMap, Problem


def head_problem(head: Head, loss: LossFunction, batches: Batches, penalised: Tensor, limit: int) -> Problem:
    """`penalised` marks the parameters that a regularizer reads."""
    index = head.index()
    output_map, labels = read_head(head, batches, penalised, limit)
    # Starting from zero makes the result independent of the initial weights. Penalties written with a
    # norm have no second derivative at exactly zero.
    start = head.layout.read().index_put_((index,), 1e-20 * (2 + index.double().sin()))
    problem = bound_problem(output_map, loss, batches, labels, start)
    if head.bias and isinstance(problem.losses.family, Poisson) and output_map.offset is None:
        # Newton's method needs a step for each factor e between the start and the mean count.
        start[index[:, -1]] = problem.losses.targets.mean().log()
    return problem


def general_problem(loss: LossFunction, link: Link, batches: Batches, limit: int) -> Problem:
    layout = batches.layout
    data = batches.joined()
    width = flatten_outputs(batches.sample_output).shape[1]
    require(
        8 * layout.size * (3 * data.size * width + 4 * layout.size),
        limit,
        f"The Jacobian and Hessian of {layout.size:,} parameters on {data.size:,} examples",
        'Use method="auto"',
    )
    general = GeneralMap(layout, data, link)
    if width == 1 and is_affine(general, layout):
        zero = torch.zeros_like(layout.read())
        index = torch.arange(layout.size, device=layout.device)[None]
        design = SharedDesign(Dense.of(general.design(zero).jacobian[:, 0]), index, layout.size)
        return bound_problem(AffineMap(design, general.outputs(zero)), loss, batches, data, 1e-20 * layout.noise(0))
    return bound_problem(general, loss, batches, data, layout.read())


def is_affine(general: GeneralMap, layout: Layout) -> bool:
    """Whether f(a) + f(b) = 2 f((a + b) / 2) on every row, at a small and a large scale."""
    first, second = layout.noise(0), layout.noise(1)
    tolerance = 1e3 * torch.finfo(general.forward.dtype).eps
    for scale in (1.0, 1e3):
        try:
            a, b, middle = (general.outputs(scale * theta) for theta in (first, second, (first + second) / 2))
        except (RuntimeError, ValueError):  # the model refuses such parameters, so it is not affine
            return False
        if not (a + b - 2 * middle).abs().max() <= tolerance * (a.abs() + b.abs()).max() < torch.inf:
            return False
    return True


def bound_problem(output_map: OutputMap, loss: LossFunction, batches: Batches, labels: Batch, start: Tensor) -> Problem:
    layout, sample = batches.layout, batches.sample
    output = to_dtype(batches.sample_output, torch.float64)
    n = len(output_map.outputs(start)) if labels.targets is None else labels.size
    losses = bind_loss(ExampleLoss(loss, output, sample.targets), output, labels.targets, labels.weights, n)
    groups = None if labels.groups is None else labels.groups.unique(return_inverse=True)[1]
    return Problem(layout, output_map, losses, n, start, groups)
