"""Smooth losses beyond those of `torch.nn`. They are modules with a `reduction`, so they work in any training loop."""

from .classic import (
    Exponential,
    HalfSquare,
    Logistic,
    SmoothAbsolute,
    SmoothEpsilonInsensitive,
    SmoothHinge,
    Square,
    zero_one_error,
)
from .likelihoods import Cox, Gamma, Gaussian, NegativeBinomial, Ordinal, Tweedie

__all__ = [
    "Cox",
    "Exponential",
    "Gamma",
    "Gaussian",
    "HalfSquare",
    "Logistic",
    "NegativeBinomial",
    "Ordinal",
    "SmoothAbsolute",
    "SmoothEpsilonInsensitive",
    "SmoothHinge",
    "Square",
    "Tweedie",
    "zero_one_error",
]
