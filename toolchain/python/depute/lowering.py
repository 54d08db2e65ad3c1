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
FORWARD = "forward"
# A decomposition may itself use ops that have to be decomposed.
MOST_ROUNDS = 4


def _read(exported: Any) -> _native.Program:
    import torch

    # The examples would be pickled for nothing, and may be of classes that cannot be.
    bare, archive = copy.copy(exported), io.BytesIO()
    bare.example_inputs = None
    torch.export.save(bare, archive)
    return _native.Program.from_bytes(archive.getbuffer())


def _opened(program: Any) -> tuple[_native.Package, dict[str, Lineage]]:
    if isinstance(program, Program):
        return program._package, dict(program._lineages)
    if isinstance(program, str | os.PathLike):
        package = _native.Package.load(program)
        methods = package.methods()
        exported = program if len(methods) == 1 and _is_archive(program) else None
        return package, {name: Lineage(native, exported=exported) for name, native in methods}
    if hasattr(program, "graph_signature"):
        native = _read(program)
        return _native.Package([(FORWARD, native)]), {FORWARD: Lineage(native, exported=program)}
    if isinstance(program, Mapping):
        return _put_together(program)
    raise UsageError(
        f"expected an ExportedProgram, a path or a depute.Program, not {type(program).__name__}; "
        "export a model with torch.export.export(model, example_inputs)"
    )


def _is_archive(path: FilePath) -> bool:
    # A pipe cannot be read again.
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"PK"


def _put_together(programs: Mapping[str, Any]) -> tuple[_native.Package, dict[str, Lineage]]:
    """Of a program with several methods, each name takes the method of that name."""
    natives, lineages = {}, {}
    for name, program in programs.items():
        package, own_lineages = _opened(program)
        stored_name = package.default_method() if len(own_lineages) == 1 else name
        if stored_name not in own_lineages:
            raise UsageError(f"there is no method `{name}`; the methods are: {', '.join(own_lineages)}")
        natives[name], lineages[name] = dict(package.methods())[stored_name], own_lineages[stored_name]
    package = _native.Package(list(natives.items()))
    for name, linked in package.methods():
        if not lineages[name].targets:
            lineages[name] = replace(lineages[name], source=linked)
    return package, lineages


def _decompositions(names: Iterable[str]) -> dict[Any, Any]:
    import torch
    from torch._decomp import decomposition_table

    ops, defaults = [], torch.export.default_decompositions()
    for namespace, name, overload in (name.split(".") for name in names if name.count(".") == 2):
        ops.append(getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None))
    table = {op: defaults[op] if op in defaults else decomposition_table.get(op) for op in ops if op is not None}
    return {op: decomposition for op, decomposition in table.items() if decomposition is not None}


def _targets_of(method: str, package: _native.Package, targets: Iterable[Any]) -> list[Any]:
    """The targets that are for one method, in a flat list."""
    own = []
    for target in targets:
        if isinstance(target, list | tuple):
            own += _targets_of(method, package, target)
        elif isinstance(target, Mapping):
            names = [name for name, _ in package.methods()]
            if strays := [name for name in target if name not in names]:
                raise UsageError(f"there is no method `{strays[0]}`; the methods are: {', '.join(names)}")
            own += _targets_of(method, package, [target.get(method, [])])
        elif not isinstance(target, Target):
            raise UsageError(f"a target is text, a Partitioner or a Backend, not {target!r}")
        elif not isinstance(target, str) or method in package.methods_of_target(target):
            own.append(target)
    return own


def _route(targets: Iterable[Any]) -> tuple[str | Partitioner, ...]:
    """The targets as the native module takes them."""
    return tuple(target.name if isinstance(target, Backend) else target for target in targets)


def _backends_of(targets: Iterable[Any]) -> list[Backend]:
    owners = [target.backend if isinstance(target, Partitioner) else target for target in targets]
    return [owner for owner in owners if isinstance(owner, Backend)]


def _decomposed(exported: Any, lowered: _native.Program, kernels: Kernels) -> Any:
    """The export without the ops that nothing runs, or None if PyTorch can decompose none of them."""
    lacking = [op for op in lowered.unknown_ops() if op not in kernels and op.rpartition(".")[0] not in kernels]
    table = _decompositions(lacking) if lacking and hasattr(exported, "graph_signature") else None
    return exported.run_decompositions(table) if table else None


def to_backend(
    program: Any,
    *targets: Target | Iterable[Target] | Mapping[str, Target | Iterable[Target]],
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

    A dict of programs gives a method for each, on shared weights and state. A dict of targets gives methods their own.
    """
    sources, lineages = _opened(program)
    chosen = {name: _targets_of(name, sources, targets or ["cpu"]) for name in lineages}
    routes = {name: _route(own) for name, own in chosen.items()}
    earlier = [backend for lineage in lineages.values() for backend in lineage.backends]
    plugins = (*earlier, *backends, *(backend for own in chosen.values() for backend in _backends_of(own)))
    given = [*(lineage.kernels or {} for lineage in lineages.values()), kernels or {}]
    kernels = {op.replace("::", "."): kernel for table in given for op, kernel in table.items()}

    def lower_all() -> dict[str, _native.Program]:
        methods = sources.methods()
        return {name: native.lower(routes[name], plugins, False, skip_uncompilable) for name, native in methods}

    lowered = lower_all()
    exports = dict(program) if isinstance(program, Mapping) else {FORWARD: program}
    for _ in range(MOST_ROUNDS):
        simpler = {name: _decomposed(exports.get(name), lowered[name], kernels) for name in lowered}
        if not (simpler := {name: exported for name, exported in simpler.items() if exported is not None}):
            break
        exports |= simpler
        sources, decomposed = _put_together(exports)
        lineages |= {name: replace(lineages[name], source=decomposed[name].source) for name in simpler}
        lowered = lower_all()
    for name, source in sources.methods():
        for warning in lowered[name].warnings()[len(source.warnings()) :]:
            warnings.warn(warning, stacklevel=2)
        route = lineages[name].targets + routes[name]
        lineages[name] = replace(lineages[name], targets=route, backends=plugins, kernels=kernels)
    result = Program(_native.Package(list(lowered.items())), lineages, threads)
    if require_full:
        for method in result.methods.values():
            method._planned().require_full()
    return result


def load(
    path: FilePath, *, backends: Iterable[Backend] = (), kernels: Kernels | None = None, threads: int | None = None
) -> Program:
    """Opens an artifact, or a .pt2 archive to run on the reference kernels. The weights are mapped."""
    package, lineages = _opened(path)
    plugins = tuple(backends)
    lineages = {name: replace(lineage, backends=plugins, kernels=kernels) for name, lineage in lineages.items()}
    return Program(package, lineages, threads)


def parse(text: str) -> Program:
    """A program in the text form, which is handy in tests."""
    native = _native.Program.parse(text)
    return Program._of(native, Lineage(native))


def _default_method(program: Any) -> tuple[_native.Program, Lineage]:
    package, lineages = _opened(program)
    name = package.default_method()
    return dict(package.methods())[name], lineages[name]


def split_module(program: Any, assignment: Callable[[Node], int]) -> Program:
    """Makes a piece of the calls to which `assignment` gives one number. `to_exported_program` hands it to PyTorch."""
    native, lineage = _default_method(program)
    numbers: dict[int, int] = {}
    split = native.split({node.id: numbers.setdefault(assignment(node), len(numbers)) for node in native.calls()})
    return Program._of(split, replace(lineage, source=split, targets=()))
