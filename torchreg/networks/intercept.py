"""Start a network at its targets' mean, which Adam's short steps would take thousands of epochs to reach."""

from .. import ranks
from ..problem.losses import bind_loss, flatten_outputs
from .learner import Learner

WORTHWHILE = 0.1  # a shift is kept if it leaves at most this share of the loss


def centre_outputs(learner: Learner) -> None:
    """One Newton step on the last trained parameter, if that is an intercept. The model is in eval mode."""
    layout = learner.layout
    name, bias = list(layout.trained.items())[-1]
    rows = learner.rows_of(learner.source.draw(learner.rows, 0))
    batch, output = rows.batch, rows.output()
    outputs = flatten_outputs(output)
    if bias.shape != outputs.shape[1:] or name in learner.penalties.parameters:
        return
    losses = bind_loss(learner.sampled_loss, output, batch.targets, batch.weights, batch.size)
    before = bias.detach().clone()
    bias.sub_((losses.gradient(outputs).sum(0) / losses.curvature(outputs).sum(0)).to(bias))
    shifted = flatten_outputs(rows.output())
    if not losses.values(shifted).mean().abs() <= WORTHWHILE * losses.values(outputs).mean():
        bias.copy_(before)
    ranks.copy_from_first([bias])
