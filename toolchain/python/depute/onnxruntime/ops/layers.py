"""Products, norms and pools. These stay whole, since execution providers look for them."""

from typing import Any

from ... import Node
from ..builder import OnnxBuilder
from .table import FLOATS, converts, family, require


def _tensors(builder: OnnxBuilder, node: Node, *names: str) -> list[str]:
    """Those of these arguments that are given."""
    return [builder.operand(node.args[name], node.results[0].dtype) for name in names if node.args[name] is not None]


def _per_axis(node: Node, name: str, count: int) -> list[Any]:
    values = list(node.args[name]) if isinstance(node.args[name], tuple) else [node.args[name]]
    require(all(isinstance(value, int) for value in values), f"its {name} varies")
    return values * count if len(values) == 1 else values


@converts("mm.default bmm.default matmul", FLOATS)
def _matmul(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("MatMul", *map(builder.tensor, node.inputs))


@converts("linear", FLOATS)
def _linear(builder: OnnxBuilder, node: Node) -> str:
    require(len(node.args["weight"].shape) == 2, "its weight is no matrix")
    x, weight, *bias = _tensors(builder, node, "input", "weight", "bias")
    if len(node.args["input"].shape) == 2:
        return builder.emit("Gemm", x, weight, *bias, transB=1)
    product = builder.emit("MatMul", x, builder.emit("Transpose", weight, perm=[1, 0]))
    return builder.emit("Add", product, *bias) if bias else product


@converts("convolution conv1d.default conv2d.default conv3d.default", FLOATS)
def _convolution(builder: OnnxBuilder, node: Node) -> str:
    count = len(node.args["weight"].shape) - 2
    require(len(node.args["input"].shape) == count + 2, "ONNX's convolutions need a batch")
    is_transposed = node.args.get("transposed")
    attributes: dict[str, Any] = {
        "strides": _per_axis(node, "stride", count),
        "pads": _per_axis(node, "padding", count) * 2,
        "dilations": _per_axis(node, "dilation", count),
        "group": _per_axis(node, "groups", 1)[0],
    }
    if is_transposed:
        attributes["output_padding"] = _per_axis(node, "output_padding", count)
        pairs = zip(attributes["output_padding"], attributes["strides"])
        require(all(extra < stride for extra, stride in pairs), "ONNX Runtime pads the output by less than a stride")
    op = "ConvTranspose" if is_transposed else "Conv"
    return builder.emit(op, *_tensors(builder, node, "input", "weight", "bias"), **attributes)


@converts("batch_norm", FLOATS)
def _batch_norm(builder: OnnxBuilder, node: Node) -> str:
    tensors = _tensors(builder, node, "input", "weight", "bias", "running_mean", "running_var")
    require(len(tensors) == 5 and not node.args["training"], "ONNX's needs its scale, its shift and fixed statistics")
    return builder.emit("BatchNormalization", *tensors, epsilon=float(node.args["eps"]))


@converts("layer_norm", FLOATS)
def _layer_norm(builder: OnnxBuilder, node: Node) -> str:
    require(node.args["weight"] and node.args["normalized_shape"], "ONNX's needs its scale")
    tensors = _tensors(builder, node, "input", "weight", "bias")
    axis = -len(node.args["normalized_shape"])
    return builder.emit("LayerNormalization", *tensors, axis=axis, epsilon=float(node.args["eps"]))


@converts("max_pool2d avg_pool2d", FLOATS)
def _pool(builder: OnnxBuilder, node: Node) -> str:
    require(len(node.inputs[0].shape) == 4, "ONNX's pools need a batch")
    require(not node.args["ceil_mode"], "ONNX places the last window otherwise")
    require(node.args.get("divisor_override") is None, "ONNX has no divisor")
    size = _per_axis(node, "kernel_size", 2)
    pads = _per_axis(node, "padding", 2) * 2
    attributes = {"kernel_shape": size, "strides": _per_axis(node, "stride", 2) or size, "pads": pads}
    x = builder.tensor(node.inputs[0])
    if family(node) == "max_pool2d":
        return builder.emit("MaxPool", x, dilations=_per_axis(node, "dilation", 2), **attributes)
    return builder.emit("AveragePool", x, count_include_pad=int(node.args["count_include_pad"]), **attributes)


@converts("adaptive_avg_pool2d _adaptive_avg_pool2d", FLOATS)
def _global_pool(builder: OnnxBuilder, node: Node) -> str:
    require(node.results[0].shape[2:] == (1, 1), "ONNX has only the global pool")
    return builder.emit("GlobalAveragePool", builder.tensor(node.inputs[0]))
