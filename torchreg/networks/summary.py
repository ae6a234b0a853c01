"""Log a network's readings and report the last, through the loop that every method shares."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..regularizers.penalties import Penalties, Strengths
from ..report import Reporter
from ..result import Status, Terms
from ..tuning.loop import Estimate, Estimator, FinalFit, Found, Loop, Outcome, Plan
from .forces import Forces


@dataclass(frozen=True)
class Reading(Estimate):
    terms: Terms


class Readings(Estimator[Reading]):
    """Training is the fitter, and moves on by itself: each estimate is of the weights as it has left them."""

    def __init__(self, penalties: Penalties, reporter: Reporter, fitter: str, name: str, reason: str) -> None:
        self.fitter, self.name = fitter, name
        self.found: Found[Reading]
        plan = Plan("network", self, lambda _: self.found, reason)
        self.loop = Loop(plan, penalties, reporter)

    def record(self, strengths: Strengths, forces: Forces) -> None:
        self.latest = Reading(strengths, forces.risk, forces.risk_error, forces.training_loss, forces.terms)
        self.loop.record(self.latest, forces.terms)

    def outcome(self, method: str, status: Status, n: int, theta: Tensor | None = None) -> Outcome:
        """`theta` is left out where the weights stay with the user's loop."""
        theta = torch.empty(0, device="cpu") if theta is None else theta
        self.found = Found(self.latest, status)
        self.fit = FinalFit(theta, n, self.latest.training_loss, True, "Gauss-Newton, as a Gram matrix")
        return self.loop.outcome(self.loop.run(), method).with_terms()

    def terms(self, estimate: Reading) -> Terms:
        return estimate.terms

    def final_fit(self, estimate: Reading) -> FinalFit:
        return self.fit
