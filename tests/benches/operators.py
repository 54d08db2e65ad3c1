#!/usr/bin/env python3
"""Times each call in operators.txt on one thread, against eager PyTorch: `operators.py [REGEX] [--exports DIR]`.

Both are called from Python, in turns, and the fastest call of each counts. The answers are compared first.
"""

import argparse
import hashlib
import logging
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import depute
import torch
import torch.nn.functional as F
import torchvision.ops as vision
from torch.utils._pytree import tree_leaves

LEAST_SPEEDUP = 0.8
SECONDS_FOR_EACH = 0.15
SHAPE = (512, 1024)
# Their vectors are unique only up to a sign.
NOT_COMPARED = re.compile(r"linalg\.(eigh|svd)\(")


def positive_definite(*shape: int) -> torch.Tensor:
    matrices = torch.randn(shape) / shape[-1]
    return matrices @ matrices.mT + torch.eye(shape[-1])


def operands() -> dict[str, torch.Tensor]:
    corners = torch.rand(1000, 2) * 40
    return {
        "x": torch.randn(SHAPE),
        "y": torch.randn(SHAPE),
        "u": torch.rand(SHAPE) * 0.98 + 0.01,
        "double": torch.rand(SHAPE, dtype=torch.float64) + 0.01,
        "half": torch.randn(SHAPE).half(),
        "brain": torch.randn(SHAPE).bfloat16(),
        "i": torch.rand(SHAPE).argsort(1) % 512,
        "j": torch.randint(1, 512, SHAPE),
        "i32": torch.randint(-99, 99, SHAPE, dtype=torch.int32),
        "i8": torch.randint(-99, 99, SHAPE, dtype=torch.int8),
        "m": torch.rand(SHAPE) < 0.5,
        "n": torch.rand(SHAPE) < 0.5,
        "row": torch.randn(1024),
        "picks": torch.randperm(512),
        "vocabulary": torch.randn(1, 128_000),
        "cube": torch.randn(12, 128, 128),
        "image": torch.randn(2, 64, 56, 56),
        "boxes": torch.cat([torch.zeros(1000, 1), corners, corners + torch.rand(1000, 2) * 15 + 1], 1),
        "positive": positive_definite(128, 128),
        "small_positive": positive_definite(256, 6, 6),
    }


class Weights(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(1024, 1024) / 32)
        self.filters = torch.nn.Parameter(torch.randn(64, 64, 3, 3) / 24)
        self.channel = torch.nn.Parameter(torch.randn(64))
        self.lstm, self.gru, self.rnn = (kind(128, 256) for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN))


class Call(torch.nn.Module):
    def __init__(self, source: str, inputs: dict[str, torch.Tensor], weights: Weights) -> None:
        super().__init__()
        self.code = compile(source, "operators.txt", "eval")
        self.names = [name for name in inputs if re.search(rf"(?<![\w.]){name}\b", source)]
        self.weight_names = [name for name in self.code.co_names if name in weights._parameters | weights._modules]
        for name in self.weight_names:
            setattr(self, name, getattr(weights, name))

    def forward(self, *inputs: torch.Tensor) -> Any:
        weights = {name: getattr(self, name) for name in self.weight_names}
        return eval(self.code, {"torch": torch, "F": F, "vision": vision}, weights | dict(zip(self.names, inputs)))


def expanded(line: str) -> Iterator[str]:
    choices = re.search(r"\{(.*?)\}", line)
    if choices is None:
        yield line
        return
    for choice in choices[1].split(","):
        yield from expanded(line[: choices.start()] + choice + line[choices.end() :])


def listed_calls() -> list[str]:
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return [source for line in lines if line and not line.startswith("#") for source in expanded(line)]


def fastest_of_each(*calls: Callable[[], Any]) -> list[float]:
    fastest = [float("inf")] * len(calls)
    deadline = time.perf_counter() + SECONDS_FOR_EACH
    while time.perf_counter() < deadline:
        for position, call in enumerate(calls):
            for _ in range(3):
                start = time.perf_counter()
                call()
                fastest[position] = min(fastest[position], time.perf_counter() - start)
    return fastest


def seconds_of(source: str, model: Call, inputs: tuple[torch.Tensor, ...], exports: Path) -> list[float]:
    """Ours, and PyTorch's."""
    archive = exports / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.pt2"
    if not archive.exists():
        exported = torch.export.export(model, inputs)
        exported.example_inputs = None
        torch.export.save(exported, archive)
    session = depute.to_backend(depute.load(archive), "cpu").session(1)
    if not NOT_COMPARED.search(source):
        for ours, theirs in zip(tree_leaves(session(*inputs)), tree_leaves(model(*inputs)), strict=True):
            tolerance = 5e-2 if theirs.element_size() == 2 else 1e-3 if theirs.is_floating_point() else 0
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    arrays = [(one.view(torch.uint16) if one.dtype is torch.bfloat16 else one).numpy() for one in inputs]
    return fastest_of_each(lambda: session(*arrays), lambda: model.forward(*inputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regex", nargs="?", default="")
    parser.add_argument("--exports", type=Path, help="where to keep the exports for the next run")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs, weights = operands(), Weights()
    speedups = {}
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        exports = options.exports or Path(scratch)
        exports.mkdir(parents=True, exist_ok=True)
        for source in filter(re.compile(options.regex).search, listed_calls()):
            model = Call(source, inputs, weights)
            own_inputs = tuple(inputs[name] for name in model.names)
            try:
                ours, theirs = seconds_of(source, model, own_inputs, exports)
            except (AssertionError, depute.DeputeError) as error:
                speedups[source] = 0.0
                print(f"FAILED {source}: {' '.join(str(error).split())[:200]}")
                continue
            speedups[source] = theirs / ours
            print(f"{theirs / ours:6.2f}x {ours * 1e6:9.0f} us {theirs * 1e6:9.0f} us  {source}")
    slow = [source for source, speedup in speedups.items() if speedup < LEAST_SPEEDUP]
    median = torch.tensor(list(speedups.values())).median()
    print(f"{len(speedups)} calls, a median of {median:.2f} times PyTorch's speed, {len(slow)} under {LEAST_SPEEDUP}")
    raise SystemExit(bool(slow))


if __name__ == "__main__":
    main()
