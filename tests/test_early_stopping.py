"""The risk along a run against separate runs in NumPy and `torch.optim`."""

import copy

import numpy as np
import pytest
import torch
from helpers import LOSSES, derivatives, flat, make
from torch import nn

import torchreg
from torchreg import Status, stop_early


def zeroed(d):
    model = nn.Linear(d, 1, dtype=torch.float64)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def descend(kind, x, y, weights, rate, steps):
    path = [np.zeros(x.shape[1])]
    for _ in range(steps):
        path.append(path[-1] - rate * x.T @ (weights * derivatives(kind, x @ path[-1], y)[1]) / len(x))
    return np.array(path)


@pytest.mark.parametrize("size", [1, 3], ids=["rows", "groups"])
@pytest.mark.parametrize(("kind", "folds"), [("ridge", None), ("ridge", 18), ("logistic", 18), ("poisson", 18)])
def test_risks_are_those_of_runs_without_each_row_or_group(kind, folds, size):
    x, y = make(kind, 18, 12)
    groups, weights = np.arange(18) // size, np.linspace(0.5, 1.5, 18)
    model = zeroed(12)
    options = {"sample_weight": weights, "groups": groups if size > 1 else None}
    stopping = stop_early(model, LOSSES[kind](), (x, y), learning_rate=0.05, max_steps=25, folds=folds, **options)
    x, y = np.c_[x, np.ones(18)], y.numpy()
    outputs = [descend(kind, x, y, weights * (groups != groups[row]), 0.05, 25) @ x[row] for row in range(18)]
    expected = weights @ derivatives(kind, np.array(outputs), y[:, None])[0] / 18
    np.testing.assert_allclose(stopping.risks, expected, rtol=1e-10)
    assert stopping.step == expected.argmin()
    np.testing.assert_allclose(flat(model), descend(kind, x, y, weights, 0.05, stopping.step)[-1], atol=1e-12)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(1, 3, batch_first=True)

    def forward(self, x):
        return self.cell(x[:, :, None])[1][0]


@pytest.mark.parametrize("make_model", [lambda: nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3)), Recurrent])
def test_a_network_ends_where_sgd_does(make_model):
    x, y = make("softmax", 40)
    model = make_model().double()
    twin = copy.deepcopy(model)
    stopping = stop_early(model, nn.CrossEntropyLoss(), (x, y), max_steps=12, folds=3)
    optimizer = torch.optim.SGD(twin.parameters(), lr=stopping.learning_rate)
    for _ in range(stopping.step):
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    assert stopping.step > 0 and model.training
    torch.testing.assert_close(flat(model), flat(twin))


@pytest.mark.parametrize("d", [4, 40])
def test_least_squares_is_leave_one_out_by_default(d):
    model, data = nn.Linear(d, 2).double(), (torch.randn(30, d), torch.randn(30, 2))
    every_row = stop_early(copy.deepcopy(model), nn.MSELoss(), data, max_steps=20, folds=30)
    torch.testing.assert_close(stop_early(model, nn.MSELoss(), data, max_steps=20).risks, every_row.risks)


def test_the_chosen_step_is_nearly_the_best_on_new_data():
    chosen, best = [], []
    for seed in range(4):
        x, y = make("ridge", 2300, 100, seed)
        stopping = stop_early(zeroed(100), nn.MSELoss(), (x[:300], y[:300]))
        x, y = np.c_[x, np.ones(2300)], y.numpy()
        path = descend("ridge", x[:300], y[:300], 1, stopping.learning_rate, 200)
        test = ((path @ x[300:].T - y[300:]) ** 2).mean(1)
        chosen.append(test[stopping.step])
        best.append(test.min())
    assert np.mean(chosen) < 1.03 * np.mean(best)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_default_rate_is_one_over_the_largest_curvature(scale):
    x, y = make("ridge")
    model, x = zeroed(5), scale * (x + 1)
    with torch.device("meta"):
        stopping = stop_early(model, nn.MSELoss(), (x, y), max_steps=1)
    largest = 2 * np.linalg.norm(np.c_[x, np.ones(80)], 2) ** 2 / 80
    assert stopping.learning_rate == pytest.approx(1 / largest, rel=1e-3)


def test_statuses():
    x, y = make("ridge", 40, 2)
    assert stop_early(zeroed(2), nn.MSELoss(), (x, x.sum(1))).status is Status.AT_ZERO
    assert stop_early(zeroed(2), nn.MSELoss(), (x, y), max_steps=1).status is Status.NOT_CONVERGED
    assert stop_early(zeroed(2), nn.MSELoss(), (0 * x, y - y.mean())).status is Status.AT_INFINITY


@pytest.mark.parametrize(
    ("kind", "scale", "offset"), [("ridge", 1e-6, 0), ("ridge", 1, 5000), ("logistic", 1e-3, 0), ("logistic", 1, 50)]
)
def test_a_plateau_from_unscaled_features_is_no_success(kind, scale, offset):
    x, y = make(kind, signal=3)
    assert stop_early(nn.Linear(5, 1), LOSSES[kind](), (x, y)).status is not Status.NOT_CONVERGED
    stopping = stop_early(nn.Linear(5, 1), LOSSES[kind](), (scale * x + offset, y), max_steps=300)
    assert stopping.status is Status.NOT_CONVERGED


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": 50.0}, torchreg.FitError, "learning_rate below 50"),
        ({"folds": 1}, torchreg.InputError, "folds of 2 or more"),
        ({"max_steps": None}, torchreg.InputError, "max_steps of 1 or more"),
        ({"groups": np.zeros(80)}, torchreg.InputError, "two groups"),
        ({"memory_limit": 1000}, torchreg.MemoryLimitError, "Lower folds="),
    ],
)
def test_errors_leave_the_model_alone(options, error, message):
    model = nn.Linear(5, 1)
    before = flat(model)
    with pytest.raises(error, match=message):
        stop_early(model, nn.MSELoss(), make("ridge"), **options)
    assert flat(model).equal(before)
