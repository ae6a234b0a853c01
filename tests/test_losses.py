"""The classic losses against their formulas, and their fits against SciPy and scikit-learn."""

import pickle

import numpy as np
import pytest
import torch
from helpers import flat, make, objective_gradient
from scipy.optimize import minimize
from sklearn.svm import SVC
from torch import nn

import torchreg
from torchreg import losses


def ramp(z, width):
    return width * np.logaddexp(0, z / width)


FORMULAS = [
    (losses.Square(), "ridge", lambda f, y: (f - y) ** 2),
    (losses.HalfSquare(), "ridge", lambda f, y: (f - y) ** 2 / 2),
    (losses.SmoothAbsolute(0.2), "ridge", lambda f, y: ramp(f - y, 0.2) + ramp(y - f, 0.2)),
    (losses.SmoothEpsilonInsensitive(0.5, 0.2), "ridge", lambda f, y: ramp(f - y - 0.5, 0.2) + ramp(y - f - 0.5, 0.2)),
    (losses.Logistic(), "logistic", lambda f, y: np.logaddexp(0, -(2 * y - 1) * f)),
    (losses.Exponential(), "logistic", lambda f, y: np.exp(-(2 * y - 1) * f)),
    (losses.SmoothHinge(0.3), "logistic", lambda f, y: ramp(1 - (2 * y - 1) * f, 0.3)),
]


def linear(loss, d=5, **options):
    return torchreg.Regularized(nn.Linear(d, 1, dtype=torch.float64), loss, **options)


@pytest.mark.parametrize(("loss", "kind", "formula"), FORMULAS, ids=[type(row[0]).__name__ for row in FORMULAS])
def test_fit_minimises_the_stated_formula(loss, kind, formula):
    x, y = make(kind)
    reg = linear(loss)
    strength = float(reg.fit((x, y)).strength)

    def objective(w):
        return formula(x.numpy() @ w[:-1] + w[-1], y.numpy()).sum() + strength * w[:-1] @ w[:-1] / 2

    np.testing.assert_allclose(flat(reg), minimize(objective, np.zeros(6)).x, atol=1e-5)
    assert loss(reg(x), y).item() == pytest.approx(formula(reg(x).detach().numpy()[:, 0], y.numpy()).mean())


def test_narrow_hinge_is_the_support_vector_machine():
    x, y = make("logistic")
    reg = linear(losses.SmoothHinge(1e-3), strength=2.0)
    reg.fit((x, y), method="fixed")
    peer = SVC(kernel="linear", C=1 / 2.0, tol=1e-8).fit(x, y)
    np.testing.assert_allclose(flat(reg), np.r_[peer.coef_[0], peer.intercept_], atol=1e-2)


def test_both_label_codes_give_one_fit():
    x, y = make("logistic")
    strengths = [linear(losses.SmoothHinge()).fit((x, labels)).strength for labels in (y, 2 * y.long() - 1, y.bool())]
    assert strengths[0] == strengths[1] == strengths[2]


@pytest.mark.parametrize("loss", [losses.SmoothAbsolute, losses.SmoothEpsilonInsensitive])
@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 1e3)])
def test_default_width_follows_the_targets(loss, scale, offset):
    x, y = make("ridge")
    plain, scaled = linear(loss()), linear(loss())
    plain.fit((x, y))
    scaled.fit((x, scale * y + offset))
    torch.testing.assert_close((scaled(x) - offset) / scale, plain(x), rtol=0, atol=5e-3)
    assert objective_gradient(scaled, x, scale * y + offset) < 1e-4


def test_an_outlier_moves_neither_the_width_nor_the_fit():
    x, y = make("ridge", 200)
    clean, spoilt = linear(losses.SmoothAbsolute(), strength=1.0), linear(losses.SmoothAbsolute(), strength=1.0)
    clean.fit((x, y), method="fixed")
    spoilt.fit((x, y.index_fill(0, torch.tensor(0), 1e6)), method="fixed")
    assert spoilt.loss.width == pytest.approx(clean.loss.width, rel=0.05)
    torch.testing.assert_close(flat(spoilt), flat(clean), rtol=0, atol=0.1)


def test_learned_width_is_saved_and_is_undone_by_an_error():
    x, y = make("ridge")
    reg, fresh = linear(losses.SmoothAbsolute()), linear(losses.SmoothAbsolute())
    reg.fit((x, 50 * y))
    fresh.load_state_dict(reg.state_dict())
    with pytest.raises(torchreg.InputError, match="two groups"):
        reg.fit((x, y), groups=torch.zeros(len(y)))
    assert 5 < reg.loss.width == fresh.loss.width == pickle.loads(pickle.dumps(reg)).loss.width


def test_zero_one_error():
    assert losses.zero_one_error(torch.tensor([[2.0], [-1], [3], [-2]]), torch.tensor([1, 1, -1, -1])) == 0.5
    assert losses.zero_one_error(np.eye(4), np.array([0, 1, 2, 0])) == 0.25


@pytest.mark.parametrize(
    ("labels", "message"), [([1, 2], "needs labels -1 and 1"), ([-1, 0, 1], "found -1, 0, 1"), ([1], "one class")]
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(torchreg.InputError, match=message):
        linear(losses.SmoothHinge()).fit((torch.randn(12, 5), torch.tensor(labels * (12 // len(labels)))))


def test_bad_settings_and_shapes_are_refused():
    with pytest.raises(torchreg.InputError, match="width must be positive"):
        losses.SmoothAbsolute(0)
    with pytest.raises(torchreg.InputError, match="one target each"):
        losses.Square()(torch.zeros(4, 2), torch.zeros(4))
