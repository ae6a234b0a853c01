"""Draw the README's picture: one fit beside scikit-learn's sweep, on its handwritten digits."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from torchreg.sklearn import RegularizedClassifier

T = TypeVar("T")
OURS, SWEEP = "#1f6fb2", "#d9822b"


def timed(fit: Callable[[], T]) -> tuple[float, T]:
    """The best of five runs."""
    seconds = []
    for _ in range(5):
        started = time.process_time()
        model = fit()
        seconds.append(time.process_time() - started)
    return min(seconds), model


def main() -> None:
    warnings.simplefilter("ignore")
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)
    scaler = StandardScaler().fit(x)
    x, x_test = (scaler.transform(part).astype("float32") for part in (x, x_test))
    sweeps = [LogisticRegressionCV(scoring="neg_log_loss", solver=solver) for solver in ("lbfgs", "newton-cg")]
    with threadpool_limits(1):
        our_seconds, ours = timed(lambda: RegularizedClassifier().fit(x, y))
        seconds, sweep = min((timed(lambda peer=peer: peer.fit(x, y)) for peer in sweeps), key=lambda run: run[0])
    tested = [log_loss(y_test, LogisticRegression(C=c).fit(x, y).predict_proba(x_test)) for c in sweep.Cs_]
    losses = [log_loss(y_test, model.predict_proba(x_test)) for model in (sweep, ours)]

    figure, (curve, bars) = plt.subplots(1, 2, figsize=(9, 2.9), layout="constrained")
    curve.loglog(1 / sweep.Cs_, tested, ".-", color="grey", label="the sweep's 10 strengths")
    curve.plot(1 / sweep.C_[0], losses[0], "o", color=SWEEP, markersize=10, label="the sweep's choice")
    curve.plot(float(ours.result_.strength), losses[1], "*", color=OURS, markersize=14, label="torchreg's")
    curve.set(xlabel="strength", ylabel="test loss", title="Handwritten digits, logistic regression")
    curve.legend(frameon=False)
    drawn = bars.barh(["5-fold sweep", "torchreg"], [seconds, our_seconds], 0.6, color=[SWEEP, OURS])
    bars.bar_label(drawn, [f"test loss {loss:.3f}" for loss in losses], padding=4)
    bars.set(xlabel="seconds on one core", xlim=(0, 1.45 * seconds), title="Time to the tuned model")
    for axes in (curve, bars):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parent.parent / "docs/sweep.png", dpi=100)


if __name__ == "__main__":
    main()
