"""Small seeded problems, and references that share no code with the package."""

import numpy as np
import torch
from torch import nn

import torchreg
from torchreg.curvature import choose
from torchreg.tuning import candidates

LOSSES = {
    "ridge": nn.MSELoss,
    "logistic": nn.BCEWithLogitsLoss,
    "poisson": nn.PoissonNLLLoss,
    "softmax": nn.CrossEntropyLoss,
}


def make(kind, n=80, d=5, seed=0, signal=1.5):
    """Float64 features and targets; softmax has three classes."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    f = x @ rng.normal(size=(d, 3)) * signal / np.sqrt(d)
    y = {
        "ridge": lambda: f[:, 0] + 1 + rng.normal(size=n),
        "logistic": lambda: (f[:, 0] + rng.logistic(size=n) > 0).astype(float),
        "poisson": lambda: rng.poisson(np.exp(f[:, 0] / 2)).astype(float),
        "softmax": lambda: (f + rng.gumbel(size=(n, 3))).argmax(1),
    }[kind]()
    return torch.from_numpy(x), torch.from_numpy(y)


def wrap(kind, d=5, regularizer=None, dtype=torch.float64, **options):
    model = nn.Linear(d, 3 if kind == "softmax" else 1, dtype=dtype)
    return torchreg.Regularized(model, LOSSES[kind](), regularizer or torchreg.L2(), **options)


def newton_fit(kind, x, y, strength, weights=None):
    """Weights, intercept last, of a one-output model by plain NumPy Newton steps."""
    x, y = np.c_[np.asarray(x), np.ones(len(x))], np.asarray(y)
    weights = np.ones(len(x)) if weights is None else np.asarray(weights)
    penalty = np.diag(np.r_[np.broadcast_to(strength, x.shape[1] - 1), 0.0])
    w = np.zeros(x.shape[1])
    for _ in range(2 if kind == "ridge" else 25):
        _, slope, bend = derivatives(kind, x @ w, y)
        w = w - np.linalg.solve(x.T * (weights * bend) @ x + penalty, x.T @ (weights * slope) + penalty @ w)
    return w


def derivatives(kind, f, y):
    if kind == "ridge":
        return (f - y) ** 2, 2 * (f - y), np.full_like(f, 2)
    if kind == "poisson":
        return np.exp(f) - y * f, np.exp(f) - y, np.exp(f)
    chance = 1 / (1 + np.exp(-f))
    return np.logaddexp(0, f) - y * f, chance - y, chance * (1 - chance)


def brute_force_risk(kind, x, y, strength, groups=None, weights=None):
    """Refit without each example or group in turn."""
    x, y = np.asarray(x), np.asarray(y)
    groups = np.arange(len(x)) if groups is None else np.asarray(groups)
    weights = np.ones(len(x)) if weights is None else np.asarray(weights) / np.asarray(weights).mean()
    losses = np.empty(len(x))
    for group in np.unique(groups):
        out = groups == group
        w = newton_fit(kind, x[~out], y[~out], strength, weights[~out])
        losses[out] = derivatives(kind, x[out] @ w[:-1] + w[-1], y[out])[0]
    return (weights * losses).mean()


def flat(model):
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])


def objective_gradient(reg, *batch):
    """The largest entry of the gradient of what a user's own loop would minimise."""
    *inputs, y = batch
    output = reg(*inputs)
    total = reg.loss(output if output.numel() != y.numel() else output.view(y.shape), y).mean() + reg.penalty()
    trained = [parameter for parameter in reg.parameters() if parameter.requires_grad]
    return max(float(part.abs().max()) for part in torch.autograd.grad(total, trained))


def only_forms(monkeypatch, wanted):
    """Let the plan choose only among the curvature forms that `wanted` accepts."""
    monkeypatch.setattr("torchreg.tuning.ridge.Ridge.offers", lambda *given: ())
    offered = choose.offered_forms

    def chosen(*problem):
        return list(filter(wanted, offered(*problem)))

    monkeypatch.setattr(candidates, "offered_forms", chosen)
    monkeypatch.setattr(choose, "offered_forms", chosen)
