"""`fit` on a network: the strength is learned while torchreg's own training, or the user's, runs."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING

from .. import ranks
from ..errors import FitError
from ..regularizers.penalties import Strengths
from ..result import Result, Status, Step
from ..tuning.outcome import Outcome
from ..wrapped.guard import Snapshot, gradients_kept
from .balance import Reading
from .learner import LAST_GROWTH, Learner
from .start import standardised
from .training import Training

if TYPE_CHECKING:
    from ..fitting import Job

# Sets the wrapper's strengths (None for no penalty) and n, and runs the user's loop for a share of a full run.
Trainer = Callable[[Strengths | None, int, float], None]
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


def fit_network(job: "Job") -> Outcome:
    learner = Learner(job.loss, job.penalties, job.batches, job.limit)
    given = job.strengths if job.method == "fixed" else None

    def learn(strengths: Strengths | None) -> Strengths:
        if given is not None:
            return given
        lesson = learner.learn(strengths, len(job.reporter.steps))
        job.reporter.step(lesson.step, job.penalties.by_name(lesson.strengths))
        return lesson.strengths

    with gradients_kept(learner.layout.model):
        if job.trainer is None:
            with standardised(learner) as in_reach:
                strengths, flat = _own_training(Training(learner), given, learn)
                result = _result(job, learner, strengths, flat and in_reach)
        else:
            strengths = _users_training(job.trainer, learner, given, learn)
            result = _result(job, learner, strengths, True)
    return Outcome(learner.layout.read(), strengths, result)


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


def _result(job: "Job", learner: Learner, strengths: Strengths, settled: bool) -> Result:
    penalties = job.penalties
    reading = learner.learn(strengths, len(job.reporter.steps), LAST_GROWTH).reading
    shown = [strength.to(penalties.dtype) for strength in strengths]
    step = Step(penalties.public(shown), reading.risk, reading.training_loss, reading.terms)
    job.reporter.step(step, penalties.by_name(shown))
    status = Status.NOT_CONVERGED if not settled else Status.CONVERGED if job.method == "fixed" else _status(reading)
    return Result(
        strength=step.strength,
        strength_by_name=penalties.by_name(shown),
        risk=reading.risk,
        risk_error=reading.risk_error,
        training_loss=reading.training_loss,
        terms=reading.terms,
        status=ranks.gathered(status, learner.layout.device)[0],
        history=tuple(job.reporter.steps),
        curve=(),
        penalised=penalties.parameters,
        n=learner.source.n,
        method=job.method,
        path="network",
        curvature="Gauss-Newton, as a Gram matrix",
        score=f"one-step leave-one-out on {min(learner.rows(LAST_GROWTH), learner.source.n)} examples",
    )


def _status(reading: Reading) -> Status:
    if reading.effective_parameters < 0.5:
        return Status.AT_INFINITY
    if reading.factor < 1 / BALANCED and reading.unexplained < EXPLAINED:
        return Status.AT_ZERO  # as on data without noise
    return Status.CONVERGED if 1 / BALANCED <= reading.factor <= BALANCED else Status.NOT_CONVERGED
