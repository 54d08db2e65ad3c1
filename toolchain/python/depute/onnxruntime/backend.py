"""The backend's two halves."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import Backend, Declined, Executable, Graph, Node, Partitioner, QuantizedOp, Region, Sizes, Tags, kit
from .._arrays import Array
from ..plugins import Function

try:
    import onnxruntime

    from .builder import OnnxBuilder
    from .ops import ALL_DTYPES, convert, require_plain_tensors
except ImportError as error:
    raise ImportError(f"{error}; install 'depute[onnxruntime]'") from error

BLOB_VERSION = 0
PROVIDER_SUFFIX = "ExecutionProvider"
# An ONNX model is one protobuf message, which holds at most 2 GiB.
MOST_WEIGHT_BYTES = 1_900_000_000
# It removes a product that another node still reads.
FAULTY_OPTIMIZERS = ["FastGeluFusion"]


class _WithinProtobufLimit(Partitioner):
    max_weight_bytes = MOST_WEIGHT_BYTES

    def partition(self, nodes: Graph, tags: Tags) -> None:
        for node in nodes:
            tags.claim(node)


def _provider(options: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The execution provider's full name, and its own options."""
    own = {name.removeprefix("provider."): value for name, value in options.items() if name.startswith("provider.")}
    if strays := [name for name in options if name != "provider" and not name.startswith("provider.")]:
        raise ValueError(f"there is no option `{strays[0]}`; there are `provider` and `provider.NAME`")
    typed = options.get("provider", "cpu")
    known = onnxruntime.get_all_providers()
    for name in known:
        if typed.lower() in (name.lower(), name.removesuffix(PROVIDER_SUFFIX).lower()):
            return name, own
    raise ValueError(f"there is no provider `{typed}`; there are {_listed(known)}")


def _converts(node: Node) -> bool:
    try:
        convert(OnnxBuilder(), node)
    except Declined:
        return False
    return True


def _multiplies_computed_bytes(op: QuantizedOp) -> bool:
    is_product = any(name in op.op.op for name in ("conv", "linear", "mm", "matmul"))
    return is_product and not op.operands[1].value.is_weight


def _listed(providers: list[str]) -> str:
    return ", ".join(name.removesuffix(PROVIDER_SUFFIX) for name in providers)


class OnnxRuntime(Backend):
    """Its option `provider` names the execution provider, and `provider.NAME` passes an option on to that."""

    name = "onnxruntime"

    def supports(self, node: Node) -> None:
        if _converts(node):
            return
        # A composite op that was declined would go whole to the next backend, so its parts are asked about now.
        require_plain_tensors(node, ALL_DTYPES)
        for part in node.parts():
            convert(OnnxBuilder(), part)

    def own_partitioner(self, options: Mapping[str, str]) -> Partitioner:
        _provider(options)
        return _WithinProtobufLimit(self)

    def run_passes(self, graph: Graph, options: Mapping[str, str]) -> Graph | None:
        # An export may leave the quantizing of its weights to each call.
        is_unfolded = any(".quantize_" in node.op and node.inputs[0].is_weight for node in graph)
        return kit.fold_constants(graph) if is_unfolded else None

    def compile(self, region: Region, options: Mapping[str, str]) -> bytes:
        builder = OnnxBuilder()
        graph = kit.decompose(region.nodes, _converts)
        for node in graph:
            convert(builder, node)
        model = builder.finish(graph)
        provider, provider_options = _provider(options)
        header: dict[str, Any] = {
            "version": BLOB_VERSION,
            "provider": provider,
            "options": provider_options,
            "sizes": builder.sizes,
        }
        header["may_saturate"] = any(map(_multiplies_computed_bytes, region.nodes.quantized_ops()))
        return json.dumps(header).encode() + b"\n" + (model.SerializeToString() if graph.outputs else b"")

    def load(self, blob: bytes) -> Function | Executable:
        line, _, model = blob.partition(b"\n")
        header = json.loads(line)
        if header["version"] > BLOB_VERSION:
            raise ValueError(f"its blob has version {header['version']}; upgrade depute")
        available = onnxruntime.get_available_providers()
        # ONNX Runtime itself would fall back to its CPU with a warning.
        if header["provider"] not in available:
            raise RuntimeError(f"this ONNX Runtime has no {header['provider']}; it has {_listed(available)}")
        # ONNX Runtime refuses a model with no outputs, which is what a region of checks on types comes to.
        return _Model(model, header) if model else lambda inputs: []

    def probe(self) -> str:
        return f"ONNX Runtime {onnxruntime.__version__} with {_listed(onnxruntime.get_available_providers())}"


class _Model(Executable):
    def __init__(self, model: bytes, header: dict[str, Any]) -> None:
        self._model = model
        self._header = header
        self._sessions: dict[tuple[int, int], Any] = {}

    def _session(self, threads: int) -> Any:
        """One serves every set of sizes. A forked child makes its own, since it has none of the parent's threads."""
        key = (os.getpid(), threads)
        if key not in self._sessions:
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = threads
            # Errors come back as exceptions, and need not be printed too.
            settings.log_severity_level = 4
            # Its threads would otherwise spin while another delegate needs the cores.
            settings.add_session_config_entry("session.force_spinning_stop", "1")
            # Without VNNI its int8 products saturate. It avoids that on request, but only for stored weights.
            settings.add_session_config_entry("session.x64quantprecision", "1")
            if self._header["may_saturate"] and self._header["provider"] == "CPUExecutionProvider":
                settings.add_session_config_entry("session.disable_quant_qdq", "1")
            providers = [(self._header["provider"], self._header["options"])]
            session = onnxruntime.InferenceSession(
                self._model, settings, providers=providers, enable_fallback=False, disabled_optimizers=FAULTY_OPTIMIZERS
            )
            if self._header["provider"] not in session.get_providers():
                raise RuntimeError(f"{self._header['provider']} could not be started")
            self._sessions[key] = session
        return self._sessions[key]

    def prepare(self, sizes: Sizes, threads: int) -> Function:
        names = [value.name for value in self._session(threads).get_inputs()]
        values = [np.array([sizes[size]], np.int64) for size in self._header["sizes"]]

        def run(inputs: list[Array]) -> list[Array]:
            return self._session(threads).run(None, dict(zip(names, [*inputs, *values], strict=True)))

        return run
