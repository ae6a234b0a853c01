"""Least squares with an L2 penalty, in closed form: one eigenbasis serves all strengths and outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cost import CALL, FITS, READ, STEP, Cost, resident
from ..curvature.base import Curvature
from ..curvature.downdate import downdate_work
from ..curvature.dual import Dual, RowGram
from ..curvature.outputs import suits_dual
from ..curvature.precision import FAST_FROM, Precision, float32_pays
from ..curvature.primal import Primal
from ..curvature.smoother import OUTPUTS_AT_ONCE, Piece, Smoother
from ..curvature.spectrum import REACH, Spectrum, basis_bytes, basis_work
from ..newton import Fit
from ..problem.features import chunk_rows
from ..problem.least_squares import Deferred, Origin
from ..problem.problem import Point
from ..problem.products import float32_is_full
from ..regularizers.bands import Bands, bands_of
from ..regularizers.penalties import Penalties, Strengths
from ..result import CurvePoint, Status, Terms
from .estimators import COSTLY_NUDGE, NUDGE, ExactEstimator, Searcher, Trial, is_centred, summarise
from .loop import FinalFit, Found, Loop
from .scan import BELOW, scan

SCANNED = 40  # strengths in a usual scan
SAMPLED = 32  # outputs whose residuals stand for all
PARAMETER_COPIES = 14  # alive at once, most of them as indices and masks
MOST_SHAPES = 12  # sets of relative strengths among the bands, each of which takes an eigenbasis


class Part(NamedTuple):
    """The outputs whose strengths are multiples of `strengths`, which has one for each band."""

    smoother: Smoother
    strengths: Tensor

    def own(self, table: Tensor) -> Tensor:
        return table[:, self.smoother.own]

    def reaches(self, columns: Tensor) -> bool:
        """Whether these strengths are multiples of its own, within what the basis can resolve."""
        factors = columns / self.strengths[:, None]
        if len(factors) > 1 and not torch.allclose(factors, factors[:1], atol=0):
            return False
        return 1 / self.smoother.basis.reach <= float(factors.min()) <= 1e12


class Smoothed(Curvature):
    """The parts at their factors, each (1, 1) or (1, k)."""

    def __init__(self, ridge: "Ridge", parts: list[Part], factors: list[Tensor]) -> None:
        self.origin, self.scans, self.parts, self.factors = ridge.start, ridge.scans, parts, factors
        self.name = f"{'n x n dual' if ridge.dual else 'p x p eigenbasis'}, exact Hessian"

    def span(self) -> tuple[float, float] | None:
        if not self.scans or len(self.parts) > 1:
            return None
        basis, factors = self.parts[0].smoother.basis, self.factors[0]
        return Spectrum(basis, basis.data_curvature, factors.min() * basis.penalty_curvature).span()

    def scan(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        n, total, squares = self.origin.problem.n, *factors.new_zeros(2, len(factors))
        for piece in self.parts[0].smoother.pieces(factors[:, None] * self.factors[0]):
            values = self._values(piece.left_out, piece)
            total[piece.factors].add_(values.sum(0), alpha=1 / n)
            squares[piece.factors].add_(values.square_().sum(0), alpha=1 / n)
        return total, ((squares - total.square()).clamp_(min=0) / max(n - 1, 1)).sqrt_()

    def losses(self, moves: Tensor | None = None, held: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each row's left-out and fitted loss, as (n, 1); or as (n, G), with the fit at each of these multiples
        of the strengths and the step that leaves a row out at the multiple `held`."""
        both = self.origin.weights.new_zeros(2, self.origin.problem.n, 1 if moves is None else len(moves))
        for (smoother, _), own in zip(self.parts, self.factors, strict=True):
            for piece in smoother.pieces(own) if moves is None else smoother.pieces(moves * own, held * own):
                both[0, piece.rows, piece.factors] += self._values(piece.left_out, piece)
                both[1, piece.rows, piece.factors] += self._values(piece.fitted, piece)
        return both[0], both[1]

    def _values(self, residuals: Tensor, piece: Piece) -> Tensor:
        squares = residuals[..., 0] if residuals.shape[2] == 1 else torch.linalg.vector_norm(residuals, dim=2)
        return squares.double().square().mul_(self.origin.weights[piece.rows, None] / 2)

    def theta(self) -> Tensor:
        theta, index = torch.empty_like(self.origin.theta), self.origin.design.index
        for (smoother, _), factors in zip(self.parts, self.factors, strict=True):
            for part in smoother.parts:
                theta[index[smoother.listed(part)]] = smoother.parameters(factors, part).T
        return theta

    def residuals(self, left_out: bool) -> Tensor:
        """(n, K)."""
        whole = torch.empty_like(self.origin.targets)
        for part, factors in zip(self.parts, self.factors, strict=True):
            whole[:, part.smoother.own] = part.smoother.residuals(factors, left_out)
        return whole


