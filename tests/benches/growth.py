#!/usr/bin/env python3
"""Times models of N and of 10 N steps, to find work that grows faster: `growth.py BINARY DIR [NAME ...]`.

The models are exported into DIR unless they are there already. It fails if a time grows more than 15-fold.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

MOST_GROWTH = 15
WIDTH = 256
Forward = Callable[[Tensor, int], Tensor]
SHAPES: dict[str, Forward] = {}


def shape(forward: Forward) -> Forward:
    """Registers a model. Its input has a row of WIDTH values for each step, and PyTorch runs it in linear time."""
    SHAPES[forward.__name__.replace("_", "-")] = forward
    return forward


@shape
def chained_views(x: Tensor, steps: int) -> Tensor:
    y = x[0] * 2
    for _ in range(steps):
        y = y.view(WIDTH).add_(1)
    return y


@shape
def chained_views_whose_base_is_read(x: Tensor, steps: int) -> Tensor:
    y = base = x[0].view(16, 16) * 2
    total = base.clone()
    for _ in range(steps):
        y = y.t().add_(1)
        total = total + base
    return total


@shape
def rows_filled(x: Tensor, steps: int) -> Tensor:
    rows = torch.zeros(steps, WIDTH)
    for i in range(steps):
        rows[i] = x[i].sin()
    return rows


@shape
def rows_filled_with_numbers(x: Tensor, steps: int) -> Tensor:
    rows = torch.zeros(steps, WIDTH)
    for i in range(steps):
        rows[i] = i
    return rows + x


@shape
def rows_from_earlier_rows(x: Tensor, steps: int) -> Tensor:
    rows, kept = x.clone(), []
    for i in range(steps):
        kept.append(rows[i].clone())
        rows[i] += rows[i - 1]
    return rows + torch.stack(kept)


@shape
def columns_of_a_batch_filled(x: Tensor, steps: int) -> Tensor:
    batch = x.new_zeros(2, WIDTH, steps)
    for i in range(steps):
        batch[1, :, i] = x[i]
    return batch


@shape
def rows_filled_by_index(x: Tensor, steps: int) -> Tensor:
    rows, positions = torch.zeros(steps, WIDTH), torch.arange(steps)
    for i in range(steps):
        rows.index_copy_(0, positions[i : i + 1], x[i : i + 1])
    return rows


@shape
def unbound_rows_written(x: Tensor, steps: int) -> Tensor:
    rows = x * 2
    for row in rows.unbind(0):
        row.add_(1)
    return rows


@shape
def rows_split_and_stacked(x: Tensor, steps: int) -> Tensor:
    return torch.cat([row.sin() for row in x.split([1] * steps)])


@shape
def long_pointwise_chain(x: Tensor, steps: int) -> Tensor:
    y = x[0]
    for i in range(steps):
        y = (y * 0.5 + x[i]).tanh()
    return y


class Model(torch.nn.Module):
    def __init__(self, function: Forward, steps: int) -> None:
        super().__init__()
        self.function = function
        self.steps = steps

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.steps)


def export(folder: Path, name: str, steps: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    x = torch.randn(steps, WIDTH)
    save_file({"x": x}, folder / "input")
    torch.export.save(torch.export.export(Model(SHAPES[name], steps), (x,)), folder / "model.pt2")


def seconds(*command: str | Path) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(binary: str, folder: Path, target: str) -> dict[str, float]:
    model = folder / "model.pt2"
    artifact = folder / "model.dpt"
    given = ["-i", str(folder / "input")]
    lowering = seconds(binary, "lower", model, "-o", artifact, "--to", target)
    bench = subprocess.run([binary, "bench", artifact, *given, "--json"], check=True, capture_output=True)
    return {
        "lower": lowering,
        "run": seconds(binary, "run", artifact, *given, "-o", folder / "output"),
        "call": json.loads(bench.stdout)["min_ms"] / 1000,
        "undelegated": seconds(binary, "run", model, *given, "-o", folder / "output"),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--to", default="cpu")
    options = parser.parse_args()
    worst = 0.0
    for name in options.names:
        times = []
        for steps in (options.steps, 10 * options.steps):
            folder = options.folder / f"{name}-{steps}"
            if not (folder / "model.pt2").exists():
                export(folder, name, steps)
            times.append(measure(options.binary, folder, options.to))
        few, many = times
        worst = max(worst, *(many[what] / few[what] for what in few))
        columns = (f"{what} {many[what] * 1000:7.1f} ms, x{many[what] / few[what]:4.1f}" for what in few)
        print(f"{name:33}", *columns, sep="  ", flush=True)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
