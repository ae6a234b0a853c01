"""The likelihoods, losses with parameters of their own, and losses that couple the examples."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import flat, make
from likelihood_data import sample
from scipy import optimize, special, stats
from sklearn.linear_model import TweedieRegressor
from torch import nn
from torch.overrides import TorchFunctionMode

from torchreg import InputError, Regularized, Status, losses, stop_early
from torchreg.models import KernelMachine

STRENGTH = 20.0


def linear(loss, outputs=1, d=5, **options):
    return Regularized(nn.Linear(d, outputs), loss, **options).double()


def fixed(loss, data, outputs=1, **options):
    reg = linear(loss, outputs, strength=STRENGTH)
    return reg, reg.fit(data, method="fixed", **options)


def minimum(summed, start, penalised=5):
    """The penalised parameters come first."""
    return optimize.minimize(lambda w: summed(w) + STRENGTH * w[:penalised] @ w[:penalised] / 2, start, jac="3-point").x


def count_losses(w, x, y):
    theta, mean = np.exp(w[6]), np.exp(x @ w[:5] + w[5])
    return -stats.nbinom.logpmf(y, theta, theta / (theta + mean))


class OwnCounts(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_theta = nn.Parameter(torch.zeros(()))

    def forward(self, output, target):
        counts = torch.distributions.NegativeBinomial(self.log_theta.exp(), logits=output.squeeze() - self.log_theta)
        return -counts.log_prob(target).mean()


@pytest.mark.parametrize(("kind", "loss"), [("gamma", losses.Gamma()), ("tweedie", losses.Tweedie(1.3))])
def test_tweedie_is_scikit_learns(kind, loss):
    x, y = sample(kind)
    peer = TweedieRegressor(power=loss.power, alpha=STRENGTH / len(y), link="log", tol=1e-10).fit(x, y)
    np.testing.assert_allclose(flat(fixed(loss, (x, y))[0]), np.r_[peer.coef_, peer.intercept_], atol=1e-6)


@pytest.mark.parametrize("loss", [losses.NegativeBinomial, OwnCounts])
@pytest.mark.parametrize("path", [None, "general"])
def test_dispersion_is_trained_without_a_penalty(loss, path):
    x, y = sample("negative_binomial")
    reg, _ = fixed(loss(), (x, y), path=path)
    np.testing.assert_allclose(flat(reg), minimum(lambda w: count_losses(w, x, y).sum(), np.zeros(7)), atol=1e-5)


def test_the_score_counts_the_dispersion():
    x, y = sample("negative_binomial", 50)
    reg, result = fixed(losses.NegativeBinomial(), (x, y))
    real = []
    for row, kept in enumerate(~np.eye(50, dtype=bool)):
        w = minimum(lambda w, kept=kept: count_losses(w, x[kept], y[kept]).sum(), flat(reg).numpy())
        real.append(count_losses(w, x[row], y[row]))
    known = fixed(losses.NegativeBinomial(reg.loss.theta), (x, y))[1]
    assert abs(result.risk - np.mean(real)) < np.mean(real) - known.risk


def test_a_loss_that_selects_rows_by_a_mask_has_the_same_fit_and_score():
    class Masked(OwnCounts):
        def forward(self, output, target):
            values = torch.zeros_like(target)
            for rows in (target > 5, target <= 5):
                logits = output[rows, 0] - self.log_theta
                values[rows] = -torch.distributions.NegativeBinomial(self.log_theta.exp(), logits=logits).log_prob(
                    target[rows]
                )
            return values

    masked, plain = (fixed(loss(), sample("negative_binomial", 40))[1] for loss in (Masked, OwnCounts))
    assert (masked.risk, masked.training_loss) == pytest.approx((plain.risk, plain.training_loss))


def test_counts_without_extra_spread_give_the_poisson_fit():
    x, _ = sample("ridge")
    y = np.exp(1 + x[:, 0] / 2).round()
    ours, result = fixed(losses.NegativeBinomial(), (x, y))
    assert result.status is Status.CONVERGED
    torch.testing.assert_close(flat(ours.model), flat(fixed(nn.PoissonNLLLoss(), (x, y))[0]), rtol=0, atol=1e-3)


def test_loss_parameters_are_saved_and_undone_by_an_error():
    x, y = sample("negative_binomial")
    reg, fresh = fixed(OwnCounts(), (x, y))[0], linear(OwnCounts())
    fresh.load_state_dict(reg.state_dict())
    with pytest.raises(InputError, match="two groups"):
        reg.fit((x, 3 * y), groups=np.zeros(len(y)))
    assert 1 < reg.loss.log_theta == fresh.loss.log_theta
    fresh.load_state_dict({key: value for key, value in reg.state_dict().items() if not key.startswith("loss.")})


def test_a_kernel_machine_trains_the_loss():
    x, y = sample("negative_binomial", 60, 2)
    reg = Regularized(KernelMachine(width=3.0), losses.NegativeBinomial())
    reg.fit((x, y))
    assert 2 < reg.loss.theta < 12


def test_ordinal_is_the_proportional_odds_model():
    x, y = sample("ordinal")

    def chances(w):
        return np.diff(special.expit(np.r_[-np.inf, w[5:], np.inf] - (x @ w[:5])[:, None]))

    w = minimum(lambda w: -np.log(chances(w)[np.arange(len(y)), y].clip(1e-300)).sum(), np.r_[np.zeros(5), -1, 0, 1])
    reg, result = fixed(losses.Ordinal(4), (x, y))
    assert result.status is Status.CONVERGED
    np.testing.assert_allclose(reg.loss.log_probabilities(reg(torch.tensor(x))).exp().detach(), chances(w), atol=1e-5)


def test_gaussian_fits_mean_and_log_variance():
    x, y = sample("gaussian")
    w = minimum(
        lambda w: -stats.norm.logpdf(y, x @ w[:5] + w[10], np.exp((x @ w[5:10] + w[11]) / 2)).sum(), np.zeros(12), 10
    )
    np.testing.assert_allclose(flat(fixed(losses.Gaussian(unit=1), (x, y), 2)[0]), w, atol=1e-5)


def test_gaussian_does_not_depend_on_the_targets_units():
    x, y = map(torch.tensor, sample("gaussian"))
    moments = []
    for scale in (1, 1e4):
        reg = linear(losses.Gaussian(), 2)
        reg.fit((x, scale * y))
        moments.append(torch.cat(reg.loss.moments(reg(x))) / scale)
    torch.testing.assert_close(*moments, rtol=0, atol=1e-2)


# coxph(Surv(time, event) ~ ridge(x, theta=20, scale=FALSE)) of R's survival 3.5.3, without and with weights
COX = {
    ("efron", False): [0.5502777, -0.2950504, -0.0790971, -0.0343999, 0.1667285],
    ("efron", True): [0.5454725, -0.2880933, -0.1133393, -0.0672132, 0.1417147],
    ("breslow", False): [0.5111872, -0.2706886, -0.0755715, -0.0315093, 0.1523605],
    ("breslow", True): [0.5045570, -0.2616848, -0.1035847, -0.0628643, 0.1293468],
}


def own_cox(output, target):
    at_risk = target[:, 0] >= target[:, :1]
    return (target[:, 1] * (output.T.where(at_risk, -torch.inf).logsumexp(1) - output[:, 0])).mean()


@pytest.mark.parametrize(("ties", "weighted"), COX)
def test_cox_is_survivals(ties, weighted):
    x, y = sample("cox")
    weights = np.arange(120) % 3 + 1 if weighted else None
    reg, _ = fixed(losses.Cox(ties), (x, (y[:, 0], y[:, 1] > 0)), sample_weight=weights)
    np.testing.assert_allclose(flat(reg)[:5], COX[ties, weighted], atol=2e-6)
    assert losses.Cox(reduction="sum")(torch.tensor(x[:, 0]), torch.tensor(y)) == pytest.approx(307.614376331)


def test_a_function_that_couples_rows_is_scored_as_the_built_in_one():
    x, y = sample("cox")
    order = y[:, 1].argsort(kind="stable")  # the first rows hold no event, and so do not show the coupling
    (reg, ours), built_in = fixed(own_cox, (x[order], y[order])), fixed(losses.Cox("breslow"), (x[order], y[order]))[1]
    np.testing.assert_allclose(flat(reg)[:5], COX["breslow", False], atol=2e-6)
    assert "fold" in ours.score
    assert ours.risk == pytest.approx(built_in.risk, rel=1e-3)
    assert 0.5 < ours.risk_error / built_in.risk_error < 2


def test_cox_is_tuned_alike_wherever_the_features_lie():
    x, y = sample("cox", 100, 30)
    near, far = (Regularized(nn.Linear(30, 1, bias=False).double(), losses.Cox()).fit((x + at, y)) for at in (0, 3))
    assert near.risk > near.training_loss
    assert far.risk == pytest.approx(near.risk, rel=2e-3)


def test_methods_that_take_examples_one_by_one_refuse_a_coupled_loss():
    with pytest.raises(InputError, match="couples"):
        linear(losses.Cox()).fit(sample("cox"), method="plugin")
    with pytest.raises(InputError, match="couples"):
        stop_early(nn.Linear(5, 1), own_cox, sample("cox"))
    with pytest.raises(InputError, match="sample_weight"):
        linear(own_cox).fit(sample("cox"), sample_weight=np.arange(120))


@pytest.mark.parametrize(
    ("kind", "loss", "value"),
    [
        ("gamma", losses.Gamma(), 0),
        ("tweedie", losses.Tweedie(), -1),
        ("negative_binomial", losses.NegativeBinomial(), -1),
        ("ordinal", losses.Ordinal(4), 4),
        ("cox", losses.Cox(), (-1, 1)),
        ("cox", losses.Cox(), (1, 2)),
    ],
)
def test_a_bad_target_is_named_by_its_row(kind, loss, value):
    x, y = sample(kind)
    y[37] = value
    with pytest.raises(InputError, match=r"row 37 .* out of range"):
        linear(loss).fit((x, y))


@pytest.mark.parametrize(
    ("loss", "targets", "message"),
    [
        (losses.Cox(), np.c_[1:121, np.zeros(120)], "no events"),
        (losses.Cox(), np.arange(120), "time and the event"),
        (losses.Tweedie(), np.zeros(120), "Every target is zero"),
        (losses.Ordinal(3), np.ones(120), "only one level"),
        (losses.Gaussian(), np.arange(120), "two outputs"),
    ],
)
def test_targets_that_cannot_be_fitted(loss, targets, message):
    with pytest.raises(InputError, match=message):
        linear(loss).fit((sample("ridge")[0], targets))


@pytest.mark.parametrize(
    ("kind", "ours", "twin"),
    [
        ("ridge", losses.Square(), nn.MSELoss()),
        ("logistic", losses.Logistic(), nn.BCEWithLogitsLoss()),
    ],
)
def test_twins_of_torch_losses_give_the_same_search(kind, ours, twin):
    assert linear(ours).fit(make(kind)).curve == linear(twin).fit(make(kind)).curve


class Focal(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction

    def forward(self, output, target):
        plain = F.cross_entropy(output, target, reduction="none")
        values = (1 - (-plain).exp()) ** 2 * plain
        return values if self.reduction == "none" else getattr(values, self.reduction)()


def focal(output, target):
    return Focal("none")(output, target)


@pytest.mark.parametrize(
    "loss", [Focal("mean"), Focal("sum"), Focal("none"), lambda *a: focal(*a).mean(), lambda *a: focal(*a).sum()]
)
def test_any_reduction_gives_the_same_fit_and_score(loss):
    (reg, result), (expected, per_example) = (fixed(each, make("softmax"), 3) for each in (loss, focal))
    torch.testing.assert_close(reg.model.weight, expected.model.weight)
    assert result.risk == pytest.approx(per_example.risk)


def test_a_loss_without_a_second_derivative_is_named():
    with pytest.raises(InputError, match="second derivative"):
        fixed(lambda f, y: F.multi_margin_loss(f, y, p=2), make("softmax"), 3)


def test_a_mean_over_broadcast_targets_is_not_taken_for_coupling():
    risks = [fixed(loss, make("ridge"))[1].risk for loss in (lambda f, y: (f - y).square().mean(), nn.MSELoss())]
    assert risks[0] == pytest.approx(risks[1])


def test_the_eps_of_a_poisson_loss_counts():
    class Rate(nn.Linear):
        def forward(self, x):
            return super().forward(x).exp()

    x, y = make("poisson")
    reg = Regularized(Rate(5, 1).double(), nn.PoissonNLLLoss(log_input=False, eps=0.5), strength=STRENGTH)
    assert reg.fit((x, y), method="fixed").training_loss == pytest.approx(reg.loss(reg(x)[:, 0], y).item())


class Kernels(TorchFunctionMode):
    """Fails where CUDA would end the process."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.binary_cross_entropy and not ((args[0] >= 0) & (args[0] <= 1)).all():
            pytest.fail("a probability out of range reached the kernel")
        if func in (F.cross_entropy, torch.Tensor.gather) and args[-1].max() >= args[0].shape[1]:
            pytest.fail("a label out of range reached the kernel")
        return func(*args, **(kwargs or {}))


