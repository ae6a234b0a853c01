"""A penalty's strength on a network: learned while torchreg's own training, or the user's, runs."""

import math
from itertools import pairwise

from .. import ranks
from ..errors import FitError, InputError
from ..regularizers.penalties import Strengths
from ..report import Reporter
from ..result import Status
from ..tuning.loop import Outcome
from ..tuning.request import FitRequest, Trainer
from ..wrapped.guard import Snapshot, gradients_kept
from .forces import Forces, between, has_begun, measure, regrouped, subsample
from .leave_out import LeaveOut, check_finite
from .minibatches import Minibatches
from .objective import evaluating
from .standardise import Standardiser
from .summary import Readings
from .training import Training
from .tuner import OnlineTuner

PILOT_FRACTIONS, PILOT_EPOCHS = (0.1,) * 5, 6  # a pilot is taken to last so many epochs
GROWTH = 0.4  # each round at a constant rate is this share of all the rounds before it
# A gain too small to pay for doubling the run: this share of the risk, times the root of the epochs so far.
FLAT = 0.012
FEWEST_STEPS, PLATEAU_STEPS, MOST_EPOCHS = 120, 1000, 400
COOLING = (0.0, 0.25, 0.5, 1.0)  # phases of the cosine, between which the strength is corrected
SETTLED, SETTLING_STEPS, MOST_SETTLINGS = 0.15, 30, 10  # short rounds follow while the imbalance is higher
RETRIES, RETRY_CUT = 4, 5.0
TRANSIENT = 1.0  # the error of the held-back rows' forces, as a share of them, while the weights are still moving
BALANCED = 0.9  # an imbalance beyond this is a factor of ten between the forces
VANISHED = 1e-4  # of the first loss
BY_CURVATURE = "one-step leave-one-out on a sample of examples"


def fit_network(request: FitRequest, reason: str) -> Outcome:
    tuner = OnlineTuner(request.loss, request.penalties, request.examples, request.limit)
    given = request.strengths if request.method == "fixed" else None
    with gradients_kept(tuner.trained):
        fit = (
            _OwnTraining(tuner, given, request.reporter, reason)
            if request.trainer is None
            else _Fit(tuner, given, request.reporter, reason)
        )
        status = fit.run(request.trainer)
    tuner.layout.model.eval()
    status = ranks.gathered(status, tuner.layout.device)[0]
    return fit.readings.outcome(request.method, status, tuner.sampler.n, tuner.layout.read())


def update(tuner: OnlineTuner, strengths: Strengths | None, calls: int, reporter: Reporter) -> Outcome | None:
    """One step, after `calls` earlier ones of which a third have come since the last step."""
    fit = _Fit(tuner, None, reporter, "you called update")
    fit.strengths = strengths
    fit.correct(tuner.sample(tuner.rows(max(calls / 3, 1)), calls))
    if not fit.informative:
        return None
    return fit.readings.outcome("auto", fit.status(), tuner.sampler.n)


class _Fit:
    """The user's loop reads all rows, so only the curvature can tell the overfit."""

    fitter = "your loop"
    begun = False  # whether new rows have shown that the model learns; until then there is no penalty

    def __init__(self, tuner: OnlineTuner, given: Strengths | None, reporter: Reporter, reason: str) -> None:
        self.tuner, self.strengths, self.fixed = tuner, given, given is not None
        self.readings = Readings(tuner.penalties, reporter, self.fitter, BY_CURVATURE, reason)

    def run(self, trainer: Trainer | None) -> Status:
        """Short pilots, then one full run from the initial weights, which have not yet fitted any noise."""
        tuner, start = self.tuner, Snapshot(self.tuner.trained)
        assert trainer is not None
        if tuner.examples.sample.groups is not None:
            raise InputError("groups= cannot be left out of a trainer= that reads its own data. Leave one of them out.")
        for seed, fraction in enumerate(() if self.fixed else PILOT_FRACTIONS):
            trainer(self.strengths, tuner.sampler.n, fraction)
            self.correct(tuner.sample(tuner.rows(PILOT_EPOCHS), seed))
        start.restore()
        trainer(self.strengths, tuner.sampler.n, 1.0)
        if not start.weights_moved():
            raise FitError("trainer= left every weight as it was. Its optimizer must hold reg.parameters() and step.")
        self.correct(tuner.sample(tuner.most_rows, len(PILOT_FRACTIONS)), step=False)
        return self.status()

    def correct(self, sample: LeaveOut, forces: Forces | None = None, step: bool = True) -> None:
        """Log a reading with the strengths that follow from it."""
        tuner = self.tuner
        forces = tuner.by_curvature(self.strengths, sample) if forces is None else forces
        self.forces = ranks.gathered(forces, tuner.layout.device)[0]
        self.informative = any(ranks.gathered(sample.informative, tuner.layout.device))
        self.effective_parameters = sample.effective_parameters
        if step and not self.fixed:
            self.strengths = tuner.stepped(self.strengths, self.forces, sample, self.begun or sample.begun)
        self.readings.record(self.strengths or [0 * penalty.unit() for penalty in tuner.penalties], self.forces)

    def status(self) -> Status:
        imbalance = self.forces.imbalance()
        if self.fixed:
            return Status.CONVERGED
        if self.effective_parameters < 0.5:
            return Status.AT_INFINITY
        return (
            Status.CONVERGED if abs(imbalance) < BALANCED else Status.AT_ZERO if imbalance < 0 else Status.NOT_CONVERGED
        )


