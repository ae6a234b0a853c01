"""Learn the regularization strength of a PyTorch model from its training data."""

from .errors import FitError, InputError, MemoryLimitError, TorchregError
from .regularized import Regularized
from .regularizers.l2 import L2
from .result import Result, Status, Terms

__all__ = [
    "L2",
    "FitError",
    "InputError",
    "MemoryLimitError",
    "Regularized",
    "Result",
    "Status",
    "Terms",
    "TorchregError",
]
