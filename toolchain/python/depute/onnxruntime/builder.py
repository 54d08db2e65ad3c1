"""Collects the nodes of an ONNX graph. An ONNX value is its name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .. import Graph, Value

OPSET = 20
IR_VERSION = 9
Size = int | str


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class OnnxBuilder:
    def __init__(self) -> None:
        self.sizes: list[str] = []
        """The sizes that vary and are needed as numbers. Each is an input after the region's own."""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._names: dict[str, str] = {}
        self._weights: dict[str, Value] = {}

    def _new_name(self) -> str:
        # No name of the model's has a slash.
        return f"/{len(self._nodes) + len(self._constants)}"

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        result = self._new_name()
        self._nodes.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def constant(self, values: Any, dtype: str = "int64") -> str:
        name = self._new_name()
        # A number that is too large for a float dtype becomes infinite, as in PyTorch.
        with np.errstate(over="ignore"):
            self._constants.append(numpy_helper.from_array(np.asarray(values).astype(dtype), name))
        return name

    def define(self, value: Value, name: str) -> None:
        self._names[value.name] = name

    def tensor(self, value: Value) -> str:
        if value.is_weight:
            self._weights[value.name] = value
        return self._names.get(value.name, value.name)

    def cast(self, name: str, source: str, target: str) -> str:
        return name if source == target else self.emit("Cast", name, to=element_type(target))

    def operand(self, operand: Value | Size | float, dtype: str) -> str:
        """A tensor, a number or a size that varies, in `dtype`."""
        if isinstance(operand, Value):
            return self.cast(self.tensor(operand), operand.dtype, dtype)
        if isinstance(operand, str):
            return self.cast(self.emit("Squeeze", self.vector([operand])), "int64", dtype)
        return self.constant(operand, dtype)

    def vector(self, sizes: Sequence[Size]) -> str:
        """A shape, or another list of integers of which some may vary."""
        if not any(isinstance(size, str) for size in sizes):
            return self.constant(sizes)
        self.sizes += dict.fromkeys(size for size in sizes if isinstance(size, str) and size not in self.sizes)
        parts = [f"/size {size}" if isinstance(size, str) else self.constant([size]) for size in sizes]
        return self.emit("Concat", *parts, axis=0)

    def finish(self, region: Graph) -> onnx.ModelProto:
        def declared(name: str, value: Value) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, element_type(value.dtype), value.shape)

        inputs = [declared(value.name, value) for value in region.inputs]
        inputs += [helper.make_tensor_value_info(f"/size {size}", onnx.TensorProto.INT64, [1]) for size in self.sizes]
        outputs = [declared(self.emit("Identity", self.tensor(value)), value) for value in region.outputs]
        weights = [numpy_helper.from_array(value.array(), name) for name, value in self._weights.items()]
        graph = helper.make_graph(self._nodes, "region", inputs, outputs, [*self._constants, *weights])
        return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
