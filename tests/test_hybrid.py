"""`Generative` and the hybrid models."""

import copy
import pickle
from itertools import product

import numpy as np
import pytest
import torch
from helpers import flat, make, objective_gradient
from scipy.stats import norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchreg import L2, FitError, Generative, InputError, Regularized
from torchreg.models import BernoulliHybrid, GaussianHybrid

MODELS = [BernoulliHybrid, GaussianHybrid]


def sample(kind, n=150, d=4, classes=3, seed=0):
    """Features that share a cause beyond the class, so that naive Bayes is somewhat wrong."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=n)
    x = 0.6 * np.random.default_rng(0).normal(size=(classes, d))[y] + rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    return torch.from_numpy((x > 0).astype(float) if kind is BernoulliHybrid else x), torch.from_numpy(y)


def wrap(kind, regularizer=None, d=4, classes=3, dtype=torch.float64, **options):
    return Regularized(kind(d, classes, dtype=dtype), nn.CrossEntropyLoss(), regularizer or Generative(), **options)


def own_log_prob(model, inputs, targets):
    return model.log_prob(inputs, targets)


def test_bernoulli_likelihood_is_normalised():
    model = BernoulliHybrid(4, 3, dtype=torch.float64)
    x = torch.tensor(list(product([0.0, 1], repeat=4)), dtype=torch.float64)
    joint = torch.stack([model.log_prob(x, torch.full((16,), label)) for label in range(3)], 1).detach()
    assert float(joint.exp().sum()) == pytest.approx(1)
    torch.testing.assert_close(model.log_prob(x), joint.logsumexp(1))
    torch.testing.assert_close(model(x).softmax(1), joint.softmax(1))


@pytest.mark.parametrize("kind", MODELS)
def test_a_huge_strength_gives_naive_bayes(kind):
    x, y = sample(kind)
    reg = wrap(kind, strength=1e10)
    assert reg.fit((x, y), method="fixed").path == "affine"
    means = np.stack([x[y == label].mean(0) for label in range(3)])
    rows = x.numpy()[:, None]
    if kind is BernoulliHybrid:
        densities = np.log(np.where(rows, means, 1 - means))
    else:
        densities = norm.logpdf(rows, means, (x.numpy() - means[y]).std(0))
    expected = densities.sum(2) + np.log(np.bincount(y) / len(y))
    assert reg.model.log_prob(x, y).detach().numpy() == pytest.approx(expected[range(len(y)), y], abs=1e-6)


@pytest.mark.parametrize("unlabeled", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_closed_forms_agree_with_autodiff(kind, unlabeled):
    data, weights = sample(kind), np.random.default_rng(0).uniform(0.5, 2, 150)
    pool = sample(kind, 60, seed=1)[0] if unlabeled else None
    results = []
    for log_prob in (None, own_log_prob):
        reg = wrap(kind, {"generative": Generative(log_prob, pool), "l2": L2("weight")}, strength=[30, 0.5])
        results.append(reg.fit(data, method="fixed", sample_weight=weights))
    assert results[0].risk == pytest.approx(results[1].risk, rel=1e-7)
    assert results[0].terms == pytest.approx(results[1].terms, rel=1e-3, abs=1e-8)
    assert (results[0].terms.cross == 0) == unlabeled


@pytest.mark.parametrize("kind", MODELS)
def test_score_is_close_to_refitting_without_each_example(kind):
    x, y = sample(kind, 40, 2, 2)
    result = wrap(kind, d=2, classes=2, strength=200).fit((x, y), method="fixed")
    losses = []
    for row in range(len(y)):
        reg, kept = wrap(kind, d=2, classes=2, strength=200), torch.arange(len(y)) != row
        reg.fit((x[kept], y[kept]), method="fixed")
        losses.append(reg.loss(reg(x[row, None]), y[row, None]).item())
    assert result.optimism == pytest.approx(np.mean(losses) - result.training_loss, rel=0.1)


@pytest.mark.parametrize("kind", MODELS)
def test_default_minimises_the_users_objective_and_beats_no_regularization(kind):
    data, (x, y) = sample(kind, 60, 8), sample(kind, 3000, 8, seed=1)
    reg = wrap(kind, {"generative": Generative(), "l2": L2("weight")}, 8)
    result = reg.fit(data)
    assert list(result.strength_by_name) == ["generative", "l2"]
    assert objective_gradient(reg, *data) < 1e-3
    plain = Regularized(nn.Linear(8, 3, dtype=torch.float64), nn.CrossEntropyLoss(), strength=1e-3)
    plain.fit(data, method="fixed")
    assert reg.loss(reg(x), y) < reg.loss(plain(x), y)


def test_shuffling_loader_and_sparse_input_give_the_tensors_answer():
    x, y = sample(BernoulliHybrid)
    expected = wrap(BernoulliHybrid).fit((x, y), method="plugin")
    for data in (DataLoader(TensorDataset(x, y), 32, shuffle=True), (x.to_sparse(), y)):
        assert wrap(BernoulliHybrid).fit(data, method="plugin").terms == pytest.approx(expected.terms, rel=1e-7)


def test_any_model_with_a_log_prob():
    """A Gaussian likelihood on top of the squared loss repeats it, so its variance and cross terms cancel."""
    x, y = make("ridge", 4000)

    def log_prob(model, inputs, targets):
        return torch.distributions.Normal(model(inputs)[:, 0], 1.0).log_prob(targets)

    reg = Regularized(nn.Linear(5, 1, dtype=torch.float64), nn.MSELoss(), Generative(log_prob), strength=4000)
    terms = reg.fit((x, y), method="fixed").terms
    assert terms.cross > 0 and terms.variance_reduction == pytest.approx(-terms.cross, rel=0.01)


def test_state_round_trips_and_the_penalty_stays_finite():
    x, y = sample(BernoulliHybrid)
    x = x.float()
    reg, fresh = (wrap(BernoulliHybrid, {"generative": Generative(), "l2": L2()}, dtype=torch.float32) for _ in "ab")
    assert reg.penalty() == 0
    with torch.device("meta"):  # a tensor made without device= would land here
        result = reg.fit((x, y))
    strengths = result.strength_by_name
    expected = (
        strengths["l2"] * reg.model.weight.square().sum() / 2
        - strengths["generative"] * reg.model.log_prob(x, y).mean()
    )
    torch.testing.assert_close(reg.penalty(), expected / len(y))
    fresh.load_state_dict(reg.state_dict())
    for other in (fresh, copy.deepcopy(reg)):
        assert other(x).equal(reg(x)) and other.strength.equal(reg.strength)
        torch.testing.assert_close(other.penalty(), reg.penalty())


@pytest.mark.parametrize("unlabeled", [False, True])
def test_copies_keep_the_data_of_any_likelihood(unlabeled):
    x, y = sample(BernoulliHybrid)
    regularizer = Generative(own_log_prob, x if unlabeled else None)
    reg, fresh = wrap(BernoulliHybrid, regularizer, strength=5), wrap(BernoulliHybrid, regularizer)
    reg.fit((x, y), method="fixed")
    expected = -5 / len(y) * reg.model.log_prob(x, None if unlabeled else y).mean()
    fresh.load_state_dict(reg.state_dict())
    torch.testing.assert_close(fresh.penalty(), expected * unlabeled)
    for other in (pickle.loads(pickle.dumps(reg)), copy.deepcopy(copy.deepcopy(reg)), reg.float()):
        assert other.penalty().item() == pytest.approx(expected.item(), rel=1e-5)
        other.penalty().backward()
        assert other.model.weight.grad.any()


@pytest.mark.parametrize(("kind", "log_prob"), [(BernoulliHybrid, own_log_prob), (GaussianHybrid, None)])
def test_a_failed_fit_keeps_the_penalty_of_the_earlier_data(kind, log_prob):
    (x, y), (other, _) = sample(kind), sample(kind, seed=1)
    reg = wrap(kind, Generative(log_prob), strength=5)
    reg.fit((x, y), method="fixed")
    with pytest.raises(InputError, match="one class"):
        reg.fit((other, 0 * y), method="fixed")
    torch.testing.assert_close(reg.penalty(), -5 / len(y) * reg.model.log_prob(x, y).mean())


@pytest.mark.parametrize("with_l2", [False, True])
@pytest.mark.parametrize(("scale", "offset"), [(1, 1e6), (1e4, 0), (1e-3, 5)])
def test_gaussian_hybrid_ignores_the_features_origin_and_unit(scale, offset, with_l2):
    x, y = sample(GaussianHybrid, 100)
    regularizer = {"generative": Generative()} | ({"l2": L2()} if with_l2 else {})
    clean, untidy = wrap(GaussianHybrid, regularizer), wrap(GaussianHybrid, regularizer)
    expected, result = clean.fit((x, y)), untidy.fit((scale * x + offset, y))
    assert result.strength[0].item() == pytest.approx(expected.strength[0].item(), rel=0.02)
    torch.testing.assert_close(untidy(scale * x + offset).softmax(1), clean(x).softmax(1), rtol=0, atol=1e-3)


def test_l2_leaves_the_variances_alone_unless_they_are_named():
    for regularizer, names in ((L2(), ["weight"]), (L2(["weight", "log_precision"]), ["weight", "log_precision"])):
        assert list(wrap(GaussianHybrid, regularizer).penalties.parameters) == names


def test_a_state_without_a_centre_is_centred_on_zero():
    x, y = sample(GaussianHybrid)
    reg = wrap(GaussianHybrid, strength=5)
    reg.fit((x + 3, y), method="fixed")
    reg.load_state_dict({name: value for name, value in reg.state_dict().items() if name != "model.centre"})
    torch.testing.assert_close(reg(x), x @ reg.model.weight.T + reg.model.bias)


def test_naive_bayes_without_a_finite_weight_asks_for_l2():
    x, y = sample(BernoulliHybrid)
    x[y == 1, 2] = 0
    with pytest.raises(FitError, match=r"Feature 2 never varies in class 1.*L2"):
        wrap(BernoulliHybrid).fit((x, y))
    assert wrap(BernoulliHybrid, {"generative": Generative(), "l2": L2()}).fit((x, y)).risk < np.log(3)


def test_no_dense_matrix_at_100_000_parameters():
    """A p x p matrix would take 80 GB."""
    x = (torch.rand(100, 25_000) < 0.002).float().to_sparse()
    reg = wrap(BernoulliHybrid, {"generative": Generative(), "l2": L2()}, 25_000, 4, strength=[1, 1])
    result = reg.fit((x, torch.arange(100) % 4), method="fixed")
    assert "p x p" not in result.curvature and objective_gradient(reg, x.double(), torch.arange(100) % 4) < 1e-3


@pytest.mark.parametrize(
    ("kind", "regularizer", "change", "message"),
    [
        (BernoulliHybrid, Generative(), lambda x, y: (2 * x, y), "from 0 to 1"),
        (GaussianHybrid, Generative(), lambda x, y: (x * torch.arange(4), y), "Feature 0 is constant"),
        (GaussianHybrid, Generative(), lambda x, y: (x[:, :1], y), "takes 4 features, not 1"),
        (BernoulliHybrid, Generative(), lambda x, y: (x, y + 1), "class indices"),
        (BernoulliHybrid, Generative(lambda *parts: own_log_prob(*parts).mean()), None, "one value per example"),
        (BernoulliHybrid, Generative(lambda _, x, y: x.sum(1)), None, "does not depend"),
        (BernoulliHybrid, Generative(lambda model, x, y: model.means), None, "log_prob raised AttributeError"),
        (BernoulliHybrid, Generative(unlabeled=np.ones((9, 3))), None, "In unlabeled="),
    ],
)
def test_bad_input_is_named_and_changes_nothing(kind, regularizer, change, message):
    reg = wrap(kind, regularizer)
    before = flat(reg.model)
    with pytest.raises(InputError, match=message):
        reg.fit(change(*sample(kind)) if change else sample(kind))
    assert flat(reg.model).equal(before)


def test_model_without_a_likelihood_is_refused():
    with pytest.raises(InputError, match="no method log_prob"):
        Regularized(nn.Linear(4, 3), nn.CrossEntropyLoss(), Generative())
