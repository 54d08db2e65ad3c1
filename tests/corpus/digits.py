#!/usr/bin/env python3
"""Trains the README's model and writes it as a case: `digits.py OUT_DIR`. Needs torch and scikit-learn.

The images are the UCI "Optical Recognition of Handwritten Digits" data (E. Alpaydin and C. Kaynak, CC BY 4.0), as
scikit-learn ships it. The case's input is the first ten, which show 0 to 9 and are kept out of training.
"""

import sys
from pathlib import Path

import torch
from casefile import write_case
from sklearn.datasets import load_digits
from torch import nn

HELD_OUT = 200


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(256, 32), nn.GELU(), nn.Linear(32, 10))

    def scores(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.features(images))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        confidence, digit = self.scores(images).softmax(1).max(1)
        return digit, confidence


def main(folder: Path) -> None:
    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target)
    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(600):
        batch = torch.randint(HELD_OUT, len(images), (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model.scores(images[batch]), labels[batch]).backward()
        optimizer.step()
    right = (model.eval()(images[:HELD_OUT])[0] == labels[:HELD_OUT]).sum()
    print(f"{right} of {HELD_OUT} held-out digits are right")
    write_case(folder, model, [(images[:10].clone(),)], dynamic_shapes=({0: torch.export.Dim("batch")},))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
