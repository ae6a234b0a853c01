"""Every tensor is made on the model's device."""

import pytest
import torch
from catalogue import JOBS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class NoStrays(TorchDispatchMode):
    """Under `torch.device("meta")` a tensor made without `device=` lands on meta. Using one is the fault."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        assert len(devices) <= 1, f"{function} mixes {devices}"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", JOBS)
def test_no_tensor_strays_from_the_models_device(name):
    reg, data, options = JOBS[name]()
    with torch.device("meta"), NoStrays():
        result = reg.fit(data, **options)
        penalty = reg.penalty()
    assert {tensor.device.type for tensor in (result.strength, penalty, *reg.state_dict().values())} == {"cpu"}
    assert {parameter.dtype for parameter in reg.parameters()} == {torch.float32}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", JOBS)
def test_cuda_gives_the_cpu_answer(name):
    results = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(0)
        reg, data, options = JOBS[name]()
        results.append(reg.to(device).fit(data, **options))
    assert results[1].strength.is_cuda
    assert reg.penalty().is_cuda
    # Random numbers differ between devices, so folds and networks agree only roughly.
    exact = results[0].path == "affine" and "fold" not in results[0].score
    assert results[1].risk == pytest.approx(results[0].risk, rel=1e-3 if exact else 0.3)
