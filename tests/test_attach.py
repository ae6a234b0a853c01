"""`attach` learns a decoupled weight decay inside a loop that is the user's own."""

import copy
import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from architectures import mlp, noisy_curve
from helpers import flat
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import torchreg
from torchreg import L2, Status

(X, Y), TEST = noisy_curve(200, noise=1.0), noisy_curve(3000, noise=1.0, seed=1)
BATCHES = list(zip(X.split(50), Y.split(50), strict=True))


def start(kind=torch.optim.AdamW, regularizer=L2(), **options):
    torch.manual_seed(0)
    reg = torchreg.Regularized(mlp(width=64), nn.MSELoss(), regularizer)
    return reg, kind(reg.parameters(), **{"lr": 3e-2} | options)


def train(reg, optimizer, loader, epochs, every=1):
    for _ in range(epochs):
        for at, (x, y) in enumerate(loader, 1):
            (F.mse_loss(reg(x), y) / every).backward()
            if at % every == 0:
                optimizer.step()
                optimizer.zero_grad()


def loss_on_test(reg):
    return F.mse_loss(reg(TEST[0]), TEST[1]).item()


def cooled(reg, optimizer, loader, epochs=100):
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        train(reg, optimizer, loader, 1)
        schedule.step()
    return loss_on_test(reg)


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.SGD, {"lr": 0.08, "momentum": 0.9})]
)
def test_the_learned_decay_is_as_good_as_a_sweep_and_can_be_used_again(kind, options):
    def constant(decay):
        reg, _ = start()
        groups = [
            {"params": [p for p in reg.parameters() if p.ndim == n], "weight_decay": decay * (n - 1)} for n in (1, 2)
        ]
        return cooled(reg, kind(groups, **{"lr": 3e-2} | options), BATCHES)

    unit = 0.3 if kind is torch.optim.AdamW else 0.01
    none, *others = (constant(unit * factor) for factor in (0, 1, 3))
    reg, optimizer = start(kind, **options)
    loss = cooled(reg, optimizer, reg.attach(optimizer, BATCHES, epochs=100))
    result = reg.result
    assert max(loss, constant(float(result.weight_decay))) < min(1.08 * min(others), 0.85 * none)
    assert abs(result.risk - loss) < 3 * result.risk_error < loss * 1.5
    assert (result.status, result.n, result.method) == (Status.CONVERGED, 200, "attach")
    assert reg.weight_decay == result.weight_decay
    assert reg.penalty() == 0


class Named(Dataset):
    """With string keys, read a batch at a time."""

    def __getitems__(self, keys):
        return [(X[int(key)], Y[int(key)]) for key in keys]


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


class Wrapping:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return iter(self.loader)


class Stream(IterableDataset):
    def __len__(self):
        return len(X)

    def __iter__(self):
        return ((X[row], Y[row]) for row in torch.randperm(len(X)))


def indexed():
    return TensorDataset(X, Y)


LOADERS = {
    "shuffled": lambda: DataLoader(indexed(), 50, shuffle=True),
    "string keys": lambda: DataLoader(Named(), 50, sampler=[str(row) for row in range(200)]),
    "subclass": lambda: Doubling(TensorDataset(X / 2, Y), 50),
    "wrapper": lambda: Wrapping(DataLoader(indexed(), 50, shuffle=True)),
    "batches by the sampler": lambda: DataLoader(indexed(), None, sampler=BatchSampler(RandomSampler(X), 50, False)),
    "stream": lambda: DataLoader(Stream(), 50),
    "list": lambda: BATCHES,
}


@pytest.mark.parametrize("name", LOADERS)
def test_rows_are_held_back_and_rejoin_and_the_risk_is_theirs(name):
    reg, optimizer = start(lr=0.0)
    loader, passes = reg.attach(optimizer, LOADERS[name](), epochs=50), []
    for _ in range(25):
        batches = list(loader) if not passes else []
        for x, y in loader:
            batches.append((x, y))
            train(reg, optimizer, [(x, y)], 1)
        assert {len(x) for x, _ in batches} == {50}
        passes.append(torch.isin(Y[:, 0], torch.cat([y for _, y in batches])))
    held = ~passes[0]
    assert len(loader) == 4
    assert 20 <= held.sum() <= 40
    assert all(seen.equal(~held) for seen in passes[:10])
    assert passes[-1].all()
    losses = (reg(X) - Y).square()
    assert reg.result.history[0].risk == pytest.approx(losses[held].mean().item(), rel=1e-4)


