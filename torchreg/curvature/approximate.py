"""Preconditioners for problems too large to factorize. They cannot score, so held-out rows do."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..cost import READ, Cost
from ..problem.designs import HeadDesign, SharedDesign
from ..problem.families import Autodiff, Logistic, Softmax
from ..problem.features import Features
from ..problem.problem import Point
from ..problem.products import float32_is_full, product
from ..regularizers.terms import PenaltyTerm
from .base import Curvature, Form, Purpose, step_work
from .factor import FLAT, Factor
from .primal import diagonalize
from .softmax import shift_inverse

# Of a low-rank part's diagonal that stays in the diagonal, or Woodbury's two terms would cancel to rounding error.
FLOORS = {torch.float64: 1e-6, torch.float32: 1e-4}
FLOAT32_DECADES = 20  # of the Hessian's diagonal from 1, which leaves room for the sums and reciprocals of a step
LONGEST_LOGIT_STEP = 10
HARMLESS_EXCESS = 10  # `excess` is a bound, which is seldom reached
# Usual steps in a refit, with those that its preconditioners cost. Sparse columns are nearly orthogonal, and dense
# ones seldom are.
SPARSE_STEPS, DENSE_STEPS, KRONECKER_STEPS = 20, 60, 24
UNEVEN = 4  # times the steps for a loss of unknown shape, which like a hinge may bend at only a few rows


class DiagonalForm(Form):
    """It keeps nothing that depends on the rows' weights, so all folds can share one."""

    exact, patience = False, 15
    latest: Curvature
    # By what factor `latest` may overstate the curvature in some direction, as it does if columns move together.
    excess = 1.0

    def __init__(self, point: Point, term: PenaltyTerm, limit: int) -> None:
        self.point, self.term, self.limit = point, term, limit
        self.features = _shared_features(point)
        # Whether loose fits may run in float32. Log losses stay far above its rounding, as a residual need not.
        self.rounds = self.features is not None and type(point.problem.losses.family) in (Logistic, Softmax)
        self.slowness = UNEVEN if self.features is not None and type(point.problem.losses.family) is Autodiff else 1

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        form = cls(point, term, limit)
        steps = SPARSE_STEPS if form.features is not None and form.features.sparse else DENSE_STEPS
        form.cost = Cost(0, form.slowness * steps * step_work(point))
        yield form

    def begin(self) -> None:
        if self.rounds:
            diagonal = self.point.diagonal + self.term.diagonal(self.point.theta)
            self.rounds = bool(diagonal.where(diagonal > 0, 1).log10().abs().max() < FLOAT32_DECADES)
        if self.rounds and self.features is not None:
            self.features.round(self.limit / 4)

    def __call__(self, point: Point, term: PenaltyTerm, purpose: Purpose) -> Curvature:
        design, dtype = point.design, point.outputs.dtype
        low_rank, penalty = term.low_rank_part(point.theta).to(dtype), term.diagonal(point.theta).to(dtype)
        if low_rank.numel():
            penalty = penalty + FLOORS[dtype] * low_rank.square().sum(1)
        if isinstance(design, HeadDesign) and design.index.numel() == design.size:
            weights = point.curvature
            if self.rounds:  # a row that is surely wrong has a slope, but no curvature to limit the step along it
                weights = weights.maximum(point.gradient.abs() / LONGEST_LOGIT_STEP)
            masses = design.row_sums(weights).clamp(min=torch.finfo(dtype).tiny)[:, None]
            centred = self._centred(
                design, weights, masses, design.gather(design.pull(weights)) / masses.sqrt(), penalty
            )
            centred.shift = shift_inverse(point, term)
            base: Curvature = centred
        else:
            base = Diagonal(point.diagonal + penalty)
        self.latest = PlusLowRank(base, low_rank) if low_rank.numel() else base
        return self.latest

    def _centred(
        self, design: HeadDesign, weights: Tensor, masses: Tensor, means: Tensor, penalty: Tensor
    ) -> "Centred":
        diagonal = design.gather(design.diagonal(weights) + penalty)
        variances = (diagonal - means.square()).maximum(FLOORS[means.dtype] * diagonal)
        self._bound_excess(variances.sum(0), design.gather(penalty))
        return Centred(design, variances, means)

    def _bound_excess(self, doubtful: Tensor, penalties: Tensor) -> None:
        """Only the penalty is sure to bend every direction. `doubtful` is the curvature of each column that may not."""
        sure = penalties.sum(0)
        self.excess = float((doubtful @ sure.sign() / sure.sum()).nan_to_num(math.inf))


def _shared_features(point: Point) -> Features | None:
    design = point.design
    return design.features if isinstance(design, SharedDesign) and design.index.numel() == design.size else None


class Diagonal(Curvature):
    name = "diagonal preconditioner"

    def __init__(self, diagonal: Tensor) -> None:
        self.inverse = diagonal.reciprocal().where(diagonal > torch.finfo(diagonal.dtype).tiny, 0)

    def solve(self, vector: Tensor) -> Tensor:
        return self.inverse * vector

    def variances(self) -> Tensor:
        return self.inverse


