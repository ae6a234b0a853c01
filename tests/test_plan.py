"""The route of a fit depends on what the model computes, not on how it is written."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import LOSSES, brute_force_risk, make, objective_gradient, only_forms, wrap
from scipy.optimize import least_squares
from torch import nn

from torchreg import L2, InputError, Regularized, Status
from torchreg.curvature.approximate import DiagonalForm
from torchreg.curvature.coupled import CoupledForm
from torchreg.curvature.gauss_newton import GaussNewtonDualForm
from torchreg.wrapped.layers import differentiable


class Written(nn.Module):
    """A function of the input and of parameters of the given shapes."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(0.3 * torch.randn(shape, dtype=torch.float64)))

    def forward(self, x):
        return self.function(x, *self.parameters())


LINEAR = {
    "transposed": lambda k: Written(lambda x, b, w: x @ w + b, bias=(k,), w=(6, k)),
    "sum": lambda k: Written(lambda x, v, b, w: x[:, :2] @ v.T + x[:, 2:] @ w.T + b, v=(k, 2), bias=(k,), w=(k, 4)),
    "elementwise": lambda k: Written(lambda x, w, b: (x[:, None] * w).sum(2) + b, w=(k, 6), bias=(k,)),
}


@pytest.mark.parametrize("kind", ["ridge", "poisson", "softmax"])
@pytest.mark.parametrize("way", LINEAR)
def test_a_linear_model_gives_the_same_fit_however_it_is_written(way, kind):
    x, y = make(kind, 80, 6)
    x[:, 1], x[:, 3] = 0, x[:, 4]
    plain, written = wrap(kind, 6), Regularized(LINEAR[way](3 if kind == "softmax" else 1), LOSSES[kind]())
    expected, result = plain.fit((x, y)), written.fit((x, y))
    assert (result.path, result.curvature) == ("affine", expected.curvature)
    assert float(result.strength) == pytest.approx(float(expected.strength), rel=1e-4)
    centred = [outputs - outputs.mean() * (kind == "softmax") for outputs in (written(x), plain(x))]
    torch.testing.assert_close(*centred, rtol=0, atol=1e-4)


def test_a_wide_sum_of_linear_models_is_exact():
    x, y = make("ridge", 20, 6000)
    model = Written(lambda x, v, w, b: x[:, :50] @ v + x[:, 50:] @ w + b, v=(50,), w=(5950,), bias=())
    result = Regularized(model, nn.MSELoss(), strength=3000.0).fit((x, y), method="fixed")
    narrow = x @ torch.linalg.qr(x.T).Q  # the same inner products in 20 columns
    assert (result.path, result.risk) == ("affine", pytest.approx(brute_force_risk("ridge", narrow, y, 3000.0)))


