"""Many strengths, centres, matrices, functions and dicts."""

import numpy as np
import pytest
import torch
from helpers import flat, make, newton_fit, objective_gradient, wrap
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

from torchreg import L2, Regularized

DIFFERENCES = torch.eye(5).diff(dim=0).double()


def roughness(parameters):
    return parameters["weight"].diff().square().sum() / 2


REGULARIZERS = {
    "layer": L2(per="layer"),
    "feature": L2(per="feature"),
    "output": L2(per="output"),
    "groups": L2(per={"first": [0, 1], "middle": slice(2, 4)}),
    "labels": L2(per=["a", "b", "a", "b", "c"]),
    "center": L2(center=torch.tensor([0.5, 0, -0.5, 0, 1])),
    "matrix": L2(matrix=DIFFERENCES.T @ DIFFERENCES),
    "matrix per output": L2(matrix=DIFFERENCES.T @ DIFFERENCES + torch.eye(5), per="output"),
    "soft L1": lambda parameters: (parameters["weight"].square() + 1e-2).sqrt().sum(),
    "quartic": lambda parameters: parameters["weight"].pow(4).sum(),
    "squared norm": lambda parameters: parameters["weight"].norm() ** 2,
    "concave": lambda parameters: parameters["weight"].square().log1p().sum(),
    "dict": {"size": L2(per="feature"), "roughness": roughness},
}


@pytest.mark.parametrize("name", REGULARIZERS)
@pytest.mark.parametrize("kind", ["ridge", "softmax"])
def test_the_fit_minimises_loss_plus_penalty_and_can_be_repeated(kind, name):
    x, y = make(kind)
    reg = wrap(kind, regularizer=REGULARIZERS[name])
    result = reg.fit((x, y))
    assert objective_gradient(reg, x, y) < 1e-6
    assert (result.strength > 0).all()
    for strength in (result.strength, result.strength_by_name):
        again = wrap(kind, regularizer=REGULARIZERS[name], strength=strength)
        assert again.fit((x, y), method="fixed").risk == pytest.approx(result.risk, rel=1e-6)


def test_units_are_those_of_scikit_learn():
    x, y = make("logistic")
    reg = wrap("logistic", strength=4.0)
    result = reg.fit((x, y), method="fixed")
    np.testing.assert_allclose(flat(reg)[:5], LogisticRegression(C=1 / 4, tol=1e-10).fit(x, y).coef_[0], atol=1e-6)
    assert result.weight_decay == 4 / 80
    targets = torch.randn(80, 3).double()
    reg = Regularized(nn.Linear(5, 3).double(), nn.MSELoss(), strength=2 * 7 / 3)
    reg.fit((x, targets), method="fixed")
    np.testing.assert_allclose(reg.model.weight.detach(), Ridge(alpha=7).fit(x, targets).coef_, atol=1e-10)


def test_named_groups_take_their_own_strengths():
    x, y = make("logistic")
    reg = wrap("logistic", regularizer=REGULARIZERS["groups"], strength={"first": 1, "middle": 10, "rest": 100})
    assert list(reg.fit((x, y), method="fixed").strength_by_name) == ["first", "middle", "rest"]
    np.testing.assert_allclose(flat(reg), newton_fit("logistic", x, y, [1, 1, 10, 10, 100]), atol=1e-8)


def test_a_matrix_matches_its_closed_form_and_the_same_function():
    x, y = make("ridge")
    reg = wrap("ridge", regularizer=REGULARIZERS["matrix"])
    result = reg.fit((x, y))
    centred = x - x.mean(0)
    system = 2 * centred.T @ centred + result.strength * DIFFERENCES.T @ DIFFERENCES
    torch.testing.assert_close(flat(reg)[:5], torch.linalg.solve(system, 2 * centred.T @ y))
    assert wrap("ridge", regularizer=roughness).fit((x, y)).risk == pytest.approx(result.risk, rel=1e-7)


def test_a_center_is_copied_and_shrunk_towards():
    model = nn.Linear(5, 1).double()
    before = model.weight.detach().clone()
    Regularized(model, nn.MSELoss(), L2(center=model), strength=1e12).fit(make("ridge"), method="fixed")
    torch.testing.assert_close(model.weight.detach(), before)


def held_out_loss(per, weights, seed):
    x = torch.randn(3200, len(weights), generator=torch.Generator().manual_seed(seed)).double()
    y = x @ weights.double() + torch.randn(3200)
    reg = wrap("ridge", len(weights), L2(per=per))
    reg.fit((x[:200], y[:200]))
    return (reg(x[200:])[:, 0] - y[200:]).square().mean().item()


@pytest.mark.parametrize(("useful", "most"), [(8, 0.75), (100, 1.02)])
def test_a_strength_per_feature_helps_if_few_are_useful_and_never_hurts(useful, most):
    weights = torch.cat([torch.randn(useful), torch.zeros(100 - useful)])
    weights *= 1.6 / weights.norm()
    one, each = (sum(held_out_loss(per, weights, seed) for seed in range(4)) for per in ("model", "feature"))
    assert each < most * one


def test_a_strength_per_output_follows_each_outputs_noise():
    x = torch.randn(150, 40).double()
    y = x @ torch.randn(40, 2).double() / 6 + torch.randn(150, 2) * torch.tensor([0.1, 3])
    result = Regularized(nn.Linear(40, 2).double(), nn.MSELoss(), L2(per="output")).fit((x, y))
    alone = [wrap("ridge", 40).fit((x, column)) for column in y.T]
    assert result.strength[1] > 100 * result.strength[0]
    assert result.risk < 1.005 * (alone[0].risk + alone[1].risk) / 2


def test_a_dict_leans_on_the_regularizer_that_suits_the_data():
    x = torch.randn(60, 40).double()
    y = x @ torch.linspace(0, 3, 40).sin().double() + torch.randn(60)
    both = wrap("ridge", 40, {"size": L2(), "roughness": roughness}).fit((x, y))
    assert both.strength_by_name["roughness"] > 30 * both.strength_by_name["size"]
    assert both.strength.tolist() == [float(value) for value in both.strength_by_name.values()]
    assert both.risk < 1.02 * wrap("ridge", 40, roughness).fit((x, y)).risk


def test_per_layer_names_the_modules_and_exempts_only_biases():
    model = nn.Sequential(nn.Linear(5, 3), nn.LayerNorm(3), nn.Linear(3, 1))
    reg = Regularized(model, nn.MSELoss(), L2(per="layer"), strength={"0": 2, "1": 4, "2": 6})
    reg.examples.fill_(10)
    expected = sum((place + 1) * layer.weight.square().sum() for place, layer in enumerate(model)) / 10
    torch.testing.assert_close(reg.penalty(), expected)
