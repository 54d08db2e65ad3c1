#!/usr/bin/env python3
"""Tokens a second of the exports that tests/corpus/generation.py makes, in turn with llama.cpp.

Each figure is the median of three. llama.cpp has flash attention off or on, whichever is faster. The folder `--gguf`
holds smollm2-TYPE.gguf for f32, f16, q8_0 and q4_0.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import depute
import numpy as np
from threadpoolctl import threadpool_limits

GGUF_TYPES = {"f32": "f32", "bf16": "f16", "int8": "q8_0", "8da4w": "q4_0"}
REPEATS, PROMPT = 3, 512


class Test(NamedTuple):
    depth: int
    """How many tokens the cache holds at its start."""
    length: int
    calls: int


TESTS = {"prompt": Test(0, PROMPT, 1), "step": Test(0, 1, 128), "step_at_1024": Test(1024, 1, 128)}


def our_rate(session: depute.Session, test: Test) -> float:
    def feed(start: int, length: int) -> None:
        positions = np.arange(start, start + length)
        session(positions[None] + 500, None, positions)

    for start in range(0, test.depth, PROMPT):
        feed(start, PROMPT)
    feed(test.depth, test.length)
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        for call in range(test.calls):
            feed(test.depth + call * test.length, test.length)
        seconds.append(time.perf_counter() - began)
    return test.length * test.calls / statistics.median(seconds)


def their_rate(bench: Path, model: Path, threads: int, test: Test) -> float:
    prompt, steps = (test.length, 0) if test.length > 1 else (0, test.calls)
    flags = {"-m": model, "-t": threads, "-r": REPEATS, "-p": prompt, "-n": steps, "-d": test.depth, "-fa": "0,1"}
    command = [str(bench), "-o", "json", "--device", "none", *(str(word) for flag in flags.items() for word in flag)]
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return max(float(statistics.median(result["samples_ts"])) for result in results)


def bandwidth(threads: int) -> float:
    """The most bytes a second at which NumPy's BLAS multiplies 1 GiB of matrices by a vector."""
    parts, vector = np.ones((threads, 2**16 // threads, 2**12), np.float32), np.ones(2**12, np.float32)
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        seconds = []
        for _ in range(10):
            began = time.perf_counter()
            list(pool.map(lambda part: part @ vector, parts))
            seconds.append(time.perf_counter() - began)
    return parts.nbytes / min(seconds)


def step_bytes(program: depute.Program, kind: str, test: Test) -> float:
    """What a step of this test must read, on average: the weights, and the filled part of the cache."""
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "model.dpt"))
        weights = Path(folder, "model.dpt").stat().st_size
    caches = [array for array in program.session().state().values() if array.ndim == 4]
    # Only in 8da4w does the embedding have weights of its own, in int8, of which a step reads one row.
    unread = 49152 * 576 if kind == "8da4w" else 0
    filled = (test.depth + test.calls / 2) / caches[0].shape[2]
    return weights - caches[0].nbytes - unread + filled * sum(cache.nbytes for cache in caches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--llama-bench", type=Path, default="llama-bench")
    options = parser.parse_args()
    for kind in options.kinds:
        program = depute.to_backend(options.folder / f"smollm2-{kind}" / "model.pt2")
        session = program.session(options.threads)
        for name, test in TESTS.items():
            row = {"per_s": our_rate(session, test)}
            if test.length == 1:
                row["step_mb"] = step_bytes(program, kind, test) / 1e6
                row["read_gb_per_s"] = row["step_mb"] * row["per_s"] / 1e3
                row["memory_gb_per_s"] = bandwidth(options.threads) / 1e9
            if options.gguf:
                model = options.gguf / f"smollm2-{GGUF_TYPES[kind]}.gguf"
                row["llama_per_s"] = their_rate(options.llama_bench, model, options.threads, test)
                row["speedup"] = row["per_s"] / row["llama_per_s"]
            print(json.dumps({"kind": kind, "test": name} | {key: round(value, 2) for key, value in row.items()}))


if __name__ == "__main__":
    main()
