"""One reading of a network in training: its estimated risk, and the strength that it should have.

The penalty holds the outputs back with the force `restraint` = -sum_i u_i . f_i, while fitting noise pushes
them out with the force `overfit` = dispersion * effective parameters. The evidence is highest where the two
are equal, so the strength is multiplied by their ratio. docs/networks.md derives each correction.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..curvature.factor import Factor
from ..data.sample import Sample
from ..errors import FitError, InputError
from ..problem.example_loss import ExampleLoss
from ..problem.families import Autodiff
from ..problem.losses import Losses, bind_loss
from ..regularizers.penalties import Strengths
from ..result import Terms
from ..tensors import flatten_outputs
from ..wrapped.layout import seeded_normal
from .gram import Rows
from .prior import Prior

LEAST_SHARE = 0.9  # of the balancing strength that is used, however much training regularizes by itself
LEAST_COMMON = 0.05  # of an example's gradient that is taken to survive augmentation
JITTER = 1e-5  # on the Gram matrix's diagonal, above the rounding of float32 products
MOST_DISPERSION = 4.0  # times that of a constant prediction
TIMID, TIMID_POWER = 1.2, 4  # a sharpening beyond this cuts the strength, by this power of the excess
SEPARATED = 0.12  # the unexplained share of the loss below which that applies; above it, sharpening is mostly noise
MOST_SHARPENING = 2.5
UNSEEN_ERRORS = 0.4  # added to each sample
SHAPE_PROBES, MOST_PASSES = 4, 32


@dataclass(frozen=True)
class Reading:
    wanted: Strengths
    factor: float  # from the overall strength to the wanted one
    effective_parameters: float
    risk: float
    risk_error: float
    training_loss: float
    terms: Terms
    unexplained: float = 1.0  # the training loss, as a share of a constant prediction's


class SampledLoss(ExampleLoss):
    def check_variety(self, output: Any, target: Any, counted: Tensor | None = None) -> None:
        """A sample may miss every example of a rare class."""


def read(rows: Rows, sample: Sample, loss: SampledLoss, prior: Prior, active: bool) -> Reading:
    """Unless `active`, training has run without the penalty so far, and the prior's strengths only give the unit."""
    penalties, strengths = prior.penalties, prior.strengths
    output, n, m = rows.output(), sample.n, sample.batch.size
    outputs = flatten_outputs(output)
    losses = bind_loss(loss, output, sample.batch.targets, sample.batch.weights, m)
    training_loss = float(losses.values(outputs).mean())
    if not math.isfinite(training_loss):
        raise FitError("Training has diverged: the loss is not finite. Lower the learning rate or rescale the data.")
    gradient, direction, curvature = _steepest(losses, outputs)
    slope, root = gradient.norm(dim=1), curvature.sqrt()
    gram, along = rows.products(direction, prior.variances, prior.offsets)
    if not (prior.size > 0 and gram.diagonal().sum() > 0):  # untrained or dead weights say nothing
        return Reading(strengths, 1.0, 0.0, training_loss, math.inf, training_loss, Terms(0.0, 0.0, 0.0))

    # At a stationary point the loss pulls on the weights exactly as hard as the penalty. It pulls harder when
    # a short run, dropout or gradient noise hold the weights back too, and then that total is what counts.
    pulls = -n * slope * along / prior.size
    mean, error = float(pulls.mean()), float(pulls.std()) / math.sqrt(m)
    total = max(1.0, mean - error) if active else max(mean - error, error, 1e-30)
    degree = _degree(outputs, direction, root, along)

    kernel = gram * root * root[:, None] / (degree * total)
    kernel.diagonal().mul_(1 + JITTER).add_(1)
    inverse_root = Factor(kernel).root
    odds, rows_per_draw = _leverage_odds(inverse_root, _trace(losses, outputs) / curvature, n / m)
    leverage = odds / (1 + odds)
    if sample.paired:
        common = _common_share(gram * slope * slope[:, None])
        leverage, odds = common * leverage, common * odds / (1 + (1 - common) * odds)
    left_out = outputs + (odds / curvature)[:, None] * gradient
    values = losses.values(left_out)
    dispersion = _dispersion(losses, left_out)
    if not 0 < dispersion < math.inf:  # the steps were so long that the loss overflowed or lost its curvature
        dispersion = float(gradient.square().sum() / curvature.sum()) * (1 + float(odds.mean())) ** 2
    # Steps from a network that nearly interpolates overshoot, but noise cannot far exceed what a constant leaves.
    constant = outputs.mean(0).expand_as(outputs)
    ceiling = MOST_DISPERSION * _dispersion(losses, constant)
    dispersion = ceiling if 0 < ceiling < dispersion else dispersion

    freedom = float(leverage.sum()) * rows_per_draw
    overfit, restraint = dispersion * freedom, total * prior.size / degree
    # The factor on the whole regularization, of which the penalty supplies its present share.
    factor = total * overfit / restraint * max(1 / total if active else 0, LEAST_SHARE)
    # Where the classes nearly separate, the evidence asks for a strength that leaves the predictions too timid.
    unexplained = float(training_loss / losses.values(constant).mean()) if training_loss >= 0 else 1.0
    if unexplained < SEPARATED:
        factor /= max(1, _sharpening(losses, left_out) / TIMID) ** TIMID_POWER
    wanted: Strengths = penalties.scaled(strengths, factor)
    if active and len(penalties.pack(strengths)) > 1:
        noise = inverse_root @ seeded_normal((m, SHAPE_PROBES), 0, outputs.device) * root[:, None]
        wanted = _reshaped(wanted, prior, rows, [direction * column[:, None] for column in noise.T])
    risk, risk_error = float(values.mean().nan_to_num(math.inf, math.inf)), float(values.std()) / math.sqrt(m)
    terms = Terms(restraint / n, -overfit / n, 0.0)
    return Reading(wanted, factor, freedom, risk, risk_error, training_loss, terms, unexplained)


