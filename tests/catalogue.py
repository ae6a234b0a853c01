"""One small job for each model, regularizer, curvature form and method, for tests that should hold for all."""

import torch
from helpers import make, wrap
from torch import nn

from torchreg import L2, Generative, Regularized, TaskAffinity
from torchreg.losses import SmoothAbsolute
from torchreg.models import BernoulliHybrid, GaussianHybrid, KernelMachine, MultiTaskLinear


def roughness(parameters):
    return parameters["weight"].diff().square().sum()


def single(kind, n=60, d=5, regularizer=None, **options):
    return lambda: (wrap(kind, d, regularizer, torch.float32), make(kind, n, d), options)


def tasks(count, n):
    x, y = make("ridge", n)
    return Regularized(MultiTaskLinear(5, count), nn.MSELoss(), TaskAffinity()), (x, torch.arange(n) % count, y), {}


def hybrid(model, binary, unlabeled=None):
    x, y = make("softmax", 60)
    regularizer = {"generative": Generative(unlabeled=unlabeled), "l2": L2()}
    return Regularized(model, nn.CrossEntropyLoss(), regularizer), ((x > 0).float() if binary else x, y), {}


def network(width, activation):
    model = nn.Sequential(nn.Linear(5, width), activation, nn.Linear(width, 1))
    return Regularized(model, nn.MSELoss(), L2(per="layer")), make("ridge", 60), {}


JOBS = {
    "ridge": single("ridge"),
    "wide logistic": single("logistic", 30, 50),
    "softmax": single("softmax"),
    "groups": single("poisson", groups=[row % 7 for row in range(60)]),
    "held-out folds": single("logistic", memory_limit=100),
    "per feature": single("ridge", regularizer=L2(per="feature")),
    "per output": single("softmax", regularizer=L2(per="output")),
    "smooth loss": lambda: (Regularized(nn.Linear(5, 1), SmoothAbsolute()), make("ridge", 60), {}),
    "center and matrix": single("ridge", regularizer=L2(center=torch.ones(5), matrix=torch.eye(5) + 1)),
    "dict": single("logistic", regularizer={"size": L2(), "roughness": roughness}),
    "plugin": single("logistic", method="plugin"),
    "oracle plugin": single("ridge", method="oracle_plugin"),
    "few tasks": lambda: tasks(3, 60),
    "many tasks": lambda: tasks(50, 400),
    "bernoulli hybrid": lambda: hybrid(BernoulliHybrid(5, 3), True),
    "gaussian hybrid": lambda: hybrid(GaussianHybrid(5, 3), False),
    "unlabeled": lambda: hybrid(GaussianHybrid(5, 3), False, make("softmax", 30, seed=1)[0]),
    "kernel": lambda: (Regularized(KernelMachine(), nn.MSELoss()), make("ridge", 60), {}),
    "smooth model": lambda: (
        Regularized(nn.Sequential(nn.Linear(5, 1), nn.Softplus()), nn.MSELoss()),
        make("poisson", 60),
        {},
    ),
    "network": lambda: network(16, nn.ReLU()),
}
