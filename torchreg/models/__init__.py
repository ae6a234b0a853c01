"""Models with a structure that the regularizers exploit."""

from .multitask import MultiTaskLinear

__all__ = ["MultiTaskLinear"]
