"""Test loss and cost of a learned weight decay, as ratios to a 7-point sweep. Prints Markdown."""

import argparse
import json
import math
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from benchmarks.decay_jobs import JOBS, SET_ASIDE, Job
from scipy.stats import gmean
from torch import nn

import torchreg

GRID = np.geomspace(0.2, 25, 7).tolist()  # of the total shrinkage, the sum of rate * decay over a run's steps
MOMENTUM = 0.9
USUAL_ADAMW, USUAL_SGD = 0.01, 5e-4
BASELINES, OURS = ("sweep", "default", "constant"), ("attach", "update", "fit")

Figures = dict[str, Any]


def train(job: Job, model: nn.Module, loader: Any, way: str, shrinkage: float = 0.0, **options: Any) -> Any:
    """Warm-up, a cosine schedule and clipping. Returns torchreg's result, if it took part."""
    steps = job.epochs * len(loader)
    factors = [
        min(1, (step + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)
    ]
    decay = shrinkage / (job.rate * sum(factors)) * (1 - MOMENTUM if job.sgd else 1)
    if way in ("default", "attach"):
        decay = USUAL_SGD if job.sgd else USUAL_ADAMW
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = [
        {"params": [p for name, p in trained.items() if ("bias" in name) == bias], "weight_decay": decay * (not bias)}
        for bias in (False, True)
    ]
    optimizer = torch.optim.SGD(groups, job.rate, MOMENTUM) if job.sgd else torch.optim.AdamW(groups, job.rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[min(step, steps - 1)])
    reg = torchreg.Regularized(model, job.loss, **options) if way in OURS else None
    if way == "attach":
        loader = reg.attach(optimizer, loader, epochs=job.epochs)
    model.train()
    for _ in range(job.epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = job.mean_loss(model, batch)
            (loss + reg.penalty() if way == "update" else loss).backward()
            nn.utils.clip_grad_norm_(trained.values(), 1.0 if job.loss is None else 5.0)
            optimizer.step()
            schedule.step()
        if way == "update":
            reg.update(loader, optimizer=optimizer)
    return reg and reg.result


@torch.no_grad()
def score(job: Job, model: nn.Module, loader: Iterable[Any]) -> float:
    model.eval()
    sizes = [1] if job.whole else [len(rows) for rows in loader.batch_sampler]
    return float(np.average([float(job.mean_loss(model, batch)) for batch in loader], weights=sizes))


def run(job: Job, seed: int, way: str, shrinkage: float = 0.0, rows: int | None = None, **options: Any) -> Figures:
    torch.manual_seed(seed)
    model, loader = job.model(), job.loader(0, rows or job.n)
    started = time.process_time()
    if job.loss is None and way in ("update", "fit"):  # a penalty on pretrained weights needs them as its centre
        options = {"regularizer": torchreg.L2(center=model)} | options
    if way == "fit":
        result = torchreg.Regularized(model, job.loss, **options).fit(loader)
    else:
        result = train(job, model, loader, way, shrinkage, **options)
    figures = {"seconds": time.process_time() - started, "test": score(job, model, job.loader(job.n, None, False))}
    if rows:
        figures["validation"] = score(job, model, job.loader(rows, job.n, False))
    return figures | ({"risk": result.risk, "risk_error": result.risk_error} if result else {})


def sweep(job: Job, seed: int) -> Figures:
    """On a validation split of a fifth, and then refitted on all the rows."""
    tries = [run(job, seed, "constant", shrinkage, round(0.8 * job.n)) for shrinkage in GRID]
    best = GRID[int(np.nanargmin([figures["validation"] for figures in tries]))]
    refit = run(job, seed, "constant", best)
    return refit | {"seconds": sum(each["seconds"] for each in [*tries, refit]), "shrinkage": best, "tries": tries}


def measure(name: str, seed: int, ways: Iterable[str], data: Path, cache: Path, again: Iterable[str]) -> Figures:
    torch.manual_seed(seed)
    job, found = JOBS[name](data), {}
    special: dict[str, Callable[[], Figures]] = {
        "sweep": lambda: sweep(job, seed),
        "constant": lambda: run(job, seed, "constant", 3.0),
    }
    for way in ways:
        file = cache / f"{re.sub(r'[^A-Za-z]+', '_', name)}-{seed}-{way}.json"
        if way in again or not file.exists():
            file.write_text(json.dumps(special[way]() if way in special else run(job, seed, way)))
        found[way] = json.loads(file.read_text())
    return found


def ratios(found: Figures) -> dict[str, float]:
    row = {way: figures["test"] / found["sweep"]["test"] for way, figures in found.items() if way != "sweep"}
    for way in (way for way in OURS if way in found):
        row[f"{way}, in runs"] = found[way]["seconds"] / found["default"]["seconds"]
        row[f"{way}, risk / test"] = found[way]["risk"] / found[way]["test"]
    return row


def is_honest(figures: Figures) -> bool:
    risk, test = figures["risk"], figures["test"]
    return 0.8 <= risk / test <= 1.25 or abs(risk - test) <= 3 * figures["risk_error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the jobs' names")
    parser.add_argument("--data", type=Path, required=True, help="a folder with the real data sets")
    parser.add_argument("--cache", type=Path, default=Path("runs/decay"), help="where finished runs are kept")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--ways", nargs="*", choices=OURS, default=OURS)
    parser.add_argument("--again", nargs="*", choices=BASELINES + OURS, default=(), help="run these though cached")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # else decayed weights slow the sweep down
    torch.optim.AdamW([torch.zeros(1)])  # pays for PyTorch's lazy imports

    runs, rows, ways = [], {}, (*BASELINES, *arguments.ways)
    for name in filter(re.compile(arguments.pattern).search, JOBS):
        found = [
            measure(name, seed, ways, arguments.data, arguments.cache, arguments.again) for seed in arguments.seeds
        ]
        rows[name] = pd.DataFrame(map(ratios, found)).apply(gmean)
        runs += found
        if len(rows) == 1:
            print("| Job |", " | ".join(rows[name].index), "|\n|---|" + "--:|" * len(rows[name]))
        print_row(name + " (set aside)" * (name in SET_ASIDE), rows[name])
    table = pd.DataFrame(rows).T
    for label, part in table.groupby(table.index.isin(SET_ASIDE)):
        print_row(f"geometric mean, {'set aside' if label else 'development'}", part.apply(gmean))
    for way in arguments.ways:
        honest = sum(is_honest(found[way]) for found in runs)
        print(f"\n{way}: risk within 0.8 to 1.25 of the test loss, or three errors, in {honest} of {len(runs)} runs")


def print_row(name: str, row: pd.Series) -> None:
    print(f"| {name} |", " | ".join(f"{ratio:.3f}" for ratio in row), "|", flush=True)


if __name__ == "__main__":
    main()
