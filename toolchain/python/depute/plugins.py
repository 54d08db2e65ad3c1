"""What a plugin subclasses, and what it is shown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from ._arrays import Array, is_tensor, to_array

Function = Callable[[list[Array]], Sequence[Any]]


@dataclass(frozen=True)
class Value:
    """A tensor. A size that varies is a string."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    is_weight: bool


@dataclass(frozen=True)
class Node:
    """A call. `args` has every parameter of the op's schema, with each tensor as a `Value`."""

    id: int
    name: str
    op: str
    args: Mapping[str, Any] = field(compare=False)
    inputs: tuple[Value, ...]
    results: tuple[Value, ...]
    source_fn: str | None
    module: str | None
    source: str | None


@dataclass(frozen=True)
class Region:
    """What a backend compiles. `weights` holds the values of those that its nodes read, by name."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    weights: Mapping[str, Array]


class Declined(Exception):
    """Raised by `supports` or `review` to refuse, in the plugin's own words."""


def _reason(ask: Callable[[], bool | None]) -> str | None:
    try:
        answer = ask()
    except Declined as declined:
        return str(declined)
    return None if answer is None or answer else "the plugin gave no reason"


class Tags:
    """A partitioner's choices for one graph. A refusal outweighs any claim."""

    def __init__(self) -> None:
        self._choices: list[tuple[str, list[int], str]] = []

    def _add(self, kind: str, nodes: Iterable[Node], why: str = "") -> None:
        self._choices.append((kind, [node.id for node in nodes], why))

    def claim(self, node: Node) -> None:
        """Asks for a node. Claimed nodes are fused into as few regions as can be done without a cycle."""
        self._add("claim", [node])

    def claim_together(self, nodes: Iterable[Node]) -> None:
        """Asks for some nodes in one region, or else for none of them."""
        self._add("together", nodes)

    def claim_alone(self, nodes: Iterable[Node]) -> None:
        """Like `claim_together`, in a region that is not fused with its neighbours."""
        self._add("alone", nodes)

    def decline(self, node: Node, why: str) -> None:
        """Refuses a node that the backend cannot run as it is. The parts of a composite op are then offered."""
        self._add("decline", [node], why)

    def exclude(self, node: Node, why: str) -> None:
        """Keeps a node out because the user does not want it delegated."""
        self._add("exclude", [node], why)


class Backend:
    """Compiles regions and runs them. As a target, it takes every node that it supports."""

    name: str

    def supports(self, node: Node) -> bool | None:
        """Raises `Declined`, or returns False, if this call cannot be compiled."""
        raise NotImplementedError

    def compile(self, region: Region, options: Mapping[str, str]) -> bytes:
        """Everything that `load` needs, weights included. It is stored in the artifact."""
        raise NotImplementedError

    def load(self, blob: bytes) -> Function:
        """A function from the region's inputs to its outputs, each a list of arrays in order."""
        raise NotImplementedError

    def _supports(self, node: Node) -> str | None:
        return _reason(lambda: self.supports(node))

    def _load(self, blob: bytes) -> Function:
        function = self.load(blob)
        return lambda inputs: [to_array(result) for result in function(inputs)]


class Partitioner:
    """Chooses the nodes that go to a backend. The attributes limit its regions, as the keys of a target do."""

    backend: Backend | str = "cpu"
    min_nodes: int = 0
    max_regions: int | None = None
    max_weight_bytes: int | None = None
    connected: bool = False
    options: Mapping[str, str] = MappingProxyType({})

    def __init__(self, backend: Backend | str | None = None) -> None:
        if backend is not None:
            self.backend = backend

    def partition(self, nodes: Sequence[Node], tags: Tags) -> None:
        """Tags nodes. It is called for each graph, perhaps again. Earlier delegates are never among `nodes`."""
        raise NotImplementedError

    def review(self, nodes: Sequence[Node]) -> bool | None:
        """A last look at each region. Raises `Declined`, or returns False, to leave it."""
        return None

    def _backend_name(self) -> str:
        return self.backend if isinstance(self.backend, str) else self.backend.name

    def _choices(self, nodes: Sequence[Node]) -> list[tuple[str, list[int], str]]:
        tags = Tags()
        self.partition(nodes, tags)
        return tags._choices

    def _review(self, nodes: Sequence[Node]) -> str | None:
        return _reason(lambda: self.review(nodes))


@dataclass(frozen=True)
class _Operand:
    position: int


def _as_kernel(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Function]:
    """A user's function of an op's named arguments, in the form that the native module calls."""

    def filled(arg: Any, arrays: list[Array]) -> Any:
        if isinstance(arg, tuple):
            return [filled(item, arrays) for item in arg]
        return arrays[arg.position] if isinstance(arg, _Operand) else arg

    def run(args: dict[str, Any], arrays: list[Array]) -> list[Array]:
        results = function(**{name: filled(arg, arrays) for name, arg in args.items()})
        is_one = is_tensor(results) or not isinstance(results, tuple | list | None)
        return [to_array(result) for result in ([results] if is_one else results or [])]

    return lambda args: lambda arrays: run(args, arrays)
