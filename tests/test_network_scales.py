"""A network trains on data of any origin and scale as it does on standardised data."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from architectures import Wrapped, mlp, noisy_curve
from helpers import flat
from torch import nn

import torchreg
from torchreg import L2, Status
from torchreg.networks.standardise import _columns

TRAIN, TEST = noisy_curve(200), noisy_curve(2000, seed=1)
COLUMNS = torch.tensor([1e-3, 1e3, 1.0, 30.0, 1e-2])


def same(values):
    return values


def convolution(**options):
    return nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 12, 3, **options), nn.ReLU(), nn.Flatten())


class Mixed(nn.Module):
    """Its first layer reads the data beside a trained vector."""

    def __init__(self):
        super().__init__()
        self.token, self.rest = nn.Parameter(torch.randn(2)), mlp(inputs=7)

    def forward(self, x):
        return self.rest(torch.cat([x, self.token.expand(len(x), 2)], 1))


MODELS = {
    "relu": mlp,
    "tanh": lambda: nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 1)),
    "batch norm": lambda: nn.Sequential(nn.Linear(5, 24, bias=False), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 1)),
    "convolution": lambda: convolution().append(nn.Linear(36, 1)),
    "gru": lambda: Wrapped(nn.GRU(5, 12, batch_first=True), lambda layer, x: layer(x[:, None])[0], 12),
    "mixed": Mixed,
}
# name: (the change of the inputs, and the scale and offset of the targets)
CHANGES = {
    "clean": (same, 1, 0),
    "offset": (lambda x: x + 50, 1, 0),
    "tiny": (lambda x: 1e-6 * x, 1, 0),
    "huge": (lambda x: 1e6 * x, 1, 0),
    "columns": (lambda x: (x + 5) * COLUMNS, 1, 0),
    "huge targets": (same, 1e6, 3e6),
    "tiny targets": (same, 1e-6, 0),
}


def loss_on_test(reg, change="clean"):
    inputs, scale, offset = CHANGES[change]
    return F.mse_loss((reg.eval()(inputs(TEST[0])) - offset) / scale, TEST[1]).item()


@cache
def fitted(model, change, per="model"):
    torch.manual_seed(0)
    inputs, scale, offset = CHANGES[change]
    reg = torchreg.Regularized(MODELS[model](), nn.MSELoss(), L2(per=per))
    return reg, reg.fit((inputs(TRAIN[0]), scale * TRAIN[1] + offset))


@pytest.mark.parametrize(
    ("model", "change"),
    [("relu", change) for change in ("offset", "tiny", "huge", "columns", "huge targets", "tiny targets")]
    + [(model, change) for model in ("tanh", "batch norm") for change in ("offset", "columns", "huge")]
    + [("convolution", "offset"), ("gru", "offset"), ("mixed", "huge")],
)
def test_the_test_loss_is_that_of_clean_data(model, change):
    reg, result = fitted(model, change)
    assert (result.path, result.status) == ("network", Status.CONVERGED)
    # One strength cannot weigh alike on unequal columns, or on layers that cannot share a scale: the objective differs.
    slack = 1.45 if change == "columns" or (model in ("tanh", "gru") and change != "offset") else 1.1
    assert loss_on_test(reg, change) < slack * loss_on_test(fitted(model, "clean")[0])


@pytest.mark.parametrize(
    ("change", "factor"), [("offset", 1), ("tiny", 1e-6), ("huge", 1e6), ("huge targets", 1e6), ("tiny targets", 1e-6)]
)
def test_the_strength_follows_the_scale(change, factor):
    """Two ReLU layers share a scale s, so |w|^2 has 1 / s for inputs, and s for targets, whose loss has s^2."""
    assert 0.6 < fitted("relu", change)[1].strength / fitted("relu", "clean")[1].strength / factor < 1.6


def test_a_strength_for_each_layer_absorbs_the_scale():
    huge, clean = (fitted("tanh", change, "layer")[1].strength for change in ("huge", "clean"))
    assert (huge / clean).tolist() == pytest.approx([1e12, 1], rel=0.4)


@pytest.mark.parametrize(("change", "strength"), [("offset", 30.0), ("huge", 3e7), ("columns", 1.0)])
def test_the_objective_is_the_users(change, strength):
    """At its minimum, scaling one layer's weights gains nothing: the loss pulls as hard as the penalty."""
    x, y = CHANGES[change][0](TRAIN[0]), TRAIN[1]
    reg = torchreg.Regularized(mlp(), nn.MSELoss(), strength=strength)
    result = reg.fit((x, y), method="fixed")
    loss, weight = F.mse_loss(reg(x), y), reg.model[3].weight
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-3)
    if change != "columns":  # whose unequal pulls take longer to settle
        pull = -(torch.autograd.grad(loss, weight)[0] * weight).sum()
        assert pull.item() == pytest.approx(strength * weight.square().sum().item() / len(x), rel=0.25)


