"""Seeded invariances of the default method, and agreement between its paths and forms."""

import numpy as np
import pytest
import torch
from helpers import LOSSES, flat, make, only_forms, wrap
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchreg import L2, Regularized, Status, TaskAffinity, plan
from torchreg.cost import Cost
from torchreg.curvature import precision
from torchreg.curvature.coupled import CoupledForm
from torchreg.curvature.outputs import OutputsForm
from torchreg.curvature.tasks import TasksForm
from torchreg.models import MultiTaskLinear
from torchreg.tuning import candidates

each_problem = pytest.mark.parametrize(
    ("kind", "n", "d", "seed"),
    [(kind, n, d, seed) for kind in LOSSES for seed, (n, d) in enumerate([(90, 6), (40, 60)])],
)


def problem(kind, n, d, seed):
    x, y = make(kind, n, 6, seed, signal=2.5)
    return x @ torch.randn(6, d).double() / d**0.5 + 0.1 * torch.randn(n, d), y


def strength(kind, data, d, **options):
    result = wrap(kind, d, **options).fit(data)
    assert result.status is Status.CONVERGED
    return float(result.strength)


@each_problem
def test_row_order_batch_size_and_rotation_do_not_matter(kind, n, d, seed):
    x, y = problem(kind, n, d, seed)
    expected = pytest.approx(strength(kind, (x, y), d), rel=1e-4)
    assert strength(kind, DataLoader(TensorDataset(x, y), 13, shuffle=True), d) == expected
    assert strength(kind, (x @ torch.linalg.qr(torch.randn(d, d).double()).Q, y), d) == expected


@each_problem
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_strength_goes_with_the_square_of_the_features(kind, n, d, seed, scale):
    x, y = problem(kind, n, d, seed)
    scaled = strength(kind, (scale * x, y), d, dtype=torch.float32)
    assert scaled == pytest.approx(scale**2 * strength(kind, (x, y), d), rel=1e-3)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("scale", [1e-4, 1e5])
def test_strength_goes_with_the_loss_and_against_the_regularizer(kind, scale):
    x, y = make(kind)
    expected, unreduced = strength(kind, (x, y), 5), LOSSES[kind](reduction="none")
    reg = Regularized(wrap(kind).model, lambda output, target: scale * unreduced(output.squeeze(1), target))
    assert float(reg.fit((x, y)).strength) == pytest.approx(scale * expected, rel=5e-3)
    found = strength(kind, (x, y), 5, regularizer=lambda parameters: scale * parameters["weight"].square().sum() / 2)
    assert found == pytest.approx(expected / scale, rel=5e-3)


@pytest.mark.parametrize("kind", LOSSES)
def test_the_choice_is_the_minimum_and_the_terms_cancel_there(kind):
    data = make(kind)
    result = wrap(kind).fit(data)
    for factor in (0.01, 0.5, 0.97, 1.03, 2, 100):
        assert wrap(kind, strength=factor * result.strength).fit(data, method="fixed").risk > result.risk
    assert result.terms.squared_bias > 0 > result.terms.variance_reduction
    assert abs(sum(result.terms)) < 0.02 * result.terms.squared_bias
    assert result.risk == pytest.approx(result.training_loss + result.optimism)


@pytest.mark.parametrize("kind", LOSSES)
def test_terms_are_slopes_in_log_strength(kind):
    data = make(kind)
    low, middle, high = (wrap(kind, strength=20 * np.exp(step)).fit(data, method="fixed") for step in (-0.01, 0, 0.01))
    assert sum(middle.terms) == pytest.approx((high.risk - low.risk) / 0.02, rel=0.01)
    assert middle.terms.squared_bias == pytest.approx((high.training_loss - low.training_loss) / 0.02, rel=0.01)


class Opaque(nn.Module):
    """A linear model in which no linear layer can be seen."""

    def __init__(self, d, outputs):
        super().__init__()
        self.w, self.bias = nn.Parameter(torch.randn(d, outputs).double()), nn.Parameter(torch.zeros(outputs).double())

    def forward(self, x):
        return x @ self.w + self.bias


