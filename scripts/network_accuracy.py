"""Test loss and time of torchreg on networks, as ratios to a 7-point weight-decay sweep. Prints Markdown."""

import argparse
import re
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import torch
from benchmarks.network_tasks import TASKS, Task
from benchmarks.networks import OURS, best_decay, marglik, one_run, sweep
from scipy.stats import gmean

ENOUGH_GAIN = 0.02


def measure(task: Task, epochs: int, device: torch.device, methods: dict) -> dict[tuple[str, str], float]:
    # On one CPU thread, the process's own time is not disturbed by other programs.
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    seconds, losses = {}, {}
    for name, method in {"sweep": sweep, "one run": one_run, **methods}.items():
        started = clock()
        losses[name] = task.score(method(task, epochs, device))
        seconds[name] = clock() - started
    ratios = {(name, "loss"): losses[name] / losses["sweep"] for name in methods}
    ratios |= {(name, "speed-up"): seconds["sweep"] / seconds[name] for name in methods}
    return ratios | {("two-line loop", "runs"): seconds["two-line loop"] / seconds["one run"]}


def run_length(tasks: list[Task], device: torch.device) -> int:
    epochs = 10
    while True:
        gains = []
        for task in tasks:
            decay = best_decay(task, epochs, device)
            short, long = (task.score(one_run(task, length, device, decay)) for length in (epochs, 2 * epochs))
            gains.append(long / short)
        if gmean(gains) > 1 - ENOUGH_GAIN:
            return epochs
        epochs *= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the tasks' names")
    parser.add_argument("--data", type=Path, required=True, help="a folder with the real data sets")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="three take about 5 minutes")
    parser.add_argument("--lengths", action="store_true", help="only find how long each task's runs must be")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # else decayed weights slow the sweep down
    warnings.simplefilter("ignore")

    rows = {}
    for name, (build, epochs) in TASKS.items():
        if not re.search(arguments.pattern, name):
            continue
        tasks = [build(arguments.data, seed) for seed in arguments.seeds]
        if arguments.lengths:
            print(f"{name}: {run_length(tasks, arguments.device)} epochs", flush=True)
            continue
        methods = OURS | ({"laplace-torch": marglik} if name.startswith("MLP") and find_spec("laplace") else {})
        if not rows:
            measure(tasks[0], 1, arguments.device, methods)  # pays for the imports
        ratios = pd.DataFrame([measure(task, epochs, arguments.device, methods) for task in tasks]).apply(gmean)
        if not rows:
            columns = ratios.index
            print("| Task |", " | ".join(map(" ".join, columns)), "|\n|---|" + "--:|" * len(columns))
        rows[name] = ratios.reindex(columns)
        print_row(name, rows[name])
    if mlps := [ratios for name, ratios in rows.items() if name.startswith("MLP")]:
        print_row("MLPs, geometric mean", pd.DataFrame(mlps).apply(gmean))


def print_row(name: str, ratios: pd.Series) -> None:
    print(f"| {name} |", " | ".join("" if pd.isna(ratio) else f"{ratio:.3f}" for ratio in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
