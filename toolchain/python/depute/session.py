"""Calls of a program."""

import operator
import sys
import threading
from typing import Any

import numpy as np

from . import _native
from ._arrays import Array, is_tensor, to_array, to_tensor, view_of
from ._locks import ProcessLock
from ._nesting import Signature, Tree
from .errors import InputError


class Interface:
    """Turns a call's arguments into the graph's inputs, and its outputs into the model's results."""

    def __init__(self, program: _native.Program) -> None:
        self.inputs, self.outputs = program.input_slots(), program.output_slots()
        self.written = program.written_inputs()
        arguments, results, names = program.nesting()
        flat = Tree.container("builtins.tuple", [Tree.leaves(len(self.inputs)), Tree.container("builtins.dict", [])])
        self.signature = Signature(Tree.parse(arguments) if arguments else Tree(flat), names)
        self.results = Tree.parse(results) if results else Tree(Tree.leaves(len(self.outputs)))

    def operands(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        operands = []
        for (kind, name, fixed), leaf in zip(self.inputs, self.signature.flatten(args, kwargs), strict=True):
            if kind == "tensor":
                operands.append(leaf)
            elif kind == "number":
                try:
                    operands.append(np.int64(operator.index(leaf)))
                except (TypeError, OverflowError):
                    raise InputError(f"expected an integer of 64 bits, not {leaf!r}") from None
            elif not isinstance(leaf, int | float | str | None) or leaf != fixed and (leaf == leaf or fixed == fixed):
                raise InputError(f"`{name}` was fixed to {fixed!r} at export, and cannot be {leaf!r}")
        for position in self.written:
            self._check_writable(position, operands)
        return operands

    @staticmethod
    def _check_writable(position: int, operands: list[Any]) -> None:
        target, others = view_of(operands[position]), operands[:position] + operands[position + 1 :]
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
            else:
                leaves.append(next(remaining).item() if kind == "number" else fixed)
        return self.results.build(iter(leaves))


class Session:
    """The memory, state and threads of one caller. `Program.session` makes one."""

    def __init__(self, native: _native.Session, interface: Interface) -> None:
        self._native, self._interface = native, interface
        self._turn = ProcessLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model, without the GIL. The results are torch's tensors unless the inputs are NumPy's arrays."""
        operands = self._interface.operands(args, kwargs)
        arrays = [to_array(operand) for operand in operands]
        gets_signals = threading.get_ident() == threading.main_thread().ident
        with self._turn.lock:
            outputs, written = self._native.run(arrays, gets_signals)
        for position, new in written:
            if is_tensor(operands[position]):
                operands[position].detach().copy_(to_tensor(new))
            else:
                operands[position][...] = new
        as_tensors = "torch" in sys.modules and not any(isinstance(operand, np.ndarray) for operand in operands)
        return self._interface.result(outputs, as_tensors)

    def reset(self) -> None:
        """Puts the model's state back to what was exported."""
        with self._turn.lock:
            self._native.reset()

    def state(self) -> dict[str, Array]:
        """Copies of the buffers that the model writes to, by name."""
        with self._turn.lock:
            return self._native.state()
