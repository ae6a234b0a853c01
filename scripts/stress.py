"""Fit random awkward problems with the defaults, and compare test losses with real 10-fold cross-validation's."""

import argparse
import math
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from awkward.judge import cross_validated, loss_terms
from awkward.problems import Case, draw, kind_of
from benchmarks.glm import LOSSES
from joblib import Memory
from scipy.special import xlogy
from torch import nn
from tqdm import tqdm

import torchreg

DRAWS = 6  # of folds, for cross-validation's own spread
CUSTOM = {
    "gaussian": lambda f, y: (f[:, 1] + (y.reshape(-1) - f[:, 0]).square() * (-f[:, 1]).exp()) / 2,
    "robust": lambda f, y: (1 + (f.reshape(-1) - y.reshape(-1)).square()).sqrt() - 1,
}


def tuned(case: Case, seed: int) -> tuple[torchreg.Result, float]:
    """The result of a default fit, and its test loss. Half of the models are float32."""
    torch.manual_seed(seed)
    d, dtype = case.x.shape[1], torch.float32 if seed % 2 else torch.float64
    hidden = [nn.Linear(d, case.hidden), nn.Tanh(), nn.Linear(case.hidden, 1)] if case.hidden else []
    model = (nn.Sequential(*hidden) if hidden else nn.Linear(d, case.outputs)).to(dtype)
    x, loss = torch.tensor(case.x, dtype=dtype), CUSTOM.get(case.loss) or LOSSES[case.loss]()
    result = torchreg.Regularized(model, loss, torchreg.L2(per=case.per)).fit((x[: case.n], case.y[: case.n]))
    outputs = model(x[case.n :]).detach().double().numpy()
    return result, float(loss_terms(case.loss, outputs[None], case.y[case.n :])[0].mean())


def ratio(case: Case, loss: float, other: float) -> float:
    """On a scale that starts at 0: Poisson losses as deviances, and Gaussian ones as standard deviations."""
    if case.loss == "gaussian":
        return math.exp(min(loss - other, 100))
    y = case.y[case.n :]
    least = float(np.mean(y - xlogy(y, y))) if case.loss == "poisson" else 0
    return (loss - least) / (other - least)


def peer_loss(seed: int, folder: Path, fold_draw: int) -> float:
    return cross_validated(draw(seed, folder), fold_draw)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the real data sets")
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="*", help="only these, such as network or repeats")
    parser.add_argument("--cache", type=Path, help="a folder that keeps cross-validation's losses between runs")
    parser.add_argument("--output", type=Path, help="a CSV file for every problem's row")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    peer, rows, failures = Memory(arguments.cache, verbose=0).cache(peer_loss), [], []
    for seed in tqdm(range(arguments.first_seed, arguments.first_seed + arguments.problems), disable=None):
        kind = kind_of(seed).__name__
        if arguments.kinds and kind not in arguments.kinds:
            continue
        case, started = draw(seed, arguments.data), time.process_time()
        shape = f"{case.loss} {case.n} x {case.x.shape[1]}" + " per feature" * (case.per == "feature")
        try:
            result, loss = tuned(case, seed)
            if not np.isfinite([loss, result.risk, result.risk_error, *result.strength.reshape(-1)]).all():
                raise ArithmeticError(f"not finite: {result}")
        except Exception as error:
            failures.append(f"seed {seed}, {kind}, {shape}: {error!r}")
            continue
        seconds, first = time.process_time() - started, ratio(case, loss, peer(seed, arguments.data, 0))
        near = first <= 1.05 or any(loss <= peer(seed, arguments.data, other) for other in range(1, DRAWS))
        errors = (loss - result.risk) / max(result.risk_error, 1e-300) if case.n >= 100 else math.nan
        rows.append((seed, kind, shape, first, near, errors, seconds, result.status.value, result.score[:24]))
    columns = ["seed", "kind", "problem", "ratio", "near", "errors", "seconds", "status", "score"]
    table = pd.DataFrame(rows, columns=columns)
    if arguments.output:
        table.to_csv(arguments.output)
    report(table, failures)


def report(table: pd.DataFrame, failures: list[str]) -> None:
    print(f"{len(failures)} crashes or NaNs", *failures, sep="\n  ")
    summary = (
        pd.concat([table, table.assign(kind="all")])
        .groupby("kind")
        .agg(
            problems=("ratio", "size"),
            near=("near", "sum"),
            mean_ratio=("ratio", lambda ratios: np.exp(np.log(ratios).mean())),
            worst_ratio=("ratio", "max"),
            with_100_rows=("errors", "count"),
            within_3_errors=("errors", lambda errors: (errors.abs() <= 3).sum()),
            seconds=("seconds", "sum"),
        )
    )
    print(summary.to_string(float_format="{:.3f}".format))
    print("near: within 5% of cross-validation's test loss, or no worse than it is with another draw of folds")
    print("Worst test losses:", table.nlargest(5, "ratio").round(2).to_string(index=False), sep="\n")


if __name__ == "__main__":
    main()