def test_a_function_of_probabilities_stays_in_its_domain():
    model, data = nn.Sequential(nn.Linear(5, 1), nn.Sigmoid()).double(), make("logistic", 30, signal=6)
    with Kernels():
        ours = Regularized(copy.deepcopy(model), lambda p, y: F.binary_cross_entropy(p, y, reduction="none")).fit(data)
        Regularized(model, lambda p, y: F.binary_cross_entropy(0.99 * p, y), strength=0.01).fit(data, method="fixed")
        with pytest.raises(InputError, match="needs probabilities"):
            linear(lambda p, y: F.binary_cross_entropy(p, y)).fit((100 * data[0], data[1]))
    assert ours.path == "affine"
    assert ours.risk == pytest.approx(linear(nn.BCEWithLogitsLoss()).fit(data).risk, rel=1e-2)


@pytest.mark.parametrize(
    "loss",
    [
        focal,
        lambda f, y: -f.log_softmax(1).gather(1, y[:, None]),
        lambda f, y: -f.log_softmax(1)[torch.arange(len(y)), y],
    ],
)
def test_labels_are_checked_before_a_function_reads_them(loss):
    x, y = make("softmax")
    with Kernels(), pytest.raises(InputError, match=r"row 37 .* out of range"):
        linear(loss, 3).fit((x, y.index_fill(0, torch.tensor(37), 3)))


def test_a_narrow_rounded_corner_is_smooth_and_a_sharp_one_is_not():
    x, y = make("ridge")
    targets = 50 + torch.stack([y, -y, 2 * y], 1)
    assert fixed(lambda f, y: F.huber_loss(f, y, reduction="none", delta=0.01), (x, targets), 3)[1].training_loss < 0.1
    with pytest.raises(InputError, match="no curvature"):
        fixed(lambda f, y: ((f - y).abs() - 0.1).relu(), (x, targets), 3)


def test_a_learned_variance_does_not_collapse_on_wide_data():
    torch.manual_seed(0)
    x = torch.randn(2050, 100, dtype=torch.float64)
    y = x[:, 0] + 0.5 * torch.randn(2050)
    reg = linear(losses.Gaussian(), 2, 100)
    result = reg.fit((x[:50], y[:50]))
    blind = -stats.norm(y[:50].mean(), y[:50].std()).logpdf(y[50:]).mean()
    test = reg.loss(reg(x[50:]), y[50:]).mean().item()
    assert test < blind + 0.05 and abs(result.risk - test) < 3 * result.risk_error
