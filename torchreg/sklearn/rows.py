"""In scikit-learn a weight of 2 is the same as a repeated row, and a weight of 0 the same as none."""

from typing import Any

import numpy as np
from scipy import sparse


def repeat_ids(X: Any, targets: np.ndarray) -> np.ndarray | None:
    """For each row, the position of the first that equals it. None if no row repeats another.

    Rows of discrete data also coincide by chance, and are then separate examples. That shows in the distinct rows:
    some of them agree in every other feature.
    """
    rng, targets = np.random.default_rng(0), targets.reshape(len(targets), -1)
    keys = rng.normal(size=(2, X.shape[1])) * (np.arange(X.shape[1]) % 2 == [[0], [1]])
    # These products treat every row alike, so that equal rows round alike.
    halves = [X @ key if sparse.issparse(X) else np.einsum("ij,j->i", X, key.astype(X.dtype)) for key in keys]
    if len(np.unique(halves[0])) == len(targets):
        return None
    first, inverse = np.unique(np.c_[*halves, targets], axis=0, return_index=True, return_inverse=True)[1:]
    ids = first[inverse.reshape(-1)]
    if len(first) == len(ids) or any(len(np.unique(half)) < len(first) for half in halves):
        return None
    return None if (X[ids] != X).sum() else ids
