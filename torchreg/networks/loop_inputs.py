"""Check that a loop gives the model its batches on the scale on which the monitor reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..batch import Batch
from ..errors import InputError
from ..tensors import leaves

# Mixup, crops and noise change a batch's spread by less than this factor, and its mean by less than this share of it.
FACTOR, SHIFT = 1.75, 0.5

Moments = list[tuple[float, float]]


class LoopInputs:
    """Watches the model's first training call. Any batch drawn before it may be the one that it got."""

    def __init__(self) -> None:
        self.watching = True
        self.drawn: list[Moments] = []
        self.given: Moments | None = None
        self.hook: RemovableHandle | None = None

    def draw(self, model: nn.Module, read: Callable[[], Batch]) -> None:
        if self.watching and self.given is None:
            self.drawn.append(_moments(*read()[:2]))
            self.hook = self.hook or model.register_forward_pre_hook(self._see, with_kwargs=True, prepend=True)

    def _see(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and self.watching and self.given is None and torch.is_grad_enabled():
            self.given = _moments(args, kwargs)

    def check(self) -> None:
        """Before the first step, so that a refusal leaves the weights as they were."""
        given, self.given, self.watching = self.given, None, False
        if given is None:  # a compiled model keeps the idle hook, whose removal would compile it again
            return
        self.remove()
        if given and not any(_alike(given, drawn) for drawn in self.drawn):
            raise InputError(
                "Your loop rescales each batch before the model sees it, so the decay would be learned on other "
                "inputs than it trains on. Rescale in the dataset, or pass unpack= to Regularized: a function that "
                "does to a batch what your loop does, and gives (inputs, targets)."
            )

    def remove(self) -> None:
        if self.hook is not None:
            self.hook.remove()


def _moments(args: Any, kwargs: dict[str, Any]) -> Moments:
    """The mean and the standard deviation of each dense input."""
    parts = [part for part in leaves((args, kwargs)) if isinstance(part, Tensor) and part.layout == torch.strided]
    values = (part.detach().float() for part in parts if part.numel() > 1 and not part.is_complex())
    return [(float(part.mean()), float(part.std())) for part in values]


def _alike(given: Moments, drawn: Moments) -> bool:
    """Whether some input is on the scale of some drawn one: a loop may add a mask, or pass inputs in another order."""
    return not drawn or any(
        not (max(spread, other) > FACTOR * min(spread, other) or abs(mean - centre) > SHIFT * max(spread, other))
        for mean, spread in given
        for centre, other in drawn
    )
