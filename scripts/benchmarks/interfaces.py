"""The other ways in and kinds of input: loaders, streams, sparse matrices, the training script, the general path."""

import contextlib
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from scipy.optimize import least_squares
from sklearn.model_selection import KFold
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchreg

from .datasets import Data, synthetic
from .glm import estimator_loss, fitted, logistic_cv, loss_on, module_loss, wrap
from .harness import Case, Contest, Options, SelfTimed
from .linear import tuned_and_fixed

SHAPES = {"small": (400, 20), "usual": (12_000, 150), "large": (120_000, 150)}
SPARSE_SHAPES = {"small": (2000, 10_000), "usual": (20_000, 100_000)}
STREAM_ROWS = {"usual": 200_000, "large": 2_000_000}
CURVE_ROWS = {"small": 200, "usual": 2000, "large": 20_000}


def loader_contest(n: int, d: int, options: Options) -> Contest:
    train, test = synthetic("logistic", n, d, options.seed)
    loader = DataLoader(TensorDataset(torch.tensor(train.x), torch.tensor(train.y)), 128, shuffle=True)

    def tensors_and_a_pass() -> Callable[[], float]:
        for _ in loader:
            pass
        return tuned_and_fixed(train, test, options)[0]()

    tuned, fixed = tuned_and_fixed(train, test, options, loader)
    peers = {"LogisticRegressionCV lbfgs": fitted(partial(logistic_cv, "lbfgs"), train, test)}
    return Contest(tuned, peers, fixed, {"tensors and one pass": tensors_and_a_pass})


