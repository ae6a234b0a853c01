"""The two forces on a network's outputs, and the one rule that steps a strength or a decay by them.

With u the loss's gradient in the centred outputs f, `mean(u . f)` is the loss's slope in their log scale. On training
rows it is minus the restraint: the regularization holds the outputs back. On new rows it is higher by the overfit.
Where the two are equal, new rows gain neither from bolder nor from more timid outputs, and the evidence is highest.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ranks
from ..batch import Batch, join_commonest_shape
from ..data.graph import has_rows
from ..data.sample import shuffled
from ..result import Terms
from ..tensors import join_rows, map_arrays
from ..wrapped.jacobian import derivatives
from .objective import Loss, Objective, Parts, evaluating

OUTPUT_COPIES = 8  # that the loss and its gradient hold at once
FEWEST_FOR_STATISTICS = 8  # rows, for batch normalisation
CURVATURE_ERROR = 1.0  # of the overfit that the curvature gives, as a share of it; it is often off by a factor of 2
BEGUN, SIGNIFICANT = 0.2, 2.0  # a share of a constant prediction's loss; standard errors
OVERFIT_SHARE = 0.2  # of the optimism, the least that was met
OPTIMISM_SHARE = 0.1  # forces far below the optimism come from a loss that ignores the outputs' scale


class Fit(NamedTuple):
    """How the model does on some rows, with standard errors."""

    loss: float
    loss_error: float
    slope: float
    slope_error: float
    spread: float  # of the centred outputs


class Forces(NamedTuple):
    restraint: float
    overfit: float
    error: float  # of their difference
    training_loss: float
    risk: float
    risk_error: float
    spread: float

    @property
    def terms(self) -> Terms:
        return Terms(self.restraint, -self.overfit, 0.0)

    def imbalance(self, margin: float = 1.0) -> float:
        """From -1 to 1: how far to lower or raise the regularization, for a restraint of `margin` overfits."""
        wanted = margin * self.overfit
        size = max(wanted, self.restraint, 0) + self.error + OPTIMISM_SHARE * max(self.risk - self.training_loss, 0)
        return min(max((wanted - self.restraint) / size, -1), 1) if 0 < size < math.inf else 0.0

    def weighed_with(self, curvature: "Forces", doubt: float = 0.0) -> "Forces":
        """Each reading counts by its precision, in logarithms. The risk is still that of the held-back rows.

        `doubt` is an error of this one beside that of sampling, as a share of the forces.
        """
        if not min(curvature.restraint, curvature.overfit, self.error) > 0:
            return self
        # Forces below their noise are known only to be small.
        restraint, overfit = (max(force - min(self.restraint, 0), self.error / 2) for force in self[:2])
        variance = (self.error / max(restraint, overfit)) ** 2 + doubt**2
        share = variance / (variance + CURVATURE_ERROR**2)
        restraint, overfit = (
            own ** (1 - share) * other**share for own, other in zip((restraint, overfit), curvature, strict=False)
        )
        risk = max(
            self.risk, self.training_loss + min(overfit, 2 * self.risk_error)
        )  # optimism is no less than overfit
        return self._replace(restraint=restraint, overfit=overfit, error=self.error * (1 - share), risk=risk)

    def carried_to(self, seen: Fit) -> "Forces":
        """Once no row is held back. The overfit changes slowly, apart from the outputs' scale.

        A fall in the training loss reaches new rows in the ratio of the two losses, so their squares fall alike.
        """
        scale = min(seen.spread / self.spread, 1) if self.spread > 0 else 1
        risk = self.risk + seen.loss - self.training_loss
        if min(self.risk, self.training_loss, seen.loss) > 0:
            risk = math.sqrt(seen.loss**2 + scale * max(self.risk**2 - self.training_loss**2, 0))
        risk_error = math.hypot(self.risk_error * max(abs(self.risk / (risk or 1)), 1), (risk - self.risk) / 2)
        return Forces(-seen.slope, scale * self.overfit, scale * self.error, seen.loss, risk, risk_error, seen.spread)


def between(seen: Fit, new: Fit) -> Forces:
    error = math.hypot(seen.slope_error, new.slope_error)
    overfit = new.slope - seen.slope
    # A few lucky rows may hide the overfit, but not all of the optimism that comes with it.
    overfit = min(max(overfit, OVERFIT_SHARE * (new.loss - seen.loss)), overfit + error)
    return Forces(-seen.slope, overfit, error, seen.loss, new.loss, new.loss_error, seen.spread)


def measure(objective: Objective, batches: list[Batch], check: bool = False, settled: bool = False) -> Fit:
    """On the batches of all ranks. The running statistics of a `settled` model are up to date."""
    large = all(batch.size >= FEWEST_FOR_STATISTICS for batch in batches)
    with evaluating(objective.model, batch_statistics=large and not settled):
        predictions = (objective.predict(batch, check) for batch in batches)
        return summarise([row_sums(prediction.parts, prediction.loss) for prediction in predictions])


def has_begun(objective: Objective, batches: list[Batch], forces: Forces) -> bool:
    """Whether the model has learned or overfitted anything. Before that, regularization could hold it at chance."""
    with evaluating(objective.model, batch_statistics=all(batch.size >= FEWEST_FOR_STATISTICS for batch in batches)):
        predictions = map(objective.predict, batches)
        blind = summarise(
            [blind_sums(parts, derivatives(loss.mean, parts), at) for parts, loss, at in predictions]
        ).loss
    return forces.overfit > SIGNIFICANT * forces.error or not 0 < (1 - BEGUN) * blind < forces.training_loss


def blind_sums(parts: Parts, slopes: Parts, at: Callable[[Parts], Loss]) -> Tensor:
    """As `row_sums`, of the same prediction for every row."""
    constant = [
        _centre(part, slope).expand_as(part).requires_grad_() for part, slope in zip(parts, slopes, strict=True)
    ]
    return row_sums(constant, at(constant))


def _centre(outputs: Tensor, slopes: Tensor) -> Tensor:
    """What an intercept could supply. It is nothing if all rows pull the same way, as the margins of a ranking do."""
    lowest, highest = slopes.aminmax(dim=0)
    two_sided = ((lowest < 0) & (highest > 0)).any() | (1 < len(outputs) < 2 * FEWEST_FOR_STATISTICS)
    return outputs.detach().mean(0) * two_sided


def row_sums(parts: Parts, loss: Loss, slopes: Parts | None = None) -> Tensor:
    """Of one batch: its weight; and for the loss and the slope, the sum and the products that give their errors."""
    slopes = derivatives(loss.mean, parts) if slopes is None else slopes
    centred = [part.detach() - _centre(part, slope) for part, slope in zip(parts, slopes, strict=True)]
    pulls = _by_row(slope * part for slope, part in zip(slopes, centred, strict=True))
    squares, shares = _by_row(slope.square() for slope in slopes), loss.shares
    if shares is None or len(shares) != len(
        pulls
    ):  # exact for a squared error, and near enough for its error otherwise
        shares = loss.mean * (squares / squares.sum()).nan_to_num(1 / len(squares))
    weights = loss.weights
    if weights is None or len(weights) != len(pulls):  # rows outside a mask have no gradient
        weights = (squares > 0).to(pulls) if loss.shares is None and squares.any() else torch.ones_like(pulls)
    columns = torch.stack(
        [shares.detach().to(pulls), pulls, weights.to(pulls), centred[0].square().mean().expand_as(pulls)]
    )
    columns = columns.cpu().double()
    columns[:2] *= columns[2].sum()
    columns[3] *= columns[2]
    return torch.cat([columns.sum(1, keepdim=True), columns @ columns.T], 1)


def _by_row(parts: Iterable[Tensor]) -> Tensor:
    sums = [part.reshape(len(part), -1).sum(1) for part in parts]
    return sum(sums[1:], sums[0]) if len({len(part) for part in sums}) == 1 else torch.cat(sums)


def summarise(sums: list[Tensor]) -> Fit:
    # A batch whose labels are all ignored has a mean loss of NaN, and no gradient.
    counted = [part for part in sums if part[:, 0].isfinite().all() or part[1, 0] != 0]
    total = sum(ranks.gathered(sum(counted, torch.zeros(4, 5, dtype=torch.float64, device="cpu")), torch.device("cpu")))
    assert isinstance(total, Tensor)
    if not total[2, 0]:  # every row has zero weight
        return Fit(0.0, 0.0, 0.0, 0.0, 0.0)
    means, products = total[:, 0] / total[2, 0], total[:, 1:]
    # The standard error of a ratio of sums.
    variances = products.diagonal() - 2 * means * products[2] + means.square() * products[2, 2]
    (loss, slope, _, square), errors = means.tolist(), (variances.clamp(min=0).sqrt() / total[2, 0]).tolist()
    return Fit(loss, errors[0], slope, errors[1], square**0.5)


def subsample(batches: list[Batch], rows: int, seed: int) -> Batch:
    joined = join_commonest_shape(batches)
    return map_arrays(Tensor.to_dense, joined.rows(shuffled(joined.size, seed)[:rows]))


def regrouped(batches: list[Batch], rows: int) -> list[Batch]:
    """As few even batches of at most `rows` as their shapes allow. Each mixes rows that came sorted."""
    if not all(map(has_rows, batches)):
        return batches
    by_shape = defaultdict(list)
    for batch in batches:
        by_shape[batch.row_shapes].append(batch)
    joined = [join_rows(alike) for alike in by_shape.values()]
    counts = [math.ceil(batch.size / rows) for batch in joined]
    return [
        batch.rows(torch.arange(start, batch.size, count, device="cpu")) if count > 1 else batch
        for batch, count in zip(joined, counts, strict=True)
        for start in range(count)
    ]