class Centred(Curvature):
    """Each row of a head has the block diag(variances) + m m^T, where m is the features' mean under that row's
    curvature, times the root of its sum.

    Positive features all move together along m, and a confident class has curvature only on the examples near it.
    A plain diagonal sees neither, and takes three times the steps.
    """

    name = Diagonal.name
    shift: Tensor | None = None  # from `shift_inverse`, to solve the rows' mean apart from their differences

    def __init__(self, design: HeadDesign, variances: Tensor, means: Tensor) -> None:
        self.design, self.inverse, self.solves = design, Diagonal(variances).inverse, 0
        scaled = means * self.inverse
        self.correction = scaled * (1 + (scaled * means).sum(1, keepdim=True)).rsqrt()

    def solve(self, vector: Tensor) -> Tensor:
        self.solves += 1
        rows = self.design.gather(vector)
        if self.shift is None:
            return self.design.scatter(self._solve_rows(rows))
        mean = rows.mean(0)
        differences = self._solve_rows(rows.sub_(mean))
        return self.design.scatter(differences.sub_(differences.mean(0).addcmul_(self.shift, mean, value=-1)))

    def _solve_rows(self, rows: Tensor) -> Tensor:
        along = (self.correction * rows).sum(1, keepdim=True)
        return (self.inverse * rows).addcmul_(along, self.correction, value=-1)

    def variances(self) -> Tensor:
        return self.design.scatter(self.inverse - self.correction.square())


class PlusLowRank(Curvature):
    """Another preconditioner's matrix plus U U^T, which the Woodbury identity inverts."""

    def __init__(self, base: Curvature, low_rank: Tensor) -> None:
        self.base, self.name = base, base.name
        scaled = torch.stack([base.solve(column) for column in low_rank.T])
        values, vectors = torch.linalg.eigh(scaled @ low_rank)
        self.correction = (vectors * (1 + values).rsqrt()).T @ scaled

    def solve(self, vector: Tensor) -> Tensor:
        return self.base.solve(vector) - (self.correction @ vector) @ self.correction

    def variances(self) -> Tensor:
        return self.base.variances()


class KroneckerForm(DiagonalForm):
    """Each output's examples have their own mean, and a multiple of one covariance about it.

    On well-conditioned features the diagonal does as well. So the eigenbasis of that covariance is made only once
    slow refits under a weak penalty have cost as much as it does, which at worst doubles the work.
    """

    features: Features

    def __init__(self, point: Point, term: PenaltyTerm, limit: int) -> None:
        super().__init__(point, term, limit)
        self._basis: tuple[Tensor, Tensor] | None = None
        self._diagonal: Centred | None = None
        self._slow_steps = self.patience  # a basis that costs less than one refit is made at once

    @classmethod
    def offers(cls, point: Point, term: PenaltyTerm, limit: int) -> Iterator[Form]:
        features = _shared_features(point)
        if features is not None and not features.sparse and not term.dense:
            form, columns = cls(point, term, limit), features.columns
            fit = form.slowness * KRONECKER_STEPS * (step_work(point) + len(point.theta) * max(READ, 2 * columns))
            form.cost = Cost(64 * columns**2, fit, features.gram_work(False) / 2 + 8 * columns**3)
            yield form

    def begin(self) -> None:
        super().begin()
        if float32_is_full(self.point.theta.device):
            self.features.round(self.limit / 4)

    def _centred(self, design: HeadDesign, weights: Tensor, masses: Tensor, means: Tensor, penalty: Tensor) -> Centred:
        if self._diagonal is not None and self._diagonal.solves >= self.patience and self.excess > HARMLESS_EXCESS:
            self._slow_steps += self.patience
        if self._slow_steps * step_work(self.point) / (1 + self.rounds) < self.cost.setup:
            self._diagonal = super()._centred(design, weights, masses, means, penalty)
            return self._diagonal
        penalties = design.gather(penalty)
        if self._basis is None:
            self._make_basis(weights, means, penalties, float32_is_full(means.device))
        self._bound_excess(masses.sum() * self._blur.to(masses), penalties)
        if self.excess > HARMLESS_EXCESS and self._is_blurred:
            self.features.unround()
            self._make_basis(weights, means, penalties, False)
        assert self._basis is not None
        vectors, spectrum = (part.to(means.dtype) for part in self._basis)
        variances = masses * spectrum + product(penalties, vectors.square())
        return Kronecker(design, variances, product(means, vectors), vectors)

    def _make_basis(self, weights: Tensor, means: Tensor, penalties: Tensor, fast: bool) -> None:
        weights = weights.sum(1).double()
        total = weights.sum()
        gram, between = self.features.gram(weights / total, fast), means.double().T @ means.double() / total
        # Each part is lifted above its rounding error, which hides the directions of less variance than that.
        self._blur, self._is_blurred = (FLOORS[torch.float32] if fast else 100 * FLAT) * gram.diagonal(), fast
        covariance = gram - between + (self._blur + FLOORS[torch.float32] * between.diagonal()).diag()
        shared = penalties.sum(0).double() / total
        vectors = diagonalize(Factor(covariance + shared.diag()), shared)[1]
        self._basis = vectors, (covariance @ vectors * vectors).sum(0).clamp(min=0)


class Kronecker(Centred):
    """The same blocks, in the coordinates of `vectors`."""

    name = "Kronecker preconditioner"

    def __init__(self, design: HeadDesign, variances: Tensor, means: Tensor, vectors: Tensor) -> None:
        super().__init__(design, variances, means)
        self.vectors = vectors

    def _solve_rows(self, rows: Tensor) -> Tensor:
        return product(super()._solve_rows(product(rows, self.vectors)), self.vectors.T)

    def variances(self) -> Tensor:
        return self.design.scatter(self.inverse @ self.vectors.square().T - (self.correction @ self.vectors.T).square())
