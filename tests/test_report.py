import dataclasses
import subprocess
import sys

import pytest
from catalogue import JOBS
from helpers import make, wrap
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from torchreg import L2


def logged(folder, reg, data):
    with SummaryWriter(folder) as writer:
        result = reg.fit(data, writer=writer)
    return result, EventAccumulator(str(folder)).Reload()


def test_every_step_is_logged_and_the_last_is_the_answer(tmp_path):
    result, events = logged(tmp_path, wrap("logistic"), make("logistic"))
    expected = {"strength/l2": float(result.strength), "risk/estimate": result.risk}
    expected |= {f"risk/{name}": value for name, value in result.terms._asdict().items()}
    for tag, value in expected.items():
        assert [event.step for event in events.Scalars(tag)] == list(range(len(result.history)))
        assert events.Scalars(tag)[-1].value == pytest.approx(value, rel=1e-4)
    curve = events.Scalars("risk_curve/by_100_log10_strength")
    assert 10 ** (min(curve, key=lambda event: event.value).step / 100) == pytest.approx(
        float(result.strength), rel=0.05
    )
    assert result.strength == wrap("logistic").fit(make("logistic")).strength


def test_the_task_matrix_is_an_image(tmp_path):
    _, events = logged(tmp_path, *JOBS["few tasks"]()[:2])
    assert events.Tags()["images"] == ["strength/tasks/matrix"]


def test_many_strengths_are_a_histogram(tmp_path):
    _, events = logged(tmp_path, wrap("ridge", 50, L2(per="feature")), make("ridge", d=50))
    assert events.Tags()["histograms"] == ["strength/all/log10"]


def test_names_stay_text(tmp_path):
    regularizer = L2(per={"<img src=x>\n# big": [0, 1], "größe": [2]})
    _, events = logged(tmp_path, wrap("ridge", regularizer=regularizer), make("ridge"))
    assert {"strength/_img src_x___ big", "strength/größe"} <= set(events.Tags()["scalars"])
    text = events.Tensors("result/text_summary")[0].tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in text.splitlines())


def test_the_result_is_a_frozen_record_that_prints_as_a_table():
    result = wrap("ridge").fit(make("ridge"))
    assert str(result).splitlines()[0].split() == ["strength", f"{float(result.strength):.5g}"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.risk = 0


@pytest.mark.parametrize("progress", [True, None])
def test_a_bar_appears_only_when_asked_or_slow(progress, capsys):
    wrap("ridge").fit(make("ridge"), progress=progress)
    assert ("torchreg" in capsys.readouterr().err) == bool(progress)


def test_a_linear_fit_imports_nothing_heavy():
    program = (
        "import sys, torch, torchreg;"
        "torchreg.Regularized(torch.nn.Linear(2, 1), torch.nn.HuberLoss()).fit((torch.randn(9, 2), torch.randn(9)));"
        "print([name for name in ('torch._dynamo', 'scipy', 'sklearn', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
