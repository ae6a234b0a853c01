"""The forces from curvature, on a sample of training rows: overfit = noise level x effective parameters / n.

The network is read as the kernel machine of its gradients, with the prior that explains its present restraint.
One Newton step moves each row's outputs to where they would be had it been left out.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from .. import ranks
from ..batch import Batch
from ..curvature.factor import Factor
from ..errors import FitError, InputError
from ..tensors import flatten_outputs
from ..wrapped.jacobian import derivatives
from ..wrapped.layout import Layout
from .forces import BEGUN, FEWEST_FOR_STATISTICS, Fit, Forces, between, blind_sums, row_sums, summarise
from .gram import Gradients
from .objective import BatchNorm, Loss, Objective, Parts, evaluating

ByName = Mapping[str, Tensor]
JITTER = 1e-5  # on the Gram matrix's diagonal, above the rounding of float32 products
LEAST_COMMON = 0.05  # of an example's gradient that is taken to survive augmentation
PROBES, MANY_OUTPUTS = 4, 1000  # random vectors for a trace; many outputs average one of them out


class Slopes:
    """Of each row of a batch: the gradient u of its loss, and the curvature W of that loss, along u and in all."""

    def __init__(self, parts: Parts, loss: Loss, rows: int) -> None:
        with torch.enable_grad():
            found = torch.autograd.grad(loss.mean * rows, parts, create_graph=True, materialize_grads=True)
            gradient = flatten_outputs(found, rows)
        self.gradient, self.parts = gradient.detach(), [part.detach() for part in found]
        self.sums = row_sums(parts, loss, [part / rows for part in self.parts])

        def bend(direction: Tensor) -> Tensor:
            with torch.enable_grad():
                product = derivatives((gradient * direction).sum(), parts, keep=True)
            return (flatten_outputs(product, rows) * direction).sum(1).clamp(min=0).cpu().double()

        self.size = self.gradient.norm(dim=1).cpu().double()
        self.curvature = self.trace = bend(self.direction)
        if (outputs := gradient.shape[1]) > 1:
            generator, count = torch.Generator("cpu").manual_seed(0), PROBES if outputs < MANY_OUTPUTS else 1
            signs = (
                2 * torch.randint(2, gradient.shape, generator=generator, device="cpu", dtype=torch.int8) - 1
                for _ in range(count)
            )
            self.trace = sum((bend(sign.to(gradient)) for sign in signs), 0 * self.size) / count
        # Where a robust loss is straight, the parabola down to zero loss stands in. One that is linear has none.
        if (mean := float(loss.mean.detach())) > 0 and (self.gradient != self.gradient[:1]).any():
            self.curvature, self.trace = (
                part.where(self.trace > 0, self.size**2 / (2 * mean)) for part in (self.curvature, self.trace)
            )

    @property
    def direction(self) -> Tensor:
        return torch.nn.functional.normalize(self.gradient, eps=torch.finfo(self.gradient.dtype).tiny)


class LeaveOut:
    """`offsets` are the penalised weights less their centres. Rows that are `paired` come in two augmentations."""

    def __init__(
        self, objective: Objective, layout: Layout, batches: list[Batch], n: int, offsets: ByName, units: ByName,
        limit: float, paired: bool = False,
    ) -> None:  # fmt: skip
        self.objective, self.n, self.offsets, self.units, self.paired = objective, n, offsets, units, paired
        self.outputs, self.slopes, self.losses = [], [], []
        layout = copy.copy(layout)
        layout.model = objective
        with evaluating(objective.model), ranks.alone(), _statistics_of(objective, batches[0]):
            for batch in batches:
                parts, loss, at = objective.predict(batch, check=True)
                self.slopes.append(Slopes(parts, loss, batch.size))
                self.outputs.append([part.detach() for part in parts])
                self.losses.append(at)
            self.seen = summarise([slopes.sums for slopes in self.slopes])
            check_finite(self.seen)
            self.gradients = Gradients(layout, batches, [slopes.direction for slopes in self.slopes], limit)
            self.gram, self.along = self.gradients.products(offsets, units)
        self.size, curvature, self.trace = (
            torch.cat([getattr(slopes, name) for slopes in self.slopes]) for name in ("size", "curvature", "trace")
        )
        if len(curvature) >= FEWEST_FOR_STATISTICS and self.size.all() and not curvature.any():
            raise InputError(
                "The loss has no curvature in the network's output. Let the model return its predictions, and give "
                "a smooth loss of a prediction as loss=."
            )
        self.curvature = curvature.clamp(min=max(1e-9 * float(curvature.mean()), 1e-100))
        self.norm = sum(float((offset / units.get(name, 1)).float().norm()) ** 2 for name, offset in offsets.items())
        self.informative = bool(self.norm > 0 and self.gram.diagonal().sum() > 0)  # untrained or dead weights are not
        self.effective_parameters, self.begun = 0.0, False

    @cached_property
    def depth(self) -> float:
        """L in J w = L f: how many penalised layers multiply into the output. An intercept is regressed out."""
        along_outputs = []
        for parts, (batch, direction) in zip(self.outputs, self.gradients.pairs, strict=True):
            outputs = flatten_outputs(parts, batch.size)
            mean = outputs.mean(0) * (len(outputs) > 1)
            along_outputs.append(torch.stack([(direction * (outputs - mean)).sum(1), direction @ mean]).cpu().double())
        root = self.curvature.sqrt()
        varying, constant = torch.cat(along_outputs, 1) * root
        varying = varying - constant * (varying @ constant / (constant @ constant)).nan_to_num(0)
        depth = float((varying @ (root * self.along) / (varying @ varying)).nan_to_num(1, 1, 1))
        # Where nearly all rows have saturated, too few are left to tell. A weight is seldom used more than twice.
        return min(max(depth, 1.0), 2.0 * len(self.offsets))

    def forces(self, restraint: float) -> Forces:
        """Of a fit that this much holds back."""
        if not self.informative or not restraint > 0:
            return between(self.seen, self.seen)._replace(risk_error=math.inf)
        root, m = self.curvature.sqrt(), len(self.curvature)
        kernel = self.gram * root * root[:, None] * (self.norm / (self.depth**2 * self.n * restraint))
        kernel.diagonal().mul_(1 + JITTER).add_(1)
        self.inverse_root = Factor(kernel).root
        odds, rows_per_draw = _leverage_odds(self.inverse_root, self.trace / self.curvature, self.n / m)
        leverage = odds / (1 + odds)
        if self.paired:
            common = _common_share(self.gram * self.size * self.size[:, None])
            leverage, odds = common * leverage, common * odds / (1 + (1 - common) * odds)
        self.effective_parameters = float(leverage.sum()) * rows_per_draw
        steps = (odds / self.curvature).split([len(slopes.size) for slopes in self.slopes])
        left_out, constant = [], []
        with evaluating(self.objective.model), ranks.alone():
            for parts, slopes, at, step in zip(self.outputs, self.slopes, self.losses, steps, strict=True):
                moves = step.to(slopes.gradient.dtype).to(slopes.gradient.device)[:, None] * slopes.gradient
                moves = moves.split([part.numel() // len(step) for part in parts], 1)
                moved = [
                    (part + move.reshape(part.shape)).requires_grad_() for part, move in zip(parts, moves, strict=True)
                ]
                left_out.append(Slopes(moved, at(moved), len(step)))
                constant.append(blind_sums(parts, slopes.parts, at))
            new, blind = summarise([slopes.sums for slopes in left_out]), summarise(constant)
        forces = between(self.seen, new)
        # The noise level is read at the left-out outputs, since training residuals understate it.
        squares, trace = (
            sum(float(read(slopes).sum()) for slopes in left_out) for read in (lambda s: s.size**2, lambda s: s.trace)
        )
        overfit = squares / trace * self.effective_parameters / self.n if trace else math.inf
        # Noise that was fitted lowered the training loss, so a model that has learned nothing has not overfitted.
        most = 2 * max(blind.loss - self.seen.loss, self.seen.loss_error / 10)
        overfit = overfit if overfit < most else most
        self.begun = not 0 < (1 - BEGUN / 2) * blind.loss < self.seen.loss  # half, as no new rows can show overfit
        risk = new.loss if math.isfinite(new.loss) else math.inf
        return forces._replace(restraint=restraint, overfit=overfit, error=0.0, risk=risk)

    def determined(self) -> list[dict[str, Tensor]]:
        """Draws from the part of the prior that the data determines, in standard units.

        Their squares are in proportion to the effective parameters.
        """
        generator = torch.Generator("cpu").manual_seed(0)
        noise = torch.randn(len(self.size), PROBES, generator=generator, dtype=torch.float64, device="cpu")
        factors = self.inverse_root @ noise * self.curvature.sqrt()[:, None]
        with evaluating(self.objective.model):
            pulled = [
                self.gradients.combined(column.float(), tuple(self.offsets))
                for column in (factors / factors.abs().max()).T
            ]
        return [{name: part * self.units.get(name, 1) for name, part in each.items()} for each in pulled]


@contextmanager
def _statistics_of(objective: Objective, batch: Batch) -> Iterator[None]:
    """Running statistics lag behind the weights, so those of `batch` stand in for the ones that training moves."""
    norms = [
        part for part in objective.modules() if isinstance(part, BatchNorm) and not isinstance(part, nn.SyncBatchNorm)
    ]
    moving = [norm for norm in norms if norm.num_batches_tracked and (norm.weight is None or norm.weight.requires_grad)]
    with ExitStack() as stack:
        for norm in moving if batch.size >= FEWEST_FOR_STATISTICS else ():
            for name, buffer in norm.named_buffers():
                stack.callback(setattr, norm, name, buffer)
                setattr(norm, name, buffer.clone())
            stack.callback(setattr, norm, "momentum", norm.momentum)
            norm.training, norm.momentum = True, 1.0
        if moving:
            objective(*batch.args, **batch.kwargs)
        for norm in moving:
            norm.training = False
        yield


def check_finite(fit: Fit) -> None:
    if not math.isfinite(fit.loss):
        raise FitError("Training has diverged: the loss is not finite. Lower the learning rate or rescale the data.")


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
