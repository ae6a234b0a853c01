"""Ordinary input gives the clean form's result."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from helpers import LOSSES, brute_force_risk, flat, make, objective_gradient, wrap
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import torchreg
from torchreg import L2, PrecisionWarning, Regularized, Status, TaskAffinity
from torchreg.models import MultiTaskLinear


def assert_same(kind, clean, untidy, rel=1e-6, d=5, dtype=torch.float64, **options):
    expected, got = wrap(kind, d), wrap(kind, d, dtype=dtype, **options)
    want, result = expected.fit(clean), got.fit(untidy)
    assert result.n == want.n
    assert float(result.strength) == pytest.approx(float(want.strength), rel=rel)
    torch.testing.assert_close(flat(got).double(), flat(expected), rtol=rel, atol=rel)
    assert got.model.weight.dtype == result.strength.dtype == dtype


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


class Once(Stream):
    def __init__(self, x, y):
        self.rows = zip(x, y, strict=True)

    def __iter__(self):
        return self.rows


FORMS = {
    "column target": lambda x, y: (x, y[:, None]),
    "integer target": lambda x, y: (x, y.int()),
    "boolean target": lambda x, y: (x, y.bool()),
    "float32 target": lambda x, y: (x, y.float()),
    "numpy": lambda x, y: (x.numpy(), y.numpy()),
    "big-endian": lambda x, y: (x.numpy().astype(">f8"), y.numpy().astype(">i4")),
    "reversed view": lambda x, y: (x.numpy()[::-1], y.numpy()[::-1]),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy()).astype("Int64")),
    "python lists": lambda x, y: (x.tolist(), y.tolist()),
    "list of numpy numbers": lambda x, y: (x, list(y.numpy())),
    "tuples of numbers": lambda x, y: (tuple(map(tuple, x.tolist())), tuple(y.tolist())),
    "unsigned target": lambda x, y: (x, y.numpy().astype("uint16")),
    "unsigned tensor": lambda x, y: (x, y.to(torch.uint32)),
    "sparse target": lambda x, y: (x, scipy.sparse.csr_matrix(y[:, None].numpy())),
    "list of two tensors": lambda x, y: [x, y],
    "needs grad": lambda x, y: (x.clone().requires_grad_(), y),
    "tensor dataset": lambda x, y: TensorDataset(x, y),
    "dataset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    "iterable dataset": Stream,
    "stream of one pass": lambda x, y: DataLoader(Once(x, y), 3),
    "shuffled, short last batch": lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True),
    "batches of one": lambda x, y: DataLoader(TensorDataset(x, y)),
    "list of batches": lambda x, y: [(x[:0], y[:0]), (x[:30], y[:30]), (x[30:], y[30:])],
    "nested inputs": lambda x, y: ((x,), y),
    "keyword inputs": lambda x, y: ({"input": x}, y),
    "scipy sparse": lambda x, y: (scipy.sparse.csr_matrix(x.numpy()), y),
    "torch coo": lambda x, y: (x.to_sparse(), y),
    "torch csr": lambda x, y: (x.to_sparse_csr(), y),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(form):
    x, y = make("logistic")
    assert_same("logistic", (x, y), FORMS[form](x, y))


@pytest.mark.parametrize("labels", [lambda y: y[:, None], lambda y: y.int(), lambda y: y.double(), F.one_hot])
def test_forms_of_class_labels(labels):
    x, y = make("softmax")
    expected = wrap("softmax").fit((x, y))
    assert wrap("softmax").fit((x, labels(y))).risk == pytest.approx(expected.risk, rel=1e-6)


def test_data_of_another_dtype_than_the_model():
    x, y = make("ridge")
    assert_same("ridge", (x, y), (x.numpy(), y.numpy()), rel=1e-4, dtype=torch.float32)
    counts = (3 * x).long()
    assert_same("ridge", (counts.double(), y), (counts.numpy(), y))
    mixed = pd.DataFrame(counts.numpy()).assign(flag=lambda table: table[0] > 0)
    assert_same("ridge", (torch.tensor(mixed.to_numpy(float)), y), (mixed, y), d=6)


@pytest.mark.parametrize(("offsets", "message"), [((1e9, 0), "Column 2 of the inputs"), ((0, 1e9), "targets")])
def test_an_offset_past_the_models_digits_is_announced(offsets, message, recwarn):
    x, y = make("ridge")
    data = (x + offsets[0] * (torch.arange(5) == 2), y + offsets[1])
    assert wrap("ridge").fit(data).risk == pytest.approx(wrap("ridge").fit((x, y)).risk, rel=1e-5)
    wrap("ridge", dtype=torch.float32).fit((x + 1e3, y + 1e3))
    assert not recwarn
    with pytest.warns(PrecisionWarning, match=message):
        wrap("ridge", dtype=torch.float32).fit(data)


def test_tasks_take_integer_features_and_a_list_of_ids():
    (x, y), task = make("ridge"), torch.arange(80) % 4
    counts = (3 * x).long()
    clean, untidy = (
        Regularized(MultiTaskLinear(5, 4), nn.MSELoss(), TaskAffinity()).fit(data)
        for data in ((counts.float(), task, y), (counts, task.tolist(), y))
    )
    torch.testing.assert_close(untidy.strength, clean.strength)


@pytest.mark.parametrize("form", [pd.DataFrame, lambda ids: ids[:, None], lambda ids: np.c_[ids // 3, ids % 3]])
def test_forms_of_groups(form):
    (x, y), ids = make("ridge"), np.arange(80) % 9
    result = wrap("ridge", strength=3.0).fit((x, y), method="fixed", groups=form(ids))
    assert result.risk == pytest.approx(brute_force_risk("ridge", x, y, 3.0, ids))


def test_n_is_counted_from_the_batches():
    x, y = make("ridge")
    data = TensorDataset(x, y)
    assert_same("ridge", (x[:50], y[:50]), DataLoader(data, 16, sampler=SubsetRandomSampler(range(50))))
    assert_same("ridge", (x[:64], y[:64]), DataLoader(data, 32, drop_last=True))


def test_unpack_reads_any_batch():
    x, y = make("ridge")
    batches = [{"label": y[rows], "x": x[rows], "name": "part"} for rows in (slice(40), slice(40, None))]
    assert_same("ridge", (x, y), batches, unpack=lambda batch: (batch["x"], batch["label"]))


def test_weights_and_groups_come_from_a_shuffled_batch():
    x, y = make("ridge")
    weights, groups = torch.rand(80), torch.arange(80) % 9
    expected = wrap("ridge").fit((x, y), sample_weight=weights, groups=[f"subject {group}" for group in groups])
    loader = DataLoader(TensorDataset(x, y, weights, groups), 16, shuffle=True)
    assert wrap("ridge").fit(loader, sample_weight=2, groups=-1).risk == pytest.approx(expected.risk, rel=1e-8)


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(reduction="sum"),
        nn.MSELoss(reduction="none"),
        F.mse_loss,
        lambda output, target: (output - target) ** 2,
        lambda output, target: ((output - target) ** 2).mean(-1),
        lambda output, target: (output[:, 0] - target).square(),
    ],
)
def test_spellings_of_one_loss(loss):
    x, y = make("ridge")
    result = Regularized(nn.Linear(5, 1).double(), loss).fit((x, y))
    assert float(result.strength) == pytest.approx(float(wrap("ridge").fit((x, y)).strength), rel=5e-3)


def test_hand_written_logistic_loss_with_a_corner_at_zero():
    x, y = make("logistic")
    reg = Regularized(nn.Linear(5, 1).double(), lambda f, y: f.clamp(min=0) - f * y + (-f.abs()).exp().log1p())
    assert reg.fit((x, y)).risk == pytest.approx(wrap("logistic").fit((x, y)).risk, rel=1e-6)


@pytest.mark.parametrize(
    ("kind", "tail", "loss"),
    [("logistic", nn.Sigmoid(), nn.BCELoss()), ("softmax", nn.LogSoftmax(1), nn.NLLLoss())],
)
def test_a_last_activation_changes_nothing(kind, tail, loss):
    x, y = make(kind)
    result = Regularized(nn.Sequential(wrap(kind).model, tail), loss).fit((x, y))
    assert result.path == "affine"
    assert result.risk == pytest.approx(wrap(kind).fit((x, y)).risk, rel=1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"weight": torch.tensor([1.0, 5.0, 0.5])},
        {"ignore_index": -1},
        {"label_smoothing": 0.1},
        {"weight": torch.tensor([1.0, 5.0, 0.5]), "ignore_index": -1, "label_smoothing": 0.2},
    ],
)
def test_cross_entropy_options_minimise_the_users_loss(options):
    x, y = make("softmax")
    y[::7] = options.get("ignore_index", 0)
    reg = Regularized(nn.Linear(5, 3), nn.CrossEntropyLoss(**options))
    result = reg.fit((x, y))
    assert objective_gradient(reg, x.float(), y) < 1e-6
    assert result.training_loss == pytest.approx(reg.loss(reg(x.float()), y).item(), rel=1e-5)


@pytest.mark.parametrize(("dtype", "reduction"), [(torch.long, "mean"), (torch.float, "sum"), (torch.float, "none")])
def test_class_weights_are_sample_weights_under_any_reduction(dtype, reduction):
    (x, y), weight = make("softmax"), torch.tensor([1, 5, 2], dtype=dtype)
    result = Regularized(wrap("softmax").model, nn.CrossEntropyLoss(weight, reduction=reduction)).fit((x, y))
    assert result.risk == pytest.approx(wrap("softmax").fit((x, y), sample_weight=weight[y]).risk, rel=1e-8)


@pytest.mark.parametrize(
    "loss", [nn.HuberLoss(), nn.SmoothL1Loss(beta=0.5), nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0]).double())]
)
def test_other_losses_are_minimised(loss):
    x, y = make("logistic")
    y = y if hasattr(loss, "pos_weight") else 50 + 3 * y + torch.randn(80)
    reg = Regularized(nn.Linear(5, 1).double(), loss)
    assert reg.fit((x, y)).status is Status.CONVERGED
    assert objective_gradient(reg, x, y) < 1e-7


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.HuberLoss()])
def test_the_callers_mode_does_not_matter(context, loss):
    x, y = make("ridge")
    expected = Regularized(nn.Linear(5, 1), loss).fit((x, y))
    reg = Regularized(nn.Sequential(nn.Linear(5, 1)), loss)
    with context():
        result = reg.fit((x, y))
    assert result.risk == pytest.approx(expected.risk, rel=1e-6)
    reg.penalty().backward()
    assert reg.model[0].weight.grad.any()


def test_a_second_fit_forgets_the_first():
    reg = wrap("logistic")
    first = reg.fit(make("logistic", 300, seed=1))
    kept = first.strength.clone()
    assert reg.fit(make("logistic")).strength == wrap("logistic").fit(make("logistic")).strength
    assert first.strength == kept


def test_a_second_fit_takes_a_new_loss_and_a_new_head():
    x, y = make("ridge")
    reg = wrap("ridge", regularizer=L2(per="feature"))
    reg.fit((x, y))
    reg.model, reg.loss = nn.Linear(4, 1).double(), nn.HuberLoss()
    expected = Regularized(nn.Linear(4, 1).double(), nn.HuberLoss(), L2(per="feature")).fit((x[:, :4], y))
    torch.testing.assert_close(reg.fit((x[:, :4], y)).strength, expected.strength)
    assert reg.strength.shape == (4,)


def test_half_precision_keeps_a_large_strength():
    reg = wrap("ridge", strength=1e6)
    reg.fit(make("ridge"), method="fixed")
    assert reg.half().strength == 1e6


def test_a_penalty_that_is_straight_far_from_its_rounded_corner_is_smooth():
    x, y = make("ridge")
    reg = wrap("ridge", regularizer=lambda p: F.huber_loss(p["weight"], 0 * p["weight"] + 0.5, "sum", delta=1e-3))
    reg.fit((x, y))
    assert objective_gradient(reg, x, y) < 1e-6


@pytest.mark.parametrize("kind", ["ridge", "logistic", "softmax"])
@pytest.mark.parametrize("d", [5, 120], ids=["tall", "wide"])
def test_offset_and_constant_columns(kind, d):
    x, y = make(kind, d=d, signal=4)
    expected = wrap(kind, d).fit((x, y))
    reg, shifted = wrap(kind, d + 2), F.pad(x, (0, 2)) + torch.tensor([1e7] * d + [0, 3.3]).double()
    result = reg.fit((shifted, y))
    assert result.risk == pytest.approx(expected.risk, rel=1e-4)
    assert reg.loss(reg(shifted).squeeze(1), y).item() == pytest.approx(result.training_loss, rel=1e-4, abs=1e-7)


def test_repeated_columns_halve_the_penalty():
    x, y = make("logistic")
    once, twice = wrap("logistic").fit((x, y)), wrap("logistic", 10).fit((x.repeat(1, 2), y))
    assert float(twice.strength) == pytest.approx(2 * float(once.strength), rel=0.01)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("unit", [1e3, 1e6, 1e9])
@pytest.mark.parametrize("shape", [(200, 5), (2500, 50), (60, 70)], ids=["small", "tall", "wide"])
def test_a_column_in_large_units_does_not_hide_the_others(kind, unit, shape):
    (n, d), (x, y) = shape, make(kind, *shape, signal=4)
    clean = wrap(kind, d).fit((x, y))
    noisy = torch.cat([x, unit * torch.randn(n, 1)], 1), y
    there = wrap(kind, d + 1, strength=clean.strength).fit(noisy, method="fixed")
    assert wrap(kind, d + 1).fit(noisy).risk < there.risk + there.risk_error / 2


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_constant_features_add_nothing(kind):
    x, y = make(kind)
    assert wrap(kind).fit((0 * x + 2, y)).status is Status.AT_INFINITY


def test_an_offset_changes_no_task():
    (x, y), task = make("ridge"), torch.arange(80) % 4
    plain, shifted = (torchreg.Regularized(MultiTaskLinear(5, 4).double(), nn.MSELoss()) for _ in range(2))
    assert shifted.fit((x + 1e7, task, y)).risk == pytest.approx(plain.fit((x, task, y)).risk, rel=1e-6)
    torch.testing.assert_close(shifted(x + 1e7, task), plain(x, task), atol=1e-5, rtol=0)


@pytest.mark.parametrize("examples", [0, 1])
def test_a_class_with_one_example_or_none(examples):
    x, y = make("softmax")
    y = y.clamp(max=1)
    y[:examples] = 2
    reg = wrap("softmax")
    result = reg.fit((x, y))
    assert result.status is Status.CONVERGED
    assert result.risk < 1
    assert objective_gradient(reg, x, y) < 1e-7


def test_a_perfect_fit_is_at_zero():
    x, _ = make("ridge")
    reg = wrap("ridge")
    assert reg.fit((x, x @ torch.arange(5.0).double() + 2)).status is Status.AT_ZERO
    np.testing.assert_allclose(flat(reg), [0, 1, 2, 3, 4, 2], atol=1e-4)


@pytest.mark.parametrize("value", [0.0, 3.0])
def test_a_constant_target(value):
    reg = wrap("ridge")
    result = reg.fit((make("ridge")[0], torch.full((80,), value)))
    assert result.status is not Status.NOT_CONVERGED
    np.testing.assert_allclose(flat(reg), [0] * 5 + [value], atol=1e-8)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "softmax"])
def test_pure_noise_is_at_infinity(kind):
    x, y = make(kind, signal=0)
    # Take out what the features share with the target by chance.
    known = torch.cat([torch.ones(80, 1), F.one_hot(y) if kind == "softmax" else y[:, None]], 1).double()
    x = x - 0.9 * known @ torch.linalg.pinv(known) @ x
    reg = wrap(kind)
    assert reg.fit((x, y)).status is Status.AT_INFINITY
    assert reg.model.weight.abs().max() < 1e-3
    assert reg.penalty().isfinite()


def test_separable_classes_get_a_finite_sensible_fit():
    x, _ = make("logistic", 2060)
    x[:, 0] += x[:, 0].sign()
    y = (x[:, 0] > 0).double()
    reg = wrap("logistic")
    result = reg.fit((x[:60], y[:60]))
    assert result.status is not Status.NOT_CONVERGED
    assert reg.model.weight.norm() < 15
    assert reg.loss(reg(x[60:])[:, 0], y[60:]) < 0.05


def test_intercepts_are_exempt_unless_asked_for():
    x, y = make("ridge")
    reg = wrap("ridge", strength=1e9)
    assert reg.fit((x, y), method="fixed").penalised == ("weight",)
    assert reg.model.bias.item() == pytest.approx(y.mean().item())
    for regularizer in (L2(exclude=()), L2(["weight", "bias"])):
        reg = wrap("ridge", regularizer=regularizer, strength=1e9)
        assert reg.fit((x, y), method="fixed").penalised == ("weight", "bias")
        assert abs(reg.model.bias.item()) < 1e-6


def test_a_frozen_backbone_runs_in_eval_mode_and_gets_its_modes_back():
    x, y = make("softmax")
    backbone = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.LayerNorm(7), nn.ReLU(), nn.Dropout()).double()
    model = nn.Sequential(backbone.requires_grad_(False), nn.Linear(7, 3).double())
    backbone[2].eval()
    before = [module.training for module in model.modules()], flat(backbone)
    result = torchreg.Regularized(model, nn.CrossEntropyLoss()).fit(DataLoader(TensorDataset(x, y), 16))
    assert [module.training for module in model.modules()] == before[0]
    assert flat(backbone).equal(before[1])
    assert not backbone[1].running_mean.any()
    assert (result.path, result.penalised) == ("affine", ("1.weight",))
    assert result.risk == pytest.approx(wrap("softmax", 7).fit((backbone.eval()(x), y)).risk, rel=1e-8)


def test_a_model_that_squeezes_a_last_batch_of_one():
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    for kind, outputs in (("ridge", 1), ("softmax", 3)):
        data = make(kind)
        reg = Regularized(Squeezing(5, outputs).double(), wrap(kind).loss)
        assert reg.fit(DataLoader(TensorDataset(*data), 79)).risk == pytest.approx(wrap(kind).fit(data).risk)


def test_a_loss_function_that_only_takes_probabilities():
    data = make("logistic", 200, signal=4)
    model = nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()).double()
    reg = Regularized(model, lambda chance, y: F.binary_cross_entropy(chance[:, 0], y, reduction="none"))
    exact = wrap("logistic", strength=reg.fit(data).strength).fit(data, method="fixed")
    assert exact.risk < 1.01 * wrap("logistic").fit(data).risk


def test_a_model_that_gives_its_own_loss_needs_no_targets():
    class Density(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Parameter(torch.zeros(10).double())

        def forward(self, x):
            return (x - self.mean).square().sum(1) / 2

    x = torch.randn(400, 10).double() + 0.3
    reg = Regularized(Density(), lambda output, _: output, unpack=lambda batch: (batch[0], None))
    strength = reg.fit((x,)).strength
    assert float(strength) == pytest.approx(float(x.var(0).sum() / x.mean(0).square().sum()), rel=0.1)  # James-Stein
    torch.testing.assert_close(reg.model.mean.detach(), x.sum(0) / (400 + strength))


def test_no_penalty_on_wide_data_gives_the_least_norm_fit():
    x, y = make("ridge", 12, 30)
    reg = wrap("ridge", 30, strength=0.0)
    result = reg.fit((x, y), method="fixed")
    torch.testing.assert_close(flat(reg)[:30], torch.linalg.pinv(x - x.mean(0), rtol=1e-10) @ y)
    assert result.strength == 0
    assert result.risk == pytest.approx(brute_force_risk("ridge", x, y, 1e-6), rel=1e-3)


@pytest.mark.parametrize(("x_unit", "x_origin", "y_unit"), [(1, 5, 1), (1, 0, 0.1), (1e-6, 0, 1), (1, 0, 1e3)])
def test_a_small_smooth_network_does_not_collapse(x_unit, x_origin, y_unit):
    x, y = make("ridge", 2080)

    def error(x, y):
        torch.manual_seed(0)
        reg = Regularized(nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1)).double(), nn.MSELoss())
        reg.fit((x[:80], y[:80]))
        return F.mse_loss(reg(x[80:])[:, 0], y[80:])

    assert error(x * x_unit + x_origin, y * y_unit) / y_unit**2 < 1.15 * error(x, y) < y.var() / 4
