"""What a plugin subclasses."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

from ._arrays import Array, is_tensor, to_array
from .graph import Graph, Pattern
from .nodes import Node, QuantizedOp, Value

Function = Callable[[list[Array]], Sequence[Any]]


@dataclass(frozen=True)
class Region:
    """What a backend compiles. `weights` holds the values of those that its nodes read, by name."""

    inputs: tuple[Value, ...]
    nodes: Graph
    outputs: tuple[Value, ...]
    weights: Mapping[str, Array]


class ProposedRegion(tuple[Node, ...]):
    """The calls of a region that is about to become a delegate, with what would cross its boundary."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    boundary_bytes: int
    weight_bytes: int


@dataclass(frozen=True)
class Tolerance:
    """How far one op's or layer's result may be off: floats by a share of their size, quantized integers by steps."""

    relative: float = 0.0
    steps: int = 0


class Sizes(Protocol):
    """The value of a size that varies, by the string that a shape or an argument shows for it."""

    def __getitem__(self, size: str, /) -> int: ...


class Executable:
    """What `Backend.load` may give in place of a function, if it needs the sizes or the number of threads."""

    def prepare(self, sizes: Sizes, threads: int) -> Function:
        """Called for each session and set of sizes."""
        raise NotImplementedError


class _Runner:
    """A plugin's function, in the form that the native module calls."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def __call__(self, inputs: list[Array]) -> list[Array]:
        return [to_array(result) for result in self._function(inputs)]

    def timings(self) -> list[tuple[str, float]]:
        return list(getattr(self._function, "timings", dict)().items())


class Declined(Exception):
    """Raised by `review`, or by `supports` and its kin, to refuse, in the plugin's own words."""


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

    def supports_quantized(self, op: QuantizedOp) -> bool | None:
        """Like `supports`, for a quantized op as a whole. Without it, `supports` is asked about each of its nodes."""
        raise NotImplementedError

    def patterns(self) -> Sequence[Pattern]:
        """The layers that it compiles as a whole. Each match is one group, and `supports` is not asked about it."""
        return ()

    def supports_match(self, nodes: Sequence[Node]) -> bool | None:
        """Like `supports`, for a match of its patterns. If it declines, shorter matches are tried."""
        return None

    def own_partitioner(self, options: Mapping[str, str]) -> "Partitioner | None":
        """Its own way of choosing nodes, which then holds whichever partitioner or target asks for them."""
        return None

    def run_passes(self, graph: Graph, options: Mapping[str, str]) -> Graph | None:
        """Rewrites each graph before it is partitioned, with the passes of `depute.kit`."""
        return None

    def compile(self, region: Region, options: Mapping[str, str]) -> bytes:
        """Everything that `load` needs, weights included. It is stored in the artifact."""
        raise NotImplementedError

    def load(self, blob: bytes) -> Function | Executable:
        """A function from the region's inputs to its outputs, each a list of arrays in order.

        If the function has a method `timings`, a profile asks that for its latest call's seconds by node name.
        """
        raise NotImplementedError

    def tolerance(self, options: Mapping[str, str]) -> Tolerance:
        """What `verify` and the conformance kit allow each of its ops and layers."""
        return Tolerance()

    def least_snr_db(self, options: Mapping[str, str]) -> float | None:
        """For options that lose accuracy on purpose, the least signal-to-noise ratio that it promises for a layer."""
        return None

    def profile(self) -> Mapping[str, Any] | None:
        """The fields of a device profile, with which it takes part in the target "auto"."""
        return None

    def probe(self) -> str:
        """What it would run on here, in a line. It raises if it cannot run here."""
        return ""

    def _hook(self, name: str) -> Callable[..., Any] | None:
        hook = getattr(self, name)
        is_own = callable(hook) and getattr(hook, "__func__", None) is not getattr(Backend, name)
        return hook if is_own else None

    def _supports(self, node: Node) -> str | None:
        return _reason(lambda: self.supports(node))

    def _supports_quantized(self, op: QuantizedOp) -> str | None:
        return _reason(lambda: self.supports_quantized(op))

    def _supports_match(self, nodes: Sequence[Node]) -> str | None:
        return _reason(lambda: self.supports_match(nodes))

    def _patterns(self) -> list[Any]:
        return [pattern._native for pattern in self.patterns()] if self._hook("patterns") else []

    def _profile(self) -> str | None:
        fields = self.profile() if self._hook("profile") else None
        return None if fields is None else json.dumps({"backend": self.name, **fields})

    def _load(self, blob: bytes) -> Callable[[Sizes, int], _Runner]:
        loaded = self.load(blob)
        if isinstance(loaded, Executable):
            return lambda sizes, threads: _Runner(loaded.prepare(sizes, threads))
        return lambda sizes, threads: _Runner(loaded)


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

    def partition(self, nodes: Graph, tags: Tags) -> None:
        """Tags nodes. It is called for each graph, perhaps again. Earlier delegates are never among `nodes`."""
        raise NotImplementedError

    def review(self, nodes: ProposedRegion) -> bool | None:
        """A last look at each region. Raises `Declined`, or returns False, to leave it."""
        return None

    def _backend_name(self) -> str:
        return self.backend if isinstance(self.backend, str) else self.backend.name

    def _choices(self, nodes: Graph) -> list[tuple[str, list[int], str]]:
        tags = Tags()
        self.partition(nodes, tags)
        return tags._choices

    def _review(
        self, nodes: Sequence[Node], inputs: tuple[Value, ...], outputs: tuple[Value, ...], sizes: tuple[int, int]
    ) -> str | None:
        region = ProposedRegion(nodes)
        region.inputs = inputs
        region.outputs = outputs
        region.boundary_bytes, region.weight_bytes = sizes
        return _reason(lambda: self.review(region))


@dataclass(frozen=True)
class _Operand:
    position: int


def _filled(arg: Any, arrays: list[Any]) -> Any:
    if isinstance(arg, tuple):
        return [_filled(item, arrays) for item in arg]
    return arrays[arg.position] if isinstance(arg, _Operand) else arg


def _as_kernel(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Function]:
    """A user's function of an op's named arguments, in the form that the native module calls."""

    def run(args: dict[str, Any], arrays: list[Array]) -> list[Array]:
        results = function(**{name: _filled(arg, arrays) for name, arg in args.items()})
        is_one = is_tensor(results) or not isinstance(results, tuple | list | None)
        return [to_array(result) for result in ([results] if is_one else results or [])]

    return lambda args: lambda arrays: run(args, arrays)
