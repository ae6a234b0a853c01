"""Small training sets that are hard to tune on, each with a large test set."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from benchmarks.datasets import load
from scipy.signal import lfilter

TESTED = 4000
TABLES = ("communities_crime", "spambase", "satimage", "news20_w100", "bikeshare", "school", "landmine")
Rng = np.random.Generator


class Case(NamedTuple):
    loss: str
    x: np.ndarray  # the training rows, then the test rows
    y: np.ndarray
    n: int
    hidden: int = 0  # tanh units
    per: str = "model"
    units: np.ndarray | None = None  # the dependent rows, of which only the judge is told

    @property
    def outputs(self) -> int:
        return int(self.y.max()) + 1 if self.loss == "softmax" else 2 if self.loss == "gaussian" else 1


def _size(rng: Rng, low: int, high: int) -> int:
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def _features(rng: Rng, n: int, d: int) -> np.ndarray:
    x = rng.standard_normal((n + TESTED, d)) * np.geomspace(1, 10 ** -rng.uniform(0, rng.choice([2, 2, 4])), d)
    return x @ np.linalg.qr(rng.standard_normal((d, d)))[0] if rng.random() < 0.7 else x


def _signal(rng: Rng, x: np.ndarray, outputs: int = 3) -> np.ndarray:
    f = x @ rng.standard_normal((x.shape[1], outputs))
    return (f - f.mean(0)) / f.std() * rng.choice([0.2, 0.7, 1.5, 3])


def _targets(rng: Rng, loss: str, f: np.ndarray) -> np.ndarray:
    """The first rows hold every class."""
    if loss == "softmax":
        return np.r_[0, 1, 2, 0, 1, 2, (f + rng.gumbel(size=f.shape)).argmax(1)[6:]]
    if loss == "logistic":
        return np.r_[0.0, 1, 0, 1, (f[:, 0] + rng.logistic(size=len(f)) > rng.choice([0, 1.5]))[4:]]
    if loss == "poisson":
        return rng.poisson(np.exp(np.clip(f[:, 0] / 3, -3, 3))).astype(float)
    return f[:, 0] + rng.standard_normal(len(f))


def linear(rng: Rng) -> Case:
    loss = str(rng.choice(["ridge", "logistic", "poisson", "softmax"], p=[0.35, 0.35, 0.15, 0.15]))
    n, d = _size(rng, 25, 500), _size(rng, 2, {"ridge": 150, "softmax": 25}.get(loss, 60))
    x = _features(rng, n, d)
    f = _signal(rng, x / x.std(0) ** rng.integers(2))  # in half of them, small features matter as much as large ones
    return Case(loss, x * 10 ** rng.uniform(-2, 2), _targets(rng, loss, f), n)


def outliers(rng: Rng) -> Case:
    loss, n, d = str(rng.choice(["ridge", "logistic", "robust"])), _size(rng, 40, 400), _size(rng, 3, 40)
    x = rng.standard_t(3.5, (n + TESTED, d))
    f = _signal(rng, x)
    return Case(loss, x, _targets(rng, loss, f) if loss == "logistic" else f[:, 0] + rng.standard_t(3.5, len(x)), n)


def variances(rng: Rng) -> Case:
    n, d = _size(rng, 50, 400), _size(rng, 2, 25)
    x = _features(rng, n, d)
    f = _signal(rng, x)
    spread = np.exp(rng.uniform(0, 0.5) * f[:, 1] / f[:, 1].std())
    return Case("gaussian", x, f[:, 0] + spread * rng.standard_normal(len(x)), n)


def network(rng: Rng) -> Case:
    loss, n, d = str(rng.choice(["ridge", "logistic"])), _size(rng, 60, 300), _size(rng, 2, 10)
    x = rng.standard_normal((n + TESTED, d))
    f = _signal(rng, np.tanh(x @ rng.standard_normal((d, 3)) * 2 / d**0.5))
    return Case(loss, x, _targets(rng, loss, f), n, hidden=_size(rng, 2, 6))


def few_shots(rng: Rng) -> Case:
    classes, shots, d = _size(rng, 4, 9), _size(rng, 1, 5), _size(rng, 6, 24)
    y = np.arange(classes * shots + TESTED) % classes
    x = (rng.standard_normal((classes, d)) * rng.uniform(1.5, 5) / d**0.5)[y] + rng.standard_normal((len(y), d))
    return Case("softmax", x, y, classes * shots)


def many_strengths(rng: Rng) -> Case:
    loss, n, d = str(rng.choice(["ridge", "logistic"])), _size(rng, 50, 400), _size(rng, 5, 60)
    x = rng.standard_normal((n + TESTED, d))
    return Case(loss, x, _targets(rng, loss, _signal(rng, x[:, : _size(rng, 2, d)])), n, per="feature")


def rare_levels(rng: Rng) -> Case:
    n, levels = _size(rng, 80, 400), _size(rng, 10, 40)
    chances = 1 / np.arange(1, levels + 1) ** 1.5
    dummies = np.eye(levels)[rng.choice(levels, (2, n + TESTED), p=chances / chances.sum())]
    x = np.c_[rng.standard_normal((n + TESTED, 4)), dummies[0], dummies[1]]
    y = _signal(rng, x)[:, 0] + rng.standard_t(3.5, len(x))
    return Case("ridge", (x - x.mean(0)) / x.std(0).clip(1e-9), y, n, per=str(rng.choice(["feature", "model"])))


def repeats(rng: Rng) -> Case:
    loss, n, d = str(rng.choice(["ridge", "logistic"])), _size(rng, 40, 200), _size(rng, 5, 60)
    x = _features(rng, n, d)
    y = _targets(rng, loss, _signal(rng, x))
    drawn = np.r_[:4, rng.integers(n, size=n)] if rng.random() < 0.5 else np.tile(np.arange(n), rng.integers(2, 4))
    rows = np.r_[drawn, n : len(x)]
    return Case(loss, x[rows], y[rows], len(drawn), units=drawn)


def time_series(rng: Rng) -> Case:
    loss, n, d = str(rng.choice(["ridge", "ridge", "logistic"])), _size(rng, 150, 600), _size(rng, 5, 60)

    def series(columns: int) -> np.ndarray:
        memory = rng.uniform(0.4, 0.9)
        return lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.standard_normal((n + TESTED, columns)), axis=0)

    x = series(d)
    y = _signal(rng, x)[:, 0] / 2 + series(1)[:, 0]
    return Case(loss, x, y if loss == "ridge" else (y > 0).astype(float), n, units=np.arange(n) * 20 // n)


def real(rng: Rng, folder: Path) -> Case:
    data = _table(folder, str(rng.choice(TABLES)))
    n = _size(rng, 100, 500)
    data = data.rows(rng.permutation(len(data.y))[: n + TESTED])
    x = data.x[:, rng.permutation(data.x.shape[1])[: 15 if data.kind == "softmax" else 60]]
    x = (x - x.mean(0)) / x.std(0).clip(1e-9)
    return Case(data.kind, x, data.y, n, per=str(rng.choice(["model", "model", "feature"])))


_table = cache(load)
SHARES: dict[Callable[..., Case], int] = {
    linear: 26,
    outliers: 9,
    variances: 6,
    network: 4,
    few_shots: 6,
    many_strengths: 8,
    rare_levels: 7,
    repeats: 9,
    time_series: 9,
    real: 16,
}


def kind_of(seed: int) -> Callable[..., Case]:
    kinds = [kind for kind, share in SHARES.items() for _ in range(share)]
    return kinds[37 * seed % len(kinds)]


def draw(seed: int, folder: Path) -> Case:
    kind, rng = kind_of(seed), np.random.default_rng(seed)
    return real(rng, folder) if kind is real else kind(rng)
