"""Learn the weight decay within a run of Hugging Face's `Trainer`. Needs `pip install "torchreg[transformers]"`."""

import copy
import inspect
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from .networks.monitor import Run
from .problem.example_loss import LossFunction
from .regularized import Regularized
from .regularizers.l2 import L2
from .regularizers.penalties import AnyRegularizer
from .report import Scalars
from .result import Result

STATE_KEY = "torchreg"  # in the trainer's state, which each checkpoint holds


class LearnDecay(TrainerCallback):
    """Learns the optimizer's weight decay, as `Regularized.attach` does, in place of `weight_decay`.

    Args:
        regularizer: The weights to decay, and towards what: `L2(center=model)` for the pretrained ones.
        loss: A function of the model's output and the labels; by default the loss that the model computes.
        validation: Batches that the model does not train on. With them, nothing is held back.
        memory_limit: As in `Regularized.fit`.
    """

    def __init__(
        self,
        regularizer: AnyRegularizer = L2(),
        *,
        loss: LossFunction | None = None,
        validation: Any = None,
        memory_limit: int | None = None,
    ) -> None:
        self.regularizer, self.loss, self.validation, self.memory_limit = regularizer, loss, validation, memory_limit
        self.reg: Regularized | None = None
        self.scalars = Scalars()

    @property
    def result(self) -> Result | None:
        """Of the latest run; None before its first reading."""
        return None if self.reg is None else self.reg.result

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        optimizer, prepared = parts["optimizer"], parts["train_dataloader"]
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper steps it, and has no hooks of its own
            optimizer = optimizer.optimizer
        self.reg = Regularized(parts["model"], self.loss, self.regularizer)
        self.reg.run_state = state.stateful_callbacks.get(STATE_KEY) if state.global_step else None
        steps = state.max_steps - (0 if self.reg.run_state else state.global_step)
        run = Run(
            [optimizer],
            prepared.base_dataloader,
            steps=steps,
            validation=self.validation,
            writer=self.scalars,
            accumulation=args.gradient_accumulation_steps,
        )
        monitor = self.reg.attach_run(run, self.memory_limit).monitor
        # A resumed epoch is read through a loader that the trainer builds anew, and only one rank may read a stream.
        prepared.base_dataloader, monitor.split.in_use = monitor.source, True
        state.stateful_callbacks[STATE_KEY] = self.reg.run_state

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if values := self.scalars.taken():
            state.log_history.append(values | {"epoch": state.epoch, "step": state.global_step})
            # A callback is not given the others, among which are the loggers. Its caller holds them.
            callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
            for handler in [caller for caller in callers if isinstance(caller, CallbackHandler)][:1]:
                handler.on_log(args, state, copy.copy(control), values)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.reg is not None:
            self.reg.detach()
