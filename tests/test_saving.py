import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from catalogue import JOBS
from torch import nn

from torchreg import L2, Generative, Regularized
from torchreg.models import GaussianHybrid

SAVED = Path(__file__).with_name("format_1.pt")


def outputs_of(reg, data):
    return reg.eval()(*(part.float() if part.is_floating_point() else part for part in data[:-1]))


@pytest.mark.parametrize("name", JOBS)
def test_state_dict_deepcopy_and_pickle_keep_everything(name):
    reg, data, options = JOBS[name]()
    result = reg.fit(data, **options)
    file = io.BytesIO()
    torch.save((reg.state_dict(), result), file)
    file.seek(0)
    fresh = JOBS[name]()[0]
    state, saved_result = torch.load(file, weights_only=True)
    fresh.load_state_dict(state)
    for other in (fresh, copy.deepcopy(reg), pickle.loads(pickle.dumps(reg))):
        assert other.strength.equal(result.strength)
        torch.testing.assert_close(other.penalty(), reg.penalty())
        assert outputs_of(other, data).equal(outputs_of(reg, data))
        # The penalty reads the copy's own weights.
        other.penalty().backward()
        assert all(parameter.grad is None for parameter in reg.parameters())
    for other in (saved_result, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert (str(other), other.status, other.curve) == (str(result), result.status, result.curve)
        assert other.strength.equal(result.strength)


@pytest.mark.parametrize("name", ["ridge", "per feature", "dict", "few tasks", "bernoulli hybrid", "kernel", "network"])
def test_files_of_format_1_keep_opening(name):
    saved = torch.load(SAVED, weights_only=True)[name]
    reg, data, _ = JOBS[name]()
    reg.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(reg.strength, saved["strength"])
    torch.testing.assert_close(reg.penalty().detach(), saved["penalty"])
    torch.testing.assert_close(outputs_of(reg, data)[:4].detach(), saved["outputs"])


@pytest.mark.parametrize("per", ["layer", "feature"])
def test_a_gaussian_hybrid_without_a_centre_keeps_opening(per):
    saved = torch.load(SAVED.with_name("format_1_gaussian.pt"), weights_only=True)[per]
    reg = Regularized(GaussianHybrid(4, 3), nn.CrossEntropyLoss(), {"generative": Generative(), "l2": L2(per=per)})
    reg.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(reg.penalty().detach(), saved["penalty"])
    torch.testing.assert_close(reg(torch.eye(4)).detach(), saved["outputs"])


def test_an_unfitted_wrapper_round_trips():
    fresh = JOBS["ridge"]()[0]
    fresh.strength = 3.0
    fresh.load_state_dict(JOBS["ridge"]()[0].state_dict())
    assert fresh.strength is None
    assert fresh.penalty() == 0


def test_results_of_format_1_keep_opening():
    for saved in torch.load(SAVED.with_name("format_1_results.pt"), weights_only=True).values():
        assert (str(saved["result"]), saved["result"].plan) == (saved["text"], "")
