"""A graph as a plugin sees it, and the patterns to search it for."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

from . import _native
from .nodes import FusedLayer, Node, QuantizedOp, Value


class Pattern:
    """A small graph of ops, written from its result back. One object that is used twice matches one value."""

    def __init__(self, native: _native.Pattern, is_call: bool) -> None:
        self._native = native
        self._is_call = is_call

    @staticmethod
    def any() -> "Pattern":
        """Any value. It is not part of the match."""
        return Pattern(_native.Pattern.value(False), False)

    @staticmethod
    def constant() -> "Pattern":
        """A weight."""
        return Pattern(_native.Pattern.value(True), False)

    @staticmethod
    def op(name: str, *operands: "Pattern") -> "Pattern":
        """A call of this op whose first tensors match `operands`."""
        return Pattern(_native.Pattern.op(name, [operand._native for operand in operands]), True)

    @staticmethod
    def one_of(*alternatives: "Pattern") -> "Pattern":
        """The first of these that matches."""
        are_calls = all(pattern._is_call for pattern in alternatives)
        return Pattern(_native.Pattern.one_of([pattern._native for pattern in alternatives]), are_calls)

    def optionally_then(self, *ops: str) -> "Pattern":
        """This pattern as the first operand of one of `ops`, or else alone."""
        return Pattern.one_of(*(Pattern.op(op, self) for op in ops), self)

    def when(self, predicate: Callable[[Any], bool]) -> "Pattern":
        """This pattern, only where `predicate` holds for its `Node`, or for its `Value` if it is no op."""
        return Pattern(self._native.when(predicate, self._is_call), self._is_call)

    def in_either_order(self) -> "Pattern":
        """This pattern, also with its two operands swapped."""
        return Pattern(self._native.in_either_order(), self._is_call)

    def __repr__(self) -> str:
        return str(self._native)


class Graph(tuple[Node, ...]):
    """A tuple of calls in the order in which they run, which also knows how they are connected."""

    _native: Any

    def __new__(cls, nodes: Iterable[Node], native: Any = None) -> Self:
        graph = super().__new__(cls, nodes)
        graph._native = native
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self._native.inputs()

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self._native.outputs()

    def producer(self, value: Value) -> Node | None:
        """The call that gives this value. An input, a weight or an earlier delegate's result has none."""
        return self._producers.get(value.name)

    def readers(self, value: Value) -> tuple[Node, ...]:
        """The calls that take this value."""
        return tuple(self._readers.get(value.name, ()))

    def matches(self, pattern: Pattern) -> list[tuple[Node, ...]]:
        """The calls of each match, in order. Matches may overlap."""
        by_id = {node.id: node for node in self}
        found = (sorted(set(ids)) for ids in self._native.matches(pattern._native))
        return [tuple(by_id[id] for id in ids) for ids in found if all(id in by_id for id in ids)]

    def quantized_ops(self) -> tuple[QuantizedOp, ...]:
        return self._native.quantized_ops()

    def fused_layers(self) -> tuple[FusedLayer, ...]:
        """Its convolutions and linears with constant weights, each with what can be fused into it."""
        return self._native.fused_layers()

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {result.name: node for node in self for result in node.results}

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers: dict[str, list[Node]] = {}
        for node in self:
            for name in {value.name for value in node.inputs}:
                readers.setdefault(name, []).append(node)
        return readers
