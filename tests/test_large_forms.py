"""The forms for problems that are too large to factorize or to hold, tried under a small memory limit."""

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from helpers import LOSSES, flat, make, objective_gradient, only_forms, wrap
from torch import nn

from torchreg import Regularized, Status
from torchreg.curvature.approximate import DiagonalForm, KroneckerForm
from torchreg.data.store import RowStore
from torchreg.problem import affine


@pytest.mark.parametrize(
    ("kind", "form", "curvature"),
    [
        ("logistic", DiagonalForm, "diagonal"),
        ("ridge", DiagonalForm, "diagonal"),
        ("softmax", KroneckerForm, "Kronecker"),
    ],
)
def test_held_out_rows_choose_well_and_rejoin_the_fit(kind, form, curvature, monkeypatch):
    x, y = make(kind, 200, 30)
    reg = wrap(kind, 30)
    order = torch.randperm(200)
    with monkeypatch.context() as patch:
        only_forms(patch, lambda offer: type(offer) is form)
        result, shuffled = reg.fit((x, y)), wrap(kind, 30).fit((x[order], y[order]))
    assert result.curvature.startswith(curvature)
    assert (result.status, result.terms) == (Status.CONVERGED, None)
    assert objective_gradient(reg, x, y) < 1e-3
    exact = wrap(kind, 30, strength=result.strength).fit((x, y), method="fixed")
    assert exact.risk < 1.02 * wrap(kind, 30).fit((x, y)).risk
    assert shuffled.risk == pytest.approx(result.risk, rel=1e-3)


def test_a_store_reads_back_what_it_spilled():
    chunks, store = [torch.randn(rows, 3) for rows in (4, 2, 7, 1)], RowStore(budget=80)
    for chunk in chunks:
        store.append(chunk)
    assert len(store._spilled) == 2
    whole = torch.cat(chunks)
    assert [chunk.equal(whole[rows]) for rows, chunk in [*store, *store]] == [True] * 8


@pytest.mark.parametrize("kind", LOSSES)
def test_streaming_from_a_temporary_file_changes_nothing(kind, monkeypatch):
    x, y = make(kind, 3000)
    expected, streamed = wrap(kind), wrap(kind)
    expected.fit((x, y))
    monkeypatch.setattr(affine, "STORED_ENTRIES", 1000)
    monkeypatch.setattr(affine, "SMALL", 0)
    streamed.fit(list(zip(x.split(64), y.split(64), strict=True)), memory_limit=800_000)
    torch.testing.assert_close(flat(streamed), flat(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", ["ridge", "softmax"])
@pytest.mark.parametrize("shape", [(600, 20), (50, 400)], ids=["tall", "wide"])
def test_sparse_input_gives_the_dense_answer(kind, shape):
    x, y = make(kind, *shape, signal=4)
    x = F.hardshrink(x, 1.0)
    expected = wrap(kind, shape[1]).fit((x, y))
    digits = 1e-3 if "fold" in expected.score else 1e-6  # a classifier's folds are fitted loosely
    assert wrap(kind, shape[1]).fit((x.to_sparse(), y)).risk == pytest.approx(expected.risk, rel=digits)


def test_sparse_input_is_never_made_dense():
    # Dense, these 3,000 x 400,000 values would take 9.6 GB.
    columns = torch.cat([torch.randint(50, (3000, 1)), torch.randint(400_000, (3000, 4))], 1)
    where = torch.arange(3000).repeat_interleave(5).numpy(), columns.flatten().numpy()
    x = scipy.sparse.csr_array(([1.0] * 15_000, where), shape=(3000, 400_000))
    y = torch.rand(3000) < 0.1 + 0.8 * (columns[:, 0] % 2)
    reg = Regularized(nn.Linear(400_000, 1), nn.BCEWithLogitsLoss())
    assert reg.fit((x, y)).risk < 0.4
    assert (reg.model.weight[0, 1:50:2] > reg.model.weight[0, 0:50:2]).all()
