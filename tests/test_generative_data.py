"""A regularizer that reads the training data leaves that data as the user gave it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torchreg import Generative, Regularized
from torchreg.models import GaussianHybrid


class Counted(Dataset):
    def __init__(self, rows, noise):
        self.y = torch.arange(rows) % 2
        self.x, self.noise, self.reads = torch.randn(rows, 3) + self.y[:, None], noise, 0

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        self.reads += 1
        return self.x[row] + self.noise * torch.randn(3), self.y[row]


def hybrid():
    return Regularized(GaussianHybrid(3, 2), nn.CrossEntropyLoss(), Generative())


def test_an_augmenting_loader_is_not_frozen():
    data = Counted(100, 0.5)
    assert hybrid().fit(DataLoader(data, 25, shuffle=True)).path == "network"
    assert data.reads > 6 * len(data)


def test_only_the_first_update_reads_every_row():
    data, reg = Counted(5000, 0), hybrid()
    loader = DataLoader(data, 100, shuffle=True)
    reg.update(loader)
    data.reads = 0
    reg.update(loader)
    assert 0 < data.reads < len(data) / 3
