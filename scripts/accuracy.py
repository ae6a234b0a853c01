"""Test loss of the defaults over that of scikit-learn's cross-validated fits, on random splits of real data."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from benchmarks.datasets import MULTI_TASK, SINGLE_TASK, Data, load, split
from benchmarks.glm import estimator_loss, finely_tuned, module_loss, wrap
from benchmarks.multitask import independent, multi_task, pooled
from scipy.stats import gmean

import torchreg

MOST_ROWS = 2000  # for training; with more, the strength hardly matters


def tuned_loss(train: Data, test: Data, per: str = "model") -> float:
    reg = wrap(train, regularizer=torchreg.L2(per=per))
    reg.fit((train.x, train.y))
    return module_loss(reg, test)


def sparse_problem(seed: int) -> Data:
    """Eight useful features of 100, with twice as much signal as noise."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((4000, 100))
    return Data("ridge", x, x[:, :8] @ rng.choice([-0.5, 0.5], 8) + rng.standard_normal(len(x)))


def single_task(folder: Path, splits: int) -> None:
    print("| Data | Training rows x features | One strength / scikit-learn | Per feature / one strength |")
    print("|---|---|--:|--:|")
    ratios = []
    for name in [*SINGLE_TASK, "8 useful features of 100"]:
        data, losses = load(folder, name) if name in SINGLE_TASK else None, []
        for seed in range(splits):
            train, test = split(data, seed, 0.7, MOST_ROWS) if data else split(sparse_problem(seed), seed, most=200)
            peer = estimator_loss(finely_tuned(train), test)
            losses.append([peer, tuned_loss(train, test), tuned_loss(train, test, "feature")])
        peer, one, each = np.mean(losses, 0)
        ratios += [one / peer] if data else []
        print(f"| {name} | {len(train.y)} x {train.x.shape[1]} | {one / peer:.3f} | {each / one:.3f} |", flush=True)
    print(f"| geometric mean of the real sets | | {gmean(ratios):.3f} | |\n")


def many_tasks(folder: Path, splits: int) -> None:
    print("| Data | Training share | TaskAffinity | One pooled model | A tuned model per task |\n|---|--:|--:|--:|--:|")
    for name in MULTI_TASK:
        data = load(folder, name)
        for share in (0.2, 0.5):
            losses = []
            for seed in range(splits):
                train, test = split(data, seed, share)
                reg = multi_task(train)
                reg.fit((train.x, train.task, train.y))
                losses.append([module_loss(reg, test), pooled(train, test)(), independent(train, test)()])
            print(f"| {name} | {share:.0%} |", *(f"{loss:.4g} |" for loss in np.mean(losses, 0)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the real data sets")
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    single_task(arguments.data, arguments.splits)
    many_tasks(arguments.data, arguments.splits)


if __name__ == "__main__":
    main()