def test_a_large_table_of_effects_reaches_the_minimum_without_its_jacobian():
    ids = torch.randint(3000, (6000, 2))
    y = torch.randn(3000, dtype=torch.float64)[ids].sum(1) + torch.randn(6000)
    reg = Regularized(Written(lambda ids, w: w[ids].sum(1), w=(3000,)), nn.MSELoss(), strength=2.0)
    assert reg.fit((ids, y), method="fixed").path == "affine"
    x = scipy.sparse.csr_array((np.ones(12_000), (np.arange(12_000) // 2, ids.flatten().numpy())))
    expected = scipy.sparse.linalg.lsqr(x, y.numpy(), damp=1.0, atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(reg.model.w.detach(), expected, atol=2e-3)


def test_a_model_that_bends_only_on_late_rows_is_not_affine():
    x, y = make("ridge", 60, 3)
    x[:40, 2] = 0
    reg = Regularized(Written(lambda x, w, a: x[:, :2] @ w + x[:, 2] * a.exp(), w=(2,), a=()), nn.MSELoss())
    assert reg.fit((x, y)).path == "general"
    assert objective_gradient(reg, x, y) < 1e-5


KINKS = {
    "relu": torch.relu,
    "clamp": lambda h: h.clamp(min=0),
    "where": lambda h: torch.where(h > 0, h, 0),
    "abs": lambda h: (h + h.abs()) / 2,
    "mask": lambda h: h * (h > 0),
}


def test_every_way_to_write_a_relu_takes_one_route():
    results = []
    for kink in KINKS.values():
        torch.manual_seed(0)
        model = Written(lambda x, w, v, kink=kink: kink(x @ w) @ v, w=(5, 4), v=(4,))
        results.append(Regularized(model, nn.MSELoss(), strength=1.0).fit(make("ridge", 40), method="fixed"))
    assert {result.plan for result in results} == {results[0].plan}
    assert (results[0].path, "kinks" in results[0].plan) == ("network", True)


@pytest.mark.parametrize("smooth", [lambda h: h.exp().clamp(min=1e-30), nn.functional.elu, lambda h: (30 * h).tanh()])
def test_a_guard_that_never_acts_is_no_kink(smooth):
    reg = Regularized(Written(lambda x, w: smooth(x @ w), w=(5,)), nn.MSELoss(), strength=5.0)
    assert reg.fit(make("ridge", 40), method="fixed").path == "general"


def test_hundreds_of_non_linear_parameters_get_the_least_squares_minimum():
    x = torch.rand(80, 400, dtype=torch.float64) / 200
    y = (-x @ torch.linspace(0, 6, 400, dtype=torch.float64).sin().exp()).exp() + 0.01 * torch.randn(80)
    model = Written(lambda x, u: (-x @ u.exp()).exp(), u=(400,))
    result = Regularized(model, nn.MSELoss(), strength=2e-4).fit((x, y), method="fixed")
    x, y, ridge = x.numpy(), y.numpy(), 1e-2 * np.eye(400)
    expected = least_squares(
        lambda u: np.r_[np.exp(-x @ np.exp(u)) - y, ridge @ u],
        np.zeros(400),
        lambda u: np.r_[-np.exp(-x @ np.exp(u))[:, None] * x * np.exp(u), ridge],
        method="lm",
        ftol=1e-12,
    )
    assert (result.path, result.status) == ("general", Status.CONVERGED)
    np.testing.assert_allclose(model.u.detach(), expected.x, atol=1e-3)


@pytest.mark.parametrize("groups", [None, np.arange(24) // 2], ids=["rows", "groups"])
@pytest.mark.parametrize("kind", ["ridge", "softmax"])
def test_gauss_newton_agrees_in_the_primal_the_dual_and_without_a_matrix(kind, groups, monkeypatch):
    data, count, found = make(kind, 24, 150), 3 if kind == "softmax" else 1, []
    for form in (CoupledForm, GaussNewtonDualForm, DiagonalForm):
        torch.manual_seed(0)
        model = Written(lambda x, w, b: x @ w.sinh() + b, w=(150, count), bias=(count,))
        with monkeypatch.context() as patch:
            only_forms(patch, lambda offer, form=form: isinstance(offer, form))
            reg = Regularized(model, LOSSES[kind](), strength=100.0)
            found.append((reg.fit(data, method="fixed", groups=groups).risk, model.w.detach()))
    assert found[1][0] == pytest.approx(found[0][0], rel=5e-3)
    for _, weights in found[1:]:
        torch.testing.assert_close(weights, found[0][1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("path", ["affine", "general", "network"])
def test_the_user_can_overrule_the_plan(path):
    data = make("ridge", 200)
    result = wrap("ridge").fit(data, path=path)
    assert result.path == path
    assert result.plan.startswith(f"{path} path: ")
    assert result.plan in str(result)
    assert result.training_loss == pytest.approx(wrap("ridge").fit(data).training_loss, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "afine"}, "Did you mean 'affine'"),
        ({"path": "affine"}, "not affine"),
        ({"path": "general", "trainer": print}, "takes no trainer"),
        ({"path": "network", "method": "plugin"}, "needs exact fits"),
    ],
)
def test_an_impossible_path_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Regularized(Written(lambda x, w: (x @ w).tanh(), w=(5,)), nn.MSELoss()).fit(make("ridge"), **options)


def test_the_score_names_what_chose_the_strength():
    data = make("ridge", 200)
    assert wrap("ridge").fit(data).score == "one-step leave-one-out"
    assert wrap("ridge").fit(data, method="plugin").score == "the plugin"
    sparse = data[0], data[0][:, 0] + 0.1 * data[1].sin()
    assert "evidence" in wrap("ridge", regularizer=L2(per="feature")).fit(sparse).score


@pytest.mark.parametrize("columns", [1500, 5000, 5200])
def test_no_width_of_sparse_features_gets_a_dense_matrix(columns):
    x = scipy.sparse.random(2000, columns, 20 / columns, "csr", random_state=np.random.default_rng(0))
    y = x @ np.random.default_rng(0).normal(size=columns) > 0
    result = Regularized(nn.Linear(columns, 1), nn.BCEWithLogitsLoss(), strength=1.0).fit((x, y), method="fixed")
    assert result.curvature.startswith("diagonal")


def test_overlapping_fits_leave_global_settings_as_they_were():
    def settings():
        backends = torch.backends
        return backends.mkldnn.enabled, backends.cudnn.enabled, backends.cuda.flash_sdp_enabled()

    before, model = settings(), nn.LSTM(2, 2)
    first, second = differentiable(model), differentiable(model)
    with ThreadPoolExecutor(1) as other:  # the first to begin is the first to end
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert settings() == (False, False, False)
        other.submit(second.__exit__, None, None, None).result()
    assert settings() == before


@pytest.mark.parametrize(("noise", "path", "most"), [(0.5, "network", 0.4), (0.0, "general", 1e-4)])
def test_hidden_units_get_exact_fits_where_training_is_what_limits_them(noise, path, most):
    x = torch.randn(1150, 3, dtype=torch.float64)
    y = (x @ torch.randn(3, 2, dtype=torch.float64)).tanh().sum(1, keepdim=True) + noise * torch.randn(1150, 1)
    model = nn.Sequential(nn.Linear(3, 10), nn.Tanh(), nn.Linear(10, 1)).double()
    result = Regularized(model, nn.MSELoss(), strength=noise or 1e-3).fit((x[:150], y[:150]), method="fixed")
    assert result.path == path
    assert nn.functional.mse_loss(model(x[150:]), y[150:]) < most
