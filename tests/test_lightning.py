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


def fit(module, epochs, folder, logger=False, loader=LOADER, callbacks=(), **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[LearnStrength(), *callbacks], logger=logger, **quiet
    )
    trainer.fit(module, loader, **options)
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


class Decaying(Module):
    """Adds no penalty, and standardises its batches in a hook."""

    def on_after_batch_transfer(self, batch, _):
        return (batch[0] - 100) / 50, batch[1]

    def training_step(self, batch, _=None):
        return self.reg.loss(self.reg(batch[0]), batch[1])


RAW = DataLoader(TensorDataset(50 * LOADER.dataset.tensors[0] + 100, LOADER.dataset.tensors[1]), 40)


def test_a_resumed_run_without_a_penalty_equals_the_attached_loop(tmp_path):
    plain = Decaying(torch.optim.AdamW)
    optimizer = plain.configure_optimizers()
    loader = plain.reg.attach(optimizer, LOADER, epochs=20)
    for batch in (batch for _ in range(20) for batch in loader):
        optimizer.zero_grad()
        plain.training_step(batch).backward()
        optimizer.step()
    loggers = [lightning.loggers.TensorBoardLogger(tmp_path), lightning.loggers.CSVLogger(tmp_path, "csv")]
    saver = lightning.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, every_n_epochs=5)
    fit(whole := Decaying(torch.optim.AdamW), 20, tmp_path, loggers, RAW, [saver])
    fit(resumed := Decaying(torch.optim.AdamW), 20, tmp_path, loader=RAW, ckpt_path=tmp_path / "epoch=4.ckpt")
    for module in (whole, resumed):
        torch.testing.assert_close(module.reg.model.state_dict(), plain.reg.model.state_dict(), rtol=0, atol=1e-4)
    assert resumed.reg.result.weight_decay > 0
    assert any(b"weight_decay/l2" in file.read_bytes() for file in tmp_path.rglob("events.*"))
    assert "risk/squared_bias" in next(tmp_path.rglob("metrics.csv")).read_text()


def test_a_penalty_is_learned_from_batches_as_the_hooks_leave_them(tmp_path):
    class Hooked(Decaying):
        training_step = Module.training_step

    modules = Hooked(), Module()
    for module, loader in zip(modules, (RAW, LOADER), strict=True):
        fit(module, 3, tmp_path, loader=loader)
    torch.testing.assert_close(*(module.reg.strength for module in modules), rtol=1e-3, atol=0)
