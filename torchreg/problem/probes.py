"""What kind of function of its parameters a model is, found from its values on a few rows."""

import torch

from ..wrapped.layout import Layout, seeded_normal
from .general import GeneralMap

ZOOMS = 14  # halvings of the step, after which even a steep smooth function looks straight
KINK = 1e-3  # a fourth difference, as a share of the first; one unit among thousands still shows


def is_affine(general: GeneralMap, layout: Layout, scales: tuple[float, ...] = (1.0, 1e3)) -> bool:
    """Whether f(a) + f(b) = 2 f((a + b) / 2) on every row, for parameters of each size in `scales`."""
    first, second = layout.noise(0), layout.noise(1)
    tolerance = 1e3 * torch.finfo(general.forward.dtype).eps
    for scale in scales:
        try:
            a, b, middle = (general.outputs(scale * theta) for theta in (first, second, (first + second) / 2))
        except (RuntimeError, ValueError):  # the model refuses such parameters, so it is not affine
            return False
        size = sum(torch.linalg.vector_norm(outputs, torch.inf) for outputs in (a, b))
        if not torch.linalg.vector_norm(a.add_(b).sub_(middle, alpha=2), torch.inf) <= tolerance * size < torch.inf:
            return False
    return True


def has_kinks(general: GeneralMap, layout: Layout) -> bool:
    """Zoom in where the outputs along a line are least like a cubic. Only at a kink do they stay unlike one."""
    theta = layout.read()
    direction = layout.noise(0) * (theta.square().mean().sqrt() + 0.1)

    def at(position: float) -> torch.Tensor:
        return general.outputs(theta + position * direction).flatten()

    low, step = -1.0, 0.25
    try:
        values = torch.stack([at(low + place * step) for place in range(9)])
        for _ in range(ZOOMS):
            first, fourth = (values.diff(order, 0).abs().nan_to_num(0, 0, 0) for order in (1, 4))
            rounding = 100 * torch.finfo(general.forward.dtype).eps * values.abs().nan_to_num(0, 0, 0).max()
            if fourth.max() <= KINK * first.max() + rounding:
                return False
            worst = int(fourth.amax(1).argmax())
            low, step = low + worst * step, step / 2
            values = values[worst : worst + 5].repeat_interleave(2, 0)[:9]
            values[1::2] = torch.stack([at(low + place * step) for place in (1, 3, 5, 7)])
    except (RuntimeError, ValueError):  # the model refuses such parameters
        return False
    return True


def has_hidden_units(general: GeneralMap, layout: Layout) -> bool:
    """Whether some weight matrix reaches the outputs only through other weights, so that at zero it has no gradient."""
    scalars = layout.flatten({name: value.detach() * (value.numel() == 1) for name, value in layout.trained.items()})
    along = seeded_normal((general.n, general.width), 0, layout.device)
    at_zero, elsewhere = (
        layout.unflatten(general.pull(scalars + theta, along).nan_to_num(0)) for theta in (0, 0.1 * layout.noise(0))
    )
    return any(
        len(shape) > 1 and elsewhere[name].any() and not at_zero[name].any() for name, shape in layout.shapes.items()
    )
