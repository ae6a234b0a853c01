"""A pretrained DINOv2 on 300 digit images: a linear probe, then fine-tuning that shrinks towards the probe.

Needs `pip install transformers`, and downloads the model from Hugging Face.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel

import torchreg

TRAINING_ROWS, TEST_ROWS, PIXELS = 300, 500, 56


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(name).requires_grad_(False)
        self.head = nn.Linear(self.backbone.config.hidden_size, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images).pooler_output)


def digits() -> tuple[TensorDataset, TensorDataset]:
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    images = F.interpolate(x.float().view(-1, 1, 8, 8) / 4 - 2, PIXELS, mode="bicubic").expand(-1, 3, -1, -1)
    train, test = torch.randperm(len(y))[: TRAINING_ROWS + TEST_ROWS].split([TRAINING_ROWS, TEST_ROWS])
    return TensorDataset(images[train], y[train]), TensorDataset(images[test], y[test])


def report(name: str, reg: torchreg.Regularized, test: TensorDataset, device: torch.device) -> None:
    with torch.no_grad():
        logits = torch.cat([reg.eval()(images.to(device)).cpu() for images, _ in DataLoader(test, 64)])
    labels = test.tensors[1]
    loss, accuracy = F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
    print(f"{name}: strength {reg.strength:.3g}, test loss {loss:.3f}, accuracy {accuracy:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/dinov2-small", help="the name or folder of a DINOv2 model")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device, (train, test) = arguments.device, digits()
    model, loss = Classifier(arguments.model).to(device), nn.CrossEntropyLoss()
    loader = DataLoader(train, 32, shuffle=True)

    probe = torchreg.Regularized(model, loss)
    probe.fit(loader)
    report("linear probe", probe, test, device)

    model.backbone.encoder.layer[-1].requires_grad_(True)
    reg = torchreg.Regularized(model, loss, torchreg.L2(center=model)).train()
    optimizer = torch.optim.AdamW(reg.parameters(), lr=1e-4, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)
    for _ in range(arguments.epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            (loss(reg(images.to(device)), labels.to(device)) + reg.penalty()).backward()
            optimizer.step()
        schedule.step()
        reg.update(loader, optimizer=optimizer)
    report("last block fine-tuned", reg, test, device)


if __name__ == "__main__":
    main()
