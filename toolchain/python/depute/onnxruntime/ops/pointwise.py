"""Ops on single elements. ONNX promotes no dtypes, so each operand is cast to the one that PyTorch computes in."""

from typing import Any

from ... import Node, Value
from ..builder import OnnxBuilder
from .table import ALL_DTYPES, FLOATS, NUMBERS, NUMBERS_AND_BOOL, converts, family, require

ON_FLOATS = {
    "ceil": "Ceil", "cos": "Cos", "erf": "Erf", "exp": "Exp", "floor": "Floor", "log": "Log",
    "reciprocal": "Reciprocal", "sigmoid": "Sigmoid", "sin": "Sin", "sqrt": "Sqrt", "tanh": "Tanh",
    "relu": "Relu", "hardswish": "HardSwish", "round": "Round",
}  # fmt: skip
ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "maximum": "Max", "minimum": "Min"}
COMPARISONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _working_dtype(node: Node) -> str:
    """PyTorch computes on f16 in f32, which matters where a number or a 0-dim tensor does not fit in f16."""
    dtype = node.results[0].dtype
    require(dtype != "bool", "ONNX has no arithmetic on bools")
    return "float32" if dtype == "float16" else dtype


def _result(builder: OnnxBuilder, node: Node, name: str) -> str:
    return builder.cast(name, _working_dtype(node), node.results[0].dtype)


def _self(builder: OnnxBuilder, node: Node) -> str:
    return builder.operand(node.args["self"], node.results[0].dtype)


def _fixed(node: Node, name: str) -> Any:
    require(not isinstance(node.args[name], Value | str), f"`{name}` must be known at export")
    return node.args[name]


@converts(" ".join(f"{name}.default" for name in ON_FLOATS), FLOATS)
def _on_floats(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit(ON_FLOATS[family(node)], _self(builder, node))


@converts("neg abs", NUMBERS)
def _signed(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit(family(node).capitalize(), _self(builder, node))


@converts("rsqrt", FLOATS)
def _rsqrt(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("Reciprocal", builder.emit("Sqrt", _self(builder, node)))


@converts("gelu", FLOATS)
def _gelu(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("Gelu", _self(builder, node), approximate=node.args["approximate"])


@converts("hardsigmoid", FLOATS)
def _hardsigmoid(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("HardSigmoid", _self(builder, node), alpha=1 / 6, beta=0.5)


@converts("leaky_relu", FLOATS)
def _leaky_relu(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("LeakyRelu", _self(builder, node), alpha=float(_fixed(node, "negative_slope")))


@converts("hardtanh clamp", NUMBERS)
def _clamp(builder: OnnxBuilder, node: Node) -> str:
    dtype = node.results[0].dtype
    low, high = (node.args[name] for name in (("min", "max") if family(node) == "clamp" else ("min_val", "max_val")))
    result = _self(builder, node)
    if dtype in FLOATS and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return builder.emit("Clip", result, builder.constant(low, dtype), builder.constant(high, dtype))
    for op, bound in (("Max", low), ("Min", high)):
        if bound is not None:
            result = builder.emit(op, result, builder.operand(bound, dtype))
    return result


@converts("add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar maximum minimum", NUMBERS_AND_BOOL)
def _arithmetic(builder: OnnxBuilder, node: Node) -> str:
    dtype = _working_dtype(node)
    other = builder.operand(node.args["other"], dtype)
    if node.args.get("alpha", 1) != 1:
        other = builder.emit("Mul", other, builder.operand(node.args["alpha"], dtype))
    return _result(
        builder, node, builder.emit(ARITHMETIC[family(node)], builder.operand(node.args["self"], dtype), other)
    )


@converts("div.Tensor div.Scalar pow", NUMBERS_AND_BOOL)
def _to_floats(builder: OnnxBuilder, node: Node) -> str:
    require(node.results[0].dtype in FLOATS, "ONNX Runtime takes integer powers in floats")
    op, second = ("Pow", "exponent") if family(node) == "pow" else ("Div", "other")
    operands = [builder.operand(node.args[name], _working_dtype(node)) for name in ("self", second)]
    # PyTorch takes a square root here, which differs at minus infinity.
    require(op != "Pow" or node.args[second] not in (0.5, -0.5), "ONNX's power differs from a square root")
    return _result(builder, node, builder.emit(op, *operands))


@converts(" ".join(f"{name}.Tensor {name}.Scalar" for name in COMPARISONS), NUMBERS_AND_BOOL)
def _compare(builder: OnnxBuilder, node: Node) -> str:
    operands = [node.args["self"], node.args["other"]]
    floats = {value.dtype for value in node.inputs} & FLOATS
    require(len(floats) < 2, "it compares two float dtypes")
    dtype = floats.pop() if floats else "float32" if isinstance(operands[1], float) else "int64"
    result = builder.emit(COMPARISONS[family(node)], *(builder.operand(operand, dtype) for operand in operands))
    return builder.emit("Not", result) if family(node) == "ne" else result


@converts("logical_and logical_or logical_xor logical_not", NUMBERS_AND_BOOL)
@converts("bitwise_and bitwise_or bitwise_xor bitwise_not", frozenset({"bool"}))
def _logic(builder: OnnxBuilder, node: Node) -> str:
    operands = [builder.operand(node.args[name], "bool") for name in ("self", "other") if name in node.args]
    return builder.emit(family(node).partition("_")[2].capitalize(), *operands)


@converts("isnan isinf", FLOATS | {"bool"})
def _classify(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("IsNaN" if family(node) == "isnan" else "IsInf", builder.operand(node.args["self"], "float32"))


@converts("where.self", NUMBERS_AND_BOOL)
def _where(builder: OnnxBuilder, node: Node) -> str:
    result = node.results[0].dtype
    dtype = "int32" if result == "bool" else result
    choices = [builder.operand(node.args[name], dtype) for name in ("self", "other")]
    return builder.cast(builder.emit("Where", builder.operand(node.args["condition"], "bool"), *choices), dtype, result)


@converts("_to_copy", ALL_DTYPES)
def _cast(builder: OnnxBuilder, node: Node) -> str:
    is_narrowed = node.inputs[0].dtype in FLOATS and node.results[0].dtype in ("int8", "uint8")
    require(not is_narrowed, "ONNX does not say how a float wraps into a byte")
    return _self(builder, node)
