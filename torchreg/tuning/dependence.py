"""Notice rows that predict each other, so that leaving one out alone would flatter the fit.

Each test begins with a screen that reads only what a fit has already computed, which ordinary data fails.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..problem.designs import Design, HeadDesign, SharedDesign, TaskDesign
from ..problem.features import chunk_rows
from ..problem.problem import Point
from ..tensors import leaves
from ..wrapped.layout import seeded_normal
from .estimators import Trial

SAME = 1e-5  # of a projection's spread; products may be float32, and round differently from row to row
HIDDEN_ERRORS = 0.25  # copies that hide less than so many standard errors are ignored
CHANCE = 0.25  # near matches of the repeated rows, as a share of the exact ones, that speak for chance
COLUMNS = 32  # features whose order is examined
LEAST_MEMORY = 0.15  # correlation of neighbours; two such factors hide 5% of the optimism
SMOOTH = 2.0  # a random walk's memory is 1, and that of points along a smooth curve 3
BLOCKS = 10


class Dependence(NamedTuple):
    groups: Tensor
    description: str


def dependence(trial: Trial) -> Dependence | None:
    """None if the rows look independent, or if the user has said which are not."""
    if trial.point.problem.groups is not None:
        return None
    outputs = trial.first_output().cpu().numpy()  # NumPy's calls cost a small fit less
    return _repeats(trial, np.sort(outputs)) or _time_order(trial, outputs)


def _repeats(trial: Trial, outputs: np.ndarray) -> Dependence | None:
    """`outputs` are sorted."""
    gaps, n, tie = outputs[1:] - outputs[:-1], len(outputs), SAME / 10 * (outputs[-1] - outputs[0])
    # Copies have the same output. Chance gives as many gaps under `tie` as between that and its double.
    if not _matter((2 * np.count_nonzero(gaps <= tie) - np.count_nonzero(gaps <= 2 * tie)) / n, trial):
        return None
    point = trial.point
    direction = seeded_normal((_design(point).size, 2), 0, point.theta.device) * _units(point)[:, None]
    targets = _target_ids(point)
    groups = _ids(_projected(point, direction), targets)
    sizes = groups.bincount()
    if len(sizes) == 1 or not _matter(1 - len(sizes) / n, trial):
        return None
    if _are_by_chance(point, direction, groups, targets):
        return None
    return Dependence(groups, f"{n - len(sizes):,} rows repeat others, and are left out with them")


def _matter(share: float, trial: Trial) -> bool:
    """A share of copies hides about that share of the optimism, and of the standard error."""
    return share * (abs(trial.risk - trial.training_loss) + trial.risk_error) > HIDDEN_ERRORS * trial.risk_error


def _are_by_chance(point: Point, direction: Tensor, groups: Tensor, targets: Tensor) -> bool:
    """A row that recurs by chance is a likely one, so other rows share its target, and others most of its inputs."""
    sizes = groups.bincount()
    if len(sizes) ** 2 <= len(groups):
        return True  # fewer kinds of row than rows of a kind: new rows will be among them
    one_each, copies = groups.argsort()[sizes.cumsum(0) - 1], (sizes - 1).double()

    def shared(ids: Tensor) -> float:
        return float(copies @ (ids.bincount()[ids] > 1).double() / copies.sum())

    least = CHANCE * float(copies.sum()) / len(groups)
    if shared(targets[one_each]) < least:
        return False
    columns = torch.arange(len(direction), device=direction.device)
    if isinstance(design := _design(point), HeadDesign):  # the same features are dropped for every task
        columns[design.index] = columns[: design.index.shape[1]].clone()
    parts = (_projected(point, direction * (columns % 4 != quarter)[:, None])[one_each] for quarter in range(4))
    return any(total >= least for total in accumulate(shared(_ids(part, 0 * one_each)) / 4 for part in parts))


def _time_order(trial: Trial, outputs: np.ndarray) -> Dependence | None:
    """Neighbours must resemble each other in their targets, and in their features more than rows two apart do.

    Rows that are only sorted are in no order within a class or a task, so they fail the second test.
    """
    n, steps = len(outputs), [np.abs(outputs[lag:] - outputs[:-lag]).sum() for lag in (1, 2)]
    if n < 4 * BLOCKS or steps[1] ** 2 <= (1 + LEAST_MEMORY / 2) * steps[0] ** 2:
        return None
    point = trial.point
    targets = next(iter(leaves(point.problem.losses.targets)), None)
    if targets is None or not _are_correlated(targets) or _is_sorted(targets):
        return None
    columns = _varying_columns(point)
    tasks = (
        point.design.owner[point.design.slot // point.design.page]
        if isinstance(point.design, TaskDesign)
        else columns.new_zeros(n)
    )
    near, far = (
        _typical((columns[lag:] - columns[:-lag]).abs() * (tasks[lag:] == tasks[:-lag])[:, None]) for lag in (1, 2)
    )
    memories = ((far / near).square() - 1).nan_to_num(0).sort().values  # an AR(1) series gives its correlation
    memories = memories[: max(len(memories) - 1, 1)]  # the rows may be sorted by one feature
    # Smooth features are only functions of a sorted one, unless many of them still leave correlated residuals.
    if memories.median() > SMOOTH and (len(memories) < COLUMNS / 4 or not _are_correlated(trial.slopes())):
        return None
    memory = float(memories.clamp(max=1).mean())
    if not memory > max(LEAST_MEMORY, 6 / math.sqrt(n * len(memories))):  # 2.5 standard errors
        return None
    # Each task keeps most of its rows, even if they stand together.
    blocks = min(BLOCKS * (len(point.design.index) if isinstance(point.design, TaskDesign) else 1), n // 4)
    groups = torch.arange(n, device=columns.device) * blocks // n
    return Dependence(groups, f"neighbouring rows are correlated, so they are left out in {blocks} blocks")


def _are_correlated(values: Tensor) -> bool:
    """Whether neighbouring rows are, by three standard errors."""
    rows = values.reshape(len(values), -1)[:, :COLUMNS].double().cpu().numpy()
    rows = rows - rows.mean(0)
    return bool(np.vdot(rows[1:], rows[:-1]) > 3 / math.sqrt(len(rows)) * np.vdot(rows, rows))


def _is_sorted(targets: Tensor) -> bool:
    """By a number, up or down, or by class in any order."""
    first = targets.reshape(len(targets), -1)[:, 0].double()
    runs, values = first.unique_consecutive(), first.unique()
    return len(runs) == len(values) < len(first) / 2 or runs.equal(values) or runs.flip(0).equal(values)


def _varying_columns(point: Point) -> Tensor:
    """(n, up to COLUMNS): the outputs' derivatives in evenly spread parameters, which for a head are its features."""
    design = _design(point)
    every = torch.arange(design.size, device=point.theta.device)
    members = design.index.T if isinstance(design, HeadDesign) else every[:, None]
    members = members[:: math.ceil(len(members) / COLUMNS)]
    direction = point.theta.new_zeros(len(every), len(members))
    direction[members, every[: len(members), None]] = 1
    columns = _projected(point, direction)
    varies = (columns != columns[:1]).any(0)
    return columns[:, varies] if varies.any() else columns


