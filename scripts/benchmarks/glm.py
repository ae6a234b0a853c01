"""Linear models of each kind as torchreg and scikit-learn fit them, and one test loss for both."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax, xlogy
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, PoissonRegressor, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV
from torch import nn

import torchreg
from torchreg.tensors import as_tensor

from .datasets import Data

LOSSES = {
    "ridge": nn.MSELoss,
    "logistic": nn.BCEWithLogitsLoss,
    "poisson": nn.PoissonNLLLoss,
    "softmax": nn.CrossEntropyLoss,
}


def loss_on(data: Data, outputs: np.ndarray) -> float:
    """Mean squared error, log loss or Poisson deviance of linear predictors."""
    y = data.y
    if data.kind == "softmax":
        return float(-log_softmax(outputs, 1)[np.arange(len(y)), y].mean())
    f = outputs.reshape(-1)
    if data.kind == "poisson":
        return float(2 * (xlogy(y, y) - y * f - y + np.exp(f)).mean())
    return float(((f - y) ** 2 if data.kind == "ridge" else np.logaddexp(0, f) - y * f).mean())


def wrap(data: Data, device: Any = "cpu", **options: Any) -> torchreg.Regularized:
    model = nn.Linear(data.x.shape[1], data.outputs, device=device, dtype=getattr(torch, str(data.x.dtype)))
    return torchreg.Regularized(model, LOSSES[data.kind](), **options)


def module_loss(reg: torchreg.Regularized, test: Data) -> float:
    like = next(reg.parameters())
    inputs = [as_tensor(test.x).to(like)] + ([] if test.task is None else [torch.tensor(test.task).to(like.device)])
    with torch.no_grad():
        return loss_on(test, reg(*inputs).double().cpu().numpy())


def estimator_loss(estimator: Any, test: Data) -> float:
    return loss_on(test, test.x @ np.asarray(estimator.coef_).T + estimator.intercept_)


def fitted(make: Callable[[], Any], train: Data, test: Data) -> Callable[[], Callable[[], float]]:
    """A contender from an estimator with `coef_` and `intercept_`."""

    def contender() -> Callable[[], float]:
        estimator = make()
        estimator.fit(train.x, train.y)
        return lambda: estimator_loss(estimator, test)

    return contender


def untuned(train: Data, test: Data) -> Callable[[], Callable[[], float]]:
    """scikit-learn's estimator at its default strength."""
    return fitted({"ridge": Ridge, "poisson": PoissonRegressor}.get(train.kind, LogisticRegression), train, test)


def logistic_cv(solver: str, grid: Any = 10, **options: Any) -> LogisticRegressionCV:
    return LogisticRegressionCV(
        Cs=grid, solver=solver, scoring="neg_log_loss", l1_ratios=(0,), use_legacy_attributes=False, **options
    )


def finely_tuned(train: Data) -> Any:
    """scikit-learn's cross-validated fit on a fine grid: leave-one-out for ridge, five folds otherwise."""
    if train.kind == "ridge":
        return RidgeCV(np.logspace(-4, 6, 81)).fit(train.x, train.y)
    if train.kind == "poisson":
        grid = {"alpha": np.logspace(-1, 6, 29) / len(train.y)}
        search = GridSearchCV(PoissonRegressor(solver="newton-cholesky"), grid, scoring="neg_mean_poisson_deviance")
        return search.fit(train.x, train.y).best_estimator_
    return logistic_cv("newton-cholesky", np.logspace(-4, 3, 29), tol=1e-6).fit(train.x, train.y)
