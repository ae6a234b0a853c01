"""Cut the examples into folds by their contents, so that row order and random state do not matter."""

import torch
from torch import Tensor

from ..problem.problem import Point
from ..tensors import leaves


def assign_folds(point: Point, folds: int) -> Tensor:
    """Deal the examples out in turn, ordered by target and then by a projection of their inputs.

    Each fold then has its share of every class. Groups stay whole, and are dealt from the largest down.
    """
    problem = point.problem
    if problem.groups is not None:
        order = problem.groups.bincount().argsort(descending=True, stable=True)
        return (order.argsort() % folds)[problem.groups]
    projection = point.stepped(1e-3 * problem.layout.noise(0)).outputs[:, 0].float()
    order = projection.argsort(stable=True)
    for target in leaves(problem.losses.targets)[:1]:
        order = order[target.reshape(len(target), -1)[order, 0].argsort(stable=True)]
    positions = torch.arange(problem.n, device=order.device)
    # Fold 0 starts mid-way, so that holding it out alone favours neither end.
    return torch.empty_like(order).index_put_(
        (order,), (positions + min(folds, problem.n) // 2) % min(folds, problem.n)
    )
