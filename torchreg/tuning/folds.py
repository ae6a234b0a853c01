"""Cut the examples into folds by their contents, so that row order and random state do not matter."""

import torch
from torch import Tensor

from ..problem.families import Softmax
from ..problem.problem import Point, Problem
from ..tensors import leaves


def rows_per_class(problem: Problem) -> int:
    """The size of a typical row's class, under a softmax whose rows are independent; else all the rows."""
    sizes = _class_sizes(problem)
    return problem.n if sizes is None else int(sizes.median())


def _class_sizes(problem: Problem) -> Tensor | None:
    if not isinstance(problem.losses.family, Softmax) or problem.groups is not None:
        return None
    labels = problem.losses.targets[:, 0]
    return labels.bincount()[labels]


def assign_folds(point: Point, folds: int, trainable: bool = False) -> Tensor:
    """Deal the examples out in turn, ordered by target and then by a projection of their inputs.

    Each fold then has its share of every class. Groups stay whole, and are dealt from the largest down.
    With `trainable`, the only row of a class gets fold -1: no fit without it could predict it.
    """
    problem = point.problem
    if problem.groups is not None:
        order = problem.groups.bincount().argsort(descending=True, stable=True)
        return (order.argsort() % folds)[problem.groups]
    projection = point.stepped(1e-3 * problem.layout.noise(0)).outputs[:, 0].float()
    order = projection.argsort(stable=True)
    for target in leaves(problem.losses.targets)[:1]:
        order = order[target.reshape(len(target), -1)[order, 0].argsort(stable=True)]
    sizes = _class_sizes(problem) if trainable else None
    if sizes is not None and (sizes > 1).any():
        order = order[sizes[order] > 1]
    folds = min(folds, len(order))
    # Fold 0 starts mid-way, so that holding it out alone favours neither end.
    dealt = (torch.arange(len(order), device=order.device) + folds // 2) % folds
    return order.new_full((problem.n,), -1).index_put_((order,), dealt)
