"""One linear model for each task."""

import torch
from torch import Tensor, nn

from ..errors import InputError


class MultiTaskLinear(nn.Linear):
    """`model(x, task)` is `x[i] @ weight[task[i]] + bias[task[i]]`, of shape (n,).

    Without `task` the design is shared: every row gets the outputs of all tasks, as (n, tasks).
    Pair it with `TaskAffinity`, which learns how strongly the rows of the weight draw together.
    """

    def __init__(
        self,
        in_features: int,
        tasks: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, tasks, bias, device, dtype)
        self.tasks = tasks

    def forward(self, x: Tensor, task: Tensor | None = None) -> Tensor:
        if task is None:
            return super().forward(x)
        if x.shape[-1] != self.in_features:
            raise InputError(f"MultiTaskLinear takes {self.in_features} features, not {x.shape[-1]}.")
        if x.is_sparse:
            raise InputError("MultiTaskLinear needs dense features. Call to_dense() or toarray().")
        if task.numel() not in (1, len(x)):
            raise InputError(f"MultiTaskLinear takes one task id per row, not shape {tuple(task.shape)}.")
        if task.is_floating_point() and task.frac().any():
            raise InputError("Task ids must be whole numbers. Pass the data as (x, task, y).")
        task = task.reshape(-1).long()
        # A CUDA kernel that meets a bad index ends the process, so the ids are read first.
        if len(task) and not torch.compiler.is_compiling():
            low, high = map(int, torch.func.debug_unwrap(task).aminmax())  # under vmap, those of the whole batch
            if low < 0 or high >= self.tasks:
                raise InputError(f"Task ids must run from 0 to {self.tasks - 1}. Recode them.")
        outputs = (x * self.weight.index_select(0, task)).sum(-1)
        return outputs if self.bias is None else outputs + self.bias.index_select(0, task)