def test_workers_read_the_held_back_rows_too():
    class InWorker(TensorDataset):
        def __getitem__(self, row):
            return X[row] * self.scale, Y[row]

    def prepare(_):
        torch.utils.data.get_worker_info().dataset.scale = 1.0

    results = []
    for options in ({"num_workers": 1, "worker_init_fn": prepare}, {}):
        reg, optimizer = start()
        loader = DataLoader(InWorker(X) if options else indexed(), 50, **options)
        train(reg, optimizer, reg.attach(optimizer, loader, epochs=10), 2)
        results.append(reg.result.history[0].risk)
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["shuffled", "list"])
@pytest.mark.parametrize("attach_first", [False, True])
def test_a_resumed_run_continues_the_same(name, attach_first):
    first, second = start(regularizer=L2(per="layer")), start(regularizer=L2(per="layer"))
    loader = first[0].attach(first[1], LOADERS[name](), epochs=30)
    train(*first, loader, 5)
    torch.save([*(part.state_dict() for part in first), torch.get_rng_state()], file := io.BytesIO())
    train(*first, loader, 25)
    *states, random = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loader = second[0].attach(second[1], LOADERS[name](), epochs=30) if attach_first else None
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    loader = loader or second[0].attach(second[1], LOADERS[name](), epochs=30)
    torch.set_rng_state(random)
    train(*second, loader, 25)
    torch.testing.assert_close(flat(first[0]), flat(second[0]), rtol=0, atol=1e-5)
    assert second[0].result.risk == pytest.approx(first[0].result.risk, rel=1e-5)
    assert str(copy.deepcopy(second[0]).result) == str(second[0].result)


def test_accumulation_gives_the_run_of_the_larger_batch():
    regs = []
    for size, every in ((50, 1), (25, 2)):
        reg, optimizer = start(torch.optim.SGD)
        loader = reg.attach(
            optimizer, DataLoader(indexed(), size), epochs=20, validation=[(TEST[0][:50], TEST[1][:50])]
        )
        train(reg, optimizer, loader, 20, every)
        regs.append(reg)
    assert regs[0].weight_decay > 0
    torch.testing.assert_close(flat(regs[0]), flat(regs[1]), rtol=0, atol=1e-3)


def test_with_validation_every_row_trains_and_the_risk_is_its_loss(tmp_path):
    reg, optimizer = start()
    validation = TEST[0][:80], TEST[1][:80]
    with SummaryWriter(tmp_path) as writer:
        loader = reg.attach(optimizer, BATCHES, epochs=40, validation=[validation], writer=writer)
        assert all(x is given for (x, _), (given, _) in zip(loader, BATCHES, strict=True))
        train(reg, optimizer, loader, 40)
    assert reg.result.risk == pytest.approx(F.mse_loss(reg(validation[0]), validation[1]).item(), rel=1e-4)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {"risk/estimate", "risk/squared_bias", "risk/variance_reduction"} <= set(events.Tags()["scalars"])
    assert events.Scalars("weight_decay/l2")[-1].value == pytest.approx(float(reg.weight_decay))


def test_an_endless_stream_that_repeats_its_rows():
    plain = start()
    train(*plain, BATCHES, 100)
    reg, optimizer = start()
    stream = reg.attach(optimizer, itertools.cycle(BATCHES), steps=400)
    train(reg, optimizer, (next(stream) for _ in range(400)), 1)
    assert loss_on_test(reg) < 0.85 * loss_on_test(plain[0])
    assert 100 < reg.result.n < 400


def test_a_stream_that_augments_is_named():
    class Noisy:
        def __iter__(self):
            return ((x + torch.randn_like(x), y) for x, y in BATCHES)

    reg, optimizer = start()
    with pytest.warns(UserWarning, match="validation="):
        train(reg, optimizer, reg.attach(optimizer, Noisy(), steps=400), 2)


