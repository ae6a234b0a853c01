"""Progress on the terminal, and the risk terms in TensorBoard."""

import math
import re
import textwrap
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .errors import InputError
from .result import Result, Step

QUIET_SECONDS = 2.0
MOST_TAGS = 32


class Reporter:
    """`writer` is a `SummaryWriter`. With `progress=None`, a bar appears on a terminal once a fit is slow."""

    def __init__(self, writer: Any = None, progress: bool | None = None) -> None:
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise InputError(f"writer= must be a SummaryWriter, not a {type(writer).__name__}.")
        self.writer, self.progress = writer, progress
        self.steps: list[Step] = []
        self._started = time.monotonic()
        self._bar: Any = None

    def step(self, step: Step, strengths: Mapping[str, Tensor], at: int | None = None) -> None:
        """Record one step of a search. `strengths` is only read if there is a writer."""
        if self.writer is not None:
            log_step(self.writer, step, strengths, len(self.steps) if at is None else at)
        self.steps.append(step)
        slow = self.progress is None and time.monotonic() - self._started > QUIET_SECONDS
        if self._bar is None and (self.progress or slow):
            from tqdm.auto import tqdm

            disable = False if self.progress else None
            self._bar = tqdm(desc="torchreg", unit="fit", initial=len(self.steps) - 1, leave=False, disable=disable)
        if self._bar is not None:
            self._bar.set_postfix(risk=step.risk, refresh=False)
            self._bar.update()

    def finish(self, result: Result) -> None:
        if self.writer is not None:
            log_result(self.writer, result)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Scalars:
    """A writer that collects a step's numbers, for loggers that take a dict of them."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}

    def add_scalar(self, tag: str, value: float, _: int) -> None:
        self.values[tag] = value

    def add_histogram(self, *_: Any) -> None:
        """Its median is logged as well."""

    add_image = add_histogram

    def taken(self) -> dict[str, float]:
        values, self.values = self.values, {}
        return values


def log_step(writer: Any, step: Step, strengths: Mapping[str, Tensor], at: int, tag: str = "strength") -> None:
    if len(strengths) > MOST_TAGS:
        strengths = {"all": torch.cat([strength.reshape(-1) for strength in strengths.values()])}
    for name, strength in strengths.items():
        _log_strength(writer, f"{tag}/" + re.sub(r"[^\w./\[\] -]", "_", name), strength, at)
    risks = {"estimate": step.risk, "training_loss": step.training_loss, "optimism": step.risk - step.training_loss}
    for name, value in (risks | (step.terms._asdict() if step.terms else {})).items():
        writer.add_scalar(f"risk/{name}", value, at)


def _log_strength(writer: Any, tag: str, strength: Tensor, at: int) -> None:
    strength = strength.detach().cpu().double()
    sizes = strength.diagonal() if strength.ndim == 2 else strength
    writer.add_scalar(tag, float(sizes.median()), at)
    if strength.ndim == 1:
        writer.add_histogram(f"{tag}/log10", strength.clamp(min=1e-300).log10(), at)
    elif strength.ndim == 2:
        writer.add_image(f"{tag}/matrix", _heat_map(strength), at)


def _heat_map(matrix: Tensor) -> Tensor:
    """Red for positive and blue for negative. Off the diagonal, which would drown them, the largest is full."""
    off_diagonal = (matrix - matrix.diagonal().diag()).abs().max()
    level = (matrix / (off_diagonal if off_diagonal > 0 else matrix.abs().max().clamp(min=1e-300))).clamp(-1, 1)
    image = 1 - torch.stack([(-level).clamp(min=0), level.abs(), level.clamp(min=0)])
    zoom = max(1, 256 // len(matrix))
    return image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)


def log_result(writer: Any, result: Result) -> None:
    # Scalars have only an integer step for an x axis.
    for point in result.curve:
        if point.strength > 0:
            writer.add_scalar("risk_curve/by_100_log10_strength", point.risk, round(100 * math.log10(point.strength)))
    # Indented, Markdown shows it as code, so that users' names stay text.
    writer.add_text("result", textwrap.indent(str(result), "    ", lambda _: True), len(result.history))
    writer.flush()
