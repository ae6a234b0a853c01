"""The layers that read the data itself, and the units and origin that make their inputs standard."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..batch import Batch
from ..data.sample import shuffled
from .calls import CONVOLUTIONS, Affine, inputs_of
from .gram import Rows
from .units import Unit

LARGE = 3.0  # a standard deviation above this is rescaled
SMALL, SMALL_ALONE = 0.5, 0.1  # so is a range below this: of most columns, and of one among larger ones
NARROW = 0.35  # and a standard deviation below this, if most columns are dense
OFF_CENTRE = 0.25  # the columns' root mean square offset, in their units, from which it is taken out
REACH = 10.0  # offsets and spreads up to this do not defeat Adam
USUAL_VARIANCE, USUAL_OFFSET = (0.05, 2.0), 2.0  # of a layer's outputs
CLEARLY = 0.7  # in log variance; pretrained weights must not lose to chance
MOST_OBSERVATIONS = 2**14


class Columns(NamedTuple):
    """(x - mean) / spread is standard. Ordinary columns keep mean 0 and spread 1."""

    mean: Tensor
    spread: Tensor

    @property
    def ordinary(self) -> bool:
        return not self.mean.any() and bool((self.spread == 1).all())

    @property
    def near(self) -> bool:
        """Whether Adam copes with them unaided."""
        return bool(((self.mean.abs() < REACH) & (self.spread < REACH) & (self.spread > REACH**-2)).all())


def describe(values: Tensor) -> Columns:
    """`values` has one row per observation."""
    values = values.double()
    mean, deviation = values.mean(0), values.std(0).nan_to_num(0)
    extent = values.amax(0) - values.amin(0)
    varies = extent > 0
    spread = torch.ones_like(mean)
    # A column that mostly holds one value, as a pixel on the border does, is small by nature and not by its unit.
    dense = (values == values.median(0).values).double().mean(0) < 0.5
    if varies.any():
        usual = deviation[varies].median()
        is_small = extent[varies].median() < SMALL or (usual < NARROW and dense[varies].double().mean() > 0.5)
        spread *= usual if usual > LARGE or is_small else 1
    spread = deviation.where((deviation > LARGE * spread) | (dense & (extent < SMALL_ALONE * spread)), spread)
    return Columns(mean * ((mean / spread).square().mean() > OFF_CENTRE**2), spread)


class Inlet:
    def __init__(self, layer: Affine, inputs: Tensor, raw: Tensor, free_bias: bool) -> None:
        """`raw` marks the columns of `inputs` that no trained parameter has touched."""
        self.layer, self.values = layer, layer.by_column(inputs)
        if len(self.values) > MOST_OBSERVATIONS:
            self.values = self.values[shuffled(len(self.values), 0)[:MOST_OBSERVATIONS].to(inputs.device)]
        mean, spread = self.values.new_zeros(len(raw)), self.values.new_ones(len(raw))
        mean[raw], spread[raw] = (part.to(mean) for part in describe(self.values[:, raw]))
        self.columns = Columns(mean, spread)
        self.free_bias = free_bias
        self.centred = (free_bias or layer.batch_norm is not None) and layer.is_plain and bool(mean.any())
        self.unit = Unit(1 / self._by_weight(spread), *self._damping(inputs.shape[2:]))

    def is_unadapted(self) -> bool:
        """Whether its weights suit standardised inputs clearly better than they suit the inputs as they are."""
        weight, bias = self.layer.weight, 0 if self.layer.bias is None else self.layer.bias

        def misfit(values: Tensor) -> float:
            centre = self._response(values.mean(0)) + bias
            varying = (weight.square() * self._by_weight(values.var(0))).flatten(1).sum(1).mean()
            excess = (varying / varying.clamp(*USUAL_VARIANCE)).log().abs()
            return float(excess + (centre.square().mean() / USUAL_OFFSET**2).log().clamp(min=0))

        return misfit((self.values - self.columns.mean) / self.columns.spread) + CLEARLY < misfit(self.values)

    def adapt(self) -> None:
        """Make the layer do to the inputs what it has so far done to standardised ones."""
        self.layer.weight.copy_(self.unit.to_parameter(self.layer.weight))
        if self.centred:
            self._shift_bias(-1)

    @contextmanager
    def centring(self) -> Iterator[None]:
        """The same function, with the bias standing for the output at the inputs' mean instead of at zero."""
        module, mean = self.layer.module, self.columns.mean
        padding = self._padding()

        def centre(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            inputs = F.pad(args[0], padding) if padding else args[0].to_dense()
            return inputs - mean.view(-1, *[1] * (self.layer.weight.ndim - 2)), *args[1:]

        with ExitStack() as stack:
            if self.centred:
                self._shift_bias(1)
                stack.callback(self._shift_bias, -1)
                stack.enter_context(module.register_forward_pre_hook(centre))
                if padding:  # the hook pads, since the zeros must lose the mean as well
                    stack.callback(setattr, module, "padding", module.padding)
                    module.padding = 0  # type: ignore[assignment]
            yield

    def _shift_bias(self, sign: int) -> None:
        shift = sign * self._response(self.columns.mean)
        if self.free_bias and self.layer.bias is not None:
            self.layer.bias.add_(shift)
        else:
            self.layer.batch_norm.running_mean.sub_(shift)

    def _response(self, inputs: Tensor) -> Tensor:
        """To the same value at every tap."""
        return (self.layer.weight.double() * self._by_weight(inputs)).flatten(1).sum(1).to(inputs)

    def _by_weight(self, by_column: Tensor) -> Tensor:
        weight, groups = self.layer.weight, getattr(self.layer.module, "groups", 1)
        rows = by_column.view(groups, -1).repeat_interleave(len(weight) // groups if groups > 1 else 1, 0)
        return rows.view(*rows.shape, *[1] * (weight.ndim - 2))

    def _padding(self) -> list[int]:
        module: Any = self.layer.module
        zeros = isinstance(module, CONVOLUTIONS) and module.padding_mode == "zeros"
        return module._reversed_padding_repeated_twice if zeros and any(module._reversed_padding_repeated_twice) else []

    def _damping(self, extent: torch.Size) -> tuple[Tensor | None, Tensor | None]:
        """Whiten what centring leaves of the offset: all of it without a free bias, and else its zero padding."""
        weight, padding = self.layer.weight, self._padding()
        if not self.columns.mean.any() or (self.centred and not padding):
            return None, None
        taps = math.prod(weight.shape[2:])
        inside = weight.new_ones(taps, 1)  # for each tap and position, whether it falls on the data
        if padding:
            module: Any = self.layer.module
            convolve = getattr(F, f"conv{len(extent)}d")
            single_taps = torch.eye(taps, dtype=weight.dtype, device=weight.device).view(taps, 1, *weight.shape[2:])
            image = F.pad(weight.new_ones(1, *extent), padding)
            inside = convolve(image, single_taps, stride=module.stride, dilation=module.dilation).flatten(1)
        left = inside.double() - float(self.centred)
        values, vectors = torch.linalg.eigh(left @ left.T / left.shape[1])
        offsets = self._by_weight(self.columns.mean / self.columns.spread).flatten(1)
        kept = (1 + offsets.square().sum(1, keepdim=True) * values.clamp(min=0)).rsqrt()
        return F.normalize(offsets)[..., None], ((vectors * (1 - kept[:, None])) @ vectors.T).to(weight)


def find_inlets(layers: list[Affine], rows: Rows, probe: Batch, penalised: tuple[str, ...]) -> list[Inlet]:
    """One for each layer with some input column that is data, or a frozen function of it."""
    usual = inputs_of(layers, rows.layout.model, [probe])
    weights = rows.layout.read()
    # NaN marks whatever a trained parameter reaches, even behind a dead unit.
    rows.layout.write(torch.full_like(weights, torch.nan))
    marked = inputs_of(layers, rows.layout.model, [probe], may_fail=True)
    rows.layout.write(weights)
    raw = {}
    for layer in (layer for layer in layers if layer in usual and layer in marked):
        values = layer.by_column(usual[layer])
        same = (values == layer.by_column(marked[layer])).all(0)
        if values[:, same].any():
            raw[layer] = same
    inputs = inputs_of(list(raw), rows.layout.model, rows.chunks()) if raw else {}
    return [
        Inlet(layer, values, raw[layer], layer.bias is not None and layer.bias_name not in penalised)
        for layer, values in inputs.items()
    ]
