"""Fit many samples from one population at once. A sample is the count of each outcome."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap

from ..paper.coordinates import Coordinates
from ..paper.minimum import Minimum

# Towards infinity each Newton step keeps its length and takes a factor e off the curvature. So a fit that is still
# moving after this many steps does not exist, and its curvature is not yet taken for a flat direction.
MOST_STEPS, FLAT = 24, 1e-13
SETTLED, MOST_HALVINGS = 1e-6, 20
CHUNK_ENTRIES = 2**23


class BatchedFits:
    """Damped Newton steps from the population's own fit."""

    def __init__(self, minimum: Minimum, coordinates: Coordinates, n: int) -> None:
        start, self.rank = minimum.point, minimum.root.shape[1]
        self.start, self.coordinates, self.problem = start, coordinates, start.problem
        self.width = min(n, self.problem.n)  # a sample holds at most so many distinct outcomes
        size, self.jacobian = len(start.theta), None
        if self.problem.map.affine:
            identity = torch.eye(size, dtype=start.theta.dtype, device=start.theta.device)
            self.jacobian = torch.cat([chunk for _, chunk in start.design.rotated(identity)])
        rows = self.width if self.problem.map.affine else self.problem.n
        self.chunk = max(1, CHUNK_ENTRIES // (size * (rows * start.outputs.shape[1] + size)))

    def fit(self, counts: Tensor, strengths: Tensor | None = None) -> Tensor:
        """(samples, p), NaN where there is no fit. `strengths` has a row of coordinates for each sample."""
        samples = (counts, counts.topk(self.width).indices, *(() if strengths is None else (strengths,)))
        return torch.cat(
            [self._newton(*parts) for parts in zip(*(each.split(self.chunk) for each in samples), strict=True)]
        )

    def risks(self, thetas: Tensor, mass: Tensor) -> Tensor:
        def risk(theta: Tensor) -> Tensor:
            return mass @ self.problem.losses.values(self._outputs(theta, slice(None)))

        return vmap(risk, chunk_size=max(1, CHUNK_ENTRIES // self.start.outputs.numel()))(thetas)

    def _outputs(self, theta: Tensor, rows: Tensor | slice) -> Tensor:
        if self.jacobian is None:
            return self.problem.map.outputs(theta)[rows]
        return self.start.outputs[rows] + self.jacobian[rows] @ (theta - self.start.theta)

    def _objective(self, theta: Tensor, counts: Tensor, rows: Tensor, strength: Tensor | None = None) -> Tensor:
        loss = counts[rows] @ self.problem.losses.rows(rows).values(self._outputs(theta, rows))
        if strength is None:
            return loss
        term = self.coordinates.penalties.term(self.coordinates.unflatten(strength))
        return loss + term.on_rows(counts).value(theta)

    def _newton(self, *samples: Tensor) -> Tensor:
        thetas = self.start.theta.repeat(len(samples[0]), 1)
        fitted, active = torch.full_like(thetas, torch.nan), torch.arange(len(thetas), device=thetas.device)
        for _ in range(MOST_STEPS):
            parts = [sample[active] for sample in samples]
            hessians, gradients = vmap(jacrev(_twice(grad(self._objective)), has_aux=True))(thetas, *parts)
            values, vectors = torch.linalg.eigh(hessians.nan_to_num(0, 0, 0))
            sizes = values.abs()
            least = FLAT * sizes.amax(1, keepdim=True)
            inverse = sizes.reciprocal().where(sizes > least, 0)
            steps = -(vectors @ (inverse[:, :, None] * (vectors.mT @ gradients[:, :, None])))[:, :, 0]
            moving = steps.norm(dim=1) > SETTLED * (1 + thetas.norm(dim=1))
            # A direction that the sample leaves open would keep its true value, which no real fit knows.
            found = ~moving & ((values > least).sum(1) >= self.rank)
            fitted[active[found]] = (thetas + steps)[found]
            if not moving.any():
                break
            active, thetas = active[moving], self._descend(thetas, steps, parts)[moving]
        return fitted

    def _descend(self, thetas: Tensor, steps: Tensor, samples: list[Tensor]) -> Tensor:
        objective = vmap(self._objective)
        before = objective(thetas, *samples)
        for _ in range(MOST_HALVINGS):
            fell = objective(thetas + steps, *samples) <= before + 1e-12 * before.abs()
            if fell.all():
                break
            steps = steps.where(fell[:, None], steps / 2)
        return thetas + steps


def _twice(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    """So that `jacrev` returns the function's value beside its Jacobian."""
    return lambda *arguments: (function(*arguments),) * 2  # type: ignore[return-value]
