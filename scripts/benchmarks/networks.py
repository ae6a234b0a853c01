"""Networks: a weight-decay sweep, laplace-torch, and torchreg's three ways in, all with the same training loop."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader

import torchreg

from .datasets import synthetic
from .harness import Case, Contest, Options
from .network_tasks import TASKS, Task, mlp

GRID = torch.logspace(-4, -1, 7).tolist()


def train(
    model: nn.Module, task: Task, loader: DataLoader, epochs: int, decay: float = 0.0, update: bool = False
) -> nn.Module:
    """Adam with a cosine schedule. A `Regularized` model adds its penalty."""
    device, loss = next(model.parameters()).device, task.loss
    biases = [parameter for name, parameter in model.named_parameters() if "bias" in name]
    weights = [parameter for name, parameter in model.named_parameters() if "bias" not in name]
    optimizer = torch.optim.Adam([{"params": weights, "weight_decay": decay}, {"params": biases}], task.rate)
    schedule = CosineAnnealingLR(optimizer, epochs)
    penalised = isinstance(model, torchreg.Regularized)
    model.train()
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            value = loss(model(x.to(device)), y.to(device))
            (value + model.penalty() if penalised else value).backward()
            optimizer.step()
        schedule.step()
        if update:
            model.update(loader)
    return model


def one_run(task: Task, epochs: int, device: torch.device, decay: float = GRID[3]) -> nn.Module:
    return train(task.model(device), task, task.loader(), epochs, decay)


def best_decay(task: Task, epochs: int, device: torch.device) -> float:
    cut = round(0.8 * len(task.train[0]))
    loader, validation = task.loader(slice(cut)), tuple(tensor[cut:] for tensor in task.train)
    return min(GRID, key=lambda decay: task.score(train(task.model(device), task, loader, epochs, decay), validation))


def sweep(task: Task, epochs: int, device: torch.device) -> nn.Module:
    return one_run(task, epochs, device, best_decay(task, epochs, device))


def fit(task: Task, epochs: int, device: torch.device) -> nn.Module:
    """It is not told the length of a run."""
    reg = torchreg.Regularized(task.model(device), task.loss)
    reg.fit(task.loader(), progress=False)
    return reg


def fit_with_trainer(task: Task, epochs: int, device: torch.device) -> nn.Module:
    reg, loader = torchreg.Regularized(task.model(device), task.loss), task.loader()

    def trainer(reg: torchreg.Regularized, fraction: float) -> None:
        train(reg, task, loader, max(1, round(fraction * epochs)))

    reg.fit(loader, trainer=trainer, progress=False)
    return reg


def two_line_loop(task: Task, epochs: int, device: torch.device) -> nn.Module:
    return train(torchreg.Regularized(task.model(device), task.loss), task, task.loader(), epochs, update=True)


def marglik(task: Task, epochs: int, device: torch.device) -> nn.Module:
    """laplace-torch with its defaults, and this loop's optimizer, schedule and length."""
    from laplace import marglik_training

    loader = task.loader()
    return marglik_training(
        task.model(device),
        loader,
        "regression" if isinstance(task.loss, nn.MSELoss) else "classification",
        optimizer_kwargs={"lr": task.rate},
        scheduler_cls=CosineAnnealingLR,
        scheduler_kwargs={"T_max": epochs * len(loader)},
        n_epochs=epochs,
    )[1]


OURS = {"fit": fit, "trainer=": fit_with_trainer, "two-line loop": two_line_loop}


def million_parameters(_: Path | None, seed: int) -> Task:
    parts = synthetic("softmax", 50_000, 100, seed, classes=10)
    data = [(torch.tensor(part.x).float(), torch.tensor(part.y)) for part in parts]
    return Task(partial(mlp, 100, 10, width=950), *data, seed)


def _contest(name: str, way: str, options: Options) -> Contest:
    build, epochs = TASKS.get(name, (million_parameters, 0))
    task = build(options.data, options.seed)

    def contender(method: Callable[..., nn.Module]) -> Callable[[], Callable[[], float]]:
        return lambda: partial(task.score, method(task, epochs, options.device))

    if name not in TASKS:
        return Contest(contender(OURS[way]))
    peers = {"weight-decay sweep": sweep} | ({"laplace-torch": marglik} if name.startswith("MLP") else {})
    return Contest(
        contender(OURS[way]), {peer: contender(method) for peer, method in peers.items()}, contender(one_run)
    )


def cases(options: Options) -> Iterator[Case]:
    sizes = {"MLP spambase": "small", "CNN digits, batch norm, augmented": "usual", "transformer mhc1": "usual"}
    for name, size in sizes.items():
        for way in OURS if options.data or name.startswith("CNN") else ():
            yield Case(f"{name}, {way}", size, partial(_contest, name, way, options))
    yield Case("MLP of 1,000,000 parameters, 50,000 examples", "large", partial(_contest, "", "fit", options))
