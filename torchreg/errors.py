"""The errors and warnings that torchreg raises on purpose."""


class TorchregError(Exception):
    """Base class of every error that the library raises on purpose."""


class InputError(TorchregError, ValueError):
    """The data, model, loss, regularizer or an option cannot be used as given."""


class FitError(TorchregError):
    """The fit diverged, or the one that the method needs does not exist."""


class MemoryLimitError(TorchregError):
    """The job would need more working memory than the limit allows."""


class PrecisionWarning(UserWarning):
    """The model's dtype is too coarse for the data."""


class ConvergenceWarning(UserWarning):
    """The fit or the search did not reach a minimum, so the model and its risk may be poor."""
