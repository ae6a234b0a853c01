"""The paper's theory for a known distribution: what regularization can gain, and what it does gain at a given n."""

from .analysis import Analysis, analyze
from .population import Population
from .simulation import Simulation, simulate

__all__ = ["Analysis", "Population", "Simulation", "analyze", "simulate"]
