"""Models with a structure that the regularizers exploit."""

from .hybrid import BernoulliHybrid, GaussianHybrid
from .multitask import MultiTaskLinear

__all__ = ["BernoulliHybrid", "GaussianHybrid", "MultiTaskLinear"]
