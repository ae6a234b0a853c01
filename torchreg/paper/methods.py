"""The paper's methods by name."""

from collections.abc import Callable

from ..problem.problem import Problem
from ..regularizers.penalties import Penalties
from ..report import Reporter
from ..tuning.methods import Outcome

PAPER_METHODS: dict[str, Callable[[Problem, Penalties, Reporter, int], Outcome]] = {}
