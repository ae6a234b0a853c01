"""Problems on which one Newton step, or leaving out single rows, gives a poor model and a false risk."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import LOSSES, brute_force_risk, flat, make, wrap
from scipy.signal import lfilter
from sklearn.linear_model import LogisticRegression
from torch import nn

import torchreg
from torchreg import L2, Regularized, Status
from torchreg.errors import ConvergenceWarning
from torchreg.models import MultiTaskLinear


def loss_on(reg, x, y):
    outputs = reg(x).detach()
    return float(reg.loss(outputs.view(y.shape) if outputs.numel() == y.numel() else outputs, y).mean())


def test_softmax_score_is_close_to_real_leave_one_out():
    x, y = make("softmax", 60, 4)
    result = wrap("softmax", 4).fit((x, y))
    model, losses = LogisticRegression(C=1 / float(result.strength), tol=1e-8), []
    for row in range(60):
        kept = np.arange(60) != row
        losses.append(-model.fit(x[kept], y[kept]).predict_log_proba(x[row, None])[0, y[row]])
    assert result.optimism == pytest.approx(np.mean(losses) - result.training_loss, rel=0.05)


@pytest.mark.parametrize("seed", range(2))
def test_a_predicted_variance_does_not_collapse(seed):
    torch.manual_seed(seed)
    x = torch.randn(3080, 25, dtype=torch.float64)
    y = x[:, :10].sum(1) + 0.3 * torch.randn(3080)

    def gaussian(f, y):
        return (f[:, 1] + (y.view(-1) - f[:, 0]).square() * (-f[:, 1]).exp()) / 2

    reg = Regularized(nn.Linear(25, 2).double(), gaussian)
    result = reg.fit((x[:80], y[:80]))
    assert loss_on(reg, x[80:], y[80:]) < min(math.log(y.std()) + 0.5, result.risk + 3 * result.risk_error)


def test_a_small_network_is_not_flattered():
    x, y = make("logistic", 3120, 10, signal=2)
    reg = Regularized(nn.Sequential(nn.Linear(10, 6), nn.Tanh(), nn.Linear(6, 1)).double(), nn.BCEWithLogitsLoss())
    result = reg.fit((x[:120], y[:120]), path="general")
    linear = wrap("logistic", 10)
    least = linear.fit((x[:120], y[:120])).risk  # the truth is linear, and these rows may be easier than new ones
    assert loss_on(reg, x[120:], y[120:]) < 1.15 * loss_on(linear, x[120:], y[120:]) and result.risk > 0.9 * least


def test_a_risk_from_folds_is_that_of_the_returned_model(monkeypatch):
    monkeypatch.setattr("torchreg.tuning.methods.ranked", only_folds)
    x, y = make("ridge", 3300, 280, signal=6)
    reg = wrap("ridge", 280)
    result = reg.fit((x[:300], y[:300]))
    loss, searched = loss_on(reg, x[300:], y[300:]), min(step.risk for step in result.history)
    assert "fold" in result.score and abs(result.risk - loss) < min(2 * result.risk_error, (searched - loss) / 2)


def only_folds(*problem):
    from torchreg.tuning.candidates import Candidate, Evidence
    from torchreg.tuning.held_out import Folds

    start, penalties, strengths, limit = problem[:4]
    return [
        Candidate("folds", 1, Evidence.REFITS, lambda: Folds(start, penalties, penalties.term(strengths), limit, 5, 5))
    ]


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
@pytest.mark.parametrize("rows", [torch.arange(60).repeat(2), torch.arange(90).square() % 59], ids=["twice", "drawn"])
def test_repeats_are_left_out_together(kind, rows):
    x, y = make(kind, 60, 25)
    result = wrap(kind, 25).fit((x[rows], y[rows]))
    assert "repeat" in result.plan
    assert result.risk == pytest.approx(wrap(kind, 25).fit((x[rows], y[rows]), groups=rows).risk)


@pytest.mark.parametrize("x", [torch.eye(8)[torch.arange(200) % 8], torch.arange(1800).view(200, 9) ** 3 % 61 < 9])
def test_discrete_rows_that_coincide_are_not_repeats(x):
    x = x.double()[torch.randperm(200)]
    x[:, :4] = x[torch.randperm(200), :4]
    y = torch.bernoulli((x @ torch.randn(x.shape[1]).double()).sigmoid())
    result = wrap("logistic", x.shape[1]).fit((x, y))
    assert len(torch.cat([x, y[:, None]], 1).unique(dim=0)) < 150 and "repeat" not in result.plan


def series(shape, memory, seed):
    noise = np.random.default_rng(seed).standard_normal(shape)
    return torch.from_numpy(lfilter([(1 - memory**2) ** 0.5], [1, -memory], noise, axis=0))


def test_a_time_series_is_left_out_in_blocks():
    x = series((4200, 80), 0.85, 0)
    y = 0.3 * x[:, 0] + series(4200, 0.8, 1)
    reg, by_rows = wrap("ridge", 80), wrap("ridge", 80)
    result = reg.fit((x[:200], y[:200]))
    by_rows.fit((x[:200], y[:200]), groups=torch.arange(200))
    assert "blocks" in result.plan
    assert loss_on(reg, x[200:], y[200:]) < 0.95 * loss_on(by_rows, x[200:], y[200:])
    expected = brute_force_risk("ridge", x[:200], y[:200], float(result.strength), torch.arange(200) // 20)
    assert result.risk == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("key", ["target", "feature"])
def test_sorted_rows_give_the_shuffled_result(kind, key):
    x, y = make(kind, 150, 6, signal=4)
    order = (y if key == "target" else x[:, 0]).argsort()
    assert wrap(kind, 6).fit((x[order], y[order])).risk == pytest.approx(wrap(kind, 6).fit((x, y)).risk, rel=1e-6)


def test_rows_sorted_by_task_or_along_a_curve_are_no_time_series():
    task = torch.arange(200) // 8
    x = torch.randn(200, 4) + 2 * torch.randn(25, 4)[task]
    y = x[:, 0] + 2 * torch.randn(25)[task] + torch.randn(200)
    assert "blocks" not in Regularized(MultiTaskLinear(4, 25), nn.MSELoss()).fit((x, task, y)).plan
    u = torch.rand(200).sort().values
    curve = u[:, None] ** torch.arange(1, 4), (7 * u).sin() + 0.1 * torch.randn(200)
    assert "blocks" not in wrap("ridge", 3).fit(curve).plan


@pytest.mark.parametrize("offset", [0, 3])
def test_centred_wide_data_needs_no_intercept(offset):
    x, y = make("ridge", 30, 120)
    x, y = x - x.mean(0), y - y.mean()
    without, with_intercept = Regularized(nn.Linear(120, 1, bias=False).double(), nn.MSELoss()), wrap("ridge", 120)
    risk = without.fit((x, y + offset)).risk
    assert risk == pytest.approx(with_intercept.fit((x, y)).risk + offset**2, abs=0.01)
    torch.testing.assert_close(flat(without), flat(with_intercept)[:-1], atol=5e-3, rtol=0)


def shots(rows, gap):
    y = torch.arange(12 * rows + 1200) % 12
    x = torch.randn(12, 40)[y] * gap + torch.randn(len(y), 40)
    return (x[: 12 * rows].double(), y[: 12 * rows]), (x[12 * rows :].double(), y[12 * rows :])


@pytest.mark.parametrize(("gap", "most"), [(0, 1.7), (1.5, 0.1)], ids=["noise", "separated"])
def test_one_row_per_class_gives_a_usable_model_and_a_warning(gap, most):
    (train, test), reg = shots(1, gap), Regularized(nn.Linear(40, 12).double(), nn.CrossEntropyLoss())
    with pytest.warns(ConvergenceWarning, match="only one row"):
        result = reg.fit(train)
    assert result.status is Status.NOT_CONVERGED and result.risk_error == pytest.approx(math.log(12))
    assert loss_on(reg, *test) < most * math.log(12)


def test_two_rows_per_class_give_an_honest_risk():
    (train, test), reg = shots(2, 0.8), Regularized(nn.Linear(40, 12).double(), nn.CrossEntropyLoss())
    with warnings.catch_warnings(action="error"):
        result = reg.fit(train)
    loss = loss_on(reg, *test)
    assert loss < 0.3 * math.log(12) and abs(result.risk - loss) < 2 * result.risk_error


def rare_levels(seed):
    torch.manual_seed(seed)
    levels = F.one_hot(torch.multinomial(torch.arange(1, 41.0) ** -1.5, 4150, replacement=True), 40)
    x = torch.cat([torch.randn(4150, 5), levels], 1).double()
    y = x[:, :5].sum(1) / 2 + torch.distributions.StudentT(3.0).sample((4150,))
    return (x - x.mean(0)) / x.std(0), y


@pytest.mark.parametrize("seed", range(4))
def test_rare_levels_spoil_neither_one_strength_nor_many(seed):
    x, y = rare_levels(seed)
    one, many = wrap("ridge", 45), wrap("ridge", 45, L2(per="feature"))
    result = one.fit((x[:150], y[:150]))
    many.fit((x[:150], y[:150]))
    assert result.risk == pytest.approx(brute_force_risk("ridge", x[:150], y[:150], float(result.strength)), rel=1e-5)
    assert loss_on(many, x[150:], y[150:]) < 1.03 * loss_on(one, x[150:], y[150:])


def test_many_strengths_keep_their_gain_with_an_honest_risk():
    x = torch.randn(4120, 100, dtype=torch.float64)
    y = x[:, :5].sum(1) / 2 + torch.randn(4120)
    one, many = wrap("ridge", 100), wrap("ridge", 100, L2(per="feature"))
    one.fit((x[:120], y[:120]))
    result = many.fit((x[:120], y[:120]))
    loss = loss_on(many, x[120:], y[120:])
    assert loss < 0.85 * loss_on(one, x[120:], y[120:]) and abs(loss - result.risk) < 2.5 * result.risk_error


@pytest.mark.parametrize("tiny", [1e-34, -1e-17, 1e-15, 1e-8])
def test_round_off_in_a_penalty_matrix_changes_nothing(tiny):
    x, y = make("ridge", 60, 8)
    clean, rounded = (wrap("ridge", 8, L2(matrix=np.diag([entry, 1, 2, 3, 4, 5, 6, 7]))) for entry in (0, tiny))
    clean.fit((x, y))
    rounded.fit((x, y))
    torch.testing.assert_close(flat(rounded), flat(clean), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "softmax"])
def test_the_one_standard_error_rule(kind):
    data = make(kind, 100, 85, signal=4)
    best, chosen = (wrap(kind, 85).fit(data, rule=rule) for rule in ("minimum", "one_standard_error"))
    level = best.risk + min(best.curve, key=lambda point: point.risk).standard_error
    assert best.curve[0].risk > level < best.curve[-1].risk
    near, further = (wrap(kind, 85, strength=chosen.strength * by).fit(data, method="fixed") for by in (1, 1.15))
    assert chosen.strength > best.strength and chosen.risk == pytest.approx(near.risk)
    assert near.risk <= level < further.risk


def test_the_rule_measures_counts_by_their_deviance():
    x, y = make("poisson", 100, 10, signal=4)
    best, chosen = wrap("poisson", 10), wrap("poisson", 10)
    assert best.fit((x, y)).strength < chosen.fit((x, y), rule="one_standard_error").strength
    assert flat(chosen)[:-1].norm() > 0.6 * flat(best)[:-1].norm()


def test_an_unknown_rule_is_refused():
    with pytest.raises(torchreg.InputError, match="one_standard_error"):
        wrap("ridge").fit(make("ridge"), rule="one_standard_err")


@pytest.mark.parametrize("levels", [3, 6])
def test_a_lookup_table_is_not_taken_for_repeats(levels):
    y = torch.randint(levels, (600,), generator=torch.Generator().manual_seed(0))
    x, reg = F.one_hot(y).float(), Regularized(nn.Linear(levels, levels), nn.CrossEntropyLoss())
    assert reg.fit((x, y)).risk < 0.01 and reg(x).argmax(1).equal(y)


@pytest.mark.parametrize("seed", [1, 5])
def test_the_risk_counts_a_long_tail_of_classes(seed):
    torch.manual_seed(seed)
    y = torch.multinomial(torch.arange(1.0, 31) ** -1.5, 4400, True)
    x = 0.4 * torch.randn(30, 80)[y] + torch.randn(4400, 80)
    reg = Regularized(nn.Linear(80, 30), nn.CrossEntropyLoss())
    result = reg.fit((x[:400], y[:400]))
    assert abs(result.risk - loss_on(reg, x[400:], y[400:])) < 2 * result.risk_error
