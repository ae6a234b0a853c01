"""Pictures of a result. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from .errors import InputError
from .result import Result
from .stopping.descent import Stopping
from .tensors import as_tensor

__all__ = ["risk", "rows", "strengths", "task_matrix", "terms"]

MOST_LABELS = 40
SHOWN_ERRORS = 8  # how far above its minimum the risk stays in view, in standard errors


def risk(result: Result | Stopping, ax: Axes | None = None) -> Axes:
    """The estimated risk against the strength, or against the step of `stop_early`, and the chosen point."""
    if isinstance(result, Stopping):
        risks, errors = result.risks.numpy(force=True), result.risk_errors.numpy(force=True)
        positions, chosen, error = np.arange(len(risks)), float(result.step), errors[result.step]
        ax = _axes(ax)
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set(xlabel="step", xlim=(0, max(len(risks) - 1, 1)))
        ax.plot(positions, result.training_losses.numpy(force=True), "C7--", label="training loss")
    else:
        if len(_checked(result).curve) < 2:
            raise InputError(
                'This result holds no risk curve. Fit with method="auto"; for a network, read result.history.'
            )
        positions, risks, errors = np.array(result.curve).T
        chosen, error = positions[np.abs(risks - result.risk).argmin()], result.risk_error
        low = np.flatnonzero(risks <= result.risk + SHOWN_ERRORS * error)
        shown = slice(max(low[0] - 1, 0), low[-1] + 2) if len(low) else slice(None)
        positions, risks, errors = positions[shown], risks[shown], errors[shown]
        ax = _axes(ax)
        ax.set(xscale="log", xlabel="strength" if result.strength.numel() == 1 else "overall strength")
    ax.plot(positions, risks, "C0.-" if len(risks) < 20 else "C0-", label="estimated risk")
    ax.fill_between(positions, risks - errors, risks + errors, color="C0", alpha=0.2, lw=0, label="standard error")
    ax.plot(chosen, result.risk, "C3o", label=f"chosen: {chosen:.4g} ({result.status.value})", clip_on=False)
    if error > 0:
        ax.set_ylim(result.risk - 3 * error, min(ax.get_ylim()[1], result.risk + SHOWN_ERRORS * error))
    ax.set_ylabel("mean loss")
    ax.legend()
    return ax


def terms(result: Result, ax: Axes | None = None) -> Axes:
    """The signed parts of the risk, and their sum."""
    result = _checked(result)
    if result.terms is None:
        raise InputError(f"This result has no risk terms, since its score ({result.score}) has no derivatives.")
    values = {name.replace("_", " "): value for name, value in result.terms._asdict().items()}
    colours = ["C3" if value > 0 else "C0" for value in values.values()]
    ax = _axes(ax)
    bars = ax.barh([*values, "sum"], [*values.values(), sum(result.terms)], color=[*colours, "C7"])
    ax.bar_label(bars, fmt="%+.2g", padding=3)
    ax.axvline(0, color="black", lw=0.8)
    ax.use_sticky_edges = False
    ax.margins(x=0.25)
    ax.invert_yaxis()
    ax.locator_params(axis="x", nbins=4)
    relative = result.relative_risk is not None
    ax.set_xlabel("risk, relative to no regularization" if relative else "slope of the risk in log strength")
    return ax


def strengths(result: Result, ax: Axes | None = None) -> Axes:
    """Each named strength, weakest first: the groups that the data supports most stand at the top."""
    named: dict[str, float] = {}
    for name, strength in _checked(result).strength_by_name.items():
        sizes = (strength.diagonal() if strength.ndim == 2 else strength).reshape(-1).tolist()
        named |= {f"{name}[{at}]" if strength.ndim else name: size for at, size in enumerate(sizes)}
    names = sorted(named, key=named.__getitem__)
    values = [named[name] for name in names]
    ax = _axes(ax, height=1.2 + 0.2 * len(names) if len(names) <= MOST_LABELS else None)
    ax.plot(values, range(len(names)), "o" if len(names) <= MOST_LABELS else ".")
    if len(names) <= MOST_LABELS:
        ax.set_yticks(range(len(names)), names, parse_math=False)
    else:
        ax.set_ylabel("rank")
    if values[0] > 0:  # at least a decade, so that near-equal strengths look it
        ax.set(xscale="log", xlim=(values[0] / 3.5, values[-1] * 3.5))
    ax.set(xlabel="strength", ylim=(len(names) - 0.5, -0.5))
    ax.grid(axis="y", alpha=0.3)
    return ax


def task_matrix(result: Result, names: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """The matrix of `TaskAffinity`. Blue entries draw two tasks together. The diagonal, which would drown
    them, is left blank: `strengths` shows it."""
    matrices = [strength for strength in _checked(result).strength_by_name.values() if strength.ndim == 2]
    if not matrices:
        raise InputError("This result has no matrix of strengths. Fit with the TaskAffinity regularizer.")
    matrix, count = matrices[0].numpy(force=True), len(matrices[0])
    labels = None if names is None else np.asarray(names).astype(str)
    if labels is not None and labels.shape != (count,):
        raise InputError(f"There are {count} tasks, but {labels.size} names.")
    ax = _axes(ax)
    shown = np.ma.masked_where(np.eye(count, dtype=bool), matrix)
    image = ax.imshow(shown, cmap=plt.get_cmap("RdBu_r").with_extremes(bad="0.8"), norm=CenteredNorm())
    ax.figure.colorbar(image, ax=ax, label="strength (negative draws together)")
    for axis, rotation in ((ax.xaxis, 90), (ax.yaxis, 0)):
        if labels is not None and count <= MOST_LABELS:
            axis.set_ticks(range(count), labels, rotation=rotation, parse_math=False)
        else:
            axis.set_major_locator(MaxNLocator(integer=True))
            axis.set_label_text("task")
    return ax


def rows(inspection: Any, labelled: int = 8, ax: Axes | None = None) -> Axes:
    """Each training row's left-out loss against its leverage, from what `inspect` returns.

    The rows that matter most are both surprising and pull hard on the fit. So many are labelled with their numbers.
    """
    if not hasattr(inspection, "losses"):
        raise InputError(f"Plot what inspect returns, not a {type(inspection).__name__}.")
    losses, leverage = (as_tensor(values).numpy(force=True) for values in (inspection.losses, inspection.leverage))
    most = np.argsort((losses.min() - losses) * leverage)[:labelled]  # as in Cook's distance
    ax = _axes(ax)
    ax.plot(leverage, losses, "C0.", alpha=0.4)
    ax.plot(leverage[most], losses[most], "C3o")
    for row in most:
        ax.annotate(str(row), (leverage[row], losses[row]), xytext=(4, 4), textcoords="offset points")
    ax.set(xlabel="leverage", ylabel="left-out loss")
    return ax


def _checked(result: object) -> Result:
    if not isinstance(result, Result):
        raise InputError(f"Plot the Result that fit returns, or an estimator's result_, not a {type(result).__name__}.")
    return result


def _axes(ax: Axes | None, height: float | None = None) -> Axes:
    return ax or plt.subplots(figsize=(6.4, height or 4.4), layout="constrained")[1]
