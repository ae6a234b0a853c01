"""Pick the cheapest form that can score a problem within the memory limit, before anything is allocated."""

from torch import Tensor

from ..problem.designs import HeadDesign, SharedDesign
from ..problem.problem import Point
from ..problem.products import float32_is_full
from ..regularizers.terms import Term
from .approximate import DiagonalForm, KroneckerForm
from .base import Form, patience_for
from .coupled import CoupledForm
from .dual import Dual, RowGram
from .outputs import BlockMaker, OutputsForm
from .primal import Primal
from .tasks import TasksForm, couples_only_tasks, low_rank_split

# Multiplications up to which interacting outputs get the whole matrix: always, and if class blocks would be poor.
CHEAP_COUPLING, MOST_WANTED = 3e7, 2e9
CHEAP_TASKS = 2e7  # up to which one small matrix beats the many calls that task blocks take
MOST_COUPLING = 3e10  # when there is no other exact form
MOST_BLOCKS = 1e10  # for several wide blocks; past it, a few well-preconditioned fits are faster
LARGEST_SIDE, LARGEST_SPARSE_SIDE, NARROW_SIDE = 5000, 500, 200
FAST_FROM, FAST_QUADRATIC_FROM = 5e6, 1e8  # multiplications in a Gram matrix
THINNED_FROM = 800  # rows, in the dual
MOST_LOAD = 1e8  # of one column, over that of all the others
MOST_FREE_COLUMNS = 0.1  # of the rows, in the dual


def choose_form(point: Point, term: Term, limit: int, whole: bool = False) -> Form:
    """`whole` asks for the whole matrix in place of class blocks, wherever that is affordable."""
    problem = point.problem
    (n, count), size = point.outputs.shape, len(point.theta)
    cost = n * size**2 + size**3
    if not problem.map.affine:
        return CoupledForm(cost * count, patience=20)

    design = point.design
    stored = size * (n * count if problem.groups is not None else n if term.reads_data else 0)
    fits = 8 * (6 * size**2 + 3 * stored + 3 * n * count**2 * (not problem.losses.family.separable)) <= limit
    coupled = CoupledForm(cost, patience_for(cost, n * size / count)) if fits else None
    # Class blocks are cheaper, but they only estimate the optimism well with several rows for each parameter.
    scarce = whole or size / count <= n < 3 * size
    if coupled and not problem.losses.family.separable and cost <= (MOST_WANTED if scarce else CHEAP_COUPLING):
        return coupled
    if isinstance(design, SharedDesign) and design.index.numel() == size:
        blocks = _blocks(design, point, term, limit) if not term.reads_data and (fits or not term.dense) else None
        if blocks:
            return blocks
    if isinstance(design, HeadDesign) and design.index.numel() == size and not (coupled and cost <= CHEAP_TASKS):
        tasks = _tasks(design, point, term, limit)
        if tasks:
            return tasks
    if coupled and cost <= MOST_COUPLING:
        return coupled
    if isinstance(design, SharedDesign) and design.index.numel() == size and not design.features.sparse:
        columns = design.features.columns
        if columns <= min(n, LARGEST_SIDE) and 48 * columns**2 <= limit and not term.dense:
            if float32_is_full(point.theta.device):
                design.features.round(limit / 4)
            return KroneckerForm()
    return DiagonalForm()


def _blocks(design: SharedDesign, point: Point, term: Term, limit: int) -> OutputsForm | None:
    penalty = term.hessian(point.theta)
    if not penalty.separates(design.index):
        return None
    features, count = design.features, len(design.index)
    n, columns = features.rows, features.columns
    separable = point.problem.losses.family.separable
    rows = penalty.base[design.index]
    wide = columns > (n if n < 500 else 0.75 * n)
    dual = wide and not penalty.couplings and int((rows <= 0).sum(1).max()) <= max(1, MOST_FREE_COLUMNS * n)
    dual = dual and _evenly_scaled((point.diagonal[design.index] / rows)[rows > 0])
    side = n if dual else columns
    # Outputs share one block if their curvature does not depend on the fit, and their penalties agree.
    moved = point.problem.losses.curvature(point.outputs + 1 + point.outputs.new_ones(count).cumsum(0))
    shared = count == 1 or (separable and bool((moved == moved[:, :1]).all() and (rows == rows[:1]).all()))
    distinct = 1 if shared else count
    cost = (1 if dual else distinct) * n * columns * side + distinct * side**3
    memory = 8 * side**2 * (4 + 4 * distinct) + (24 * n * side if point.problem.groups is not None else 0)
    if memory > limit or side > (LARGEST_SPARSE_SIDE if features.sparse else LARGEST_SIDE):
        return None
    if distinct > 1 and cost > MOST_BLOCKS * (10 if dual else 1) and side > NARROW_SIDE:
        return None
    # Float32 products pay early, but a quadratic loss has an exact score, which keeps its digits for longer.
    quadratic = moved.equal(point.curvature)
    large = n * columns * side > (FAST_QUADRATIC_FROM if quadratic else FAST_FROM)
    # Least squares on a nearly square matrix is too ill-conditioned for them.
    delicate = quadratic and max(n, columns) <= 4 * side
    fast = large and not delicate and not features.sparse and float32_is_full(point.theta.device)
    if fast:
        features.round(limit / 4)
    gram = RowGram(features, fast)
    thins = n >= THINNED_FROM and not quadratic and point.problem.groups is None
    makers: list[BlockMaker] = [
        Dual(gram, thins) if dual else Primal(features, limit / 8 / distinct, fast) for _ in range(count)
    ]
    patience = patience_for(distinct * n**3 / 3 if dual else cost, n * columns)
    return OutputsForm(
        makers, cost, patience if separable else max(patience, 15), drifts=fast and not dual, rough=not separable
    )


def _evenly_scaled(loads: Tensor) -> bool:
    """The dual adds up the columns, so one in far larger units would drown the others in its rounding error."""
    loads = loads[loads > 0]
    return not len(loads) or bool(loads.max() < MOST_LOAD * len(loads) * loads.median())


def _tasks(design: HeadDesign, point: Point, term: Term, limit: int) -> TasksForm | None:
    problem, (tasks, columns) = point.problem, design.index.shape
    if term.reads_data or term.dense or problem.groups is not None or not problem.losses.family.separable:
        return None
    penalty = term.hessian(point.theta)
    if 80 * tasks * (columns**2 + tasks) > limit or not couples_only_tasks(penalty, design.index):
        return None
    for index, matrix in penalty.couplings:  # a matrix that the user gave may be of any rank
        shared = len(index) * len(low_rank_split(matrix)[1].T) if len(index) > 1 else 0
        if 32 * shared**2 > limit:
            return None
    cost = point.outputs.numel() * columns**2 + 2 * tasks * columns**3
    return TasksForm(cost, patience_for(cost, problem.n * columns))
