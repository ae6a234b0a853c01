"""Every job gives the CPU's answer on a pretend accelerator. `tests/test_devices.py` runs this file."""

import pytest
import torch
import torch._dynamo  # it reads torch.Generator on import, which the emulator replaces
import torch.nn.functional as F
from catalogue import JOBS
from emulator import CUDA, DEVICE, MPS, TF32, emulated
from helpers import make
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchreg import InputError, Regularized, TaskAffinity, stop_early
from torchreg.models import MultiTaskLinear

pytestmark = pytest.mark.filterwarnings("ignore::torchreg.ConvergenceWarning")
each_device = pytest.mark.parametrize("rules", [CUDA, MPS], ids=["cuda", "mps"])


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    """Each emulated operation takes a hundred times as long."""
    for name, value in {"MOST_EPOCHS": 2, "FEWEST_STEPS": 4}.items():
        monkeypatch.setattr(f"torchreg.networks.methods.{name}", value)


def on_both(rules, job):
    """`job` takes a device."""
    torch.manual_seed(0)
    expected = job(torch.device("cpu"))
    with emulated(rules):
        torch.manual_seed(0)
        return job(DEVICE), expected


def fitted(name):
    def job(device):
        reg, data, options = JOBS[name]()
        result = reg.to(device).fit(data, **options)
        assert {tensor.device for tensor in (result.strength, reg.penalty(), *reg.parameters())} == {device}
        return result.path, result.risk

    return job


@each_device
@pytest.mark.parametrize("name", JOBS)
def test_the_catalogue(name, rules):
    (path, risk), expected = on_both(rules, fitted(name))
    assert (path, risk) == (expected[0], pytest.approx(expected[1], rel=1e-3 if path == "affine" else 0.1))


@pytest.mark.parametrize("name", ["ridge", "softmax", "many tasks", "kernel"])
def test_tf32_changes_no_route(name):
    (path, risk), expected = on_both(TF32, fitted(name))
    assert (path, risk) == (expected[0], pytest.approx(expected[1], rel=1e-2))


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, outputs))


def in_float32(kind, n=60):
    x, y = make(kind, n)
    return x.float(), y if kind == "softmax" else y.float()[:, None]


@each_device
@pytest.mark.parametrize("way", ["attach", "update"])
def test_a_training_loop_with_class_weights(way, rules):
    def job(device):
        reg = Regularized(mlp(3), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))).to(device)
        optimizer = torch.optim.SGD(reg.parameters(), 0.1, foreach=False)
        loader = DataLoader(TensorDataset(*in_float32("softmax", 200)), 100)
        batches = reg.attach(optimizer, loader, epochs=4) if way == "attach" else loader
        for _ in range(4):
            for x, y in batches:
                optimizer.zero_grad()
                (reg.loss(reg(x.to(device)), y.to(device)) + (reg.penalty() if way == "update" else 0)).backward()
                optimizer.step()
            if way == "update":
                reg.update(loader)
        return reg.result.risk

    risk, expected = on_both(rules, job)
    assert risk == pytest.approx(expected, rel=0.02)


@each_device
def test_inspect(rules):
    def job(device):
        data, reg = in_float32("ridge"), Regularized(nn.Linear(5, 1), nn.MSELoss()).to(device)
        reg.fit(data)
        found = reg.inspect(data)
        return [part.cpu() for part in (found.outputs, found.standard_error(data[0]), *found.interval(data[0]))]

    torch.testing.assert_close(*on_both(rules, job), rtol=1e-4, atol=1e-5)


def test_a_loss_of_probabilities_is_never_called_outside_its_domain():
    def job(device):
        model = nn.Sequential(nn.Linear(5, 1), nn.Sigmoid())
        reg = Regularized(model, lambda chance, y: F.binary_cross_entropy(chance, y, reduction="none"))
        return reg.to(device).fit(in_float32("logistic")).risk

    risk, expected = on_both(CUDA, job)
    assert risk == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), lambda f, y: F.cross_entropy(f, y, reduction="none")])
def test_bad_labels_are_refused_before_a_kernel_sees_them(loss):
    x, y = in_float32("softmax")
    with emulated(CUDA), pytest.raises(InputError, match="0 to 2"):
        Regularized(nn.Linear(5, 3), loss).to(DEVICE).fit((x, y + 1))


def test_bad_task_ids_are_refused_before_a_kernel_sees_them():
    x, y = in_float32("ridge")
    with emulated(CUDA), pytest.raises(InputError, match="0 to 2"):
        Regularized(MultiTaskLinear(5, 3), nn.MSELoss(), TaskAffinity()).to(DEVICE).fit((x, torch.arange(60) % 4, y))


def test_what_needs_float64_says_so():
    with emulated(MPS), pytest.raises(InputError, match="float64"):
        stop_early(nn.Linear(5, 1).to(DEVICE), nn.MSELoss(), in_float32("ridge"))
