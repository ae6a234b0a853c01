"""Small networks on real data: MLPs on tables, CNNs on digit images, and a transformer on peptides."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from .datasets import load, split

BATCH, TRAINING_ROWS, MOST_TEST_ROWS = 32, 1000, 5000
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


@dataclass(frozen=True)
class Task:
    architecture: Callable[[], nn.Module]
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    seed: int
    collate: Callable = default_collate
    rate: float = 3e-3  # Adam's

    @property
    def loss(self) -> nn.Module:
        return nn.MSELoss() if self.train[1].is_floating_point() else nn.CrossEntropyLoss()

    def model(self, device: torch.device) -> nn.Module:
        """Every contender starts from the same weights and random state."""
        torch.manual_seed(self.seed)
        return self.architecture().to(device)

    def loader(self, rows: slice = slice(None)) -> DataLoader:
        dataset = TensorDataset(*(tensor[rows] for tensor in self.train))
        return DataLoader(dataset, BATCH, shuffle=True, collate_fn=self.collate)

    def score(self, model: nn.Module, data: tuple[Tensor, ...] | None = None) -> float:
        x, y = (tensor.to(next(model.parameters()).device) for tensor in data or self.test)
        with torch.no_grad():
            return float(self.loss(model.eval()(x), y))


def mlp(inputs: int, outputs: int, width: int = 64) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


def cnn(norm: Callable[[int], nn.Module]) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(128, 10))


class Transformer(nn.Module):
    def __init__(self, length: int = 9, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(AMINO_ACIDS), width)
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.encoder = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(length * width, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.tokens(tokens) + self.positions).flatten(1))


def shifted(examples: list) -> tuple[Tensor, Tensor]:
    """A batch of images, each moved by up to one pixel."""
    images, labels = default_collate(examples)
    crops = F.pad(images, (1, 1, 1, 1)).unfold(2, 8, 1).unfold(3, 8, 1)
    down, right = torch.randint(3, (2, len(images)))
    return crops[torch.arange(len(images)), :, down, right], labels


def _standardised(targets: np.ndarray, like: np.ndarray) -> Tensor:
    return torch.tensor((targets - like.mean()) / like.std(), dtype=torch.float32)[:, None]


def _shuffled_split(x: Tensor, y: Tensor, rows: int, seed: int) -> list[tuple[Tensor, Tensor]]:
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    return [(x[part], y[part]) for part in (order[:rows], order[rows:])]


def table(name: str, folder: Path, seed: int) -> Task:
    train, test = split(load(folder, name)._replace(task=None), seed, most=TRAINING_ROWS)
    classifies = train.kind in ("logistic", "softmax")
    parts = [
        (torch.tensor(part.x).float(), torch.tensor(part.y).long() if classifies else _standardised(part.y, train.y))
        for part in (train, test.rows(slice(MOST_TEST_ROWS)))
    ]
    return Task(partial(mlp, train.x.shape[1], int(train.y.max()) + 1 if classifies else 1), *parts, seed)


def digits(norm: Callable[[int], nn.Module], collate: Callable, _: Path | None, seed: int) -> Task:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    parts = _shuffled_split(x.float().view(-1, 1, 8, 8) / 16, y, 600, seed)
    return Task(partial(cnn, norm), *parts, seed, collate, rate=1e-2)


def peptides(folder: Path, seed: int) -> Task:
    """The log binding affinity of 9-mers to the allele with the most measurements."""
    rows = pd.read_csv(folder / "mhc1_peters2006.csv.gz").query("length == 9")
    rows = rows[rows.allele == rows.allele.mode()[0]]
    tokens = torch.tensor([[AMINO_ACIDS.index(letter) for letter in peptide] for peptide in rows.peptide])
    affinity = np.log10(rows.ic50.to_numpy())
    parts = _shuffled_split(tokens, _standardised(affinity, affinity), TRAINING_ROWS, seed)
    return Task(Transformer, *parts, seed, rate=1e-2)


# Each with the shortest run, of 10, 20, 40, ... epochs, whose doubling gains the sweep under 2% in test loss.
TASKS: dict[str, tuple[Callable[[Path, int], Task], int]] = {
    **{
        f"MLP {name}": (partial(table, name), epochs)
        for name, epochs in {
            "communities_crime": 10,
            "bikeshare": 20,
            "school": 10,
            "parkinsons_telemonitoring": 40,
            "spambase": 10,
            "landmine": 10,
            "satimage": 20,
            "news20_w100": 10,
        }.items()
    },
    "CNN digits": (partial(digits, nn.Identity, default_collate), 80),  # doubling still gains more
    "CNN digits, batch norm, augmented": (partial(digits, nn.BatchNorm2d, shifted), 40),
    "transformer mhc1": (peptides, 10),
}
