"""Share an unusual scale among the layers that can pass it on, as those around a ReLU can.

The outputs stay as they are, and one L2 strength is least when such layers are equally large. Adam would not get there.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .calls import Affine
from .units import Unit

Run = list[Affine]
LARGE_GAIN = 10.0


def linked_runs(layers: list[Affine], outputs: Callable[[], Tensor]) -> list[Run]:
    """Split the layers wherever doubling one and halving the next changes the outputs."""
    runs, before = [layers[:1]], outputs()
    for pair in pairwise(layers):
        rescale(list(pair), [2, 0.5])  # powers of 2 leave no rounding behind
        linked = torch.allclose(outputs(), before, rtol=0, atol=1e-5 * float(before.std(0).mean()))
        rescale(list(pair), [0.5, 2])
        # In eval mode, a new batch normalisation passes on a scale that in training it takes out.
        runs += [] if linked and pair[0].stage == pair[1].stage else [[]]
        runs[-1].append(pair[1])
    return [run for run in runs if len(run) > 1]


def share(run: Run, units: dict[str, Unit], move_weights: bool) -> None:
    rescale_units(run, [1] * len(run), units)
    # Weights that were trained before have shared the scale in their own way, which the units must follow.
    sizes = [_gain(layer, units) for layer in run]
    if all(sizes):
        rescale_units(run, [1 / factor for factor in _evening(sizes)], units)
    if move_weights:
        factors = _evening([_size(units[layer.weight_name].scale) for layer in run])
        rescale_units(run, factors, units)
        rescale(run, factors)


def follow(layer: Affine, units: dict[str, Unit]) -> None:
    """Let the steps keep up with weights that were left large, as they can be before a normalisation."""
    if (gain := _gain(layer, units)) > LARGE_GAIN:
        rescale_units([layer], [gain], units)


def rescale(run: Run, factors: list[float]) -> None:
    for _, parameter, factor in _factors(run, factors):
        parameter.mul_(factor)


def rescale_units(run: Run, factors: list[float], units: dict[str, Unit]) -> None:
    for name, parameter, factor in _factors(run, factors):
        units[name] = units.get(name, Unit(parameter.new_ones(()))).times(factor)


def _factors(run: Run, factors: list[float]) -> Iterator[tuple[str, Tensor, float]]:
    """A bias grows as its layer's output does, by all the factors so far."""
    product = 1.0
    for layer, factor in zip(run, factors, strict=True):
        product *= factor
        yield layer.weight_name, layer.weight, factor
        if layer.bias_name is not None and layer.bias is not None:
            yield layer.bias_name, layer.bias, product


def _gain(layer: Affine, units: dict[str, Unit]) -> float:
    """In standard coordinates, where it is about 1 for new weights."""
    return _size(layer.weight / units[layer.weight_name].scale) * math.sqrt(layer.weight[0].numel())


def _evening(sizes: list[float]) -> list[float]:
    common = math.exp(sum(map(math.log, sizes)) / len(sizes))
    return [common / size for size in sizes]


def _size(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())
