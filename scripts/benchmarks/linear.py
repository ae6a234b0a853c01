"""One strength on linear and generalized linear models."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV

from .datasets import SINGLE_TASK, SOURCES, Data, load, split, synthetic
from .glm import fitted, logistic_cv, module_loss, untuned, wrap
from .harness import Case, Contender, Contest, Options

JOBS = {"ridge": "ridge regression", "logistic": "two classes", "poisson": "counts"}
SHAPES = {
    "ridge": {"small": [(350, 25)], "usual": [(20_000, 300), (600, 9000)], "large": [(200_000, 300), (1800, 30_000)]},
    "logistic": {"small": [(350, 25)], "usual": [(20_000, 300), (400, 4000)], "large": [(200_000, 300)]},
    "poisson": {"small": [(350, 25)], "usual": [(15_000, 180)], "large": [(150_000, 180)]},
    "softmax": {"small": [(450, 18)], "usual": [(9000, 120)], "large": [(90_000, 120)]},
}


def _optional(module: str, name: str, **options: Any) -> Callable[[], Any]:
    return lambda: getattr(import_module(module), name)(**options)


def peers(train: Data, test: Data) -> dict[str, Contender]:
    n, d = train.x.shape
    # Settings that cannot win at a shape are left out, since they would take most of the run.
    modest = n * d * min(n, d) * train.outputs**2 < 2e9 and d < n
    makers: dict[str, Callable[[], Any]] = {}
    if train.kind == "ridge":
        for mode in ("svd", "eigen") if n * d < 1e7 else ("auto",):
            makers[f"RidgeCV {mode}"] = partial(RidgeCV, np.logspace(-3, 6, 10), gcv_mode=mode)
        if d < n or n * d < 1e7:
            makers["fastridge"] = _optional("fastridge", "RidgeEM")
    if train.kind in ("logistic", "softmax"):
        for solver in ("lbfgs", "newton-cholesky") if modest else ("lbfgs",):
            makers[f"LogisticRegressionCV {solver}"] = partial(logistic_cv, solver)
        if modest and n * d * train.outputs**2 < 1e6:
            makers["bbai"] = _optional("bbai.glm", "LogisticRegression")
    if train.kind == "poisson" or (train.kind == "logistic" and modest):
        family = "poisson" if train.kind == "poisson" else "binomial"
        grid = np.logspace(4, -2, 10) / n
        makers["glum"] = _optional("glum", "GeneralizedLinearRegressorCV", family=family, l1_ratio=0, alphas=grid, cv=5)
    return {name: fitted(make, train, test) for name, make in makers.items()}


def tuned_and_fixed(train: Data, test: Data, options: Options, data: Any = None, **settings: Any) -> list[Contender]:
    """Our tuned fit, and one fit at the strength that it found."""
    found = {}
    data = (train.x, train.y) if data is None else data

    def tuned() -> Callable[[], float]:
        reg = wrap(train, options.device, **settings)
        found["strength"] = reg.fit(data).strength
        return partial(module_loss, reg, test)

    def fixed() -> Callable[[], float]:
        reg = wrap(train, options.device, **settings, **found)
        reg.fit(data, method="fixed")
        return partial(module_loss, reg, test)

    return [tuned, fixed]


def contest(make: Callable[[], tuple[Data, Data]], options: Options) -> Contest:
    train, test = make()
    tuned, fixed = tuned_and_fixed(train, test, options)
    return Contest(tuned, peers(train, test), fixed, untuned=untuned(train, test))


def cases(options: Options) -> Iterator[Case]:
    for name in SINGLE_TASK if options.data else ():

        def real(name: str = name) -> tuple[Data, Data]:
            return split(load(options.data, name), options.seed, 0.7)

        if job := JOBS.get(SOURCES[name].kind):
            yield Case(name, "usual", partial(contest, real, options), job)
    for kind, sizes in SHAPES.items():
        for size, shapes in sizes.items():
            for n, d in shapes:
                make = partial(synthetic, kind, n, d, options.seed, test=2000 if d > n else 5000)
                yield Case(f"{kind} {n:,} x {d:,}", size, partial(contest, make, options))
    probe = partial(synthetic, "softmax", 10_000, 512, options.seed, classes=100)
    yield Case("probe 10,000 x 512, 100 classes", "large", partial(contest, probe, options))
