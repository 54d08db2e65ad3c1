#!/usr/bin/env python3
"""One kind of operation in each case, at a realistic size: `single_ops.py OUT_DIR [NAME ...]`. Needs requirements.txt.

`peers.py run` on them shows a kernel that is slow, which a whole model can hide.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from zoo import Case, export_all


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: torch.Tensor) -> Any:
        return self.function(*args)


def on(function: Callable[..., Any], *args: torch.Tensor) -> Case:
    return Function(function).eval(), [args], {}


def image(channels: int = 64, size: int = 56) -> torch.Tensor:
    return randn(1, channels, size, size)


def rows() -> torch.Tensor:
    return randn(512, 1024)


def mlp(dtype: torch.dtype, count: int) -> Case:
    layers = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024), nn.LayerNorm(1024))
    return on(layers.to(dtype), randn(count, 1024).to(dtype))


MODELS = {
    "conv-transposed": lambda: on(nn.ConvTranspose2d(128, 64, 4, 2, 1), image(128, 32)),
    "conv-transposed-dilated": lambda: on(nn.ConvTranspose2d(32, 32, 3, 2, 1, dilation=2), image(32, 32)),
    "conv-transposed-depthwise": lambda: on(nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64), image(64, 32)),
    "conv-grouped": lambda: on(nn.Conv2d(128, 128, 3, padding=1, groups=32), image(128)),
    "conv-grouped-wide": lambda: on(nn.Conv2d(192, 192, 3, padding=1, groups=8), image(192, 28)),
    "conv-dilated": lambda: on(nn.Conv2d(64, 64, 3, padding=4, dilation=4), image()),
    "conv-multiplier": lambda: on(nn.Conv2d(64, 128, 3, padding=1, groups=64), image()),
    "conv-depthwise-1d": lambda: on(nn.Conv1d(256, 256, 31, padding=15, groups=256), randn(1, 256, 1000)),
    "conv-3d": lambda: on(nn.Conv3d(16, 32, 3, padding=1), randn(1, 16, 16, 32, 32)),
    "max-pool": lambda: on(nn.MaxPool2d(3, 2, 1), image(64, 112)),
    "max-pool-indices": lambda: on(nn.MaxPool2d(2, return_indices=True), image()),
    "max-pool-3d": lambda: on(nn.MaxPool3d(2), randn(1, 32, 16, 32, 32)),
    "average-pool-3d": lambda: on(nn.AvgPool3d(2), randn(1, 32, 16, 32, 32)),
    "adaptive-pool": lambda: on(nn.AdaptiveAvgPool2d(6), image(256, 32)),
    "adaptive-max-pool": lambda: on(nn.AdaptiveMaxPool2d(1), image(256, 32)),
    "sum-of-columns": lambda: on(lambda x: x.sum(0), rows()),
    "variance": lambda: on(lambda x: x.var(1), rows()),
    "argmax": lambda: on(lambda x: x.argmax(1), rows()),
    "max-of-columns": lambda: on(lambda x: x.max(0), rows()),
    "cumsum": lambda: on(lambda x: x.abs().cumsum(1), rows()),
    "any": lambda: on(lambda x: (x > 3).any(1), rows()),
    "topk": lambda: on(lambda x: x.topk(10), randn(8, 32000)),
    "log-softmax": lambda: on(lambda x: x.log_softmax(1), rows()),
    "group-norm": lambda: on(nn.GroupNorm(8, 64), image()),
    "batch-norm": lambda: on(nn.Sequential(nn.BatchNorm2d(64), nn.ReLU()), image()),
    "gather": lambda: on(lambda x, at: x.gather(1, at), rows(), randint(1024, (512, 512))),
    "index-rows": lambda: on(lambda x, at: x[at], rows(), randint(512, (16, 32))),
    "index-pairs": lambda: on(lambda x, a, b: x[:, :, a, b], image(), randint(56, (56, 1)), randint(56, (56,))),
    "index-put": lambda: on(lambda x, at, new: x.index_put((at,), new), rows(), torch.randperm(512), rows()),
    "scatter-add": lambda: on(lambda x, at: x.scatter_add(1, at, x), rows(), randint(1024, (512, 1024))),
    "pad": lambda: on(lambda x: F.pad(x, (2, 2, 2, 2)), image()),
    "pad-reflect": lambda: on(lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), image()),
    "cat": lambda: on(lambda a, b: torch.cat([a, b], 1), rows(), rows()),
    "flip-and-roll": lambda: on(lambda x: x.flip(0).roll(3, 1), rows()),
    "transpose": lambda: on(lambda x: x.t().contiguous(), rows()),
    "nearest": lambda: on(nn.Upsample(scale_factor=2), image()),
    "bilinear": lambda: on(nn.Upsample(scale_factor=2, mode="bilinear"), image()),
    "grid-sample": lambda: on(lambda x, at: F.grid_sample(x, at, align_corners=False), image(), randn(1, 56, 56, 2)),
    "mish-and-elu": lambda: on(lambda x: F.elu(F.mish(x)), rows()),
    "sine-and-log": lambda: on(lambda x: x.sin() * x.abs().log(), rows()),
    "masked-fill": lambda: on(lambda x, hidden: x.masked_fill(hidden, 0), rows(), rows() > 0),
    "integers": lambda: on(lambda x: (x * 3 + 1).clamp(0, 99) > 7, randint(99, (512, 1024))),
    "lstm": lambda: on(nn.LSTM(256, 256), randn(32, 1, 256)),
    "mlp-f16": lambda: mlp(torch.float16, 32),
    "mlp-bf16-one-row": lambda: mlp(torch.bfloat16, 1),
}

if __name__ == "__main__":
    export_all(MODELS, sys.argv)
