"""Minimise a dear, slightly noisy function of a few log strengths, given its gradient."""

from collections.abc import Callable

import numpy as np

from .line import LONGEST_STEP

MOST_EVALUATIONS = 25


def descend(objective: Callable[[np.ndarray], tuple[float, np.ndarray]], position: np.ndarray, gain: float) -> None:
    """BFGS, until a step promises less than `gain`. The caller keeps the best point that it was asked for.

    Steps are capped and never searched along: a line search leaps far in the flat directions, and chases noise.
    """
    from scipy.optimize import BFGS

    size, reach = len(position), 1.0
    value, slope = objective(position)
    # In log strength a score's bend is about as large as its slope.
    hessian = BFGS("damp_update", init_scale=(unit := float(np.linalg.norm(slope))))
    hessian.initialize(size, "hess")
    matrix = unit * np.eye(size)
    for _ in range(MOST_EVALUATIONS if 0 < unit < np.inf else 0):
        step = -np.linalg.solve(matrix, slope)
        step *= min(1, reach / np.linalg.norm(step))
        if -slope @ step - step @ matrix @ step / 2 < gain:
            return
        new_value, new_slope = objective(position + step)
        if np.isfinite(new_slope).all() and (new_slope != slope).any():
            hessian.update(step, new_slope - slope)
            matrix = hessian.get_matrix()
        if new_value < value:
            position, value, slope, reach = position + step, new_value, new_slope, min(1.5 * reach, LONGEST_STEP)
        else:
            reach = float(np.linalg.norm(step)) / 2
