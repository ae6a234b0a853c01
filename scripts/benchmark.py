"""Time torchreg beside its peers and print two Markdown tables: every case, and a summary of the real ones.

Peers that are not installed are left out: pip install glum fastridge bbai himalaya laplace-torch; mgcv needs R.
"""

import argparse
import multiprocessing
import pkgutil
import re
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import benchmarks
import torch
from benchmarks.harness import HEADER, SUMMARY_HEADER, Case, Options, Ratios, ratios, run, summary_row, table_row


def cases_of(module: str, options: Options) -> dict[str, Case]:
    listed = getattr(import_module(f"benchmarks.{module}"), "cases", lambda _: ())
    return {case.name: case for case in listed(options)}


def report(module: str, name: str, options: Options, verbose: bool) -> Ratios | None:
    contest = cases_of(module, options)[name].build()
    records = run(contest, options)
    print(table_row(name, contest, records), flush=True)
    for contender, record in records.items() if verbose else ():
        print(f"  {contender}: {record.seconds:.3g} s, test loss {record.loss:.5g}", file=sys.stderr)
    return ratios(contest, records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over 'module: case name'")
    parser.add_argument("--sizes", nargs="+", default=["small", "usual"], choices=["small", "usual", "large"])
    parser.add_argument("--data", type=Path, help="a folder with the real data sets; without it they are left out")
    parser.add_argument("--real", action="store_true", help="run only the real cases, which make the summary")
    parser.add_argument("--alone", action="store_true", help="time only torchreg, as when comparing two versions of it")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="each contender gets its best")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every peer, not only the fastest")
    arguments = parser.parse_args()
    options = Options(arguments.data, arguments.device, arguments.seed, tuple(arguments.threads), arguments.alone)
    jobs: dict[str, list[Ratios]] = defaultdict(list)

    print(HEADER, flush=True)
    # A process for each case, because bbai leaves a helper behind that keeps one core busy.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "pandas", "sklearn.linear_model"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for module in pkgutil.iter_modules(benchmarks.__path__):
            for name, case in cases_of(module.name, options).items():
                wanted = case.size in arguments.sizes and (case.job or not arguments.real)
                if wanted and re.search(arguments.pattern, f"{module.name}: {name}"):
                    found = pool.submit(report, module.name, name, options, arguments.verbose).result()
                    if case.job and found:
                        jobs[case.job].append(found)
    if jobs:
        print("", SUMMARY_HEADER, *(summary_row(job, cases) for job, cases in jobs.items()), sep="\n")


if __name__ == "__main__":
    main()
