"""`fit` on a network: the strength is learned while torchreg's own training, or the user's, runs."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

from .. import ranks
from ..errors import FitError
from ..regularizers.penalties import Strengths
from ..result import Status, Terms
from ..tuning.loop import Estimate, Estimator, FinalFit, Found, Loop, Outcome, Plan
from ..tuning.request import FitRequest, Trainer
from ..wrapped.guard import Snapshot, gradients_kept
from .balance import Reading
from .learner import LAST_GROWTH, Learner
from .start import standardised
from .training import Training

Learn = Callable[[Strengths | None], Strengths]

PILOT_FRACTIONS = (0.1,) * 5
GROWTH = 0.4  # each round at a constant rate is this share of all the rounds before it
FLAT = 0.02  # a fall in the loss that ends the rounds, as a share of it
FLAT_OVERFIT, FLAT_PER_EPOCH = 0.3, 0.03  # and of the optimism: a share that grows, as doubling the run gets dearer
EXPLAINED, VANISHED = 0.05, 1e-4  # of the first epoch's loss
FEWEST_STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 120, 6, 200
FEWEST_COOLING_STEPS, MOST_HALVINGS = 110, 5
COOLING = (0.0, 0.2, 0.4, 1.0)  # phases of the cosine, between which the strength is corrected
RETRIES, RETRY_CUT = 4, 5.0
BALANCED = 10.0  # a strength further than this factor from the balance has not converged


@dataclass(frozen=True)
class Read(Estimate):
    reading: Reading


class Readings(Estimator[Read]):
    """Of the weights as training has left them."""

    def __init__(self, learner: Learner, fitter: str) -> None:
        self.learner, self.fitter, self.calls = learner, fitter, 0
        self.name = f"one-step leave-one-out on {min(learner.rows(LAST_GROWTH), learner.source.n)} examples"

    def __call__(self, strengths: Strengths, near: Read | None, scan: bool = False) -> Read:
        reading = self.learner.learn(strengths, self.calls, LAST_GROWTH).reading
        return Read(strengths, reading.risk, reading.risk_error, reading.training_loss, reading)

    def terms(self, estimate: Read) -> Terms:
        return estimate.reading.terms

    def final_fit(self, estimate: Read) -> FinalFit:
        theta, n = self.learner.layout.read(), self.learner.source.n
        return FinalFit(theta, n, estimate.training_loss, True, "Gauss-Newton, as a Gram matrix")


def fit_network(request: FitRequest, reason: str) -> Outcome:
    learner = Learner(request.loss, request.penalties, request.examples, request.limit)
    readings = Readings(learner, "Adam" if request.trainer is None else "your loop")
    given = request.strengths if request.method == "fixed" else None

    def learn(strengths: Strengths | None) -> Strengths:
        if given is not None:
            return given
        lesson = learner.learn(strengths, readings.calls)
        request.reporter.step(lesson.step, request.penalties.by_name(lesson.strengths))
        readings.calls += 1
        return lesson.strengths

    def search(loop: Loop[Read]) -> Found[Read]:
        with ExitStack() as stack:
            stack.enter_context(gradients_kept(learner.layout.model))
            if request.trainer is None:
                in_reach = stack.enter_context(standardised(learner))
                strengths, flat = _own_training(Training(learner), given, learn)
                settled = flat and in_reach
            else:
                strengths, settled = _users_training(request.trainer, learner, given, learn), True
            last = readings(strengths, None)
        loop.record(last, last.reading.terms)
        status = Status.NOT_CONVERGED if not settled else _status(last.reading) if given is None else Status.CONVERGED
        return Found(last, ranks.gathered(status, learner.layout.device)[0])

    criterion = "the evidence, from a sample of examples" if given is None else ""
    loop = Loop(Plan("network", readings, search, reason, criterion), request.penalties, request.reporter)
    return loop.outcome(loop.run(), request.method)


def _users_training(trainer: Trainer, learner: Learner, given: Strengths | None, learn: Learn) -> Strengths:
    """Short pilots, then one full run from the initial weights, which have not yet fitted any noise."""
    start, strengths = Snapshot(learner.layout.model), given
    for fraction in PILOT_FRACTIONS if given is None else ():
        trainer(strengths, learner.source.n, fraction)
        strengths = learn(strengths)
    assert strengths is not None
    start.restore()
    trainer(strengths, learner.source.n, 1.0)
    if not start.weights_moved():
        raise FitError("trainer= left every weight as it was. Its optimizer must hold reg.parameters() and step.")
    return strengths


def _own_training(training: Training, given: Strengths | None, learn: Learn) -> tuple[Strengths, bool]:
    """A constant rate until the loss stops falling, then a cosine down to zero."""
    losses, epochs, flat = [_first_epoch(training, given)], 1, False
    strengths = learn(given)
    while not flat and epochs < MOST_EPOCHS:
        length = max(1, round(GROWTH * epochs))
        losses.append(training.run(strengths, length))
        strengths, epochs = learn(strengths), epochs + length
        long_enough = epochs >= FEWEST_EPOCHS and training.steps >= FEWEST_STEPS
        flat = long_enough and _is_flat(losses, training.learner.optimism, epochs)
    # The less noise there is, the further the loss falls, and the more a longer run gains.
    halvings = math.log2(losses[0] / losses[-1]) if losses[0] > losses[-1] > 0 else 0
    cooling = max(epochs / 2, FEWEST_COOLING_STEPS * min(max(1, halvings - 1), MOST_HALVINGS) / training.epoch)
    for begin, end in pairwise(COOLING):
        strengths = learn(strengths) if begin else strengths
        training.run(strengths, max(1, round(cooling * (end - begin))), (begin, end))
    return strengths, flat


def _is_flat(losses: list[float], optimism: float, epochs: int) -> bool:
    """Whether the last two rounds, which doubled the run, gained too little to go on."""
    # Once a network overfits, or has explained nearly everything, a lower training loss gains little on new data.
    loss = abs(losses[-1])
    futile = loss if loss < EXPLAINED * losses[0] else min(optimism, loss)
    if loss < VANISHED * losses[0]:
        return True
    return losses[-3] - losses[-1] <= FLAT * loss + min(max(FLAT_OVERFIT, FLAT_PER_EPOCH * epochs), 1) * futile


def _first_epoch(training: Training, strengths: Strengths | None) -> float:
    """Cut the learning rate while it makes the loss worse, as it does for pretrained weights or large inputs."""
    learner, start = training.learner, Snapshot(training.layout.model)
    untrained = ranks.gathered(learner.learn(None, 0).reading.training_loss, training.layout.device)[0]
    training.epsilon *= min(1, abs(untrained)) or 1
    for _ in range(RETRIES):
        training.restart()
        loss = training.run(strengths, 1)
        if loss <= untrained + abs(untrained) / 2:
            return loss
        start.restore()
        training.rate /= RETRY_CUT
    training.restart()
    return training.run(strengths, 1)


def _status(reading: Reading) -> Status:
    if reading.effective_parameters < 0.5:
        return Status.AT_INFINITY
    if reading.factor < 1 / BALANCED and reading.unexplained < EXPLAINED:
        return Status.AT_ZERO  # as on data without noise
    return Status.CONVERGED if 1 / BALANCED <= reading.factor <= BALANCED else Status.NOT_CONVERGED
