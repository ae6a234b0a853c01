"""Normal means, the binomial and multi-task regression: the limits of the theory beside the risk at a finite n."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit
from torch import Tensor, nn

import torchreg
from torchreg import theory
from torchreg.models import MultiTaskLinear

from .report import Report, limits, lines

SCALED_RISK = "$n^2$ x relative risk"
OUTCOMES = 200  # pairs of opposite points that stand in for a normal distribution


def half_square(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).square().reshape(len(output), -1).sum(1) / 2


def standard_normal(d: int, seed: int) -> np.ndarray:
    """A normal sample, adjusted so that its first three moments are exact."""
    points = np.sqrt(OUTCOMES) * np.linalg.qr(np.random.default_rng(seed).normal(size=(OUTCOMES, d))).Q
    return np.r_[points, -points]


def _approach(
    report: Report, simulate: Callable[[int], theory.Simulation], sizes: list[int], limit: dict, unit: float = 1
) -> None:
    """Simulated risks against n, with their limits as dashed lines."""
    found = {n: simulate(n) for n in sizes}
    risks, errors = (
        report.table(title, "n", {n: {k: v * n**2 * unit for k, v in getattr(found[n], part).items()} for n in sizes})
        for title, part in (("Simulated n^2 x relative risk", "relative_risk"), ("Standard errors", "standard_error"))
    )
    report.table("Limits", "", {"L": limit})
    lines(report.axes[0], risks, errors, ylabel=SCALED_RISK, title="Simulated; dashed: the limit")
    for position, value in enumerate(limit.values()):
        report.axes[0].axhline(value, color=f"C{position}", linestyle="--", linewidth=1)


def normal_means(theta: list[float], sizes: list[int], draws: int, seed: int) -> Report:
    d, report = len(theta), Report()
    reg = torchreg.Regularized(nn.Linear(1, d, bias=False, dtype=torch.float64), half_square)
    population = theory.Population((np.ones((2 * OUTCOMES, 1)), theta + standard_normal(d, seed)))
    limit = limits(theory.analyze(reg, population))

    def james_stein(n: int, parameters: dict[str, Tensor]) -> Tensor:
        """The strength that multiplies the mean by 1 - (d - 2) / (n |mean|^2)."""
        return (d - 2) / (parameters["weight"].square().sum() - (d - 2) / n)

    def simulate(n: int) -> theory.Simulation:
        estimators = {name: name for name in limit} | {"James-Stein": partial(james_stein, n)}
        return theory.simulate(reg, population, n, estimators, draws, seed)

    _approach(report, simulate, sizes, limit)
    return report


def binomial(thetas: list[float], n: int) -> Report:
    def beta_prior(parameters: dict[str, Tensor]) -> Tensor:
        return (parameters["weight"] / 2 + F.softplus(-parameters["weight"])).sum()

    reg = torchreg.Regularized(nn.Linear(1, 1, bias=False, dtype=torch.float64), nn.BCEWithLogitsLoss(), beta_prior)
    report, terms, limit, exact = Report(), {}, {}, {}
    for theta in thetas:
        population = theory.Population((np.ones((2, 1)), np.array([0.0, 1])), expit([-theta, theta]))
        analysis = theory.analyze(reg, population)
        terms[theta] = {"B": float(analysis.bias["weight"]), "strength": float(analysis.strength)}
        terms[theta] |= {"E": analysis.excess, "c*": analysis.oracle_factor}
        limit[theta] = limits(analysis)
        # A negative c* leaves the samples near an even split with a concave objective, and so without a fit.
        names = [name for name in limit[theta] if name != "oracle_plugin" or analysis.oracle_factor > 0]
        found = theory.simulate(reg, population, n, {name: name for name in names}, draws=None)
        exact[theta] = {name: n**2 * risk for name, risk in found.relative_risk.items()}
    report.table("Terms", "theta", terms)
    axes = report.axes[0]
    report.table("Limits", "theta", limit).plot(ax=axes, style="--", legend=False)
    axes.set_prop_cycle(None)
    table = report.table(f"Exact n^2 x relative risk at n = {n}", "theta", exact).sort_index()
    lines(axes, table, log=False, ylabel=SCALED_RISK, title=f"Exact at n = {n}; dashed: the limit")
    axes.legend(axes.lines[3:], table.columns)
    axes.axhline(0, color="black", linewidth=0.7)
    return report


def _tasks(weights: np.ndarray, regularizer: Any, seed: int) -> tuple[torchreg.Regularized, theory.Population]:
    """`weights` has a row for each task. Inputs are standard normal, and the noise is 1 or -1."""
    tasks, d = weights.shape
    x = np.tile(standard_normal(d, seed)[:OUTCOMES], (2 * tasks, 1))
    task, noise = np.divmod(np.arange(len(x)) // OUTCOMES, 2)
    reg = torchreg.Regularized(MultiTaskLinear(d, tasks, bias=False, dtype=torch.float64), half_square, regularizer)
    return reg, theory.Population((x, task, (x * weights[task]).sum(1) + 2 * noise - 1))


def multitask(weights: list[list[float]], sizes: list[int], cosines: list[float], draws: int, seed: int) -> Report:
    """The paper sums the risks of K tasks with n examples each, where torchreg averages over K n examples."""
    (tasks, d), report = np.shape(weights), Report(2)
    reg, population = _tasks(np.array(weights), torchreg.TaskAffinity(), seed)
    limit = limits(theory.analyze(reg, population), tasks)
    _approach(report, lambda n: theory.simulate(reg, population, tasks * n, None, draws, seed), sizes, limit, tasks)
    report.axes[0].set_xlabel("n per task")

    rivals, rows = {"one matrix": torchreg.TaskAffinity(), "a strength per task": torchreg.L2(per="output")}, {}
    for cosine in cosines:
        alike = np.linalg.cholesky(d * (cosine + (1 - cosine) * np.eye(tasks))) @ np.eye(tasks, d)
        analyses = {name: theory.analyze(*_tasks(alike, regularizer, seed)) for name, regularizer in rivals.items()}
        rows[cosine] = {name: analysis.oracle_plugin_risk / tasks for name, analysis in analyses.items()}
    table = report.table("Limit of the oracle plugin for weights of length sqrt(d)", "cosine between tasks", rows)
    lines(report.axes[1], table, log=False, ylabel="L", title="Oracle plugin: joint against separate")
    return report
