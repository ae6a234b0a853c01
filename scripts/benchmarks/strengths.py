"""Many strengths: groups of features beside mgcv and himalaya, and a strength per feature."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import torchreg

from .datasets import Data, synthetic
from .glm import loss_on
from .harness import Case, Contest, Options, SelfTimed
from .linear import tuned_and_fixed

GROUPED = {"small": (500, 40, 4), "usual": (5000, 400, 20), "large": (50_000, 400, 20)}  # rows, features, groups
PER_FEATURE = {"small": (400, 20), "usual": (20_000, 100), "large": (200_000, 100)}

MGCV = """
suppressMessages(library(mgcv))
given <- commandArgs(TRUE); n <- as.integer(given[2]); groups <- as.integer(given[3])
table <- matrix(readBin(given[1], "double", file.size(given[1]) / 8), n, byrow = TRUE)
y <- table[, 1]; X <- table[, -1]; member <- rep(1:groups, each = ncol(X) / groups)
penalties <- list(X = lapply(1:groups, function(group) diag(as.numeric(member == group))))
seconds <- system.time(fit <- bam(y ~ X, paraPen = penalties, method = "fREML"))[["elapsed"]]
cat(sprintf("%.17g", c(seconds, coef(fit))))
"""


def grouped(n: int, d: int, groups: int, seed: int) -> tuple[Data, Data]:
    """The groups' weights differ in size by two orders of magnitude."""
    rng = np.random.default_rng(seed)
    x = np.concatenate([part.x for part in synthetic("ridge", n, d, seed)])
    weights = rng.standard_normal(d) * np.repeat(np.geomspace(0.01, 1, groups), d // groups)
    data = Data("ridge", x, x @ weights / np.linalg.norm(weights) + rng.standard_normal(len(x)))
    return data.rows(slice(n)), data.rows(slice(n, None))


def mgcv(train: Data, test: Data, groups: int) -> SelfTimed:
    """`bam` is mgcv's fastest REML. R's start-up and the transfer of the data are not counted."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table"
        np.c_[train.y, train.x].tofile(path)
        command = ["Rscript", "-e", MGCV, str(path), str(len(train.y)), str(groups)]
        seconds, intercept, *weights = map(float, subprocess.check_output(command).split())
    return SelfTimed(seconds, lambda: loss_on(test, test.x @ weights + intercept))


def himalaya(train: Data, test: Data, groups: int) -> Callable[[], float]:
    """With 10 random draws of the strengths where its default is 100, which favours its time."""
    from himalaya.ridge import GroupRidgeCV

    settings = {"n_iter": 10, "alphas": np.logspace(-2, 4, 7), "progress_bar": False}
    member = np.repeat(np.arange(groups), train.x.shape[1] // groups)
    estimator = GroupRidgeCV(member, solver_params=settings, fit_intercept=True, random_state=0).fit(train.x, train.y)
    return lambda: loss_on(test, estimator.predict(test.x))


def group_contest(n: int, d: int, groups: int, options: Options) -> Contest:
    train, test = grouped(n, d, groups, options.seed)
    regularizer = torchreg.L2(per=np.repeat(np.arange(groups), d // groups))
    tuned, fixed = tuned_and_fixed(train, test, options, regularizer=regularizer)
    peers = {"mgcv": partial(mgcv, train, test, groups), "himalaya": partial(himalaya, train, test, groups)}
    return Contest(tuned, peers if n <= 5000 else {}, fixed)  # beyond, each peer takes many minutes


def feature_contest(n: int, d: int, options: Options) -> Contest:
    train, test = grouped(n, d, d, options.seed)
    train, test = (part._replace(kind="logistic", y=(part.y > 0).astype(float)) for part in (train, test))
    tuned, fixed = tuned_and_fixed(train, test, options, regularizer=torchreg.L2(per="feature"))
    return Contest(tuned, {}, fixed, {"one strength": tuned_and_fixed(train, test, options)[0]})


def cases(options: Options) -> Iterator[Case]:
    for size, (n, d, groups) in GROUPED.items():
        yield Case(f"ridge {n:,} x {d}, {groups} groups", size, partial(group_contest, n, d, groups, options))
    for size, (n, d) in PER_FEATURE.items():
        yield Case(f"logistic {n:,} x {d}, a strength per feature", size, partial(feature_contest, n, d, options))
