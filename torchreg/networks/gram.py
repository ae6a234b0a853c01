"""Inner products of the examples' parameter gradients, in memory that does not grow with their product.

Example i has the row j_i = J_i^T v_i: the gradient of its outputs along a direction v_i. A weight that one
`nn.Linear` applies once per example has the rank-one gradient g_i a_i^T, so its share of j_i . j_k is
(g_i . g_k)(a_i . a_k). Other gradients are formed a few examples at a time and folded into a short sketch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..problem.links import IDENTITY, Link
from ..tensors import flatten_outputs, join_rows, unflatten_outputs
from ..wrapped.jacobian import Forward, derivatives
from ..wrapped.layers import differentiable
from ..wrapped.layout import Layout
from ..wrapped.trace import traced

SKETCH_PER_ROW = 32  # columns; the Gram matrix's eigenvalues then err by about 32^-0.5
CPU_CHUNK_BYTES = 2**26  # larger chunks of gradients are no faster

ByName = Mapping[str, Tensor]


class Products(NamedTuple):
    gram: Tensor  # (m, m): sum_p j_ip j_kp variance_p
    along: Tensor  # (m,): j_i . offset


class Rows:
    """The gradients of a batch, worked through `chunk` examples at a time."""

    def __init__(self, layout: Layout, batch: Batch, chunk: int, limit: float, link: Link = IDENTITY) -> None:
        self.layout, self.batch, self.chunk, self.limit = layout, batch, chunk, limit
        self.link = link
        self.dtype = torch.promote_types(layout.dtype, torch.float32)
        self._forward = Forward(layout, layout.dtype, lambda outputs: link.natural(outputs.double()))

    def output(self) -> Any:
        """The model's output for the whole batch, in float64 and through the link."""
        with differentiable(self.layout.model):
            output = join_rows([self.layout.model(*part.args, **part.kwargs) for part in self.chunks()])
        return unflatten_outputs(self._natural(output, self.batch.size), output)

    def chunks(self) -> Iterable[Batch]:
        """Even ones, so that none has a lone row, which squeeze() would lose."""
        count = self.batch.size // self.chunk
        rows = torch.arange(self.batch.size, device=self.layout.device)
        return map(self.batch.rows, rows.tensor_split(count)) if count > 1 else [self.batch]

    def _natural(self, output: Any, rows: int) -> Tensor:
        return self.link.natural(flatten_outputs(output, rows).double())

    def pull(self, directions: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
        """sum_i j_i."""
        total = {name: torch.zeros_like(self.layout.trained[name]) for name in names}
        for part, along in self._chunks(directions, self.chunk):
            for name, gradient in self._gradient(part, along, names).items():
                total[name] += gradient
        return total

    def products(self, directions: Tensor, variances: ByName, offsets: ByName) -> Products:
        """Over the parameters in `variances`, whose values broadcast to them."""
        size = self.batch.size
        gram = directions.new_zeros(size, size, dtype=self.dtype)
        along = gram.new_zeros(size)
        factors = self._factors(directions, [name for name, variance in variances.items() if _by_column(variance)])
        for name, (inputs, slopes) in factors.items():
            gram.addcmul_(inputs * variances[name].to(self.dtype) @ inputs.T, slopes @ slopes.T)
            along += ((inputs @ offsets[name].to(self.dtype).T) * slopes).sum(1)
        others = {name: variance for name, variance in variances.items() if name not in factors}
        if others:
            sketch, other_along = self._sketch(directions, others, offsets)
            gram.addmm_(sketch, sketch.T)
            along += other_along
        return Products(gram.double(), along.double())

    def _run(self, part: Batch) -> Tensor:
        with differentiable(self.layout.model):
            return self._natural(self.layout.model(*part.args, **part.kwargs), part.size)

    def _chunks(self, directions: Tensor, rows: int) -> Iterator[tuple[Batch, Tensor]]:
        return zip(self.batch.split(rows), directions.split(rows), strict=True)

    def _gradient(self, part: Batch, along: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
        with torch.enable_grad():
            total = (self._run(part) * along).sum()
        return dict(zip(names, derivatives(total, [self.layout.trained[name] for name in names]), strict=True))

    def _factors(self, directions: Tensor, names: list[str]) -> dict[str, tuple[Tensor, Tensor]]:
        """The inputs a and output gradients g of each weight whose gradients are rank one."""
        name_of = {id(self.layout.trained[name]): name for name in names}
        linear = [module for module in self.layout.model.modules() if isinstance(module, nn.Linear)]
        layers = {name_of[key]: layer for layer in linear if (key := id(layer._parameters.get("weight"))) in name_of}
        found = defaultdict(list)
        for part, along in self._chunks(directions, self.chunk):
            for name, pair in self._chunk_factors(part, along, layers).items():
                found[name].append(pair)
            layers = {name: layer for name, layer in layers.items() if name in found}
        joined = {name: [torch.cat(side).to(self.dtype) for side in zip(*found[name], strict=True)] for name in layers}
        return {name: (inputs, slopes) for name, (inputs, slopes) in joined.items() if len(inputs) == self.batch.size}

    def _chunk_factors(
        self, part: Batch, along: Tensor, layers: dict[str, nn.Linear]
    ) -> dict[str, tuple[Tensor, Tensor]]:
        if not layers:
            return {}
        name_of: dict[nn.Module, str] = {layer: name for name, layer in layers.items()}
        with traced(name_of, copy=True) as recorded, torch.enable_grad():
            total = (self._run(part) * along).sum()
        calls = {
            name_of[layer]: (inputs[0].detach(), output)
            for layer, inputs, output in recorded
            if len(inputs) == 1 and inputs[0].shape[:-1] == (len(along),) and output.requires_grad
        }
        wanted = [tensor for name, (_, output) in calls.items() for tensor in (output, layers[name].weight)]
        found = derivatives(total, wanted)
        # A weight that is tied, or applied twice, has more in its gradient than the one recorded call.
        return {
            name: (inputs, slopes)
            for (name, (inputs, _)), slopes, whole in zip(calls.items(), found[::2], found[1::2], strict=True)
            if (slopes.T @ inputs - whole).norm() <= 1e-3 * whole.norm()
        }

    def _sketch(self, directions: Tensor, variances: ByName, offsets: ByName) -> tuple[Tensor, Tensor]:
        """Scaled gradients with random signs, folded onto themselves, which keeps inner products unbiased."""
        chosen = {name: self.layout.trained[name] for name in variances}
        size = sum(parameter.numel() for parameter in chosen.values())
        width = min(size, SKETCH_PER_ROW * max(self.batch.size, 256) - 1)
        generator = torch.Generator(self.layout.device).manual_seed(0)
        scales = {}
        for name, variance in variances.items():
            coins = torch.empty_like(self.layout.trained[name], dtype=self.dtype).bernoulli_(generator=generator)
            scales[name] = ((2 * coins - 1) * variance.sqrt()).flatten()
        budget = min(self.limit, CPU_CHUNK_BYTES) if self.layout.device.type == "cpu" else self.limit
        rows = max(1, min(self.chunk, int(budget // (3 * size * self.dtype.itemsize))))
        sketches, alongs = [], []
        for part, along in self._chunks(directions, rows):
            sketch, start = along.new_zeros(len(along), width, dtype=self.dtype), 0
            alongs.append(sketch.new_zeros(len(along)))
            for name, gradients in self._forward.jacobians(chosen, part, along[:, None]).items():
                gradients = gradients.reshape(len(along), -1).to(self.dtype)
                alongs[-1] += gradients @ offsets[name].flatten().to(self.dtype)
                start = _fold(sketch, gradients * scales[name], start)
            sketches.append(sketch)
        return torch.cat(sketches), torch.cat(alongs)


def _by_column(variance: Tensor) -> bool:
    """Whether it is the same for every output of a layer."""
    return variance.shape[:-1].numel() == 1


def _fold(sketch: Tensor, columns: Tensor, start: int) -> int:
    """Add `columns` to `sketch` from column `start` on, wrapping around. Returns where the next ones begin."""
    width, count = sketch.shape[1], columns.shape[1]
    head, rest = columns[:, : width - start], columns[:, width - start :]
    sketch[:, start : start + head.shape[1]] += head
    laps = rest.shape[1] // width
    if laps:
        sketch += rest[:, : laps * width].unflatten(1, (laps, width)).sum(1)
    sketch[:, : rest.shape[1] - laps * width] += rest[:, laps * width :]
    return (start + count) % width
