"""Kernel machines beside scikit-learn's grid search, and the cost of the estimator interface.

The test loss of a kernel case is the 0-1 error, or the squared error of standardised targets.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, SVR

from torchreg.sklearn import RegularizedClassifier, RegularizedRegressor

from .datasets import Data, load, split, synthetic
from .glm import fitted
from .harness import Case, Contender, Contest, Options
from .linear import peers as linear_peers
from .linear import tuned_and_fixed

ROWS = 2000
REGRESSIONS = ("sarcos_test", "communities_crime", "parkinsons_telemonitoring", "bikeshare")
REAL = {"KernelRidge": REGRESSIONS, "SVR": REGRESSIONS, "SVC": ("sonar", "spambase", "landmine", "satimage")}
OURS = {
    "KernelRidge": partial(RegularizedRegressor, "square"),
    "SVR": partial(RegularizedRegressor, "epsilon_insensitive"),
    "SVC": partial(RegularizedClassifier, "hinge"),
}


def grid_search(peer: str, features: int) -> GridSearchCV:
    """Seven strengths, five widths around scikit-learn's default, and five folds."""
    strengths = {"alpha": np.logspace(-4, 2, 7)} if peer == "KernelRidge" else {"C": np.logspace(-1, 2, 7)}
    model = {"KernelRidge": KernelRidge, "SVR": SVR, "SVC": SVC}[peer](kernel="rbf")
    scoring = "accuracy" if peer == "SVC" else "neg_mean_squared_error"
    return GridSearchCV(model, {**strengths, "gamma": 4.0 ** np.arange(-3, 2) / features}, scoring=scoring)


def real(folder: Path, name: str, seed: int, rows: int = ROWS) -> tuple[Data, Data]:
    """Tasks are pooled, and counts are fitted by least squares."""
    if name == "sarcos_test":
        table = pd.read_csv(folder / f"{name}.csv.gz")
        data = Data("ridge", table.filter(regex="^(?!torque)").to_numpy(float), table["torque1"].to_numpy())
    else:
        data = load(folder, name)._replace(task=None)
    train, test = split(data, seed, 0.7, rows)
    return (train, test) if data.kind in ("logistic", "softmax") else _standardised(train, test)


def curved(peer: str, rows: int, seed: int) -> tuple[Data, Data]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows + 5000, 8))
    y = np.sin(x @ rng.standard_normal((8, 4)) / 2).sum(1) + 0.5 * rng.standard_normal(len(x))
    data = Data("logistic", x, (y > 0).astype(float)) if peer == "SVC" else Data("ridge", x, y)
    parts = data.rows(slice(rows)), data.rows(slice(rows, None))
    return parts if peer == "SVC" else _standardised(*parts)


def _standardised(train: Data, test: Data) -> tuple[Data, Data]:
    """`KernelRidge` has no intercept, and the epsilon of `SVR` has no scale."""
    train, test = (Data("ridge", part.x, (part.y - train.y.mean()) / train.y.std()) for part in (train, test))
    return train, test


def predicting(estimator: Any, train: Data, test: Data) -> Contender:
    def error() -> float:
        predictions = estimator.predict(test.x)
        return float(np.mean((predictions - test.y) ** 2 if test.kind == "ridge" else predictions != test.y))

    def contender() -> Callable[[], float]:
        estimator.fit(train.x, train.y)
        return error

    return contender


def contest(peer: str, make: Callable[[], tuple[Data, Data]], device: Any = None) -> Contest:
    train, test = make()
    tuned = OURS[peer](kernel="gaussian", device=device)

    def fixed() -> Callable[[], float]:
        known = {"strength": tuned.strength_, "width": tuned.width_, "centres": len(tuned.model_.model.centres)}
        return predicting(clone(tuned).set_params(**known), train, test)()

    peers = {f"GridSearchCV {peer}": predicting(grid_search(peer, train.x.shape[1]), train, test)}
    affordable = len(train.y) <= 2 * ROWS  # beyond, a grid takes an hour
    return Contest(predicting(tuned, train, test), peers if affordable else {}, fixed)


def estimator_contest(kind: str, rows: int, options: Options) -> Contest:
    train, test = synthetic(kind, rows, 300, options.seed)
    make = partial(RegularizedRegressor if kind == "ridge" else RegularizedClassifier, device=options.device)
    tensors, fixed = tuned_and_fixed(train, test, options)
    return Contest(fitted(make, train, test), linear_peers(train, test), fixed, {"tensors": tensors})


def cases(options: Options) -> Iterator[Case]:
    for peer, names in REAL.items():
        for size, rows in {"small": ROWS // 10, "usual": ROWS, "large": 10 * ROWS}.items():
            make = partial(curved, peer, rows, options.seed)
            yield Case(f"as {peer}, {rows:,} x 8", size, partial(contest, peer, make, options.device))
        for name in names if options.data else ():
            make = partial(real, options.data, name, options.seed)
            yield Case(f"as {peer}, {name}", "usual", partial(contest, peer, make, options.device), "kernel machines")
    for kind in ("ridge", "logistic"):
        for size, rows in {"small": 2000, "usual": 20_000, "large": 200_000}.items():
            yield Case(f"estimator, {kind} {rows:,} x 300", size, partial(estimator_contest, kind, rows, options))
