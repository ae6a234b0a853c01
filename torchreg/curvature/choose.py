"""The forms that a problem can take within the memory limit."""

from ..cost import FITS
from ..problem.problem import Point
from ..regularizers.terms import PenaltyTerm
from .approximate import DiagonalForm, KroneckerForm
from .base import Form
from .coupled import CoupledForm
from .gauss_newton import GaussNewtonDualForm
from .outputs import OutputsForm
from .tasks import TasksForm

FORMS: tuple[type[Form], ...] = (CoupledForm, OutputsForm, TasksForm, GaussNewtonDualForm, KroneckerForm, DiagonalForm)


def offered_forms(point: Point, term: PenaltyTerm, limit: int) -> list[Form]:
    """Never empty: a diagonal takes no more than the fit itself."""
    offers = [form for kind in FORMS for form in kind.offers(point, term, limit)]
    return [form for form in offers if form.cost.bytes <= limit]


def fastest_to_fit(forms: list[Form]) -> Form:
    return min(forms, key=lambda form: form.cost.setup + FITS * form.cost.fit)


def choose_form(point: Point, term: PenaltyTerm, limit: int) -> Form:
    """For fits that need no one-step score."""
    form = fastest_to_fit(offered_forms(point, term, limit))
    form.begin()
    return form
