"""Bad input raises an error that names the cause, and loses nothing."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import flat, make, wrap
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchreg import L2, MemoryLimitError, Regularized, Status, TaskAffinity, TorchregError
from torchreg.models import MultiTaskLinear

X, Y = make("logistic")


def spoiled(tensor, value, row=37):
    tensor = tensor.clone()
    tensor[row] = value
    return tensor


BAD_DATA = {
    "nan input": ((spoiled(X, np.nan), Y), "NaN in row 37 of the inputs"),
    "infinite target": ((X, spoiled(Y, np.inf)), "infinity in row 37 of the targets"),
    "nan in a loader": (DataLoader(TensorDataset(spoiled(X, np.nan), Y), 16), "NaN in row 37"),
    "nan in sparse": ((spoiled(X, np.nan).to_sparse(), Y), "NaN in row 37"),
    "no rows": ((X[:0], Y[:0]), "empty"),
    "no batches": ([], "empty"),
    "iterator": (iter([(X, Y)]), "used up"),
    "one row": ((X[:1], Y[:1] * 0 + 0.5), "at least two examples"),
    "lengths": ((X, Y[:-1]), "differ in length"),
    "feature count": ((X[:, :4], Y), r"shape \(80, 4\)"),
    "target shape": ((X, Y[:, None].repeat(1, 2)), "needs targets of shape"),
    "one class": ((X, Y * 0), "only one class"),
    "signed labels": ((X, 2 * Y - 1), "out of range"),
    "text": ((X, np.array(["yes", "no"] * 40)), "not real numbers"),
    "masked": ((np.ma.masked_greater(X.numpy(), 1), Y), "NaN in row"),
    "pandas NA": ((pd.DataFrame(spoiled(X, np.nan).numpy()).astype("Float64"), Y), "NaN in row 37"),
    "ragged": (([[1.0] * 5, [1.0]], [0, 1]), "rows of the data differ"),
    "one feature": ((X[:, 0], Y), r"shape \(n, 1\)"),
    "single examples": (list(zip(X, Y, strict=True)), "in a DataLoader"),
    "path": ("data.csv", "data is a str"),
    "complex": ((X.cfloat(), Y), "complex"),
    "no target": ((X,), "unpack="),
    "bare tensor": (X, "Pass a tuple"),
    "other device": ((X.to("meta"), Y), "device"),
}


@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data(case):
    data, message = BAD_DATA[case]
    reg = wrap("logistic")
    before = flat(reg)
    with pytest.raises(TorchregError, match=message):
        reg.fit(data)
    assert flat(reg).equal(before)
    assert reg.model.training
    assert reg.strength is None
    assert reg.penalty() == 0


@pytest.mark.parametrize(("kind", "label"), [("softmax", 3), ("softmax", -1), ("softmax", 0.5), ("poisson", -1)])
def test_labels_out_of_range(kind, label):
    x, y = make(kind)
    with pytest.raises(TorchregError, match=r"row 37 .* out of range"):
        wrap(kind).fit((x, spoiled(y.double(), label)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "plugn"}, "Did you mean 'plugin'"),
        ({"method": "fixed"}, "needs a strength"),
        ({"sample_weight": -Y}, "negative"),
        ({"sample_weight": 0 * Y}, "zero weight"),
        ({"sample_weight": Y}, "only one class"),
        ({"groups": [0] * 80}, "two groups"),
        ({"groups": [np.nan] * 5 + [1] * 75}, "missing ids"),
        ({"groups": np.r_[np.nan, 1:80][:, None]}, "missing ids"),
        ({"sample_weight": 1}, "position in the batch"),
        ({"writer": "runs"}, "SummaryWriter"),
        ({"groups": [0, 1]}, "differ in length"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(TorchregError, match=message):
        wrap("logistic").fit((X, Y), **options)


def test_one_weighted_row_is_too_few():
    with pytest.raises(TorchregError, match="at least two examples"):
        wrap("ridge").fit((X, Y), sample_weight=[0] * 79 + [1])


def test_an_array_of_groups_cannot_follow_a_loader():
    with pytest.raises(TorchregError, match="must come from the batch"):
        wrap("logistic").fit(DataLoader(TensorDataset(X, Y), 16), groups=torch.arange(80))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda f, y: (f[:3, 0] - y[:3]).square(), "one value per example"),
        (lambda f, y: (f[:, 0] - y + torch.rand(len(y))).square(), "is random"),
        (nn.MSELoss, "must be an instance"),
        (nn.L1Loss(), "SmoothAbsolute"),
        (lambda f, y: (1 - (2 * y - 1) * f[:, 0]).clamp(min=0), "SmoothHinge"),
        (lambda f, y: (f[:, 0] - y).abs(), "no curvature"),
        (nn.CrossEntropyLoss(), "one output per class"),
        (nn.SmoothL1Loss(beta=0), "SmoothAbsolute"),
        (nn.BCELoss(), "Use BCEWithLogitsLoss"),
        (nn.BCEWithLogitsLoss(weight=torch.ones(80)), "sample_weight="),
        (nn.GaussianNLLLoss(), "more arguments"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises(TorchregError, match=message):
        Regularized(nn.Linear(5, 1), loss).fit((X, Y))


def test_class_weights_for_too_few_classes():
    with pytest.raises(TorchregError, match="one value per class"):
        Regularized(nn.Linear(5, 3), nn.CrossEntropyLoss(torch.ones(2))).fit(make("softmax"))


@pytest.mark.parametrize("unpack", ["x", lambda batch: batch[0]])
def test_bad_unpack(unpack):
    with pytest.raises(TorchregError, match=r"unpack= must .*\(inputs, targets\)"):
        wrap("logistic", unpack=unpack).fit((X, Y))


def test_a_stream_that_an_earlier_fit_used_up():
    class Stream:
        batches = iter([(X, Y)])

        def __iter__(self):
            return self.batches

    assert wrap("logistic").fit(Stream()).n == 80
    with pytest.raises(TorchregError, match="used up"):
        wrap("logistic").fit(Stream())


def test_a_raw_multi_class_hinge_is_refused():
    with pytest.raises(TorchregError, match="no curvature"):
        Regularized(nn.Linear(5, 3), nn.MultiMarginLoss()).fit(make("softmax"))


@pytest.mark.parametrize(
    ("regularizer", "message"),
    [
        (L2("wieght"), "Did you mean 'weight'"),
        (L2(exclude="weight"), "No parameter is penalised"),
        (L2(per="features"), "Did you mean 'feature'"),
        (L2(per={"a": [0, 1], "b": [1, 2]}), "overlaps"),
        (L2(per={"a": [9]}), "columns from 0 to 4"),
        (L2(center=torch.zeros(7)), "center of weight"),
        (L2(matrix=torch.eye(4)), "4 rows"),
        (lambda parameters: parameters["wieght"].square().sum(), "Did you mean 'weight'"),
        (lambda parameters: parameters["weight"].square(), "one number"),
        (lambda parameters: torch.tensor(1.0), "No parameter is penalised"),
        (lambda parameters: parameters["weight"].abs().sum(), "not smooth"),
        (lambda parameters: parameters["weight"].norm(), "not smooth"),
        (lambda p: p["weight"].square().sum() + 0.1 * p["weight"].diff().abs().sum(), "not smooth"),
        (lambda parameters: (parameters["weight"] - 0.7).abs().sum(), "not smooth"),
        (lambda parameters: sum(weight.square().sum() for weight in parameters), "dict from parameter names"),
        (L2(0.1), "chosen by name"),
        (L2(nn.Linear(5, 1).parameters()), "chosen by name"),
        (L2(per=None), "Unknown per=None"),
        (L2, "must be an instance"),
    ],
)
def test_bad_regularizers(regularizer, message):
    with pytest.raises(TorchregError, match=message):
        wrap("logistic", regularizer=regularizer).fit((X, Y))


@pytest.mark.parametrize("strength", [-1.0, np.nan, np.inf, [1.0, 2.0], {"l3": 1.0}, "auto"])
def test_bad_strengths(strength):
    with pytest.raises(TorchregError, match="strength"):
        wrap("logistic", strength=strength)


def test_an_indefinite_penalty_matrix():
    with pytest.raises(TorchregError, match="positive semi-definite"):
        L2(matrix=-torch.eye(5))


def test_tasks_need_dense_features_and_one_id_per_row():
    reg, task = Regularized(MultiTaskLinear(5, 3), nn.MSELoss()), torch.arange(80) % 3
    with pytest.raises(TorchregError, match="dense features"):
        reg.fit((X.to_sparse(), task, Y))
    with pytest.raises(TorchregError, match="one task id per row"):
        reg.fit((X, nn.functional.one_hot(task), Y))


@pytest.mark.parametrize("task", [3, -1, 0.5])
def test_bad_task_ids(task):
    tasks = spoiled(torch.arange(80) % 3 * type(task)(1), task)
    with pytest.raises(TorchregError, match="Task ids"):
        Regularized(MultiTaskLinear(5, 3), nn.MSELoss(), TaskAffinity()).fit((X, tasks, Y))


def test_bad_models():
    with pytest.raises(TorchregError, match="no trainable parameter"):
        Regularized(nn.Linear(5, 1).requires_grad_(False), nn.MSELoss())
    with pytest.raises(TorchregError, match="several devices"):
        Regularized(nn.Sequential(nn.Linear(5, 2), nn.Linear(2, 1, device="meta")), nn.MSELoss())


def test_a_diverging_fit_raises_and_restores_the_model():
    reg = Regularized(nn.Linear(5, 1).double(), lambda f, y: -(f[:, 0] - y).exp())
    before = flat(reg)
    with pytest.raises(TorchregError, match="diverged"):
        reg.fit((X, Y))
    assert flat(reg).equal(before)


def test_a_fit_without_a_minimum_does_not_report_success():
    assert wrap("logistic", strength=0.0).fit((X, X[:, 0] > 0), method="fixed").status is Status.NOT_CONVERGED


def test_a_problem_past_the_memory_limit_is_refused_before_allocating():
    reg = Regularized(nn.Linear(2000, 100), nn.MSELoss())
    with pytest.raises(MemoryLimitError, match="memory limit"):
        reg.fit((torch.randn(2100, 2000), torch.randn(2100, 100)), method="plugin")


def test_ctrl_c_restores_weights_modes_and_strength():
    class Interrupting:
        def add_scalar(self, tag, value, step):
            if step == 2:
                raise KeyboardInterrupt

    reg = Regularized(nn.Sequential(nn.Dropout(), nn.Linear(5, 1)), nn.BCEWithLogitsLoss(), strength=7.0)
    before = flat(reg)
    with pytest.raises(KeyboardInterrupt):
        reg.fit((X, Y), writer=Interrupting())
    assert flat(reg).equal(before)
    assert all(module.training for module in reg.modules())
    assert reg.strength == 7


def test_ctrl_c_in_the_middle_of_training_restores_weights_buffers_and_flags():
    def train(reg, fraction):
        reg(X.float())
        reg.model[0].weight.data += 1
        reg.model[0].requires_grad_(False)
        raise KeyboardInterrupt

    reg = Regularized(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), nn.BCEWithLogitsLoss())
    before = copy.deepcopy(reg.state_dict())
    with pytest.raises(KeyboardInterrupt):
        reg.fit((X, Y), trainer=train)
    torch.testing.assert_close(reg.state_dict(), before, rtol=0, atol=0, equal_nan=True)
    assert all(parameter.requires_grad for parameter in reg.parameters())
