"""The callback under the real Lightning trainer."""

import pytest
import torch
from architectures import mlp, noisy_curve
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchreg

lightning = pytest.importorskip("lightning.pytorch")
from torchreg.lightning import LearnStrength  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
LOADER = DataLoader(TensorDataset(*noisy_curve(120)), 40)


class Module(lightning.LightningModule):
    def __init__(self, optimizer=torch.optim.Adam):
        super().__init__()
        torch.manual_seed(0)
        self.reg, self.kind = torchreg.Regularized(mlp(), nn.MSELoss()), optimizer

    def training_step(self, batch, _=None):
        return self.reg.loss(self.reg(batch[0]), batch[1]) + self.reg.penalty()

    def configure_optimizers(self):
        return self.kind(self.parameters(), 1e-2)


def fit(module, epochs, folder, logger=False, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[LearnStrength()], logger=logger, **quiet
    )
    trainer.fit(module, LOADER, **options)
    return trainer


def test_a_resumed_lightning_run_equals_the_plain_loop(tmp_path):
    plain = Module()
    optimizer = plain.configure_optimizers()
    for _ in range(6):
        for batch in LOADER:
            optimizer.zero_grad()
            plain.training_step(batch).backward()
            optimizer.step()
        plain.reg.update(LOADER)
    loggers = [lightning.loggers.TensorBoardLogger(tmp_path), lightning.loggers.CSVLogger(tmp_path, "csv")]
    checkpoint = fit(Module(), 3, tmp_path, loggers).checkpoint_callback.best_model_path
    fit(resumed := Module(), 6, tmp_path, ckpt_path=checkpoint)
    torch.testing.assert_close(resumed.state_dict(), plain.state_dict())
    assert any(b"risk/variance_reduction" in file.read_bytes() for file in tmp_path.rglob("events.*"))
    assert "risk/estimate" in next(tmp_path.rglob("metrics.csv")).read_text()


def test_mistakes_are_refused_before_training(tmp_path):
    with pytest.raises(torchreg.InputError, match="weight_decay=0"):
        fit(Module(torch.optim.AdamW), 1, tmp_path)
    module = Module()
    module.reg = mlp()
    with pytest.raises(torchreg.InputError, match="found 0"):
        fit(module, 1, tmp_path)
