"""Learn the strength within a Lightning run. Needs `pip install lightning`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from .errors import InputError
from .networks.optimizers import check_no_decay
from .regularized import Regularized


class LearnStrength(Callback):
    """Calls `update` on the module's `Regularized` after each epoch. Add `reg.penalty()` in `training_step`.

    Args:
        data: The training data of this rank; by default the trainer's own loader.
        **options: `sample_weight` and `memory_limit`, as `Regularized.update` takes them.
    """

    def __init__(self, data: Any = None, **options: Any) -> None:
        self.data, self.options = data, options

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            check_no_decay(optimizer, _wrapper(pl_module).penalties)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reg = _wrapper(pl_module)
        boards = [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
        data = trainer.train_dataloader if self.data is None else self.data
        step = reg.update(data, writer=next(iter(boards), None), step=trainer.global_step, **self.options)
        for logger in trainer.loggers:
            if step is not None and not isinstance(logger, TensorBoardLogger):
                numbers = {"strength": float(step.strength.median()), "risk/estimate": step.risk}
                logger.log_metrics(numbers, trainer.global_step)


def _wrapper(module: LightningModule) -> Regularized:
    found = [child for child in module.modules() if isinstance(child, Regularized)]
    if len(found) != 1:
        raise InputError(
            f"LearnStrength needs one torchreg.Regularized in the LightningModule, but found {len(found)}. "
            "Set self.reg = torchreg.Regularized(model, loss) in its __init__."
        )
    return found[0]
