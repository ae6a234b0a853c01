"""Every section of golden.json, from the general code."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import LOSSES, flat, make, wrap
from scipy.stats import binom
from torch import nn

from torchreg import L2, Generative, InputError, Regularized, TaskAffinity, theory
from torchreg.models import BernoulliHybrid, KernelMachine, MultiTaskLinear
from torchreg.paper.influence import influence

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text(encoding="utf-8"))
NAMES = {
    "variance": "variance",
    "alignment": "alignment",
    "cross": "cross",
    "C1": "c1",
    "C2": "c2",
    "lambda_star": "strength",
    "lambda_hat": "strength",
    "Lambda_star": "strength",
    "L_star": "oracle_risk",
    "L_hat": "oracle_risk",
    "E": "excess",
    "E_theta_only": "excess_at_fixed_distribution",
    "L_plugin": "plugin_risk",
    "c_star": "oracle_factor",
    "L_oracle_plugin": "oracle_plugin_risk",
}


def close(found, expected, rtol=2e-9):
    np.testing.assert_allclose(np.asarray(found).squeeze(), expected, rtol=rtol, atol=1e-9)


def assert_matches(analysis, case, risk_unit=1):
    keys = case.keys() & NAMES.keys()
    assert len(keys) >= 2
    for key in keys:
        found = getattr(analysis, NAMES[key])
        if case[key] is None:
            assert np.isinf(float(found))
        else:
            close(found / risk_unit if key.startswith(("L_", "E")) else found, case[key])


def half_square(output, target):
    return (output - target).square().reshape(len(output), -1).sum(1) / 2


def spikes(d):
    """2d points with a standard normal's first three moments, on which the limits alone depend."""
    return np.sqrt(d) * np.r_[np.eye(d), -np.eye(d)]


def normal_means(theta, noise):
    reg = Regularized(nn.Linear(1, len(theta), bias=False, dtype=torch.float64), half_square)
    return reg, theory.Population((np.ones((len(noise), 1)), theta + noise))


@pytest.mark.parametrize("case", GOLDEN["normal_means"]["cases"], ids=lambda case: str(case["d"]))
def test_normal_means(case):
    assert_matches(theory.analyze(*normal_means(case["theta"], spikes(case["d"]))), case)


def test_normal_means_oracle_by_enumeration():
    case = GOLDEN["normal_means"]["cases"][0]
    found = theory.simulate(*normal_means(case["theta"], spikes(3)), 10, {"oracle": "oracle"}, draws=None)
    close(100 * found.relative_risk["oracle"], case["finite_n"][0]["oracle"])


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("case", GOLDEN["normal_means"]["cases"], ids=lambda case: str(case["d"]))
def test_normal_means_by_simulation(case, size):
    d, exact = case["d"], case["finite_n"][size]
    n = exact["n"]
    noise = np.random.default_rng(0).normal(size=(150, d))
    noise = np.sqrt(150) * np.linalg.qr(noise).Q

    def rule(function):
        return lambda parameters: function(parameters["weight"].square().sum())

    estimators = {
        "oracle": "oracle",
        "plugin": rule(lambda square: d / square),
        "oracle_plugin": rule(lambda square: (d - 2) / square),
        "james_stein": rule(lambda square: (d - 2) / (square - (d - 2) / n)),
    }
    found = theory.simulate(
        *normal_means(case["theta"], np.r_[noise, -noise]), n, estimators, draws=600 if d < 10 else 250
    )
    for name in estimators:
        error = n**2 * found.standard_error[name]
        assert n**2 * found.relative_risk[name] == pytest.approx(exact[name], abs=3.5 * error)
        assert error < 0.1 * abs(exact["oracle"])


def binomial(theta):
    def beta_prior(parameters):
        return (parameters["weight"] / 2 + F.softplus(-parameters["weight"])).sum()

    chance = 1 / (1 + np.exp(-theta))
    reg = Regularized(nn.Linear(1, 1, bias=False, dtype=torch.float64), nn.BCEWithLogitsLoss(), beta_prior)
    return reg, theory.Population((np.ones((2, 1)), np.array([0.0, 1])), [1 - chance, chance])


