"""The shortcuts that only large problems take give the answers of plain NumPy."""

import numpy as np
import pytest
import torch
from helpers import brute_force_risk, derivatives, flat, make, newton_fit, wrap
from torch import nn

from torchreg import L2, Regularized, Status
from torchreg.curvature import outputs
from torchreg.curvature.factor import Factor
from torchreg.losses import SmoothHinge
from torchreg.problem.products import lower_product, mirrored, product
from torchreg.tuning.descent import descend

HALVES = {
    "useful": lambda parameters: parameters["weight"][:, :20].square().sum() / 2,
    "noise": lambda parameters: parameters["weight"][:, 20:].square().sum() / 2,
}


def one_step_risk(kind, x, y, strength, weights):
    x, y = np.c_[x.numpy(), np.ones(len(x))], y.numpy()
    f = x @ weights
    _, slope, bend = derivatives(kind, f, y)
    hessian = x.T * bend @ x + np.diag(np.r_[np.full(x.shape[1] - 1, strength), 0])
    leverage = (x * np.linalg.solve(hessian, x.T).T).sum(1)
    return derivatives(kind, f + leverage * slope / (1 - leverage * bend), y)[0].mean()


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize(
    ("kind", "shape"),
    [("ridge", (8000, 120)), ("logistic", (8000, 60)), ("ridge", (300, 1300)), ("logistic", (300, 900))],
)
def test_float32_searches_end_in_the_float64_fit(kind, shape, precision):
    x, y = make(kind, *shape, signal=3)
    reg = wrap(kind, shape[1])
    torch.set_float32_matmul_precision(precision)
    try:
        result = reg.fit((x, y))
    finally:
        torch.set_float32_matmul_precision("highest")
    expected = newton_fit(kind, x, y, float(result.strength))
    assert np.linalg.norm(flat(reg).numpy() - expected) < (1e-7 if kind == "ridge" else 1e-5) * np.linalg.norm(expected)
    assert result.risk == pytest.approx(one_step_risk(kind, x, y, float(result.strength), expected), rel=2e-4)


@pytest.mark.parametrize("shape", [(8000, 120), (300, 1300)], ids=["tall", "wide"])
def test_a_signal_below_float32_rounding_is_found(shape):
    x, y = make("ridge", *shape, signal=10)
    faint = 3e-4 * x + torch.randn(len(x), 1, dtype=x.dtype)
    assert wrap("ridge", shape[1]).fit((faint, y)).risk < 1.05 * wrap("ridge", shape[1]).fit((x, y)).risk


def test_a_wide_fit_that_needs_no_penalty_is_at_zero():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 1300)) + 0.05 * rng.normal(size=(300, 1300))
    y = x @ rng.normal(size=1300)
    result = wrap("ridge", 1300).fit((x, y))
    tiny = wrap("ridge", 1300, strength=1e-6).fit((x, y), method="fixed")
    assert result.status in (Status.AT_ZERO, Status.CONVERGED)
    assert result.risk < 1.001 * tiny.risk


@pytest.mark.parametrize("per", ["model", "feature"])
def test_rows_without_curvature_can_be_left_out_of_the_dual(per, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 220)) + 0.3 * rng.normal(size=(200, 220))
    data = x, x[:, :20].sum(1) + rng.normal(size=200) > 0

    def fit(strength, method):
        reg = Regularized(nn.Linear(220, 1).double(), SmoothHinge(), L2(per=per), strength)
        return reg.fit(data, method=method), flat(reg)

    (whole, weights), tuned = fit(5.0, "fixed"), fit(None, "auto")[0]
    monkeypatch.setattr(outputs, "THINNED_FROM", 0)
    thinned, thinned_weights = fit(5.0, "fixed")
    assert "rows with curvature" in thinned.curvature
    assert "rows with curvature" not in whole.curvature
    torch.testing.assert_close(thinned_weights, weights, rtol=0, atol=1e-4)
    assert thinned.optimism == pytest.approx(whole.optimism, rel=0.03)
    assert fit(None, "auto")[0].risk == pytest.approx(tuned.risk, rel=0.03)


