#!/usr/bin/env python3
"""Stores artifacts as a release writes them: `store_artifacts.py BINARY OUT.tar.xz CASES...`.

CASES name archives of `tests/cases`, such as `shapes edges`. Run it once for each new format or blob version.
`suite/stored_formats.rs` holds every later release to the result.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CASES = Path(__file__).parent.parent / "cases"
LEFT_OUT_OF_A_CUT = "aten.sin,aten.relu,aten.tanh,aten.add,aten.mul,aten.sum"
ON_CUDA = ["attention-forms", "cond", "convolutions", "dynamic-batch", "key-value-cache", "linear-sin-linear"]
ON_CUDA += ["tiny-8da4w", "tiny-conv", "tiny-embedding-int4", "tiny-int8-dynamic", "tiny-int8-weights"]
ALWAYS = [*ON_CUDA, "convolution-stack", "tied-weights"]
ALWAYS += ["tiny-add", "tiny-depthwise", "tiny-pools", "tiny-tied-pickled"]
LARGEST_ARCHIVE = 80_000


def targets_of(case: str) -> dict[str, str]:
    targets = {"whole": "cpu", "cut": f"cpu:except_op={LEFT_OUT_OF_A_CUT}"}
    if case in ON_CUDA:
        targets["cuda"] = "cuda:except_op=aten.sin"
    return targets


def is_wanted(model: Path) -> bool:
    """The strict and decomposed exports of a case lower to much the same artifact as its default one."""
    case = model.parent.name
    return case in ALWAYS or ("." not in case and model.stat().st_size <= LARGEST_ARCHIVE)


def main(binary: str, output: str, *archives: str) -> None:
    with tempfile.TemporaryDirectory() as folder, tarfile.open(output, "w:xz") as stored:
        for name in archives:
            with tarfile.open(CASES / f"{name}.tar.xz") as cases:
                cases.extractall(folder, filter="data")
        for model in filter(is_wanted, sorted(Path(folder).rglob("model.pt2"))):
            case = model.parent.name
            for kind, target in targets_of(case).items():
                artifact = model.with_name(f"{kind}.dpt")
                lowered = subprocess.run([binary, "lower", model, "--to", target, "-o", artifact], capture_output=True)
                if lowered.returncode != 0:
                    print(f"{case} is left out: {lowered.stderr.decode().strip()}")
                    continue
                entry = tarfile.TarInfo(f"{case}/{artifact.name}")
                entry.size = artifact.stat().st_size
                with artifact.open("rb") as contents:
                    stored.addfile(entry, contents)


if __name__ == "__main__":
    main(*sys.argv[1:])
