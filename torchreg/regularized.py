"""The front door."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import ranks
from .data.examples import Examples
from .data.reader import Unpack
from .errors import FitError, InputError
from .fitting import check_data_shaped, check_options, inspect, prepare, run
from .inspection.record import Inspection, in_row_order
from .memory import checked_limit
from .networks.learner import Learner, is_due
from .networks.optimizers import check_no_decay
from .networks.step_penalty import step_penalty
from .problem.example_loss import DataShapedLoss, LossFunction
from .regularizers.l2 import L2
from .regularizers.penalties import AnyRegularizer, Penalties, Strengths
from .report import Reporter, log_step
from .result import Result, Step
from .tuning.request import DataShapedModel, FitRequest, Trainer
from .wrapped.guard import full_precision, modes_kept, random_state_kept, undone_on_error
from .wrapped.layout import Layout, checked_module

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

    loss: LossFunction
    regularizer: AnyRegularizer
    strengths: Tensor  # every strength, flat; NaN until they are given or learned
    examples: Tensor  # n; 0 until the data has been seen
    updates: Tensor  # calls of `update` so far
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
        self.model, self.unpack = checked_module(model), unpack
        # Kept out of the module tree: their tensors are settings, not state.
        self.__dict__.update(loss=loss, regularizer=regularizer, _penalties=None, _step_penalty=None)
        if isinstance(loss, DataShapedLoss) or (isinstance(loss, nn.Module) and list(loss.parameters())):
            self._modules["loss"] = loss
        penalties = self.penalties
        device = penalties.layout.device
        unset = penalties.pack([torch.nan * penalty.unit() for penalty in penalties])
        self.register_buffer("strengths", unset.to(penalties.dtype))
        self.register_buffer("examples", torch.zeros((), dtype=torch.long, device=device))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long, device=device))
        self.register_buffer("format_version", torch.full((), FORMAT_VERSION, device=device))
        self.strength = strength

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @property
    def penalties(self) -> Penalties:
        """The regularizer, bound anew whenever the model's trained parameters have changed or moved."""
        bound: Penalties | None = self.__dict__["_penalties"]
        state = _describe_trained(self._modules["model"], [self.regularizer])
        if "loss" in self._modules:
            _describe_trained(self._modules["loss"], state)
        if bound is None or state != self.__dict__["_bound_to"]:
            layout = Layout(self.model, self.loss)
            if isinstance(layout.model, DataShapedModel):
                layout.model.check_regularizer(self.regularizer)
            bound = Penalties(self.regularizer, layout)
            for penalty, seen in zip(bound, self._data_seen(), strict=False):
                penalty.seen = seen
            self.__dict__.update(_penalties=bound, _bound_to=state, _seen=[])
        return bound

    def _data_seen(self) -> list[Any]:
        bound = self.__dict__["_penalties"]
        return self.__dict__.get("_seen", []) if bound is None else [penalty.seen for penalty in bound]

    @contextmanager
    def _data_forgotten_on_error(self) -> Iterator[None]:
        """Bind the regularizer anew, to the data that it had seen before."""
        seen = self._data_seen()
        try:
            yield
        except BaseException:
            self.__dict__.update(_penalties=None, _seen=seen)
            raise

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

    @property
    def weight_decay(self) -> Tensor | None:
        """`strength / n`: for `L2`, the `weight_decay` of SGD or Adam (not AdamW) on the penalised parameters."""
        strength = self.strength
        return None if strength is None or not self.examples else strength / self.examples

    def penalty(self) -> Tensor:
        """`sum_j strength_j * r_j / n`, to add to a mean loss. Zero until the data has been seen."""
        penalties, strengths, examples = self.penalties, self._buffers["strengths"], self._buffers["examples"]
        assert strengths is not None and examples is not None
        # The objects are kept beside their ids, so that no id is used again.
        key = (id(penalties), id(strengths), strengths._version, id(examples), examples._version)
        cached = self.__dict__["_step_penalty"]
        if cached is None or cached[0] != key:
            with torch.inference_mode(False):
                per_example = (strengths / examples).nan_to_num(0, 0, 0).to(penalties.layout.device)
                cached = (key, step_penalty(penalties, penalties.unpack(per_example)), penalties, strengths, examples)
            self.__dict__["_step_penalty"] = cached
        return cached[1]()

    def fit(
        self,
        data: Any,
        *stray: Any,
        method: str = "auto",
        path: str | None = None,
        rule: str = "minimum",
        trainer: Callable[["Regularized", float], object] | None = None,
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
            path: "affine", "general" or "network", to overrule the plan.
            rule: "minimum", or "one_standard_error" for the largest strength that scores that near the best.
            trainer: Your own loop as `train(reg, fraction)`. It minimises `loss + reg.penalty()` from the present
                weights, for that share of a full run. Its calls add up to one and a half runs.
            sample_weight: How much each example counts in the mean loss, in the fit and in the score alike.
            groups: Ids of dependent examples, which are left out together. With a loader, give this and
                `sample_weight` as a position or key in the batch, or as a function of it.
            writer: A TensorBoard `SummaryWriter`.
            progress: Whether to show a bar; by default on a terminal, after two seconds.
            memory_limit: Bytes of working memory: 2 GiB on the CPU and half of what is free on CUDA by default.
        """
        if stray:
            raise InputError("fit takes the data as one argument and options by name. Pass a tuple: fit((x, y)).")
        penalties = self.penalties
        # Strengths of other parameters than are now trained stand in the way of no new search.
        stale = method != "fixed" and len(self.strengths) != penalties.size
        layout, known = penalties.layout, None if stale else self._known_strengths()
        check_options(method, path, known is not None, trainer)
        check_data_shaped(layout.model, own_loop=trainer is not None)
        own_loop = None if trainer is None else self._own_loop(trainer)
        with (
            full_precision(layout.device),
            modes_kept(self),
            undone_on_error(self),
            self._data_forgotten_on_error(),
            closing(Reporter(writer, progress)) as reporter,
        ):
            self.model.eval()
            examples = Examples(data, layout, self.unpack, sample_weight, groups)
            limit = checked_limit(memory_limit, layout.device)
            request = FitRequest(self.loss, penalties, examples, method, known, reporter, limit, own_loop, path, rule)
            outcome = run(request)
            if not outcome.theta.to(layout.dtype).isfinite().all():
                raise FitError(f"The fit diverged: its weights are not finite in {layout.dtype}. Rescale the data.")
            reporter.finish(outcome.result)
            self.penalties.layout.write(outcome.theta)  # an adaptive model may have changed shape
            self._use(outcome.strengths, outcome.result.n)
        return outcome.result

    def inspect(
        self, data: Any, *, sample_weight: Any = None, groups: Any = None, memory_limit: int | None = None
    ) -> Inspection:
        """What the fit knows of each training row and of its own uncertainty. Pass the arguments that `fit` had."""
        penalties, strengths = self.penalties, self._known_strengths()
        if strengths is None or not self.examples:
            raise InputError("inspect describes a fitted model. Call fit first, and then inspect with the same data.")
        layout = penalties.layout
        with full_precision(layout.device), modes_kept(self), random_state_kept(layout.device, data):
            self.model.eval()
            examples = Examples(in_row_order(data), layout, self.unpack, sample_weight, groups)
            limit, quiet = checked_limit(memory_limit, layout.device), Reporter(progress=False)
            request = FitRequest(self.loss, penalties, examples, "fixed", strengths, quiet, limit)
            return inspect(request, int(self.examples))

    def update(
        self,
        data: Any,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        sample_weight: Any = None,
        writer: Any = None,
        step: int | None = None,
        memory_limit: int | None = None,
    ) -> Step | None:
        """Correct the strength from inside your own loop; call it after every epoch.

        Only calls 1, 2, 3, 5, 8, 12, 18, ... do any work, on a few hundred examples. Weights, gradients, the
        model's buffers, train and eval modes and random states stay as they were.

        Args:
            data: The training data, in any form that `fit` takes.
            optimizer: Your optimizer, which is refused if its own weight decay would regularize a second time.
            sample_weight: As in `fit`, if your loop weights its examples.
            writer: A TensorBoard `SummaryWriter`.
            step: Where on its x axis to log; by default the number of earlier calls.
            memory_limit: As in `fit`.

        Returns:
            The new strength with the estimated risk, or None if the call did no work or the weights said nothing.
        """
        penalties, calls = self.penalties, int(self.updates)
        layout, loss = penalties.layout, self.loss
        if optimizer is not None:
            check_no_decay(optimizer, penalties)
        if not is_due(calls + 1):
            self.updates = self.updates + 1
            return None
        check_data_shaped(layout.model, own_loop=True)
        with (
            full_precision(layout.device),
            modes_kept(self),
            random_state_kept(layout.device, data),
            self._data_forgotten_on_error(),
        ):
            self.model.eval()
            examples = Examples(data, layout, self.unpack, sample_weight)
            if not calls:
                prepare(loss, examples)
            if not penalties.prepared:
                penalties.prepare(examples)
            learner = Learner(loss, penalties, examples, checked_limit(memory_limit, layout.device))
            lesson = learner.learn(self._known_strengths(), calls)
            self.updates = self.updates + 1
            if not any(ranks.gathered(lesson.reading.effective_parameters, layout.device)):
                return None
            self._use(lesson.strengths, learner.source.n)
        if writer is not None:
            log_step(writer, lesson.step, penalties.by_name(lesson.strengths), calls if step is None else step)
        return lesson.step

    def _own_loop(self, train: Callable[["Regularized", float], object]) -> Trainer:
        modes = [(module, module.training) for module in self.modules()]

        def run_for(strengths: Strengths | None, n: int, fraction: float) -> None:
            self._use(strengths, n)
            with modes_kept(self), torch.enable_grad():
                for module, training in modes:
                    module.training = training
                self.__dict__["_step_penalty"] = None
                train(self, fraction)
            if self.__dict__["_step_penalty"] is None:
                raise InputError("trainer= never called reg.penalty(). Add it to the mean loss at every step.")

        return run_for

    def _use(self, strengths: Strengths | None, n: int) -> None:
        """Set what `penalty` reads."""
        if strengths is None:
            self.strength = None
        else:
            self._store(strengths)
        self.examples = torch.full_like(self.examples, n)

    def _known_strengths(self) -> Strengths | None:
        penalties = self.penalties
        if self.strengths.isnan().any():
            return None
        return penalties.unpack(self.strengths.to(penalties.layout.device, torch.float64, copy=True))

    def _store(self, strengths: Strengths) -> None:
        self.strengths = self.penalties.pack(strengths).to(self.penalties.dtype)

    def _apply(self, *args: Any, **kwargs: Any) -> "Regularized":
        """Keep the strengths in float32 at least: in half precision they would overflow."""
        strengths = self.strengths
        super()._apply(*args, **kwargs)
        if self.strengths.dtype.itemsize < 4:
            self.strengths = strengths.to(self.strengths.device, torch.float32)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        version = int(state_dict.get(prefix + "format_version", FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise InputError(f"This state was saved in format {version}, by a newer torchreg. Upgrade to load it.")
        if isinstance(loss := self._modules.get("loss"), nn.Module) and not isinstance(loss, DataShapedLoss):
            # Version 0.2 neither trained nor saved a loss's parameters.
            state_dict.update(loss.state_dict(prefix=prefix + "loss.") | state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        unbound = {"_penalties": None, "_bound_to": None, "_step_penalty": None}
        return {**super().__getstate__(), **unbound, "_seen": self._data_seen()}


def _describe_trained(module: Any, found: list[Any]) -> list[Any]:
    """`penalty` asks at every step, and this walk is several times faster than `module.parameters()`."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.requires_grad:
            found.append((id(parameter), parameter.shape, parameter.device, parameter.dtype))
    for child in module._modules.values():
        if child is not None:
            _describe_trained(child, found)
    return found
