"""Let a network train on data of any origin and scale as it would on standardised data.

Only the initial weights and the coordinates of Adam's steps change. The objective stays the user's.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .. import ranks
from ..data.examples import PROBE_ROWS
from ..problem.losses import bind_loss
from ..regularizers.l2 import L2Penalty
from ..tensors import flatten_outputs, leaves
from ..wrapped.guard import Snapshot
from .calls import affine_layers, trace_calls
from .gauge import follow, linked_runs, rescale, rescale_units, share
from .inlets import Inlet, describe, find_inlets
from .learner import LAST_GROWTH, Learner
from .outlet import Outlet, intercept_shift, located_targets, target_spread

TRAINED = 0.1  # weights are kept as they are if their loss is lower by this share than that of adapted ones
NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


@contextmanager
def standardised(learner: Learner) -> Iterator[bool]:
    """Sets `learner.units`. Gives False if some unusual scale stays out of Adam's reach. The model is in eval mode."""
    start = _Start(learner)
    with ExitStack() as stack:
        for inlet in start.inlets:
            stack.enter_context(inlet.centring())
        learner.units = start.units
        ranks.copy_from_first(learner.layout.trained.values())
        yield start.in_reach


class _Start:
    def __init__(self, learner: Learner) -> None:
        self.layout, penalties = learner.layout, learner.penalties
        self.rows = learner.rows_of(learner.source.draw(learner.rows(LAST_GROWTH), 0).batch)
        batch, output = self.rows.batch, self.rows.output()
        self.losses = bind_loss(learner.sampled_loss, output, batch.targets, batch.weights, batch.size)
        self.probe = learner.rows_of(batch.rows(slice(PROBE_ROWS)))
        self.calls = trace_calls(self.layout.model, self.probe.batch)
        self.layers = affine_layers(self.layout, self.calls)
        found = find_inlets(self.layers, self.rows, self.probe.batch, penalties.parameters)
        self.inlets = [inlet for inlet in found if not inlet.columns.ordinary]
        self.outputs = flatten_outputs(output)
        self.outlet = self._outlet()
        self.in_reach = self._inputs_in_reach(found) and self.outlet.in_reach

        anchored = any(isinstance(item, L2Penalty) and item.centers for item in penalties)
        self._adapt_weights(inlets_too=not anchored and not _has_batch_statistics(self.layout.model))
        self.units = {inlet.layer.weight_name: inlet.unit for inlet in self.inlets}
        if self.outlet.rescaled:
            rescale_units(self.layers[-1:], [self.outlet.unit], self.units)
        for run in linked_runs(self.layers, self._probed) if self.units else ():
            if any(layer.weight_name in self.units for layer in run):
                share(run, self.units, move_weights=not anchored)
        for inlet in self.inlets:
            follow(inlet.layer, self.units)

    def _adapt_weights(self, inlets_too: bool) -> None:
        """Read the weights as meant for standardised data, unless they do better as they are."""
        self._centre_outputs()
        inlets = [inlet for inlet in self.inlets if inlets_too and inlet.is_unadapted()]
        if not inlets and not self.outlet.rescaled:
            return
        as_given, loss = Snapshot(self.layout.model), self._loss(self.outputs)
        constant = self._loss(self.outputs.mean(0).expand_as(self.outputs))
        for inlet in inlets:
            inlet.adapt()
        if self.outlet.rescaled:
            rescale(self.layers[-1:], [self.outlet.unit])
        self.outputs = flatten_outputs(self.rows.output())
        self._centre_outputs()
        rival = min(constant, self._loss(self.outputs))
        if loss < rival - TRAINED * abs(rival):
            as_given.restore()

    def _centre_outputs(self) -> None:
        """Shift the last trained parameter, if that is an intercept."""
        last = self.layers[-1].bias if self.layers else None
        bias = list(self.layout.trained.values())[-1] if last is None else last
        shift = intercept_shift(self.losses, self.outputs, self.outlet.spread)
        if shift is None or bias.ndim > 1 or len(shift) % bias.numel():
            return
        before = bias.detach().clone()
        bias.add_(shift.view(bias.numel(), -1).mean(1).view(bias.shape).div(self.outlet.gain).to(bias))
        shifted = flatten_outputs(self.rows.output())
        if self._loss(shifted) < self._loss(self.outputs):
            self.outputs = shifted
        else:
            bias.copy_(before)

    def _outlet(self) -> Outlet:
        """Found by switching the last layer off, and by doubling it."""
        if located_targets(self.losses, self.outputs) is None:
            return Outlet(0.0, 1.0, False)
        if not self.layers:
            return Outlet(target_spread(self.losses, torch.zeros_like(self.outputs), True), 1.0, False)
        last, weights, single = self.layers[-1], self.layout.read(), self._probed()
        rescale([last], [2])
        double = self._probed()
        rescale([last], [0])
        without = flatten_outputs(self.rows.output()).nan_to_num(0, 0, 0)
        self.layout.write(weights)
        added = single - without[: len(single)]
        own = leaves(next(call.output for call in self.calls if call.module is last.module))[0]
        gain = float((added.square().mean() / own.double().square().mean()).sqrt().nan_to_num(0, 0)) or 1.0
        linear = torch.allclose(double - single, added, rtol=0, atol=1e-2 * float(added.abs().mean()))
        return Outlet(target_spread(self.losses, without, last.bias is not None), gain, linear)

    def _inputs_in_reach(self, inlets: list[Inlet]) -> bool:
        """Unusual inputs that no affine layer reads are in reach only of a normalisation, above its epsilon."""
        if inlets:
            return True
        batch = self.rows.batch
        inputs = [tensor for tensor in leaves((batch.args, batch.kwargs)) if tensor.is_floating_point() and tensor.ndim]
        columns = [describe(tensor.reshape(len(tensor), -1)) for tensor in inputs]
        if self.calls and isinstance(self.calls[0].module, NORMS):
            return all(column.spread.min() ** 2 > self.calls[0].module.eps for column in columns)
        return all(column.near for column in columns)

    def _probed(self) -> Tensor:
        return flatten_outputs(self.probe.output())

    def _loss(self, outputs: Tensor) -> float:
        return float(self.losses.values(outputs).mean().nan_to_num(torch.inf))


def _has_batch_statistics(model: nn.Module) -> bool:
    """They were gathered in an earlier training, on inputs like these."""
    return any(getattr(module, "num_batches_tracked", None) for module in model.modules())
