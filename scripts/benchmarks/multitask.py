"""Multi-task fits, beside one pooled model and one tuned model for each task."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy.special import logit
from sklearn.linear_model import RidgeCV

import torchreg
from torchreg.models import MultiTaskLinear

from .datasets import Data, load, split
from .glm import LOSSES, finely_tuned, logistic_cv, loss_on, module_loss
from .harness import Case, Contest, Options

SHAPES = {"small": (6, 12, 40), "usual": (120, 30, 60), "large": (1000, 99, 60)}  # tasks, features, rows per task


def multi_task(train: Data, device: torch.device | str = "cpu", **options: object) -> torchreg.Regularized:
    model = MultiTaskLinear(train.x.shape[1], int(train.task.max()) + 1, device=device, dtype=torch.float64)
    return torchreg.Regularized(model, LOSSES[train.kind](), torchreg.TaskAffinity(), **options)


def _predict(estimator: object, x: np.ndarray) -> np.ndarray:
    return x @ np.ravel(estimator.coef_) + estimator.intercept_


def pooled(train: Data, test: Data) -> Callable[[], float]:
    estimator = finely_tuned(train)
    return lambda: loss_on(test, _predict(estimator, test.x))


def independent(train: Data, test: Data) -> Callable[[], float]:
    """A task with too few of a class to cross-validate predicts its smoothed base rate."""
    outputs = np.empty(len(test.y))
    for task in np.unique(train.task):
        own, asked = train.rows(train.task == task), test.task == task
        rarer = int(min(own.y.sum(), (1 - own.y).sum()))
        if train.kind == "ridge":
            outputs[asked] = _predict(RidgeCV(np.logspace(-3, 5, 17)).fit(own.x, own.y), test.x[asked])
        elif rarer < 2:
            outputs[asked] = logit((own.y.sum() + 0.5) / (len(own.y) + 1))
        else:
            estimator = logistic_cv("newton-cholesky", cv=min(5, rarer)).fit(own.x, own.y)
            outputs[asked] = _predict(estimator, test.x[asked])
    return lambda: loss_on(test, outputs)


def related_tasks(tasks: int, d: int, rows: int, seed: int) -> tuple[Data, Data]:
    """Weights with a common part, two clusters and a small part of their own."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=d) + np.outer(rng.choice([-1, 1], tasks), rng.normal(size=d))
    weights = (weights + 0.3 * rng.normal(size=(tasks, d))) / np.sqrt(d)
    task = np.tile(np.arange(tasks), rows + 20)
    x = rng.standard_normal((len(task), d))
    data = Data("ridge", x, (x * weights[task]).sum(1) + rng.standard_normal(len(task)), task)
    return data.rows(slice(tasks * rows)), data.rows(slice(tasks * rows, None))


def contest(make: Callable[[], tuple[Data, Data]], options: Options) -> Contest:
    train, test = make()
    found = {}

    def fit(method: str) -> Callable[[], float]:
        reg = multi_task(train, options.device, **(found if method == "fixed" else {}))
        found["strength"] = reg.fit((train.x, train.task, train.y), method=method).strength_by_name
        return partial(module_loss, reg, test)

    peers = {"scikit-learn, a model per task": partial(independent, train, test)}
    return Contest(partial(fit, "auto"), peers, partial(fit, "fixed"))


def cases(options: Options) -> Iterator[Case]:
    for name in ("school", "landmine") if options.data else ():

        def real(name: str = name) -> tuple[Data, Data]:
            return split(load(options.data, name), options.seed)

        yield Case(f"multi-task {name}", "usual", partial(contest, real, options), "related tasks")
    for size, (tasks, d, rows) in SHAPES.items():
        make = partial(related_tasks, tasks, d, rows, options.seed)
        yield Case(f"multi-task {tasks:,} tasks x {d + 1} weights", size, partial(contest, make, options))
