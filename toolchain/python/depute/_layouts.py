"""Gives the results of a graph that Dynamo traced the strides, and the shared memory, that they have in PyTorch.

depute's results are dense and apart. Code that follows a graph may `view` them, or write to one and read another.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Layouts:
    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Both are Dynamo's fake values."""
        self.symbols = {at: fake.node.expr for at, fake in enumerate(inputs) if isinstance(fake, torch.SymInt)}
        self.inputs = {memory_of(fake): (at, fake) for at, fake in enumerate(inputs) if isinstance(fake, torch.Tensor)}
        self.outputs = {at: fake for at, fake in enumerate(outputs) if isinstance(fake, torch.Tensor)}
        self.memories = {at: memory_of(fake) for at, fake in self.outputs.items()}
        self.shared = {
            memory for memory, count in Counter([*self.inputs, *self.memories.values()]).items() if count > 1
        }
        self._geometry = lru_cache(64)(self._evaluate)

    def objection(self) -> str | None:
        for memory in self.shared:
            group = [fake for at, fake in self.outputs.items() if self.memories[at] == memory]
            group += [self.inputs[memory][1]] if memory in self.inputs else []
            sizes = [size for fake in group for size in (*fake.shape, *fake.stride(), fake.storage_offset())]
            symbols = {own for size in sizes if isinstance(size, torch.SymInt) for own in size.node.expr.free_symbols}
            if len({fake.dtype for fake in group}) > 1 or not symbols <= set(self.symbols.values()):
                return "a result shares memory with another tensor, as another dtype or by sizes that depend on data"
        return None

    def _evaluate(self, sizes: tuple[int, ...]) -> dict[int, tuple[list[int], int]]:
        """The strides and offset of each output for which they are known. A view of an input counts from its start."""
        known = dict(zip(self.symbols.values(), sizes))

        def value(size: Any) -> int:
            return int(size.node.expr.subs(known)) if isinstance(size, torch.SymInt) else size

        found = {}
        for at, fake in self.outputs.items():
            _, base = self.inputs.get(self.memories[at], (None, None))
            try:
                start = value(fake.storage_offset()) - (0 if base is None else value(base.storage_offset()))
                found[at] = [value(stride) for stride in fake.stride()], start
            except TypeError:
                continue
        return found

    def restore(self, args: Sequence[Any], dense: Sequence[Any]) -> tuple[Any, ...]:
        results, geometry = list(dense), self._geometry(tuple(args[at] for at in self.symbols))
        bases: dict[int, torch.Tensor] = {}
        for at, (strides, start) in geometry.items():
            memory, own = self.memories[at], dense[at]
            if memory in self.inputs:
                base = args[self.inputs[memory][0]]
                results[at] = base.detach().as_strided(own.shape, strides, base.storage_offset() + start)
            elif own.numel() and (memory in self.shared or tuple(strides) != own.stride()):
                # It grows to what each view reaches, and earlier views follow it.
                base = bases.setdefault(memory, own.new_empty(0))
                end = start + 1 + sum((size - 1) * stride for size, stride in zip(own.shape, strides))
                results[at] = base.resize_(max(end, len(base))).as_strided(own.shape, strides, start)
                distinct = tuple(slice(None if stride else 1) for stride in strides)
                results[at][distinct] = own[distinct]
        return tuple(results)