@pytest.mark.parametrize("kind", LOSSES)
def test_the_tuned_path_gives_the_general_paths_answer(kind, monkeypatch):
    data = make(kind)
    tuned = wrap(kind).fit(data)
    monkeypatch.setattr(plan, "is_affine", lambda *_: False)
    general = Regularized(Opaque(5, 3 if kind == "softmax" else 1), LOSSES[kind]()).fit(data)
    assert (tuned.path, general.path) == ("affine", "general")
    assert float(general.strength) == pytest.approx(float(tuned.strength), rel=5e-3)
    assert general.risk == pytest.approx(tuned.risk, rel=1e-6)


def test_any_affine_model_with_one_output_takes_the_tuned_path():
    data = make("logistic")
    result = Regularized(Opaque(5, 1), nn.BCEWithLogitsLoss()).fit(data)
    assert result.path == "affine"
    assert result.risk == pytest.approx(wrap("logistic").fit(data).risk, rel=1e-8)


def test_an_offset_after_the_head_is_kept():
    class Exposure(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Linear(5, 1).double()

        def forward(self, x, time):
            return self.rate(x)[:, 0] + time.log()

    (x, y), time = make("poisson"), torch.rand(80).double() + 0.5
    reg = Regularized(Exposure(), nn.PoissonNLLLoss())
    result = reg.fit((x, time, y))
    assert result.path == "affine"
    assert reg(x, time).exp().sum().item() == pytest.approx(y.sum().item())


FORMS = {
    "primal": lambda point: OutputsForm(point, False, 1, 2**30),
    "dual": lambda point: OutputsForm(point, True, 1, 2**30),
    "tasks": lambda point: TasksForm(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("d", [6, 60])
@pytest.mark.parametrize("kind", ["ridge", "logistic", "poisson"])
def test_exact_forms_agree(kind, d, form, monkeypatch):
    data, found = problem(kind, 40, d, 0), []
    for make_form in (lambda _: CoupledForm(), FORMS[form]):

        def offered(point, *_, make_form=make_form):
            form = make_form(point)
            form.work, form.cost = 0, Cost(0, 1, scores=1)
            return [form]

        monkeypatch.setattr(candidates, "offered_forms", offered)
        fixed = wrap(kind, d, L2(per="feature"), strength=torch.linspace(0.5, 4, d))
        found.append([fixed.fit(data, method="fixed").risk, flat(fixed), wrap(kind, d, L2(per="feature")).fit(data)])
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-9)
    torch.testing.assert_close(found[1][1], found[0][1])
    torch.testing.assert_close(found[1][2].strength, found[0][2].strength, rtol=0.03, atol=0)


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_task_blocks_agree_with_the_whole_matrix(kind, monkeypatch):
    x, y = make(kind, 400, 8, signal=3)
    task = torch.randint(6, (400,))
    x, results = x * (1 - 2 * (task % 2))[:, None], []
    for form in (TasksForm, CoupledForm):
        reg = Regularized(MultiTaskLinear(8, 7).double(), LOSSES[kind](), TaskAffinity())
        with monkeypatch.context() as patch:
            only_forms(patch, lambda offer, form=form: isinstance(offer, form))
            results.append(reg.fit((x, task, y)))
    assert [result.curvature[:5] for result in results] == ["task ", "p x p"]
    assert results[0].risk == pytest.approx(results[1].risk, rel=1e-6)
    torch.testing.assert_close(results[0].strength, results[1].strength, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(("kind", "n", "d"), [("ridge", 9000, 120), ("logistic", 9000, 120), ("ridge", 250, 2200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float32_products_and_a_reused_basis_give_the_float64_answer(kind, n, d, dtype, monkeypatch):
    only_forms(monkeypatch, lambda form: form.exact)
    data = make(kind, n, d, signal=4)
    fast = wrap(kind, d, dtype=dtype)
    result = fast.fit(data)
    for threshold in ("FAST_FROM", "FAST_QUADRATIC_FROM"):
        monkeypatch.setattr(precision, threshold, np.inf)
    exact = wrap(kind, d, strength=result.strength)
    assert exact.fit(data, method="fixed").risk == pytest.approx(result.risk, rel=5e-5)
    torch.testing.assert_close(flat(fast).double(), flat(exact), rtol=0, atol=1e-4)
    assert wrap(kind, d).fit(data).risk == pytest.approx(result.risk, rel=5e-4)