def _typical(steps: Tensor) -> Tensor:
    """Each column's median step, of those that move. A median passes over the jumps between classes or tasks."""
    still = (steps <= SAME * steps.mean(0)).sum(0, keepdim=True)
    return steps.sort(0).values.gather(0, (still + len(steps) - 1) // 2)[0]


def _design(point: Point) -> Design:
    """Where the outputs share their features, that of one output stands for all."""
    design = point.design
    if not isinstance(design, SharedDesign):
        return design
    columns = design.features.columns
    return SharedDesign(design.features, torch.arange(columns, device=design.index.device)[None], columns)


def _units(point: Point) -> Tensor:
    """For each parameter, a change that moves the outputs as much as any other's."""
    design = _design(point)
    shape = (point.problem.n, 1) if isinstance(design, HeadDesign) else point.outputs.shape
    sizes = design.diagonal(point.theta.new_ones(shape))
    return sizes.rsqrt().where(sizes > 0, 0)


def _projected(point: Point, directions: Tensor) -> Tensor:
    """(n, m): the first output's change along (p, m) directions, or the sum of all outputs' if they differ in kind."""
    design = _design(point)
    if isinstance(design, SharedDesign):
        return design.features.times(directions)
    return torch.stack([design.apply(direction).sum(1) for direction in directions.T], 1)


def _target_ids(point: Point) -> Tensor:
    n = point.problem.n
    ids = torch.zeros(n, dtype=torch.long, device=point.theta.device)
    for part in leaves(point.problem.losses.targets):
        part = part.reshape(n, -1).double()
        along = seeded_normal((part.shape[1],), 0, part.device)
        sums = [(rows * along).sum(1) for rows in part.split(chunk_rows(len(along), part.device, least=1))]
        ids = _ids(torch.cat(sums)[:, None], ids, 0)
    return ids


def _ids(columns: Tensor, ids: Tensor, same: float = SAME) -> Tensor:
    """Split the rows of each id until those with one id agree in every column."""
    for column in columns.T:
        order = column.argsort()
        order = order[ids[order].argsort(stable=True)]
        differs = (column[order].diff() > same * column.abs().mean()) | (ids[order].diff() > 0)
        ids = torch.zeros_like(ids).index_put_((order[1:],), differs.cumsum(0))
    return ids
