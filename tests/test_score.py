"""The score against real leave-one-out, and the fit against its stated objective."""

import numpy as np
import pytest
import torch
from helpers import brute_force_risk, flat, make, newton_fit, objective_gradient, wrap


@pytest.mark.parametrize("shape", [(40, 6), (15, 40)], ids=["tall", "wide"])
@pytest.mark.parametrize("strength", [1e-5, 3.0, 1e7])
def test_ridge_score_is_leave_one_out(shape, strength):
    x, y = make("ridge", *shape)
    result = wrap("ridge", shape[1], strength=strength).fit((x, y), method="fixed")
    assert result.risk == pytest.approx(brute_force_risk("ridge", x, y, strength), rel=1e-6)


@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_score_is_close_to_leave_one_out(kind):
    x, y = make(kind, 120)
    result = wrap(kind).fit((x, y))
    assert result.risk == pytest.approx(brute_force_risk(kind, x, y, float(result.strength)), rel=3e-3)


@pytest.mark.parametrize("shape", [(60, 6), (20, 50)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["ridge", "logistic", "poisson"])
def test_fixed_fit_matches_newton(kind, shape):
    x, y = make(kind, *shape)
    reg = wrap(kind, shape[1], strength=2.0)
    reg.fit((x, y), method="fixed")
    np.testing.assert_allclose(flat(reg), newton_fit(kind, x, y, 2.0), atol=1e-8)


@pytest.mark.parametrize("shape", [(80, 5), (20, 50)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", ["ridge", "logistic", "poisson", "softmax"])
def test_fit_minimises_the_users_own_objective(kind, shape):
    x, y = make(kind, *shape)
    reg = wrap(kind, shape[1])
    reg.fit((x, y))
    assert objective_gradient(reg, x, y) < 1e-6


@pytest.mark.parametrize("shape", [(48, 4), (24, 40)], ids=["tall", "wide"])
def test_group_score_is_leave_one_group_out(shape):
    x, y = make("ridge", *shape)
    groups = torch.arange(shape[0]).square() % 11
    result = wrap("ridge", shape[1]).fit((x, y), groups=groups)
    assert result.risk == pytest.approx(brute_force_risk("ridge", x, y, float(result.strength), groups), rel=1e-8)


def test_weighted_score_leaves_whole_rows_out():
    x, y = make("ridge", 40)
    weights = torch.rand(40) * 7
    result = wrap("ridge").fit((x, y), sample_weight=weights)
    expected = brute_force_risk("ridge", x, y, float(result.strength), weights=weights.double())
    assert result.risk == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_rows_repeated_as_one_group_give_the_distinct_rows_fit(kind):
    x, y = make(kind)
    distinct, repeated = wrap(kind), wrap(kind)
    distinct.fit((x, y))
    repeated.fit((x.repeat(5, 1), y.repeat(5)), groups=torch.arange(80).repeat(5))
    np.testing.assert_allclose(repeated(x).detach(), distinct(x).detach(), atol=2e-3)
