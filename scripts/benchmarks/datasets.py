"""Real data sets from a folder of gzipped CSV files, synthetic ones, and their splits."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd


class Source(NamedTuple):
    kind: str  # "ridge", "logistic", "poisson" or "softmax"
    target: str
    task: str | None = None
    dropped: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()


SOURCES = {
    "riboflavin": Source("ridge", "log_riboflavin"),
    "gasoline": Source("ridge", "octane"),
    "communities_crime": Source("ridge", "ViolentCrimesPerPop", dropped=("state",)),
    "sonar": Source("logistic", "mine"),
    "spambase": Source("logistic", "spam"),
    "satimage": Source("softmax", "soil"),
    "news20_w100": Source("softmax", "newsgroup"),
    "bikeshare": Source("poisson", "bikers", categorical=("season", "mnth", "hr", "weekday", "weathersit")),
    "school": Source("ridge", "score", "school"),
    "landmine": Source("logistic", "mine", "field"),
    "parkinsons_telemonitoring": Source("ridge", "total_UPDRS", "subject", ("motor_UPDRS",)),
}
SINGLE_TASK = [name for name, source in SOURCES.items() if source.task is None]
MULTI_TASK = [name for name, source in SOURCES.items() if source.task is not None]
# Written by scripts/prepare_data.py.
PREPARED = {
    "digits": Source("softmax", "target"),
    "leaves": Source("softmax", "species"),
    "hpc_jobs": Source("softmax", "class"),
    "tissues": Source("softmax", "y"),
}


class Data(NamedTuple):
    kind: str
    x: np.ndarray
    y: np.ndarray
    task: np.ndarray | None = None

    @property
    def outputs(self) -> int:
        return int(self.y.max()) + 1 if self.kind == "softmax" else 1

    def rows(self, rows: np.ndarray | slice) -> "Data":
        return Data(self.kind, self.x[rows], self.y[rows], None if self.task is None else self.task[rows])


def load(folder: Path, name: str) -> Data:
    source = (SOURCES | PREPARED)[name]
    table = pd.read_csv(folder / f"{name}.csv.gz").drop(columns=list(source.dropped))
    target = table.pop(source.target)
    task = pd.factorize(table.pop(source.task))[0] if source.task else None
    y = pd.factorize(target, sort=True)[0] if source.kind == "softmax" else target.to_numpy(float)
    return Data(source.kind, pd.get_dummies(table, columns=list(source.categorical) or None).to_numpy(float), y, task)


def split(data: Data, seed: int, share: float = 0.5, most: int | None = None) -> tuple[Data, Data]:
    """Training and test rows, standardised by the training rows. Each task gives its own share."""
    order = np.random.default_rng(seed).permutation(len(data.y))
    tasks = pd.Series(np.zeros(len(order)) if data.task is None else data.task[order])
    rank, size = tasks.groupby(tasks).cumcount(), tasks.groupby(tasks).transform("size")
    chosen = (rank < np.minimum(np.ceil(share * size), most or np.inf)).to_numpy()
    spread = data.x[order[chosen]].std(0)
    scaled = data._replace(x=(data.x - data.x[order[chosen]].mean(0)) / np.where(spread > 0, spread, 1))
    return scaled.rows(order[chosen]), scaled.rows(order[~chosen])


def synthetic(kind: str, n: int, d: int, seed: int, classes: int = 5, test: int = 5000) -> tuple[Data, Data]:
    """Unit-variance features, half of whose variance comes from d/10 shared factors."""
    rng = np.random.default_rng(seed)
    factors = max(d // 10, 1)
    x = rng.standard_normal((n + test, d))
    x += rng.standard_normal((n + test, factors)) @ (rng.standard_normal((factors, d)) / np.sqrt(factors))
    x /= np.sqrt(2)
    f = x @ (rng.standard_normal((d, classes if kind == "softmax" else 1)) * 2 / np.sqrt(d))
    y = {
        "ridge": lambda: f[:, 0] + 2 * rng.standard_normal(len(f)),
        "logistic": lambda: (f[:, 0] + rng.logistic(size=len(f)) > 0).astype(float),
        "poisson": lambda: rng.poisson(np.exp(0.5 + f[:, 0] / 4)).astype(float),
        "softmax": lambda: (f + rng.gumbel(size=f.shape)).argmax(1),
    }[kind]()
    data = Data(kind, x, y)
    return data.rows(slice(n)), data.rows(slice(n, None))
