"""The paper's methods, against golden.json and finite differences."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LOSSES, derivatives, flat, make, newton_fit, objective_gradient, wrap
from torch import nn

import torchreg
from torchreg import L2, FitError, Status, TaskAffinity
from torchreg.models import MultiTaskLinear

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


class Warped(nn.Module):
    """A linear model that the tuned path does not recognise: far from any fit it bends."""

    def __init__(self, features):
        super().__init__()
        self.theta = nn.Parameter(torch.zeros(features, dtype=torch.float64))

    def forward(self, x):
        return x @ self.theta.clamp(-50, 50)


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.tensor([1.0, 1.0, 0.0], dtype=torch.float64))

    def forward(self, x):
        return self.theta[0] * torch.exp(-self.theta[1] * x[:, 0]) + torch.tanh(self.theta[2] * x[:, 1])


def golden_problem(kind, path):
    case = GOLDEN[f"{kind}_l2"]
    model = nn.Linear(3, 1, bias=False, dtype=torch.float64) if path == "affine" else Warped(3)
    return case, torchreg.Regularized(model, LOSSES[kind]()), (np.array(case["X"]), np.array(case["y"]))


def differences(function, at, step=1e-3):
    """The derivative in a new last axis, by a five-point stencil."""
    columns = [
        (8 * (function(at + e) - function(at - e)) - function(at + 2 * e) + function(at - 2 * e)) / (12 * step)
        for e in step * np.eye(len(at))
    ]
    return np.stack(columns, -1)


def numerical_coefficients(losses, theta, gradients, hessians):
    """C1 and C2 from each example's loss alone, with B = H^-1 grad tr(H^-1 I) / 2."""

    def moments(at):
        scores = differences(losses, at)
        return differences(lambda t: differences(losses, t).mean(0), at), scores.T @ scores / len(scores)

    hessian, information = moments(theta)
    inverse = np.linalg.inv(hessian)
    bias = inverse @ differences(lambda at: np.trace(np.linalg.solve(*moments(at))), theta, 2e-3) / 2
    variance = np.array([np.trace(inverse @ information @ inverse @ each) for each in hessians])
    return variance + 2 * gradients @ bias, gradients @ inverse @ gradients.T


def unregularized(reg, data):
    reg.strength = 0
    reg.fit(data, method="fixed")
    return flat(reg.model).numpy()


@pytest.mark.parametrize("path", ["affine", "general"])
@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_plugin_matches_golden(kind, path):
    case, reg, data = golden_problem(kind, path)
    result = reg.fit(data, method="plugin")
    strength, scale = case["lambda_hat"], case["n"] ** 2
    expected = [case["C2"] * strength**2 / 2, -case["variance"] * strength, -case["alignment"] * strength, 0]
    assert result.path == path and result.status is Status.CONVERGED
    assert float(result.plugin_strength) == float(result.strength) == pytest.approx(strength, rel=1e-9)
    assert [term * scale for term in result.terms] == pytest.approx(expected, rel=1e-9)
    assert result.relative_risk * scale == pytest.approx(case["L_hat"], rel=1e-9)
    assert flat(reg.model).tolist() == pytest.approx(case["theta_regularized"], rel=1e-7)


@pytest.mark.parametrize("path", ["affine", "general"])
@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_oracle_plugin_matches_golden(kind, path):
    case, reg, data = golden_problem(kind, path)
    result = reg.fit(data, method="oracle_plugin")
    assert float(result.strength) == pytest.approx(case["c_star"] * case["lambda_hat"], rel=1e-8)


def test_nonlinear_model_matches_finite_differences():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, size=(60, 2))

    def predict(theta):
        return theta[0] * np.exp(-theta[1] * x[:, 0]) + np.tanh(theta[2] * x[:, 1])

    y = predict([2, 1, 0.5]) + 0.3 * rng.normal(size=60)
    theta = unregularized(torchreg.Regularized(Decay(), nn.MSELoss()), (x, y))
    c1, c2 = numerical_coefficients(lambda t: (predict(t) - y) ** 2, theta, theta[None], [np.eye(3)])
    result = torchreg.Regularized(Decay(), nn.MSELoss()).fit((x, y), method="plugin")
    assert result.path == "general"
    assert float(result.plugin_strength) == pytest.approx(c1[0] / c2[0, 0], rel=1e-5)