@pytest.mark.parametrize("change", ["offset", "huge", "columns", "huge targets"])
def test_trained_weights_are_the_start_of_a_second_fit(change, monkeypatch):
    reg = copy.deepcopy(fitted("relu", change)[0])
    before, (inputs, scale, offset) = loss_on_test(reg, change), CHANGES[change]
    data = inputs(TRAIN[0]), scale * TRAIN[1] + offset
    with monkeypatch.context() as patch:
        patch.setattr("torchreg.networks.training.RATE", 0.0)
        reg.fit(data, method="fixed")
    assert loss_on_test(reg, change) == pytest.approx(before, rel=1e-3)
    reg.fit(data)
    assert loss_on_test(reg, change) < 1.2 * before


def test_a_trained_backbone_under_a_new_head_is_kept(monkeypatch):
    model = copy.deepcopy(fitted("tanh", "offset")[0].model)
    model[2].reset_parameters()
    before = flat(model[0])
    monkeypatch.setattr("torchreg.networks.training.RATE", 0.0)
    torchreg.Regularized(model, nn.MSELoss(), strength=1.0).fit((TRAIN[0] + 50, TRAIN[1]), method="fixed")
    torch.testing.assert_close(flat(model[0]), before, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("options", [{"padding": "same"}, {"padding": 1, "padding_mode": "reflect"}])
def test_a_padded_convolution_is_handed_back_as_it_was_built(options):
    model = convolution(**options).append(nn.Linear(60, 1))
    built, x = repr(model), TRAIN[0] + 50
    result = torchreg.Regularized(model, nn.MSELoss()).fit((x, TRAIN[1]))
    assert repr(model) == built
    assert not model[1]._forward_pre_hooks
    assert F.mse_loss(model(x), TRAIN[1]).item() == pytest.approx(result.training_loss, rel=1e-3)
    if "padding_mode" in options:
        assert result.training_loss < 0.5 * TRAIN[1].var()
    else:  # zeros beside inputs that far from zero cannot be centred
        assert result.status is Status.NOT_CONVERGED


def test_a_scale_that_no_layer_can_take_up_does_not_report_success():
    model = Wrapped(nn.ParameterList([torch.randn(5, 40) / 2]), lambda layer, x: x @ layer[0], 40)
    model.head = nn.Sequential(nn.ReLU(), model.head)
    reg = torchreg.Regularized(model, nn.MSELoss())
    assert copy.deepcopy(reg).fit(TRAIN).status is Status.CONVERGED
    assert reg.fit((1e6 * TRAIN[0], TRAIN[1])).status is Status.NOT_CONVERGED


@pytest.mark.parametrize(
    ("finish", "scale", "offset"),
    [(lambda f: 1000 * f + 5000, 1000, 5000), (lambda f: f.sigmoid(), 0.08, 0.45), (lambda f: f.abs(), 1000, 5000)],
)
def test_a_model_that_transforms_its_last_layers_output(finish, scale, offset):
    model = mlp()
    model.register_forward_hook(lambda _, __, output: finish(output))
    result = torchreg.Regularized(model, nn.MSELoss()).fit((TRAIN[0], scale * TRAIN[1] + offset))
    assert result.status is Status.CONVERGED
    assert F.mse_loss((model(TEST[0]) - offset) / scale, TEST[1]) < 0.4


def test_a_robust_loss_with_far_targets_and_outliers():
    y = TRAIN[1] + 1000
    y[::20] += 1e4
    reg = torchreg.Regularized(mlp(), nn.HuberLoss())
    reg.fit((TRAIN[0], y))
    assert F.mse_loss(reg(TEST[0]) - 1000, TEST[1]) < 1.3 * loss_on_test(fitted("relu", "clean")[0])


def test_standardised_columns_that_are_mostly_zero_are_left_alone():
    x = TRAIN[0].exp() * (torch.rand(200, 5) < 0.05)
    assert (_columns((x - x.mean(0)) / x.std(0))[1] == 1).all()


def test_large_counts():
    def log_rate(x):
        return 7 + 0.3 * (x[:, :1].abs() + x[:, 1:2])

    reg = torchreg.Regularized(mlp(), nn.PoissonNLLLoss())
    reg.fit((TRAIN[0], torch.poisson(log_rate(TRAIN[0]).exp())))
    assert F.mse_loss(reg(TEST[0]), log_rate(TEST[0])) < 0.03 * log_rate(TEST[0]).var()


def test_scaled_data_stays_on_the_models_device():
    reg = torchreg.Regularized(convolution(padding=1).append(nn.Linear(60, 1)), nn.MSELoss(), L2(per="layer"))
    data = 100 * TRAIN[0] + 50, 100 * TRAIN[1] + 1000
    with torch.device("meta"):  # where a tensor made without device= would land
        assert reg.fit(data).training_loss < 0.4 * data[1].var()


@pytest.mark.parametrize("unit", [0.1, 0.3])
def test_slightly_small_inputs_do_not_leave_a_tanh_network_linear(unit):
    x = torch.randn(2300, 5)
    y = 1.5 * (x[:, 0] + x[:, 1]).tanh() + (x[:, 2] - x[:, 3]).sin() + torch.randn(2300) / 2
    model = nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1))
    torchreg.Regularized(model, nn.MSELoss()).fit((unit * x[:300], y[:300]))
    assert (model(unit * x[300:])[:, 0] - y[300:]).square().mean() < 0.45  # the noise is 0.25; linear units leave 0.55
