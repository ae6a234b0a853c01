import numpy as np
import pytest
import torch
from helpers import LOSSES, objective_gradient, wrap
from torch import nn
from torch.overrides import TorchFunctionMode

from torchreg import InputError, Regularized, TaskAffinity
from torchreg.models import MultiTaskLinear


def clustered(kind, tasks, d, n):
    """Even and odd tasks form two clusters. Task sizes are very unequal."""
    weights = (torch.randn(2, d)[torch.arange(tasks) % 2] + 0.1 * torch.randn(tasks, d)).double() * 2 / d**0.5
    task = torch.multinomial(torch.linspace(0.1, 1, tasks), n, replacement=True)
    x = torch.randn(n, d).double()
    f = (x * weights[task]).sum(1)
    return x, task, f + torch.randn(n) if kind == "ridge" else torch.bernoulli(f.sigmoid())


def multi_task(kind, tasks, d, **options):
    return Regularized(MultiTaskLinear(d, tasks).double(), LOSSES[kind](), TaskAffinity(), **options)


@pytest.mark.parametrize("kind", ["ridge", "logistic"])
@pytest.mark.parametrize(("tasks", "d"), [(8, 20), (40, 8)], ids=["few tasks", "more tasks than features"])
def test_it_finds_clusters_and_beats_pooled_and_separate_models(kind, tasks, d):
    n = 50 * tasks
    x, task, y = clustered(kind, tasks, d, n + 4000)
    reg = multi_task(kind, tasks, d)
    result = reg.fit((x[:n], task[:n], y[:n]))
    assert objective_gradient(reg, x[:n], task[:n], y[:n]) < 1e-4
    assert result.strength.shape == (tasks, tasks)
    assert torch.linalg.eigvalsh(result.strength).min() > 0
    assert result.strength[-1, -3] < result.strength[-1, -2]

    pooled, separate = wrap(kind, d), Regularized(MultiTaskLinear(d, tasks).double(), LOSSES[kind]())
    pooled.fit((x[:n], y[:n]))
    separate.fit((x[:n], task[:n], y[:n]))
    loss = reg.loss(reg(x[n:], task[n:]), y[n:])
    assert loss < 0.97 * min(reg.loss(pooled(x[n:])[:, 0], y[n:]), reg.loss(separate(x[n:], task[n:]), y[n:]))


def test_a_given_matrix_matches_the_kronecker_closed_form():
    x, y = torch.randn(30, 4).double(), torch.randn(30, 3).double()
    root = torch.randn(3, 3).double()
    reg = Regularized(MultiTaskLinear(4, 3, bias=False).double(), nn.MSELoss(), TaskAffinity(), root @ root.T)
    reg.fit((x, y), method="fixed")
    system = np.kron(np.eye(3), 2 / 3 * x.T @ x) + np.kron(root @ root.T, np.eye(4))
    np.testing.assert_allclose(
        reg.model.weight.detach().flatten(), np.linalg.solve(system, 2 / 3 * (y.T @ x).flatten())
    )


@pytest.mark.parametrize("tasks", [4, 60])
def test_a_shared_design_pools_alike_outputs(tasks):
    x, weights = torch.randn(2050, 25).double(), torch.randn(25, 1).double() / 5
    y = x @ weights + torch.randn(2050, tasks)
    losses = []
    for options in ({"regularizer": TaskAffinity()}, {}):
        reg = Regularized(nn.Linear(25, tasks).double(), nn.MSELoss(), **options)
        reg.fit((x[:50], y[:50]))
        losses.append(reg.loss(reg(x[50:]), y[50:]))
    assert losses[0] < 0.85 * losses[1]


def test_tasks_with_one_class_one_example_or_none_borrow_from_the_rest():
    x, task, y = clustered("logistic", 4, 5, 300)
    task[:3], y[:3] = torch.tensor([4, 5, 5]), 1
    reg = multi_task("logistic", 7, 5)
    reg.fit((x, task, y))
    assert reg.model.bias.abs().max() < 3
    assert reg.model.bias[6].item() == pytest.approx(reg.model.bias.mean().item(), abs=1e-6)


def test_a_task_head_inside_a_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(6, 6).requires_grad_(False), MultiTaskLinear(6, 4)

        def forward(self, x, task):
            return self.head(self.body(x).tanh(), task=task)

    x, task, y = clustered("ridge", 4, 6, 200)
    net = Net().double()
    result = Regularized(net, nn.MSELoss(), TaskAffinity()).fit(((x, task.int()), y))
    assert result.penalised == ("head.weight", "head.bias")
    assert result.risk == pytest.approx(multi_task("ridge", 4, 6).fit((net.body(x).tanh(), task, y)).risk, rel=1e-8)


def test_one_task_is_plain_ridge():
    x, task, y = clustered("ridge", 1, 5, 60)
    assert multi_task("ridge", 1, 5).fit((x, task, y)).risk == pytest.approx(wrap("ridge").fit((x, y)).risk, rel=1e-6)


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_bad_task_id_never_reaches_a_kernel(bad, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *given: pytest.fail("the id was used"))
    model, x, task = MultiTaskLinear(3, 4), torch.randn(2, 3), torch.tensor([0, bad])
    for call in (model, torch.vmap(lambda row, own: model(row[None], own))):
        with pytest.raises(InputError, match="from 0 to 3"):
            call(x, task)


def test_the_penalty_is_right_under_autocast():
    x, task, y = clustered("ridge", 8, 6, 400)
    reg = Regularized(MultiTaskLinear(6, 8), nn.MSELoss(), TaskAffinity())
    named = reg.fit((x, task, y)).strength_by_name
    weight, bias = reg.model.weight.detach().double(), reg.model.bias.detach().double()
    expected = (weight.T @ named["tasks"].double() @ weight).trace() + named["intercepts"] * 7 * bias.var()
    with torch.autocast("cpu", torch.bfloat16):
        assert reg.penalty().item() == pytest.approx(expected.item() / 2 / 400, rel=1e-4)


def test_many_tasks_make_their_matrix_only_for_the_result_and_the_saved_state():
    class Counter(TorchFunctionMode):
        made = set()  # noqa: RUF012
        kept = []  # noqa: RUF012 - so that no address is used again

        def __torch_function__(self, function, types, args=(), kwargs=None):
            made = function(*args, **kwargs or {})
            if isinstance(made, torch.Tensor) and made.is_floating_point() and made.numel() >= 600**2:
                self.kept.append(made)
                self.made.add(made.untyped_storage().data_ptr())
            return made

    x, task, y = clustered("ridge", 600, 3, 6000)
    reg = multi_task("ridge", 600, 3)
    with Counter():
        result = reg.fit((x, task, y))
    assert len(Counter.made) <= 4
    assert {step.strength.shape for step in result.history} == {(600,)}
    assert result.strength.equal(reg.strength)
    assert objective_gradient(reg, x, task, y) < 1e-4
