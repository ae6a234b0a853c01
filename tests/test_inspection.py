"""`inspect` against real refits, mgcv and fresh rows."""

import numpy as np
import pytest
import torch
from helpers import make, newton_fit, wrap
from likelihood_data import sample
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchreg import L2, InputError, Regularized, TaskAffinity, losses
from torchreg.models import KernelMachine, MultiTaskLinear


def inspected(reg, data, **options):
    reg.fit(data, method="auto" if reg.strength is None else "fixed", **options)
    return reg.inspect(data, **options)


@pytest.mark.parametrize(("kind", "d", "tolerance"), [("ridge", 5, 1e-6), ("ridge", 90, 1e-6), ("logistic", 5, 0.05)])
@pytest.mark.parametrize("grouped", [False, True])
def test_left_out_outputs_are_those_of_refits(kind, d, tolerance, grouped):
    x, y = sample(kind, 60, d)
    x, weights, groups = x + 10, (np.arange(60) % 3 + 1) / 2, np.arange(60) % (20 if grouped else 60)
    found = inspected(wrap(kind, d, strength=3.0), (x, y), sample_weight=weights, groups=groups if grouped else None)
    real = np.empty(60)
    for out in groups == np.unique(groups)[:, None]:
        w = newton_fit(kind, x[~out] - 10, y[~out], 3.0, weights[~out])
        real[out] = (x[out] - 10) @ w[:-1] + w[-1]
    np.testing.assert_allclose(found.outputs[:, 0], real, atol=tolerance * (1 + 2 * grouped * (kind != "ridge")))
    if kind == "ridge":
        np.testing.assert_allclose(found.losses, (real - y) ** 2, atol=1e-6)


def test_left_out_softmax_is_close_to_refits():
    x, y = sample("softmax", 50)
    found = inspected(wrap("softmax", strength=3.0), (x, y))
    kept = ~np.eye(50, dtype=bool)
    real = [LogisticRegression(C=1 / 3).fit(x[rows], y[rows]).predict_proba(x[~rows])[0] for rows in kept]
    np.testing.assert_allclose(found.outputs.softmax(1), real, atol=0.01)


# gam(y ~ x, paraPen=list(x=list(diag(5), sp=))) of mgcv 1.8.41: the summed edf, then se.fit at the first rows plus 1
MGCV = {
    ("ridge", False): [5.5892501, 0.2623307, 0.3292362, 0.2248542],
    ("ridge", True): [5.5836839, 0.2524778, 0.3246806, 0.2269998],
    ("logistic", False): [3.7544977, 0.4379101, 0.5591462, 0.3797426],
    ("poisson", False): [5.4924602, 0.2128596, 0.2443543, 0.1737855],
}


@pytest.mark.parametrize(("kind", "weighted"), MGCV)
@pytest.mark.parametrize("shift", [0, 50])
def test_effective_parameters_and_standard_errors_are_mgcvs(kind, weighted, shift):
    x, y = sample(kind)
    weights = np.arange(120) % 3 + 1 if weighted else None
    found = inspected(wrap(kind, strength=20.0), (x + shift, y), sample_weight=weights)
    ours = [found.effective_parameters, *found.standard_error(x[:3] + 1 + shift)[:, 0]]
    np.testing.assert_allclose(ours, MGCV[kind, weighted], rtol=2e-6)


def test_wide_leverage_and_standard_errors():
    x, y = sample("ridge", 30, 80)
    found, design = inspected(wrap("ridge", 80, strength=100.0), (x, y)), np.c_[x, np.ones(30)]
    inverse = np.linalg.inv(design.T @ design + np.diag([50.0] * 80 + [0]))
    hat = design @ inverse @ design.T
    np.testing.assert_allclose(found.leverage, hat.diagonal())
    noise = np.square(y - hat @ y).sum() / (30 - hat.trace())
    np.testing.assert_allclose(found.standard_error(x)[:, 0], np.sqrt(noise * hat.diagonal()))