def _steepest(losses: Losses, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each example's loss gradient u, its direction v, and the loss's curvature v^T W v, kept positive."""
    gradient = losses.gradient(outputs)
    direction = torch.nn.functional.normalize(gradient, eps=1e-150)
    secant = _secant(losses, gradient.square().sum(1), losses.values(outputs))
    curvature = _bend(losses, outputs, direction).maximum(secant)
    if gradient.any() and not curvature.any():
        raise InputError(
            "The loss has no curvature in the network's output. Let the model return its predictions, and give "
            "the loss of a prediction as loss=."
        )
    return gradient, direction, curvature.clamp(min=max(1e-9 * float(curvature.abs().mean()), 1e-100))


def _dispersion(losses: Losses, outputs: Tensor) -> float:
    squares = losses.gradient(outputs).square().sum()
    least = _secant(losses, squares, losses.values(outputs).mean())
    return float(squares / _trace(losses, outputs).sum().maximum(least))


def _sharpening(losses: Losses, left_out: Tensor) -> float:
    """The factor on the left-out outputs that would lower their loss most, by a secant step."""
    spread = left_out - left_out.mean(0)

    def slope(at: Tensor) -> float:
        matched, mismatched = ((losses.gradient(at.roll(k, 0)) * spread.roll(k, 0)).sum(1) for k in (0, len(at) // 3))
        # A sample may hold none of the rare confident errors, so another example's prediction stands in for one.
        return float(matched.sum() + UNSEEN_ERRORS * mismatched[mismatched > 0].mean().nan_to_num(0))

    here, there = slope(left_out), slope(left_out + spread)
    return min(1 + here / (here - there), MOST_SHARPENING) if there > here else 1.0


def _secant(losses: Losses, squared_slopes: Tensor, values: Tensor) -> Tensor:
    """The curvature of the parabola down to zero loss. It stands in where a robust loss is straight."""
    if not isinstance(losses.family, Autodiff) or (values < 0).any():
        return torch.zeros_like(squared_slopes)
    return (squared_slopes / (2 * values)).nan_to_num(0, 0, 0)


def _bend(losses: Losses, outputs: Tensor, direction: Tensor) -> Tensor:
    with torch.enable_grad():
        at = outputs.clone().requires_grad_()
        slope = (losses.gradient(at) * direction).sum()
    product = torch.autograd.grad(slope, at)[0] if slope.requires_grad else torch.zeros_like(outputs)
    return (product * direction).sum(1)


def _trace(losses: Losses, outputs: Tensor) -> Tensor:
    """tr W of each example; from one sign probe if the exact one would take a pass for each of many outputs."""
    if isinstance(losses.family, Autodiff) and not losses.family.separable and outputs.shape[1] > MOST_PASSES:
        return _bend(losses, outputs, seeded_normal(outputs.shape, 0, outputs.device).sign()).clamp(min=0)
    return losses.curvature(outputs).sum(1).clamp(min=0)


def _degree(outputs: Tensor, direction: Tensor, root: Tensor, along: Tensor) -> float:
    """L in J w = L f: how many penalised layers multiply into the output. An intercept is regressed out."""
    mean = outputs.mean(0)
    varying, constant = root * (direction * (outputs - mean)).sum(1), root * (direction @ mean)
    varying = varying - constant * (varying @ constant / (constant @ constant)).nan_to_num(0)
    return max(1.0, float((varying @ (root * along) / (varying @ varying)).nan_to_num(1, 1, 1)))


def _leverage_odds(inverse_root: Tensor, directions: Tensor, examples_per_draw: float) -> tuple[Tensor, float]:
    """h / (1 - h) of each sampled row among all the rows of the data, and how many of those each stands for.

    An example has as many rows as `directions` in which its loss bends. The odds fall as rows are added, with a
    local exponent that is how much they would rise if each of the other sampled rows were dropped.
    """
    inverse = inverse_root @ inverse_root.T
    remainder = inverse.diagonal().clamp(1e-12, 1 - 1e-14)  # 1 - h
    odds = 1 / remainder - 1
    exponent = ((inverse.square() @ (1 / remainder) - remainder) / (remainder.square() * odds)).clamp(0, 1)
    rows_per_draw = examples_per_draw * float((1 - remainder) @ directions.clamp(min=1) / (1 - remainder).sum())
    # Two bounds on the fall: that power law, and a straight line in 1 / odds, as with few parameters.
    fall = (rows_per_draw**exponent * (1 + exponent * (rows_per_draw - 1))).sqrt()
    return odds / fall, rows_per_draw


def _common_share(products: Tensor) -> float:
    """Of a sample of pairs: the squared correlation between the gradients of two augmentations of one example."""
    correlation = 2 * products.diagonal(len(products) // 2).sum() / products.diagonal().sum()
    return float(correlation.nan_to_num(1).clamp(min=0).square().clamp(LEAST_COMMON, 1))


def _reshaped(wanted: Strengths, prior: Prior, rows: Rows, probes: list[Tensor]) -> Strengths:
    """Strike the same balance for each strength, half way from their common value.

    A ReLU network can move scale between its layers for free, so the full step has no fixed point.
    """
    penalties, totals = prior.penalties, []
    for probe in probes:
        # A draw from the part of the prior that the data determines; its size counts the effective parameters.
        pulled = rows.pull(probe, penalties.parameters)
        size = sum((part.square() * prior.variances[name]).sum() for name, part in pulled.items())
        scale = (prior.size / size) ** 0.5
        totals.append(prior.shares({name: scale * prior.variances[name] * part for name, part in pulled.items()}))
    # Precisions, unlike strengths, can be compared between regularizers.
    levels = torch.stack([prior.log_precision(item.parameters) for item in penalties])
    evens = [even.log() if even.ndim < 2 else even.diagonal().log() for even in prior.even]
    levels = levels - torch.stack([even.mean() for even in evens])
    reshaped = []
    sizes = prior.shares(prior.offsets)
    for strength, even, level, squares, *draws in zip(wanted, evens, levels, sizes, *totals, strict=True):
        floor = 1e-3 * prior.size / squares.numel()
        within = strength.log() - even if strength.ndim == 1 else torch.zeros_like(level)
        deviation = level - levels.mean() + within - within.mean()
        step = ((torch.stack(draws).mean(0) + floor) / (squares + floor)).log() - deviation
        reshaped.append(strength * (step / 2).exp())
    return reshaped
