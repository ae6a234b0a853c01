"""Derivatives through awkward layers, against finite differences of the untouched model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import ALL, PLAIN_AUTOGRAD_ONLY, UNDER_TORCH_FUNC, Wrapped, around, build
from torch import nn
from torch.func import grad

import torchreg
from torchreg.batch import Batch
from torchreg.networks.gram import Gradients
from torchreg.problem.general import GeneralMap
from torchreg.wrapped.layout import Layout


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def outputs_at(model, theta, x):
    moved = copy.deepcopy(model)
    nn.utils.vector_to_parameters(theta, trained(moved))
    return moved(x).detach()


@pytest.mark.parametrize("name", UNDER_TORCH_FUNC)
def test_three_orders_match_finite_differences(name):
    model, x = build(name, 6)
    layout, before = Layout(model), dict(model.named_parameters())
    theta = layout.read()
    direction = F.normalize(torch.randn_like(theta), dim=0)
    if name == "padded embedding":
        direction[:2] = 0  # training never moves the padding row
    general = GeneralMap(layout, Batch((x,), {}, None))

    def along(step):
        return general.outputs(theta + step * direction).sum()

    step = 3e-4
    far_below, below, here, above, far_above = (
        float(outputs_at(model, theta + k * step * direction, x).sum()) for k in range(-2, 3)
    )
    zero = torch.zeros((), dtype=torch.float64)
    first = (above - below) / (2 * step)
    second = (above - 2 * here + below) / step**2
    third = (far_above - 2 * above + 2 * below - far_below) / (2 * step**3)
    assert float(along(zero)) == pytest.approx(here, abs=1e-10)
    assert float(general.design(theta).apply(direction).sum()) == pytest.approx(first, rel=1e-3, abs=1e-6)
    bend = general.model_curvature(theta, torch.ones(6, 1, dtype=torch.float64))
    assert float(direction @ bend @ direction) == pytest.approx(second, rel=1e-3, abs=1e-6)
    assert float(grad(grad(grad(along)))(zero)) == pytest.approx(third, rel=5e-3, abs=1e-5)
    assert all(parameter is before[name] for name, parameter in model.named_parameters())


def gradients_one_by_one(model, x):
    rows = [torch.autograd.grad(model(x[[row, row]])[0].sum(), trained(model)) for row in range(len(x))]
    return torch.stack([torch.cat([part.to_dense().flatten() for part in row]) for row in rows])


def products(model, x, chunk):
    layout = Layout(model)
    units = dict.fromkeys(layout.trained, torch.tensor(0.5**0.5, dtype=torch.float64))
    batches = list(Batch((x,), {}, None).split(chunk))
    directions = [torch.ones(batch.size, 1, dtype=torch.float64) for batch in batches]
    with torch.no_grad():
        return Gradients(layout, batches, directions, 2**24).products(layout.trained, units)


@pytest.mark.parametrize("name", ALL)
def test_gram_matrix_matches_a_loop_over_examples(name):
    model, x = build(name, 7)
    jacobian = gradients_one_by_one(model, x)
    gram, along = products(model, x, chunk=3)
    torch.testing.assert_close(gram, jacobian @ jacobian.T / 2)
    torch.testing.assert_close(along, jacobian @ nn.utils.parameters_to_vector(trained(model)).detach())


def test_sketch_of_many_parameters_keeps_the_gram_matrix():
    model = around(nn.Sequential(nn.Conv1d(40, 400, 2), nn.Tanh(), nn.Conv1d(400, 4, 1)), 8).double()
    x = torch.randn(8, 40, 3, dtype=torch.float64)
    jacobian = gradients_one_by_one(model, x)
    exact = jacobian @ jacobian.T / 2
    error = (products(model, x, chunk=8).gram - exact).norm() / exact.norm()
    assert 1e-6 < error < 0.05


torch.manual_seed(0)  # a head whose one weight is drawn near zero would hide the fault
REFUSED = {
    "no running statistics": around(nn.BatchNorm1d(3, track_running_stats=False), 3),
    "random even in eval": around(Wrapped(nn.Linear(3, 9), lambda f, x: F.dropout(f(x)), 9), 1),
    "mixes the examples": around(Wrapped(nn.Linear(3, 3), lambda f, x: f(x) - f(x).mean(0), 3), 1),
    "Python number": around(Wrapped(nn.Linear(3, 3), lambda f, x: f(x) * f.bias[0].item(), 3), 1),
}


@pytest.mark.parametrize("cause", REFUSED)
@pytest.mark.parametrize("call", ["fit", "update"])
def test_layers_without_a_right_answer_are_refused_by_name(cause, call):
    reg = torchreg.Regularized(REFUSED[cause], nn.MSELoss())
    with pytest.raises(torchreg.InputError, match=f"Layer 'layer' .*{cause}"):
        getattr(reg, call)((torch.randn(20, 3), torch.randn(20)))


def test_renormalised_embedding_is_refused():
    reg = torchreg.Regularized(around(nn.Embedding(5, 2, max_norm=1.0), 8), nn.MSELoss())
    with pytest.raises(torchreg.InputError, match=r"'layer' \(Embedding\) uses max_norm"):
        reg.fit((torch.randint(5, (20, 4)), torch.randn(20)))


def test_a_number_read_only_for_logging_is_accepted():
    log = []
    model = Wrapped(nn.Linear(3, 3), lambda f, x: log.append(f.bias[0].item()) or f(x), 3)
    assert torchreg.Regularized(model, nn.MSELoss()).update((torch.randn(20, 3), torch.randn(20))).strength > 0


@pytest.mark.parametrize("name", PLAIN_AUTOGRAD_ONLY)
def test_what_torch_func_cannot_enter_is_trained_or_refused(name):
    model, x = build(name, 40)
    reg, data = torchreg.Regularized(model, nn.MSELoss()), (x, x[:, 0, 0] + torch.randn(40))
    with pytest.raises(torchreg.InputError, match="checkpointing"):
        reg.fit(data, method="plugin")
    assert reg.fit(data).path == "network"


def test_compiled_modules_stay_compiled():
    compiled_calls = []

    def backend(graph, _):
        return lambda *inputs: compiled_calls.append(1) or graph(*inputs)

    inner = torch.compile(nn.Conv1d(4, 2, 1), backend=backend, fullgraph=True)
    reg = torchreg.Regularized(torch.compile(around(inner, 6), backend=backend), nn.MSELoss())
    x = torch.randn(20, 4, 3)
    assert reg.update((x, torch.randn(20))).strength > 0
    compiled_calls.clear()
    reg(x)
    assert compiled_calls
