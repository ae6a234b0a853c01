"""Models with a structure that the regularizers exploit."""

from ..hybrid.models import BernoulliHybrid, GaussianHybrid
from .kernel_machine import KernelMachine
from .multitask import MultiTaskLinear

__all__ = ["BernoulliHybrid", "GaussianHybrid", "KernelMachine", "MultiTaskLinear"]
