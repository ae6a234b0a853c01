"""Where the search begins."""

import math

import torch
from torch import Tensor

from ..errors import FitError
from ..problem.designs import HeadDesign, SharedDesign
from ..problem.least_squares import Origin
from ..problem.problem import Point, Problem
from ..regularizers.bands import bands_of
from ..regularizers.base import Penalty
from ..regularizers.penalties import Penalties

PROBE_GAP = 4.0
ROUND_OFF = 1e-13  # of a penalty's largest curvature; a spline's matrix has such entries where it means 0


def starting_point(problem: Problem) -> Point:
    """Zero for an affine model, unless the loss has a pole there; else the model's own weights."""
    point = Origin.of(problem) or problem.at(problem.start)
    may_have_pole = problem.map.affine and not problem.is_least_squares
    if may_have_pole and not point.gradient.abs().max() < 1e15 * (1 + point.values.abs().max()):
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
    outputs = len(start.design.index) if isinstance(start.design, HeadDesign) else 1
    sharing = problem.n if isinstance(start.design, SharedDesign) else problem.n / outputs
    bands = None
    if isinstance(start, Origin) and (bands := bands_of(penalties, start.design.index)):
        data, outputs = start.loads, 1  # one output stands for all
    else:
        data = (
            start.design.diagonal(start.curvature_unit.expand_as(start.curvature)) if start.is_flat else start.diagonal
        )
    strengths, ratios = [], []
    for position, item in enumerate(penalties):
        if (natural := item.natural_strength(problem.n)) is not None:
            strengths.append(natural)
            ratios.append(data.new_ones(1))
            continue
        penalty = bands.masks[position] if bands else _unit_curvature(item, start)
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


def _unit_curvature(item: Penalty, start: Point) -> Tensor:
    term = item.term(item.unit())
    penalty = term.diagonal(start.theta).nan_to_num(0, 0, 0).clamp(min=0)
    if not penalty.max() > 1e-12:  # flat at 0, as a quartic is
        penalty = term.diagonal(start.problem.layout.noise(0)).abs().nan_to_num(0, 0, 0)
    return penalty
