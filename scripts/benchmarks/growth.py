"""Synthetic jobs that grow along one axis. A smaller job is a part of a larger one, so that losses change smoothly."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

import torchreg
from torchreg.models import MultiTaskLinear

TEST_ROWS = 3000


class Job(NamedTuple):
    wrap: Callable[[], torchreg.Regularized]
    train: tuple[Any, ...]
    test: tuple[Any, ...]

    def test_loss(self, reg: torchreg.Regularized) -> float:
        x, *others, y = self.test
        with torch.no_grad():
            if scipy.sparse.issparse(x):
                outputs = torch.tensor(x @ reg.model.weight.numpy(force=True).T) + reg.model.bias
            else:
                outputs = reg(x, *others)
        return float(reg.loss(outputs, y))


def _normal(rows: int, columns: int, seed: int, by_column: bool = False) -> Tensor:
    """Adding rows, or columns if `by_column`, keeps the earlier ones."""
    shape = (columns, rows) if by_column else (rows, columns)
    values = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))
    return values.T.contiguous() if by_column else values


def _job(model: Callable[[], nn.Module], loss: nn.Module, *data: Any, regularizer: Any = torchreg.L2()) -> Job:
    parts = (tuple(part[rows] for part in data) for rows in (slice(TEST_ROWS, None), slice(TEST_ROWS)))
    return Job(lambda: torchreg.Regularized(model(), loss, regularizer), *parts)


def _features(n: int, d: int, by_column: bool) -> tuple[Tensor, Tensor]:
    """Correlated columns, and a signal that the later ones add ever less to."""
    x = _normal(TEST_ROWS + n, d, 0, by_column)
    x += _normal(len(x), 10, 1) @ _normal(10, d, 2, True) / 4
    return x, x @ (_normal(d, 1, 3) / (3 + torch.arange(d)[:, None]) ** 0.75) * 1.5


def linear(classifies: bool, by_column: bool, n: int, d: int) -> Job:
    x, f = _features(n, d, by_column)
    y = f + _normal(len(f), 1, 4)
    loss = nn.BCEWithLogitsLoss() if classifies else nn.MSELoss()
    return _job(partial(nn.Linear, d, 1), loss, x, (y > 0).float() if classifies else y)


def sparse(n: int, d: int) -> Job:
    """The `d` commonest of words whose frequencies follow Zipf's law."""
    rng, rows, words = np.random.default_rng(0), TEST_ROWS + n, max(d, 50_000)
    drawn = (words ** rng.random((rows, 40))).astype(int) - 1
    x = scipy.sparse.csr_array((np.full(drawn.size, 0.16, np.float32), (np.arange(drawn.size) // 40, drawn.ravel())))
    x.resize(rows, words)
    f = x @ rng.normal(0, 2, words)
    y = torch.tensor(f - f.mean() + rng.logistic(size=rows) > 0).float()[:, None]
    return _job(partial(nn.Linear, d, 1), nn.BCEWithLogitsLoss(), x[:, :d], y)


def targets(n: int, d: int, count: int) -> Job:
    x = _normal(TEST_ROWS + n, d, 0)
    weights = nn.functional.normalize(_normal(d, count, 1, True), dim=0)
    return _job(partial(nn.Linear, d, count), nn.MSELoss(), x, x @ weights + _normal(len(x), count, 2, True))


def classes(n: int, d: int, count: int) -> Job:
    y = torch.arange(TEST_ROWS + n) % count
    centres = 2 * torch.linalg.qr(_normal(d, d, 1)).Q.repeat(-(-count // d), 1)[:count]
    centres *= 1 - 2 * (torch.arange(count)[:, None] // d % 2)
    return _job(partial(nn.Linear, d, count), nn.CrossEntropyLoss(), _normal(len(y), d, 0) + centres[y], y)


def tasks(rows: int, d: int, count: int) -> Job:
    task = torch.cat([torch.arange(TEST_ROWS) % count, torch.arange(count * rows) // rows])
    x, weights = _normal(len(task), d, 0), (_normal(1, d, 1) + 0.5 * _normal(count, d, 2)) / d**0.5
    y = (x * weights[task]).sum(1) + _normal(len(x), 1, 3)[:, 0]
    return _job(partial(MultiTaskLinear, d, count), nn.MSELoss(), x, task, y, regularizer=torchreg.TaskAffinity())


def rates(n: int, d: int) -> Job:
    x, f = _features(n, d, True)
    y = nn.functional.softplus(f) + 0.5 * _normal(len(f), 1, 4)
    return _job(lambda: nn.Sequential(nn.Linear(d, 1), nn.Softplus()), nn.MSELoss(), x, y)


class Absorption(nn.Module):
    """The light that passes along rays through cells of unknown log density."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.log_density = nn.Parameter(torch.zeros(cells))

    def forward(self, lengths: Tensor) -> Tensor:
        return (-lengths @ self.log_density.exp()).exp()


def absorption(n: int, cells: int) -> Job:
    where, rays = torch.linspace(0, 1, cells), _normal(TEST_ROWS + n, 3, 0)
    lengths = (-((where - torch.special.ndtr(rays[:, :1])) / (0.03 * (rays[:, 1:2] / 2).exp())).square()).clamp(min=-30)
    lengths = lengths.softmax(1)
    y = (-lengths @ (9 * where).sin().exp()).exp() + 0.02 * rays[:, 2]
    steps = torch.eye(cells, dtype=torch.float64).diff(n=2, dim=0)
    return _job(partial(Absorption, cells), nn.MSELoss(), lengths, y, regularizer=torchreg.L2(matrix=steps.T @ steps))


def hidden_units(n: int, count: int) -> Job:
    x = _normal(TEST_ROWS + n, 8, 0)
    y = (x @ _normal(8, 3, 1) / 2).tanh().sum(1, keepdim=True) + 0.5 * _normal(len(x), 1, 2)
    return _job(lambda: nn.Sequential(nn.Linear(8, count), nn.Tanh(), nn.Linear(count, 1)), nn.MSELoss(), x, y)


class Axis(NamedTuple):
    make: Callable[[int], Job]
    first: int
    last: int
    large: int  # ten times a usual size


AXES = {
    "rows, ridge on 400 columns": Axis(partial(linear, False, False, d=400), 100, 40_000, 200_000),
    "rows, logistic on 400 columns": Axis(partial(linear, True, False, d=400), 100, 40_000, 200_000),
    "dense columns, ridge on 2,000 rows": Axis(partial(linear, False, True, 2000), 50, 10_000, 90_000),
    "dense columns, logistic on 2,000 rows": Axis(partial(linear, True, True, 2000), 50, 10_000, 40_000),
    "sparse columns, logistic on 2,000 rows": Axis(partial(sparse, 2000), 50, 50_000, 1_000_000),
    "outputs of 1,000 x 100": Axis(partial(targets, 1000, 100), 1, 2000, 5000),
    "classes of 2,000 x 100": Axis(partial(classes, 2000, 100), 3, 150, 1000),
    "tasks of 30 x 10": Axis(partial(tasks, 30, 10), 4, 2000, 10_000),
    "weights before a softplus, 1,000 rows": Axis(partial(rates, 1000), 20, 10_000, 40_000),
    "cells of an absorbing profile, 400 rays": Axis(partial(absorption, 400), 30, 2000, 10_000),
    "tanh units, 400 x 8": Axis(partial(hidden_units, 400), 4, 300, 3000),
}
