"""How the unregularized fit varies from one sample to the next: its covariance Sigma/n and its bias B/n.

    Sigma = H^-1 I H^-1        B = H^-1 (E[l'' H^-1 l'] - T[Sigma] / 2)

Both come from directions in which H is the identity and I is diagonal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.problem import Point
from .minimum import loss_hessian


class Sampling(NamedTuple):
    directions: Tensor  # (p, r), with H^-1 = directions @ directions.T
    spreads: Tensor  # (r,): I along them
    scores: Tensor  # (n, r): each example's gradient l' along them
    bias: Tensor  # B

    @property
    def covariance(self) -> Tensor:
        return self.directions * self.spreads @ self.directions.T


def sampling_of(point: Point, mass: Tensor, root: Tensor) -> Sampling:
    """`root` is any R with R^T H R = Id."""
    scores = torch.cat([(point.gradient[rows, None] @ chunk)[:, 0] for rows, chunk in point.design.rotated(root)])
    spreads, turn = torch.linalg.eigh(scores.T * mass @ scores)
    directions, scores = root @ turn, scores @ turn
    force = (_affine_force if point.problem.map.affine else _general_force)(point, mass, directions, spreads, scores)
    return Sampling(directions, spreads, scores, directions @ (force @ directions))


def _affine_force(point: Point, mass: Tensor, directions: Tensor, spreads: Tensor, scores: Tensor) -> Tensor:
    """H B = J^T (W J H^-1 l' - W'[J Sigma J^T] / 2), so only the loss is differentiated."""
    separable = point.problem.losses.family.separable
    shifts, variances = [], []
    for rows, chunk in point.design.rotated(directions):
        shifts.append((chunk @ scores[rows, :, None])[:, :, 0])
        variances.append(chunk.square() @ spreads if separable else chunk * spreads @ chunk.mT)
    with torch.enable_grad():
        outputs = point.outputs.detach().requires_grad_()
        hessian = loss_hessian(Point(point.problem, point.theta, outputs))
        skew = _gradient((hessian * torch.cat(variances)).sum(), outputs)
    shift, hessian = torch.cat(shifts), hessian.detach()
    pushed = hessian * shift if separable else (hessian @ shift[:, :, None])[:, :, 0]
    return point.design.pull(mass[:, None] * (pushed - skew / 2))


def _general_force(point: Point, mass: Tensor, directions: Tensor, spreads: Tensor, scores: Tensor) -> Tensor:
    """The same sum, one direction at a time, with the model's own second and third derivatives."""
    force = torch.zeros_like(point.theta)
    with torch.enable_grad():
        theta = point.theta.detach().requires_grad_()
        outputs = point.problem.map.outputs(theta)
        slopes = mass[:, None] * point.problem.losses.gradient(outputs)
        gradient = torch.autograd.grad(outputs, theta, slopes, create_graph=True)[0]
        for direction, spread, score in zip(directions.T, spreads, scores.T, strict=True):
            scored = torch.autograd.grad(outputs, theta, score[:, None] * slopes, create_graph=True)[0]
            bent = torch.autograd.grad(gradient, theta, direction, create_graph=True)[0]
            force += _gradient((scored - spread / 2 * bent) @ direction, theta)
    return force


def _gradient(value: Tensor, at: Tensor) -> Tensor:
    if not value.requires_grad:  # a quadratic loss has no third derivative
        return torch.zeros_like(at)
    return torch.autograd.grad(value, at, retain_graph=True, materialize_grads=True)[0]
