"""On the network path too, ordinary input gives the clean form's result and bad input is named."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import mlp, noisy_curve
from helpers import flat
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import torchreg
from torchreg import Status

(X, Y), TEST = noisy_curve(150), noisy_curve(2000, seed=1)
LABELS, TEST_LABELS = (torch.bucketize(y[:, 0], torch.tensor([0.0, 1.5])) for y in (Y, TEST[1]))


def fitted(data, loss=None, inputs=5, outputs=1, **options):
    torch.manual_seed(0)
    reg = torchreg.Regularized(mlp(inputs, outputs), loss or nn.MSELoss())
    return reg, reg.fit(data, **options)


def assert_same(first, second):
    torch.testing.assert_close(first[1].strength, second[1].strength, rtol=1e-3, atol=0)
    torch.testing.assert_close(flat(first[0]), flat(second[0]), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "data",
    [
        (X, Y[:, 0]),
        (X.double().numpy(), Y.double().numpy()),
        DataLoader(TensorDataset(X, Y), 7, shuffle=True),
        DataLoader(TensorDataset(torch.cat([X, X]), torch.cat([Y, -Y])), 64, sampler=SubsetRandomSampler(range(150))),
        list(zip(X.split(64), Y.split(64), strict=True)),
    ],
)
def test_forms_of_the_data(data):
    assert_same(fitted(data), fitted((X, Y)))


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y.long()[:, 0], lambda y: y.double()])
def test_forms_of_binary_targets(form):
    loss = nn.BCEWithLogitsLoss()
    assert_same(fitted((X, form(Y > 1)), loss), fitted((X, (Y > 1).float()), loss))


@pytest.mark.parametrize("form", [lambda y: y[:, None], lambda y: y.int(), lambda y: y.float()])
def test_forms_of_labels(form):
    loss = nn.CrossEntropyLoss()
    assert_same(fitted((X, form(LABELS)), loss, outputs=3), fitted((X, LABELS), loss, outputs=3))


def test_integer_regression_targets_on_a_large_scale():
    y = (100 * Y).round()
    assert_same(fitted((X, y.long())), fitted((X, y)))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_any_reduction(reduction):
    assert_same(fitted((X, Y), nn.MSELoss(reduction=reduction)), fitted((X, Y)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_context(context):
    data = X + 50, Y
    expected = fitted(data)
    torch.manual_seed(0)
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    with context():
        result = reg.fit(data)
    assert_same((reg, result), expected)


def test_class_weights_are_sample_weights():
    weight = torch.tensor([1.0, 4.0, 0.5])
    by_class = fitted((X, LABELS), nn.CrossEntropyLoss(weight), outputs=3)
    assert_same(by_class, fitted((X, LABELS), nn.CrossEntropyLoss(), outputs=3, sample_weight=weight[LABELS]))


def test_ignored_labels_do_not_count():
    padded = torch.cat([X, torch.randn(100, 5)]), torch.cat([LABELS, torch.full((100,), -100)])
    regs = [fitted(data, nn.CrossEntropyLoss(), outputs=3)[0] for data in (padded, (X, LABELS))]
    assert F.cross_entropy(regs[0](TEST[0]), TEST_LABELS) < 1.08 * F.cross_entropy(regs[1](TEST[0]), TEST_LABELS)


def test_label_smoothing_is_soft_targets():
    smoothed = fitted((X, LABELS), nn.CrossEntropyLoss(label_smoothing=0.3), outputs=3)
    soft = fitted((X, 0.7 * F.one_hot(LABELS) + 0.1), nn.CrossEntropyLoss(), outputs=3)
    torch.testing.assert_close(smoothed[1].strength, soft[1].strength, rtol=0.05, atol=0)
    assert smoothed[1].training_loss == pytest.approx(soft[1].training_loss, rel=0.01)


def test_drop_last():
    reg, result = fitted(DataLoader(TensorDataset(X, Y), 16, shuffle=True, drop_last=True))
    assert result.n == 144
    assert F.mse_loss(reg(TEST[0]), TEST[1]) < 0.4


def test_a_second_fit():
    reg, first = fitted((X, Y))
    assert 0.6 < reg.fit((X, Y)).strength / first.strength < 1.6
    assert F.mse_loss(reg(TEST[0]), TEST[1]) < 0.4


@pytest.mark.parametrize("constant", [0.0, 1.0, 1e6])
def test_constant_and_repeated_columns(constant):
    def widened(x):
        return torch.cat([x, x[:, :1], torch.full((len(x), 1), constant)], 1)

    reg, result = fitted((widened(X), Y), inputs=7)
    assert result.status is Status.CONVERGED
    assert F.mse_loss(reg(widened(TEST[0])), TEST[1]) < 0.4


def test_a_class_with_one_example():
    labels = LABELS.index_fill(0, torch.tensor([0]), 3)
    reg, result = fitted((X, labels), nn.CrossEntropyLoss(), outputs=4)
    clean = fitted((X, LABELS), nn.CrossEntropyLoss(), outputs=3)[0]
    assert result.status is Status.CONVERGED
    assert F.cross_entropy(reg(TEST[0]), TEST_LABELS) < 1.1 * F.cross_entropy(clean(TEST[0]), TEST_LABELS)


def test_a_perfect_fit():
    reg, result = fitted((X, X[:, :1].abs()))
    assert result.status in (Status.CONVERGED, Status.AT_ZERO)
    assert F.mse_loss(reg(TEST[0]), TEST[0][:, :1].abs()) < 2e-3


def test_separable_classes():
    x, test = (values + values.sign() for values in (X, TEST[0]))
    reg, result = fitted((x, x[:, :1] > 0), nn.BCEWithLogitsLoss())
    assert result.status in (Status.CONVERGED, Status.AT_ZERO)
    assert F.binary_cross_entropy_with_logits(reg(test), (test[:, :1] > 0).float()) < 0.01


def test_constant_targets():
    reg, _ = fitted((X, torch.full((150,), 70.0)))
    assert (reg(TEST[0]) - 70).abs().max() < 0.1


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: DataLoader(TensorDataset(x, y), 16)])
def test_a_nan_is_named_by_its_row(form):
    x, y = noisy_curve(1000)
    x[777, 2] = torch.nan
    with pytest.raises(torchreg.InputError, match="NaN in row 777 of the inputs"):
        fitted(form(x, y))


@pytest.mark.parametrize("calls", [*range(6, 24, 2), 60])
def test_ctrl_c_at_any_moment_leaves_the_model_as_it_was(calls):
    def interrupt(*_):
        if next(remaining, None) is None:
            raise KeyboardInterrupt

    remaining = iter(range(calls))
    model = nn.Sequential(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 3, padding=1), nn.Flatten(), mlp(20))
    before, built = copy.deepcopy(model.state_dict()), repr(model)
    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        torchreg.Regularized(model, nn.MSELoss()).fit((100 * X + 5000, 100 * Y))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (repr(model), model.training) == (built, True)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_data_made_under_inference_mode_is_ordinary():
    x, y = torch.randn(60, 4), torch.randn(60)
    with torch.inference_mode():
        frozen = x.clone(), y.clone()
    results = []
    for data in ((x, y), frozen):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        results.append(torchreg.Regularized(model, nn.MSELoss()).fit(data))
    assert results[0].risk == results[1].risk
