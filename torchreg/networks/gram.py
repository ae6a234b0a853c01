"""Inner products of the examples' parameter gradients, in memory that does not grow with their product.

Example i has the row j_i = J_i^T v_i: the gradient of its outputs along a direction v_i. A weight that one
`nn.Linear` applies once per example has the rank-one gradient g_i a_i^T, so its share of j_i . j_k is
(g_i . g_k)(a_i . a_k). Other gradients are formed a few examples at a time and folded into a short sketch.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from ..data.batches import Batch
from ..data.tensors import join_rows, leaves, with_leaves
from ..problem.general import Forward
from ..problem.links import IDENTITY, Link
from ..problem.losses import flatten_outputs, unflatten_outputs
from ..wrapped.layers import differentiable
from ..wrapped.layout import Layout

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
        self._vectorised = True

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
        return dict(zip(names, _derivatives(total, [self.layout.trained[name] for name in names]), strict=True))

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
        calls: dict[str, tuple[Tensor, Tensor]] = {}

        def record(name: str, _: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            if len(args) == 1 and args[0].shape[:-1] == (len(along),) and output.requires_grad:
                calls[name] = (args[0].detach(), output)
            return output.clone()  # an in-place activation may follow

        if not layers:
            return {}
        with ExitStack() as stack, torch.enable_grad():
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_hook(partial(record, name)))
            total = (self._run(part) * along).sum()
        wanted = [tensor for name, (_, output) in calls.items() for tensor in (output, layers[name].weight)]
        derivatives = _derivatives(total, wanted)
        # A weight that is tied, or applied twice, has more in its gradient than the one recorded call.
        return {
            name: (inputs, slopes)
            for (name, (inputs, _)), slopes, whole in zip(
                calls.items(), derivatives[::2], derivatives[1::2], strict=True
            )
            if (slopes.T @ inputs - whole).norm() <= 1e-3 * whole.norm()
        }

    def _sketch(self, directions: Tensor, variances: ByName, offsets: ByName) -> tuple[Tensor, Tensor]:
        """Scaled gradients with random signs, folded onto themselves, which keeps inner products unbiased."""
        names = tuple(variances)
        size = sum(self.layout.shapes[name].numel() for name in names)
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
            for name, gradients in self._by_example(part, along, names).items():
                gradients = gradients.reshape(len(along), -1).to(self.dtype)
                alongs[-1] += gradients @ offsets[name].flatten().to(self.dtype)
                start = _fold(sketch, gradients * scales[name], start)
            sketches.append(sketch)
        return torch.cat(sketches), torch.cat(alongs)

    def _by_example(self, part: Batch, along: Tensor, names: tuple[str, ...]) -> dict[str, Tensor]:
        if self._vectorised and len(along) > 1:
            forward, inputs = Forward(self.layout, self.layout.dtype), (part.args, part.kwargs)
            constants = {name: parameter.detach() for name, parameter in self.layout.trained.items()}

            def alone(varied: ByName, direction: Tensor, *example: Tensor) -> Tensor:
                args, kwargs = with_leaves(inputs, [tensor[None] for tensor in example])
                with differentiable(self.layout.model):
                    return (self._natural(forward({**constants, **varied}, args, kwargs), 1) * direction).sum()

            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    chosen = {name: constants[name] for name in names}
                    return vmap(partial(grad(alone), chosen))(along, *leaves(inputs))
            except (RuntimeError, ValueError, TypeError, IndexError):
                self._vectorised = False  # recurrent layers, branches on the data, checkpoints, custom functions
        each = [
            self._gradient(example, direction, names) for example, direction in zip(part.split(1), along, strict=True)
        ]
        return {name: torch.stack([gradients[name] for gradients in each]) for name in names}


def _by_column(variance: Tensor) -> bool:
    """Whether it is the same for every output of a layer."""
    return variance.shape[:-1].numel() == 1


def _derivatives(total: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    if not tensors or not total.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return list(torch.autograd.grad(total, tensors, materialize_grads=True))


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
