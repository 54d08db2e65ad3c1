#!/usr/bin/env python3
"""Lowers and runs cases with the built program and compares with PyTorch's answers. Needs numpy.

    check.py BINARY FOLDER... [--to TARGET]... [--portable] [--at-least FRACTION]

A FOLDER is a case, holds cases at any depth, or is a .tar.xz of them. A case ends as `ok`, `refused`
(exit status 1 with a message), `wrong` or `crashed`. One wrong or crashed case fails the run,
whatever --at-least says.

A quantized case that rounds its activations has a tolerance.json, which tolerance.py explains. The outputs that it
lists are judged by their signal-to-noise ratio, and not element by element.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

DTYPES = {
    "F64": "f8", "F32": "f4", "F16": "f2", "BF16": "u2", "BOOL": "?",
    "I64": "i8", "I32": "i4", "I16": "i2", "I8": "i1", "U8": "u1",
}  # fmt: skip
TOLERANCE = {"F64": 1e-6, "F32": 2e-4, "F16": 1e-2, "BF16": 5e-2}


class Failure(Exception):
    """Arguments: the verdict and its reason."""


def read_tensors(path):
    raw = Path(path).read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        values = np.frombuffer(raw[start + begin : start + end], DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":
            values = (values.astype("u4") << 16).view("f4")
        tensors[name] = entry["dtype"], values.reshape(entry["shape"])
    return tensors


def decibels(want: np.ndarray, got: np.ndarray) -> float:
    """The variance of `want` over the mean squared error, so that a shared offset earns nothing. NaN stays NaN."""
    want, got = want.astype("f8"), got.astype("f8")
    with np.errstate(all="ignore"):
        noise = np.mean((got - want) ** 2)
        return np.inf if noise == 0 else float(10 * np.log10(want.var() / noise))


def least_decibels(case: Path) -> dict[str, float]:
    path = case / "tolerance.json"
    return json.loads(path.read_text())["least_db"] if path.exists() else {}


def compare(expected, actual, least_db=()):
    """Floats may differ by the tolerance, relative to the element plus its tensor's median size."""
    if expected.keys() != actual.keys():
        raise Failure("wrong", f"outputs {sorted(actual)}, expected {sorted(expected)}")
    for name, (dtype, want) in expected.items():
        got_dtype, got = actual[name]
        if (got_dtype, got.shape) != (dtype, want.shape):
            raise Failure("wrong", f"output {name} is {got_dtype}{got.shape}, expected {dtype}{want.shape}")
        if name in least_db:
            ratio = decibels(want, got)
            if not ratio >= least_db[name]:
                raise Failure("wrong", f"output {name} is {ratio:.1f} dB above its error, expected {least_db[name]}")
            continue
        if dtype in TOLERANCE:
            want, got = want.astype("f8"), got.astype("f8")
            typical = max(1.0, np.median(np.abs(want[np.isfinite(want)]))) if np.isfinite(want).any() else 1.0
            close = np.isclose(got, want, TOLERANCE[dtype], TOLERANCE[dtype] * typical, equal_nan=True)
        else:
            close = got == want
        if not close.all():
            at = tuple(map(int, np.argwhere(~close)[0]))
            raise Failure("wrong", f"output {name}{list(at)} is {got[at]}, expected {want[at]}")


def call(*command):
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=600)
    except subprocess.TimeoutExpired:
        raise Failure("crashed", "no answer in 600 s") from None
    if done.returncode:
        message = " ".join(done.stderr.split())[:200]
        raise Failure("refused" if done.returncode == 1 and message else "crashed", message)
    return done.stdout


def check(binary, case, targets=(), portable=False, runner=()):
    with tempfile.TemporaryDirectory() as scratch:
        program = case / "model.pt2"
        if not portable:
            program = Path(scratch, "lowered")
            call(binary, "lower", case / "model.pt2", "-o", program, *(f"--to={target}" for target in targets))
        calls = range(len(list(case.glob("input-*.safetensors"))))
        files = [(case / f"input-{k}.safetensors", Path(scratch, f"{k}.safetensors")) for k in calls]
        words = (word for given, made in files for word in ("-i", given, "-o", made))
        call(*(runner or (binary, "run")), program, *words)
        for k, (_, made) in enumerate(files):
            compare(read_tensors(case / f"expected-{k}.safetensors"), read_tensors(made), least_decibels(case))


def find_cases(folders, scratch):
    for folder in folders:
        if folder.is_file():
            archive, folder = folder, Path(scratch, folder.name.split(".")[0])
            shutil.unpack_archive(archive, folder)
        yield from sorted(model.parent for model in folder.rglob("model.pt2"))


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--to", action="append", default=[], help="passed on to `lower`")
    parser.add_argument("--portable", action="store_true", help="run the .pt2 itself, with nothing delegated")
    parser.add_argument("--at-least", type=float, default=1.0, help="share of cases that must be ok")
    parser.add_argument("--run-with", type=shlex.split, default=(), help="a command in place of `BINARY run`")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="check only each Nth case")
    options = parser.parse_args()

    cases = list(find_cases(options.folders, scratch))[:: options.every]
    verdicts = Counter()
    for case in cases:
        try:
            check(options.binary, case, options.to, options.portable, options.run_with)
            verdicts["ok"] += 1
        except Failure as failure:
            verdict, reason = failure.args
            verdicts[verdict] += 1
            print(f"{verdict:8}{case.parent.name}/{case.name}: {reason}", flush=True)
    print(
        f"{verdicts['ok']}/{len(cases)} ok", *(f"{verdicts[v]} {v}" for v in ("refused", "wrong", "crashed")), sep=", "
    )
    enough = cases and verdicts["ok"] >= options.at_least * len(cases)
    return 0 if enough and not verdicts["wrong"] and not verdicts["crashed"] else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        sys.exit(main(unpacked))
