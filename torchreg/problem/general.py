"""The general path: outputs and their derivatives for any smooth module, from `torch.func`."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.func import grad, jacrev, vjp

from ..batch import Batch
from ..cost import CALL, READ
from ..errors import InputError
from ..memory import CPU_LIMIT
from ..tensors import to_dtype
from ..wrapped.jacobian import Forward, derivatives
from ..wrapped.layers import differentiable
from ..wrapped.layout import Layout, seeded_normal
from ..wrapped.trace import activation_entries
from .designs import Design
from .features import chunk_rows
from .links import IDENTITY, Link
from .products import lower_product, mirrored

SAMPLE_ROWS = 7  # a length that weights seldom have, by which activations are told from them
DIRECTIONS_PER_PASS = 32
DIAGONAL_PROBES = 8  # the diagonal only scales steps, so an error of a half does no harm


class TransformError(InputError):
    """Plain autograd can differentiate the model, but `torch.func` cannot."""


class GeneralMap:
    """Runs the model in float64, unless its own code insists on its dtype."""

    affine = False  # set once `is_affine` has shown it

    def __init__(self, layout: Layout, data: Batch, link: Link = IDENTITY, limit: float = CPU_LIMIT) -> None:
        self.layout, self.limit, self.n = layout, limit, data.size
        self.forward = Forward(layout, layout.wide, link.natural)
        data = data._replace(targets=None, weights=None, groups=None)
        self._sample = sample = data.rows(slice(SAMPLE_ROWS))
        try:
            self.width = self.forward(layout.trained, sample).shape[1]
        except RuntimeError:
            self.forward = Forward(layout, layout.dtype, lambda outputs: link.natural(outputs.to(layout.wide)))
            self.width = self.forward(layout.trained, sample).shape[1]
        self.activations = activation_entries(lambda: self._run(layout.read().requires_grad_(), sample), sample.size)
        self.activations += self.width
        # A backward pass holds about three float64 numbers for each one that the forward pass saves.
        chunks = list(data.split(max(2, int(limit / 8 / (24 * self.activations)))))
        self._inputs = to_dtype(chunks, self.forward.dtype) if len(chunks) == 1 else chunks

    def check_transforms(self) -> None:
        try:
            vjp(lambda theta: self._run(theta, self._sample), self.layout.read())
        except RuntimeError as error:
            raise TransformError(
                f"torch.func cannot differentiate the model: {error} Turn off activation checkpointing, give each "
                'autograd.Function a setup_context, or use method="auto", which needs neither.'
            ) from error

    @cached_property
    def touched(self) -> int:
        """The parameters on which one example's outputs depend, at most, among a few."""
        with torch.enable_grad():
            at = (self.layout.read() + 0.1 * self.layout.noise(0)).requires_grad_()
            totals = (2 * self._run(at, self._sample)).sin().sum(1)[::3]  # a plain sum could cancel
            return max(int(derivatives(total, [at], keep=True)[0].count_nonzero()) for total in totals.unbind())

    def work_on(self, rows: int) -> float:
        """Of a pass forwards and backwards over so many."""
        calls = 10 * CALL * (4 + len(self.layout.shapes)) * len(self._inputs)
        return calls + rows * (4 * self.touched + 3 * READ * self.activations)

    def outputs(self, theta: Tensor) -> Tensor:
        return torch.cat([self._run(theta, inputs) for inputs in self._inputs])

    def pull(self, theta: Tensor, gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            at = theta.detach().requires_grad_()
            return sum((torch.autograd.grad(product(at), at)[0] for product in self._products(gradient)), 0 * theta)

    def design(self, theta: Tensor) -> "ModelDesign":
        return self._constant_design if self.affine else ModelDesign(self, theta)

    def model_curvature(self, theta: Tensor, gradient: Tensor) -> Tensor | None:
        if self.affine:
            return None
        directions = max(1, min(DIRECTIONS_PER_PASS, int(self.limit / 4 / (24 * self.activations * self.n))))
        parts = (jacrev(grad(product), chunk_size=directions)(theta) for product in self._products(gradient))
        return sum(parts, next(parts))

    def to_model(self, theta: Tensor) -> Tensor:
        return theta

    def jacobians(self, theta: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """In chunks of shape (rows, K, p)."""
        units, start = torch.eye(self.width, dtype=theta.dtype, device=theta.device), 0
        step = chunk_rows(self.width * (len(theta) + self.activations) // 4, theta.device, least=1)
        for inputs in (part for chunk in self._inputs for part in chunk.split(step)):
            along = units.expand(inputs.size, -1, -1)
            parts = self.forward.jacobians(self.layout.unflatten(theta), inputs, along).values()
            of_loss = along.new_zeros(*along.shape[:2], sum(self.layout.loss_sizes))
            chunk = torch.cat([*(part.reshape(*along.shape[:2], -1) for part in parts), of_loss], 2).double()
            yield slice(start, start := start + len(chunk)), chunk

    @cached_property
    def _constant_design(self) -> "ModelDesign":
        return ModelDesign(self, torch.zeros_like(self.layout.read()))

    def _run(self, theta: Tensor, inputs: Batch) -> Tensor:
        with differentiable(self.layout.model):
            return self.forward(self.layout.unflatten(theta), inputs).to(self.layout.wide)

    def _products(self, gradient: Tensor) -> list[Callable[[Tensor], Tensor]]:
        """u . f(theta) for each chunk of rows."""

        def product(inputs: Batch, part: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda theta: (self._run(theta, inputs) * part).sum()

        return list(map(product, self._inputs, gradient.split([inputs.size for inputs in self._inputs])))


class ModelDesign(Design):
    """No structure. The (n, K, p) Jacobian is formed only for the forms that read it, and kept if it fits."""

    def __init__(self, general: GeneralMap, theta: Tensor) -> None:
        self.map, self.theta, self.size = general, theta, len(theta)
        self.entries, self.work = general.n * general.width * len(theta), general.work_on(general.n)
        self.jacobian_work = 4 * self.work + 4 * READ * (self.entries + general.n * general.width * general.activations)

    @cached_property
    def jacobian(self) -> Tensor:
        whole = self.theta.new_empty(self.map.n, self.map.width, self.size)
        for rows, chunk in self.map.jacobians(self.theta):
            whole[rows] = chunk
        return whole

    def apply(self, direction: Tensor) -> Tensor:
        if self.map.affine:
            return self.map.outputs(direction) - self._offset
        return torch.cat([chunk @ direction for _, chunk in self._chunks()])

    def pull(self, gradient: Tensor) -> Tensor:
        return self.map.pull(self.theta, gradient)

    def gram(self, curvature: Tensor) -> Tensor:
        total = curvature.new_zeros(self.size, self.size)
        for rows, chunk in self._chunks():
            weighted = curvature[rows] @ chunk if curvature.ndim == 3 else curvature[rows, :, None] * chunk
            total += lower_product(chunk.flatten(0, 1).T, weighted.flatten(0, 1).T)
        return mirrored(total)

    def diagonal(self, curvature: Tensor) -> Tensor:
        if self.jacobian_work <= 4 * DIAGONAL_PROBES * self.work:
            parts = (curvature[rows].flatten() @ chunk.flatten(0, 1).square() for rows, chunk in self._chunks())
        else:  # J^T z has that diagonal as its variance, for z of covariance W
            draws = (seeded_normal(curvature.shape, seed, curvature.device) for seed in range(DIAGONAL_PROBES))
            parts = (self.pull(curvature.sqrt() * draw).square() / DIAGONAL_PROBES for draw in draws)
        return sum(parts, torch.zeros_like(self.theta))

    def rotated(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, chunk @ matrix) for rows, chunk in self._chunks())

    @cached_property
    def _offset(self) -> Tensor:
        return self.map.outputs(self.theta)

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        if 8 * self.entries > self.map.limit / 16:  # a search holds several points
            return self.map.jacobians(self.theta)
        step = chunk_rows(self.map.width * self.size, self.theta.device, least=512 // self.map.width + 1)
        return (
            (slice(start, start + step), self.jacobian[start : start + step]) for start in range(0, self.map.n, step)
        )
