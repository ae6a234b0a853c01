"""Inner products of the examples' parameter gradients, in memory that does not grow with their product.

Example i has the row j_i = J_i^T v_i: the gradient of its outputs along a direction v_i. A weight that one
`nn.Linear` applies once per example has the rank-one gradient g_i a_i^T, so its share of j_i . j_k is
(g_i . g_k)(a_i . a_k). Other gradients are folded, with random signs, into a short sketch: an embedding's straight
from the rows that it looked up, and the rest after forming them for a few examples at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..tensors import flatten_outputs
from ..wrapped.jacobian import Forward, derivatives
from ..wrapped.layers import differentiable
from ..wrapped.layout import Layout
from ..wrapped.trace import Call, traced

SKETCH_COLUMNS = 8191  # a prime, so that no shape folds onto itself; products then err by about 1%
CPU_CHUNK_BYTES = 2**26  # larger chunks of gradients are no faster

ByName = Mapping[str, Tensor]
Factors = dict[str, tuple[Tensor, Tensor]]  # of each weight: its layer's inputs or ids, and its output's gradients


class Products(NamedTuple):
    gram: Tensor  # (m, m): sum_p j_ip j_kp unit_p^2
    along: Tensor  # (m,): j_i . offset


class Gradients:
    """Of some batches, each with a (rows, outputs) matrix of directions. `limit` is in bytes."""

    def __init__(self, layout: Layout, batches: list[Batch], directions: list[Tensor], limit: float) -> None:
        self.layout, self.pairs, self.limit = layout, list(zip(batches, directions, strict=True)), limit
        self.dtype = torch.promote_types(layout.dtype, torch.float32)

    def combined(self, factors: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
        """sum_i factor_i j_i."""
        weights: list[Tensor] = [self.layout.trained[name] for name in names]
        total = [torch.zeros_like(weight, dtype=self.dtype) for weight in weights]
        for (batch, along), part in zip(self.pairs, factors.split([len(v) for _, v in self.pairs]), strict=True):
            torch._foreach_add_(total, derivatives(self._total(batch, along * part[:, None].to(along)), weights))
        return dict(zip(names, total, strict=True))

    def products(self, offsets: ByName, units: ByName) -> Products:
        """Over the parameters in `offsets`. A unit broadcasts to its parameter, and is 1 unless given."""
        size = sum(len(along) for _, along in self.pairs)
        gram = torch.zeros(size, size, dtype=self.dtype, device=self.layout.device)
        along, factors = gram.new_zeros(size), self._factors(list(offsets))
        for name, (inputs, slopes) in factors.items():
            if inputs.is_floating_point():
                scaled = inputs * units.get(name, 1)
                gram.addcmul_(scaled @ scaled.T, slopes @ slopes.T)
                along += ((inputs @ offsets[name].to(self.dtype).T) * slopes).sum(1)
        rest = [name for name in offsets if name not in factors or not factors[name][0].is_floating_point()]
        if rest:
            sketch = gram.new_zeros(size, min(sum(offsets[name].numel() for name in rest), SKETCH_COLUMNS))
            self._fill(sketch, along, {name: offsets[name].to(self.dtype) for name in rest}, units, factors)
            gram.addmm_(sketch, sketch.T)
        return Products(gram.cpu().double(), along.cpu().double())

    def _total(self, batch: Batch, along: Tensor) -> Tensor:
        with differentiable(self.layout.model), torch.enable_grad():
            return (flatten_outputs(self.layout.model(*batch.args, **batch.kwargs), len(along)) * along).sum()

    def _factors(self, names: list[str]) -> Factors:
        name_of = {id(self.layout.trained[name]): name for name in names}
        kinds = nn.Linear | nn.Embedding | nn.EmbeddingBag
        modules = (module for module in self.layout.model.modules() if isinstance(module, kinds))
        layers = {layer: name_of[key] for layer in modules if (key := id(layer._parameters.get("weight"))) in name_of}
        found = defaultdict(list)
        for batch, along in self.pairs if layers else ():
            with traced(layers, copy=True) as recorded:
                total = self._total(batch, along)
            calls: list[Any] = [call for call in recorded if _has_one_row_each(call, len(along))]
            slopes = derivatives(total, [tensor for call in calls for tensor in (call.output, call.module.weight)])
            for call, slope, whole in zip(calls, slopes[::2], slopes[1::2], strict=True):
                if pair := _factored(call, slope.to(self.dtype), whole.to(self.dtype)):
                    found[layers[call.module]].append(pair)
        return {
            name: (torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs]))
            for name, pairs in found.items()
            if len(pairs) == len(self.pairs) and len({pair[0].shape[1:] for pair in pairs}) == 1
        }

    def _fill(self, sketch: Tensor, along: Tensor, offsets: ByName, units: ByName, factors: Factors) -> None:
        generator, starts, scales, start = torch.Generator("cpu").manual_seed(0), {}, {}, 0
        for name, offset in offsets.items():
            signs = torch.randint(2, offset.shape, generator=generator, device="cpu", dtype=torch.int8).mul_(2).sub_(1)
            starts[name], scales[name] = start, signs.to(offset.device) * units.get(name, 1)
            start += offset.numel()
            if name in factors:
                ids, slopes = factors[name]
                columns = ids[..., None] * slopes.shape[-1] + torch.arange(slopes.shape[-1], device=ids.device)
                columns = (columns + starts[name]).flatten(1) % sketch.shape[1]
                sketch.scatter_add_(1, columns, (slopes * scales[name][ids]).flatten(1))
                along += (slopes * offset[ids]).flatten(1).sum(1)
        for rows, by_name in self._by_example([name for name in offsets if name not in factors]):
            for name, gradients in by_name.items():
                gradients = gradients.reshape(len(gradients), -1).to(self.dtype)
                along[rows] += gradients @ offsets[name].flatten()
                _fold(sketch[rows], gradients * scales[name].flatten(), starts[name] % sketch.shape[1])

    def _by_example(self, names: list[str]) -> Iterator[tuple[slice, ByName]]:
        chosen, forward = {name: self.layout.trained[name] for name in names}, Forward(self.layout, self.layout.dtype)
        budget = min(self.limit, CPU_CHUNK_BYTES) if self.layout.device.type == "cpu" else self.limit
        each = 3 * sum(weight.numel() for weight in chosen.values()) * self.dtype.itemsize
        rows, start = max(1, int(budget // max(each, 1))), 0
        for batch, directions in self.pairs if chosen else ():
            for part, along in zip(batch.split(rows), directions.split(rows), strict=True):
                yield slice(start, start + len(along)), forward.jacobians(chosen, part, along[:, None])
                start += len(along)


def _has_one_row_each(call: Call, rows: int) -> bool:
    if len(call.inputs) != 1 or not call.output.requires_grad or len(call.inputs[0]) != rows:
        return False
    return isinstance(call.module, nn.Embedding) or call.inputs[0].ndim == 2


def _factored(call: Call, slopes: Tensor, whole: Tensor) -> tuple[Tensor, Tensor] | None:
    """None if the weight's gradient has more in it than this call, as when it is tied or applied twice."""
    inputs = call.inputs[0].detach()
    if isinstance(call.module, nn.Linear):
        inputs = inputs.to(slopes.dtype)
        explained = slopes.T @ inputs
    else:
        inputs = inputs.reshape(len(inputs), -1).long()
        counted = (inputs != call.module.padding_idx if call.module.padding_idx is not None else inputs >= 0)[..., None]
        slopes = slopes.reshape(len(inputs), -1, slopes.shape[-1]) * counted
        if getattr(call.module, "mode", None) == "mean":
            slopes = slopes / counted.sum(1, keepdim=True).clamp(min=1)
        explained = torch.zeros_like(whole).index_add_(0, inputs.flatten(), slopes.flatten(0, 1))
    tolerance = max(1e-3, 4 * torch.finfo(call.output.dtype).eps)
    return (inputs, slopes) if (explained - whole).norm() <= tolerance * whole.norm() else None


def _fold(sketch: Tensor, columns: Tensor, start: int) -> None:
    """Add `columns` to `sketch` from column `start` on, wrapping around."""
    width = sketch.shape[1]
    head, rest = columns[:, : width - start], columns[:, width - start :]
    sketch[:, start : start + head.shape[1]] += head
    laps = rest.shape[1] // width
    if laps:
        sketch += rest[:, : laps * width].unflatten(1, (laps, width)).sum(1)
    sketch[:, : rest.shape[1] - laps * width] += rest[:, laps * width :]
