"""Fit random awkward problems, and compare each chosen score with its minimum over a fine grid of strengths."""

import argparse
import math
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from benchmarks.datasets import Data
from benchmarks.glm import LOSSES, wrap
from tqdm import tqdm

import torchreg
from torchreg.curvature.choose import choose_form
from torchreg.data.examples import Examples
from torchreg.problem.build import head_problem
from torchreg.problem.head import find_head
from torchreg.problem.links import IDENTITY
from torchreg.tuning.check import one_step_holds
from torchreg.tuning.estimators import LeaveOneOut
from torchreg.tuning.start import starting_point

GRID = np.arange(16, -12.01, -0.5)  # log factors on the chosen strength
LIMIT = 2**31


class Row(NamedTuple):
    excess: float
    seconds: float
    description: str


def draw(seed: int) -> tuple[Data, str]:
    rng = np.random.default_rng(seed)
    kind = rng.choice(list(LOSSES), p=[0.4, 0.35, 0.15, 0.1])
    n, d = (round(math.exp(rng.uniform(math.log(low), math.log(high)))) for low, high in ((3, 2000), (1, 500)))
    condition, tails, dtype = 10 ** rng.uniform(0, 10), rng.random() < 0.3, rng.choice(["float32", "float64"])
    x = (rng.standard_t(2.5, (n, d)) if tails else rng.standard_normal((n, d))) * np.geomspace(1, condition**-0.5, d)
    if rng.random() < 0.5:
        x = x @ np.linalg.qr(rng.standard_normal((d, d)))[0]
    f = x @ (rng.standard_normal((d, 3)) / x.std(0)[:, None] ** rng.integers(2))
    f = f / f.std() * rng.choice([0, 0.5, 2, 8]) - rng.choice([0, 2.5]) * np.arange(1, 4)
    y = {
        "ridge": lambda: f[:, 0] + (rng.standard_t(2.5, n) if tails else rng.standard_normal(n)),
        "logistic": lambda: np.r_[0, 1, (f[:, 0] + rng.logistic(size=n) > 0)[2:]],
        "poisson": lambda: np.r_[1, rng.poisson(np.exp(np.clip(f[1:, 0] / 2, -5, 5)))],
        "softmax": lambda: np.r_[0, 1, 2, (f + rng.gumbel(size=f.shape)).argmax(1)[3:]],
    }[kind]()
    description = f"seed {seed}: {kind} {n} x {d}, {dtype}, condition {condition:.0e}{', heavy tails' * tails}"
    return Data(str(kind), (x * 10 ** rng.uniform(-3, 3)).astype(dtype), y), description


@torch.no_grad()
def excess_over_grid(reg: torchreg.Regularized, data: Data, result: torchreg.Result) -> float:
    """Relative to the lowest one-step score that real refits confirm; Poisson is measured as a deviance."""
    penalties = reg.penalties
    examples = Examples((data.x, data.y), penalties.layout)
    head = find_head(penalties.layout, examples.sample, IDENTITY)
    start = starting_point(head_problem(head, reg.loss, examples, penalties.mask(), LIMIT))
    chosen = result.strength.double()
    form = choose_form(start, penalties.term([chosen]), LIMIT)
    estimator, trial, lowest = LeaveOneOut(start, penalties, form), None, math.inf
    saturated = float(np.mean(data.y - data.y * np.log(np.maximum(data.y, 1)))) if data.kind == "poisson" else 0
    for position in GRID:
        trial = estimator([chosen * math.exp(position)], trial)
        if position == 0:
            own = trial.risk
        if trial.risk < lowest and (position >= 0 or one_step_holds(trial, estimator)):
            lowest = trial.risk
        if position < 0 and trial.risk - saturated > 20 * (lowest - saturated):
            break
    return (own - saturated) / (lowest - saturated) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows, failures, statuses = [], [], Counter[str]()
    for seed in tqdm(range(arguments.first_seed, arguments.first_seed + arguments.problems), disable=None):
        data, description = draw(seed)
        reg, started = wrap(data), time.process_time()
        try:
            result = reg.fit((data.x, data.y))
            seconds = time.process_time() - started
            numbers = [result.risk, result.risk_error, float(result.strength), *(result.terms or ())]
            if not np.isfinite(numbers).all() or not reg.model.weight.isfinite().all():
                raise ArithmeticError(f"not finite: {numbers}")
            statuses[result.status.value] += 1
            description += f"; {result.status.value}, {result.score}"
            rows.append(Row(excess_over_grid(reg, data, result), seconds, description))
        except Exception as error:
            failures.append(f"{description}: {error!r}")
    within = sum(row.excess <= 0.01 for row in rows)
    print(f"{len(failures)} crashes or NaNs; within 1% of the minimum: {within} of {arguments.problems}")
    print(dict(statuses), *failures, sep="\n")
    print("Worst scores:", *(f"{row.excess:+.1%} {row.description}" for row in sorted(rows)[:-21:-1]), sep="\n  ")
    slowest = sorted(rows, key=lambda row: -row.seconds)[:3]
    print("Slowest:", *(f"{row.seconds:.1f} s {row.description}" for row in slowest), sep="\n  ")


if __name__ == "__main__":
    main()
