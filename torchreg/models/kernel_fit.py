"""Fit a kernel machine as a linear model on its basis, and choose its width and centres by that fit's score."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..data.examples import Examples
from ..memory import require
from ..regularizers.penalties import Penalties
from ..report import Reporter
from ..result import Status
from ..tuning.line import Precision, minimise
from ..tuning.loop import Outcome
from ..tuning.request import FitRequest
from ..wrapped.layout import Layout
from .kernels import Basis, factorize, spread_rows
from .zero_linear import zero_linear

ScaledKernel = Callable[[Tensor, Tensor, float], Tensor]  # its last argument is the width

MOST_CENTRES = 2000  # by default
LADDER = (200, 500)  # the smaller numbers of centres on which the width is searched
SEARCHED_SHARE = 0.75  # a rung so near the top is not worth a fit of its own, and the top takes its place
WIDTH_CHARGE = 0.5  # of a rung's gain, for each unit of log width
WORTH_MORE_CENTRES = 0.3  # the fall in the score, in standard errors, that the last rung must have brought
WIDE = 1.3  # times the data's own scale
NARROWINGS = (-math.log(30), math.log(1000))  # from the data's own scale; a wider kernel differs only by rounding
HELD_ENTRIES = 2**23  # more features than this are computed chunk by chunk
MATRICES = 10  # of centres x centres, alive at once


class Expansion(NamedTuple):
    centres: Tensor
    lower: Tensor
    width: float
    outcome: Outcome
    guess: float | None  # for the next fit

    @property
    def risk(self) -> float:
        return self.outcome.result.risk

    @property
    def risk_error(self) -> float:
        return self.outcome.result.risk_error


@dataclass(frozen=True)
class _Chunks:
    """The data with its points turned into features, a few rows at a time."""

    data: Batch
    features: Callable[[Tensor], Tensor]
    rows: int

    def __iter__(self) -> Iterator[Batch]:
        for chunk in self.data.split(self.rows):
            yield chunk._replace(args=(self.features(chunk.args[0]),))


@dataclass(frozen=True)
class KernelFit:
    """`data` has the points that the kernel reads as its one input."""

    request: FitRequest
    solve: Callable[[FitRequest], Outcome]
    data: Batch
    outputs: int
    bias: bool

    def linear(
        self, features: Tensor | _Chunks, columns: int, reporter: Reporter, guess: float | None = None
    ) -> Outcome:
        """The job, on a linear model of the features. Its parameters have the kernel machine's names."""
        whole = isinstance(features, Tensor)
        device = self.request.examples.layout.device
        layout = Layout(zero_linear(columns, self.outputs, self.bias, torch.float64, device), self.request.loss)
        data = self.data._replace(args=(features,)) if whole else features
        examples = Examples(data, layout)
        penalties = Penalties(self.request.penalties.regularizer, layout)
        penalties.dtype = self.request.penalties.dtype
        return self.solve(replace(self.request, examples=examples, penalties=penalties, reporter=reporter, guess=guess))

    def at(
        self, kernel: ScaledKernel, width: float, count: int | None, reporter: Reporter, guess: float | None = None
    ) -> Expansion:
        """The fit with this width on up to `count` centres."""
        points = self.data.args[0]
        rows = spread_rows(points, count or MOST_CENTRES)
        self._require(len(rows))
        every_row = len(rows) == len(points)
        candidates = points if every_row else points[rows]
        basis, own = factorize(kernel(candidates, candidates, width))
        centres = candidates[basis.kept]
        features = own if every_row else self._features(kernel, width, centres, basis)
        outcome = self.linear(features, len(centres), reporter, guess)
        result = outcome.result
        moved = float((result.strength / result.history[0].strength).log().mean().exp())
        settled = result.status is Status.CONVERGED and 0 < moved < math.inf
        return Expansion(centres, basis.lower, width, outcome, moved * (guess or 1) if settled else None)

    def search(self, kernel: ScaledKernel, scale: float, count: int | None) -> Expansion:
        """Search the width on few centres, and climb to more for as long as more centres lower the score.

        Few centres favour a wide kernel, which has less to gain from more. So below the top rung each unit of
        log width is charged a share of what the last rung gained.
        """
        top = len(spread_rows(self.data.args[0], count or MOST_CENTRES))
        self._require(top)
        rung, *higher = [rung for rung in LADDER if rung < SEARCHED_SHARE * top] + [top]
        best = first = self._quietly(kernel, scale, rung, None)
        is_cramped = rung < top and 2 * len(best.centres) > rung  # a kernel of low rank gains nothing from more centres
        best = self._best_width(kernel, scale, rung, best, 0.55, best.risk_error * is_cramped)
        for rung in higher:
            before, best = best, self._quietly(kernel, best.width, rung, best.guess)
            gain = before.risk - best.risk
            if gain <= WORTH_MORE_CENTRES * best.risk_error and rung == higher[0] and best.width > WIDE * scale:
                # A wide kernel has no use for more centres, but with them a narrower one may overtake it.
                narrow = self._quietly(kernel, scale, rung, first.guess)
                if narrow.risk < best.risk:
                    best, gain = narrow, first.risk - narrow.risk
            if gain <= WORTH_MORE_CENTRES * best.risk_error:
                if count is None:
                    break
            elif SEARCHED_SHARE * rung <= LADDER[-1]:
                best = self._best_width(kernel, scale, rung, best, 0.35, gain * (rung < top))
        if self.request.reporter.writer is not None:  # the dashboard shows the last search over strengths alone
            return self.at(kernel, best.width, rung, self.request.reporter, best.guess)
        return best

    def _best_width(
        self, kernel: ScaledKernel, scale: float, count: int, start: Expansion, step: float, gain: float
    ) -> Expansion:
        best = start

        def charged(fit: Expansion) -> float:
            return fit.risk + WIDTH_CHARGE * gain * math.log(fit.width / scale)

        def evaluate(narrowing: float) -> float:
            nonlocal best
            fit = self._quietly(kernel, scale * math.exp(-narrowing), count, best.guess)
            best = min(best, fit, key=charged)
            return charged(fit)

        negligible = 0.03 * start.risk_error
        seen = {math.log(scale / start.width): charged(start)}
        status = minimise(evaluate, seen, step, NARROWINGS, Precision(0.3, negligible, negligible))
        if status is not Status.NOT_CONVERGED:
            return best
        return best._replace(outcome=replace(best.outcome, result=replace(best.outcome.result, status=status)))

    def _quietly(self, kernel: ScaledKernel, width: float, count: int, guess: float | None) -> Expansion:
        return self.at(kernel, width, count, Reporter(progress=False), guess)

    def _features(self, kernel: ScaledKernel, width: float, centres: Tensor, basis: Basis) -> Tensor | _Chunks:
        def features(points: Tensor) -> Tensor:
            return basis.features(kernel(points, centres, width))

        if self.data.size * len(centres) <= HELD_ENTRIES:
            return features(self.data.args[0])
        return _Chunks(self.data, features, HELD_ENTRIES // 4 // len(centres))

    def _require(self, count: int) -> None:
        require(8 * MATRICES * count**2, self.request.limit, f"A kernel machine on {count:,} centres", "Lower centres=")
