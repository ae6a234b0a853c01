"""Every shipped experiment runs from its TOML file, cut down in size."""

import tomllib

import experiment
import numpy as np
import pandas as pd
import pytest
from benchmarks.datasets import Data
from experiments import EXPERIMENTS
from experiments.mhc import _path

SMALLER = {"draws": 6, "strengths": [1, 100], "thetas": [1.0, 2.0], "n": 40, "cosines": [0.5], "sizes": [200]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Made-up files with the real ones' columns."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    letters = rng.choice(list("ACD"), (600, 9))
    peptides = {"allele": np.arange(600) % 5, "length": 9, "peptide": ["".join(row) for row in letters]}
    ic50 = np.exp((letters == "A").sum(1) + rng.normal(size=600))
    pd.DataFrame(peptides | {"ic50": ic50}).to_csv(folder / "mhc1_peters2006.csv.gz", index=False)
    group = np.arange(400) % 3
    words = pd.DataFrame(rng.random((400, 4)) < 0.3 + 0.2 * group[:, None]).astype(int)
    words.assign(newsgroup=group).to_csv(folder / "news20_w100.csv.gz", index=False)
    return folder


@pytest.mark.parametrize("path", sorted(experiment.CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_experiment_runs(path, folder):
    pytest.importorskip("sklearn", "1.8")  # as the scripts extra asks
    settings = tomllib.loads(path.read_text(encoding="utf-8"))
    smaller = SMALLER | {"data": folder / settings.get("data", ""), "features": 8, "test_rows": 100}
    smaller["splits"] = [1] if isinstance(settings.get("splits"), list) else 2
    settings |= {key: smaller[key] for key in settings.keys() & smaller.keys()}
    report = EXPERIMENTS[settings.pop("experiment")](**settings)
    assert next(iter(report.tables.values())).notna().all(axis=None)
    assert all(axes.has_data() for axes in report.axes)


def test_command_writes_the_table_and_plot_and_skips_missing_data(tmp_path, capsys):
    experiment.main(
        [*(str(experiment.CONFIGS / f"{name}.toml") for name in ("table2", "figure1b")), "--out", str(tmp_path)]
    )
    assert (
        "1188.8" in (tmp_path / "table2.txt").read_text(encoding="utf-8") and (tmp_path / "table2.png").stat().st_size
    )
    assert "left out figure1b: pass --data" in capsys.readouterr().err


def test_papers_estimators_minimise_the_penalised_squares():
    rng = np.random.default_rng(0)
    data = Data("ridge", rng.normal(size=(30, 3)), rng.normal(size=30), np.arange(30) % 2)
    matrix = np.array([[2, -1], [-1, 1.5]])
    tasks = np.eye(2)[data.task]
    design = np.c_[(tasks[:, :, None] * data.x[:, None]).reshape(30, 6), tasks]
    penalty = np.pad(np.kron(3 * matrix, np.eye(3)), (0, 2))
    expected = design @ np.linalg.solve(design.T @ design + penalty, design.T @ data.y)
    assert _path(data, matrix, np.array([3.0]))(data)[:, 0] == pytest.approx(expected)
