"""What a rank asks of `torch.distributed`, with the other ranks and the GPU stood in for."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import torchreg
from torchreg import ranks


@pytest.fixture
def first_of_two(monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(ranks, "own", lambda: 0)


def test_a_fit_on_one_rank_alone_says_what_it_waits_for(first_of_two, monkeypatch):
    said, warned = [], threading.Event()

    def never_answered(*_):
        warned.wait(30)
        raise TimeoutError

    monkeypatch.setattr(ranks, "PATIENCE", 0.01)
    monkeypatch.setattr(ranks.warnings, "warn", lambda message: (said.append(message), warned.set()))
    monkeypatch.setattr(ranks.dist, "all_gather_object", never_answered)
    with pytest.raises(TimeoutError):
        torchreg.Regularized(nn.Linear(2, 1), nn.MSELoss()).fit((torch.randn(9, 2), torch.randn(9)))
    assert "ranks.alone()" in said[0]


def test_objects_are_sent_while_the_models_gpu_is_current(first_of_two, monkeypatch):
    current = []

    @contextmanager
    def made_current(device):
        current.append(device)
        yield
        current.pop()

    def gather(trees, _):
        trees[:] = [str(current[-1])] * 2

    monkeypatch.setattr(torch.cuda, "device", made_current)
    monkeypatch.setattr(ranks.dist, "all_gather_object", gather)
    assert ranks.gathered(None, torch.device("cuda:1")) == ["cuda:1", "cuda:1"]


@pytest.mark.parametrize(("backend", "device"), [("nccl", "meta"), ("gloo", "cpu")])
def test_nccl_gets_no_tensor_from_the_cpu(backend, device, monkeypatch):
    monkeypatch.setattr(ranks.dist, "get_backend", lambda: backend)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor.to("meta"))
    assert ranks._sendable(torch.ones(3)).device.type == device
