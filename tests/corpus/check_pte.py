#!/usr/bin/env python3
"""Writes cases as .pte files, runs those in ExecuTorch's own runtime and compares with PyTorch's answers.

    check_pte.py BINARY FOLDER... [--to TARGET]...

Folders and verdicts are those of check.py. A file that the runtime cannot load or run has `crashed`.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import check
import torch
from executorch.runtime import Runtime
from safetensors.torch import load_file, save_file


def signature(case: Path) -> dict[str, Any]:
    with zipfile.ZipFile(case / "model.pt2") as archive:
        name = next(name for name in archive.namelist() if name.endswith("models/model.json"))
        return json.loads(archive.read(name))["graph_module"]["signature"]


def arguments(case: Path, call: int) -> list[Any]:
    """The flattened arguments of a call, with those that were fixed at export."""
    tensors = load_file(case / f"input-{call}.safetensors")
    passed = []
    for spec in signature(case)["input_specs"]:
        given = spec.get("user_input", {}).get("arg") or spec.get("constant_input", {}).get("value", {})
        for kind, value in given.items():
            passed.append(tensors[value["name"]] if kind == "as_tensor" else None if kind == "as_none" else value)
    return passed


def as_tensor(value: Any) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.as_tensor(value)


def run(case: Path, file: Path) -> None:
    """Puts each call's outputs beside the file. Those that stand for written inputs come first, and are left out."""
    count = sum("user_output" in spec for spec in signature(case)["output_specs"])
    method = Runtime.get().load_program(file).load_method("forward")
    for call in range(len(list(case.glob("input-*.safetensors")))):
        outputs = method.execute(arguments(case, call))
        own = enumerate(outputs[len(outputs) - count :])
        named = {str(position): as_tensor(value).clone() for position, value in own if value is not None}
        save_file(named, file.with_name(f"{call}.safetensors"))


def check_file(case: Path, file: Path) -> None:
    # The runtime aborts on some faults, so each file gets a process.
    process = multiprocessing.get_context("fork").Process(target=run, args=(case, file))
    process.start()
    process.join()
    if process.exitcode:
        raise check.Failure("crashed", f"the runtime ended with {process.exitcode}")
    compare(case, file)


def compare(case: Path, file: Path) -> None:
    for expected in sorted(case.glob("expected-*.safetensors")):
        actual = file.with_name(expected.name.removeprefix("expected-"))
        check.compare(check.read_tensors(expected), check.read_tensors(actual), check.least_decibels(case))


def verdict_of(binary: str, case: Path, targets: Sequence[str]) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.pte")
        try:
            check.call(binary, "lower", case / "model.pt2", "-o", file, *(f"--to={target}" for target in targets))
            check_file(case, file)
        except check.Failure as failure:
            return failure.args
    return "ok", ""


def main(scratch: str) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--to", action="append", default=[], help="passed on to `lower`")
    parser.add_argument("--at-least", type=int, default=1, help="how many cases must be ok")
    options = parser.parse_args()

    verdicts: Counter[str] = Counter()
    for case in check.find_cases(options.folders, scratch):
        verdict, reason = verdict_of(options.binary, case, options.to)
        verdicts[verdict] += 1
        if verdict != "ok":
            print(f"{verdict:8}{case.parent.name}/{case.name}: {reason}", flush=True)
    print(
        f"{verdicts['ok']}/{verdicts.total()} ok",
        *(f"{verdicts[v]} {v}" for v in ("refused", "wrong", "crashed")),
        sep=", ",
    )
    return 0 if verdicts["ok"] >= options.at_least and not verdicts["wrong"] and not verdicts["crashed"] else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        sys.exit(main(unpacked))
