"""Kernel machines against closed forms and scikit-learn."""

import io
import pickle

import numpy as np
import pytest
import torch
from helpers import make, objective_gradient
from sklearn.metrics.pairwise import laplacian_kernel, polynomial_kernel, rbf_kernel
from sklearn.svm import SVC, SVR
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchreg
from torchreg import losses
from torchreg.models import KernelMachine, kernel_fit


def wavy(n=80, d=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return torch.from_numpy(x), torch.from_numpy(np.sin(2 * x[:, 0]) + x[:, 1] + 0.2 * rng.normal(size=n))


def machine(*args, loss=losses.HalfSquare(), strength=None, regularizer=torchreg.L2(), **options):
    return torchreg.Regularized(KernelMachine(*args, **options).double(), loss, regularizer, strength)


def predictions(reg, x):
    return reg(x).detach().squeeze(1).numpy()


def laplacian(a, b):
    return (-torch.cdist(a, b, p=1)).exp()


def leave_one_out(gram, y, strength):
    inverse = np.linalg.inv(gram + strength * np.eye(len(y)))
    return np.mean((inverse @ y.numpy() / inverse.diagonal()) ** 2) / 2


KERNELS = {
    "gaussian": ({"width": 0.8}, lambda a, b: rbf_kernel(a, b, gamma=1 / (2 * 0.8**2))),
    "polynomial": ({"kernel": "polynomial", "width": 2.0}, lambda a, b: polynomial_kernel(a, b, gamma=1 / 4)),
    "linear": ({"kernel": "linear"}, lambda a, b: (a @ b.T).numpy()),
    "function": ({"kernel": laplacian}, lambda a, b: laplacian_kernel(a, b, gamma=1)),
    "feature map": ({"feature_map": torch.sin}, lambda a, b: (a.sin() @ b.sin().T).numpy()),
    "mapped gaussian": (
        {"kernel": "gaussian", "width": 1.0, "feature_map": nn.Tanh()},
        lambda a, b: rbf_kernel(a.tanh(), b.tanh(), gamma=0.5),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_ridge_matches_its_closed_form(name):
    options, kernel = KERNELS[name]
    (x, y), (new, _) = wavy(), wavy(20, seed=1)
    reg = machine(bias=False, **options)
    result = reg.fit((x, y))
    gram, strength = kernel(x, x), float(result.strength)
    c = np.linalg.solve(gram + strength * np.eye(len(x)), y.numpy())
    np.testing.assert_allclose(predictions(reg, new), kernel(new, x) @ c, atol=1e-8)
    assert reg.penalty().item() == pytest.approx(strength * c @ gram @ c / 2 / len(x))
    assert result.risk == pytest.approx(leave_one_out(gram, y, strength))


def test_coefficients_belong_to_the_centres():
    x, y = wavy()
    reg = machine(width=0.7, bias=False, strength=0.3)
    reg.fit((x, y), method="fixed")
    c = np.linalg.solve(rbf_kernel(x, gamma=1 / 0.98) + 0.3 * np.eye(len(x)), y)
    rows = torch.cdist(reg.model.centres, x).argmin(1)
    np.testing.assert_allclose(reg.model.coefficients.detach()[:, 0], c[rows], atol=1e-8)


@pytest.mark.parametrize("kernel", ["linear", lambda a, b: a @ b.T], ids=["named", "function"])
@pytest.mark.parametrize("shape", [(60, 4), (20, 50)], ids=["tall", "wide"])
def test_linear_kernel_matches_the_linear_model(kernel, shape):
    x, y = make("logistic", *shape)
    reg = machine(kernel, loss=losses.Logistic(), strength=2.0)
    plain = torchreg.Regularized(nn.Linear(shape[1], 1).double(), nn.BCEWithLogitsLoss(), strength=2.0)
    assert reg.fit((x, y), method="fixed").risk == pytest.approx(plain.fit((x, y), method="fixed").risk)
    torch.testing.assert_close(reg(x + 1), plain(x + 1))


def test_a_low_rank_kernel_is_fitted_in_the_primal():
    reg = machine("polynomial", degree=2)
    assert reg.fit(wavy()).curvature.startswith("p x p")
    assert len(reg.model.centres) == 10  # the monomials of degree 0 to 2 in three variables


def test_narrow_stand_ins_are_support_vector_machines():
    x, y = wavy()
    classifier = machine(width=1.0, loss=losses.SmoothHinge(1e-3), strength=0.5)
    classifier.fit((x, y > 0), method="fixed")
    expected = SVC(C=2, gamma=0.5, tol=1e-8).fit(x, y > 0).decision_function(x)
    np.testing.assert_allclose(predictions(classifier, x), expected, atol=0.02)
    regressor = machine(width=1.0, loss=losses.SmoothEpsilonInsensitive(0.2, 1e-3), strength=0.5)
    regressor.fit((x, y), method="fixed")
    expected = SVR(C=2, gamma=0.5, epsilon=0.2, tol=1e-8).fit(x, y).predict(x)
    np.testing.assert_allclose(predictions(regressor, x), expected, atol=0.02)


@pytest.mark.parametrize(("kind", "loss"), [("softmax", nn.CrossEntropyLoss()), ("poisson", nn.PoissonNLLLoss())])
def test_fit_minimises_the_users_own_objective(kind, loss):
    x, y = make(kind, 50)
    reg = machine(outputs=3 if kind == "softmax" else 1, loss=loss)
    reg.fit((x, y))
    assert objective_gradient(reg, x, y) < 1e-6


def test_learned_width_is_the_best_on_a_fine_grid():
    x, y = wavy(120)
    result = machine(bias=False).fit((x, y))
    grams = [rbf_kernel(x, gamma=gamma) for gamma in np.logspace(-2, 0.5, 15)]
    best = min(leave_one_out(gram, y, strength) for gram in grams for strength in np.logspace(-5, 0, 20))
    assert result.risk < 1.02 * best


def test_fit_ignores_row_order_batching_scale_and_offset():
    x, y = wavy(150)
    plain, moved = machine(centres=40), machine(centres=40)
    plain.fit((x, y))
    moved.fit(DataLoader(TensorDataset(1e3 * x + 1e7, y), batch_size=32, shuffle=True))
    torch.testing.assert_close(moved(1e3 * x + 1e7), plain(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("held", [2**23, 1000], ids=["whole", "chunks"])
def test_nystrom_matches_its_normal_equations(held, monkeypatch):
    monkeypatch.setattr(kernel_fit, "HELD_ENTRIES", held)
    x, y = wavy(150)
    weights = np.random.default_rng(0).uniform(size=150)
    reg = machine(width=1.0, centres=20, bias=False, strength=0.1)
    reg.fit((x, y), method="fixed", sample_weight=weights)
    cross, inner = rbf_kernel(x, reg.model.centres, gamma=0.5), rbf_kernel(reg.model.centres, gamma=0.5)
    weighted = cross.T * weights / weights.mean()
    c = np.linalg.solve(weighted @ cross + 0.1 * inner, weighted @ y.numpy())
    assert len(c) == 20
    np.testing.assert_allclose(predictions(reg, x), cross @ c, atol=1e-8)


def test_centres_are_added_only_while_they_help(monkeypatch):
    monkeypatch.setattr(kernel_fit, "LADDER", (20, 60))
    x, y = wavy(200, 4)
    easy, hard, given = machine(), machine(), machine(centres=150)
    noisy = x[:, 0] + torch.randn(200)
    for reg, targets in ((easy, noisy), (hard, y), (given, noisy)):
        reg.fit((x, targets))
    assert len(easy.model.centres) <= 60 < len(given.model.centres) <= 150 < len(hard.model.centres)


def test_repeated_rows_in_groups_give_the_fit_of_the_distinct_rows():
    x, y = wavy(40)
    distinct, repeated = machine(), machine()
    distinct.fit((x, y))
    repeated.fit((x.repeat(5, 1), y.repeat(5)), groups=torch.arange(40).repeat(5))
    torch.testing.assert_close(repeated(x), distinct(x), rtol=0, atol=2e-3)


def test_one_strength_per_output():
    x, y = wavy()
    result = machine(outputs=2, regularizer=torchreg.L2(per="output")).fit((x, torch.stack([y, torch.randn(80)], 1)))
    assert result.strength[1] > 10 * result.strength[0]


@pytest.mark.parametrize("kernel", ["gaussian", "polynomial", "linear", laplacian])
def test_saved_state_loads_into_a_fresh_wrapper(kernel):
    x, y = (part.float() for part in wavy(40))
    reg, fresh = (torchreg.Regularized(KernelMachine(kernel).float(), nn.MSELoss()) for _ in range(2))
    reg.fit((x, y))
    file = io.BytesIO()
    torch.save(reg.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (fresh, pickle.loads(pickle.dumps(reg))):
        assert other(x).equal(reg(x)) and other.penalty().equal(reg.penalty())


def test_outputs_are_differentiable_in_the_inputs():
    x, y = wavy(30)
    reg = machine(width=1.0)
    reg.fit((x, y))
    assert torch.autograd.gradcheck(reg, (x[:3] + 0.1).requires_grad_())


def test_fit_names_its_devices_and_leaves_the_random_state_alone():
    x, y = wavy(60)
    reg, state = machine(centres=20, loss=losses.SmoothAbsolute()), torch.get_rng_state()
    with torch.device("meta"):
        reg.fit((x, y))
        assert (reg(x)[:, 0] - y).std() < 0.6 * y.std()
    assert torch.get_rng_state().equal(state)


def test_a_failed_fit_leaves_the_expansion_as_it_was():
    x, y = wavy()
    reg = machine()
    reg.fit((x[:30], y[:30]))
    before = reg(x)
    with pytest.raises(torchreg.MemoryLimitError, match="Lower centres="):
        reg.fit((x, y), memory_limit=10_000)
    assert reg(x).equal(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "gausian"}, "Did you mean 'gaussian'"),
        ({"kernel": "linear", "width": 1.0}, "Leave width= out"),
        ({"width": 0}, "width must be positive"),
        ({"width": "auto"}, "None to learn it"),
        ({"feature_map": np.asarray}, "one tensor"),
        ({"centres": 0}, "centres must be a whole number"),
        ({"kernel": torch.cdist}, "positive semi-definite"),
        ({"kernel": lambda a, b: torch.tanh(a @ b.T + 5)}, "positive semi-definite"),
        ({"kernel": lambda a, b: (a * b).sum(1)}, "a tensor of that shape"),
        ({"kernel": lambda a, b: (a @ b.T).log()}, "not finite"),
        ({"feature_map": torch.log}, "NaN in row"),
        ({"feature_map": nn.Linear(3, 2)}, "freeze"),
        ({"regularizer": torchreg.L2(per="feature")}, "RKHS norm"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(torchreg.InputError, match=message):
        machine(**options).fit(wavy(30))


@pytest.mark.parametrize("value", [0.0, 0.1, 3.0])
def test_a_constant_target_converges_to_that_constant(value):
    x, _ = make("ridge")
    reg = torchreg.Regularized(KernelMachine(dtype=torch.float64), nn.MSELoss())
    y = torch.full((80,), value, dtype=torch.float64)
    assert reg.fit((x, y)).status is not torchreg.Status.NOT_CONVERGED
    torch.testing.assert_close(reg(x + 1)[:, 0], y)


def test_a_wide_kernel_on_few_centres_does_not_end_the_search():
    rng = np.random.default_rng(31)
    x = rng.standard_normal((7000, 8))
    y = np.sin(x @ rng.standard_normal((8, 4)) / 2).sum(1) + 0.5 * rng.standard_normal(7000)

    def error(**settings):
        reg = torchreg.Regularized(KernelMachine(**settings).double(), losses.SmoothEpsilonInsensitive())
        reg.fit((x[:2000], y[:2000]))
        return np.mean((reg(torch.tensor(x[2000:])).detach().numpy()[:, 0] - y[2000:]) ** 2)

    assert error() < 0.92 * error(width=5.0, centres=500)
