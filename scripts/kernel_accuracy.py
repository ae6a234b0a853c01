"""Test error of kernel machines and of scikit-learn's grid search, on random splits of real data."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from benchmarks.kernels import REAL, ROWS, contest, real
from scipy.stats import gmean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the real data sets")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--rows", type=int, default=ROWS, help="the most training rows")
    arguments = parser.parse_args()
    print("| Grid over | Data | torchreg | Grid | Ratio |\n|---|---|--:|--:|--:|")
    for peer, names in REAL.items():
        ratios = []
        for name in names:
            errors = []
            for seed in range(arguments.splits):
                race = contest(peer, partial(real, arguments.data, name, seed, arguments.rows))
                errors.append([contender()() for contender in (race.ours, *race.peers.values())])
            ours, grid = np.mean(errors, 0)
            ratios.append(ours / grid)
            print(f"| `{peer}` | {name} | {ours:.4f} | {grid:.4f} | {ratios[-1]:.3f} |", flush=True)
        print(f"| `{peer}` | geometric mean | | | {gmean(ratios):.3f} |")


if __name__ == "__main__":
    main()
