"""Test loss at the step that `stop_early` chooses, over that at the best step in hindsight."""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from benchmarks.datasets import Data
from benchmarks.glm import LOSSES
from benchmarks.kernels import real
from torch import nn

from torchreg import stop_early

# The data set, its training rows, and the hidden units: 0 for a linear model.
CASES = [
    ("communities_crime", 300, 0),
    ("sarcos_test", 300, 0),
    ("parkinsons_telemonitoring", 300, 0),
    ("bikeshare", 300, 0),
    ("sarcos_test", 100, 0),
    ("gasoline", 42, 0),
    ("riboflavin", 50, 0),
    ("sonar", 146, 0),
    ("spambase", 300, 0),
    ("satimage", 200, 0),
    ("communities_crime", 300, 16),
    ("sonar", 146, 16),
    ("spambase", 300, 16),
]
TEST_ROWS = 2000


def new_model(data: Data, hidden: int) -> nn.Module:
    features = data.x.shape[1]
    if hidden:
        return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, data.outputs)).double()
    model = nn.Linear(features, data.outputs).double()
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def mean_loss(model: nn.Module, data: Data) -> torch.Tensor:
    return LOSSES[data.kind]()(model(torch.from_numpy(data.x)).squeeze(1), torch.from_numpy(data.y))


def chosen_and_best(train: Data, test: Data, hidden: int, max_steps: int) -> tuple[float, float]:
    """The best step is sought in a plain run of `max_steps`, however soon `stop_early` gave up."""
    model = new_model(train, hidden)
    twin = copy.deepcopy(model)
    stopping = stop_early(model, LOSSES[train.kind](), (train.x, train.y), max_steps=max_steps)
    optimizer, losses = torch.optim.SGD(twin.parameters(), stopping.learning_rate), []
    for _ in range(max_steps + 1):
        losses.append(mean_loss(twin, test).item())
        optimizer.zero_grad()
        mean_loss(twin, train).backward()
        optimizer.step()
    return mean_loss(model, test).item(), np.nanmin(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the real data sets")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--max-steps", type=int, default=1500)
    arguments = parser.parse_args()
    print("| Model | Loss | Data | Training rows x features | Above the best step |\n|---|---|---|---|--:|")
    for name, rows, hidden in CASES:
        losses = []
        for seed in range(arguments.splits):
            torch.manual_seed(seed)
            train, test = real(arguments.data, name, seed, rows)
            losses.append(chosen_and_best(train, test.rows(slice(TEST_ROWS)), hidden, arguments.max_steps))
        chosen, best = np.mean(losses, 0)
        model, loss = f"{hidden} ReLU units" if hidden else "linear", train.kind.replace("ridge", "square")
        print(
            f"| {model} | {loss} | {name} | {len(train.y)} x {train.x.shape[1]} | {chosen / best - 1:.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
