"""Small versions of the networks whose weight decay people sweep."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _normed(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_normed(width, width), nn.ReLU(), _normed(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.branch(x))


def resnet(width: int = 16) -> nn.Sequential:
    stages = [_normed(1, width, 2), nn.ReLU(), Residual(width), _normed(width, 2 * width, 2), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10)]
    return nn.Sequential(*stages, Residual(2 * width), *head)


class UNet(nn.Module):
    def __init__(self, classes: int, width: int = 16) -> None:
        super().__init__()
        self.fine = nn.Sequential(_normed(1, width), nn.ReLU())
        self.coarse = nn.Sequential(
            _normed(width, 2 * width, 2), nn.ReLU(), _normed(2 * width, 2 * width, 2), nn.ReLU()
        )
        self.middle = nn.Sequential(_normed(2 * width, 2 * width), nn.ReLU(), nn.Conv2d(2 * width, width, 1))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        return self.head(F.relu(fine + F.interpolate(self.middle(self.coarse(fine)), x.shape[2:])))


class Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal, self.norm = causal, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A GPT if `causal`; otherwise it classifies the mean of its tokens."""

    def __init__(self, embed: nn.Module, tokens: int, width: int, outputs: int, causal: bool) -> None:
        super().__init__()
        self.embed, self.causal = embed, causal
        self.position = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(Block(width, causal), Block(width, causal), nn.LayerNorm(width))
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.embed(x) + self.position)
        return self.head(x if self.causal else x.mean(1))


class Patches(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).flatten(2).transpose(1, 2)


class MeanOfTokens(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


def embedding(rows: int, width: int, spread: float) -> nn.Embedding:
    return nn.Embedding.from_pretrained(spread * torch.randn(rows, width), freeze=False)


class LSTM(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 32), nn.Linear(width, vocabulary)
        self.lstm = nn.LSTM(32, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(x))[0])


class Factors(nn.Module):
    """The scores of one user for one or several items."""

    def __init__(self, users: int, items: int, rank: int) -> None:
        super().__init__()
        self.user, self.item = embedding(users, rank, 0.1), embedding(items, rank, 0.1)
        self.user_offset, self.item_offset = embedding(users, 1, 0), embedding(items, 1, 0)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        offsets = self.user_offset(user) + self.item_offset(item)
        return (self.user(user) * self.item(item)).sum(-1) + offsets[..., 0]


class GCN(nn.Module):
    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(features, width), nn.Linear(width, classes)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        scale = (edges[0].bincount(minlength=len(x)) + 1).rsqrt()[:, None]

        def spread(h: Tensor) -> Tensor:
            h = h * scale
            return h.index_add(0, edges[0], h.index_select(0, edges[1])) * scale

        return spread(self.second(F.dropout(spread(self.first(x)).relu(), 0.5, self.training)))