@pytest.mark.parametrize("form", ["vector", "dict"])
def test_several_strengths_match_finite_differences(form):
    x, y = make("logistic", d=2)
    theta = newton_fit("logistic", x, y, 0)
    design = np.c_[x, np.ones(len(x))]
    if form == "vector":
        regularizer, hessians = L2(per="feature"), [np.diag([1.0, 0, 0]), np.diag([0, 1.0, 0])]
        gradients = np.stack([hessian @ theta for hessian in hessians])
    else:
        regularizer = {"l2": L2(), "cosh": lambda parameters: parameters["bias"].cosh().sum()}
        gradients = np.array([[*theta[:2], 0], [0, 0, np.sinh(theta[2])]])
        hessians = [np.diag([1.0, 1, 0]), np.diag([0, 0, np.cosh(theta[2])])]
    c1, c2 = numerical_coefficients(
        lambda t: derivatives("logistic", design @ t, y.numpy())[0], theta, gradients, hessians
    )
    result = wrap("logistic", 2, regularizer).fit((x, y), method="plugin")
    assert result.plugin_strength.numpy() == pytest.approx(np.linalg.solve(c2, c1), rel=1e-5)


def related_tasks(d=6, tasks=3, rows=14, seed=0):
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(tasks), rows)
    x = rng.normal(size=(len(task), d)) * rng.lognormal(size=(tasks, d))[task]
    return x, task, (x * (1 + 0.5 * rng.normal(size=(tasks, d)))[task]).sum(1) + rng.normal(size=len(task))


def wrap_tasks(d=6, tasks=3, bias=False):
    return torchreg.Regularized(MultiTaskLinear(d, tasks, bias, dtype=torch.float64), nn.MSELoss(), TaskAffinity())


def test_matrix_solves_the_normal_equations_and_is_projected():
    x, task, y = related_tasks()
    parts = [(x[task == k], y[task == k]) for k in range(3)]
    weights = np.stack([np.linalg.lstsq(*part)[0] for part in parts])
    reg = wrap_tasks()
    result = reg.fit((x, task, y), method="plugin")
    raw, slope = result.plugin_strength.numpy(), np.zeros((3, 3))
    for k, (inputs, targets) in enumerate(parts):
        inverse = np.linalg.inv(2 * inputs.T @ inputs / len(y))
        scores = 2 * inputs * (inputs @ weights[k] - targets)[:, None]
        bias = inverse @ (2 * inputs.T @ (inputs @ inverse * scores).sum(1)) / len(y)
        slope[k] = weights @ (inverse @ weights.T @ raw[k] - 2 * bias)
        slope[k, k] -= np.square(scores @ inverse).sum() / len(y)
    assert slope + slope.T == pytest.approx(0, abs=1e-8 * np.abs(slope).max())
    values, vectors = np.linalg.eigh(raw)
    assert values[0] < 0 < values[-1]
    assert result.strength.numpy() == pytest.approx(vectors * values.clip(0) @ vectors.T)
    assert objective_gradient(reg, *map(torch.from_numpy, (x, task, y))) < 1e-8


@pytest.mark.parametrize("method", ["oracle_plugin", "plugin_cv"])
def test_other_methods_scale_the_plugins_matrix(method):
    data = related_tasks(d=12, rows=300)
    plain, result = (wrap_tasks(12, bias=True).fit(data, method=name) for name in ("plugin", method))
    values, vectors = torch.linalg.eigh(plain.plugin_strength)
    ratios = result.strength / (vectors * values.abs() @ vectors.T if method == "plugin_cv" else plain.strength)
    assert ratios.numpy() == pytest.approx(float(ratios[0, 0])) and ratios[0, 0] > 0
    assert method == "plugin_cv" or ratios[0, 0] < 1


