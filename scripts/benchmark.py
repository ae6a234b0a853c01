"""Time torchreg beside its peers and print a Markdown table.

Peers that are not installed are left out: pip install glum fastridge bbai himalaya laplace-torch; mgcv needs R.
"""

import argparse
import pkgutil
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import benchmarks
import torch
from benchmarks.harness import HEADER, Case, Options, run, table_row


def cases_of(module: str, options: Options) -> dict[str, Case]:
    listed = getattr(import_module(f"benchmarks.{module}"), "cases", lambda _: ())
    return {case.name: case for case in listed(options)}


def report(module: str, name: str, options: Options, verbose: bool) -> None:
    contest = cases_of(module, options)[name].build()
    records = run(contest, options)
    print(table_row(name, contest, records), flush=True)
    for contender, record in records.items() if verbose else ():
        print(f"  {contender}: {record.seconds:.3g} s, test loss {record.loss:.5g}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over 'module: case name'")
    parser.add_argument("--sizes", nargs="+", default=["small", "usual"], choices=["small", "usual", "large"])
    parser.add_argument("--data", type=Path, help="a folder with the real data sets; without it they are left out")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="each contender gets its best")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every peer, not only the fastest")
    arguments = parser.parse_args()
    options = Options(arguments.data, arguments.device, arguments.seed, tuple(arguments.threads))

    print(HEADER, flush=True)
    # A process for each case, because bbai leaves a helper behind that keeps one core busy.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for module in pkgutil.iter_modules(benchmarks.__path__):
            for name, case in cases_of(module.name, options).items():
                if case.size in arguments.sizes and re.search(arguments.pattern, f"{module.name}: {name}"):
                    pool.submit(report, module.name, name, options, arguments.verbose).result()


if __name__ == "__main__":
    main()
