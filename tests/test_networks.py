"""`fit` on networks, with torchreg's training and with the user's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import Wrapped, build, mlp, noisy_curve
from helpers import flat
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import torchreg
from torchreg import Status

TRAIN, TEST = noisy_curve(150), noisy_curve(2000, seed=1)
NOISE = 0.25  # the lowest possible test loss; predicting the mean gives 1.6


def loss_on_test(reg):
    return F.mse_loss(reg.eval()(TEST[0]), TEST[1]).item()


def adam(data, steps=200):
    def train(reg, fraction):
        optimizer = torch.optim.Adam(reg.parameters(), 2e-2)
        for _ in range(round(fraction * steps)):
            optimizer.zero_grad()
            (reg.loss(reg(data[0]), data[1]) + reg.penalty()).backward()
            optimizer.step()

    return train


@pytest.mark.parametrize("trainer", [None, adam(TRAIN)])
def test_more_parameters_than_examples(trainer):
    reg = torchreg.Regularized(mlp(width=100), nn.MSELoss())
    unpenalised = copy.deepcopy(reg)
    adam(TRAIN)(unpenalised, 1.0)
    result = reg.fit(TRAIN, trainer=trainer)
    assert (result.path, result.status, result.n) == ("network", Status.CONVERGED, 150)
    assert result.strength == reg.strength == result.history[-1].strength
    assert reg.training
    assert loss_on_test(reg) < min(1.6 * NOISE, 0.85 * loss_on_test(unpenalised))
    assert result.training_loss == pytest.approx(F.mse_loss(reg(TRAIN[0]), TRAIN[1]).item(), rel=1e-4)
    assert result.risk == pytest.approx(loss_on_test(reg), rel=0.35)


def test_the_result_is_one_plain_run_at_the_learned_strength():
    model, fractions = mlp(), []
    learned = torchreg.Regularized(copy.deepcopy(model), nn.MSELoss())
    result = learned.fit(TRAIN, trainer=lambda reg, part: (fractions.append(part), adam(TRAIN)(reg, part)))
    fixed = torchreg.Regularized(model, nn.MSELoss(), strength=result.strength)
    assert fixed.fit(TRAIN, method="fixed", trainer=adam(TRAIN)).strength == result.strength
    torch.testing.assert_close(flat(fixed), flat(learned))
    assert sum(fractions) < 2


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_training_loss_of_a_normalised_network_rises_with_the_strength(norm):
    model = mlp(between=lambda: norm(24))
    regs = [torchreg.Regularized(copy.deepcopy(model), nn.MSELoss(), strength=value) for value in (0.1, 5, 50)]
    weak, middle, strong = (reg.fit(TRAIN, method="fixed", trainer=adam(TRAIN, 150)).training_loss for reg in regs)
    assert 1.1 * weak < middle < strong / 1.2


@pytest.mark.parametrize(
    "regularizer",
    [
        torchreg.L2(per="layer"),
        {"first": torchreg.L2("0"), "last": lambda parameters: (parameters["3.weight"].square() + 0.1).sqrt().sum()},
        torchreg.L2(center={"0.weight": torch.full((24, 5), 0.1), "3.weight": torch.zeros(1, 24)}),
    ],
)
def test_other_regularizers(regularizer):
    reg = torchreg.Regularized(mlp(), nn.MSELoss(), regularizer)
    result = reg.fit(TRAIN)
    assert result.status is Status.CONVERGED
    assert len(result.strength.unique()) == result.strength.numel()
    assert loss_on_test(reg) < 1.7 * NOISE


def test_useless_features_get_more_strength():
    reg = torchreg.Regularized(mlp(), nn.MSELoss(), {"in": torchreg.L2("0", per="feature"), "out": torchreg.L2("3")})
    strengths = reg.fit(TRAIN).strength_by_name["in"]
    assert strengths[2:].min() > 1.3 * strengths[:2].max()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*TRAIN, strict=True)


class Jittering(TensorDataset):
    def __getitem__(self, row):
        x, *others = super().__getitem__(row)
        return x + 0.01 * torch.randn_like(x), *others


def jittered(examples):
    x, y = default_collate(examples)
    return x + 0.1 * torch.randn_like(x), y


@pytest.mark.parametrize(
    "loader", [DataLoader(Stream(), 50), DataLoader(TensorDataset(*TRAIN), 50, shuffle=True, collate_fn=jittered)]
)
def test_streaming_and_augmenting_loaders(loader):
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    assert reg.fit(loader).n == 150
    assert loss_on_test(reg) < 1.7 * NOISE


def test_a_tight_memory_limit_shrinks_the_sample_instead_of_refusing():
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    result = reg.fit(TRAIN, memory_limit=50_000)
    assert result.status is Status.CONVERGED
    assert loss_on_test(reg) < 2 * NOISE


def test_token_outputs_of_varying_length_with_ignored_labels():
    def batch(length):
        tokens = torch.randint(5, (30, length))
        labels = torch.where(torch.rand(30, length) < 0.8, tokens % 3, torch.randint(3, (30, length)))
        return {"input": tokens}, labels.index_fill(1, torch.tensor([0]), -100)

    model = nn.Sequential(nn.Embedding(5, 8), nn.Tanh(), nn.Linear(8, 3))
    model.register_forward_hook(lambda _, __, logits: logits.transpose(1, 2))
    reg = torchreg.Regularized(model, nn.CrossEntropyLoss())
    reg.fit([batch(length) for length in (14, 14, 6)])
    assert reg(torch.arange(5)[None]).argmax(1).tolist() == [[0, 1, 2, 0, 1]]


def test_examples_of_zero_weight_do_not_count():
    x, y = torch.cat([TRAIN[0]] * 2), torch.cat([TRAIN[1], -TRAIN[1]])
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    reg.fit((x, y), sample_weight=torch.arange(300) < 150)
    assert loss_on_test(reg) < 1.8 * NOISE


@pytest.mark.parametrize("name", ["encoder", "lstm", "sparse embedding", "batch norm"])
def test_float32_architectures_learn(name):
    model, x = build(name, 100)
    y = x.flatten(1)[:, 0].float() + 0.3 * torch.randn(100)
    result = torchreg.Regularized(model.float(), nn.MSELoss()).fit((x, y))
    assert result.training_loss < 0.5 * y.var()
    assert all(parameter.dtype == torch.float32 and parameter.grad is None for parameter in model.parameters())


def test_small_smooth_models_keep_their_exact_fit():
    smooth = Wrapped(nn.Linear(5, 3), lambda layer, x: layer(x), 3)
    assert torchreg.Regularized(smooth, nn.MSELoss()).fit(TRAIN).path == "general"


def test_targets_far_from_zero():
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    reg.fit((TRAIN[0], TRAIN[1] + 1000))
    assert F.mse_loss(reg(TEST[0]), TEST[1] + 1000) < 1.6 * NOISE


@pytest.mark.parametrize("loss", [nn.HuberLoss(delta=0.05), torchreg.losses.SmoothAbsolute()])
def test_losses_that_are_straight_for_most_examples(loss):
    reg = torchreg.Regularized(mlp(), loss)
    assert reg.fit(TRAIN).status is Status.CONVERGED
    assert loss_on_test(reg) < 1.7 * NOISE


def test_a_model_that_squeezes_its_output():
    plain = mlp(between=lambda: nn.LayerNorm(24), outputs=2)
    squeezing = copy.deepcopy(plain)
    squeezing.register_forward_hook(lambda _, __, output: output.squeeze())
    data = TRAIN[0], (TRAIN[1][:, 0] > 1).long()
    first, second = (torchreg.Regularized(model, nn.CrossEntropyLoss()).update(data) for model in (plain, squeezing))
    torch.testing.assert_close(first.strength, second.strength)


def test_sparse_inputs_give_the_dense_result():
    model = mlp(dtype=torch.float64)
    regs = [torchreg.Regularized(copy.deepcopy(model), nn.MSELoss()) for _ in range(2)]
    dense, sparse = (reg.fit((x, TRAIN[1])) for reg, x in zip(regs, (TRAIN[0], TRAIN[0].to_sparse()), strict=True))
    torch.testing.assert_close(sparse.strength, dense.strength)


def test_probabilities_give_the_strength_of_their_logits():
    model, data = mlp(), (TRAIN[0], TRAIN[1] > 1)
    on_logits = torchreg.Regularized(model, nn.BCEWithLogitsLoss()).update(data)
    on_chances = torchreg.Regularized(nn.Sequential(model, nn.Sigmoid()), nn.BCELoss()).update(data)
    torch.testing.assert_close(on_chances.strength, on_logits.strength, rtol=1e-3, atol=0)


def test_separate_inputs_and_targets_are_refused():
    with pytest.raises(torchreg.InputError, match="Pass a tuple"):
        torchreg.Regularized(mlp(), nn.MSELoss()).fit(*TRAIN)


def test_pure_noise_is_not_fitted():
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    reg.fit((TRAIN[0], torch.randn(150)))
    assert reg(TEST[0]).std() < 0.3


def test_the_risk_on_pure_noise_with_many_features_is_the_test_loss():
    x, y = torch.randn(3300, 300), torch.randint(2, (3300, 1)).float()
    reg = torchreg.Regularized(mlp(300, width=64), nn.BCEWithLogitsLoss())
    result = reg.fit((x[:300], y[:300]))
    test = reg.loss(reg(x[300:]), y[300:]).item()
    assert test < 0.78  # a coin has 0.693
    assert result.risk == pytest.approx(test, rel=0.2)


@pytest.mark.parametrize("form", [lambda *parts: parts, lambda *parts: DataLoader(Jittering(*parts), 50, shuffle=True)])
def test_groups_are_held_back_together(form):
    """Each example comes five times, so single rows that are held back have been seen."""
    x, y = (part.repeat_interleave(5, 0) for part in noisy_curve(60, noise=1.0))
    test = noisy_curve(2000, noise=1.0, seed=1)
    reg = torchreg.Regularized(mlp(), nn.MSELoss())
    by_rows = copy.deepcopy(reg)
    assert copy.deepcopy(reg).fit((x, y)).risk > 0.8  # exact copies are known without groups; the noise alone is 1
    x = x + 0.01 * torch.randn_like(x)
    by_rows.fit((x, y))
    result = reg.fit(form(x, y, torch.arange(300) // 5), groups=2)
    loss = F.mse_loss(reg(test[0]), test[1]).item()
    assert loss < 0.85 * F.mse_loss(by_rows(test[0]), test[1])
    assert result.risk > 0.5 * loss


def test_a_model_is_not_held_on_the_plateau_before_it_learns():
    x = 6 * torch.rand(1300, 2) - 3
    y = 2 * (2 * x[:, :1]).sin() * x[:, 1:].cos()
    model = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 1))
    torchreg.Regularized(model, nn.MSELoss()).fit((x[:300] / 2, y[:300]), path="network")
    assert F.mse_loss(model(x[300:] / 2), y[300:]) < 0.2  # the plateau is at 0.85


def test_the_parameters_of_a_loss_are_trained_too():
    rates = (1 + TRAIN[0][:, :1].abs() / 2).exp()
    reg = torchreg.Regularized(mlp(), torchreg.losses.NegativeBinomial())
    reg.fit((TRAIN[0], torch.poisson(rates)))
    assert reg.loss.theta > 2  # it starts at 1, and Poisson counts have infinity


def test_half_precision_gives_the_float32_result():
    start = mlp()
    regs = [torchreg.Regularized(model, nn.MSELoss()) for model in (start, copy.deepcopy(start).half())]
    for reg in regs:
        reg.fit(TRAIN)
    assert loss_on_test(regs[1].float()) == pytest.approx(loss_on_test(regs[0]), rel=0.15)


def test_a_frozen_recurrent_layer_is_in_train_mode_for_the_backward_pass():
    """cuDNN has no other."""
    frozen, modes = nn.GRU(5, 4, batch_first=True).requires_grad_(False), []
    model = nn.Sequential(nn.Linear(5, 5), nn.ReLU(), Wrapped(frozen, lambda layer, x: layer(x[:, None])[0], 4))
    frozen.register_forward_hook(lambda layer, *_: modes.append((layer.training, model.training)))
    torchreg.Regularized(model, nn.MSELoss()).fit(TRAIN)
    assert (True, True) in modes
    assert (False, True) not in modes


def test_training_that_is_cut_off_does_not_report_success(monkeypatch):
    monkeypatch.setattr("torchreg.networks.methods.MOST_EPOCHS", 2)
    assert torchreg.Regularized(mlp(), nn.MSELoss()).fit(TRAIN).status is Status.NOT_CONVERGED


def diverging(reg, fraction):
    reg.model[0].weight.data += torch.nan * reg.penalty().detach()


def interrupted(reg, fraction):
    adam(TRAIN)(reg, fraction)
    if reg.strength is not None:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trainer": interrupted}, KeyboardInterrupt, None),
        ({"trainer": lambda reg, fraction: reg.penalty()}, torchreg.FitError, "left every weight"),
        ({"trainer": diverging}, torchreg.FitError, "diverged"),
        ({"trainer": adam(TRAIN), "method": "plugin"}, torchreg.InputError, "exact fits"),
        ({"trainer": "adam"}, torchreg.InputError, "must be a function"),
        ({"groups": torch.arange(150) // 3, "trainer": adam(TRAIN)}, torchreg.InputError, "groups="),
    ],
)
def test_a_failed_fit_leaves_the_model_as_it_was(options, error, message):
    reg = torchreg.Regularized(mlp(between=lambda: nn.BatchNorm1d(24)), nn.MSELoss())
    before = copy.deepcopy(reg.state_dict())
    with pytest.raises(error, match=message):
        reg.fit(TRAIN, **options)
    torch.testing.assert_close(reg.state_dict(), before, equal_nan=True, rtol=0, atol=0)
    assert reg.training


def test_a_trainer_that_forgets_the_penalty_is_refused():
    def forgetful(reg, fraction):
        reg.loss(reg(TRAIN[0]), TRAIN[1]).backward()
        torch.optim.SGD(reg.parameters(), 0.01).step()

    with pytest.raises(torchreg.InputError, match=r"reg.penalty\(\)"):
        torchreg.Regularized(mlp(), nn.MSELoss()).fit(TRAIN, trainer=forgetful)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_tensors_stay_on_the_models_device(device):
    model = mlp(between=lambda: nn.LayerNorm(24)).to(device)
    reg = torchreg.Regularized(model, nn.MSELoss(), torchreg.L2(per="layer"))
    with torch.device("meta"):  # where a tensor made without device= would land
        result = reg.fit(TRAIN)
    assert result.strength.device.type == device
    assert result.training_loss < 1.5 * NOISE
