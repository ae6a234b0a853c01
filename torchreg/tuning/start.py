"""Where the search begins."""

import math

import torch
from torch import Tensor

from ..errors import FitError
from ..problem.designs import HeadDesign, SharedDesign
from ..problem.problem import Point, Problem
from ..regularizers.penalties import Penalties

PROBE_GAP = 4.0
ROUND_OFF = 1e-13  # of a penalty's largest curvature; a spline's matrix has such entries where it means 0


def starting_point(problem: Problem) -> Point:
    """Zero for an affine model, unless the loss has a pole there; else the model's own weights."""
    point = problem.at(problem.start)
    if problem.map.affine and not point.gradient.abs().max() < 1e15 * (1 + point.values.abs().max()):
        point = problem.at(problem.layout.read())
    if not point.values.isfinite().all():
        raise FitError(
            f"The loss is not finite for row {int((~point.values.isfinite()).nonzero()[0])} at the starting weights. "
            "Check that the model's outputs and the targets lie where the loss is defined."
        )
    return point


def starting_strengths(start: Point, penalties: Penalties) -> tuple[list[Tensor], list[float]]:
    """Strengths that scale with the features, the loss and each regularizer, and log factors to try besides.

    The start weighs as much as one example per penalised parameter of an output. That is the best strength
    for ridge regression when signal and noise are equal.
    """
    problem = start.problem
    data = start.design.diagonal(start.curvature_unit.expand_as(start.curvature)) if start.is_flat else start.diagonal
    outputs = len(start.design.index) if isinstance(start.design, HeadDesign) else 1
    sharing = problem.n if isinstance(start.design, SharedDesign) else problem.n / outputs
    strengths, ratios = [], []
    for item in penalties:
        if (natural := item.natural_strength(problem.n)) is not None:
            strengths.append(natural)
            ratios.append(data.new_ones(1))
            continue
        term = item.term(item.unit())
        penalty = term.diagonal(start.theta).nan_to_num(0, 0, 0).clamp(min=0)
        if not penalty.max() > 1e-12:  # flat at 0, as a quartic is
            penalty = term.diagonal(problem.layout.noise(0)).abs().nan_to_num(0, 0, 0)
        ratio = (data / penalty)[(penalty > ROUND_OFF * penalty.max()) & (data > 0)]
        ratio = ratio * (max(len(ratio) / outputs, 1) / sharing) if len(ratio) else data.new_ones(1)
        strengths.append(ratio.mean() * item.unit())
        ratios.append(ratio / ratio.mean())
    # Features of very different scales give the score one dip for each scale.
    # A constant feature is left with rounding error once it is centred, and that is no scale.
    relative = torch.cat(ratios)
    lowest = math.log(float(relative.where(relative > ROUND_OFF**2, 1).min()))
    probes = math.ceil(-lowest / PROBE_GAP) if -lowest >= PROBE_GAP else 0
    return strengths, [-PROBE_GAP * (step + 1) for step in range(probes)]
