"""Look over all strengths at once from a single fit, which finds the right one of several minima."""

import math
from dataclasses import dataclass

import torch

from ..curvature.base import Curvature
from .line import nearest_first, vertex

SPACING = 0.8
BELOW, ABOVE = 7.0, 9.0  # how far past the span the fit still differs from its limit, in log strength
WIDEST = 20.0  # float64 runs out
ZOOMS = (0.06, 0.005)


@dataclass(frozen=True)
class Scan:
    """Positions are log factors on the strength of the fit that was scanned."""

    best: float
    predicted: float  # the score there
    points: list[tuple[float, float, float]]  # position, score, standard error
    bounds: tuple[float, float]


def scan(curvature: Curvature, device: torch.device, exact: bool, zooms: int) -> Scan | None:
    """`exact` says that the loss is quadratic, so that the predictions hold however far they reach."""
    span = curvature.span()
    if span is None:
        return None
    low = max(min(math.log(span[0]), 0) - BELOW, -WIDEST)
    high = min(max(math.log(span[1]), 0) + ABOVE, WIDEST + 6)

    def predict(positions: list[float]) -> list[list[float]]:
        factors = torch.tensor(positions, dtype=torch.float64, device=device).exp()
        return torch.stack(curvature.scan(factors)).nan_to_num(math.inf, math.inf).tolist()

    grid = [SPACING * step for step in range(math.floor(low / SPACING), math.ceil(high / SPACING) + 1)]
    scores, errors = predict(grid)
    # A frozen curvature flatters weak penalties most, so there only a true dip counts.
    dips = [at for at in range(1, len(grid)) if scores[at] <= min(scores[at - 1 : at + 2])]
    if not exact and not dips:
        return Scan(-2.0, math.nan, [], (grid[0], grid[-1]))
    place = min(range(len(grid)) if exact else dips, key=scores.__getitem__)
    best, predicted = grid[place], scores[place]
    if 0 < place < len(grid) - 1:
        near = nearest_first(list(zip(grid, scores, strict=True)), best)
        for width in (*ZOOMS[:zooms], None):
            found = vertex(near)
            if found is None or abs(found[0] - near[0][0]) > SPACING:
                break
            best, predicted = found[0], near[0][1] - found[1] * (found[0] - near[0][0]) ** 2 / 2
            if width is not None:
                positions = [best, best - width, best + width]
                near = list(zip(positions, predict(positions)[0], strict=True))
    return Scan(best, predicted, list(zip(grid, scores, errors, strict=True)), (grid[0], grid[-1]))
