"""The passes and plans that most backends need. A pass gives a new graph, for `Backend.run_passes` to return."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import _native
from .errors import UsageError
from .graph import Graph
from .nodes import Node, Value

__all__ = [
    "Arena",
    "Call",
    "Layouts",
    "assign_layouts",
    "convert_dtype",
    "decompose",
    "fold_batch_norms",
    "fold_constants",
    "plan_arena",
    "remove_identities",
    "rewrite",
]


def fold_constants(graph: Graph) -> Graph:
    """Computes what depends on weights alone. A quantized weight never becomes floats."""
    return graph._native.fold_constants()


def fold_batch_norms(graph: Graph) -> Graph:
    """Folds the batch norms, biases and constant factors that follow a convolution or a linear into it."""
    return graph._native.fold_batch_norms()


def remove_identities(graph: Graph) -> Graph:
    """Removes dropouts, clones and other calls that give their operand unchanged."""
    return graph._native.remove_identities()


def decompose(graph: Graph, stays_whole: Callable[[Node], bool]) -> Graph:
    """Takes apart each composite call that `stays_whole` refuses, and so on for its parts."""
    while refused := {node.id for node in graph if node.is_composite and not stays_whole(node)}:
        graph = graph._native.expand(refused)
    return graph


def convert_dtype(graph: Graph, source: str, target: str) -> Graph:
    """Computes in `target`, such as "float16", in place of `source`, with casts at the inputs and the outputs."""
    return graph._native.convert_dtype(source, target)


class Call:
    """A new call, for `rewrite`. An argument is as in `Node.args`, another `Call`, or an array for a new weight."""

    def __init__(self, op: str, /, *args: Any, **kwargs: Any) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs


def rewrite(graph: Graph, replacement: Callable[[Node], Any]) -> Graph:
    """A pass of your own. For each call, `replacement` gives None to keep it, or a `Call`, a `Value` or an array."""
    replacements = {node.id: replacement(node) for node in graph}
    return graph._native.rewrite({id: new for id, new in replacements.items() if new is not None})


@dataclass(frozen=True)
class Layouts:
    channels_last: frozenset[Node]
    transposed: tuple[Value, ...]


def assign_layouts(graph: Graph, required: Callable[[Node], str | None]) -> Layouts:
    """The calls that run channels last so that the fewest values are transposed, and those values.

    `required` gives "first" or "last", or None for a call that works in both. Inputs and outputs are channels first.
    """
    orders = {node.id: order for node in graph if (order := required(node)) is not None}
    if strays := set(orders.values()) - {"first", "last"}:
        raise UsageError(f'an order is "first", "last" or None, not {strays.pop()!r}')
    ids, transposed = graph._native.layouts({id: order == "last" for id, order in orders.items()})
    last = set(ids)
    return Layouts(frozenset(node for node in graph if node.id in last), transposed)


@dataclass(frozen=True)
class Arena:
    offsets: list[int]
    size: int


def plan_arena(lifetimes: Iterable[tuple[int, int, int]], alignment: int) -> Arena:
    """Places values in one block of memory. Each has its bytes, the step that writes it and the last that reads it."""
    return Arena(*_native.plan_arena(list(lifetimes), alignment))
