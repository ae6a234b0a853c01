"""Naive Bayes against logistic regression on a few binary features: Table 2, Figure 1a and unlabeled data."""

from itertools import product

import numpy as np
import torch
from torch import nn

import torchreg
from torchreg import theory
from torchreg.models import BernoulliHybrid

from .report import Report, lines


def misspecified(weights: list[list[float]], eps: float, labeled: bool = True) -> tuple:
    """Naive Bayes with these weights, except that with probability `eps` all features copy the first."""
    table = np.array(weights)
    classes, d = table.shape
    outcomes = np.array(list(product(*[(0.0, 1.0)] * d, range(classes))))
    x, y = outcomes[:, :-1], outcomes[:, -1].astype(int)
    chances = np.exp((x * table[y]).sum(1))
    chances /= chances.sum()
    first_and_class = 2 * y + x[:, 0].astype(int)
    copied = np.bincount(first_and_class, chances)[first_and_class] * (x == x[:, :1]).all(1)
    chances = (1 - eps) * chances + eps * copied
    regularizer = torchreg.Generative() if labeled else torchreg.Generative(unlabeled=x, unlabeled_weight=chances)
    model = BernoulliHybrid(d, classes, bias=False, dtype=torch.float64)
    return torchreg.Regularized(model, nn.CrossEntropyLoss(), regularizer), theory.Population((x, y), chances)


def _terms(analysis: theory.Analysis) -> dict[str, float]:
    names = ("variance", "alignment", "cross", "c2", "strength", "oracle_risk")
    return {name: float(getattr(analysis, name)) for name in names}


def hybrid_terms(weights: list[list[float]], eps: list[float]) -> Report:
    report = Report()
    analyses = {share: theory.analyze(*misspecified(weights, share)) for share in eps}
    report.table("Theorem 1's terms", "eps", {share: _terms(analysis) for share, analysis in analyses.items()})
    strengths, axes = np.logspace(0, 4, 100), report.axes[0]
    for share, analysis in analyses.items():
        axes.semilogx(strengths, [analysis.risk(strength) for strength in strengths], label=f"eps = {share:g}")
    lowest = min(min(line.get_ydata()) for line in axes.lines)
    axes.set(xlabel="strength", ylabel="L", ylim=(1.1 * lowest, -0.2 * lowest), title="The limit of the relative risk")
    axes.legend()
    return report


def _curves(report: Report, found: dict[str, theory.Simulation], strengths: list[float], oracle: float) -> None:
    risks, errors = (
        report.table(title, "strength", {s: {k: getattr(v, part)[s] for k, v in found.items()} for s in strengths})
        for title, part in (("Simulated relative risk", "relative_risk"), ("Standard errors", "standard_error"))
    )
    report.table("Share of samples without a fit", "", {"dropped": {k: v.dropped for k, v in found.items()}})
    axes = report.axes[0]
    lines(axes, risks, errors, ylabel="relative risk", title="Stars: each minimum; dashed: the oracle strength")
    axes.plot(risks.idxmin(), risks.min(), "k*", markersize=9, zorder=3)
    axes.axvline(oracle, color="black", linestyle="--", linewidth=1)


def hybrid_curves(
    weights: list[list[float]], eps: float, sizes: list[int], strengths: list[float], draws: int, seed: int
) -> Report:
    problem, report, fixed = misspecified(weights, eps), Report(), {strength: strength for strength in strengths}
    found = {f"n = {n}": theory.simulate(*problem, n, fixed, draws, seed) for n in sizes}
    _curves(report, found, strengths, float(theory.analyze(*problem).strength))
    return report


def unlabeled(weights: list[list[float]], eps: float, n: int, strengths: list[float], draws: int, seed: int) -> Report:
    """The likelihood of the training pairs, against that of unlimited unlabeled inputs."""
    problems = {"labeled": misspecified(weights, eps), "unlabeled": misspecified(weights, eps, labeled=False)}
    report, fixed = Report(), {strength: strength for strength in strengths}
    terms = report.table("Theorem 1's terms", "", {k: _terms(theory.analyze(*v)) for k, v in problems.items()})
    found = {f"{name}, n = {n}": theory.simulate(*problem, n, fixed, draws, seed) for name, problem in problems.items()}
    _curves(report, found, strengths, terms.strength["unlabeled"])
    return report
