"""A softmax with one row of each class."""

import math

from ..curvature.base import Purpose
from ..curvature.choose import choose_form
from ..newton import Fit, confirmed, refit
from ..problem.problem import Point
from ..regularizers.penalties import Penalties, Strengths
from ..result import Status
from .estimators import ExactEstimator, Searcher, Trial
from .folds import assign_folds
from .held_out import FINAL_TOLERANCE, FOLD_TOLERANCE
from .line import LONGEST_STEP
from .loop import Found, Loop

FEWEST_CLASSES = 4  # with fewer, too few logits are left to have a variance
FOLDS = 5
WEAKEST, STRONGEST = -16.0, 3.0  # log factors on the starting strength
NEAR = 1.2  # times the variance


class OneShot(ExactEstimator):
    """With one row of each class no fit can be scored. The risk is the training loss, give or take a blind guess.

    The strength is the weakest that is safe. If the features say nothing, logits of variance v on new rows lose about
    v / 2 more than a blind guess, log K. So v is held to log K, as measured on the rows of classes that are held out.
    """

    name = "the training loss alone, as most classes have only one row"

    def __init__(self, start: Point, penalties: Penalties, strengths: Strengths, limit: int) -> None:
        self.start, self.penalties, self.strengths, self.costly = start, penalties, strengths, True
        self.form = choose_form(start, penalties.term(strengths), limit)
        self.fitter, self.blind = self.form.fitter, math.log(start.outputs.shape[1])

    def __call__(self, strengths: Strengths, near: Trial | None, scan: bool = False) -> Trial:
        term = self.penalties.term(strengths)
        point, converged = refit(near.point if near else self.start, term, self.form, FINAL_TOLERANCE)
        loss = float(point.values.mean())
        return Trial(strengths, loss, self.blind, loss, point, self.form(point, term, Purpose.STEP), point, converged)

    def finish(self, trial: Trial) -> Fit:
        return confirmed(Fit(trial.point, trial.converged), self.penalties.term(trial.strengths), self.form)

    def searcher(self, usual: Searcher) -> Searcher:
        return self._search

    def _search(self, loop: Loop[Trial]) -> Found[Trial]:
        problem, held = self.start.problem, assign_folds(self.start, FOLDS) == 0
        kept, known = (~held).double(), problem.losses.targets[~held, 0].unique()
        point = Point(problem.reweighted(kept), self.start.theta, self.start.outputs)
        position, trial = STRONGEST, None
        while True:
            trial = loop.step(self.penalties.scaled(self.strengths, math.exp(position)), trial)
            point = refit(point, self.penalties.term(trial.strengths).on_rows(kept), self.form, FOLD_TOLERANCE).point
            room = self.blind / max(float(point.outputs[held][:, known].var(1).mean()), 1e-300)
            if room < NEAR or position <= WEAKEST:
                return Found(trial, Status.NOT_CONVERGED)
            # Logits grow like 1 / strength at first, and only like its log once the rows are fitted.
            position -= min(math.log(room) / 2 / max(trial.training_loss / self.blind, 0.2), LONGEST_STEP)