def test_autocast_a_scaler_clipping_and_a_compiled_step():
    graphs = []
    reg, optimizer = start()
    step = torch.compile(
        lambda x, y: F.mse_loss(reg(x), y), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    scaler, loader = torch.amp.GradScaler("cpu", 2.0**18), reg.attach(optimizer, LOADERS["shuffled"](), epochs=30)
    for x, y in (batch for _ in range(30) for batch in loader):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = step(x, y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(reg.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**18  # so some steps were skipped
    assert (len(graphs), reg.result.status) == (1, Status.CONVERGED)
    assert optimizer.param_groups[0]["weight_decay"] == 0.01


def test_sparse_adam_beside_adam():
    ids, targets = torch.randint(150, (600, 1)), torch.randn(600, 1)
    losses = []
    for attach in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(150, 8, sparse=True), nn.Flatten(), nn.Linear(8, 1))
        reg, loader = (
            torchreg.Regularized(model, nn.MSELoss()),
            list(zip(ids.split(150), targets.split(150), strict=True)),
        )
        optimizers = [
            torch.optim.SparseAdam(model[0].parameters(), 0.05),
            torch.optim.Adam(model[2].parameters(), 0.01),
        ]
        loader = reg.attach(optimizers, loader, epochs=40) if attach else loader
        for x, y in (batch for _ in range(40) for batch in loader):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
        losses.append(model(torch.arange(150)[:, None]).square().mean())  # the targets are noise
    assert losses[1] < 0.5 * losses[0]


def test_weights_that_training_hardly_moves_are_not_shrunk():
    """As pretrained ones, however much the head overfits."""
    reg, _ = start()
    body = flat(reg.model[0])
    optimizer = torch.optim.AdamW(reg.parameters(), 1e-4)
    reg.model[3].weight.register_post_accumulate_grad_hook(
        lambda weight: weight.data.sub_(0.02 * weight.grad) is None or None
    )
    train(reg, optimizer, reg.attach(optimizer, BATCHES, epochs=40, validation=[(X, -Y)]), 40)
    assert flat(reg.model[0]).norm() > 0.97 * body.norm()


def test_the_decay_goes_towards_the_centre_and_leaves_other_weights_their_own():
    torch.manual_seed(0)
    model = mlp(width=64)
    model[0].weight.data[:, 4] = 3.0
    model[0].weight.register_hook(lambda gradient: gradient.index_fill(1, torch.tensor([4]), 0))
    model.register_parameter("idle", nn.Parameter(torch.ones(2, 2)))
    model.register_forward_hook(lambda module, _, output: output + 0 * module.idle.sum())
    reg, optimizer = (
        torchreg.Regularized(model, nn.MSELoss(), L2("0", center=model)),
        torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.1),
    )
    train(reg, optimizer, reg.attach(optimizer, BATCHES, epochs=30), 30)
    assert reg.weight_decay > 0.1
    assert (model[0].weight[:, 4] == 3).all()
    assert model.idle[0, 0].item() == pytest.approx(math.exp(-120 * 0.02 * 0.1), rel=1e-4)


def test_readings_leave_the_model_and_the_random_state_as_they_were():
    runs = []
    for attach in (False, True):
        torch.manual_seed(0)
        reg = torchreg.Regularized(mlp(between=lambda: nn.Sequential(nn.BatchNorm1d(24), nn.Dropout())), nn.MSELoss())
        optimizer, loader = torch.optim.SGD(reg.parameters(), 0.0), LOADERS["shuffled"]()
        loader = reg.attach(optimizer, loader, epochs=60, validation=[(X[:20], Y[:20])]) if attach else loader
        train(reg, optimizer, loader, 13)
        runs.append((reg.model.state_dict(), torch.get_rng_state(), [module.training for module in reg.modules()]))
    assert reg.result.history
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda reg, optimizer: reg.attach(optimizer, BATCHES), "epochs= or steps="),
        (lambda reg, optimizer: reg.attach(optimizer, BATCHES, epochs=1, steps=1), "epochs= or steps="),
        (lambda reg, optimizer: reg.attach(BATCHES, optimizer, epochs=1), "and then the loader"),
        (lambda reg, optimizer: reg.attach(optimizer, (X, Y), epochs=1), "must give batches"),
        (lambda reg, optimizer: reg.attach(optimizer, [], epochs=1), "empty"),
        (lambda reg, optimizer: reg.attach(optimizer, iter(BATCHES), epochs=1), "steps="),
        (lambda reg, optimizer: reg.attach(optimizer, [(X.T, Y)], epochs=1), "unpack="),
        (lambda reg, optimizer: reg.attach(start()[1], BATCHES, epochs=1), "holds none"),
        (
            lambda *_: (pair := start(regularizer=L2("0", per="feature")))[0].attach(pair[1], BATCHES, epochs=1),
            "penalty",
        ),
        (
            lambda reg, optimizer: (reg.attach(optimizer, BATCHES, epochs=1), train(reg, optimizer, BATCHES, 1)),
            "returns",
        ),
        (lambda reg, optimizer: (reg.attach(optimizer, BATCHES, epochs=1), reg.update(BATCHES)), "neither"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(torchreg.InputError, match=message):
        call(*start())


@pytest.mark.parametrize("change", [lambda x: x / 16, lambda x: x * 3, lambda x: x + 5])
def test_a_loop_that_rescales_its_batches_is_refused_before_the_first_step(change):
    reg, optimizer = start()
    before, (x, y) = flat(reg), next(iter(reg.attach(optimizer, BATCHES, epochs=5)))
    F.mse_loss(reg(change(x)), y).backward()
    with pytest.raises(torchreg.InputError, match="unpack="):
        optimizer.step()
    assert flat(reg).equal(before)


def test_a_loop_may_mix_its_rows():
    reg, optimizer = start()
    loader = reg.attach(optimizer, BATCHES, epochs=20)
    for _ in range(20):
        train(reg, optimizer, (((x + x.flip(0)) / 2, (y + y.flip(0)) / 2) for x, y in loader), 1)
    assert reg.result.history and not reg.model._forward_pre_hooks
