"""Ops that move, pick or make elements. Every size is known to depute, so none is computed in ONNX."""

from ... import Node, Value
from ..builder import OnnxBuilder
from .table import ALL_DTYPES, NUMBERS, NUMBERS_AND_BOOL, converts, family, require

END = 2**63 - 1


def _input(builder: OnnxBuilder, node: Node) -> str:
    return builder.tensor(node.inputs[0])


def _rank(node: Node) -> int:
    require(node.inputs[0].shape, "ONNX has no dim 0 in a 0-dim tensor")
    return len(node.inputs[0].shape)


@converts("view.default reshape flatten.using_ints unflatten squeeze unsqueeze _unsafe_view", ALL_DTYPES)
def _reshape(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("Reshape", _input(builder, node), builder.vector(node.results[0].shape), allowzero=1)


@converts("permute", ALL_DTYPES)
def _permute(builder: OnnxBuilder, node: Node) -> str:
    rank = _rank(node)
    return builder.emit("Transpose", _input(builder, node), perm=[dim % rank for dim in node.args["dims"]])


@converts("expand", ALL_DTYPES)
def _expand(builder: OnnxBuilder, node: Node) -> str:
    return builder.emit("Expand", _input(builder, node), builder.vector(node.results[0].shape))


@converts("slice.Tensor", ALL_DTYPES)
def _slice(builder: OnnxBuilder, node: Node) -> str:
    args = node.args
    bounds = [args["start"] or 0, END if args["end"] is None else args["end"], args["dim"], args["step"]]
    require(not any(isinstance(bound, Value) for bound in bounds), "its bounds depend on data")
    return builder.emit("Slice", _input(builder, node), *(builder.vector([bound]) for bound in bounds))


@converts("cat", ALL_DTYPES)
def _cat(builder: OnnxBuilder, node: Node) -> str:
    parts = [builder.operand(part, node.results[0].dtype) for part in node.args["tensors"]]
    return builder.emit("Concat", *parts, axis=node.args["dim"])


@converts("index_select gather", ALL_DTYPES)
def _gather(builder: OnnxBuilder, node: Node) -> str:
    index = builder.operand(node.args["index"], "int64")
    axis = node.args["dim"] % _rank(node)
    require(node.args["index"].shape, "ONNX drops the dim that a 0-dim index picks from")
    # ONNX counts a negative index from the end, where PyTorch refuses it. One that is too large is refused by both.
    index = builder.emit("Where", builder.emit("Less", index, builder.constant(0)), builder.constant(END), index)
    op = "Gather" if family(node) == "index_select" else "GatherElements"
    return builder.emit(op, _input(builder, node), index, axis=axis)


@converts("constant_pad_nd", NUMBERS)
def _pad(builder: OnnxBuilder, node: Node) -> str:
    pads = list(node.args["pad"])
    require(all(isinstance(pad, int) and pad >= 0 for pad in pads), "its padding varies or crops")
    pads += [0] * (2 * _rank(node) - len(pads))
    befores, afters = pads[-2::-2], pads[::-2]
    value = builder.operand(node.args["value"], node.results[0].dtype)
    return builder.emit("Pad", _input(builder, node), builder.constant(befores + afters), value)


@converts("scalar_tensor", NUMBERS_AND_BOOL)
def _scalar(builder: OnnxBuilder, node: Node) -> str:
    return builder.operand(node.args["s"], node.results[0].dtype)


@converts("arange.start_step", frozenset({"int64", "int32"}))
def _arange(builder: OnnxBuilder, node: Node) -> str:
    bounds = [node.args[name] for name in ("start", "end", "step")]
    require(not any(isinstance(bound, float) for bound in bounds), "it counts in floats")
    return builder.emit("Range", *(builder.operand(bound, node.results[0].dtype) for bound in bounds))