def test_more_tasks_than_features_is_refused():
    with pytest.raises(FitError, match="more tasks than features"):
        wrap_tasks(2, 4).fit(related_tasks(2, 4), method="plugin")


def test_layer_norm_has_its_true_third_derivative():
    """PyTorch's own is silently wrong."""

    class Normalised(nn.Module):
        def __init__(self, by_hand):
            super().__init__()
            self.by_hand, self.theta = by_hand, nn.Parameter(torch.zeros(4, dtype=torch.float64))

        def forward(self, x):
            hidden = x + nn.functional.pad(self.theta, (0, 1))
            if not self.by_hand:
                return nn.functional.layer_norm(hidden, (5,))
            return (hidden - hidden.mean(1, True)) / (hidden.var(1, correction=0, keepdim=True) + 1e-5).sqrt()

    x = make("ridge")[0]
    y = nn.functional.layer_norm(x + torch.arange(5), (5,)) + 0.3 * torch.randn_like(x)
    found, expected = (
        torchreg.Regularized(Normalised(way), nn.MSELoss()).fit((x, y), method="plugin") for way in (0, 1)
    )
    assert found.terms == pytest.approx(expected.terms, rel=1e-7)


def test_softmax_shift_is_profiled():
    """Two classes with weights -w/2 and w/2 have half the penalty of the logistic weights w."""
    x, y = make("logistic")
    softmax = torchreg.Regularized(nn.Linear(5, 2, dtype=torch.float64), nn.CrossEntropyLoss())
    for method in ("plugin", "oracle_plugin"):
        expected = 2 * float(wrap("logistic").fit((x, y), method=method).strength)
        assert float(softmax.fit((x, y.long()), method=method).strength) == pytest.approx(expected, rel=1e-7)


def test_regularizer_that_couples_the_flat_direction_is_profiled():
    """Columns x and 3x under the penalty (a^2 + 2 b^2) / 2 are one column x under w^2 / 11."""
    x, y = make("poisson", d=2)
    doubled = wrap("poisson", 3, L2(matrix=np.diag([1.0, 1, 2]))).fit(
        (torch.cat([x, 3 * x[:, 1:]], 1), y), method="plugin"
    )
    single = wrap("poisson", 2, L2(matrix=np.diag([1, 2 / 11]))).fit((x, y), method="plugin")
    assert doubled.terms == pytest.approx(single.terms, rel=1e-8)
    assert doubled.training_loss == pytest.approx(single.training_loss, rel=1e-9)


