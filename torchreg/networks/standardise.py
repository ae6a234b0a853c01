"""Let a network train on data of any origin and scale as it would on standardised data.

Only the initial weights and the coordinates of Adam's steps change. The objective stays the user's.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise, zip_longest
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..tensors import flatten_outputs, leaves
from ..wrapped.layout import Layout
from ..wrapped.trace import Call, traced
from .forces import BEGUN
from .objective import BatchNorm, Objective

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
ORDINARY = 3.0  # a scale within this factor of 1 is left alone
OFF_CENTRE = 0.25  # the inputs' root mean square offset, in their units, from which it is taken out
REACH = 10.0  # scales and offsets up to this do not defeat Adam
NEW_GAIN = 3**-0.5  # of a layer as PyTorch initialises it
MAD_TO_DEVIATION = 1.48  # of a normal distribution


class Layer(NamedTuple):
    """`weight @ input + bias` inside a module that is called once. `bias` is None unless it is trained."""

    call: Call
    weight: str
    bias: str | None
    norm: Any  # the batch normalisation that follows, if one does, and takes out its outputs' mean and scale


class Standardiser:
    """Adapts the weights to a sample of the data. The model is in eval mode, without gradients.

    `units` are the steps of parameters for a step of 1 on standard data. `in_reach` is False if an unusual scale
    is left that no layer could take up.
    """

    def __init__(self, objective: Objective, layout: Layout, sample: Batch, penalised: tuple[str, ...], anchored: bool):
        self.objective, self.sample = objective, sample
        self.trained: dict[str, Tensor] = dict(layout.trained)
        self.units: dict[str, Tensor] = {}
        self.centres: list[tuple[Layer, Tensor]] = []
        self.layers, first = self._trace()
        parts, loss, at = objective.predict(sample)
        blind = float(at([part.mean(0).expand_as(part) for part in parts]).mean.detach())
        # Weights that are their own centre, have running statistics or beat a constant were trained on data like this.
        trained = anchored or any(getattr(part, "num_batches_tracked", 0) for part in layout.model.modules())
        movable, self.in_reach = not (trained or loss.mean < blind - BEGUN * abs(blind)), True
        readers = [layer for at, layer in enumerate(self.layers) if not at or not layer.call.inputs[0].requires_grad]
        for layer in readers:
            self._standardise_inputs(layer, layer.bias is not None and layer.bias not in penalised, movable)
        unusual = self._standardise_outputs() or bool(self.units)
        if unusual:
            self._rebalance(movable)
        self.in_reach &= self._inputs_in_reach(first, readers)

    def _trace(self) -> tuple[list[Layer], Call | None]:
        name_of = {id(parameter): name for name, parameter in self.trained.items()}
        modules = [
            part
            for part in self.objective.modules()
            if isinstance(part, BatchNorm) or name_of.keys() & map(id, part._parameters.values())
        ]
        with traced(modules, copy=True) as calls, torch.enable_grad():
            self.objective(*self.sample.args, **self.sample.kwargs)
        counts, layers = Counter(call.module for call in calls), []
        for call, following in zip_longest(calls, calls[1:]):
            affine = isinstance(call.module, (nn.Linear, nn.RNNBase, *CONVOLUTIONS)) and counts[call.module] == 1
            suffixes = ("", "_ih_l0", "_ih_l0_reverse") if affine and isinstance(call.inputs[0], Tensor) else ()
            norm = following.module if following and isinstance(following.module, BatchNorm) else None
            for suffix in suffixes:
                weight, bias = (
                    name_of.get(id(call.module._parameters.get(kind + suffix))) for kind in ("weight", "bias")
                )
                if weight is not None:
                    layers.append(Layer(call, weight, bias, norm))
        return layers, calls[0] if calls else None

    def _standardise_inputs(self, layer: Layer, free_bias: bool, movable: bool) -> None:
        weight, module, values = self.trained[layer.weight], layer.call.module, layer.call.inputs[0].detach().to_dense()
        values = values.movedim(1, -1) if isinstance(module, CONVOLUTIONS) else values
        mean, spread, varies = _columns(values.reshape(-1, values.shape[-1]))
        padded = getattr(module, "padding_mode", None) == "zeros" and module.padding != (0,) * (weight.ndim - 2)
        stock = type(module).forward in {kind.forward for kind in (nn.Linear, nn.RNN, nn.GRU, nn.LSTM, *CONVOLUTIONS)}
        mean *= (mean / spread).square().mean() > OFF_CENTRE**2
        if padded or not stock or not (free_bias or layer.norm is not None):  # then the offset is part of the signal
            self.in_reach &= bool((mean / spread)[varies].square().mean().nan_to_num(0) < REACH**2)
            mean, spread = 0 * mean, _unusual((spread * mean.abs()).sqrt()).maximum(spread)
        if not mean.any() and (spread == 1).all():
            return
        spread = spread.where(varies, spread.maximum(mean.abs()))  # or its rounding errors would pass for a signal
        layer = layer if free_bias else layer._replace(bias=None)
        mean, spread = mean.float().to(weight.device), _by_weight(layer, weight, spread.float().to(weight.device))
        self.units[layer.weight] = 1 / spread
        self.centres += [(layer, mean)] if mean.any() else []
        # New weights suit standard inputs. Trained ones already give outputs of an ordinary size.
        offset = _size(self._response(layer, mean) + (0 if layer.bias is None else self.trained[layer.bias]))
        misfit = abs(math.log(_gain(weight * spread))) + math.log(max(offset, 1.0))
        if movable and abs(math.log(_gain(weight))) < misfit:
            weight /= spread
            self._shift(layer, -mean)

    @contextmanager
    def centred(self) -> Iterator[None]:
        """The same function, with each bias standing for the output at its inputs' mean instead of at zero."""

        def centre(mean: Tensor, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            inputs = args[0].to_dense()
            trailing = len(module.kernel_size) if isinstance(module, CONVOLUTIONS) else 0
            return inputs - mean.to(inputs).view(-1, *[1] * trailing), *args[1:]

        with ExitStack() as stack:
            for layer, mean in self.centres:
                self._shift(layer, mean)
                stack.callback(self._shift, layer, -mean)
            for module, mean in {layer.call.module: mean for layer, mean in self.centres}.items():
                stack.enter_context(module.register_forward_pre_hook(partial(centre, mean)))
            yield

    def _shift(self, layer: Layer, inputs: Tensor) -> None:
        """Add the layer's response to `inputs` to its output."""
        if layer.bias is not None:
            self.trained[layer.bias].add_(self._response(layer, inputs))
        elif layer.norm is not None:
            layer.norm.running_mean.sub_(self._response(layer, inputs))

    def _response(self, layer: Layer, inputs: Tensor) -> Tensor:
        weight = self.trained[layer.weight]
        return (weight * _by_weight(layer, weight, inputs)).flatten(1).sum(1)

    def _standardise_outputs(self) -> bool:
        """Start at the targets' centre and scale, or for counts at their log mean. True if that scale is unusual."""
        parts, loss, _ = self.objective.predict(self.sample)
        outputs, targets = flatten_outputs(parts, self.sample.size).detach(), self.sample.targets
        labels = isinstance(self.objective.function, nn.CrossEntropyLoss | nn.NLLLoss | nn.BCELoss | nn.KLDivLoss)
        if not self.layers or labels or not isinstance(targets, Tensor) or targets.numel() != outputs.numel():
            return False
        last, targets = self.layers[-1], targets.reshape(outputs.shape).cpu().double()
        targets = targets if self.sample.weights is None else targets[self.sample.weights.cpu() > 0]
        centre = targets.quantile(0.5, 0) if last.bias is not None else 0 * targets[0]
        deviations = (targets - centre).abs()
        spread = MAD_TO_DEVIATION * float(deviations.flatten().quantile(0.5)) or float(deviations.mean()) or 1.0
        own = leaves(self._trace()[0][-1].call.output)[0].detach()
        gain = _size(outputs - outputs.mean(0)) / _size(own - own.mean(0))  # the model may go on to scale its output
        unit = float(_unusual(torch.tensor(spread / gain, device="cpu")))
        if unit == 1 and (centre - outputs.mean(0).cpu()).abs().max() < ORDINARY * spread:
            return False
        tensors = [self.trained[name] for name in (last.weight, last.bias) if name is not None]
        given = [tensor.clone() for tensor in tensors]

        def loss_from(scale: float, level: Tensor) -> float:
            torch._foreach_copy_(tensors, [scale * tensor for tensor in given])
            for bias in tensors[1:]:
                shift = (level - self._outputs().mean(0).cpu()) / gain
                bias += (
                    (shift.view(len(bias), -1).mean(1) if len(shift) % len(bias) == 0 else shift.mean())
                    .to(bias.dtype)
                    .to(bias.device)
                )
            return float(self.objective.predict(self.sample).loss.mean.detach().nan_to_num(math.inf))

        rates = targets.mean(0).log().nan_to_num(0, 0, 0)
        as_given = float(loss.mean.detach().nan_to_num(math.inf))
        as_rates = loss_from(1.0, rates) if (targets >= 0).all() else math.inf
        as_values = loss_from(unit, centre)
        counts = as_rates < as_values - abs(as_values) / 2 or (as_rates < 0 < as_values) or as_values == math.inf
        if counts:
            loss_from(1.0, rates)
        if as_given < (as_rates if counts else as_values / 1.5):  # as in a second fit
            torch._foreach_copy_(tensors, given)
        return not counts and unit != 1

    def _rebalance(self, movable: bool) -> None:
        """Share an unusual scale among layers that can pass it on, as those around a ReLU can, and step by it.

        One L2 strength is least when such layers are equally large, and Adam would not get there.
        """
        runs, before = [self.layers[:1]], self._outputs()
        for pair in pairwise(self.layers if movable else ()):
            self._rescale(pair, [2, 0.5])  # powers of 2 leave no rounding behind
            linked = _size(self._outputs() - before) < 1e-4 * _size(before - before.mean(0)) and pair[0].norm is None
            self._rescale(pair, [0.5, 2])
            runs += [] if linked else [[]]
            runs[-1].append(pair[1])
        for run in runs:
            logs = [math.log(_gain(self.trained[layer.weight])) for layer in run]
            self._rescale(run, [math.exp(sum(logs) / len(logs) - log) for log in logs])
        for layer in self._trace()[0]:
            weight, output = self.trained[layer.weight], leaves(layer.call.output)[0].detach()
            unit = self.units.get(layer.weight, weight.new_ones((), dtype=torch.float32))
            self.units[layer.weight] = unit * _unusual(unit.new_tensor(_gain(weight / unit)))
            if layer.bias is not None and isinstance(output, Tensor):
                self.units[layer.bias] = _unusual(unit.new_tensor(_size(output - output.mean(0)) / NEW_GAIN))

    def _rescale(self, run: Any, factors: list[float]) -> None:
        """A bias grows as its layer's output does, by all the factors so far."""
        for layer, factor, product in zip(run, factors, accumulate(factors, mul), strict=True):
            self.trained[layer.weight].mul_(factor)
            if layer.bias is not None:
                self.trained[layer.bias].mul_(product)

    def _outputs(self) -> Tensor:
        return flatten_outputs(self.objective(*self.sample.args, **self.sample.kwargs), self.sample.size)

    def _inputs_in_reach(self, first: Call | None, readers: list[Layer]) -> bool:
        """Unusual inputs that no affine layer reads are in reach only of a normalisation, above its epsilon."""
        inputs = [tensor for tensor in leaves(self.sample[:2]) if tensor.is_floating_point() and tensor.ndim]
        read = [layer.call.inputs[0].detach().to_dense().cpu() for layer in readers]
        if any(not layer.call.inputs[0].requires_grad for layer in readers):
            return True
        inputs = [part for part in inputs if not any(torch.isin(part.flatten()[-1:].cpu(), seen) for seen in read)]
        columns = [_columns(tensor.reshape(len(tensor), -1)) for tensor in inputs]
        if first is not None and isinstance(first.module, BatchNorm | nn.LayerNorm | nn.GroupNorm):
            return all(spread.min() ** 2 > first.module.eps for _, spread, _ in columns)
        return all(max(mean.abs().max(), spread.max(), 1 / spread.min()) < REACH**2 for mean, spread, _ in columns)


def _columns(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the unit of each column, and whether it varies."""
    values = values[:: len(values) // 2**14 | 1].cpu().double()
    spread, extent = values.std(0).nan_to_num(0), values.amax(0) - values.amin(0)
    varies = extent > 0
    # A column that mostly holds one value, as a flag or a border pixel does, is small by nature, not by its unit.
    sparse = (values == values.quantile(0.5, 0)).double().mean(0) > 0.5
    spread = spread.where(~sparse, (extent / 2).clamp(max=1).maximum(spread))
    usual = spread[varies].quantile(0.5) if varies.any() else 1.0
    return values.mean(0), _unusual(spread.where(~sparse, spread.clamp(min=usual))), varies


def _by_weight(layer: Layer, weight: Tensor, columns: Tensor) -> Tensor:
    groups = getattr(layer.call.module, "groups", 1)
    rows = columns.view(groups, -1).repeat_interleave(len(weight) // groups if groups > 1 else 1, 0)
    return rows.view(*rows.shape, *[1] * (weight.ndim - 2))


def _unusual(scale: Tensor) -> Tensor:
    return scale.where((scale > ORDINARY) | ((scale < 1 / ORDINARY) & (scale > 1e-15)), 1)


def _gain(weight: Tensor) -> float:
    """About 1 for new weights."""
    return _size(weight) * math.sqrt(weight[0].numel()) / NEW_GAIN


def _size(values: Tensor) -> float:
    return max(float(values.float().norm()) / math.sqrt(values.numel()), 1e-30)
