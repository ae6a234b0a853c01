"""Read any affine model as one linear layer on fixed features, if each parameter serves one output.

A sum of `Linear`s, or `x @ w + b` written out, then takes the route of `nn.Linear`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..batch import Batch
from ..wrapped.layers import differentiable
from ..wrapped.layout import seeded_normal
from .features import chunk_rows
from .general import GeneralMap
from .head import Head, HeadInput

SPARSE_SHARE = 0.05  # of nonzero features, below which sparse products are faster
# Reading features off the Jacobian visits its zeros too. That pays while a search would make more passes, or is quick.
MOST_WASTED, FEW_ENTRIES = 300, 1e7


@dataclass(frozen=True)
class SharedHead(Head):
    general: GeneralMap

    def inputs(self, batches: Iterator[Batch], rows: int) -> Iterator[tuple[Batch, HeadInput]]:
        """Output k of the k-th row of a block has that row's features as its gradient: one pass serves K rows."""
        layout, forward, (count, width) = self.layout, self.general.forward, self.index.shape
        zero = layout.unflatten(torch.zeros(layout.size, dtype=torch.float64, device=layout.device))
        index = self.index[:, : width - self.has_bias]
        step = count * chunk_rows((layout.size + count * self.general.activations) // 4, layout.device, least=1)
        for chunk in (part for batch in batches for part in batch.split(step)):
            block = min(count, chunk.size)
            blocks = -(-chunk.size // block)
            filled = chunk.rows(torch.arange(blocks * block, device=layout.device) % chunk.size)
            along = torch.eye(block, count, dtype=torch.float64, device=layout.device).expand(blocks, 1, -1, -1)
            gradients = torch.cat(
                [part.reshape(blocks, -1) for part in forward.jacobians(zero, filled, along).values()], 1
            )
            features = gradients[:, index[:block]].flatten(0, 1)[: chunk.size]
            with differentiable(layout.model):
                offset = forward(zero, chunk)
            sparse = self.general.touched < SPARSE_SHARE * layout.size
            yield chunk, HeadInput(features.to_sparse() if sparse else features, None, offset)


def find_shared_head(general: GeneralMap) -> SharedHead | None:
    """From J^T (r 1^T) and J^T (r k^T) over all the data, for random r and the outputs' numbers k.

    Their ratio is the output that each parameter serves, and the first is the same for parameters on one feature.
    """
    layout, count = general.layout, general.width
    if layout.size > MOST_WASTED * general.touched and general.n * layout.size / count > FEW_ENTRIES:
        return None
    numbers = torch.arange(count, dtype=torch.float64, device=layout.device)
    zero, draw = 0 * layout.read(), seeded_normal((general.n, 1), 0, layout.device)
    plain, numbered, total = general.pull(zero, draw.expand(-1, count)), general.pull(zero, draw * numbers), draw.sum()
    plain, numbered = plain[: sum(layout.sizes)], numbered[: sum(layout.sizes)]  # without the loss's own
    tolerance = torch.finfo(general.forward.dtype).eps ** 0.5
    owners, unused = numbered / plain, plain == 0
    if len(plain) % count or int(unused.sum()) % count:
        return None
    owners[unused] = numbers.repeat_interleave(int(unused.sum()) // count)
    order = plain.argsort(stable=True)
    index = order[owners[order].round().argsort(stable=True)].view(count, -1)
    serve_one = torch.allclose(owners[index], numbers[:, None], rtol=tolerance, atol=tolerance)
    if not serve_one or not torch.allclose(plain[index], plain[index[0]], rtol=tolerance, atol=0):
        return None
    # The columns in the order of the parameters, with a constant feature last, as the bias.
    is_bias = (plain[index[0]] - total).abs() <= tolerance * abs(total)
    index = index[:, (index[0] + layout.size * is_bias).argsort()]
    return SharedHead(layout, index, bool(is_bias.any()) and index.shape[1] > 1, general)