def script_contest(n: int, d: int, options: Options) -> Contest:
    """Both sides are told the separator, read the file and standardise it. Starting Python is not counted."""
    import train as script

    data = synthetic("logistic", n, d, options.seed, test=n // 3)
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "table.csv"
    table = pd.DataFrame(np.concatenate([part.x for part in data])).assign(y=np.concatenate([part.y for part in data]))
    table.to_csv(path, index=False, float_format="%.5g")
    config, found = path.with_suffix(".toml"), {}

    def ours(method: str) -> Callable[[], float]:
        known = f"strength = {found['strength']}" if method == "fixed" else ""
        config.write_text(f'[data]\nseparator = ","\n[fit]\nmethod = "{method}"\n{known}')
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            script.main([str(config), "--csv", str(path), "--target", "y", "--out", tempfile.mkdtemp(dir=folder.name)])
        found["strength"] = float(printed.getvalue().partition("strength")[2].split()[0])
        return lambda: float(printed.getvalue().partition("test loss")[2].split()[0])

    def peer() -> Callable[[], float]:
        values = pd.read_csv(path).to_numpy()[torch.randperm(len(table), generator=torch.manual_seed(0))]
        x, tested = values[:, :-1], round(len(table) / 4)
        whole = Data("logistic", (x - x[tested:].mean(0)) / x[tested:].std(0), values[:, -1])
        estimator = logistic_cv("lbfgs").fit(whole.x[tested:], whole.y[tested:])
        return partial(estimator_loss, estimator, whole.rows(slice(tested)))

    return Contest(partial(ours, "auto"), {"read_csv, LogisticRegressionCV lbfgs": peer}, partial(ours, "fixed"))


class Stream(IterableDataset):
    """Float32 batches made on the fly, so the whole set is never in memory."""

    def __init__(self, rows: int, seed: int) -> None:
        self.rows, self.seed = rows, seed

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator().manual_seed(self.seed)
        for _ in range(self.rows // 2000):
            x = torch.randn(2000, 100, generator=generator)
            yield x, torch.bernoulli((x @ torch.linspace(-0.3, 0.3, 100)).sigmoid(), generator=generator)


def stream_contest(rows: int, options: Options) -> Contest:
    test = Data("logistic", *(part.numpy() for part in next(iter(Stream(2000, options.seed + 1)))))
    tuned, fixed = tuned_and_fixed(test, test, options, DataLoader(Stream(rows, options.seed), batch_size=None))
    return Contest(tuned, {}, fixed)


def sparse_contest(n: int, d: int, options: Options) -> Contest:
    """100 entries a row, in columns whose frequencies fall as those of words do."""
    rng = np.random.default_rng(options.seed)
    rows, frequency = n + 3000, 1 / (np.arange(d) + 50)
    where = np.repeat(np.arange(rows), 100), rng.choice(d, 100 * rows, p=frequency / frequency.sum())
    x = scipy.sparse.csr_array((np.full(100 * rows, 0.1), where), shape=(rows, d))
    data = Data("logistic", x, (x @ rng.normal(0, 3, d) + rng.logistic(size=rows) > 0).astype(float))
    train, test = data.rows(slice(n)), data.rows(slice(n, None))
    found = {}

    def fit(method: str) -> Callable[[], float]:
        reg = wrap(train, options.device, **found)
        found["strength"] = reg.fit((train.x, train.y), method=method).strength
        return lambda: loss_on(test, test.x @ reg.model.weight.numpy(force=True).T + reg.model.bias.item())

    peers = {"LogisticRegressionCV lbfgs": fitted(partial(logistic_cv, "lbfgs"), train, test)}
    return Contest(partial(fit, "auto"), peers, partial(fit, "fixed"))


def curve_contest(n: int, options: Options) -> Contest:
    """y = softplus(x . w + b), which is not affine, against SciPy's least squares over 7 strengths and 5 folds."""
    train, test = (part._replace(y=np.logaddexp(0, part.y)) for part in synthetic("ridge", n, 30, options.seed))
    found = {}

    def fit(method: str) -> Callable[[], float]:
        model = nn.Sequential(nn.Linear(30, 1), nn.Softplus()).to(options.device, torch.float64)
        reg = torchreg.Regularized(model, nn.MSELoss(), **found)
        found["strength"] = reg.fit((train.x, train.y), method=method).strength
        return partial(module_loss, reg, test)

    def predict(w: np.ndarray, data: Data) -> np.ndarray:
        return np.logaddexp(0, data.x @ w[1:] + w[0])

    def solve(data: Data, strength: float) -> np.ndarray:
        x, prior = np.c_[np.ones(len(data.y)), data.x], np.eye(31)[1:] * np.sqrt(strength / 2)
        return least_squares(
            lambda w: np.r_[predict(w, data) - data.y, prior @ w],
            np.zeros(31),
            lambda w: np.r_[x / (1 + np.exp(-x @ w))[:, None], prior],
            method="lm",
        ).x

    def peer() -> Callable[[], float]:
        folds = [(train.rows(kept), train.rows(held)) for kept, held in KFold(5).split(train.x)]
        best = min(
            np.logspace(-1, 3, 7),
            key=lambda at: sum(loss_on(held, predict(solve(kept, at), held)) for kept, held in folds),
        )
        return partial(loss_on, test, predict(solve(train, best), test))

    return Contest(partial(fit, "auto"), {"SciPy least_squares, 5-fold grid": peer}, partial(fit, "fixed"))


def import_contest() -> Contest:
    program = "import time, torch; start = time.perf_counter(); import torchreg; print(time.perf_counter() - start)"
    return Contest(lambda: SelfTimed(float(subprocess.check_output([sys.executable, "-c", program])), lambda: np.nan))


def cases(options: Options) -> Iterator[Case]:
    yield Case("import torchreg, after torch", "small", import_contest)
    for size, (n, d) in SHAPES.items():
        yield Case(f"logistic {n:,} x {d}, DataLoader", size, partial(loader_contest, n, d, options))
        yield Case(f"logistic {n:,} x {d}, train.py", size, partial(script_contest, n, d, options))
    for size, rows in STREAM_ROWS.items():
        yield Case(f"logistic {rows:,} x 100, streamed", size, partial(stream_contest, rows, options))
    for size, (n, d) in SPARSE_SHAPES.items():
        yield Case(f"logistic {n:,} x {d:,}, sparse", size, partial(sparse_contest, n, d, options))
    for size, n in CURVE_ROWS.items():
        yield Case(f"softplus regression {n:,} x 30, general path", size, partial(curve_contest, n, options))
