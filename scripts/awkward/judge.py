"""Real 10-fold cross-validation of one L2 strength over a grid, in NumPy. It shares no code with the package."""

import numpy as np
from scipy.special import expit, log_softmax

from .problems import Case

FOLDS = 10
GRID = np.exp(np.arange(5, -22, -0.7))  # times the summed variance of the features


def loss_terms(loss: str, f: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (fits, n, K) outputs: the losses, their gradients and positive stand-ins for their Hessians."""
    if loss == "softmax":
        logs, labels = log_softmax(f, 2), np.eye(f.shape[2])[y]
        p = np.exp(logs)
        return -(logs * labels).sum(2), p - labels, p[..., None] * (np.eye(f.shape[2]) - p[..., None, :])
    z = f[..., 0]
    if loss == "gaussian":
        precision = np.exp(-f[..., 1].clip(-200, 200))
        square = (z - y) ** 2 * precision
        bend = np.stack([precision, np.maximum(square, 1) / 2], 2)[..., None] * np.eye(2)
        return (f[..., 1] + square) / 2, np.stack([(z - y) * precision, (1 - square) / 2], 2), bend
    if loss == "ridge":
        value, slope, bend = (z - y) ** 2, 2 * (z - y), np.full_like(z, 2)
    elif loss == "robust":
        value = np.hypot(1, z - y)
        value, slope, bend = value - 1, (z - y) / value, 1 / value**2
    elif loss == "poisson":
        bend = np.exp(z.clip(max=200))
        value, slope = bend - y * z, bend - y
    else:
        value, slope, bend = np.logaddexp(0, z) - y * z, expit(z) - y, expit(z) * expit(-z)
    return value, slope[..., None], bend[..., None, None]


class Fits:
    """Several fits at once, each with its own weights on the rows. The last input column is ones."""

    def __init__(self, case: Case, weights: np.ndarray) -> None:
        self.case, self.weights, self.y = case, weights, case.y[: case.n]
        x = case.x - case.x[: case.n].mean(0)
        if not case.hidden:  # the fits lie in the span of the training rows
            x = x @ np.linalg.svd(x[: case.n], full_matrices=False)[2].T
        self.x, self.tested = np.split(np.c_[x, np.ones(len(x))], [case.n])
        self.penalised = np.tile(np.r_[np.ones(x.shape[1]), 0], case.hidden or case.outputs)
        self.first = np.zeros(len(self.penalised))
        if case.hidden:
            self.penalised = np.r_[self.penalised, np.ones(case.hidden), 0]
            self.first = 0.3 * np.random.default_rng(0).standard_normal(len(self.penalised))
        elif case.loss == "poisson":
            self.first[-1] = np.log(self.y.mean())
        self.theta = np.tile(self.first, (len(weights), 1))

    def outputs(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        if not self.case.hidden:
            return x @ theta.reshape(len(theta), -1, x.shape[1]).swapaxes(1, 2)
        return self._units(theta, x) @ theta[:, -self.case.hidden - 1 : -1, None] + theta[:, -1:, None]

    def fit(self, strength: float) -> None:
        """Gauss-Newton steps, halved until they help. A network starts anew, since a dead unit stays dead."""
        theta = np.tile(self.first, (len(self.weights), 1)) if self.case.hidden else self.theta
        penalty = strength * self.penalised

        def objective(theta: np.ndarray) -> tuple[np.ndarray, ...]:
            values, slopes, bends = loss_terms(self.case.loss, self.outputs(theta, self.x), self.y)
            return (values * self.weights).sum(1) + theta**2 @ penalty / 2, slopes, bends

        value, *terms = objective(theta)
        for _ in range(60):
            gradient, hessian = self._derivatives(theta, *terms)
            gradient += penalty * theta
            step = -np.linalg.solve(hessian + np.diag(penalty + 1e-6 * (penalty == 0)), gradient[..., None])[..., 0]
            step[-(gradient * step).sum(1) < 1e-4] = 0
            if not step.any():
                break
            for _ in range(30):
                new, *terms = objective(theta + step)
                if not (worse := ~(new <= value)).any():
                    break
                step[worse] /= 3
            theta, value = theta + step, new
        self.theta = theta

    def _units(self, theta: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.tanh(x @ theta[:, : -self.case.hidden - 1].reshape(len(theta), -1, x.shape[1]).swapaxes(1, 2))

    def _derivatives(self, theta: np.ndarray, slopes: np.ndarray, bends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, (fits, n, count) = self.x, slopes.shape
        slopes, bends = slopes * self.weights[..., None], bends * self.weights[..., None, None]
        if self.case.hidden:
            units = self._units(theta, x)
            inner = ((1 - units**2) * theta[:, None, -self.case.hidden - 1 : -1])[..., None] * x[:, None]
            jacobian = np.concatenate([inner.reshape(fits, n, -1), units, np.ones((fits, n, 1))], 2)
            return (jacobian * slopes).sum(1), jacobian.swapaxes(1, 2) @ (jacobian * bends[..., 0])
        blocks = (x.T * bends.transpose(0, 2, 3, 1)[..., None, :]) @ x
        return (slopes.swapaxes(1, 2) @ x).reshape(fits, -1), blocks.swapaxes(2, 3).reshape(
            fits, count * x.shape[1], -1
        )


def folds_of(case: Case, draw: int) -> np.ndarray:
    """Classes are spread evenly over the folds, and dependent rows stay together."""
    rng = np.random.default_rng(draw)
    if case.units is not None:
        ids = np.unique(case.units, return_inverse=True)[1]
        return rng.permutation(ids.max() + 1)[ids] % FOLDS
    order = rng.permutation(case.n)
    if case.loss in ("logistic", "softmax"):
        order = order[np.argsort(case.y[order], kind="stable")]
    return np.argsort(order) % FOLDS


def cross_validated(case: Case, draw: int) -> float:
    """The test loss of the fit on all the training rows, at the strength that one draw of folds chooses."""
    fold_of = folds_of(case, draw)
    held = fold_of == np.unique(fold_of)[:, None]
    fits = Fits(case, np.r_[~held, np.ones((1, case.n))])
    size = case.x[: case.n].var(0).sum() * (case.y[: case.n].mean() if case.loss == "poisson" else 1)
    lowest, best, rises = np.inf, fits.theta[-1:], 0
    for strength in GRID * size * (0.1 if case.hidden else 1):
        fits.fit(strength)
        score = loss_terms(case.loss, fits.outputs(fits.theta[:-1], fits.x), fits.y)[0][held]
        if score.mean() < lowest:
            lowest, best, error = score.mean(), fits.theta[-1:], score.std() / case.n**0.5
        rises = rises + 1 if score.mean() > lowest + error else 0
        if rises == 3:
            break
    return float(loss_terms(case.loss, fits.outputs(best, fits.tested), case.y[case.n :])[0].mean())
