#!/usr/bin/env python3
"""Checks the CUDA backend's answers on a GPU, and times it beside eager PyTorch and torch.compile.

`bundle` packs this with what it needs. It uses PyTorch and NumPy alone, and downloads nothing.
Each timing is of a whole call at batch 1, from inputs in host memory to outputs in host memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import check
import torch
import torch.nn.functional as F
from torch import Tensor, nn

HERE = Path(__file__).parent
BINARY = str(HERE / "depute")
ROUTES = [["--to=cuda"], ["--to=cuda:source_fn=torch.nn.Linear", "--to=cpu"]]


def convolution(taken: int, given: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(taken, given, size, stride, size // 2, bias=False), nn.BatchNorm2d(given))


class Residual(nn.Module):
    def __init__(self, taken: int, given: int) -> None:
        super().__init__()
        stride = given // taken
        self.main = nn.Sequential(convolution(taken, given, 3, stride), nn.ReLU(), convolution(given, given, 3))
        self.side = convolution(taken, given, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.side(x))


class Block(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.is_causal = is_causal

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def resnet18() -> tuple[nn.Module, Tensor]:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head), torch.randn(1, 3, 224, 224)


def transformer(layers: int, width: int, length: int, is_causal: bool) -> tuple[nn.Module, Tensor]:
    blocks = [Block(width, is_causal) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(30000, width), *blocks), torch.randint(30000, (1, length))


MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "resnet18": resnet18,
    "small-encoder": lambda: transformer(2, 128, 32, False),
    "bert-sized": lambda: transformer(12, 768, 128, False),
    "gpt2-sized": lambda: transformer(12, 768, 64, True),
}


def save_tensor(path: Path, name: str, tensor: Tensor) -> None:
    data = tensor.contiguous().numpy().tobytes()
    entry = {"dtype": "F32" if tensor.is_floating_point() else "I64", "shape": list(tensor.shape)}
    header = json.dumps({name: entry | {"data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def median_ms(model: Callable[[Tensor], Tensor], x: Tensor, device: str) -> float:
    times = []
    for _ in range(60):
        start = time.perf_counter()
        model(x.to(device)).cpu()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[10:])


def compare(name: str, case: Path, options: argparse.Namespace) -> dict[str, object]:
    model, x = MODELS[name]()
    program = torch.export.export(model.eval(), (x,))
    torch.export.save(program, case / "model.pt2")
    save_tensor(case / "input-0.safetensors", program.graph_signature.user_inputs[0], x)
    save_tensor(case / "expected-0.safetensors", "0", model(x))
    check.check(BINARY, case, ["cuda"])
    check.call(BINARY, "lower", case / "model.pt2", "-o", case / "lowered", "--to=cuda")
    ours = json.loads(check.call(BINARY, "bench", case / "lowered", "-i", case / "input-0.safetensors", "--json"))
    eager = median_ms(model.to(options.device), x, options.device)
    row = {"model": name, "ours_ms": ours["median_ms"], "eager_ms": eager, "speedup": eager / ours["median_ms"]}
    if not options.no_compile:
        row["compiled_ms"] = median_ms(torch.compile(model, mode="reduce-overhead"), x, options.device)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--device", default="cuda", help="where PyTorch runs")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--no-cases", action="store_true", help="leave the stored cases out")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    # Both sides compute in true f32.
    torch.backends.cudnn.allow_tf32 = False
    # The binary takes NVIDIA's libraries from the environment that PyTorch is in.
    os.environ.setdefault("VIRTUAL_ENV", sys.prefix)
    print(check.call(BINARY, "backends"), end="", flush=True)

    failures = 0
    for name in options.models:
        with tempfile.TemporaryDirectory() as case:
            try:
                print(json.dumps(compare(name, Path(case), options)), flush=True)
            except check.Failure as failure:
                failures += 1
                print(name, *failure.args, flush=True)
    for route in [] if options.no_cases else ROUTES:
        archives = [HERE / "shapes.tar.xz", HERE / "edges.tar.xz"]
        failures += subprocess.call([sys.executable, HERE / "check.py", BINARY, *archives, *route]) != 0
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
