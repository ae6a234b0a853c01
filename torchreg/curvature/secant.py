"""L-BFGS: a preconditioner M, corrected by the latest steps s and the changes y of the gradient over them.

In the compact form of Byrd, Nocedal and Schnabel, a direction takes the same few operations however many steps are
remembered. With the rows Z = Y M, and R the upper triangle of S Y^T in the order of the steps:

    a = R^-1 S g        H g = c (M g - Z^T a) + S^T R^-T (diag(R) a + c (Z Y^T a - Z g))

Each M y is a difference of two M g, and each product with y one of two with g, so a step takes one solve.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class InverseHessian:
    """The small matrices are NumPy's, whose calls take a third of the time."""

    def __init__(self, solve: Callable[[Tensor], Tensor], gradient: Tensor, memory: int, scale: float | None) -> None:
        """`scale` is a first c for an M whose size is not to be trusted. Each step then gives the next."""
        self.solve, self.memory, self.scale = solve, memory, scale
        self.gradient, self.solved, self.count = gradient, solve(gradient), 0

    def direction(self) -> Tensor:
        """-H g."""
        scale = self.scale or 1.0
        if not self.count:
            return self.solved * -scale
        first = self.inverse @ self.along[:, 0]
        second = self.inverse.T @ (self.diagonal * first + scale * (self.bends @ first - self.along[:, 1]))
        weights = np.stack([-second, scale * first], 1)[: self.count].ravel()
        return torch.addmv(self.solved, self.rows.T, torch.from_numpy(weights).to(self.rows), beta=-scale)

    def advance(self, step: Tensor, gradient: Tensor) -> None:
        """To the `gradient` that `step` led to."""
        previous, previous_solved = self.gradient, self.solved
        self.gradient, self.solved = gradient, self.solve(gradient)
        if not self.memory:
            return
        if not self.count:
            self.pairs = step.new_empty(self.memory, 2, len(step))  # s and M y; the newest replaces the oldest
            self.inverse, self.bends = np.zeros((2, self.memory, self.memory))  # R^-1 and Z Y^T
            self.diagonal, self.along = np.zeros(self.memory), np.zeros((self.memory, 2))  # diag(R); S g and Z g
        slot, self.count = self.count % self.memory, self.count + 1
        pair, self.rows = self.pairs[slot], self.pairs[: self.count].flatten(0, 1)
        pair[0] = step
        torch.sub(self.solved, previous_solved, out=pair[1])
        found = torch.cat([pair @ previous, self.rows @ gradient]).numpy(force=True).reshape(-1, 2)
        before, self.along = self.along, np.zeros_like(self.along)
        before[slot], self.along[: self.count] = found[0], found[1:]
        steps, solved = (self.along - before).T  # S y and Z y
        self.inverse[slot] = self.inverse[:, slot] = 0
        if (bend := steps[slot]) > 0 and solved[slot] > 0:  # or H would not stay positive definite
            self.inverse[:, slot] = self.inverse @ steps / -bend
            self.inverse[slot, slot], self.diagonal[slot] = 1 / bend, bend
            self.bends[slot] = self.bends[:, slot] = solved
            self.scale = self.scale and float(bend / solved[slot])
