"""A softmax with one row of each class."""

import math

import torch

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
FOLDS, HELD_OUT = 5, 15  # and the rows that are enough to measure a variance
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
        problem, fold_of = self.start.problem, assign_folds(self.start, FOLDS)
        folds = [fold_of == fold for fold in range(min(FOLDS, problem.n, math.ceil(HELD_OUT * FOLDS / problem.n)))]
        points = [Point(problem.reweighted((~held).double()), self.start.theta, self.start.outputs) for held in folds]
        position, trial = STRONGEST, None
        while True:
            trial = loop.step(self.penalties.scaled(self.strengths, math.exp(position)), trial)
            term, variances = self.penalties.term(trial.strengths), []
            for fold, held in enumerate(folds):
                points[fold] = refit(points[fold], term.on_rows((~held).double()), self.form, FOLD_TOLERANCE).point
                variances.append(points[fold].outputs[held][:, problem.losses.targets[~held, 0].unique()].var(1))
            room = self.blind / max(float(torch.cat(variances).mean()), 1e-300)
            if room < NEAR or position <= WEAKEST:
                return Found(trial, Status.NOT_CONVERGED)
            # Logits grow like 1 / strength at first, and only like its log once the rows are fitted.
            position -= min(math.log(room) / 2 / max(trial.training_loss / self.blind, 0.2), LONGEST_STEP)
