"""Small seeded targets for each likelihood. The reference values in the tests were computed on these."""

import numpy as np
from helpers import make


def sample(kind, n=120, d=5, seed=0):
    """Features and targets as arrays. Survival targets are a time, with ties, and an event."""
    if kind in ("ridge", "logistic", "poisson", "softmax"):
        return tuple(part.numpy() for part in make(kind, n, d, seed))
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    f = 0.6 * x[:, 0] - 0.4 * x[:, 1]
    return x, {
        "gamma": lambda: 300 * np.exp(f) * rng.gamma(3, 1 / 3, n),
        "tweedie": lambda: rng.gamma(2 * rng.poisson(np.exp(f / 2)), np.exp(f / 2)),
        "negative_binomial": lambda: rng.poisson(np.exp(2 + f) * rng.gamma(4, 1 / 4, n)).astype(float),
        "ordinal": lambda: np.digitize(2 * f + rng.logistic(size=n), [-1.5, 0, 1]),
        "gaussian": lambda: 3 + f + np.exp(0.5 * x[:, 2]) * rng.normal(size=n),
        "cox": lambda: np.c_[np.ceil(6 * rng.exponential(np.exp(-f))), rng.random(n) < 0.7],
    }[kind]()
