"""Grow each kind of job in steps of 25% and find its largest jumps in time and test loss, or check the memory limit."""

import argparse
import gc
import math
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from benchmarks.growth import AXES, Axis
from benchmarks.harness import memory_status, reset_peak

import torchreg

GROWTH = 1.25
LIMITS = (2**27, 2**31)
QUICK_SECONDS = 0.3  # a shorter fit is timed twice


def timed(axis: Axis, size: int) -> tuple[float, float, str]:
    job, seconds = axis.make(size), math.inf
    for _ in range(2):
        torch.manual_seed(0)
        reg, started = job.wrap(), time.process_time()
        result = reg.fit(job.train, progress=False)
        if (seconds := min(seconds, time.process_time() - started)) > QUICK_SECONDS:
            break
    return seconds, job.test_loss(reg), f"{result.path}, {result.curvature}, {re.sub(r'[0-9]+ ?', '', result.score)}"


def walk(name: str, verbose: bool) -> None:
    axis = AXES[name]
    steps = math.ceil(math.log(axis.last / axis.first, GROWTH))
    sizes = sorted({round(axis.first * GROWTH**step) for step in range(steps + 1)})
    timed(axis, sizes[0])  # pays for the imports
    seconds, losses, plans = zip(*(timed(axis, size) for size in sizes), strict=True)
    for row in zip(sizes, seconds, losses, plans, strict=True) if verbose else ():
        print("  {:>7,} {:8.3f} s  loss {:.4g}  {}".format(*row), file=sys.stderr)
    jumps, changes = np.abs(np.diff(np.log(seconds))), np.diff(np.log(losses))
    # The trend at a step is the median change over it and the two steps on each side.
    beyond = np.abs([change - np.median(changes[max(at - 2, 0) : at + 3]) for at, change in enumerate(changes)])
    cells = [f"{sizes[0]:,} to {sizes[-1]:,}", len(set(plans))]
    cells += [f"{math.exp(jumps.max()):.1f}x at {sizes[jumps.argmax() + 1]:,}"]
    cells += [f"{math.expm1(beyond.max()):.1%} at {sizes[beyond.argmax() + 1]:,}"]
    print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)


def memory(name: str, limit: int) -> str:
    axis = AXES[name]
    timed(axis, axis.first)
    job = axis.make(axis.large)
    reg, started = job.wrap(), time.process_time()
    gc.collect()
    before = reset_peak()
    try:
        result = reg.fit(job.train, memory_limit=limit, progress=False)
    except torchreg.MemoryLimitError:
        return f"refused in {time.process_time() - started:.2f} s"
    kept = 2 * result.strength.nbytes  # in the result and in the wrapper
    return f"{((memory_status('VmHWM') - before) * 2**20 - kept) / limit:.2f}"


def start() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the axes")
    parser.add_argument("--memory", action="store_true", help="the peak over the limit, at ten times a usual size")
    parser.add_argument("--verbose", action="store_true", help="print every step")
    arguments = parser.parse_args()
    names = [name for name in AXES if re.search(arguments.pattern, name)]
    with ProcessPoolExecutor(1, initializer=start, max_tasks_per_child=1) as pool:
        if arguments.memory:
            print("| Axis | Size | Peak over 128 MB | Peak over 2 GiB |\n|---|--:|--:|--:|")
            for name in names:
                cells = [pool.submit(memory, name, limit).result() for limit in LIMITS]
                print(f"| {name} | {AXES[name].large:,} | {' | '.join(cells)} |", flush=True)
        else:
            print("| Axis | Sizes | Plans | Largest jump in time | In test loss, beyond its trend |")
            print("|---|---|--:|--:|--:|")
            for name in names:
                pool.submit(walk, name, arguments.verbose).result()


if __name__ == "__main__":
    main()
