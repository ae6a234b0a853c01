"""The hybrid on real text, beside the two classifiers that it joins."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from benchmarks.datasets import Data, load
from benchmarks.glm import estimator_loss, logistic_cv, loss_on, module_loss
from benchmarks.hybrid import folds_for, hybrid, tuned_naive_bayes

import torchreg

from .report import Report, lines

BASELINES = ["naive Bayes", "logistic regression"]


def _hybrid_loss(train: Data, test: Data, **more: Any) -> float:
    reg = hybrid(train, torch.device("cpu"), **more)
    reg.fit((train.x, train.y))
    return module_loss(reg, test)


def newsgroups(
    data: Path, sizes: list[int], splits: list[int], test_rows: int, unlabeled_rows: int, unlabeled_up_to: int
) -> Report:
    """`splits` has a count for each size. The unlabeled inputs are neither training nor test rows."""
    everything, report, records = load(data.parent, data.name.removesuffix(".csv.gz")), Report(2), []
    for n, count in zip(sizes, splits, strict=True):
        for seed in range(count):
            shuffled = everything.rows(np.random.default_rng(seed).permutation(len(everything.y)))
            train, test = shuffled.rows(slice(n)), shuffled.rows(slice(-test_rows, None))
            logistic = logistic_cv("lbfgs", np.logspace(-2, 3, 21), cv=folds_for(train), max_iter=1000)
            record = {
                "n": n,
                "naive Bayes": loss_on(test, tuned_naive_bayes(train).predict_log_proba(test.x)),
                "logistic regression": estimator_loss(logistic.fit(train.x, train.y), test),
                "hybrid": _hybrid_loss(train, test),
            }
            if n <= unlabeled_up_to:
                inputs = shuffled.x[n:-test_rows][:unlabeled_rows]
                record["with unlabeled"] = _hybrid_loss(train, test, unlabeled=torchreg.Generative(unlabeled=inputs))
            records.append(record)
    grouped = pd.DataFrame(records).groupby("n")
    losses = grouped.mean()
    ratios = losses.div(losses[BASELINES].min(axis=1), axis=0)
    report.tables = {"Test log loss": losses, "Standard errors": grouped.sem(), "Over the better baseline": ratios}
    lines(report.axes[0], losses, grouped.sem(), ylabel="test log loss", title="Newsgroups: 4 classes, 100 words")
    lines(report.axes[1], ratios, ylabel="test log loss over the better baseline's")
    return report
