"""Train a configured model with a learned strength; print the result, and write logs and a checkpoint."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count, pairwise
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from training.config import Config, read_config
from training.table import read_table

import torchreg
from torchreg.regularizers.patterns import suggestion
from torchreg.wrapped.layout import checked_device

LOSSES = ("cross_entropy", "mse", "poisson")
FEWEST_ROWS_PER_CLASS = 4  # on average; with fewer, the target is a quantity


def encode(target: pd.Series, loss: str) -> tuple[Tensor, list[str], nn.Module]:
    """The targets, the class names if any, and the loss module."""
    if loss not in LOSSES:
        raise torchreg.InputError(f"Unknown loss {loss!r} in [model]. {suggestion(loss, LOSSES)}")
    if loss != "cross_entropy":
        if not pd.api.types.is_numeric_dtype(target):
            raise torchreg.InputError(f'The target is text, so it needs loss = "cross_entropy", not {loss!r}.')
        if loss == "poisson" and (target < 0).any():  # here, while the rows still have their numbers in the file
            row = (target < 0).idxmax()
            raise torchreg.InputError(f'The target in data row {row + 1} is {target[row]}, but "poisson" needs counts.')
        return torch.tensor(target.to_numpy(float)), [], nn.MSELoss() if loss == "mse" else nn.PoissonNLLLoss()
    codes, classes = pd.factorize(target, sort=True)
    if len(classes) > max(len(target) / FEWEST_ROWS_PER_CLASS, 10):
        raise torchreg.InputError(f'The target has {len(classes)} different values. For regression set loss = "mse".')
    module = nn.CrossEntropyLoss() if len(classes) > 2 else nn.BCEWithLogitsLoss()
    return torch.tensor(codes), list(map(str, classes)), module


def build_model(widths: list[int]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())][:-1]
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


def new_folder(name: str) -> Path:
    """Made at once, so that runs that start together get one each."""
    for number in count(1):
        with suppress(FileExistsError):
            (folder := Path("runs") / f"{name}-{number}").mkdir(parents=True)
            break
    return folder


@contextmanager
def run_folder(requested: Path | None, name: str) -> Iterator[Path]:
    """A refused run takes its own logs away, so that the corrected command can use the same folder."""
    folder = requested or new_folder(name)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise torchreg.InputError(f"{folder} already holds files. Choose another --out, or remove them.")
    try:
        yield folder
    except torchreg.TorchregError:
        for log in folder.glob(f"events.out.tfevents.*.{os.getpid()}.*"):
            log.unlink()
        if requested is None:
            folder.rmdir()
        raise


def train(config: Config, folder: Path) -> None:
    if (config.fit.strength is None) == (config.fit.method == "fixed"):
        raise torchreg.InputError('In [fit], strength and method = "fixed" go together. Set both, or neither.')
    features, target = read_table(config.data)
    y, classes, loss = encode(target, config.model.loss)
    x = torch.tensor(features.to_numpy(float))
    torch.manual_seed(config.data.seed)
    tested = round(config.data.test_share * len(y))
    if not 0 < tested < len(y) - 1:
        raise torchreg.InputError(f"test_share leaves {tested} of {len(y)} rows for testing, too few or too many.")
    # The training rows keep the file's order, from which a fit can tell that neighbours depend on each other.
    test, training = (rows.sort().values for rows in torch.randperm(len(y)).split([tested, len(y) - tested]))
    seen = x[training]
    mean, scale = seen.mean(0), seen.std(0).where((seen != seen[0]).any(0), 1)  # a constant's std is rounding error
    x = ((x - mean) / scale).float()

    outputs = len(classes) if len(classes) > 2 else 1
    model = build_model([x.shape[1], *config.model.hidden, outputs]).to(checked_device(config.fit.device))
    reg = torchreg.Regularized(model, loss, torchreg.L2(per=config.fit.per), config.fit.strength)
    with SummaryWriter(str(folder)) as writer:
        result = reg.fit((x[training], y[training]), method=config.fit.method, writer=writer)
    with torch.no_grad():
        predicted = model.cpu()(x[test]).squeeze(1)
    test_loss = loss(predicted, y[test] if outputs > 1 else y[test].float())
    task = f"{config.model.loss}, {len(classes)} classes" if classes else config.model.loss
    print(f"{result}\n\ntest loss  {test_loss:.6g} on {tested} rows ({task})")

    checkpoint = {"state_dict": reg.cpu().state_dict(), "config": asdict(config), "classes": classes}
    checkpoint |= {"columns": list(map(str, features)), "mean": mean, "scale": scale}
    torch.save(checkpoint, folder / "checkpoint.pt")
    print(f"Saved {folder / 'checkpoint.pt'}. For the logs: tensorboard --logdir {folder}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file; see configs/")
    parser.add_argument("--csv", dest="path", help="a CSV file to use in place of the configured data")
    parser.add_argument("--target", help="the CSV column to predict")
    parser.add_argument("--out", type=Path, help="an empty or new folder; by default a new one under runs/")
    given = parser.parse_args(arguments)
    overrides = {key: value for key in ("path", "target") if (value := getattr(given, key))}
    try:
        config = read_config(given.config, overrides)
        with run_folder(given.out, given.config.stem) as folder:
            train(config, folder)
    except (torchreg.TorchregError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
