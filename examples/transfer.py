"""Transfer learning from a file alone: a frozen backbone gets a new head.

python examples/transfer.py save backbone.cask                # has the model's class
python examples/transfer.py tune backbone.cask tuned.cask    # does not use it
"""

import sys
from typing import Any

import torch
from torch import nn

import torchcask


def save(path: str) -> None:
    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv = nn.Conv2d(1, 16, 3)
            self.norm = nn.BatchNorm2d(16)
            self.fc = nn.Linear(16, 1000)

        def forward(self, images: torch.Tensor) -> Any:
            return self.fc(self.norm(self.conv(images)).relu().mean((2, 3)))

    torchcask.save(Network(), path, example=torch.randn(1, 1, 8, 8))


def stripes(count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images, with the label 1 if their stripes are upright."""
    labels = torch.randint(2, (count,))
    upright = (torch.arange(side) % 2).expand(side, side).float()
    images = torch.stack([upright.T, upright])[labels].unsqueeze(1)
    return images + 0.3 * torch.randn_like(images), labels


def tune(source: str, dest: str) -> None:
    model: Any = torchcask.load(source).requires_grad_(False)
    model.fc = nn.Linear(model.fc.in_features, 2)
    model.train()
    model.norm.eval()
    optimizer = torch.optim.Adam(model.fc.parameters(), lr=0.05)
    for _ in range(100):
        images, labels = stripes(32, side=12)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torchcask.save(model.eval(), dest)

    images, labels = stripes(200, side=20)
    right = torchcask.load(dest)(images).argmax(1) == labels
    print(f"accuracy: {right.float().mean():.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["save", path]:
            save(path)
        case ["tune", source, dest]:
            tune(source, dest)
        case _:
            sys.exit(__doc__)
