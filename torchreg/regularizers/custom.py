"""A user's function of the named parameters as a regularizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.examples import Examples
from ..errors import InputError
from ..wrapped.layout import Layout
from .base import Penalty, Regularizer
from .hessian import PenaltyHessian
from .patterns import suggestion
from .terms import Differentiated, PenaltyTerm, Quadratic

PenaltyFunction = Callable[[dict[str, Tensor]], Tensor]
MOST_DENSE = 3000  # parameters up to which a constant Hessian is formed once and kept


@dataclass(frozen=True)
class Custom(Regularizer):
    function: PenaltyFunction

    def bind(self, layout: Layout) -> list[Penalty]:
        return [CustomPenalty(self.function, layout)]


class CustomPenalty(Penalty):
    def __init__(self, function: PenaltyFunction, layout: Layout) -> None:
        super().__init__(layout, ())
        self.function, self.separable = function, False
        self.constant_hessian: PenaltyHessian | None = None
        self.frozen = {name: value for name, value in layout.model.named_parameters() if not value.requires_grad}
        self._dtype = torch.float64
        try:
            gradient = self._probe()
        except InputError:  # it may multiply by tensors of the model's own dtype
            self._dtype = layout.dtype
            gradient = self._probe()
        gradients = layout.unflatten(gradient)
        self.parameters = tuple(name for name, gradient in gradients.items() if gradient.any())
        if not self.parameters:
            raise InputError("No parameter is penalised: the regularizer does not depend on a trained parameter.")

    def value(self, parameters: Mapping[str, Tensor], strength: Tensor) -> Tensor:
        return strength * self.function(self.frozen | dict(parameters)).reshape(())

    def term(self, strength: Tensor) -> PenaltyTerm:
        if self.constant_hessian is not None:
            return Quadratic(self.constant_hessian * strength)
        return self._term(strength, self.separable)

    def prepare(self, examples: Examples) -> None:
        term = self._term(self.unit(), False)
        at, first, second = (self.layout.noise(seed) for seed in range(3))
        along_first, along_second = term.product(at, first), term.product(at, second)
        step = 1e-13 if self._dtype == torch.float64 else 1e-6
        suspects = [(torch.zeros_like(at), 1e-15), (self.layout.read(), step)]
        if not along_first.any():  # its gradient can only change in some narrow place
            suspects.append((_steepest_place(term, -1e3 * first, 1e3 * first), step))
        # Across a kink the gradient jumps by as much over a tiny step as over a wide one.
        for point, tiny in suspects:
            narrow, wide = (
                (term.gradient(point + size * first) - term.gradient(point - size * first)).norm()
                for size in (tiny, 1e3 * tiny)
            )
            if narrow > 0.5 * wide and wide > 1e-3 * term.gradient(at).norm():
                raise InputError(
                    "The regularizer is not smooth: its gradient jumps, as that of an L1 or unsquared norm does. "
                    "Round the corner, for example (w.square() + 1e-4).sqrt().sum() for w.abs().sum()."
                )
        self.separable = torch.allclose(along_first * second, along_second * first, rtol=1e-5, atol=0)
        # A quadratic form's gradient is its one Hessian times the point, at any scale.
        quadratic = all(
            (term.gradient(size * first) - size * along_first).norm() <= 1e-12 * size * along_first.norm()
            for size in (1e-3, 1e3)
        )
        affordable = self.separable or self.layout.size <= MOST_DENSE
        self.constant_hessian = (
            self._term(self.unit(), self.separable).hessian(at) if quadratic and affordable else None
        )

    def _term(self, strength: Tensor, separable: bool) -> Differentiated:
        def function(theta: Tensor) -> Tensor:
            return self.value(self.layout.unflatten(theta.to(self._dtype)), strength)

        return Differentiated(function, separable)

    def _probe(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            at = self.layout.noise(0).requires_grad_()
            try:
                value = self.function(self.frozen | self.layout.unflatten(at.to(self._dtype)))
            except KeyError as error:
                name = str(error.args[0])
                hint = suggestion(name, self.layout.trained)
                raise InputError(f"The regularizer reads {name!r}, which is not a parameter. {hint}") from error
            except (RuntimeError, TypeError, AttributeError, IndexError) as error:
                raise InputError(
                    f"The regularizer raised {error!r}. It is given a dict from parameter names to tensors."
                ) from error
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise InputError("The regularizer must return one number, as a tensor. Sum over the entries.")
            if not value.requires_grad:
                return torch.zeros_like(at)
            return torch.autograd.grad(value, at, materialize_grads=True)[0]


def _steepest_place(term: PenaltyTerm, low: Tensor, high: Tensor) -> Tensor:
    """Bisect towards the larger change in the gradient."""
    for _ in range(70):
        middle = (low + high) / 2
        left, centre, right = map(term.gradient, (low, middle, high))
        low, high = (low, middle) if (centre - left).norm() > (right - centre).norm() else (middle, high)
    return middle