def test_a_probability_has_its_logits_error_times_the_slope():
    x, y = make("logistic")
    reg = Regularized(nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()).double(), nn.BCELoss(), strength=2.0)
    chances, logits = inspected(reg, (x, y)), inspected(wrap("logistic", strength=2.0), (x, y))
    torch.testing.assert_close(chances.outputs, logits.outputs.sigmoid())
    torch.testing.assert_close(chances.standard_error(x), logits.standard_error(x) * (reg(x) * (1 - reg(x))).detach())


def test_copies_in_one_group_do_not_shrink_the_standard_error():
    x, y = make("ridge", 200)
    once = inspected(wrap("ridge", strength=1.0), (x, y)).standard_error(x)
    copies = inspected(wrap("ridge", strength=5.0), (x.repeat(5, 1), y.repeat(5)), groups=torch.arange(1000) % 200)
    assert (copies.standard_error(x) / once).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "loss", "outputs"),
    [
        ("ridge", nn.MSELoss(), 1),
        ("gamma", losses.Gamma(), 1),
        ("negative_binomial", losses.NegativeBinomial(), 1),
        ("gaussian", losses.Gaussian(), 2),
    ],
)
def test_intervals_cover_new_rows(kind, loss, outputs):
    x, y = map(torch.tensor, sample(kind, 5000, 30))
    found = inspected(Regularized(nn.Linear(30, outputs), loss), (x[:400], y[:400]))
    low, high = found.interval(x[400:], level=0.8)
    assert ((low[:, 0] <= y[400:]) & (y[400:] <= high[:, 0])).double().mean() == pytest.approx(0.8, abs=0.05)
    assert found.standard_error(x[:3]).shape == (3, outputs)


def test_too_few_rows_give_no_finite_interval():
    x, y = make("ridge", 8)
    assert inspected(wrap("ridge"), (x, y)).interval(x, 0.95)[1].isinf().all()


def test_a_shuffling_loader_is_read_in_row_order():
    x, y = make("ridge")
    shuffled = inspected(wrap("ridge", strength=1.0), DataLoader(TensorDataset(x, y), 16, shuffle=True))
    torch.testing.assert_close(shuffled.outputs, inspected(wrap("ridge", strength=1.0), (x, y)).outputs)


def test_other_models_agree_with_their_own_risk():
    x, y = make("ridge", 120)
    task, survival = torch.arange(120) % 6, sample("cox")
    for model, loss, regularizer, data in [
        (MultiTaskLinear(5, 6), nn.MSELoss(), TaskAffinity(), (x, task, y)),
        (KernelMachine(width=3.0), nn.MSELoss(), L2(), (x, y)),
        (nn.Sequential(nn.Linear(5, 1), nn.Softplus()), nn.MSELoss(), L2(), (x, y)),
        (nn.Linear(5, 1), nn.MSELoss(), L2(), (x.to_sparse(), y)),
        (nn.Linear(5, 1), losses.Cox(), L2(), survival),
    ]:
        reg = Regularized(model, loss, regularizer)
        risk, found = reg.fit(data).risk, reg.inspect(data)
        assert found.losses.mean() == pytest.approx(risk, rel=0.03)
        if data is not survival:
            assert 2 < found.effective_parameters < 40
            assert 0.05 < found.standard_error(*data[:-1]).mean() < 0.6


def test_bad_calls():
    x, y = make("ridge")
    reg = wrap("ridge", dtype=torch.float32)
    with pytest.raises(InputError, match="Call fit first"):
        reg.inspect((x, y))
    found = inspected(reg, (x, y))
    for data, message in [((x[1:], y[1:]), "fitted on 80"), (make("ridge", seed=1), "not the exact fit")]:
        with pytest.raises(InputError, match=message):
            reg.inspect(data)
    with pytest.raises(InputError, match="between 0 and 1"):
        found.interval(x, level=90)
    with pytest.raises(InputError, match="cannot take inputs"):
        found.standard_error(x[:, :4])
    with pytest.raises(InputError, match="for regression"):
        inspected(wrap("logistic"), make("logistic")).interval(x)
