"""A program that can be called, explained, verified and saved."""

import copy
import html
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import _gpu, _native
from ._arrays import Array, is_tensor, to_array, to_tensor
from ._locks import ProcessLock
from .errors import CheckError, DeputeError, UsageError
from .plugins import Backend, Partitioner, _as_kernel
from .session import Interface, Session

FilePath = str | os.PathLike[str]


class Explanation:
    """Where each node went and why. It prints as text, and shows as a picture in a notebook."""

    def __init__(self, program: _native.Program) -> None:
        self._text, data, page = program.explain("depute")
        self.data: dict[str, Any] = json.loads(data)
        """The fields of `depute explain --json`."""
        self.html: str = page
        """One self-contained page."""

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 600px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


@dataclass(frozen=True)
class Lineage:
    """What a program was made from, and what it needs to run."""

    source: _native.Program
    targets: tuple[str | Partitioner, ...] = ()
    backends: tuple[Backend, ...] = ()
    kernels: Mapping[str, Callable[..., Any]] | None = None
    exported: Any = None
    """The ExportedProgram or the path of its archive, if it is known."""


class Program:
    """What `to_backend`, `split_module` and `load` give. It is called as the model is, in a session of its own.

    Of several methods, whatever names none is about `forward`, or else the first. `save` writes them all.
    """

    def __init__(self, package: _native.Package, lineages: Mapping[str, Lineage], threads: int | None) -> None:
        self._package, self._lineages, self._threads = package, lineages, threads
        self._natives = dict(package.methods())
        self._interfaces = {name: Interface(native) for name, native in self._natives.items()}
        default = package.default_method()
        self._native, self._lineage = self._natives[default], lineages[default]
        self._interface = self._interfaces[default]
        self._loading = ProcessLock()
        self._modules: dict[int | None, _native.Module] = {}
        self._session: Session | None = None

    @staticmethod
    def _of(native: _native.Program, lineage: Lineage, threads: int | None = None, name: str = "forward") -> "Program":
        return Program(_native.Package([(name, native)]), {name: lineage}, threads)

    @property
    def methods(self) -> dict[str, "Program"]:
        """Each method as a program of its own, to print, explain or verify. `method` calls one on the shared state."""
        natives = self._natives.items()
        return {name: Program._of(native, self._lineages[name], self._threads, name) for name, native in natives}

    def session(self, threads: int | None = None, *, device: int | None = None) -> Session:
        """A new session, with the state as it was exported. By default it has a thread for each core.

        `device` is the index of the GPU for its CUDA delegates.
        """
        if threads is None:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            threads = cores if self._threads is None else self._threads
        if not 1 <= threads <= 1024:
            raise UsageError(f"there cannot be {threads} threads")
        with self._loading.lock:
            if device not in self._modules:
                given = (self._lineage.kernels or {}).items()
                kernels = {op: own if isinstance(own, _gpu.GpuKernel) else _as_kernel(own) for op, own in given}
                self._modules[device] = _native.Module(self._package, self._lineage.backends, kernels, device)
        return Session(self._modules[device].session(threads), self._package, self._interfaces)

    def _own_session(self, arguments: Iterable[Any] = ()) -> Session:
        """It takes the GPU that its first call's arguments are on."""
        if self._session is None:
            with self._loading.lock:
                self._session = self._session or self.session(device=_gpu.gpu_of(_gpu.first_on_gpu(arguments)))
        return self._session

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._session or self._own_session([*args, *kwargs.values()]))(*args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """A function that calls this method in the program's own session."""
        return self._own_session().method(name)

    def reset(self) -> None:
        """Puts the state of its own session back to what was exported."""
        if self._session is not None:
            self._session.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the artifact, with the Python backends and kernels. State starts again as it was exported."""
        lineage = self._lineage
        return _unpickled, (self._package.to_bytes(), lineage.backends, lineage.kernels, self._threads)

    def __copy__(self) -> "Program":
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __str__(self) -> str:
        return self._native.text()

    def __repr__(self) -> str:
        return f"<depute.Program: {self._native.explain('')[0].splitlines()[0]}>"

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def _planned(self) -> _native.Program:
        source, targets = self._lineage.source, self._lineage.targets
        planned = source.lower(targets, self._lineage.backends, True, False)
        # A dry run also ranks the blockers, but knows nothing of ops that failed to compile.
        return planned if planned.text() == self._native.text() else self._native

    def explain(self) -> Explanation:
        """Where each node went, and why."""
        return Explanation(self._planned())

    def save(self, path: FilePath) -> None:
        """Writes an artifact, or a file for ExecuTorch's runtime if the name ends in `.pte`."""
        self._package.save(path)

    def save_pt2(self, path: FilePath) -> None:
        """Writes an archive for PyTorch, in which each region or piece is an `invoke_subgraph` call."""
        self._native.save_pt2(path)

    def to_exported_program(self) -> Any:
        """What `save_pt2` writes, as an ExportedProgram. A region's backend is in its node's `meta["custom"]`."""
        import torch

        with tempfile.TemporaryDirectory() as folder:
            self.save_pt2(Path(folder, "program.pt2"))
            return torch.export.load(Path(folder, "program.pt2"))

    def verify(self, *args: Any, **kwargs: Any) -> None:
        """Compares one call in a new session with the export in eager PyTorch. The arguments are left as they are.

        On a difference it raises `CheckError`, with the first op in each delegate that is wrong. A quantized or
        lossy program may have the noise that `depute verify` allows.
        """
        import torch
        from torch.utils import _pytree as pytree

        if self._lineage.exported is None:
            raise UsageError("an artifact does not hold its model; verify what `to_backend` gives for the export")

        leaves, nesting = pytree.tree_flatten((args, kwargs))
        positions = [at for at, leaf in enumerate(leaves) if is_tensor(leaf) or isinstance(leaf, np.ndarray)]
        inputs = [to_array(leaves[at]) for at in positions]
        exported = self._lineage.exported
        model = (exported if hasattr(exported, "module") else torch.export.load(exported)).module()

        def arguments(arrays: list[Array]) -> Any:
            copies = {at: to_tensor(array.copy()) for at, array in zip(positions, arrays)}
            return pytree.tree_unflatten([copies.get(at, leaf) for at, leaf in enumerate(leaves)], nesting)

        def results(function: Callable[..., Any], arrays: list[Array]) -> list[Array]:
            own_args, own_kwargs = arguments(arrays)
            with torch.no_grad():
                outputs = pytree.tree_leaves(function(*own_args, **own_kwargs))
            return [to_array(torch.as_tensor(leaf)) for leaf in outputs if not isinstance(leaf, str | None)]

        def eager(arrays: list[Array]) -> list[Array]:
            return results(copy.deepcopy(model) if self._native.has_state() else model, arrays)

        def eager_if_accepted(arrays: list[Array]) -> list[Array] | None:
            try:
                return eager(arrays)
            except (RuntimeError, AssertionError, IndexError):
                return None

        actual = results(self.session(), inputs)
        expected = eager(inputs)
        if len(actual) != len(expected):
            raise CheckError(f"there are {len(actual)} results, and PyTorch gives {len(expected)}")
        differences = _native.differences(inputs, actual, expected, eager_if_accepted)
        if problems := [f"output {at} {difference}" for at, difference in enumerate(differences) if difference]:
            culprits = self._culprits(*arguments(inputs))
            own_args, own_kwargs = arguments(inputs)
            if culprits or not self._is_within_noise(own_args, own_kwargs, actual, expected):
                raise CheckError("\n  ".join(["the results differ from PyTorch's:", *problems, *culprits]))

    def _is_within_noise(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], actual: list[Array], expected: list[Array]
    ) -> bool:
        inputs = [to_array(operand) for operand in self._interface.operands(args, kwargs)]
        lineage = self._lineage
        try:
            return self._planned().is_within_noise(lineage.source, inputs, actual, expected, lineage.backends)
        except DeputeError:
            return False

    def _culprits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[str]:
        inputs = [to_array(operand) for operand in self._interface.operands(args, kwargs)]
        try:
            return self._planned().mismatches(inputs, self._lineage.backends)
        except DeputeError as error:
            return [f"the delegates could not be compared with the reference kernels: {error}"]


def _unpickled(
    artifact: bytes,
    backends: tuple[Backend, ...],
    kernels: Mapping[str, Callable[..., Any]] | None,
    threads: int | None,
) -> Program:
    package = _native.Package.from_bytes(memoryview(artifact))
    lineages = {name: Lineage(native, backends=backends, kernels=kernels) for name, native in package.methods()}
    return Program(package, lineages, threads)
