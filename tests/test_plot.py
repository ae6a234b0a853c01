"""The pictures hold the result's numbers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import make, wrap
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from torch import nn

import torchreg
from torchreg import plot, stop_early


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
def test_risk_marks_the_chosen_strength_on_its_curve(kind, ax):
    result = wrap(kind).fit(make(kind))
    curve, chosen = plot.risk(result, ax).lines
    np.testing.assert_allclose(chosen.get_xydata(), [[result.strength, result.risk]])
    assert min(curve.get_ydata()) == pytest.approx(result.risk)
    assert ax.get_ylim()[0] < result.risk - result.risk_error < result.risk + result.risk_error < ax.get_ylim()[1]


def test_risk_of_early_stopping(ax):
    stopping = stop_early(nn.Linear(5, 1), nn.MSELoss(), make("ridge"), max_steps=30)
    _, curve, chosen = plot.risk(stopping, ax).lines
    np.testing.assert_allclose(curve.get_ydata(), stopping.risks)
    np.testing.assert_allclose(chosen.get_xydata(), [[stopping.step, stopping.risk]])


def test_terms_on_a_figure_of_their_own():
    plt.switch_backend("agg")
    result = wrap("ridge").fit(make("ridge"))
    ax = plot.terms(result)
    plt.close(ax.figure)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [*result.terms, sum(result.terms)])


def test_strengths_keep_their_names(ax):
    result = wrap("ridge", regularizer=torchreg.L2(per=["a", "$_^$", "a", "c", "c"])).fit(make("ridge"))
    plot.strengths(result, ax).figure.draw_without_rendering()
    shown = dict(zip([label.get_text() for label in ax.get_yticklabels()], ax.lines[0].get_xdata(), strict=True))
    assert shown == {name: float(strength) for name, strength in result.strength_by_name.items()}


def test_task_matrix_shows_the_couplings(ax):
    x, y = make("ridge", 60)
    reg = torchreg.Regularized(torchreg.models.MultiTaskLinear(5, 3), nn.MSELoss(), torchreg.TaskAffinity())
    result = reg.fit((x, torch.arange(60) % 3, y))
    shown = plot.task_matrix(result, ["a", "b", "c"], ax).images[0].get_array()
    np.testing.assert_allclose(shown.filled(0), result.strength - result.strength.diagonal().diag())
    with pytest.raises(torchreg.InputError, match="3 tasks, but 1 names"):
        plot.task_matrix(result, ["a"])


def test_a_picture_that_the_result_lacks_is_refused():
    result = wrap("ridge", strength=1.0).fit(make("ridge"), method="fixed")
    with pytest.raises(torchreg.InputError, match="no risk curve"):
        plot.risk(result)
    with pytest.raises(torchreg.InputError, match="TaskAffinity"):
        plot.task_matrix(result)
    for draw in (plot.risk, plot.terms, plot.strengths, plot.task_matrix):
        with pytest.raises(torchreg.InputError, match="not a Regularized"):
            draw(wrap("ridge"))


def test_the_package_imports_neither_extra():
    code = "import sys, torchreg; print(sorted({'sklearn', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_row_that_matters_most_is_labelled():
    x, y = make("ridge")
    x[37], y[37] = 3 * x[37], 40
    reg = wrap("ridge")
    reg.fit((x, y))
    assert [text.get_text() for text in plot.rows(reg.inspect((x, y)), labelled=1).texts] == ["37"]
