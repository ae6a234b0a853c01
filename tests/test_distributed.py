"""Two gloo processes on loopback, with unequal shards, against one process with all the data."""

import os
import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from architectures import Wrapped, mlp, noisy_curve
from helpers import flat, make, wrap
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchreg
from torchreg import ranks

N, CUT = 300, 110
CURVE = noisy_curve(N, dtype=torch.float64)
SHORT_TRAINING = mock.patch.multiple("torchreg.networks.methods", MOST_EPOCHS=4, FEWEST_STEPS=0)


def fitted(reg, data, rows, **extras):
    options = {name: values[rows] for name, values in extras.items()}
    result = reg.fit(tuple(tensor[rows] for tensor in data), **options)
    return result.strength, flat(reg), result.n


def network(**options):
    return torchreg.Regularized(mlp(dtype=torch.float64), nn.MSELoss(), **options)


def own_loop(rows, wrap_inside=False):
    reg = network()
    x, y = (tensor[rows] for tensor in CURVE)
    parallel = nn.parallel.DistributedDataParallel if ranks.count() > 1 else lambda module: module
    reg = torchreg.Regularized(parallel(reg.model), reg.loss) if wrap_inside else reg
    model = reg if wrap_inside else parallel(reg)
    optimizer = torch.optim.SGD(reg.parameters(), 0.05)
    for _ in range(8):
        optimizer.zero_grad()
        # DDP averages over the ranks, so each mean is weighted by its shard's size.
        (reg.loss(model(x), y) * len(x) * ranks.count() / N + reg.penalty()).backward()
        optimizer.step()
        reg.update(DataLoader(TensorDataset(x, y), 32, shuffle=True))
    return reg.strength, flat(reg), int(reg.examples)


def smooth():
    return torchreg.Regularized(Wrapped(nn.Linear(5, 2), lambda layer, x: layer(x), 2).double(), nn.MSELoss())


CASES = {
    "logistic": lambda rows: fitted(wrap("logistic"), make("logistic", N), rows),
    "offset features": lambda rows: fitted(wrap("ridge"), (make("ridge", N)[0] + 100, make("ridge", N)[1]), rows),
    "softmax": lambda rows: fitted(wrap("softmax"), make("softmax", N), rows),
    "weighted groups": lambda rows: fitted(
        wrap("ridge"), make("ridge", N), rows, groups=torch.arange(N) % 37, sample_weight=torch.arange(N) % 3 + 1
    ),
    "wide": lambda rows: fitted(wrap("ridge", 400), make("ridge", N, 400), rows),
    "small smooth model": lambda rows: fitted(smooth(), CURVE, rows),
    "network": lambda rows: fitted(network(regularizer=torchreg.L2(per="layer")), CURVE, rows),
    "own loop": own_loop,
    "own loop, parallel inside": lambda rows: own_loop(rows, wrap_inside=True),
}


def run(name, rows, seed=0):
    torch.manual_seed(seed)
    with SHORT_TRAINING:
        return CASES[name](rows)


def streamed(rank):
    dataset, reg = TensorDataset(*CURVE), network()
    loader = DataLoader(dataset, 40 + 10 * rank, sampler=DistributedSampler(dataset))
    with SHORT_TRAINING:
        result = reg.fit(loader, memory_limit=20_000)
    return result.strength, flat(reg), result.n


def attached(wrap_in):
    """Shards are dealt anew in each epoch."""
    torch.manual_seed(0)
    dataset, model = TensorDataset(*noisy_curve(N, noise=1.0)), wrap_in(mlp())
    reg, optimizer = torchreg.Regularized(model, nn.MSELoss()), torch.optim.AdamW(model.parameters(), 3e-2)
    loader, early = reg.attach(optimizer, DataLoader(dataset, 50, sampler=DistributedSampler(dataset)), epochs=12), []
    for epoch in range(12):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            early += y.flatten().tolist() if epoch < 3 else []
            optimizer.zero_grad()
            reg.loss(model(x), y).backward()
            optimizer.step()
    weights = [part.full_tensor() if hasattr(part, "full_tensor") else part for part in model.parameters()]
    return nn.utils.parameters_to_vector(weights).detach(), reg.result.weight_decay, early


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_an_unused_layer(outside):
    model = Wrapped(nn.ModuleList([nn.Linear(5, 3), nn.Linear(2, 2)]), lambda layers, x: layers[0](x), 3).double()
    parallel = partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    reg = torchreg.Regularized(model if outside else parallel(model), nn.MSELoss(), strength=3.0)
    reg.examples += 3
    call = parallel(reg) if outside else reg
    for _ in range(2):
        model.zero_grad()
        (reg.loss(call(CURVE[0]), CURVE[1]) + reg.penalty()).backward()
    return model.layer[1].weight.grad, model.layer[1].weight.detach()


def worker(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=120), 2, rank)
    results = {
        name: run(name, slice(CUT, None) if rank else slice(CUT), rank) for name in CASES
    }  # rank 0's initial weights count
    results["streamed"] = streamed(rank)
    results["attached"] = [attached(wrap_in) for wrap_in in (nn.parallel.DistributedDataParallel, sharded)]
    results["unused"] = [with_an_unused_layer(outside) for outside in (False, True)]
    with ranks.alone():
        results["alone"] = CASES["logistic"](slice(50 + rank))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_shards_give_the_single_process_result(by_rank, name):
    first, second = (results[name] for results in by_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, run(name, slice(None)), rtol=1e-5, atol=1e-6)


def test_ranks_that_stream_different_numbers_of_batches_stay_in_step(by_rank):
    first, second = (results["streamed"] for results in by_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[2] == N


def test_a_rank_can_fit_alone(by_rank):
    assert [results["alone"][2] for results in by_rank] == [50, 51]


def test_attached_ranks_hold_the_same_rows_back_and_learn_the_same_decay(by_rank):
    for first, second in zip(*(results["attached"] for results in by_rank), strict=True):
        torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
        assert first[1] > 0
        assert len({*first[2], *second[2]}) < 0.9 * N


def test_a_penalty_reaches_a_layer_that_ddp_finds_unused(by_rank):
    for gradient, weight in by_rank[0]["unused"]:
        torch.testing.assert_close(gradient, weight)