def test_many_strengths_with_a_singular_hessian():
    x, y = make("logistic", d=3)
    softmax = torchreg.Regularized(nn.Linear(3, 2, dtype=torch.float64), nn.CrossEntropyLoss(), L2(per="feature"))
    result = softmax.fit((x, y.long()), method="plugin")
    expected = 2 * wrap("logistic", 3, L2(per="feature")).fit((x, y), method="plugin").plugin_strength
    assert result.status is Status.CONVERGED
    torch.testing.assert_close(result.plugin_strength, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", ["plugin", "oracle_plugin"])
def test_a_feature_that_is_always_zero_changes_nothing(method):
    x, y = make("logistic", 200)
    expected = wrap("logistic", 5, L2(per="feature")).fit((x, y), method=method).plugin_strength
    found = wrap("logistic", 6, L2(per="feature")).fit((torch.cat([x, 0 * x[:, :1]], 1), y), method=method)
    assert found.plugin_strength.tolist() == pytest.approx([*expected.tolist(), 0], rel=1e-6)


def test_negative_value_is_reported_and_the_refit_uses_zero():
    """Logistic weights come out too large, and a centre beyond them would pull them further."""
    x, y = make("logistic", d=1, signal=3)
    free = newton_fit("logistic", x, y, 0)
    reg = wrap("logistic", 1, L2(center=torch.tensor(40 * free[0])))
    result = reg.fit((x, y), method="plugin")
    assert result.plugin_strength < 0 and result.strength == 0 and result.status is Status.AT_ZERO
    assert flat(reg.model).numpy() == pytest.approx(free, rel=1e-7)


def test_zero_gradient_gives_infinity():
    x, y = np.array([[1.0], [1], [-1], [-1]]), np.array([1.0, 0, 1, 0])
    reg = wrap("logistic", 1)
    result = reg.fit((x, y), method="plugin")
    assert result.plugin_strength == torch.inf and result.status is Status.AT_INFINITY
    assert reg.penalty().isfinite() and flat(reg.model).abs().max() < 1e-9


def test_default_approaches_the_plugin_as_n_grows():
    def gap(n, seed):
        data = make("logistic", n, seed=seed)
        return abs(
            np.log(float(wrap("logistic").fit(data).strength / wrap("logistic").fit(data, method="plugin").strength))
        )

    gaps = [np.mean([gap(n, seed) for seed in range(3)]) for n in (100, 1000, 10_000)]
    assert gaps[0] > 3 * gaps[1] > 9 * gaps[2] and gaps[2] < 0.01


def separable(kind):
    x, y = make("logistic", 300)
    if kind == "separable":
        return x, (x[:, 0] > 0).double()
    x[:, 0] = ((torch.arange(len(x)) < 8) & (y == 1)).double()
    return (x, y) if kind == "quasi" else (x @ torch.randn(5, 5, dtype=x.dtype), y)


@pytest.mark.parametrize("method", ["plugin", "oracle_plugin", "plugin_cv"])
@pytest.mark.parametrize("kind", ["separable", "quasi", "quasi, rotated"])
def test_separable_data_is_refused(kind, method):
    reg = wrap("logistic")
    before = flat(reg.model)
    with pytest.raises(FitError, match=r'separable.*method="auto"'):
        reg.fit(separable(kind), method=method)
    assert flat(reg.model).equal(before) and reg.strength is None


def test_other_refusals():
    with pytest.raises(FitError, match=r'p >= n.*method="auto"'):
        wrap("ridge", 30).fit(make("ridge", 20, 30), method="plugin")
    with pytest.raises(torchreg.MemoryLimitError, match='method="auto"'):
        wrap("ridge", 60).fit(make("ridge", 100, 60), method="plugin", memory_limit=2**18)
    with pytest.raises(torchreg.InputError, match="independent"):
        wrap("ridge").fit(make("ridge"), method="plugin", groups=np.arange(80) // 2)
    factored = nn.Sequential(nn.Linear(5, 1, bias=False), nn.Linear(1, 1)).double()
    with pytest.raises(FitError, match='method="auto"'):
        torchreg.Regularized(factored, nn.MSELoss()).fit(make("ridge"), method="plugin")


def test_plugin_cv_picks_the_best_multiple_and_refits():
    data = make("ridge", 40, 20, signal=0.7)
    reg = wrap("ridge", 20)
    result = reg.fit(data, method="plugin_cv")
    assert len(result.curve) == 21
    assert [point.strength / float(result.plugin_strength) for point in result.curve] == pytest.approx(
        np.logspace(-5, 5, 21)
    )
    assert float(result.strength) == pytest.approx(min(result.curve, key=lambda point: point.risk).strength)
    assert result.strength > result.plugin_strength  # at p = n / 2 the plugin is far too weak
    assert objective_gradient(reg, *data) < 1e-8


@pytest.mark.parametrize("method", ["plugin", "oracle_plugin", "plugin_cv"])
def test_float32_model_and_device_discipline(method):
    x, y = make("softmax", 120)
    expected = wrap("softmax").fit((x, y), method=method).strength
    reg = wrap("softmax", dtype=torch.float32)
    with torch.device("meta"):  # a tensor made without device= would land here
        result = reg.fit((x.float(), y), method=method)
    torch.testing.assert_close(result.strength, expected.float(), rtol=1e-4, atol=0)
