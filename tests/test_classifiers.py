"""Linear classifiers with too many weights to factorize: loose fits in float32, scored on held-out folds."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import only_forms
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

from torchreg import Regularized, Status, newton
from torchreg.curvature.secant import InverseHessian
from torchreg.problem import features, products


def embeddings(shots, columns=96, classes=20, gap=3.5):
    """Training and test rows on the unit sphere, around a centre for each class."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(shots * classes + 4000) % classes
    centres = gap * F.normalize(torch.randn(classes, columns, generator=generator))
    x = F.normalize(centres[y] + 0.5 + torch.randn(len(y), columns, generator=generator))
    return (x[4000:], y[4000:]), (x[:4000], y[:4000])


def fitted(x, y, loss=None, strength=None, **options):
    model = nn.Linear(x.shape[1], int(y.max()) + 1, dtype=x.dtype)
    reg = Regularized(model, loss or nn.CrossEntropyLoss(), strength=strength)
    return model, reg.fit((x, y), method="auto" if strength is None else "fixed", **options)


def minimum(x, y, strength, weights=None):
    peer = LogisticRegression(C=1 / float(strength), solver="newton-cg", tol=1e-9)
    return peer.fit(x.to_dense().double().numpy(), y.numpy(), weights)


def distance(model, peer):
    return np.linalg.norm(model.weight.numpy(force=True) - peer.coef_) / np.linalg.norm(peer.coef_)


@pytest.fixture
def steps(monkeypatch):
    """The dtype of each step of every fit."""
    taken, search = [], newton._line_search
    monkeypatch.setattr(newton, "_line_search", lambda *given: taken.append(given[2].dtype) or search(*given))
    return taken


@pytest.mark.parametrize(("shots", "gap"), [(10, 2), (10, 4), (60, 4)])
def test_the_strength_is_near_the_best_and_the_weights_near_its_minimum(shots, gap, steps):
    (x, y), (x_test, y_test) = embeddings(shots, gap=gap)
    model, result = fitted(x, y)
    assert (result.status, "fold" in result.score) == (Status.CONVERGED, True)
    assert 3 * steps.count(torch.float64) < len(steps) < 400
    peers = [minimum(x, y, factor * result.strength) for factor in (1, 1 / 9, 1 / 3, 3, 9)]
    assert distance(model, peers[0]) < 0.02
    best = min(log_loss(y_test, peer.predict_proba(x_test.double())) for peer in peers)
    assert F.cross_entropy(model(x_test), y_test) < 1.03 * best


@pytest.mark.parametrize("kind", ["sparse", "weighted", "offset", "uneven units", "huge", "tiny", "collinear"])
def test_the_weights_are_near_the_minimum_on_any_features(kind):
    x, y = (torch.tensor(part[:500]) for part in load_digits(return_X_y=True))
    x, unit, weights = x / 16, {"huge": 1e12, "tiny": 1e-12}.get(kind, 1), None
    if kind == "weighted":
        weights = np.linspace(0, 2, len(x))
    x = {
        "sparse": x.to_sparse(),
        "offset": x + 5,
        "uneven units": x * torch.logspace(-1.5, 1.5, 64),
        "collinear": x.cumsum(1),
    }.get(kind, x)
    model, result = fitted(x * unit, y, sample_weight=weights)
    model.weight.data *= unit
    assert result.status is Status.CONVERGED
    assert distance(model, minimum(x, y, result.strength / unit**2, weights)) < 0.04


def test_a_given_strength_is_fitted_to_every_digit_that_float32_weights_show():
    x, y = embeddings(10)[0]
    assert distance(fitted(x, y, strength=0.05)[0], minimum(x, y, 0.05)) < 1e-3


def test_a_class_that_a_fold_lacks_is_learned_by_the_final_fit():
    x, y = embeddings(150, classes=60)[0]
    groups = torch.arange(len(y)).where(y > 0, 0)
    model, result = fitted(x, y, groups=groups)
    assert result.score.startswith("1 held-out fold")
    assert model(x).softmax(1)[:, 0].mean().item() == pytest.approx(1 / 60, rel=0.05)  # as any free bias makes it


def test_folds_are_added_while_the_held_out_rows_lose_little():
    assert [fitted(*embeddings(60, gap=gap)[0])[1].score[0] for gap in (2, 6)] == ["2", "5"]


