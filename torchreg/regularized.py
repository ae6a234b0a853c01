"""The front door."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .data.examples import Examples
from .data.graph import as_examples
from .data.loaders import check_ends
from .data.reader import Unpack
from .errors import FitError, InputError
from .fitting import check_data_shaped, check_options, inspect, prepare, run
from .inspection.record import Inspection, in_row_order
from .memory import checked_limit
from .networks import methods
from .networks.attached import Attached, Counted
from .networks.monitor import Run
from .networks.objective import own_loss
from .networks.step_penalty import check_optimizer, full_penalty, reaching_all, step_penalty
from .networks.tuner import OnlineTuner, is_due
from .plan import judge
from .problem.example_loss import DataShapedLoss, LossFunction
from .regularizers.l2 import L2
from .regularizers.penalties import AnyRegularizer, Penalties, Strengths
from .report import Reporter, log_step
from .result import Result, Step
from .tuning.request import DataShapedModel, FitRequest, Trainer
from .wrapped.guard import full_precision, modes_kept, random_state_kept, undone_on_error
from .wrapped.layout import Layout, checked_module

FORMAT_VERSION = 1
ATTACHED = "attached"  # the key of an attached run in a `state_dict`, which has it only then
Parallel = nn.parallel.DistributedDataParallel


class Regularized(nn.Module):
    """A model with a loss and a regularizer, whose strength is learned from the training data.

    The objective is `mean_i loss(model(x_i), y_i) + sum_j strength_j * r_j(parameters) / n`.

    Args:
        model: Any smooth module. It is trained in place, and `reg(x)` is `model(x)`.
        loss: A smooth `torch.nn` loss, or a function `(output, target)` that gives one loss per example.
            On a network it may return the batch's mean, or be left out if the model returns its own loss.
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
    adds_penalty: bool  # whether `penalty` has been called, for those who run a loop that is not theirs

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None = None,
        regularizer: AnyRegularizer = L2(),
        strength: Any = None,
        unpack: Unpack | None = None,
    ) -> None:
        super().__init__()
        self.model, self.unpack = checked_module(model), unpack
        if loss is None:
            loss, self.unpack = own_loss, unpack or _whole_batch
        # Kept out of the module tree: their tensors are settings, not state.
        self.__dict__.update(loss=loss, regularizer=regularizer, _penalties=None, _step_penalty=None)
        self.__dict__.update(_result=None, _attached=None, _saved_run=None, adds_penalty=False)
        if isinstance(loss, DataShapedLoss) or (isinstance(loss, nn.Module) and list(loss.parameters())):
            self._modules["loss"] = loss
        penalties = self.penalties
        device = penalties.layout.device
        self.register_buffer(
            "strengths", torch.full((penalties.size,), torch.nan, dtype=penalties.dtype, device=device)
        )
        self.register_buffer("examples", torch.zeros((), dtype=torch.long, device=device))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long, device=device))
        self.register_buffer("format_version", torch.full((), FORMAT_VERSION, device=device))
        if strength is not None:
            self.strength = strength

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._modules["model"]
        assert model is not None
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return model(*args, **kwargs)
        parallel = model if isinstance(model, Parallel) else Parallel._get_active_ddp_module()
        if parallel is None or not parallel.find_unused_parameters or self.__dict__["_attached"] is not None:
            return model(*args, **kwargs)
        with self.penalties.layout.model.register_forward_hook(
            lambda _, __, output: reaching_all(self.penalties, output)
        ):
            return model(*args, **kwargs)

    @property
    def result(self) -> Result | None:
        """Of the latest `fit`, `update` or attached run; None before its first reading."""
        attached = self.__dict__["_attached"]
        return self.__dict__["_result"] if attached is None else attached.result()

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
        """`strength / n`: for `L2`, the `weight_decay` of SGD or Adam (not AdamW) on the penalised parameters.

        After `attach`, the `weight_decay` for the optimizer that was attached.
        """
        if self.__dict__["_attached"] is not None:
            return None if (result := self.result) is None else result.weight_decay
        strength = self.strength
        return None if strength is None or not self.examples else strength / self.examples

    def penalty(self) -> Tensor:
        """`sum_j strength_j * r_j / n`, to add to a mean loss. Zero until the data has been seen."""
        strengths, examples = self._buffers["strengths"], self._buffers["examples"]
        assert strengths is not None and examples is not None
        self.adds_penalty = True
        if torch.compiler.is_compiling():
            bound: Any = self._penalties or self.penalties
            return full_penalty(bound, bound.unpack((strengths / examples).nan_to_num(0, 0, 0).to(bound.layout.device)))
        # The objects are kept beside their ids, so that no id is used again.
        penalties = self.penalties
        key = (id(penalties), id(strengths), strengths._version, id(examples), examples._version)
        cached = self.__dict__["_step_penalty"]
        if cached is None or cached[0] != key:
            _check_unsharded(self.model)
            if any(getattr(module, "sparse", False) is True for module in self.model.modules()) and not examples:
                return strengths.new_zeros((), requires_grad=True)  # so that SparseAdam lives to hear why it cannot be
            with torch.inference_mode(False):
                per_example = (strengths / examples).nan_to_num(0, 0, 0).to(penalties.layout.device)
                cached = (key, step_penalty(penalties, penalties.unpack(per_example)), penalties, strengths, examples)
            self.__dict__["_step_penalty"] = cached
        return cached[1]()

    def attach(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        loader: Any,
        *,
        epochs: float | None = None,
        steps: int | None = None,
        validation: Any = None,
        writer: Any = None,
        memory_limit: int | None = None,
    ) -> Any:
        """Learn the optimizer's weight decay while your loop runs. Returns the loader that the loop must read.

        The decay is decoupled, as AdamW's is, whatever the optimizer. It replaces the optimizer's own on the weights
        that the regularizer names. A run whose state was loaded from a `state_dict` goes on from there.

        Args:
            optimizer: Your optimizer, or several that step together.
            loader: The training batches. Up to 15% of the rows are held back for the first part of the run.
            epochs: The run's length, in passes over the loader.
            steps: Or its length in steps of the optimizer, for a loader without a length.
            validation: Batches that the loop does not train on. With them, nothing is held back.
            writer: A TensorBoard `SummaryWriter`.
            memory_limit: As in `fit`.
        """
        optimizers: Any = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        batches = Counted(self.attach_run(Run(optimizers, loader, epochs, steps, validation, writer), memory_limit))
        return iter(batches) if isinstance(loader, Iterator) else batches

    def attach_run(self, run: Run, memory_limit: int | None = None) -> Attached:
        """`attach`, for a trainer that manages the loader itself."""
        check_data_shaped(self.model, own_loop=True)
        attached = Attached(
            self.loss, self.penalties, self.unpack, run, checked_limit(memory_limit, self.penalties.layout.device)
        )
        attached.start(self.__dict__["_saved_run"])
        self.detach()
        self.__dict__.update(_attached=attached)
        return attached

    def detach(self) -> None:
        """Give the optimizer its own weight decay back. `result` stays."""
        result, attached = self.result, self.__dict__["_attached"]
        if attached is not None:
            attached.stop()
            attached.monitor.split.holding = False
        self.__dict__.update(_result=result, _attached=None, _saved_run=None)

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
        layout, known = penalties.layout, self._known_strengths() if method == "fixed" else None
        _check_unsharded(layout.model)
        check_options(method, path, known is not None, trainer)
        check_data_shaped(layout.model, own_loop=trainer is not None)
        own_loop = None if trainer is None else self._own_loop(trainer)
        with (
            full_precision(layout.device),
            modes_kept(self),
            undone_on_error(self, replaces_own=True),
            self._data_forgotten_on_error(),
            closing(Reporter(writer, progress)) as reporter,
        ):
            self.model.eval()
            limit = checked_limit(memory_limit, layout.device)
            examples = as_examples(data, layout, self.unpack, sample_weight, groups, limit)
            request = FitRequest(self.loss, penalties, examples, method, known, reporter, limit, own_loop, path, rule)
            if layout.wide != torch.float64 and not judge(request).obstacle:
                options = {"sample_weight": sample_weight, "groups": groups, "writer": writer, "progress": progress}
                return self._fit_on_cpu(data, method=method, path=path, rule=rule, memory_limit=limit, **options)
            outcome = run(request)
            if not torch.stack(outcome.theta.aminmax()).to(layout.dtype).isfinite().all():
                raise FitError(f"The fit diverged: its weights are not finite in {layout.dtype}. Rescale the data.")
            reporter.finish(outcome.result)
            self.penalties.layout.write(outcome.theta)  # an adaptive model may have changed shape
            self._use(outcome.strengths, outcome.result.n)
        self.detach()
        self.__dict__["_result"] = outcome.result
        return outcome.result

    def inspect(
        self, data: Any, *, sample_weight: Any = None, groups: Any = None, memory_limit: int | None = None
    ) -> Inspection:
        """What the fit knows of each training row and of its own uncertainty. Pass the arguments that `fit` had."""
        penalties, strengths = self.penalties, self._known_strengths()
        if strengths is None or not self.examples:
            raise InputError("inspect describes a fitted model. Call fit first, and then inspect with the same data.")
        layout = penalties.layout
        if layout.wide != torch.float64:
            return self._cpu_copy().inspect(data, sample_weight=sample_weight, groups=groups, memory_limit=memory_limit)
        with full_precision(layout.device), modes_kept(self), random_state_kept(layout.device, data):
            self.model.eval()
            examples = Examples(in_row_order(data), layout, self.unpack, sample_weight, groups)
            limit, quiet = checked_limit(memory_limit, layout.device), Reporter(progress=False)
            path = "general" if (result := self.result) and result.path == "general" else None  # as the fit was judged
            request = FitRequest(self.loss, penalties, examples, "fixed", strengths, quiet, limit, path=path)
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
        if self.__dict__["_attached"] is not None:
            raise InputError("attach already learns the decay, so the loop needs neither update nor penalty.")
        if optimizer is not None:
            check_optimizer(optimizer, penalties)
        if not is_due(calls + 1):
            self.updates = self.updates + 1
            return None
        check_data_shaped(layout.model, own_loop=True)
        _check_unsharded(layout.model)
        with (
            full_precision(layout.device),
            modes_kept(self),
            random_state_kept(layout.device, data),
            self._data_forgotten_on_error(),
        ):
            self.model.eval()
            limit = checked_limit(memory_limit, layout.device)
            if not calls:
                check_ends(data)
            examples = as_examples(data, layout, self.unpack, sample_weight, None, limit)
            if not calls:
                prepare(loss, examples)
            if not penalties.prepared:
                penalties.prepare(examples)
            reporter, earlier = Reporter(progress=False), self.result
            reporter.steps += earlier.history if calls and earlier is not None else ()
            outcome = methods.update(
                OnlineTuner(loss, penalties, examples, limit), self._known_strengths(), calls, reporter
            )
            self.updates = self.updates + 1
            if outcome is None:
                return None
            self._use(outcome.strengths, outcome.result.n)
        self.__dict__["_result"] = result = outcome.result
        if writer is not None:
            log_step(writer, result.history[-1], result.strength_by_name, calls if step is None else step)
        return result.history[-1]

    def _cpu_copy(self) -> "Regularized":
        """Exact fits need float64, which Apple's MPS has not."""
        return copy.deepcopy(self).cpu()

    def _fit_on_cpu(self, data: Any, **options: Any) -> Result:
        twin, device = self._cpu_copy(), self.penalties.layout.device
        result = twin.fit(data, **options).to(device)
        self.detach()
        self.load_state_dict(twin.state_dict())
        self.__dict__.update(_result=result, _penalties=None, _seen=twin._data_seen())
        return result

    def _own_loop(self, train: Callable[["Regularized", float], object]) -> Trainer:
        modes = [(module, module.training) for module in self.modules()]

        def run_for(strengths: Strengths | None, n: int, fraction: float) -> None:
            self._use(strengths, n)
            with modes_kept(self), torch.enable_grad():
                for module, training in modes:
                    module.training = training
                self.adds_penalty = False
                train(self, fraction)
            if not self.adds_penalty:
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
        return penalties.unpack(self.strengths.to(penalties.layout.device, penalties.layout.wide, copy=True))

    def _store(self, strengths: Strengths) -> None:
        self.strengths = self.penalties.pack(strengths).to(self.penalties.dtype)

    def _apply(self, *args: Any, **kwargs: Any) -> "Regularized":
        """Keep the strengths in float32 at least: in half precision they would overflow."""
        strengths = self.strengths
        super()._apply(*args, **kwargs)
        if isinstance(self.loss, nn.Module) and "loss" not in self._modules:  # its class weights move with the model
            self.loss._apply(*args, **kwargs)
        if self.strengths.dtype.itemsize < 4:
            self.strengths = strengths.to(self.strengths.device, torch.float32)
        self._rebind()
        return self

    def _rebind(self) -> None:
        """A compiled `penalty` cannot bind the regularizer itself. What is wrong is said when it is next used."""
        with suppress(InputError):
            _ = self.penalties

    @property
    def run_state(self) -> dict[str, Any] | None:
        """Of an attached run, as plain data. `state_dict` holds it too, and the next `attach` goes on from it."""
        attached = self.__dict__["_attached"]
        return self.__dict__["_saved_run"] if attached is None else attached.state

    @run_state.setter
    def run_state(self, state: dict[str, Any] | None) -> None:
        self.__dict__["_saved_run"] = state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (state := self.run_state) is not None:  # as a tensor, which every format of checkpoint can hold
            destination[prefix + ATTACHED] = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        version = int(state_dict.get(prefix + "format_version", FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise InputError(f"This state was saved in format {version}, by a newer torchreg. Upgrade to load it.")
        if isinstance(loss := self._modules.get("loss"), nn.Module) and not isinstance(loss, DataShapedLoss):
            # Version 0.2 neither trained nor saved a loss's parameters.
            state_dict.update(loss.state_dict(prefix=prefix + "loss.") | state_dict)
        saved = state_dict.pop(prefix + ATTACHED, None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        state, attached = None if saved is None else json.loads(bytes(saved.tolist())), self.__dict__["_attached"]
        if attached is None:
            self.__dict__["_saved_run"] = state
        elif state is not None and not attached.state["done"]:  # a run under way only takes the weights
            attached.start(state)

    def __getstate__(self) -> dict[str, Any]:
        unbound = {"_penalties": None, "_bound_to": None, "_step_penalty": None}
        run = {"_attached": None, "_result": self.result, "_saved_run": self.run_state}
        return {**super().__getstate__(), **unbound, **run, "_seen": self._data_seen()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_attached": None, "_result": None, "_saved_run": None, "adds_penalty": False} | state)
        if "_modules" in vars(self.model):  # unless the model holds this wrapper, and is itself still being built
            self._rebind()


def _whole_batch(batch: Any) -> tuple[Any, None]:
    return tuple(batch) if isinstance(batch, list) else batch, None


def _check_unsharded(model: nn.Module) -> None:
    if any(hasattr(module, "reshard") for module in model.modules()):
        raise InputError("A model under fully_shard cannot take a penalty. Use reg.attach(optimizer, loader, ...).")


def _describe_trained(module: Any, found: list[Any]) -> list[Any]:
    """`penalty` asks at every step, and this walk is several times faster than `module.parameters()`."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.requires_grad:
            found.append((id(parameter), parameter.shape, parameter.device, parameter.dtype))
    for child in module._modules.values():
        if child is not None:
            _describe_trained(child, found)
    return found