def test_regularizers_are_balanced_alike_without_a_factorization():
    x, y = make("logistic", 400, 20, signal=3)
    x = torch.cat([x, torch.randn(400, 20, dtype=x.dtype)], 1)
    held_out = wrap("logistic", 40, HALVES).fit((x, y), memory_limit=1000)
    assert held_out.curvature.startswith("diagonal")
    assert held_out.strength[1] > 10 * held_out.strength[0]
    there = wrap("logistic", 40, HALVES, strength=held_out.strength).fit((x, y), method="fixed")
    assert there.risk < 1.01 * wrap("logistic", 40, HALVES).fit((x, y)).risk


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [50, 210, 401])
def test_products_of_any_layout(size, dtype):
    whole = torch.randn(900, size + 3, dtype=dtype)
    for x in (whole[:, :size], whole[::2, 3:], whole.T.contiguous()[:size].T):
        expected = x.numpy().astype(float).T @ x.numpy()
        np.testing.assert_allclose(product(x.T, x), expected, atol=2e-3)
        np.testing.assert_allclose(mirrored(lower_product(x.T, x.T)), expected, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_with_a_vector_on_several_threads(dtype):
    x, v, u = (torch.randn(shape, dtype=dtype) for shape in ((2101, 1000), (1000, 1), (1, 2101)))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        np.testing.assert_allclose(product(x, v), x.numpy() @ v.numpy(), atol=1e-3)
        np.testing.assert_allclose(product(u, x), u.numpy() @ x.numpy(), atol=1e-3)
    finally:
        torch.set_num_threads(threads)


def test_a_large_factor_gives_the_inverse():
    x = np.random.default_rng(0).normal(size=(600, 451))
    root = Factor(torch.tensor(x.T @ x)).root
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(x.T @ x), atol=1e-12)


def test_descent_finds_the_bottom_of_a_valley():
    bottom, bend, seen = np.array([6.0, -4.0]), np.array([[30.0, 25.0], [25.0, 30.0]]), []

    def objective(position):
        seen.append((position - bottom) @ bend @ (position - bottom) / 2)
        return seen[-1], bend @ (position - bottom)

    descend(objective, np.zeros(2), 0.01)
    assert min(seen) < 0.05
    assert len(seen) < 15


@pytest.mark.parametrize("shape", [(8000, 120), (300, 1300)], ids=["tall", "wide"])
def test_an_offset_of_the_targets_changes_no_risk(shape):
    x, y = make("ridge", *shape)
    plain, shifted = (wrap("ridge", shape[1]).fit((x, y + offset)) for offset in (0, 1e7))
    assert shifted.risk == pytest.approx(plain.risk, rel=1e-4)


@pytest.mark.parametrize(("kind", "strength"), [("ridge", 1e-2), ("ridge", 1e-5), ("logistic", 1e-4)])
def test_a_weak_penalty_on_wide_data(kind, strength):
    x, y = make(kind, 300, 1300)
    reg = wrap(kind, 1300, strength=strength)
    assert reg.fit((x, y), method="fixed").status is Status.CONVERGED
    np.testing.assert_allclose(flat(reg), newton_fit(kind, x, y, strength), atol=1e-4)


def test_a_few_huge_rows_do_not_push_the_others_out_of_the_dual(monkeypatch):
    monkeypatch.setattr(outputs, "THINNED_FROM", 0)
    x, y = make("logistic", 100, 120)
    x[:3] *= 1e3
    reg = wrap("logistic", 120, strength=1e7)
    risk = reg.fit((x, y), method="fixed").risk
    assert risk == pytest.approx(one_step_risk("logistic", x, y, 1e7, flat(reg).numpy()), rel=1e-3)


def test_the_search_does_not_mine_the_rounding_error_of_an_interpolating_fit():
    for seed in range(10):
        x, y = make("ridge", 6, 160, seed, signal=30)
        x = x * torch.logspace(0, -5, 160)
        result = wrap("ridge", 160).fit((x, y))
        assert result.risk == pytest.approx(brute_force_risk("ridge", x, y, float(result.strength)), rel=1e-3)


@pytest.mark.parametrize("shape", [(3000, 120), (300, 1300)], ids=["tall", "wide"])
def test_a_common_factor_does_not_hide_the_signal_from_a_classifier(shape):
    x, y = make("logistic", *shape, signal=10)
    drowned = x + (1e4 if shape[0] > shape[1] else 300) * torch.randn(len(x), 1, dtype=x.dtype)
    assert wrap("logistic", shape[1]).fit((drowned, y)).risk < 1.1 * wrap("logistic", shape[1]).fit((x, y)).risk


def test_a_regularizer_without_a_slope_is_still_raised():
    x = torch.randn(1000, 40, dtype=torch.float64)
    y = x[:, :20].sum(1) / 2 + torch.randn(1000) / 2
    strength = wrap("ridge", 40, HALVES).fit((x, y)).strength
    assert strength[1] > 30 * strength[0]
