"""Figure 1b: predict how strongly peptides bind to several MHC-I molecules, one task for each."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from benchmarks.datasets import Data
from benchmarks.multitask import multi_task
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import StratifiedKFold

from .report import Report, lines

SCALES, FOLDS = np.logspace(-5, 5, 21), 3
Predictor = Callable[[Data], np.ndarray]


def peptides(path: Path, tasks: int, features: int) -> Data:
    """The 9-mers of the most frequent molecules, one-hot by position and cut to their leading singular vectors."""
    table = pd.read_csv(path).query("length == 9")
    table = table[table.allele.isin(table.allele.value_counts().index[:tasks])]
    x = pd.get_dummies(pd.DataFrame(map(list, table.peptide))).to_numpy(float)
    x = PCA(features, svd_solver="full").fit_transform(x) if features < x.shape[1] else x
    return Data("ridge", x, np.log(table.ic50.to_numpy()), pd.factorize(table.allele)[0])


def _centred(train: Data) -> tuple[Data, np.ndarray, np.ndarray]:
    """Each task has a free intercept."""
    x, y = (pd.DataFrame(values).groupby(train.task).mean().to_numpy() for values in (train.x, train.y))
    return train._replace(x=train.x - x[train.task], y=train.y - y[train.task, 0]), x, y


def _least_squares(train: Data) -> np.ndarray:
    """A row for each task, of least norm if there are more features than examples."""
    parts = (train.rows(train.task == task) for task in np.unique(train.task))
    return np.stack([np.linalg.lstsq(part.x, part.y, rcond=1e-9)[0] for part in parts])


def unregularized(train: Data) -> Predictor:
    centred, x_means, y_means = _centred(train)
    weights = _least_squares(centred)
    return lambda test: ((test.x - x_means[test.task]) * weights[test.task]).sum(1) + y_means[test.task, 0]


def _path(train: Data, matrix: np.ndarray, scales: np.ndarray) -> Predictor:
    """Fits under each multiple of `matrix`: ridge regression in the coordinates that make it the identity."""
    centred, x_means, y_means = _centred(train)
    mixing = np.linalg.inv(np.linalg.cholesky(matrix)).T
    design = (mixing[train.task, :, None] * centred.x[:, None]).reshape(len(train.y), -1)
    ridge = Ridge(scales, fit_intercept=False).fit(design, np.tile(centred.y[:, None], len(scales)))
    weights = mixing @ ridge.coef_.reshape(len(scales), len(matrix), -1)
    return lambda test: ((test.x - x_means[test.task]) * weights[:, test.task]).sum(2).T + y_means[test.task]


def cross_validated(shape: Callable[[np.ndarray], np.ndarray], train: Data) -> Predictor:
    """`shape` makes the matrix from the unregularized weights of all the training data."""
    matrix, errors = shape(_least_squares(_centred(train)[0])), 0
    for kept, held in StratifiedKFold(FOLDS).split(train.x, train.task):
        errors += np.square(_path(train.rows(kept), matrix, SCALES)(train.rows(held)) - train.y[held, None]).sum(0)
    predict = _path(train, matrix, SCALES[[np.argmin(errors)]])
    return lambda test: predict(test)[:, 0]


def ours(method: str, train: Data) -> Predictor:
    reg = multi_task(train)
    reg.fit((train.x, train.task, train.y), method=method)
    return lambda test: reg(torch.from_numpy(test.x), torch.from_numpy(test.task)).detach().numpy()


PAPERS = {
    "Unregularized": unregularized,
    "DiagCV": partial(cross_validated, lambda weights: np.eye(len(weights))),
    "UniformCV": partial(cross_validated, lambda weights: 1 + 1e-5 * np.eye(len(weights))),
    "PluginCV": partial(cross_validated, lambda weights: weights.shape[1] * np.linalg.inv(weights @ weights.T)),
}


def mhc(data: Path, tasks: int, features: int, sizes: list[int], methods: list[str], splits: int) -> Report:
    """`sizes` count the training examples of all tasks together. All other examples are the test set."""
    everything, report = peptides(data, tasks, features), Report()
    estimators = PAPERS | {f"torchreg {method}": partial(ours, method) for method in methods}
    records = []
    for seed in range(splits):
        shuffled = everything.rows(np.random.default_rng(seed).permutation(len(everything.y)))
        rank = pd.Series(shuffled.task).groupby(shuffled.task).cumcount().to_numpy()
        for n in sizes:
            train, test = shuffled.rows(rank < n // tasks), shuffled.rows(rank >= n // tasks)
            for name, estimator in estimators.items():
                started = time.process_time()
                predict = estimator(train)
                seconds = time.process_time() - started
                risk = pd.Series((predict(test) - test.y) ** 2 / 2).groupby(test.task).mean().sum()
                records.append({"n": n, "estimator": name, "risk": risk, "seconds": seconds})
    grouped = pd.DataFrame(records).groupby(["n", "estimator"], sort=False)
    risks, errors = grouped.risk.mean().unstack(sort=False), grouped.risk.sem().unstack(sort=False)
    report.tables = {
        "Test risk: half the squared error of ln IC50, summed over tasks": risks,
        "Standard errors": errors,
        "Over the best of the paper's four": risks.div(risks[list(PAPERS)].min(axis=1), axis=0),
        "Median CPU seconds": grouped.seconds.median().unstack(sort=False),
    }
    axes = report.axes[0]
    if len(sizes) == 1:
        risks.iloc[0].plot.barh(ax=axes, xerr=errors.iloc[0], xlabel="test risk", ylabel="")
    else:
        lines(axes, risks, errors, ylabel="test risk", ylim=(0.98 * risks.min().min(), 1.1 * risks.DiagCV.max()))
    axes.set_title(f"MHC-I: {tasks} tasks, {features} features, {splits} splits")
    return report
