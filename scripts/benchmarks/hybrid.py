"""The generative-discriminative hybrid on bags of words, beside tuning the two classifiers that it joins."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, vstack
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import BernoulliNB
from torch import nn

import torchreg
from torchreg.models import BernoulliHybrid

from .datasets import Data
from .glm import estimator_loss, logistic_cv, loss_on
from .harness import Case, Contest, Options

SHAPES = {"small": (300, 30, 3), "usual": (2000, 999, 5), "large": (5000, 9999, 10)}  # documents, words, classes
TEST_ROWS, WORDS_PER_DOCUMENT = 2000, 40


def hybrid(train: Data, device: torch.device, strength: Any = None, **more: Any) -> torchreg.Regularized:
    model = BernoulliHybrid(train.x.shape[1], train.outputs, device=device, dtype=torch.float64)
    regularizers = {"generative": torchreg.Generative(), "l2": torchreg.L2(), **more}
    return torchreg.Regularized(model, nn.CrossEntropyLoss(), regularizers, strength)


def folds_for(train: Data) -> int:
    """Five, unless a class is too rare to appear in each."""
    return int(np.clip(np.bincount(train.y).min(), 2, 5))


def tuned_naive_bayes(train: Data) -> GridSearchCV:
    grid = {"alpha": np.logspace(-2, 1.5, 15)}
    return GridSearchCV(BernoulliNB(), grid, scoring="neg_log_loss", cv=folds_for(train)).fit(train.x, train.y)


def documents(n: int, words: int, classes: int, seed: int) -> tuple[Data, Data]:
    """Sparse bags of Zipf-distributed words. Each class has three topics, so its words are not independent."""
    rng = np.random.default_rng(seed)
    by_class, by_topic = rng.normal(size=(classes, 1, words)), rng.normal(size=(classes, 3, words))
    rates = np.exp(0.4 * by_class + 0.4 * by_topic) / (10 + np.arange(words))
    rates *= min(WORDS_PER_DOCUMENT, words / 4) / rates.sum(2, keepdims=True)
    y, topic = rng.integers(classes, size=n + TEST_ROWS), rng.integers(3, size=n + TEST_ROWS)
    parts = np.array_split(np.arange(len(y)), 20)
    x = vstack([csr_array(rng.random((len(part), words)) < rates[y[part], topic[part]]) for part in parts], dtype=float)
    return Data("softmax", x[:n], y[:n]), Data("softmax", x[n:], y[n:])


def contest(shape: tuple[int, int, int], options: Options) -> Contest:
    train, test = documents(*shape, options.seed)
    found = {}

    def fit(method: str) -> Callable[[], float]:
        reg = hybrid(train, options.device, **(found if method == "fixed" else {}))
        found["strength"] = reg.fit((train.x, train.y), method=method).strength
        weight, bias = (parameter.detach().cpu().numpy() for parameter in reg.parameters())
        return lambda: loss_on(test, test.x @ weight.T + bias)

    def both() -> Callable[[], float]:
        """Credited with whichever is better on the test rows."""
        bayes, logistic = tuned_naive_bayes(train), logistic_cv("lbfgs").fit(train.x, train.y)
        return lambda: min(loss_on(test, bayes.predict_log_proba(test.x)), estimator_loss(logistic, test))

    return Contest(partial(fit, "auto"), {"tuned BernoulliNB and LogisticRegressionCV": both}, partial(fit, "fixed"))


def cases(options: Options) -> Iterator[Case]:
    for size, shape in SHAPES.items():
        n, words, classes = shape
        yield Case(f"hybrid {n:,} rows, {classes * (words + 1):,} parameters", size, partial(contest, shape, options))