class _OwnTraining(_Fit):
    """A constant rate until the risk stops falling. Then the held-back rows rejoin, and the rate cools to zero."""

    fitter = "Adam"
    doubt = TRANSIENT
    anchor: Forces | None = None  # the latest forces from rows that the model had not seen

    def run(self, _: Trainer | None) -> Status:
        tuner, penalties = self.tuner, self.tuner.penalties
        anchored = any(getattr(penalty, "centers", None) for penalty in penalties)
        with evaluating(tuner.layout.model):
            self.sample = tuner.sampler.draw(min(tuner.most_rows, tuner.chunk), 0).batch
            standardiser = Standardiser(tuner.objective, tuner.layout, self.sample, penalties.parameters, anchored)
        ranks.copy_from_first(tuner.layout.trained.values())
        tuner.units = {name: unit for name, unit in standardiser.units.items() if name in penalties.parameters}
        self.minibatches = Minibatches(tuner)
        training = Training(tuner, self.minibatches, standardiser.units)
        if tuner.at_centre():  # the weights are pretrained, and the rate for new ones would undo that
            training.rate /= RETRY_CUT
        with standardiser.centred():
            flat = self._train(training)
        return self.status() if flat and standardiser.in_reach else Status.NOT_CONVERGED

    def _train(self, training: Training) -> bool:
        """False if it was cut off while the risk still fell."""
        losses, epochs, flat = [self._first_epoch(training)], 1, False
        self._read(1)
        while not flat and epochs < MOST_EPOCHS:
            length = max(1, round(GROWTH * epochs))
            losses.append(training.run(self.strengths, length))
            epochs += length
            self._read(length)
            flat = len(losses) > 4 and self._is_flat(losses, epochs, training.steps)
        self.begun, self.doubt = True, TRANSIENT / 3
        for _ in range(0 if self.fixed else MOST_SETTLINGS):  # weights that shrink need a higher strength yet
            training.run(self.strengths, length := math.ceil(SETTLING_STEPS / self.minibatches.epoch))
            self._read(length)
            if self.forces.imbalance() < SETTLED:
                break
        self.minibatches.split.holding = False
        # The less noise there is, the further the loss falls, and the more a longer run gains.
        halvings = math.log2(losses[0] / losses[-1]) if losses[0] > losses[-1] > 0 else 0
        cooling = max(epochs, FEWEST_STEPS * min(max(1, halvings - 1), 5) / self.minibatches.epoch)
        for begin, end in pairwise(COOLING):
            length = max(1, round(cooling * (end - begin)))
            training.run(self.strengths, length, (begin, end))
            self._read(length, last=end == 1)
        return flat

    def _read(self, epochs: int, last: bool = False) -> None:
        tuner, (seen, new) = self.tuner, self.minibatches.rows()
        seed, rows = len(self.readings.loop.reporter.steps), tuner.rows(max(epochs, 3))
        if not new or not seen:
            self.begun = True
            self.correct(tuner.sample(tuner.most_rows if last else rows, seed), step=not last)
            return
        with ranks.alone():
            fit = measure(tuner.objective, regrouped(seen, tuner.chunk), settled=last)
            check_finite(fit)
            sample = tuner.leave_out(subsample(seen, rows, seed))
            curvature = tuner.by_curvature(self.strengths, sample)
            if self.minibatches.split.holding or self.anchor is None:
                forces = between(fit, measure(tuner.objective, regrouped(new, tuner.chunk)))
                self.anchor = forces
                self.begun = self.begun or has_begun(tuner.objective, regrouped(seen, tuner.chunk), forces)
            else:
                forces = self.anchor.carried_to(fit)
            # Single rows do not stand for groups, nor one augmentation of a row for all.
            if not (self.minibatches.grouped or tuner.sampler.augments):
                forces = forces.weighed_with(curvature, self.doubt / tuner.reach(self.strengths, sample))
            else:
                forces = forces._replace(
                    restraint=math.sqrt(max(forces.restraint, curvature.restraint) * curvature.restraint)
                )
            if last:
                everything = measure(tuner.objective, regrouped(seen + new, tuner.chunk), settled=True)
                forces = forces._replace(training_loss=everything.loss)
        self.readings.name = "held-back rows"
        self.correct(sample, forces, step=self.begun and not last)

    def _is_flat(self, losses: list[float], epochs: int, steps: int) -> bool:
        """Whether the last two rounds, which doubled the run, gained too little on new rows to go on."""
        forces = self.forces
        if abs(losses[-1]) < VANISHED * losses[0]:
            return True
        # A model that has learned nothing may lie on a plateau, which hidden units take a while to leave.
        if steps < (FEWEST_STEPS if self.begun else PLATEAU_STEPS):
            return False
        learned = max(self.untrained - losses[-1], 0)  # while that is little, a slow fall may yet lead to much more
        reach = min(max(forces.training_loss / forces.risk, 0), 1) if forces.risk > 0 else 1
        return reach * (losses[-3] - losses[-1]) <= FLAT * math.sqrt(epochs) * min(abs(forces.risk), learned)

    def _first_epoch(self, training: Training) -> float:
        """Cut the learning rate while it makes the loss worse, as it does for pretrained weights or large inputs."""
        start = Snapshot(self.tuner.trained)
        self.untrained = untrained = measure(self.tuner.objective, [self.sample], check=True).loss
        training.epsilon *= min(1, abs(untrained)) or 1
        for _ in range(RETRIES):
            training.restart()
            loss = training.run(self.strengths, 1)
            if loss <= untrained + abs(untrained) / 2:
                return loss
            start.restore()
            training.rate /= RETRY_CUT
        training.restart()
        return training.run(self.strengths, 1)
