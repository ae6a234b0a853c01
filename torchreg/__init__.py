"""Learn the regularization strength of a PyTorch model from its training data."""

from . import losses, models, theory
from .errors import ConvergenceWarning, FitError, InputError, MemoryLimitError, PrecisionWarning, TorchregError
from .hybrid.generative import Generative
from .inspection.record import Inspection
from .regularized import Regularized
from .regularizers.l2 import L2
from .regularizers.task_affinity import TaskAffinity
from .result import Result, Status, Step, Terms
from .stopping.descent import Stopping, stop_early

__all__ = [
    "L2",
    "ConvergenceWarning",
    "FitError",
    "Generative",
    "InputError",
    "Inspection",
    "MemoryLimitError",
    "PrecisionWarning",
    "Regularized",
    "Result",
    "Status",
    "Step",
    "Stopping",
    "TaskAffinity",
    "Terms",
    "TorchregError",
    "losses",
    "models",
    "stop_early",
    "theory",
]
