"""Reproduce the paper's experiments. Each prints its tables, and writes them and a plot to --out."""

import argparse
import sys
import tomllib
from pathlib import Path

import torch
from experiments import EXPERIMENTS

CONFIGS = Path(__file__).parent.parent / "configs" / "experiments"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", type=Path, help=f"TOML files; by default all in {CONFIGS}")
    parser.add_argument("--data", type=Path, help="a folder with the real data sets; without it they are left out")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--threads", type=int, default=1, help="the problems are small, so more rarely help")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    for path in arguments.configs or sorted(CONFIGS.glob("*.toml")):
        if not path.is_file():
            parser.error(f"{path} is not a file")
        settings = tomllib.loads(path.read_text(encoding="utf-8"))
        experiment = EXPERIMENTS.get(settings.pop("experiment", None))
        if experiment is None:
            parser.error(f"{path} must set experiment to one of {', '.join(EXPERIMENTS)}")
        if "data" in settings:
            if arguments.data is None:
                print(f"left out {path.stem}: pass --data, a folder that holds {settings['data']}", file=sys.stderr)
                continue
            settings["data"] = arguments.data / settings["data"]
            if not settings["data"].is_file():
                parser.error(f"{settings['data']} is missing; {path} says where it comes from")
        print(experiment(**settings).save(arguments.out, path.stem), flush=True)


if __name__ == "__main__":
    main()
