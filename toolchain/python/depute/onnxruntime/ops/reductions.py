"""Ops along dims."""

from ... import Node
from ..builder import OnnxBuilder
from .table import FLOATS, NUMBERS, NUMBERS_AND_BOOL, converts, family, require

REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}


def _input(builder: OnnxBuilder, node: Node, dtype: str) -> str:
    require(node.inputs[0].shape, "ONNX has no dim 0 in a 0-dim tensor")
    return builder.operand(node.inputs[0], dtype)


def _sum_dtype(node: Node) -> str:
    dtype = node.results[0].dtype
    require(dtype in NUMBERS, "ONNX has no arithmetic on bools")
    # PyTorch first rounds each term to the result's dtype.
    require(dtype != "float16" or node.inputs[0].dtype == dtype, "it rounds its terms before it adds them")
    return "float32" if dtype in FLOATS else dtype


def _reduced(builder: OnnxBuilder, node: Node, op: str, values: str) -> str:
    dims = node.args["dim"] or range(len(node.inputs[0].shape))
    return builder.emit(op, values, builder.constant(list(dims)), keepdims=int(node.args["keepdim"]))


@converts("sum.dim_IntList mean.dim", NUMBERS_AND_BOOL)
def _sum(builder: OnnxBuilder, node: Node) -> str:
    dtype = _sum_dtype(node)
    result = _reduced(builder, node, REDUCTIONS[family(node)], _input(builder, node, dtype))
    return builder.cast(result, dtype, node.results[0].dtype)


@converts("amax amin", NUMBERS_AND_BOOL)
def _extreme(builder: OnnxBuilder, node: Node) -> str:
    dtype = node.results[0].dtype
    working = "float32" if dtype in FLOATS else "int32" if dtype == "bool" else dtype
    values = _input(builder, node, working)
    result = _reduced(builder, node, REDUCTIONS[family(node)], values)
    if dtype in FLOATS:
        # ONNX Runtime may pass over a NaN.
        nans = _reduced(builder, node, "ReduceMax", builder.cast(builder.emit("IsNaN", values), "bool", "int32"))
        result = builder.emit("Where", builder.cast(nans, "int32", "bool"), builder.constant("nan", working), result)
    return builder.cast(result, working, dtype)


@converts("cumsum", NUMBERS_AND_BOOL)
def _cumsum(builder: OnnxBuilder, node: Node) -> str:
    dtype = _sum_dtype(node)
    result = builder.emit("CumSum", _input(builder, node, dtype), builder.constant(node.args["dim"]))
    return builder.cast(result, dtype, node.results[0].dtype)


@converts("_softmax _log_softmax", FLOATS)
def _softmax(builder: OnnxBuilder, node: Node) -> str:
    op = "Softmax" if family(node) == "_softmax" else "LogSoftmax"
    return builder.emit(op, _input(builder, node, node.results[0].dtype), axis=node.args["dim"])
