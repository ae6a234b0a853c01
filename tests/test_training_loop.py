"""`penalty` and `update` inside a loop that is the user's own."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from architectures import mlp, noisy_curve
from sklearn.linear_model import BayesianRidge
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, default_collate
from torch.utils.tensorboard import SummaryWriter

import torchreg


def run(reg, optimizer, loader, epochs, update=True):
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            (reg.loss(reg(x), y) + reg.penalty()).backward()
            optimizer.step()
        if update:
            reg.update(loader, optimizer=optimizer)


def test_the_loop_beats_no_penalty():
    data, (x, y) = noisy_curve(100, noise=1.0), noisy_curve(2000, noise=1.0, seed=1)
    losses = []
    for update in (False, True):
        torch.manual_seed(0)
        reg = torchreg.Regularized(mlp(width=64), nn.MSELoss())
        run(reg, torch.optim.Adam(reg.parameters(), 2e-2), [data], 200, update)
        losses.append(reg.loss(reg(x), y).item())
    assert losses[1] < 0.75 * losses[0]


@pytest.mark.parametrize(("n", "outputs"), [(200, 1), (3000, 1), (600, 4)])
def test_a_linear_model_settles_near_the_evidence_optimum(n, outputs):
    """With 3,000 rows, or four outputs, the leverages are extrapolated from the sample."""
    x = torch.randn(n, 40, dtype=torch.float64)
    y = x @ torch.randn(40, outputs, dtype=torch.float64) / 8 + torch.randn(n, outputs, dtype=torch.float64)
    reg = torchreg.Regularized(nn.Linear(40, outputs, bias=False).double(), nn.MSELoss())
    alpha = 1.0
    for _ in range(30):
        reg.model.weight.data = torch.linalg.solve(x.T @ x + alpha * torch.eye(40), x.T @ y).T
        reg.update((x, y))
        alpha = float(reg.strength) * outputs / 2
    peers = [BayesianRidge(fit_intercept=False).fit(x, column) for column in y.T]
    assert 0.6 < alpha / np.mean([peer.lambda_ / peer.alpha_ for peer in peers]) < 1.9


class Noisy(Dataset):
    """Augments with all three random generators."""

    def __init__(self, n):
        self.x, self.y = noisy_curve(n)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.1 * (torch.randn(5) + np.random.normal() + random.random()), self.y[row]


def test_update_leaves_everything_else_as_it_was():
    model = mlp(between=lambda: nn.Sequential(nn.BatchNorm1d(24), nn.Dropout()))
    reg = torchreg.Regularized(model, nn.MSELoss())
    loader = DataLoader(Noisy(60), 20, shuffle=True, generator=torch.Generator())
    run(reg, torch.optim.SGD(reg.parameters(), 0.01), loader, 1, update=False)
    model[1][1].eval()

    def state():
        tensors = [*model.state_dict().values(), *(parameter.grad for parameter in model.parameters())]
        tensors += [torch.get_rng_state(), loader.generator.get_state(), np.random.get_state()[1]]
        modes = [module.training for module in reg.modules()]
        return [tensor.tolist() for tensor in tensors], modes, random.getstate(), np.random.get_state()[2:]

    before = state()
    assert reg.update(loader).strength > 0
    assert state() == before


def test_a_resumed_run_continues_the_same():
    def start():
        reg = torchreg.Regularized(mlp(), nn.MSELoss(), torchreg.L2(per="layer"))
        return reg, torch.optim.Adam(reg.parameters(), 1e-2)

    loader = DataLoader(TensorDataset(*noisy_curve(300)), 100)
    first, second = start(), start()
    run(*first, loader, 4)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    second[0].penalty()
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    run(*first, loader, 5)
    run(*second, loader, 5)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


def test_state_from_a_newer_format_is_refused():
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    with pytest.raises(torchreg.InputError, match="newer torchreg"):
        reg.load_state_dict(reg.state_dict() | {"format_version": torch.tensor(99)})


def test_update_limits_its_own_cost_and_logs(tmp_path):
    reg, data = torchreg.Regularized(mlp(), nn.MSELoss()), noisy_curve(50)
    with SummaryWriter(tmp_path) as writer:
        steps = [reg.update(data, writer=writer, step=10 * epoch) for epoch in range(100)]
    worked = [epoch for epoch, step in enumerate(steps) if step is not None]
    assert worked == [0, 1, 2, 4, 7, 11, 17, 26, 40, 61, 92]
    events = EventAccumulator(str(tmp_path)).Reload()
    assert {"risk/estimate", "risk/squared_bias", "risk/variance_reduction"} <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("strength/l2")] == [10 * epoch for epoch in worked]
    assert events.Scalars("strength/l2")[-1].value == pytest.approx(float(reg.strength))


def test_every_form_of_the_data_gives_the_same_strength():
    x, y = noisy_curve(400)
    with_held_out = TensorDataset(torch.cat([x, torch.nan * x]), torch.cat([y, y]))
    model = mlp()
    forms = [
        (x, y),
        DataLoader(TensorDataset(x, y), 64, shuffle=True),
        DataLoader(with_held_out, 64, sampler=SubsetRandomSampler(range(400))),
        list(zip(x.split(90), y.split(90), strict=True)),
        [({"input": x}, y)],
    ]
    regs = [torchreg.Regularized(model, nn.MSELoss()) for _ in forms]
    strengths = [float(reg.update(data).strength) for reg, data in zip(regs, forms, strict=True)]
    assert strengths == pytest.approx([strengths[0]] * len(forms), rel=1e-4)
    assert {int(reg.examples) for reg in regs} == {400}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_weight_decay_takes_the_same_steps_as_the_penalty(kind):
    reg, (x, y) = torchreg.Regularized(mlp(dtype=torch.float64), nn.MSELoss()), noisy_curve(50, dtype=torch.float64)
    assert reg.weight_decay is None
    assert reg.penalty() == 0
    reg.update((x, y))
    plain = copy.deepcopy(reg.model)
    weights, biases = ([p for p in plain.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = kind([{"params": weights, "weight_decay": float(reg.weight_decay)}, {"params": biases}], 0.05)
    for _ in range(5):
        optimizer.zero_grad()
        reg.loss(plain(x), y).backward()
        optimizer.step()
    run(reg, kind(reg.parameters(), 0.05), [(x, y)], 5, update=False)
    torch.testing.assert_close(reg.model.state_dict(), plain.state_dict())


def test_an_optimizer_that_decays_again_is_refused():
    reg, data = torchreg.Regularized(mlp(), nn.MSELoss(), torchreg.L2("0")), noisy_curve(50)
    with pytest.raises(torchreg.InputError, match=r"AdamW has weight_decay=0.01 on 0.weight.*weight_decay=0"):
        reg.update(data, optimizer=torch.optim.AdamW(reg.parameters()))
    assert reg.strength is None
    assert reg.update(data, optimizer=torch.optim.AdamW(reg.model[3].parameters())).strength > 0


def test_a_diverged_run_is_reported_and_keeps_its_strength():
    reg, data = torchreg.Regularized(mlp(), nn.MSELoss()), noisy_curve(50)
    strength = reg.update(data).strength
    reg.model[0].weight.data.fill_(torch.inf)
    with pytest.raises(torchreg.FitError, match="diverged"):
        reg.update(data)
    assert reg.strength == strength


def test_update_under_inference_mode_and_autocast():
    reg, data = torchreg.Regularized(mlp(), nn.MSELoss()), noisy_curve(50)
    expected = copy.deepcopy(reg).update(data).strength
    with torch.inference_mode(), torch.autocast("cpu"):
        assert reg.update(data).strength == expected
        reg.penalty()
    reg.penalty().backward()
    torch.testing.assert_close(reg.model[0].weight.grad, expected / 50 * reg.model[0].weight)


def test_weights_still_at_their_center_teach_nothing():
    model = mlp()
    reg = torchreg.Regularized(model, nn.MSELoss(), torchreg.L2(center=model))
    reg.update(noisy_curve(50))
    assert reg.strength is None


class Jittered:
    """Neither a DataLoader nor a Dataset, and shuffled."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ((self.x[rows] + torch.randn(50, 5), self.y[rows]) for rows in torch.randperm(300).split(50))


def test_augmentation_is_noticed_in_any_stream():
    def jittered(examples):
        x, y = default_collate(examples)
        return x + torch.randn_like(x), y

    data, reg = noisy_curve(300), torchreg.Regularized(mlp(), nn.MSELoss(), strength=3.0)
    loader = DataLoader(TensorDataset(*data), 50, collate_fn=jittered)
    reg.fit(loader, method="fixed")
    forms = Jittered(*data), loader, list(Jittered(*data))
    reg.updates += 26  # late calls read more rows
    stream, indexed, one_draw = (-copy.deepcopy(reg).update(form).terms.variance_reduction for form in forms)
    assert stream < 0.5 * one_draw
    assert 0.4 < stream / indexed < 2.5


def test_a_model_at_chance_gets_no_strength_to_speak_of_until_it_learns():
    reg, data = torchreg.Regularized(mlp(), nn.MSELoss()), noisy_curve(100)
    for _ in range(3):
        reg.update(data)
    assert 0 < reg.strength < 1e-4
    run(reg, torch.optim.Adam(reg.parameters(), 2e-2), [data] * 15, 2)
    assert reg.strength > 0.3