@pytest.mark.parametrize("case", GOLDEN["binomial"]["cases"], ids=lambda case: str(case["theta"]))
def test_binomial(case):
    analysis = theory.analyze(*binomial(case["theta"]))
    assert_matches(analysis, case)
    close(analysis.parameters["weight"], case["theta"])
    close(analysis.bias["weight"], case["B"])
    for exact in case["finite_n"]:
        n = exact["n"]
        # The plugin expands each of the n + 1 samples in turn, so the larger n takes its closed form.
        plugin = "plugin" if n == 100 else lambda at: 2 + 1 / (at["weight"] / 2).sinh().square().clamp(min=1e-15)
        found = theory.simulate(*binomial(case["theta"]), n, {"oracle": "oracle", "plugin": plugin}, draws=None)
        close(
            [n**2 * found.relative_risk[name] for name in ("oracle", "plugin")],
            [exact["oracle"], exact["plugin"]],
            1e-7,
        )
        close(n * found.bias["weight"], exact["n_times_bias"], 1e-7)


def test_binomial_break_even():
    analysis = theory.analyze(*binomial(GOLDEN["binomial"]["plugin_break_even"]["abs_theta"]))
    assert abs(analysis.plugin_risk) < 1e-8


OUTCOMES = np.array(list(product([0.0, 1], repeat=6)))


def hybrid(chances, labeled=True):
    x, y = OUTCOMES[:, :5], OUTCOMES[:, 5]
    regularizer = Generative() if labeled else Generative(unlabeled=x, unlabeled_weight=chances)
    reg = Regularized(BernoulliHybrid(5, 2, bias=False, dtype=torch.float64), nn.CrossEntropyLoss(), regularizer)
    return reg, theory.Population((x, y), chances)


@pytest.mark.parametrize("kind", ["labeled", "unlabeled"])
@pytest.mark.parametrize("case", GOLDEN["hybrid"]["cases"], ids=lambda case: str(case["eps"]))
def test_hybrid(case, kind):
    chances = np.array(case["p_star"])
    analysis = theory.analyze(*hybrid(chances, kind == "labeled"))
    assert_matches(analysis, case[kind])
    close(analysis.parameters["weight"].flatten(), case["theta_inf"])
    close(analysis.bias["weight"].diff(dim=0), case["w_coordinates"]["B"])

    second = 1 / (1 + np.exp(-0.2 * OUTCOMES[::2, :5].sum(1)))
    well_specified = (chances.reshape(-1, 2).sum(1)[:, None] * np.c_[1 - second, second]).ravel()
    assert_matches(
        theory.analyze(*hybrid(well_specified, kind == "labeled")), case["conditionally_well_specified"][kind]
    )


def test_hybrid_simulation_reaches_the_limit():
    case = GOLDEN["hybrid"]["cases"][2]
    found = theory.simulate(*hybrid(np.array(case["p_star"])), 10**7, {"oracle": "oracle"}, draws=2000)
    error = 1e14 * found.standard_error["oracle"]
    assert 1e14 * found.relative_risk["oracle"] == pytest.approx(case["labeled"]["L_star"], abs=3.5 * error)
    assert error < 90  # without profiling, the limit would be 400 lower


MULTITASK = GOLDEN["multitask"]


def multitask(scale, rho, noise_variance, sizes=(1, 1, 1), regularizer=None):
    """Task k has the mass sizes[k], and its inputs and noise have the given second moments."""
    theta, d = np.array(MULTITASK["Theta"]), MULTITASK["d"]
    settings = np.broadcast_arrays(scale, rho, noise_variance, sizes)
    rows = []
    for task, (factor, base, variance, size) in enumerate(zip(*settings, strict=True)):
        covariance = factor * float(base) ** np.abs(np.subtract.outer(range(d), range(d)))
        for x, sign in product(spikes(d) @ np.linalg.cholesky(covariance).T, (-1, 1)):
            rows.append((x, task, x @ theta[:, task] + sign * np.sqrt(variance), size))
    x, tasks, y, mass = map(np.array, zip(*rows, strict=True))
    model = MultiTaskLinear(d, 3, bias=False, dtype=torch.float64)
    reg = Regularized(model, half_square, regularizer or TaskAffinity())
    return theory.analyze(reg, theory.Population((x, tasks, y), mass / mass.sum()))


