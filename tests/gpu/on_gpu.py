#!/usr/bin/env python3
"""Checks the CUDA backend on a GPU, and times it beside eager PyTorch and torch.compile, in under ten minutes.

`bundle` packs this with what it needs. It uses PyTorch and NumPy alone, and downloads nothing. Each timing is of a
whole call at batch 1, with tensors on the GPU, until its result is complete. What there is no time for is listed as
skipped.
"""

import argparse
import copy
import json
import logging
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import check
import depute
import depute.distributed
import depute.dynamo
import torch
import torch.distributed as dist
from gpu_models import MODELS

HERE = Path(__file__).parent
BINARY = str(HERE / "bin/depute")
ROUTES = [["cuda", "cpu"], ["cuda:source_fn=torch.nn.Linear", "cpu"]]
# No step starts after this many seconds.
DEADLINE = 480
# The least signal-to-noise ratio against PyTorch's f32 on the CPU, by dtype and target.
PRECISIONS = {
    "f32": (torch.float32, "cuda", 80),
    "tf32": (torch.float32, "cuda:option=tf32=true", 45),
    "f16": (torch.float16, "cuda", 40),
    "bf16": (torch.bfloat16, "cuda", 25),
}


def median_ms(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(60):
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[10:])


def time_model(name: str, precision: str, device: str, compiles: bool) -> dict[str, Any]:
    dtype, target, least_db = PRECISIONS[precision]
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    expected = copy.deepcopy(model.eval())(*inputs)
    inputs = tuple(own.to(dtype) if own.is_floating_point() else own for own in inputs)
    ours = depute.to_backend(torch.export.export(model.to(dtype), inputs), target, require_full=True)
    inputs, model = tuple(own.to(device) for own in inputs), model.to(device)
    result = ours(*inputs)
    decibels = check.decibels(expected.numpy(), result.float().cpu().numpy())
    assert result.device.type == device and decibels >= least_db, f"{decibels:.1f} dB, on {result.device}"

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    callers = {"ours_ms": ours, "eager_ms": model}
    if compiles:
        callers["compiled_ms"] = torch.compile(model, mode="reduce-overhead")
    times = {label: round(median_ms(partial(caller, *inputs)), 3) for label, caller in callers.items()}
    return {"dB": round(decibels), **times, "speedup": round(times["eager_ms"] / times["ours_ms"], 2)}


def follows_the_callers_stream() -> None:
    last = torch.cuda.device_count() - 1
    program = depute.to_backend(depute.parse("%x = input : f32[4096]  %y = aten.neg.default(%x)  return (%y)"), "cuda")
    with torch.cuda.device(last), torch.cuda.stream(torch.cuda.Stream()):
        for value in range(4):
            x = torch.zeros(4096, device="cuda")
            torch.cuda._sleep(20_000_000)
            (y,) = program(x.add_(value))
            assert y.device == x.device and bool((y == -value).all())


def works_under_torch_compile() -> None:
    fallbacks: list[logging.LogRecord] = []
    logging.getLogger("depute").addFilter(fallbacks.append)  # type: ignore[arg-type]
    model, (tokens,) = MODELS["small-encoder"]()
    compiled = torch.compile(model.eval().cuda(), backend=depute.dynamo.backend)
    torch.backends.cuda.matmul.allow_tf32 = False
    for length in (32, 17, 9):
        own = tokens[:, :length].cuda()
        torch.testing.assert_close(compiled(own), model(own), rtol=1e-3, atol=1e-3)
    assert not fallbacks, [record.getMessage() for record in fallbacks]


def reduces_with_nccl() -> None:
    text = """%x = input : f32[8]  %y = aten.neg.default(%x)
        %sum = opaque "_c10d_functional.all_reduce.default"("input" = %y, "reduce_op" = "sum", "group_name" = "mesh_dim_0") : f32[8]
        %z = aten.mul.Tensor(%sum, 2)  return (%z)"""  # noqa: E501
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    kernels = depute.distributed.collectives(dist.init_device_mesh("cuda", (1,)))
    x = torch.arange(8.0, device="cuda")
    torch.testing.assert_close(depute.to_backend(depute.parse(text), "cuda", kernels=kernels)(x)[0], x * -2)
    dist.destroy_process_group()


def stored_cases(archive: Path, targets: list[str]) -> str:
    def complaint(case: Path) -> str | None:
        try:
            return check.check(BINARY, case, targets)
        except check.Failure as failure:
            return f"{case.name}: {failure}"

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(min(os.cpu_count() or 1, 12)) as pool:
        # One export of each model is enough here, and exact arithmetic is an option of the CPU's.
        found = check.find_cases([archive], Path(scratch))
        cases = [case for case in found if not case.suffix and not case.name.startswith("exact")]
        complaints = list(filter(None, pool.map(complaint, cases)))
    assert cases and not complaints, "\n".join(complaints)
    return f"{len(cases)} cases"


def steps(options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The most telling first."""
    if options.device == "cuda":
        yield from (
            (own.__name__, own) for own in (follows_the_callers_stream, works_under_torch_compile, reduces_with_nccl)
        )
    for name in options.models:
        yield f"{name} in f32", partial(time_model, name, "f32", options.device, False)
    for archive in [] if options.no_cases else sorted(HERE.glob("*.tar.xz")):
        for targets in ROUTES[: 2 if archive.name.startswith("shapes") else 1]:
            yield f"{archive.name} to {targets[0]}", partial(stored_cases, archive, targets)
    for precision in ("f16", "bf16", "tf32"):
        for name in (name for name in options.models if name != "sampling"):
            compiles = precision == "f16" and not options.no_compile
            yield f"{name} in {precision}", partial(time_model, name, precision, options.device, compiles)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--device", default="cuda", help="where PyTorch runs")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--no-cases", action="store_true", help="leave the stored cases out")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    # The binary takes NVIDIA's libraries from the environment that PyTorch is in.
    os.environ.setdefault("VIRTUAL_ENV", sys.prefix)
    print(check.call(BINARY, "backends"), end="", flush=True)

    start, verdicts = time.monotonic(), set()
    for name, step in steps(options):
        try:
            verdict, outcome = ("ok", step()) if time.monotonic() - start < DEADLINE else ("skipped", None)
        except Exception:
            verdict, outcome = "FAILED", traceback.format_exc()
        verdicts.add(verdict)
        print(f"{verdict:8}{name}", json.dumps(outcome) if isinstance(outcome, dict) else outcome or "", flush=True)
    return int(verdicts != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
