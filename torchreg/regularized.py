"""The front door."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from .data.batches import Batches, Unpack
from .errors import FitError, InputError
from .fitting import Job, check_method, run
from .guard import full_precision, modes_kept, undone_on_error
from .layout import Layout
from .memory import default_limit
from .problem.example_loss import LossFunction
from .regularizers.l2 import L2
from .regularizers.penalties import AnyRegularizer, Penalties, Strengths
from .report import Reporter
from .result import Result

FORMAT_VERSION = 1


class Regularized(nn.Module):
    """A model with a loss and a regularizer, whose strength is learned from the training data.

    The objective is `mean_i loss(model(x_i), y_i) + sum_j strength_j * r_j(parameters) / n`.

    Args:
        model: Any smooth module. It is trained in place, and `reg(x)` is `model(x)`.
        loss: A smooth `torch.nn` loss, or a function `(output, target)` that gives one loss per example.
        regularizer: `L2`, `TaskAffinity`, `Generative`, a function from the dict of named parameters to a
            scalar, or a dict of these by name.
        strength: For `method="fixed"`: one number for all, a tensor, or a dict by name.
        unpack: A function from a batch to `(inputs, targets)`, for batches whose last element is not the target.
    """

    strengths: Tensor  # every strength, flat; NaN until they are given or learned
    examples: Tensor  # n; 0 until the data has been seen
    format_version: Tensor

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        regularizer: AnyRegularizer = L2(),
        strength: Any = None,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be an nn.Module, not a {type(model).__name__}.")
        self.model, self.unpack = model, unpack
        # Kept out of the module tree: their tensors are settings, not state.
        self.__dict__.update(loss=loss, regularizer=regularizer, _penalties=None)
        penalties = self.penalties
        device = penalties.layout.device
        unset = penalties.pack([torch.nan * penalty.unit() for penalty in penalties])
        self.register_buffer("strengths", unset.to(penalties.dtype))
        self.register_buffer("examples", torch.zeros((), dtype=torch.long, device=device))
        self.register_buffer("format_version", torch.full((), FORMAT_VERSION, device=device))
        self.strength = strength

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @property
    def penalties(self) -> Penalties:
        """The regularizer, bound anew whenever the model's trained parameters have changed or moved."""
        bound: Penalties | None = self.__dict__["_penalties"]
        state = [(id(p), p.shape, p.device, p.dtype) for p in self.model.parameters() if p.requires_grad]
        state.append(self.__dict__["regularizer"])
        if bound is None or state != self.__dict__["_bound_to"]:
            bound = Penalties(self.__dict__["regularizer"], Layout(self.model))
            self.__dict__.update(_penalties=bound, _bound_to=state)
        return bound

    @property
    def strength(self) -> Tensor | None:
        """As `result.strength`; None until it is given or learned."""
        strengths = self._known_strengths()
        return None if strengths is None else self.penalties.public(strengths).to(self.strengths.dtype)

    @strength.setter
    def strength(self, value: Any) -> None:
        if value is None:
            self.strengths = torch.full_like(self.strengths, torch.nan)
        else:
            self._store(self.penalties.parse(value))

    def penalty(self) -> Tensor:
        """`sum_j strength_j * r_j / n`, to add to a mean loss. Zero until the data has been seen."""
        penalties = self.penalties
        per_example = (self.strengths / self.examples).nan_to_num(0, 0, 0).to(penalties.layout.device)
        return penalties.value(penalties.layout.trained, penalties.unpack(per_example))

    def fit(
        self,
        data: Any,
        *,
        method: str = "auto",
        sample_weight: Any = None,
        groups: Any = None,
        writer: Any = None,
        progress: bool | None = None,
        memory_limit: int | None = None,
    ) -> Result:
        """Learn the strength and train the model with it. After any error the model is as it was.

        Args:
            data: A tuple of tensors or arrays, a `Dataset`, or any re-iterable of batches.
            method: "auto", "fixed", or the paper's "plugin", "oracle_plugin" or "plugin_cv".
            sample_weight: How much each example counts in the mean loss, in the fit and in the score alike.
            groups: Ids of dependent examples, which are left out together. With a loader, give this and
                `sample_weight` as a position or key in the batch, or as a function of it.
            writer: A TensorBoard `SummaryWriter`.
            progress: Whether to show a bar; by default on a terminal, after two seconds.
            memory_limit: Bytes of working memory: 2 GiB on the CPU and half of what is free on CUDA by default.
        """
        penalties = self.penalties
        layout, known = penalties.layout, self._known_strengths()
        check_method(method, known is not None)
        with (
            full_precision(layout.device),
            modes_kept(self),
            undone_on_error(self),
            closing(Reporter(writer, progress)) as reporter,
        ):
            self.model.eval()
            batches = Batches(data, layout, self.unpack, sample_weight, groups)
            limit = memory_limit or default_limit(layout.device)
            outcome = run(Job(self.__dict__["loss"], penalties, batches, method, known, reporter, limit))
            if not outcome.theta.to(layout.dtype).isfinite().all():
                raise FitError(f"The fit diverged: its weights are not finite in {layout.dtype}. Rescale the data.")
            reporter.finish(outcome.result)
            self.penalties.layout.write(outcome.theta)  # an adaptive model may have changed shape
            self._store(outcome.strengths)
            self.examples.fill_(outcome.result.n)
        return outcome.result

    def _known_strengths(self) -> Strengths | None:
        penalties = self.penalties
        if self.strengths.isnan().any():
            return None
        return penalties.unpack(self.strengths.to(penalties.layout.device, torch.float64, copy=True))

    def _store(self, strengths: Strengths) -> None:
        self.strengths = self.penalties.pack(strengths).to(self.penalties.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_penalties": None, "_bound_to": None}
