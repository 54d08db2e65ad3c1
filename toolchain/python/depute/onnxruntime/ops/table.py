"""The table of conversions. A composite op that is not in it is converted as its parts."""

from collections.abc import Callable

from ... import Declined, Node
from ..builder import OnnxBuilder

Conversion = Callable[[OnnxBuilder, Node], str]

FLOATS = frozenset({"float32", "float16"})
NUMBERS = FLOATS | {"int64", "int32"}
NUMBERS_AND_BOOL = NUMBERS | {"bool"}
ALL_DTYPES = NUMBERS_AND_BOOL | {"int8", "uint8"}

_TABLE: dict[str, tuple[Conversion, frozenset[str]]] = {}


def converts(ops: str, dtypes: frozenset[str]) -> Callable[[Conversion], Conversion]:
    """Registers a conversion for the calls of `ops` whose tensors all have one of `dtypes`."""

    def register(conversion: Conversion) -> Conversion:
        _TABLE.update(dict.fromkeys(ops.split(), (conversion, dtypes)))
        return conversion

    return register


def family(node: Node) -> str:
    return node.op.split(".")[1]


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Declined(otherwise)


def require_plain_tensors(node: Node, dtypes: frozenset[str]) -> None:
    for value in (*node.inputs, *node.results):
        require(value.dtype in dtypes, f"ONNX Runtime does not compute this in {value.dtype}")
        require(0 not in value.shape, "ONNX Runtime's kernels differ on empty tensors")


def convert(builder: OnnxBuilder, node: Node) -> None:
    """Adds a call to the ONNX graph, or declines it."""
    namespace, _, name = node.op.partition(".")
    entry = _TABLE.get(name) or _TABLE.get(name.partition(".")[0])
    if entry is None or namespace not in ("aten", "quantized_decomposed") or len(node.results) != 1:
        raise Declined("it has no conversion to ONNX")
    conversion, dtypes = entry
    require_plain_tensors(node, dtypes)
    builder.define(node.results[0], conversion(builder, node))
