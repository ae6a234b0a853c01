"""Least squares in an eigenbasis, against NumPy refits without each row or group."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchreg import L2, Regularized, Status


def data(n, d, count, seed=0, sizes=None):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n + 1000, d)) + 0.5
    sizes = np.geomspace(0.1, 3, count) if sizes is None else sizes
    y = x @ (rng.normal(size=(d, count)) * sizes / d**0.5) + rng.normal(size=(len(x), count)) + 2
    return (x[:n], y[:n]), (x[n:], y[n:])


def solved(x, y, weights, strengths):
    """(D + 1, K) for `strengths` (D, K), with the penalty as further rows."""
    roots, d = np.sqrt(weights * 2 / y.shape[1])[:, None], x.shape[1]
    rows, targets = np.c_[x, np.ones(len(x))] * roots, np.r_[y * roots, np.zeros((d, y.shape[1]))]
    systems = [np.r_[rows, np.eye(d, d + 1) * np.sqrt(column)[:, None]] for column in strengths.T]
    return np.stack([np.linalg.lstsq(*pair, rcond=None)[0] for pair in zip(systems, targets.T, strict=True)], 1)


def refitted_risk(x, y, weights, groups, strengths):
    total = 0
    for group in np.unique(groups):
        held = groups == group
        theta = solved(x, y, weights * ~held, strengths)
        total += weights[held] @ ((x[held] @ theta[:-1] + theta[-1] - y[held]) ** 2).mean(1)
    return total / len(x)


class Banded(nn.Module):
    def __init__(self, bands, width, count):
        super().__init__()
        self.bands = nn.ModuleList(nn.Linear(width, count, bias=not band).double() for band in range(bands))

    def forward(self, x):
        return sum(band(part) for band, part in zip(self.bands, x.chunk(len(self.bands), 1), strict=True))


def error(reg, test):
    return float((reg(torch.tensor(test[0])).detach() - torch.tensor(test[1])).square().mean())


GROUPS = {"rows": None, "uneven groups": np.arange(36) ** 2 // 150, "blocks": np.arange(36) // 13}


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
@pytest.mark.parametrize("d", [6, 90], ids=["tall", "wide"])
@pytest.mark.parametrize("per", ["model", "output", "band"])
def test_the_fit_and_its_risk_are_those_of_refits(per, d, groups):
    (x, y), _ = data(36, d, 3, sizes=np.array([1, 2, 4]))
    weights = np.r_[0, np.random.default_rng(1).uniform(0.5, 2, 35)]
    weights /= weights.mean()
    model = Banded(2 if per == "band" else 1, d // 2 if per == "band" else d, 3)
    reg = Regularized(model, nn.MSELoss(), L2(per="model" if per == "model" else "output"))
    result = reg.fit((x, y), sample_weight=weights, groups=groups)
    assert "eigenbasis" in result.plan
    assert ("dual" in result.curvature) == (d > 36)
    table = result.strength.numpy().reshape(len(model.bands), -1)
    strengths = np.broadcast_to(table.repeat(d // len(table), 0), (d, 3))
    theta = torch.cat([*(band.weight for band in model.bands), model.bands[0].bias[:, None]], 1).detach().T
    np.testing.assert_allclose(theta, solved(x, y, weights, strengths), atol=1e-5)
    units = np.arange(36) if groups is None else groups
    risks = [refitted_risk(x, y, weights, units, strengths * factor) for factor in (1, 1.001, 0.8, 1.25)]
    assert result.risk == pytest.approx(risks[0], rel=1e-6)
    assert sum(result.terms) == pytest.approx((risks[1] - risks[0]) / 0.001, abs=1e-3 * risks[0])
    assert risks[0] < (1.001 if per == "model" else 1.03) * min(risks[2:])  # many are shrunk together


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("blocks", [4, 40])
def test_float32_residuals_of_many_targets_give_the_same_risk(blocks, offset):
    (x, y), _ = data(400, 50, 300)
    groups = np.arange(400) % blocks
    result = Regularized(nn.Linear(50, 300).double(), nn.MSELoss()).fit((x, y + offset), groups=groups)
    ones, expected = np.c_[x, np.ones(400)], 0
    for held in groups == np.arange(blocks)[:, None]:
        gram = ones[~held].T @ ones[~held] + np.diag([float(result.strength) * 150] * 50 + [0])
        expected += ((ones[held] @ np.linalg.solve(gram, ones[~held].T @ y[~held]) - y[held]) ** 2).sum() / y.size
    assert result.risk == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("n", [40, 61, 200], ids=["wide", "square", "tall"])
def test_a_strength_per_target_gains_where_they_differ_and_loses_little_where_they_do_not(n):
    def ratio(sizes):
        train, test = data(n, 59, 120, sizes=sizes)
        each, one = (Regularized(nn.Linear(59, 120).double(), nn.MSELoss(), L2(per=per)) for per in ("output", "model"))
        assert each.fit(train).status is one.fit(train).status is Status.CONVERGED
        return error(each, test) / error(one, test)

    assert ratio(np.geomspace(0.05, 4, 120)) < 0.97
    assert ratio(np.ones(120)) < 1.01


def test_each_target_finds_its_band():
    own = np.arange(60) % 3
    train, test = data(150, 60, 60, sizes=2.0 * (np.arange(60)[:, None] // 20 == own))
    banded = Regularized(
        Banded(3, 20, 60), nn.MSELoss(), {f"{k}": L2(f"bands.{k}.weight", per="output") for k in range(3)}
    )
    plain = Regularized(Banded(1, 60, 60), nn.MSELoss(), L2(per="output"))
    plain.fit(train)
    assert (banded.fit(train).strength.view(3, 60).argmin(0).numpy() == own).all()
    assert error(banded, test) < 0.9 * error(plain, test)


def test_constant_targets_and_features_in_other_units_are_fitted():
    (x, y), (new_x, new_y) = data(200, 10, 40)
    units = np.geomspace(1e-7, 1, 10)
    y[:, :2] = new_y[:, :2] = [0, 5]
    reg = Regularized(nn.Linear(10, 40).double(), nn.MSELoss(), L2(per="output"))
    reg.fit((x * units, y))
    assert error(reg, (new_x * units, new_y)) < 1.08


def test_centred_wide_features_without_an_intercept_score_as_with_one():
    (x, y), _ = data(30, 80, 40)
    x, y = x - x.mean(0), y - y.mean(0)
    free, without = (Regularized(nn.Linear(80, 40, bias).double(), nn.MSELoss()).fit((x, y)) for bias in (True, False))
    assert "eigenbasis" in without.plan
    assert without.risk == pytest.approx(free.risk, rel=1e-4)


def test_a_target_without_noise_is_not_shrunk():
    (x, y), _ = data(200, 10, 40)
    y[:, 0] = x.sum(1)
    model = nn.Linear(10, 40).double()
    Regularized(model, nn.MSELoss(), L2(per="output")).fit((x, y))
    np.testing.assert_allclose(model.weight[0].detach(), 1, atol=1e-5)


@pytest.mark.parametrize("d", [6, 90], ids=["tall", "wide"])
def test_given_strengths_per_target_share_one_basis(d):
    (x, y), _ = data(36, d, 5)
    model, strengths = nn.Linear(d, 5).double(), np.geomspace(1e-4, 1e4, 5)
    result = Regularized(model, nn.MSELoss(), L2(per="output"), strengths).fit((x, y), method="fixed")
    assert "eigenbasis" in result.plan
    expected = solved(x, y, np.ones(36), np.tile(strengths, (d, 1)))
    np.testing.assert_allclose(model.weight.detach().T, expected[:-1], atol=1e-7)


@pytest.mark.parametrize("groups", list(GROUPS.values())[1:], ids=list(GROUPS)[1:])
@pytest.mark.parametrize("d", [6, 90], ids=["tall", "wide"])
def test_outputs_share_the_removal_of_a_group_under_any_strengths(d, groups):
    (x, y), _ = data(36, d, 3)
    weights, strengths = np.r_[0, np.full(35, 36 / 35)], np.geomspace(0.1, 10, d)
    reg = Regularized(nn.Linear(d, 3).double(), nn.MSELoss(), L2(per="feature"), strengths)
    result = reg.fit((x, y), method="fixed", sample_weight=weights, groups=groups)
    assert result.risk == pytest.approx(refitted_risk(x, y, weights, groups, np.tile(strengths, (3, 1)).T), rel=1e-6)


def test_constant_features_need_no_weights():
    (x, y), _ = data(50, 4, 40)
    result = Regularized(nn.Linear(4, 40).double(), nn.MSELoss(), L2(per="output")).fit((0 * x + 1, y))
    assert result.status is Status.AT_INFINITY


@pytest.mark.parametrize("groups", [None, np.arange(1000) // 200], ids=["rows", "blocks"])
@pytest.mark.parametrize("per", ["model", "output"])
def test_nothing_as_large_as_the_targets_is_made(per, groups):
    (x, y), _ = data(1000, 10, 2000)
    y, large = torch.tensor(y), set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.untyped_storage().nbytes() >= y.nbytes / 2:
                large.add(made.untyped_storage().data_ptr())
            return made

    with Watch():
        Regularized(nn.Linear(10, 2000).double(), nn.MSELoss(), L2(per=per)).fit((x, y), groups=groups)
    assert large == {y.data_ptr()}
