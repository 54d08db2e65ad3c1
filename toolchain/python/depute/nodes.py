"""What a plugin is shown of values, calls and layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._arrays import Array
from .errors import UsageError


class _Attached:
    """Has a way back into its graph, which is no field and is not pickled."""

    def _attach(self, native: Any) -> None:
        vars(self)["_native"] = native

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_native"}


@dataclass(frozen=True)
class Value(_Attached):
    """A tensor. A size that varies is a string."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    is_weight: bool

    def array(self) -> Array:
        """A copy of a weight's values."""
        if "_native" not in vars(self):
            raise UsageError(f"`{self.name}` has no values before the model runs")
        return vars(self)["_native"].array()


@dataclass(frozen=True)
class Node(_Attached):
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

    @property
    def is_composite(self) -> bool:
        """Whether it is defined by other ops."""
        return "_native" in vars(self)

    def parts(self) -> tuple["Node", ...]:
        """The calls that it comes to when it is decomposed all the way: itself, if it is not composite."""
        return vars(self)["_native"].parts() if self.is_composite else (self,)


@dataclass(frozen=True)
class Choice:
    """How a dynamic scheme's scales and zero points are chosen from the extremes of `source`."""

    source: Value
    is_symmetric: bool
    eps: float


@dataclass(frozen=True, eq=False)
class Scheme:
    """How integers stand for floats: `x = (q - zero_point) * scale`.

    `granularity` is "tensor", "channel" (with `axis`), "token" or "group" (with `group_size`). Static scales and zero
    points are flat arrays, and dynamic ones are values of the graph. No zero points means zeros.
    """

    dtype: str
    range: tuple[int, int]
    granularity: str
    scales: Array | Value
    zero_points: Array | Value | None
    axis: int | None = None
    group_size: int | None = None
    choice: Choice | None = None


@dataclass(frozen=True)
class Operand:
    """The integers and their scheme, or else a tensor as the op takes it."""

    value: Value
    scheme: Scheme | None


@dataclass(frozen=True)
class Activation:
    """`clamp` has its bounds if all that it does is to clamp."""

    node: Node
    clamp: tuple[float, float] | None


@dataclass(frozen=True)
class QuantizedOp:
    """`quantize(activation(op(operands) + bias + residual))`, whichever flow made it.

    `output` is None if the result stays a float. `shared_nodes` is a dynamic quantize that other ops read too.
    """

    op: Node
    operands: tuple[Operand, ...]
    bias: Operand | None
    residual: Operand | None
    activation: Activation | None
    output: Scheme | None
    result: Value
    nodes: tuple[Node, ...]
    shared_nodes: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class FusedLayer:
    """`activation(op(input, weight * scale) + bias + residual)`, with a scale and a bias for each output channel.

    They hold the op's own bias, and the batch norms and constants that follow it.
    """

    op: Node
    input: Value
    weight: Value
    scale: Array | None
    bias: Array | None
    residual: Value | None
    activation: Activation | None
    result: Value
    nodes: tuple[Node, ...]
