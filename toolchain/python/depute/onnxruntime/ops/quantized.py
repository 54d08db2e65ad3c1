"""Static quantization as ONNX's QuantizeLinear and DequantizeLinear, which execution providers fuse into their ops."""

import numpy as np

from ... import Node
from ..builder import OnnxBuilder
from .table import converts, require

BYTES = frozenset({"int8", "uint8"})
WITH_PARAMETERS = BYTES | {"float32", "float64", "int32", "int64"}


def _parameters(builder: OnnxBuilder, node: Node, dtype: str) -> list[str]:
    limits = np.iinfo(dtype)
    zero_point = node.args["zero_point"]
    require(isinstance(node.args["scale"], int | float), "its scale varies")
    require(isinstance(zero_point, int) and limits.min <= zero_point <= limits.max, "its zero point is out of range")
    return [builder.constant(node.args["scale"], "float32"), builder.constant(zero_point, dtype)]


@converts("quantize_per_tensor.default", BYTES | {"float32"})
def _quantize(builder: OnnxBuilder, node: Node) -> str:
    dtype = node.results[0].dtype
    require(dtype in BYTES, "ONNX quantizes to bytes")
    integers = builder.emit("QuantizeLinear", builder.tensor(node.inputs[0]), *_parameters(builder, node, dtype))
    bounds = [node.args["quant_min"], node.args["quant_max"]]
    if bounds == [np.iinfo(dtype).min, np.iinfo(dtype).max]:
        return integers
    return builder.emit("Clip", integers, *(builder.constant(bound, dtype) for bound in bounds))


@converts("dequantize_per_tensor.default", BYTES | {"float32"})
def _dequantize(builder: OnnxBuilder, node: Node) -> str:
    dtype = node.inputs[0].dtype
    require(dtype in BYTES, "ONNX dequantizes bytes")
    return builder.emit("DequantizeLinear", builder.tensor(node.inputs[0]), *_parameters(builder, node, dtype))


@converts("dequantize_per_channel.default", WITH_PARAMETERS)
def _dequantize_channels(builder: OnnxBuilder, node: Node) -> str:
    integers, scales, zero_points = (node.args[name] for name in ("input", "scales", "zero_points"))
    require(integers.dtype in BYTES and node.results[0].dtype == "float32", "ONNX dequantizes bytes to f32")
    require(all(value.is_weight for value in node.inputs[1:]), "its scales vary")
    zeros = zero_points.array().ravel() if zero_points else np.zeros(scales.array().size)
    require(np.array_equal(zeros, zeros.astype(integers.dtype)), "its zero points are no bytes")
    parameters = [builder.constant(scales.array().ravel(), "float32"), builder.constant(zeros, integers.dtype)]
    return builder.emit("DequantizeLinear", builder.tensor(integers), *parameters, axis=node.args["axis"])
