from pathlib import Path

import numpy as np
import pytest
import torch
import train
from torch import nn
from training.config import DataConfig

import torchreg

CONFIGS = Path(__file__).parent.parent / "configs"
rng = np.random.default_rng(0)
ROWS = [("size", "weight", "colour", "sold")] + [
    (f"{size:.2f}", f"{rng.normal():.2f}", rng.choice(["red", "blue"]), "yes" if size > rng.normal() else "no")
    for size in rng.normal(size=60)
]
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, settings="", encoding="utf-8"):
        Path("table.csv").write_bytes(text.encode(encoding))
        Path("job.toml").write_text(f'[data]\npath = "table.csv"\ntarget = "sold"\n{settings}')
        train.main(["job.toml"])
        return capsys.readouterr().out.partition("Saved")[0]

    return run


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (CLEAN.replace(",", ";"), ""),
        (CLEAN.replace(",", "\t"), ""),
        (CLEAN.replace(",", ", "), ""),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ""),
        (CLEAN.replace("\n", "\n\n,,,\n"), ""),
        (CLEAN.replace("\n", ",\n"), ""),
        ("".join(f"{place - 1 if place else ''},{','.join(row)}\n" for place, row in enumerate(ROWS)), ""),
        (CLEAN.replace(",", ";").replace(".", ","), 'decimal = ","'),
        ("Sales in May\n" + CLEAN, "skip_rows = 1"),
        (CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1), ""),
        ("".join(f"{f'r{place},' if place else ''}{','.join(row)}\n" for place, row in enumerate(ROWS)), ""),
        (CLEAN.replace(",", ";").replace("size", "size, m").replace("weight", "weight, kg"), ""),
        (CLEAN.replace("size,weight,colour,sold", "SIZE,WEIGHT,COLOUR,SOLD"), 'categorical = ["colour"]'),
        (CLEAN.replace("blue", "None"), 'categorical = ["colour"]'),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_tables_as_people_save_them(run, text, settings):
    assert run(text, settings) == run(CLEAN)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("Sales in May\n" + CLEAN, "", "skip_rows"),
        (CLEAN.replace(",", ";").replace(".", ","), "", "set decimal"),
        (CLEAN + "?,1,red,no\n", "", r"'size' looks numeric, but data row 61 holds '\?'"),
        (CLEAN + ",1,red,no\n", "", "'size' has no finite value in data row 61"),
        (CLEAN + "1,1,red,No\n", "", "both 'no' and 'No'"),
        (CLEAN.replace("yes", "no"), "", "only one class"),
        (CLEAN, 'drop = ["color"]', "Did you mean 'colour'"),
        (CLEAN, "tset_share = 0.5", "Did you mean 'test_share'"),
        (CLEAN, 'seed = "one"', "must be of type int"),
        (CLEAN, "drop = [1]", r"must be of type list\[str\]"),
        (CLEAN, "skip_rows = true", "must be of type int"),
        (CLEAN, "[modle]", "Did you mean 'model'"),
        ("", "", "Cannot read"),
        (CLEAN.replace(".", ","), "", "more fields than its header"),
        (CLEAN + "1,1,N/A,no\n", "", "'colour' holds 'N/A' in data row 61"),
        (CLEAN + "NaN,1,red,no\n", "", "'size' .* data row 61"),
        (CLEAN.replace("colour", "Sold"), "", "'Sold' repeats the target"),
        (CLEAN.replace("colour", "sold"), "", "'sold.1' repeats the target"),
        (CLEAN.replace("colour", "sold "), "", "two columns named 'sold'"),
        ("".join(f"{','.join(row)},{row[3].replace('sold', 'copy')}\n" for row in ROWS), "", "'copy' repeats"),
        ("size,sold\n" + "1,2\n3,4\n" * 20 + "5,-1\n", '[model]\nloss = "poisson"', "data row 41 is -1"),
        (CLEAN, "[model]\nhidden = [0]", "whole numbers of 1 or more"),
        (CLEAN, '[fit]\ndevice = "gpu"', "device 'gpu' cannot be used"),
        (CLEAN, "[fit]\nstrength = 3", 'method = "fixed" go together'),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_what_is_ambiguous_or_wrong_is_named(run, text, settings, message):
    with pytest.raises(SystemExit, match=message):
        run(text, settings)


def test_text_columns_become_indicators(run):
    run(CLEAN)
    features, target = train.read_table(train.read_config(Path("job.toml"), {}).data)
    assert list(features) == ["size", "weight", "colour_blue", "colour_red"]
    expected = [[float(size), float(weight), hue == "blue", hue == "red"] for size, weight, hue, _ in ROWS[1:]]
    assert features.to_numpy(float).tolist() == expected
    assert list(target) == [row[3] for row in ROWS[1:]]


def test_empty_rows_change_no_label_and_no_column(run):
    run("size,new,sold\n" + "".join(f"{size},{size % 3 == 0},{size % 2}\n,,\n" for size in range(20)))
    saved = torch.load("runs/job-1/checkpoint.pt")
    assert (saved["columns"], saved["classes"]) == (["size", "new"], ["0", "1"])


def test_a_bundled_set_obeys_target_and_drop():
    features, target = train.read_table(DataConfig(name="diabetes", target="bmi", drop=["age", "target"]))
    assert (target.name, list(features)[:2], features.shape) == ("bmi", ["sex", "bp"], (442, 8))


def test_a_quantity_is_not_taken_for_classes():
    with pytest.raises(torchreg.InputError, match='set loss = "mse"'):
        train.encode(train.read_table(DataConfig(name="diabetes"))[1], "cross_entropy")


def test_a_refused_run_leaves_its_folder_free(run):
    with pytest.raises(SystemExit, match="only one class"):
        run(CLEAN.replace("yes", "no"))
    with pytest.raises(SystemExit, match="only one class"):
        train.main(["job.toml", "--out", "mine"])
    assert not [*Path("runs").iterdir(), *Path("mine").iterdir()]


def test_runs_never_overwrite_each_other(run):
    run(CLEAN)
    run(CLEAN)
    assert sorted(folder.name for folder in Path("runs").iterdir()) == ["job-1", "job-2"]
    with pytest.raises(SystemExit, match="already holds files"):
        train.main(["job.toml", "--out", "runs/job-1"])


def test_the_checkpoint_predicts_the_bundled_data(tmp_path, capsys):
    from sklearn.datasets import load_breast_cancer

    train.main([str(CONFIGS / "breast_cancer.toml"), "--out", str(tmp_path)])
    assert "test loss" in capsys.readouterr().out
    assert list(tmp_path.glob("events.out.tfevents.*"))
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    reg = torchreg.Regularized(nn.Linear(30, 1), nn.BCEWithLogitsLoss())
    reg.load_state_dict(saved["state_dict"])
    x, y = map(torch.tensor, load_breast_cancer(return_X_y=True))
    assert ((reg(((x - saved["mean"]) / saved["scale"]).float())[:, 0] > 0) == y).float().mean() > 0.97


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_configurations_parse(config):
    assert train.read_config(config, {}).model.loss in train.LOSSES