def test_multitask():
    """The paper sums the risks of K tasks with n examples each. Our mean over K n examples makes L K times as large."""
    test = np.array(MULTITASK["Lambda_test"])
    case = MULTITASK["identity_design"]
    analysis = multitask(1, 0, 1)
    assert_matches(analysis, case, 3)
    close(analysis.risk(test) / 3, case["L_at_Lambda_test"])
    case = MULTITASK["shared_design"]
    assert_matches(multitask(case["scale"], case["rho"], case["noise_variance"]), case, 3)

    case = MULTITASK["per_task_design"]
    design = case["scale"], case["rho"], case["noise_variance"]
    # The file weighs each task's risk equally, so a task's L scales with 1 / n_k^2; under a population, with 1 / mass.
    squares = np.square(case["unequal_sizes"]["n_k_over_n"])
    for expected, sizes in ((case, np.ones(3)), (case["unequal_sizes"], squares)):
        analysis = multitask(*design, sizes)
        assert_matches(analysis, expected, sizes.sum())
        close(analysis.risk(test) / sizes.sum(), expected["L_at_Lambda_test"])


def test_independent_tasks():
    risks = [
        theory.analyze(*normal_means(row, spikes(10))).oracle_plugin_risk for row in np.transpose(MULTITASK["Theta"])
    ]
    close(sum(risks), MULTITASK["identity_design"]["L_independent_oracle_plugin"])
    close(multitask(1, 0, 1, regularizer=L2(per="output")).oracle_plugin_risk / 3, sum(risks))


@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_empirical_distribution(kind):
    case = GOLDEN[f"{kind}_l2"]
    reg = Regularized(nn.Linear(3, 1, bias=False, dtype=torch.float64), LOSSES[kind]())
    analysis = theory.analyze(reg, theory.Population((np.array(case["X"]), np.array(case["y"]))))
    assert_matches(analysis, case)
    close(analysis.parameters["weight"], case["theta0"])
    close(analysis.bias["weight"], case["B"])
    close(analysis._expansion.minimum.hessian, case["H"])
    tilts = 12 * torch.eye(12, dtype=torch.float64)
    close(torch.cat([influence(analysis._expansion, tilt) for tilt in tilts]), case["lambda_influence"], 1e-8)


def test_sampler_population_and_default_estimators():
    reg = wrap("logistic", 2)
    before = flat(reg.model)
    population = theory.Population.from_sampler(lambda size: make("logistic", size, 2, signal=2), 200)
    with torch.device("meta"):  # a tensor made without device= would land here
        analysis, found = theory.analyze(reg, population), theory.simulate(reg, population, 3000, draws=150)
    limits = {
        "oracle": analysis.oracle_risk,
        "plugin": analysis.plugin_risk,
        "oracle_plugin": analysis.oracle_plugin_risk,
    }
    for name, limit in limits.items():
        assert 3000**2 * found.relative_risk[name] == pytest.approx(
            limit, abs=3.5 * 3000**2 * found.standard_error[name]
        )
    assert flat(reg.model).equal(before) and reg.strength is None


def test_separable_samples_are_dropped():
    found = theory.simulate(*binomial(2.0), 10, {"one": 1.0}, draws=None)
    chance = 1 / (1 + np.exp(-2))
    assert found.dropped == pytest.approx(chance**10 + (1 - chance) ** 10)


def test_objective_without_a_minimum_is_dropped():
    """Half of a negative strength is taken from each count, which must stay positive."""
    found = theory.simulate(*binomial(0.2), 9, {"negative": lambda at: 0 * at["weight"] - 6.5}, draws=None)
    assert 1 - found.dropped == pytest.approx(binom.pmf([4, 5], 9, 1 / (1 + np.exp(-0.2))).sum())


def test_bad_input():
    reg, population = binomial(1.0)
    with pytest.raises(InputError, match="sum to 1"):
        theory.analyze(reg, theory.Population(population.outcomes, [0.5, 0.7]))
    with pytest.raises(InputError, match="Did you mean 'plugin'"):
        theory.simulate(reg, population, 10, {"ours": "plugn"})


def test_a_kernel_machine_without_centres_is_refused():
    with pytest.raises(InputError, match="Fit it first"):
        theory.analyze(Regularized(KernelMachine(), nn.MSELoss()), theory.Population(make("ridge")))


def test_estimators_as_a_list_and_a_rule_that_gives_a_number():
    coin = theory.Population((torch.ones(2, 1), torch.tensor([0.0, 1.0])), [0.2, 0.8])
    reg = Regularized(nn.Linear(1, 1, bias=False), nn.BCEWithLogitsLoss())
    listed = theory.simulate(reg, coin, 1e2, [0.5], draws=1e2).relative_risk
    assert theory.simulate(reg, coin, 100, {0.5: lambda _: 0.5}, draws=100).relative_risk == pytest.approx(listed)
