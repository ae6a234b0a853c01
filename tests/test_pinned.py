"""The test losses that release 0.2.0 gave on its exact paths, one case for each form of curvature."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LOSSES, make
from sklearn import datasets
from sklearn.preprocessing import scale
from torch import nn

from torchreg import L2, Generative, Regularized, TaskAffinity
from torchreg.losses import SmoothAbsolute, SmoothHinge
from torchreg.models import BernoulliHybrid, KernelMachine, MultiTaskLinear

PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text(encoding="utf-8"))


def bundled(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return torch.tensor(scale(x)[order]), torch.tensor(y[order])


def linear(kind, n, d, signal=2, loss=None, regularizer=None, sparse=False, **options):
    def build():
        x, y = make(kind, n + 2000, d, signal=signal)
        x = nn.functional.hardshrink(x, 1.2).to_sparse() if sparse else x
        model = nn.Linear(d, 3 if kind == "softmax" else 1)
        return Regularized(model, loss or LOSSES[kind](), regularizer or L2()), (x, y), n, options

    return build


def real(name, kind, n, outputs=1):
    def build():
        x, y = bundled(name)
        return Regularized(nn.Linear(x.shape[1], outputs), LOSSES[kind]()), (x, y), n, {}

    return build


def targets(n, d, count):
    x = torch.randn(n + 2000, d)
    y = x @ torch.randn(d, count) / d**0.5 + torch.randn(len(x), count)
    return Regularized(nn.Linear(d, count), nn.MSELoss()), (x, y), n, {}


def tasks(count, d, n):
    x, task = torch.randn(n + 3000, d), torch.arange(n + 3000) % count
    weights = torch.randn(d) + torch.randn(2, d)[torch.arange(count) % 2] + 0.3 * torch.randn(count, d)
    y = (x * weights[task]).sum(1) / d**0.5 + torch.randn(len(x))
    return Regularized(MultiTaskLinear(d, count), nn.MSELoss(), TaskAffinity()), (x, task, y), n, {}


def kernel():
    x = torch.randn(2200, 4)
    return Regularized(KernelMachine(), nn.MSELoss()), (x, x.sum(1).sin() + 0.3 * torch.randn(2200)), 200, {}


def hybrid():
    x, y = make("softmax", 2150, 12, signal=3)
    regularizers = {"generative": Generative(), "l2": L2()}
    return Regularized(BernoulliHybrid(12, 3), nn.CrossEntropyLoss(), regularizers), ((x > 0).double(), y), 150, {}


def curve():
    x, y = make("ridge", 2300, 15)
    model = nn.Sequential(nn.Linear(15, 1), nn.Softplus())
    return Regularized(model, nn.MSELoss()), (x, nn.functional.softplus(y)), 300, {}


CASES = {
    "diabetes": real("diabetes", "ridge", 200),
    "breast cancer": real("breast_cancer", "logistic", 250),
    "wine": real("wine", "softmax", 90, 3),
    "tall ridge": linear("ridge", 6000, 150),
    "wide ridge": linear("ridge", 200, 900, signal=5),
    "tall logistic": linear("logistic", 5000, 100),
    "wide logistic": linear("logistic", 200, 700, signal=6),
    "sparse logistic": linear("logistic", 400, 300, signal=6, sparse=True),
    "poisson": linear("poisson", 400, 40),
    "softmax": linear("softmax", 300, 20),
    "tall softmax": linear("softmax", 3000, 80),
    "absolute": linear("ridge", 200, 30, loss=SmoothAbsolute()),
    "hinge": linear("logistic", 300, 30, loss=SmoothHinge()),
    "groups": linear("ridge", 300, 60, groups=np.arange(300) // 10),
    "per feature": linear("ridge", 300, 40, regularizer=L2(per="feature")),
    "matrix": linear("ridge", 100, 40, regularizer=L2(matrix=torch.eye(40) + 0.5)),
    "plugin": linear("logistic", 500, 8, method="plugin"),
    "many targets": lambda: targets(300, 60, 20),
    "few tasks": lambda: tasks(5, 10, 200),
    "many tasks": lambda: tasks(60, 15, 1500),
    "kernel": kernel,
    "hybrid": hybrid,
    "curve": curve,
}


def loss_of(name):
    torch.manual_seed(0)
    reg, data, n, options = CASES[name]()
    reg.double().fit(tuple(part.index_select(0, torch.arange(n)) for part in data), **options)
    *inputs, y = (part.to_dense()[n:] for part in data)
    outputs = reg(*(part.double() if part.is_floating_point() else part for part in inputs)).detach()
    is_labels = isinstance(reg.loss, nn.CrossEntropyLoss)
    return float(reg.loss(outputs, y if is_labels else y.double().view_as(outputs)))


@pytest.mark.parametrize("name", CASES)
def test_the_test_loss_is_at_most_half_a_percent_higher(name):
    assert loss_of(name) <= PINNED[name] + 0.005 * abs(PINNED[name])
