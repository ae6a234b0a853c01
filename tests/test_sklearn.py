"""The estimators against scikit-learn's own checks and models."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from helpers import brute_force_risk, make
from likelihood_data import sample
from sklearn import config_context
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from torch import nn

import torchreg
from torchreg.sklearn import RegularizedClassifier, RegularizedRegressor


def arrays(kind, *shape):
    return tuple(part.numpy() for part in make(kind, *shape))


@pytest.mark.parametrize(
    "estimator", [RegularizedRegressor(), RegularizedClassifier(), RegularizedRegressor(kernel="gaussian")], ids=repr
)
def test_check_estimator(estimator):
    # On that check's 15 random rows, the width's score is flat, and rounding moves the predictions by 1e-6.
    excused = {
        "check_sample_weight_equivalence_on_dense_data": "a flat score",
        "check_sample_weight_equivalence_on_sparse_data": "scikit-learn 1.6 runs it on dense-only estimators too",
    }
    outcomes = check_estimator(estimator, expected_failed_checks=excused if estimator.kernel else {}, on_skip=None)
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 40
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("outputs", [1, 2])
def test_regressor_is_ridge_at_its_strength(outputs):
    x, y = arrays("ridge")
    y = y if outputs == 1 else np.c_[y, x[:, 0] - y]
    ours = RegularizedRegressor().fit(x, y)
    peer = Ridge(ours.strength_ * outputs / 2).fit(x, y)
    for got, expected in ((ours.coef_, peer.coef_), (ours.intercept_, peer.intercept_)):
        assert np.shape(got) == np.shape(expected)
        np.testing.assert_allclose(got, expected)


def test_poisson_predicts_rates():
    x, y = arrays("poisson")
    ours = RegularizedRegressor("poisson").fit(x, y)
    peer = PoissonRegressor(alpha=ours.strength_ / len(y), tol=1e-10).fit(x, y)
    np.testing.assert_allclose(ours.predict(x), peer.predict(x), rtol=1e-6)


def test_kernel_regressor_is_kernel_ridge():
    x, y = arrays("ridge")
    ours = RegularizedRegressor(kernel="gaussian", fit_intercept=False).fit(x, np.sin(y))
    peer = KernelRidge(ours.strength_ / 2, kernel="rbf", gamma=1 / (2 * ours.width_**2)).fit(x, np.sin(y))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(ours)).predict(x + 1), peer.predict(x + 1), atol=1e-8)
    assert not hasattr(ours, "coef_")


@pytest.mark.parametrize("kind", ["logistic", "softmax"])
def test_classifier_is_logistic_regression_on_string_labels(kind):
    x, y = arrays(kind)
    labels = np.array(["tin", "gold", "lead"])[y.astype(int)]
    ours = RegularizedClassifier().fit(x, labels)
    peer = LogisticRegression(C=1 / ours.strength_, tol=1e-10).fit(x, labels)
    np.testing.assert_allclose(ours.predict_proba(x), peer.predict_proba(x), atol=1e-6)
    assert ours.coef_.shape == peer.coef_.shape
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-6)
    np.testing.assert_array_equal(ours.predict(x), peer.predict(x))


def test_two_class_cross_entropy_is_the_logistic_loss():
    x, y = arrays("logistic")
    softmax = RegularizedClassifier(nn.CrossEntropyLoss(), strength=2.0).fit(x, y)
    np.testing.assert_allclose(softmax.predict_proba(x), RegularizedClassifier(strength=1.0).fit(x, y).predict_proba(x))


def test_a_square_loss_classifier_is_the_ridge_classifier_even_in_inference_mode():
    x, y = arrays("logistic")
    with torch.inference_mode():
        ours = RegularizedClassifier(torchreg.losses.HalfSquare()).fit(x, y)
    expected = RidgeClassifier(ours.strength_).fit(x, y).decision_function(x)
    np.testing.assert_allclose(ours.decision_function(x), expected)


def test_hinge_sets_each_class_against_the_rest():
    x, y = arrays("softmax")
    together = RegularizedClassifier("hinge", strength=1.0).fit(x, y)
    alone = [RegularizedClassifier("hinge", strength=3.0).fit(x, y == k).decision_function(x) for k in range(3)]
    np.testing.assert_allclose(together.decision_function(x).T, alone, atol=1e-6)
    assert not hasattr(together, "predict_proba")


def test_column_names_reach_the_strengths_through_a_pipeline():
    x, _ = arrays("ridge", 200)
    table = pd.DataFrame(x, columns=["age", "dose", "c", "d", "e"])
    y = 3 * table["dose"] + np.random.default_rng(1).normal(size=200)
    for per, names in (("feature", [*table]), ({"drug": "dose", "person": ["age", 2]}, ["drug", "person", "rest"])):
        pipeline = make_pipeline(StandardScaler(), RegularizedRegressor(per=per)).set_output(transform="pandas")
        named = pipeline.fit(table, y)[-1].strength_by_name_
        assert list(named) == names
        assert min(named, key=named.get) in ("dose", "drug")


def test_groups_are_routed_and_left_out_together():
    x, y = arrays("ridge", 48)
    groups = np.array(list("abcdef")).repeat(8)
    with config_context(enable_metadata_routing=True):
        ours = make_pipeline(RegularizedRegressor().set_fit_request(groups=True)).fit(x, y, groups=groups)[-1]
    assert ours.result_.risk == pytest.approx(brute_force_risk("ridge", x, y, ours.strength_, groups))


def test_sparse_input_gives_the_dense_fit():
    x, y = arrays("logistic")
    x = x * (np.abs(x) > 1)
    sparse = RegularizedClassifier().fit(scipy.sparse.csr_array(x), y)
    expected = RegularizedClassifier().fit(x, y).predict_proba(x)
    np.testing.assert_allclose(sparse.predict_proba(scipy.sparse.csc_matrix(x)), expected, atol=1e-6)


def test_a_loss_given_as_an_object_is_not_changed():
    loss = torchreg.losses.SmoothAbsolute()
    fitted = RegularizedRegressor(loss).fit(*arrays("ridge"))
    assert fitted.model_.loss.width > 0 and loss.spread.isnan()


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"loss": "squared"}, 80, "Did you mean 'square'"),
        ({"kernel": "rbf"}, 80, "Unknown kernel"),
        ({"per": {"group": ["age"]}}, 80, "Fit on a DataFrame"),
        ({}, 79, "inconsistent numbers of samples"),
    ],
)
def test_a_failed_fit_leaves_the_estimator_as_it_was(settings, rows, message):
    x, y = arrays("ridge")
    estimator = RegularizedRegressor().fit(x, y)
    before = estimator.predict(x)
    with pytest.raises(torchreg.InputError, match=message):
        estimator.set_params(**settings).fit(x[:rows, :3], y)
    np.testing.assert_array_equal(estimator.predict(x), before)


def test_functional_losses_are_their_modules():
    x, counts = make("poisson")
    rates = RegularizedRegressor(nn.functional.poisson_nll_loss).fit(x, counts).predict(x)
    np.testing.assert_allclose(rates, RegularizedRegressor("poisson").fit(x, counts).predict(x))
    x, y = make("softmax")
    chances = RegularizedClassifier(nn.functional.cross_entropy).fit(x, y, sample_weight=2.0).predict_proba(x)
    np.testing.assert_allclose(chances, RegularizedClassifier().fit(x, y).predict_proba(x))


@pytest.mark.parametrize(("name", "value"), [("device", "gpu"), ("class_weight", "balance")])
def test_bad_settings_are_named(name, value):
    with pytest.raises(torchreg.InputError, match=name):
        RegularizedClassifier(**{name: value}).fit(*make("logistic"))


@pytest.mark.parametrize("class_weight", [None, {0: 1, 1: 10}, "balanced"])
def test_a_strength_is_one_over_c_under_any_weights(class_weight):
    x, y = arrays("logistic")
    weights = np.where(y > 0, 5.0, np.arange(80) % 3)
    # "balanced" gives each class half of the total weight.
    halves = {label: weights.sum() / 2 / weights[y == label].sum() for label in (0, 1)}
    for strength in (20.0, None):
        ours = RegularizedClassifier(strength=strength, class_weight=class_weight).fit(x, y, weights)
        by_class = halves if class_weight == "balanced" else class_weight
        peer = LogisticRegression(C=1 / (strength or ours.strength_), class_weight=by_class, tol=1e-10)
        np.testing.assert_allclose(ours.predict_proba(x), peer.fit(x, y, weights).predict_proba(x), atol=1e-6)


def test_rows_that_coincide_by_chance_stay_separate_examples():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(400, 3)).astype(float)
    assert RegularizedClassifier().fit(x, x[:, 0] + rng.logistic(size=400) > 0.5).result_.n == 400


def test_an_exposure_is_a_fit_of_rates_weighted_by_it():
    x, _ = arrays("poisson")
    years = np.linspace(0.1, 30, 80)
    claims = np.random.default_rng(0).poisson(years * np.exp(x[:, 0] / 2))
    peer = PoissonRegressor(alpha=7 / years.sum(), tol=1e-10).fit(x, claims / years, years)
    for features in (x, scipy.sparse.csr_array(x)):
        ours = RegularizedRegressor("poisson", strength=7.0).fit(features, claims, exposure=years)
        np.testing.assert_allclose(ours.predict(features), peer.predict(x), rtol=1e-6)
    np.testing.assert_allclose(ours.predict(x, exposure=years), years * peer.predict(x), rtol=1e-6)
    low, high = ours.inspect(x, claims, exposure=years).interval(x, exposure=years)
    assert 0.88 < np.mean((low <= claims) & (claims <= high)) < 0.99
    with pytest.raises(torchreg.InputError, match="exposure in row 0"):
        ours.fit(x, claims, exposure=years - 0.1)
    with pytest.raises(torchreg.InputError, match="needs the loss"):
        RegularizedRegressor().fit(x, claims, exposure=years)


@pytest.mark.parametrize("name", ["gamma", "tweedie", "negative_binomial", "gaussian"])
def test_likelihoods_by_name_predict_the_mean(name):
    x, y = sample(name, 2000)
    ours = RegularizedRegressor(name).fit(x, y)
    assert ours.predict(x) @ y / np.square(ours.predict(x)).sum() == pytest.approx(1, abs=0.1)
    if name == "gaussian":
        np.testing.assert_allclose(ours.predict(x[:20], return_std=True)[1], np.exp(x[:20, 2] / 2), rtol=0.15)


def test_a_bad_row_keeps_its_number_when_others_are_dropped():
    x, y = arrays("poisson")
    y[37] = -1
    with pytest.raises(torchreg.InputError, match="row 37"):
        RegularizedRegressor("poisson").fit(x, y, np.arange(80) % 2)


def test_ordinal_levels_keep_their_labels():
    x, y = sample("ordinal", 400)
    ours = RegularizedClassifier("ordinal").fit(x, 10 * y + 5)
    np.testing.assert_allclose(ours.predict_proba(x).mean(0), np.bincount(y) / 400, atol=0.02)
    assert list(ours.predict(np.array([[-9.0, 0, 0, 0, 0], [9, 0, 0, 0, 0]]))) == [5, 35]
    with pytest.raises(torchreg.InputError, match="number the levels"):
        ours.fit(x, np.array(["low", "fair", "good", "top"])[y])


def test_inspect_gives_every_row_that_was_passed_its_refit():
    x, y = arrays("ridge", 30)
    rows, weights = np.r_[0:30, 0:5], np.r_[0, 1:35] % 4
    ours = RegularizedRegressor().fit(x[rows], y[rows], weights)
    found = ours.inspect(x[rows], y[rows], weights)
    refits = [Ridge(ours.strength_ / 2).fit(x[rows], y[rows], weights * (rows != row)) for row in rows]
    np.testing.assert_allclose(found.outputs, [fit.predict(x)[row] for fit, row in zip(refits, rows, strict=True)])
    assert found.standard_error(x).shape == found.interval(x)[0].shape == (30,)
    with pytest.raises(torchreg.InputError, match="not the exact fit"):
        ours.inspect(x, y)
    with pytest.raises(torchreg.InputError, match="Call fit first"):
        RegularizedClassifier().inspect(x, y > 0)
