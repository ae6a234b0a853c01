"""`fit` on a network: a pilot run learns the strength, and one run from the initial weights uses it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import ranks
from ..errors import FitError
from ..guard import Snapshot, gradients_kept
from ..regularizers.penalties import Strengths
from ..result import Result, Status, Step
from ..tuning.methods import Outcome
from .balance import Reading
from .learner import Learner
from .training import Training

if TYPE_CHECKING:
    from ..fitting import Job

# Sets the wrapper's strengths (None for no penalty) and n, and runs the user's loop for a share of a full run.
Trainer = Callable[[Strengths | None, int, float], None]

PILOT_FRACTIONS = (0.1,) * 5
GROWTH = 0.4  # each round of torchreg's own pilot is this share of all the rounds before it
FEWEST_EPOCHS, MOST_EPOCHS = 8, 400
FLAT = 0.1  # a round that changes the objective by less than this share ends the pilot
LONGER, FEWEST_STEPS = 1.5, 400
RETRIES, RETRY_CUT = 4, 5.0
BALANCED = 10.0  # within this factor of the balance, test loss is nearly flat in the strength


def fit_network(job: "Job") -> Outcome:
    learner = Learner(job.loss, job.penalties, job.batches, job.limit)
    model, n = learner.layout.model, learner.source.n
    start = Snapshot(model)
    fixed = job.strengths if job.method == "fixed" else None

    def learn(strengths: Strengths | None) -> tuple[Strengths, float]:
        lesson = learner.learn(strengths, len(job.reporter.steps))
        learned = lesson.strengths if fixed is None else fixed
        step = lesson.step._replace(strength=job.penalties.public(learned).to(job.penalties.dtype))
        job.reporter.step(step, job.penalties.by_name(learned))
        return learned, lesson.reading.risk

    strengths, settled = fixed, True
    if job.trainer is None:
        with gradients_kept(model):
            training = Training(learner)
            strengths, epochs, settled = _pilot(training, fixed, learn, start)
            start.restore()
            training.restart()
            training.run(strengths, max(round(LONGER * epochs), FEWEST_STEPS // training.epoch), anneal=True)
    else:
        for fraction in PILOT_FRACTIONS if fixed is None else ():
            job.trainer(strengths, n, fraction)
            strengths = learn(strengths)[0]
        start.restore()
        job.trainer(strengths, n, 1.0)
        if not start.weights_moved():
            raise FitError("trainer= left every weight as it was. Its optimizer must hold reg.parameters() and step.")
    assert strengths is not None
    return _outcome(job, learner, strengths, settled)


def _pilot(
    training: Training,
    strengths: Strengths | None,
    learn: Callable[[Strengths | None], tuple[Strengths, float]],
    start: Snapshot,
) -> tuple[Strengths, int, bool]:
    """Train at a constant rate until the objective is flat. Returns the strengths, the epochs and whether it was."""
    penalties, n = training.learner.penalties, training.source.n
    weights = training.layout.trained
    loss = _first_epoch(training, strengths, start)
    epochs = 1
    while True:
        strengths, risk = learn(strengths)
        before = loss + float(penalties.value(weights, strengths)) / n
        length = max(1, round(GROWTH * epochs))
        loss, epochs = training.run(strengths, length), epochs + length
        penalty = float(penalties.value(weights, strengths)) / n
        flat = abs(before - loss - penalty) <= FLAT * max(abs(loss) + abs(penalty), abs(risk))
        flat = flat and epochs >= FEWEST_EPOCHS
        if flat or epochs >= MOST_EPOCHS:
            return learn(strengths)[0], epochs, flat


def _first_epoch(training: Training, strengths: Strengths | None, start: Snapshot) -> float:
    """Cut the learning rate while it makes the loss worse, as it does for pretrained weights or large inputs."""
    learner = training.learner
    unit = [item.unit() for item in learner.penalties]
    untrained = learner.read(unit, False, 0).training_loss
    for _ in range(RETRIES):
        loss = training.run(strengths, 1)
        if loss <= untrained + abs(untrained) / 2:
            return loss
        start.restore()
        training.rate /= RETRY_CUT
        training.restart()
    return training.run(strengths, 1)


def _outcome(job: "Job", learner: Learner, strengths: Strengths, settled: bool) -> Outcome:
    penalties = job.penalties
    reading = learner.learn(strengths, len(job.reporter.steps)).reading
    shown = [strength.to(penalties.dtype) for strength in strengths]
    job.reporter.step(
        Step(penalties.public(shown), reading.risk, reading.training_loss, reading.terms), penalties.by_name(shown)
    )
    status = Status.CONVERGED if settled else Status.NOT_CONVERGED
    if settled and job.method != "fixed":
        status = _status(reading)
    [status] = ranks.gathered(status, learner.layout.device)[:1]
    result = Result(
        strength=penalties.public(shown),
        strength_by_name=penalties.by_name(shown),
        risk=reading.risk,
        risk_error=reading.risk_error,
        training_loss=reading.training_loss,
        terms=reading.terms,
        status=status,
        history=tuple(job.reporter.steps),
        curve=(),
        penalised=penalties.parameters,
        n=learner.source.n,
        method=job.method,
        path="network",
        curvature="Gauss-Newton, as a Gram matrix",
        score=f"one-step leave-one-out on {min(learner.rows, learner.source.n)} examples",
    )
    return Outcome(learner.layout.read(), strengths, result)


def _status(reading: Reading) -> Status:
    if reading.effective_parameters < 0.5:
        return Status.AT_INFINITY
    return Status.CONVERGED if 1 / BALANCED <= reading.factor <= BALANCED else Status.NOT_CONVERGED
