"""Calls of a program."""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import _gpu, _native
from ._arrays import Array, as_pairs, from_pairs, is_tensor, to_array, to_tensor, view_of
from ._locks import ProcessLock
from ._nesting import Signature, Tree
from .errors import InputError


class Interface:
    """Turns a call's arguments into the graph's inputs, and its outputs into the model's results."""

    def __init__(self, program: _native.Program) -> None:
        self.inputs, self.outputs = program.input_slots(), program.output_slots()
        self.written = program.written_inputs()
        self.kinds_of_results = [
            kind for kind, _, _ in self.outputs if kind in ("tensor", "complex", "uint16", "number")
        ]
        arguments, results, names = program.nesting()
        flat = Tree.container("builtins.tuple", [Tree.leaves(len(self.inputs)), Tree.container("builtins.dict", [])])
        self.signature = Signature(Tree.parse(arguments) if arguments else Tree(flat), names)
        self.results = Tree.parse(results) if results else Tree(Tree.leaves(len(self.outputs)))

    def operands(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        operands = []
        for (kind, name, fixed), leaf in zip(self.inputs, self.signature.flatten(args, kwargs), strict=True):
            if kind == "tensor":
                operands.append(leaf)
            elif kind == "complex":
                operands.append(as_pairs(leaf))
            elif kind == "uint16":
                if not str(getattr(leaf, "dtype", "")).endswith("uint16"):
                    raise InputError(f"expected uint16, not {getattr(leaf, 'dtype', type(leaf).__name__)}")
                operands.append(leaf)
            elif kind == "number":
                try:
                    operands.append(np.int64(operator.index(leaf)))
                except (TypeError, OverflowError):
                    raise InputError(f"expected an integer of 64 bits, not {leaf!r}") from None
            elif not isinstance(leaf, int | float | str | None) or leaf != fixed and (leaf == leaf or fixed == fixed):
                raise InputError(f"`{name}` was fixed to {fixed!r} at export, and cannot be {leaf!r}")
        for position in self.written:
            is_on_gpu = _gpu.gpu_of(operands[position]) is not None
            (_gpu.check_writable if is_on_gpu else self._check_writable)(position, operands)
        return operands

    @staticmethod
    def _check_writable(position: int, operands: list[Any]) -> None:
        target = view_of(operands[position])
        others = [other for at, other in enumerate(operands) if at != position and _gpu.gpu_of(other) is None]
        if not target.flags.writeable or any(
            step == 0 and size > 1 for step, size in zip(target.strides, target.shape)
        ):
            raise InputError(f"the model writes to input {position}, which is read-only or repeats its elements")
        if any(other is operands[position] or np.shares_memory(target, view_of(other)) for other in others):
            raise InputError(f"the model writes to input {position}, which shares memory with another input")

    def result(self, arrays: list[Array], as_tensors: bool) -> Any:
        remaining, leaves = iter(arrays), []
        for kind, _, fixed in self.outputs:
            if kind == "tensor":
                leaves.append(to_tensor(next(remaining)) if as_tensors else next(remaining))
            elif kind == "complex":
                leaves.append(from_pairs(next(remaining), as_tensors))
            elif kind == "uint16":
                array = next(remaining)
                leaves.append(to_tensor(array).view(sys.modules["torch"].uint16) if as_tensors else array)
            else:
                leaves.append(next(remaining).item() if kind == "number" else fixed)
        return self.results.build(iter(leaves))


def gets_signals() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Session:
    """The memory, state and threads of one caller. `Program.session` makes one."""

    def __init__(self, native: _native.Session, package: _native.Package, interfaces: Mapping[str, Interface]) -> None:
        self._native, self._package, self._interfaces = native, package, interfaces
        self._default = package.default_method()
        self._turn = ProcessLock()
        self._uses_gpu = native.uses_gpu()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model, without the GIL. The results are torch's tensors unless the inputs are NumPy's arrays."""
        return self._call(self._default, *args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """A function that calls this method in this session."""
        if name not in self._interfaces:
            raise InputError(f"there is no method `{name}`; the methods are: {', '.join(self._interfaces)}")
        return functools.partial(self._call, name)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        interface = self._interfaces[method]
        operands = interface.operands(args, kwargs)
        on_gpu = _gpu.first_on_gpu(operands) if self._uses_gpu else None
        if on_gpu is None:
            arrays = [to_array(operand) for operand in operands]
            with self._turn.lock:
                outputs, written = self._native.run(arrays, gets_signals(), method)
            as_tensors = "torch" in sys.modules and not any(isinstance(operand, np.ndarray) for operand in operands)
        else:
            outputs, written = self._run_on_gpu(method, operands, on_gpu)
            as_tensors = is_tensor(on_gpu)
        for position, new in written:
            if is_tensor(operands[position]):
                target = operands[position].detach()
                target.copy_(to_tensor(new).view(target.dtype))
            else:
                operands[position][...] = new
        return interface.result(outputs, as_tensors)

    def _run_on_gpu(self, method: str, operands: list[Any], leader: Any) -> tuple[list[Any], list[tuple[int, Any]]]:
        """The results are like `leader`, the first operand that is on the GPU."""
        interface, stream = self._interfaces[method], _gpu.stream_of(leader)
        kinds = interface.kinds_of_results
        on_host = [
            at for at, kind in enumerate(kinds) if kind == "number" or kind == "complex" and not is_tensor(leader)
        ]
        on_host += [len(kinds) + at for at, own in enumerate(interface.written) if _gpu.gpu_of(operands[own]) is None]
        lent = [_gpu.lent(operand, stream) for operand in operands]
        with self._turn.lock:
            outputs, written = self._native.run_on_gpu(lent, stream, on_host, gets_signals(), method)
        if is_tensor(leader):
            outputs = [own if at in on_host else to_tensor(own).to(leader.device) for at, own in enumerate(outputs)]
        return outputs, written

    def set_seed(self, seed: int) -> None:
        """Starts the stream of random ops anew. A new session has the seed 0. The stream is not PyTorch's."""
        with self._turn.lock:
            self._native.set_seed(seed)

    def reset(self) -> None:
        """Puts the model's state back to what was exported."""
        with self._turn.lock:
            self._native.reset()

    def state(self) -> dict[str, Array]:
        """Copies of the buffers that the model writes to, by name."""
        with self._turn.lock:
            return self._native.state()

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Gives new values to some of those buffers, as arrays or tensors. If it fails, it changes none."""
        arrays = {name: to_array(value) for name, value in values.items()}
        with self._turn.lock:
            self._native.set_state(arrays)

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Writes the state as a safetensors file."""
        with self._turn.lock:
            self._native.save_state(path)

    def restore_state(self, path: str | os.PathLike[str]) -> None:
        """Takes the state that `save_state` wrote."""
        with self._turn.lock:
            self._native.restore_state(path)

    def clone(self) -> "Session":
        """A new session, which goes on from a copy of this one's state."""
        with self._turn.lock:
            return Session(self._native.clone(), self._package, self._interfaces)
