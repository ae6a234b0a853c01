"""An optimizer's own weight decay, beside a learned penalty."""

import torch

from ..errors import InputError
from ..regularizers.penalties import Penalties


def check_no_decay(optimizer: torch.optim.Optimizer, penalties: Penalties) -> None:
    name_of = {id(penalties.layout.trained[name]): name for name in penalties.parameters}
    for group in optimizer.param_groups:
        decayed = [name_of[id(parameter)] for parameter in group["params"] if id(parameter) in name_of]
        if decayed and group.get("weight_decay"):
            raise InputError(
                f"{type(optimizer).__name__} has weight_decay={group['weight_decay']:g} on {decayed[0]}, which "
                "reg.penalty() already regularizes. Build it with weight_decay=0; AdamW's default is 0.01."
            )
