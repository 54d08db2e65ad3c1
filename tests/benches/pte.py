#!/usr/bin/env python3
"""Compares our .pte files with ExecuTorch's own: `pte.py BINARY CASE...` prints a line of JSON for each, ours first.

Writing is timed from the .pt2 file to the .pte file. Both then run in ExecuTorch's runtime, in turns, on one thread.
ExecuTorch's file and time are kept in the case's folder, and used again with `--reuse`.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

import executorch.kernels.quantized  # noqa: F401  # isort: skip

sys.path.insert(0, str(Path(__file__).parents[1] / "corpus"))
from check_pte import arguments  # noqa: E402

LEAST_ROUNDS = 7
LEAST_SECONDS = 3


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def export_with_executorch(case: Path) -> None:
    edge = to_edge_transform_and_lower(torch.export.load(case / "model.pt2"), partitioner=[XnnpackPartitioner()])
    config = ExecutorchBackendConfig(do_quant_fusion_and_const_prop=(case / "tolerance.json").exists())
    with open(case / "theirs.pte", "wb") as file:
        edge.to_executorch(config).write_to_file(file)


def seconds_to_write(binary: str, case: Path, file: Path) -> float:
    # Replacing a file makes some file systems flush the new one.
    file.unlink(missing_ok=True)
    command = [binary, "lower", str(case / "model.pt2"), "-o", str(file)]
    return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def delegates_in(file: Path) -> int:
    return len(deserialize_pte_binary(file.read_bytes()).program.execution_plan[0].delegates)


def best_seconds(files: list[Path], passed: list[Any]) -> list[float]:
    portable_lib._unsafe_reset_threadpool(1)
    programs = [Runtime.get().load_program(file) for file in files]
    methods = [program.load_method("forward") for program in programs]
    rounds: list[list[float]] = []
    while len(rounds) < LEAST_ROUNDS or sum(map(sum, rounds)) < LEAST_SECONDS:
        rounds.append([seconds(lambda: method.execute(passed)) for method in methods])
    return [min(times) for times in zip(*rounds)]


def compare(binary: str, case: Path, reuse: bool) -> dict[str, Any]:
    ours, theirs, their_time = files = [case / name for name in ("ours.pte", "theirs.pte", "theirs.seconds")]
    if not (reuse and their_time.exists()):
        theirs.unlink(missing_ok=True)
        their_time.write_text(str(seconds(lambda: export_with_executorch(case))))
    our_time = min(seconds_to_write(binary, case, ours) for _ in range(3))
    last_call = len(list(case.glob("input-*.safetensors"))) - 1
    return {
        "model": case.name,
        "write_s": [round(our_time, 4), round(float(their_time.read_text()), 1)],
        "bytes": [file.stat().st_size for file in (ours, theirs)],
        "delegates": [delegates_in(file) for file in (ours, theirs)],
        "run_ms": [round(best * 1e3, 3) for best in best_seconds(files[:2], arguments(case, last_call))],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--reuse", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    for case in options.cases:
        try:
            print(json.dumps(compare(options.binary, case, options.reuse)), flush=True)
        except Exception as error:
            print(json.dumps({"model": case.name, "error": str(error)[:300]}), flush=True)


if __name__ == "__main__":
    main()
