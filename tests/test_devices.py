"""Other devices than the CPU: emulated ones always, and CUDA where there is a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from catalogue import JOBS


def test_every_job_on_a_pretend_accelerator():
    command = [sys.executable, "-m", "pytest", "-q", "-n0", "--tb=short", Path(__file__).with_name("emulated")]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-5000:]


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
