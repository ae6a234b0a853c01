"""The forms that a problem can take within the memory limit."""

from ..cost import FITS, resident
from ..memory import LEAST_REFUSED, require_floor
from ..problem.designs import TaskDesign
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm
from .approximate import DiagonalForm, KroneckerForm
from .base import Form
from .coupled import CoupledForm
from .gauss_newton import GaussNewtonDualForm
from .outputs import OutputsForm
from .tasks import TasksForm

FORMS: tuple[type[Form], ...] = (CoupledForm, OutputsForm, TasksForm, GaussNewtonDualForm, KroneckerForm, DiagonalForm)
# Of the (n, K) outputs and of the parameters, alive at the peak of a search.
OUTPUT_COPIES, PARAMETER_COPIES = 12, 40


def search_bytes(point: Point) -> float:
    """Of the arrays of a search by refits, beside its form."""
    outputs, tasks = resident(OUTPUT_COPIES, point.outputs.numel()), 0.0
    # The rows of tasks are held whole and copied for a product, and their search keeps twice as many fits.
    if point.problem.map.affine and isinstance(point.design, TaskDesign):
        tasks = resident(2, point.design.pages.numel()) + outputs
    return outputs + tasks + 8 * PARAMETER_COPIES * len(point.theta)


def offered_forms(point: Point, term: PenaltyTerm, limit: int) -> list[Form]:
    """Those that fit into what the features and a search's own arrays leave of `limit`."""
    outputs, size = point.outputs.numel(), len(point.theta)
    working = search_bytes(point)
    require_floor(working, limit, f"A fit of {outputs:,} outputs in all and {size:,} parameters")
    room = limit - working if working > LEAST_REFUSED else limit
    return [form for kind in FORMS for form in kind.offers(point, term, limit) if form.cost.bytes <= room]


def fastest_to_fit(forms: list[Form]) -> Form:
    return min(forms, key=lambda form: form.cost.setup + FITS * form.cost.fit)


def choose_form(point: Point, term: PenaltyTerm, limit: int) -> Form:
    """For fits that need no one-step score."""
    form = fastest_to_fit(offered_forms(point, term, limit))
    form.begin()
    return form
