"""Small float64 models, each with a layer whose derivatives PyTorch gets wrong or refuses, and inputs for them."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint


class Wrapped(nn.Module):
    """`function(layer, x)`, flattened into a linear head."""

    def __init__(self, layer, function, width):
        super().__init__()
        self.layer, self.function, self.head = layer, function, nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.function(self.layer, x).flatten(1).tanh())


class Cube(torch.autograd.Function):
    """In the old style, without `setup_context`."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def around(layer, width):
    return Wrapped(layer, lambda layer, x: layer(x), width)


def recurrent(kind):
    return Wrapped(kind(3, 2, batch_first=True), lambda layer, x: layer(x)[0], 8)


def twice():
    layer = nn.Linear(3, 3)
    return around(nn.Sequential(layer, nn.Tanh(), layer), 3)


def tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return around(nn.Sequential(first, nn.Tanh(), second), 3)


def frozen():
    return around(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3).requires_grad_(False)), 3)


def convolution(norm):
    return around(nn.Sequential(nn.Conv1d(4, 2, 1), nn.Tanh(), norm), 6)


def branching(layer, x):
    output = layer(x)
    return torch.stack([row if first > 0 else -2 * row for row, first in zip(output, x[:, 0].tolist(), strict=True)])


VECTORS, SEQUENCES, TOKENS = (3,), (4, 3), "tokens"
# name: (builder, shape of one input)
UNDER_TORCH_FUNC = {
    "layer norm": (lambda: around(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), 4), VECTORS),
    "instance norm": (lambda: convolution(nn.InstanceNorm1d(2, affine=True)), SEQUENCES),
    "tracked instance norm": (lambda: convolution(nn.InstanceNorm1d(2, track_running_stats=True)), SEQUENCES),
    "batch norm": (lambda: convolution(nn.BatchNorm1d(2)), SEQUENCES),
    "group norm": (lambda: convolution(nn.GroupNorm(1, 2)), SEQUENCES),
    "weight norm": (lambda: around(weight_norm(nn.Linear(3, 2)), 2), VECTORS),
    "padded embedding": (lambda: around(nn.Embedding(5, 2, padding_idx=0), 8), TOKENS),
    "sparse embedding": (lambda: around(nn.Embedding(5, 2, sparse=True), 8), TOKENS),
    "embedding bag": (lambda: around(nn.EmbeddingBag(5, 2, padding_idx=0), 2), TOKENS),
    "max embedding bag": (lambda: around(nn.EmbeddingBag(5, 2, mode="max"), 2), TOKENS),
    "encoder": (lambda: around(nn.TransformerEncoderLayer(4, 2, 3, 0.1, F.gelu, batch_first=True), 12), (3, 4)),
    "lstm": (lambda: recurrent(nn.LSTM), SEQUENCES),
    "gru": (lambda: recurrent(nn.GRU), SEQUENCES),
    "dropout": (lambda: around(nn.Sequential(nn.Linear(3, 4), nn.Dropout()), 4), VECTORS),
    "module used twice": (twice, VECTORS),
    "tied weights": (tied, VECTORS),
    "frozen weights": (frozen, VECTORS),
    "branch on the data": (lambda: Wrapped(nn.Linear(3, 2), branching, 2), VECTORS),
}
PLAIN_AUTOGRAD_ONLY = {
    "checkpoint": (
        lambda: Wrapped(nn.Conv1d(4, 2, 1), lambda f, x: checkpoint(f, x, use_reentrant=False), 6),
        SEQUENCES,
    ),
    "old function": (lambda: Wrapped(nn.Conv1d(4, 2, 1), lambda f, x: Cube.apply(f(x)), 6), SEQUENCES),
}
ALL = UNDER_TORCH_FUNC | PLAIN_AUTOGRAD_ONLY
ALL["in-place activation"] = (lambda: around(nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True)), 4), VECTORS)


def build(name, n):
    """The model in eval mode, and n inputs."""
    builder, shape = ALL[name]
    x = torch.randint(5, (n, 4)) if shape == TOKENS else torch.randn(n, *shape, dtype=torch.float64)
    return builder().double().eval(), x


def mlp(inputs=5, outputs=1, width=24, dtype=torch.float32, between=nn.Identity):
    layers = [nn.Linear(inputs, width), between(), nn.ReLU(), nn.Linear(width, outputs)]
    return nn.Sequential(*layers).to(dtype)


def noisy_curve(n, noise=0.5, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 5, generator=generator, dtype=dtype)
    return x, x[:, :1].abs() + x[:, 1:2] + noise * torch.randn(n, 1, generator=generator, dtype=dtype)