@dataclass(frozen=True)
class RidgeTrial(Trial):
    """Answers without the rows x outputs arrays of its points, where it can."""

    curvature: Smoothed

    def first_output(self) -> Tensor:
        design = self.curvature.origin.design
        return design.features.times(self.point.theta[design.index[0], None])[:, 0]

    def slopes(self) -> Tensor:
        origin, parts = self.curvature.origin, zip(self.curvature.parts, self.curvature.factors, strict=True)
        (smoother, _), factors = max(parts, key=lambda pair: pair[0].smoother.count)
        every = slice(None, None, math.ceil(smoother.count / SAMPLED))
        outputs = torch.arange(smoother.count, device=factors.device) if smoother.outputs is None else smoother.outputs
        sample = Smoother(origin, smoother.basis, outputs[every], smoother.dtype, smoother.means is not None)
        return -origin.weights[:, None] * sample.residuals(factors[:, every], left_out=True)

    @cached_property
    def dispersion(self) -> float:
        """Left-out residuals are about a common multiple of the fitted ones."""
        return max(2 * math.sqrt(self.risk * self.training_loss) / self.curvature.origin.targets.shape[1], 1e-300)


class Ridge(ExactEstimator):
    """Leave-one-out or leave-one-group-out, for which one step is exact."""

    fitter = "ridge regression in an eigenbasis"
    start: Origin

    def __init__(
        self,
        start: Origin,
        penalties: Penalties,
        strengths: Strengths,
        bands: Bands,
        dual: bool,
        limit: int,
        centred: bool,
    ) -> None:
        """A search begins at `strengths`."""
        self.start, self.penalties, self.strengths = start, penalties, strengths
        self.bands, self.dual, self.limit, self.centred = bands, dual, limit, centred
        features, groups, device = start.design.features, start.problem.groups, start.theta.device
        (n, count), side = start.targets.shape, features.rows if dual else features.columns
        self.name = f"one-step leave-one-{'out' if groups is None else 'group-out'}"
        # A basis from float32 products needs a correction for each output, which a few outputs can afford.
        self._rounds = side > 4 * count and len(bands.members) == 1 and float32_pays(features, dual, True, device)
        self._narrows = count >= SAMPLED and n * side * count > FAST_FROM and float32_is_full(device)
        self.precision = Precision(features, self._rounds or self._narrows)
        self._maker: Dual | Primal | None = None
        self._parts: list[Part] = []

        def score(columns: int) -> float:
            return 30 * CALL + n * (2 * READ * side + columns * (side + 4 * READ)) / (1 + self.precision.fast)

        each = score(count) + (0 if groups is None else downdate_work(groups, side, count))
        self.scans = groups is None and count <= OUTPUTS_AT_ONCE and score(SCANNED * count) < 2 * FITS * each
        scores = (score(SCANNED * count) if self.scans else FITS * each) + 3 * each
        setup = basis_work(features, dual, self._rounds) + features.product_work(count)
        self.costly = setup > STEP + 30 * CALL * FITS
        # A basis holds its vectors and its first turned rows, or all of them for groups.
        rows = min(n, chunk_rows(side, device)) if groups is None else 3 * n
        held, banded = resident(1, side * (side + rows)), len(bands.members) > 1
        self.shapes = int(min(MOST_SHAPES, count, max(1, limit / 4 / held))) if banded else 1
        arrays = PARAMETER_COPIES * start.design.size + n * (count * (1 + 2 * banded) + 8)
        turned = 0 if dual else min(8 * n * side, limit / 8)
        bases = (self.shapes + banded) * held if banded or groups is not None else 0
        self.cost = Cost(basis_bytes(side) + 8 * arrays + turned + bases, 0, setup, scores)

    @classmethod
    def offers(cls, start: Point, penalties: Penalties, strengths: Strengths, limit: int) -> Iterator["Ridge"]:
        origin = start if isinstance(start, Origin) else Origin.of(start.problem)
        if origin is None or (bands := bands_of(penalties, origin.design.index)) is None:
            return
        table, penalised = bands.table(strengths), bands.members.sum(0, keepdim=True)
        if table.numel() > 1 and not (table.all() and torch.allclose(table / table[0], table[:, :1] / table[0, 0])):
            return  # given strengths may have any number of shapes
        centred = bool(penalised.all()) and is_centred(origin, penalties)
        if not centred or origin.problem.losses.weights is None:
            for dual in (False, True) if suits_dual(origin, penalised) else (False,):
                yield cls(origin, penalties, strengths, bands, dual, limit, centred)

    def searcher(self, usual: Searcher) -> Searcher:
        return lambda loop: self._by_scan(loop) or usual(loop)

    def _by_scan(self, loop: Loop[Trial]) -> Found[Trial] | None:
        """A scan is exact, so a dip well within its reach takes one fit. Anything else is left to the usual search."""
        if not self.scans or self.lowest_scale() < -math.log(REACH) / 2:
            return None
        table = self.bands.table(self.strengths)
        found = scan(self.smoothed(table), table.device, exact=True, zooms=1)
        if found is None or not found.bounds[0] + BELOW / 2 < found.best < found.bounds[1] - BELOW / 2:
            return None
        trial = loop.step(self.penalties.scaled(self.strengths, math.exp(found.best)), None)
        if not abs(trial.risk - found.predicted) < 1e-3 * trial.risk_error:
            return None
        size, points = float(table), sorted([*found.points, (found.best, trial.risk, trial.risk_error)])
        curve = (CurvePoint(size * math.exp(at), risk, error) for at, risk, error in points if risk < math.inf)
        return Found(trial, Status.CONVERGED, tuple(curve))

    def lowest_scale(self) -> float:
        """The log of the smallest penalised feature's curvature over the mean. Each scale may have its own dip."""
        loads = (self.start.loads * self.bands.members).cpu().numpy()
        return math.log(loads[loads > 0].min() / loads[loads > 0].mean()) if loads.any() else 0.0

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> RidgeTrial:
        smoothed = self.smoothed(self.bands.table(strengths))
        for smoother, _ in smoothed.parts:
            smoother.least_remainder = 1.0
        left_out, fitted = smoothed.losses()
        if self._gives_way(min(part.smoother.least_remainder for part in smoothed.parts)):
            return self(strengths, near)
        risk, error, training_loss = summarise(left_out[:, 0], fitted.mean(), self.start.problem.groups)
        point = Deferred(self.start, smoothed.theta, lambda: smoothed.residuals(False))
        without = Deferred(self.start, smoothed.theta, lambda: smoothed.residuals(True))
        return RidgeTrial(strengths, risk, error, training_loss, point, smoothed, without, True)

    def smoothed(self, table: Tensor, spare: Sequence[Part] = ()) -> Smoothed:
        """At these strengths by band and output, in the present bases or in `spare` ones if they reach so far."""
        if not self._parts or not all(part.reaches(part.own(table)) for part in self._parts):
            self._parts = [*self._parts, *spare]
            self._divide(table)
            if self.precision.fast and self._gives_way(min(part.smoother.unexplained() for part in self._parts)):
                return self.smoothed(table)
        return Smoothed(self, self._parts, [part.own(table[:1]) / part.strengths[0] for part in self._parts])

    def _divide(self, table: Tensor) -> None:
        """Make a part for each shape of column."""
        features, fast = self.start.design.features, self.precision.fast
        if self._maker is None:
            rounds, budget = fast and self._rounds, self.limit / 8 / self.shapes
            self._maker = Dual(RowGram(features, rounds)) if self.dual else Primal(features, budget, rounds)
        members: list[Tensor | None] = [None]
        if len(table) > 1:
            shapes = (table / table[0]).log().round(decimals=6).cpu().numpy()
            shape_of = torch.from_numpy(np.unique(shapes, axis=1, return_inverse=True)[1]).to(table.device).view(-1)
            if shape_of.any():
                members = [*shape_of.argsort(stable=True).split(shape_of.bincount().tolist())]
        tables = [table if outputs is None else table[:, outputs] for outputs in members]
        known = [next((part for part in self._parts if part.reaches(own)), None) for own in tables]
        self._parts = []  # so that the others are freed first
        for outputs, own, part in zip(members, tables, known, strict=True):
            strengths = part.strengths if part else own.amin(1)
            penalty = strengths @ self.bands.members
            basis = part.smoother.basis if part else self._maker.basis(self.start.weights, penalty)
            dtype = torch.float32 if fast and self._narrows else basis.dtype
            self._parts.append(Part(Smoother(self.start, basis, outputs, dtype, self.centred), strengths))

    def _gives_way(self, share: float) -> bool:
        if gives_way := self.precision.gives_way(share):
            if self._rounds:
                self._maker, self._parts = None, []
            for smoother, _ in self._parts:
                smoother.dtype = torch.float64
        return gives_way

    def terms(self, trial: Trial) -> Terms:
        """Raise the strengths a little in the step that leaves a row out, and then in the fit too."""
        assert isinstance(trial, RidgeTrial)
        nudge = COSTLY_NUDGE if self.costly or self.precision.fast else NUDGE
        both = trial.curvature.losses(self.start.theta.new_tensor([[1], [1 + nudge]]), 1 + nudge)
        (stiffer, moved), (before, after) = (each.mean(0).tolist() for each in both)
        parts = after - before, stiffer - trial.risk, moved - stiffer - after + before
        return Terms(*(part / nudge for part in parts))

    def finish(self, trial: Trial) -> Fit:
        return Fit(trial.point, True)

    def final_fit(self, trial: Trial) -> FinalFit:
        theta = self.start.problem.map.to_model(trial.point.theta)
        return FinalFit(theta, self.start.problem.n, trial.training_loss, True, trial.curvature.name)
