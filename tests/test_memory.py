"""The memory limit, judged by the largest tensors that a fit makes."""

import pytest
import scipy.sparse
import torch
from helpers import flat, make, wrap
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchreg import MemoryLimitError, Regularized
from torchreg.models import MultiTaskLinear


class LargestNew(TorchDispatchMode):
    """The bytes of the largest tensor that is no view of an operand."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view and not function._schema.is_mutable:
            made = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            self.size = max([self.size, *(leaf.nbytes for leaf in made if leaf.layout == torch.strided)])
        return result


@pytest.mark.parametrize("offset", [0, 100])
def test_wide_features_are_not_copied(offset):
    x, y = torch.randn(200, 25_000) + offset, torch.randn(200)
    y += x[:, :500].sum(1) - 500 * offset
    limited, free = (wrap("ridge", 25_000, dtype=torch.float32) for _ in range(2))
    with LargestNew() as largest:
        result = limited.fit((x, y), memory_limit=2**25)
    assert largest.size < x.nbytes / 2
    assert result.risk == pytest.approx(free.fit((x, y)).risk, rel=1e-3)


def test_data_of_another_dtype_is_converted_in_parts():
    x, y = make("logistic", 50_000, 100)
    limited, free = (wrap("logistic", 100, dtype=torch.float32, strength=10.0) for _ in range(2))
    with LargestNew() as largest:
        limited.fit((x, y), method="fixed", memory_limit=2**25)
    free.fit((x, y), method="fixed")
    assert largest.size < x.nbytes / 2
    torch.testing.assert_close(flat(limited), flat(free), rtol=0, atol=1e-4)


def test_a_non_linear_model_does_not_hold_its_whole_jacobian():
    x, y = make("ridge", 20_000, 100)
    model = nn.Sequential(nn.Linear(100, 1), nn.Softplus()).double()
    with LargestNew() as largest:
        result = Regularized(model, nn.MSELoss(), strength=10.0).fit((x, y), method="fixed", memory_limit=2**25)
    assert (result.path, largest.size < x.nbytes / 2) == ("general", True)


TOO_LARGE = {
    "outputs": lambda: (nn.Linear(2, 3000), nn.CrossEntropyLoss(), (torch.randn(9000, 2), torch.arange(9000) % 3000)),
    "sparse": lambda: (
        nn.Linear(1000, 1),
        nn.MSELoss(),
        (scipy.sparse.random(2000, 1000, 0.3, random_state=0), torch.randn(2000)),
    ),
    "task": lambda: (
        MultiTaskLinear(100, 4),
        nn.MSELoss(),
        (torch.randn(20_000, 100), torch.arange(20_000) % 4, torch.randn(20_000)),
    ),
}


@pytest.mark.parametrize("what", TOO_LARGE)
def test_what_cannot_fit_is_refused_before_it_is_made(what):
    model, loss, data = TOO_LARGE[what]()
    before = flat(model)
    with pytest.raises(MemoryLimitError, match=f"{what}.*past the memory limit of 20 MB"), LargestNew() as largest:
        Regularized(model, loss).fit(data, memory_limit=20 * 2**20)
    assert largest.size < 20 * 2**20
    assert flat(model).equal(before)
