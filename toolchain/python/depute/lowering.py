"""The ways to make a program."""

import copy
import io
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from . import _native
from .errors import UsageError
from .nodes import Node
from .plugins import Backend, Partitioner
from .program import FilePath, Lineage, Program

Target = str | Partitioner | Backend
Kernels = Mapping[str, Callable[..., Any]]
# A decomposition may itself use ops that have to be decomposed.
MOST_ROUNDS = 4


def _read(exported: Any) -> _native.Program:
    import torch

    # The examples would be pickled for nothing, and may be of classes that cannot be.
    bare, archive = copy.copy(exported), io.BytesIO()
    bare.example_inputs = None
    torch.export.save(bare, archive)
    return _native.Program.from_bytes(archive.getbuffer())


def _opened(program: Any) -> tuple[_native.Program, Lineage]:
    if isinstance(program, Program):
        return program._native, program._lineage
    if isinstance(program, str | os.PathLike):
        native = _native.Program.load(program)
        if not os.path.isfile(program):
            # A pipe cannot be read again.
            return native, Lineage(native)
        with open(program, "rb") as file:
            return native, Lineage(native, exported=program if file.read(2) == b"PK" else None)
    if hasattr(program, "graph_signature"):
        native = _read(program)
        return native, Lineage(native, exported=program)
    raise UsageError(
        f"expected an ExportedProgram, a path or a depute.Program, not {type(program).__name__}; "
        "export a model with torch.export.export(model, example_inputs)"
    )


def _decompositions(names: Iterable[str]) -> dict[Any, Any]:
    import torch
    from torch._decomp import decomposition_table

    ops, defaults = [], torch.export.default_decompositions()
    for namespace, name, overload in (name.split(".") for name in names if name.count(".") == 2):
        ops.append(getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None))
    table = {op: defaults[op] if op in defaults else decomposition_table.get(op) for op in ops if op is not None}
    return {op: decomposition for op, decomposition in table.items() if decomposition is not None}


def _route(
    targets: Iterable[Any], backends: Iterable[Backend]
) -> tuple[tuple[str | Partitioner, ...], tuple[Backend, ...]]:
    """The targets as the native module takes them, and the Python backends that they need."""
    flat = [one for target in targets or ["cpu"] for one in (target if isinstance(target, list | tuple) else [target])]
    if strays := [target for target in flat if not isinstance(target, Target)]:
        raise UsageError(f"a target is text, a Partitioner or a Backend, not {strays[0]!r}")
    owners = [target.backend if isinstance(target, Partitioner) else target for target in flat]
    plugins = (*backends, *(owner for owner in owners if isinstance(owner, Backend)))
    return tuple(target.name if isinstance(target, Backend) else target for target in flat), plugins


def to_backend(
    program: Any,
    *targets: Target | Iterable[Target],
    backends: Iterable[Backend] = (),
    kernels: Kernels | None = None,
    threads: int | None = None,
    require_full: bool = False,
    skip_uncompilable: bool = False,
) -> Program:
    """Delegates an ExportedProgram, a file or an earlier result to each target in turn, by default to "cpu".

    A target is text such as "cpu:source_fn=torch.nn.Linear", a `Partitioner` or a `Backend`. `backends` adds those that
    text may name. `kernels` has a function for each op that nothing else runs, which gets the op's arguments by name.
    PyTorch decomposes any other such op of an ExportedProgram, if it can.
    """
    native, lineage = _opened(program)
    route, plugins = _route(targets, (*lineage.backends, *backends))
    kernels = {op.replace("::", "."): kernel for op, kernel in {**(lineage.kernels or {}), **(kernels or {})}.items()}

    lowered, exported = native.lower(route, plugins, False, skip_uncompilable), program
    for _ in range(MOST_ROUNDS if hasattr(program, "graph_signature") else 0):
        lacking = [op for op in lowered.unknown_ops() if op not in kernels and op.rpartition(".")[0] not in kernels]
        if not lacking or not (table := _decompositions(lacking)):
            break
        exported = exported.run_decompositions(table)
        native = _read(exported)
        lowered, lineage = native.lower(route, plugins, False, skip_uncompilable), replace(lineage, source=native)
    for warning in lowered.warnings()[len(native.warnings()) :]:
        warnings.warn(warning, stacklevel=2)
    lineage = replace(lineage, targets=lineage.targets + route, backends=plugins, kernels=kernels)
    result = Program(lowered, lineage, threads)
    if require_full:
        result._planned().require_full()
    return result


def load(
    path: FilePath, *, backends: Iterable[Backend] = (), kernels: Kernels | None = None, threads: int | None = None
) -> Program:
    """Opens an artifact, or a .pt2 archive to run on the reference kernels. The weights are mapped."""
    native, lineage = _opened(path)
    return Program(native, replace(lineage, backends=tuple(backends), kernels=kernels), threads)


def parse(text: str) -> Program:
    """A program in the text form, which is handy in tests."""
    native = _native.Program.parse(text)
    return Program(native, Lineage(native), None)


def split_module(program: Any, assignment: Callable[[Node], int]) -> Program:
    """Makes a piece of the calls to which `assignment` gives one number. `to_exported_program` hands it to PyTorch."""
    native, lineage = _opened(program)
    numbers: dict[int, int] = {}
    split = native.split({node.id: numbers.setdefault(assignment(node), len(numbers)) for node in native.calls()})
    return Program(split, replace(lineage, source=split, targets=()), None)
