"""Outputs, losses and batches as people write them give the readings of their plain forms."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from architectures import mlp, noisy_curve
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import torchreg


def attached(model, loss, batches, step, epochs=20, **options):
    reg, optimizer = torchreg.Regularized(model, loss, **options), torch.optim.AdamW(model.parameters(), 2e-2)
    loader = reg.attach(optimizer, batches, epochs=epochs)
    for batch in (batch for _ in range(epochs) for batch in loader):
        optimizer.zero_grad()
        step(model, batch).backward()
        optimizer.step()
    return reg.result


class Language(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.finish = nn.Sequential(nn.Embedding(30, 8), nn.Tanh(), nn.Linear(8, 11)), finish

    def forward(self, input_ids, labels=None):
        return self.finish(self.layers(input_ids), labels)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_loss(logits, labels):
    return {"loss": token_loss(logits, labels), "logits": logits}


GENERATOR = torch.Generator().manual_seed(0)
IDS = torch.randint(30, (60, 6), generator=GENERATOR)
LABELS = torch.where(torch.rand(60, 6, generator=GENERATOR) < 0.6, IDS % 11, IDS.roll(1, 0) % 11)
LABELS[::2, -2:] = -100
TOKENS = DataLoader([{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)], 60)
WAYS = {
    "classes last": (lambda logits, _: logits, nn.CrossEntropyLoss()),
    "a mean": (lambda logits, _: logits, token_loss),
    "named logits": (with_loss, nn.CrossEntropyLoss()),
    "an object": (lambda logits, _: SimpleNamespace(logits=logits), lambda out, labels: token_loss(out.logits, labels)),
    "its own loss": (with_loss, None),
    "its own loss, by a function": (with_loss, lambda output, _: output["loss"]),
}
PLAIN = (lambda logits, _: logits.transpose(1, 2), nn.CrossEntropyLoss())


def token_step(model, batch):
    return token_loss(model.layers(batch["input_ids"]), batch["labels"])


@pytest.mark.parametrize("name", WAYS)
def test_a_language_model_in_an_attached_run(name):
    plain, other = (attached(Language(finish), loss, TOKENS, token_step) for finish, loss in (PLAIN, WAYS[name]))
    assert other.history[0].risk == pytest.approx(plain.history[0].risk, rel=1e-4)
    assert other.history[0].terms.squared_bias == pytest.approx(plain.history[0].terms.squared_bias, rel=1e-3)
    assert float(other.weight_decay) == pytest.approx(float(plain.weight_decay), rel=0.2)


@pytest.mark.parametrize("name", [name for name in WAYS if name != "an object"])
def test_a_language_model_in_update(name):
    def step(finish, loss):
        attached(model := Language(finish), loss, TOKENS, token_step)
        return torchreg.Regularized(model, loss).update(TOKENS)

    plain, other = step(*PLAIN), step(*WAYS[name])
    assert other.risk == pytest.approx(plain.risk, rel=0.03)
    assert float(other.strength) == pytest.approx(float(plain.strength), rel=0.3)


def test_a_model_with_its_own_loss_is_fitted():
    reg = torchreg.Regularized(Language(with_loss))
    assert reg.fit(TOKENS).path == "network"
    assert (reg.model.layers(torch.arange(30)).argmax(1) == torch.arange(30) % 11).float().mean() > 0.85


def test_a_loss_that_couples_its_batch_is_read_in_batches_of_that_size():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = mlp(outputs=4), mlp(outputs=4)

        def forward(self, first, second):
            return self.left(first), self.right(second)

    def contrastive(output, _):
        sizes.append(len(output[0]))
        return F.cross_entropy(output[0] @ output[1].T, torch.arange(len(output[0])))

    x, sizes = torch.randn(2400, 5), []
    pairs = [(part, part + torch.randn(16, 5), torch.zeros(16)) for part in x.split(16)]
    model = Towers()
    result = attached(model, contrastive, pairs[:20], lambda model, batch: contrastive(model(*batch[:2]), None), 10)
    test = sum(contrastive(model(*batch[:2]), None).item() for batch in pairs[20:]) / 130
    assert max(sizes) == 16
    assert result.weight_decay > 0
    assert result.risk == pytest.approx(test, rel=0.3)


def test_margins_that_all_pull_one_way_are_regularized():
    """A constant margin would beat any model, so it is neither an intercept nor a measure of chance."""

    def loss(margins, _):
        return F.softplus(-margins)

    x = torch.randn(2100, 40)
    x = x * (x[:, :1] + torch.randn(2100, 1)).sign()  # the better item's features less the worse one's
    model = nn.Sequential(nn.Linear(40, 8, bias=False), nn.Linear(8, 1, bias=False))
    reg, optimizer = torchreg.Regularized(model, loss), torch.optim.Adam(model.parameters(), 3e-2)
    for _ in range(100):
        optimizer.zero_grad()
        (loss(reg(x[:100]), None).mean() + reg.penalty()).backward()
        optimizer.step()
        reg.update((x[:100], torch.ones(100)))
    assert loss(reg(x[100:]), None).mean() < 0.75  # without a penalty it is over 3


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = mlp(outputs=2)

    def forward(self, x, edges):
        return self.layers(x.index_add(0, edges[0], 0.1 * x[edges[1]]))


X, Y = noisy_curve(600, noise=1.0)
CLASSES, EDGES, MASK = (
    (Y[:, 0] > 0.8).long(),
    torch.randint(600, (2, 900), generator=GENERATOR),
    torch.arange(600) < 200,
)


def masked_loss(logits, target):
    return F.cross_entropy(logits[target[1]], target[0][target[1]])


@pytest.mark.parametrize("form", ["mask", "ignored labels", "object"])
def test_a_whole_graph_holds_nodes_back(form):
    batch, loss, unpack = {
        "mask": ((X, EDGES, (CLASSES, MASK)), masked_loss, None),
        "ignored labels": ((X, EDGES, CLASSES.where(MASK, -100)), nn.CrossEntropyLoss(), None),
        "object": (
            SimpleNamespace(x=X, edges=EDGES, y=CLASSES, mask=MASK),
            masked_loss,
            lambda g: ((g.x, g.edges), (g.y, g.mask)),
        ),
    }[form]
    trained = []

    def step(model, batch):
        target = unpack(batch)[1] if unpack else batch[-1]
        trained.append(int((target[1] if isinstance(target, tuple) else target >= 0).sum()))
        return loss(model(X, EDGES), target)

    model = Graph()
    result = attached(model, loss, [batch], step, 100, unpack=unpack)
    assert (trained[0], trained[-1], result.n) == (pytest.approx(170, abs=2), 200, 200)
    assert abs(result.risk - masked_loss(model(X, EDGES), (CLASSES, ~MASK))) < 3 * result.risk_error


def test_a_whole_graph_is_fitted_and_updated():
    reg, data = torchreg.Regularized(Graph(), masked_loss), (X, EDGES, (CLASSES, MASK))
    assert copy.deepcopy(reg).update([data]).strength > 0
    assert reg.fit(data).n == 200
    assert masked_loss(reg(X, EDGES), (CLASSES, ~MASK)) < 0.58  # a coin has 0.69


def test_a_large_vocabulary_is_read_within_the_memory_limit():
    model, rows = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 5000)), []
    model.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    ids = torch.randint(20, (400, 8))
    reg = torchreg.Regularized(model, nn.CrossEntropyLoss())
    reg.updates += 26
    assert reg.update((ids, ids), memory_limit=2**25).strength > 0
    assert max(rows) * 8 * 5000 * 4 < 2**25 / 16


def test_a_compiled_penalty_follows_the_strength_without_compiling_again():
    graphs, data = [], noisy_curve(50)
    reg = copy.deepcopy(torchreg.Regularized(mlp(), nn.MSELoss(), torchreg.L2(per="layer")))
    penalty = torch.compile(reg.penalty, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        torch.testing.assert_close(penalty(), reg.penalty())
        reg.update(data)
    assert len(graphs) == 1
    assert penalty() > 0


def test_a_penalty_with_a_matrix_is_exact_under_autocast():
    reg = torchreg.Regularized(nn.Linear(5, 3), nn.MSELoss(), torchreg.L2(matrix=torch.eye(5) + 100), strength=1.0)
    reg.examples += 10
    with torch.autocast("cpu"):
        inside = reg.penalty()
    assert inside == reg.penalty()


def test_class_weights_move_with_the_wrapper():
    reg = torchreg.Regularized(mlp(outputs=2), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])))
    assert reg.double().loss.weight.dtype == torch.float64
    assert "loss.weight" not in reg.state_dict()


def test_update_says_why_it_cannot_take_sparse_adam_or_an_endless_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield ids, targets

    ids, targets, model = torch.arange(9), torch.randn(9, 2), nn.Embedding(9, 2, sparse=True)
    reg, optimizer = torchreg.Regularized(model, nn.MSELoss()), torch.optim.SparseAdam(model.parameters())
    (F.mse_loss(reg(ids), targets) + reg.penalty()).backward()
    optimizer.step()
    for data, options in (((ids, targets), {"optimizer": optimizer}), (DataLoader(Endless(), None), {})):
        with pytest.raises(torchreg.InputError, match=r"reg\.attach"):
            reg.update(data, **options)
