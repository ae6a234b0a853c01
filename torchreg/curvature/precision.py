"""When the large products behind a block may be float32."""

import torch

from ..problem.features import Features
from ..problem.products import float32_is_full

# A float32 product is right to about 1e-6 of its terms, so a difference that keeps this share of them has three digits.
LEAST_SHARE = 1e-3
# Multiplications in a Gram matrix from which float32 pays. A quadratic loss has an exact score, worth its digits.
FAST_FROM, FAST_QUADRATIC_FROM = 5e6, 1e8


class Precision:
    """Float32 while `fast`, and float64 for good from the first step that cancels too much."""

    def __init__(self, features: Features, fast: bool = False) -> None:
        self.features, self.fast = features, fast

    def gives_way(self, share: float) -> bool:
        """Whether a step that kept only this share of its terms has to be taken again, now in float64."""
        if not self.fast or share >= LEAST_SHARE:
            return False
        self.fast = False
        self.features.unround()
        return True


def float32_pays(features: Features, dual: bool, quadratic: bool, device: torch.device) -> bool:
    """For the Gram matrix of the rows or of the columns."""
    n, columns = features.rows, features.columns
    side = n if dual else columns
    delicate = quadratic and max(n, columns) <= 4 * side  # a nearly square matrix is ill-conditioned
    large = n * columns * side > (FAST_QUADRATIC_FROM if quadratic else FAST_FROM)
    return large and not delicate and not features.sparse and float32_is_full(device)