def test_smoothed_labels_take_few_steps_too(steps):
    x, y = embeddings(10)[0]
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    model, result = fitted(x, y, loss, strength=0.01)
    (loss(model(x), y) + 0.01 * model.weight.square().sum() / 2 / len(x)).backward()
    assert (result.status, model.weight.grad.abs().max() < 1e-5, len(steps) < 200) == (Status.CONVERGED, True, True)


def test_large_products_stay_in_float32_when_it_is_allowed_to_be_rough(monkeypatch, request):
    x, y = embeddings(60)[0]
    expected, dtypes = fitted(x, y)[0], []

    def product(left, right):
        dtypes.append(left.dtype)
        if left.dtype == torch.float32:  # TF32 keeps 10 of the 23 bits
            left, right = ((part.view(torch.int32) + 4096 & -8192).view(torch.float32) for part in (left, right))
        return left @ right

    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    monkeypatch.setattr(features, "product", product)
    model = fitted(x, y)[0]
    assert dtypes.count(torch.float64) < 0.15 * len(dtypes)
    assert (model.weight - expected.weight).norm() < 0.03 * expected.weight.norm()


@pytest.mark.parametrize("operators", [object(), type("Changed", (), {"_linear_pointwise": lambda *_: torch.ones(1)})])
def test_without_the_private_operator_only_speed_is_lost(operators, monkeypatch, request):
    x, y = embeddings(60)[0]
    expected = fitted(x, y)[0]
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    request.addfinalizer(products._has_onednn_product.cache_clear)
    products._has_onednn_product.cache_clear()
    assert (fitted(x, y)[0].weight - expected.weight).norm() < 0.02 * expected.weight.norm()


def test_the_plan_chooses_as_well_as_the_whole_matrix_would(monkeypatch):
    (x, y), (x_test, y_test) = embeddings(150, columns=60, classes=6, gap=2)
    model, result = fitted(x, y)
    only_forms(monkeypatch, lambda form: form.exact)
    whole, exact = fitted(x, y)
    assert ("fold" in result.score, "fold" in exact.score) == (True, False)
    assert F.cross_entropy(model(x_test), y_test) < 1.005 * F.cross_entropy(whole(x_test), y_test)


@pytest.mark.parametrize("rescales", [False, True])
def test_the_compact_form_is_the_bfgs_update_of_the_latest_steps(rescales):
    torch.manual_seed(0)
    root, diagonal, points = torch.randn(6, 6).double(), torch.rand(6).double(), torch.randn(8, 6).double()
    gradients, identity = points @ root @ root.T, torch.eye(6).double()
    inverse = InverseHessian(diagonal.mul, gradients[0], 3, 1.0 if rescales else None)
    for step, gradient in zip(points.diff(dim=0), gradients[1:], strict=True):
        inverse.advance(step, gradient)
    steps, changes = points.diff(dim=0)[-3:], gradients.diff(dim=0)[-3:]
    matrix = diagonal.diag() * (steps[-1] @ changes[-1] / (diagonal @ changes[-1] ** 2) if rescales else 1)
    for step, change in zip(steps, changes, strict=True):
        projection = identity - step.outer(change) / (step @ change)
        matrix = projection @ matrix @ projection.T + step.outer(step) / (step @ change)
    torch.testing.assert_close(inverse.direction(), -matrix @ gradients[-1])


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize(("columns", "classes"), [(5, 3), (40, 20)])
def test_separated_classes_without_a_penalty_have_no_minimum(columns, classes, steps):
    x, y = embeddings(50, columns, classes, gap=20)[0]
    assert fitted(x, y, strength=0.0)[1].status is Status.NOT_CONVERGED
    assert len(steps) < 500


@pytest.mark.parametrize("size", [3, 300])
def test_a_factor_in_all_columns_does_not_hide_the_classes(size):
    (x, y), (x_test, y_test) = embeddings(15, columns=300, classes=10)
    factor = size * torch.randn(len(x), 1, generator=torch.Generator().manual_seed(0))
    plain, drowned = (F.cross_entropy(fitted(rows.double(), y)[0](x_test.double()), y_test) for rows in (x, x + factor))
    assert drowned < 1.15 * plain


def test_classes_that_ask_for_ever_larger_logits_end_at_zero():
    x, y = embeddings(5, columns=256, classes=100, gap=8)[0]
    x[:, 0] *= 1e-12  # a faint column lifts the bound on the search
    result = fitted(x, y)[1]
    assert (result.status, result.training_loss < 1e-10) == (Status.AT_ZERO, True)
