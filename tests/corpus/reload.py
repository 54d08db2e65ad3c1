#!/usr/bin/env python3
"""Checks `depute decompose` against PyTorch: `reload.py BINARY FOLDER...`. Needs requirements.txt.

PyTorch must load each decomposed case, find it functional with its weights unchanged, and get the recorded answers.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (registers the ops, as does the next line)
import torchao.quantization  # noqa: F401
from check import Failure, call, compare, find_cases, least_decibels, read_tensors
from safetensors.torch import load_file, save_file
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_unflatten


def weights(program: ExportedProgram) -> dict[str, tuple[object, ...]]:
    specs = program.graph_signature.input_specs
    needs_grad = {name: tensor.requires_grad for name, tensor in program.state_dict.items()}
    facts: dict[str, tuple[object, ...]] = {
        s.target: (s.kind, s.persistent, needs_grad.get(s.target or "")) for s in specs if s.target
    }
    # A quantized weight is written as its inner tensors.
    for name, tensor in program.state_dict.items():
        if is_traceable_wrapper_subclass(tensor):
            whole = facts.pop(name)
            attributes, _ = tensor.__tensor_flatten__()
            facts |= {f"{name}_{attribute}": whole for attribute in attributes}
    return facts


def check(binary: str, case: Path, scratch: Path) -> None:
    call(binary, "decompose", case / "model.pt2", "-o", scratch / "core.pt2")
    program = torch.export.load(scratch / "core.pt2")
    if weights(program) != weights(torch.export.load(case / "model.pt2")):
        raise Failure("wrong", "the weights' names or kinds changed")
    if any(hasattr(node.target, "_schema") and node.target._schema.is_mutable for node in program.graph.nodes):
        raise Failure("wrong", "an op writes in place")
    module = program.module()
    specs = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    for index in range(len(list(case.glob("input-*.safetensors")))):
        tensors = load_file(case / f"input-{index}.safetensors")
        leaves = [spec.value if isinstance(spec, ConstantArgument) else tensors[spec.name] for spec in specs]
        args, keywords = tree_unflatten(leaves, program.call_spec.in_spec)
        outputs = [torch.as_tensor(value).contiguous().clone() for value in tree_leaves(module(*args, **keywords))]
        save_file({str(position): value for position, value in enumerate(outputs)}, scratch / "made.safetensors")
        expected = read_tensors(case / f"expected-{index}.safetensors")
        compare(expected, read_tensors(scratch / "made.safetensors"), least_decibels(case))


def main(binary: str, folders: list[str], scratch: Path) -> int:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    cases, failed = list(find_cases(map(Path, folders), scratch)), 0
    for case in cases:
        try:
            check(binary, case, scratch)
        except Exception as error:
            failed += 1
            print(f"{case.parent.name}/{case.name}: {type(error).__name__} {str(error)[:300]}", flush=True)
    print(f"{len(cases) - failed}/{len(cases)} ok")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(sys.argv[1], sys.argv[2:], Path(folder)))
