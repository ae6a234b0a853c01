"""Learn the weight decay, or a penalty's strength, within a Lightning run. Needs `pip install lightning`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from .data.loaders import Proxy
from .errors import InputError
from .networks.attached import Attached
from .networks.monitor import Run
from .networks.step_penalty import check_optimizer
from .regularized import Regularized
from .report import Scalars
from .wrapped.guard import random_state_kept


class LearnStrength(Callback):
    """Learns the optimizer's weight decay, as `Regularized.attach` does, for the `Regularized` in the module.

    If `training_step` adds `reg.penalty()`, it learns that penalty's strength instead, by `update` after each epoch.

    Args:
        data: For a penalty, the training data of this rank; by default the trainer's own loader.
        validation: For a decay, batches that the model does not train on. With them, nothing is held back.
        **options: `memory_limit`, and for a penalty `sample_weight`, as `Regularized.update` takes them.
    """

    def __init__(self, data: Any = None, *, validation: Any = None, **options: Any) -> None:
        self.data, self.validation, self.options, self.scalars = data, validation, options, Scalars()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only the first step shows whether a penalty is added, so the run is attached on trial."""
        self.reg, self.loader, self.decided = _wrapper(pl_module), trainer.train_dataloader, False
        self.attached: Attached | None = None
        self.refusal: InputError | None = None
        self.reg.adds_penalty, resumed = False, self.reg.run_state is not None
        try:
            steps = trainer.estimated_stepping_batches - (0 if resumed else trainer.global_step)
            several = len(CombinedLoader(self.loader).flattened) > 1
            if several and self.validation is None:
                raise InputError("No rows can be held back from several loaders. Pass LearnStrength(validation=...).")
            loader, transfer = _Combined(self.loader) if several else self.loader, partial(_transfer, trainer)
            accumulation = trainer.accumulate_grad_batches
            run = Run(trainer.optimizers, loader, None, steps, self.validation, self.scalars, transfer, accumulation)
            self.attached = self.reg.attach_run(run, self.options.get("memory_limit"))
        except InputError as error:
            self.refusal = error
            return
        decays = any(group.get("weight_decay") for each in trainer.optimizers for group in each.param_groups)
        self.attached.monitor.split.holding &= decays or resumed
        self._install(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.attached is not None and trainer.train_dataloader is not self.installed:  # it was made anew
            self._install(trainer)

    def _install(self, trainer: Trainer) -> None:
        """Lightning has no hook between making the training loader and starting to read it."""
        assert self.attached is not None
        loop: Any = trainer.fit_loop
        self.loader = trainer.train_dataloader
        if self.validation is None:
            loop._combined_loader.flattened = [self.attached.monitor.split.wrap(self.loader)]
        with random_state_kept(trainer.strategy.root_device, self.loader):
            iter(loop._data_fetcher)
        self.installed = trainer.train_dataloader

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if self.decided:
            return
        self.decided = True
        if self.reg.adds_penalty:
            self.attached = None
            self.reg.detach()
            for optimizer in trainer.optimizers:
                check_optimizer(optimizer, self.reg.penalties)
        elif self.attached is not None:
            self.attached.monitor.split.holding = self.attached.state["holding"]
        elif self.refusal is not None:
            raise self.refusal

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        for logger in trainer.loggers if (values := self.scalars.taken()) else ():
            logger.log_metrics(values, trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.decided and self.attached is None:
            loader = trainer.train_dataloader
            loader = self.loader if loader is getattr(self, "installed", None) else loader
            loader = _Combined(loader) if len(CombinedLoader(loader).flattened) > 1 else loader
            data = _Transferred(loader, partial(_transfer, trainer)) if self.data is None else self.data
            self.reg.update(data, writer=self.scalars, **self.options)
            self.on_train_batch_end(trainer)


def _transfer(trainer: Trainer, batch: Any) -> Any:
    """What the training loop does to a batch, with the hooks of the module or its data module."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch)


class _Transferred(Proxy):
    def __init__(self, loader: Any, transfer: Callable[[Any], Any]) -> None:
        super().__init__(loader)
        self._transfer = transfer

    def __iter__(self) -> Iterator[Any]:
        return map(self._transfer, self._inner)


class _Combined:
    """A list or dict of loaders, as the trainer reads it."""

    def __init__(self, loaders: Any) -> None:
        self.loaders = loaders

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in CombinedLoader(self.loaders, "max_size_cycle"))


def _wrapper(module: LightningModule) -> Regularized:
    found = [child for child in module.modules() if isinstance(child, Regularized)]
    if len(found) != 1:
        raise InputError(
            f"LearnStrength needs one torchreg.Regularized in the LightningModule, but found {len(found)}. "
            "Set self.reg = torchreg.Regularized(model, loss) in its __init__."
        )
    return found[0]
