#!/usr/bin/env python3
"""Measures how far a correct integer engine lands from PyTorch's answers: `tolerance.py CASE...`.

PyTorch computes a quantized model in floats. An integer engine differs in the last bit, so now and then a value rounds
the other way, and each layer spreads that. A case whose activations are rounded therefore gets tolerance.json:

    least_db     for each output, the worst score below less MARGIN_DB, and at most CEILING_DB
    measured_db  the worst signal-to-noise ratio in any call of two engines: `simulated`, which is IntegerEngine, and
                 `executorch` with XNNPACK, which also leaves model.pte

Other cases, such as weight-only ones, get no file and are held to check.py's rule for floats.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (registers the ops, as does the next line)
import torchao.quantization  # noqa: F401
from check import decibels
from safetensors.torch import load_file
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves

MARGIN_DB = 3.0
# Leaves room for a few values to round the other way even if none did in the measured runs.
CEILING_DB = 45.0
# Stands for no error, since JSON has no infinity.
EXACT_DB = 200.0
SIMULATIONS = 4

aten = torch.ops.aten
decomposed = torch.ops.quantized_decomposed
ROUNDING = {decomposed.quantize_per_tensor, torch.ops.torchao.quantize_affine, aten.round}
LAYERS = {aten.conv1d, aten.conv2d, aten.conv_transpose2d, aten.convolution, aten.linear}
PRODUCTS = LAYERS | {aten.addmm, aten.mm, aten._int_mm}

# The inputs, or the outputs, of each call.
Calls = list[list[torch.Tensor]]
Scores = dict[str, float]


def family(node: Node) -> object:
    return getattr(node.target, "overloadpacket", None)


class IntegerEngine(torch.fx.Interpreter):
    """Takes an integer engine's two liberties: sums round differently, and a static layer's bias is an int32."""

    def run_node(self, node: Node) -> Any:
        if family(node) not in ROUNDING | LAYERS:
            return super().run_node(node)
        args, keywords = self.fetch_args_kwargs_from_env(node)
        args = list(args)
        if family(node) in ROUNDING:
            args[0] = self.perturb(args[0])
        elif node.args[0].target is decomposed.dequantize_per_tensor.default and args[2:] and args[2] is not None:
            step = self.scale_of(node.args[0]) * self.scale_of(node.args[1])
            args[2] = torch.round(args[2] / step) * step
        return node.target(*args, **keywords)

    @staticmethod
    def perturb(values: torch.Tensor) -> torch.Tensor:
        """By a millionth in f32, and in a 16-bit type by the typical error of one rounding to it."""
        spread = max(1e-6, torch.finfo(values.dtype).eps / 4)
        return (values * (1 + spread * torch.randn_like(values, dtype=torch.float32))).to(values.dtype)

    def scale_of(self, dequantize: Node) -> float | torch.Tensor:
        scale = dequantize.args[1]
        return self.fetch_attr(scale.target) if isinstance(scale, Node) else scale


def read_calls(case: Path, program: ExportedProgram) -> Calls:
    count = len(list(case.glob("input-*")))
    files = [load_file(case / f"input-{index}.safetensors") for index in range(count)]
    return [[tensors.get(name) for name in program.graph_signature.user_inputs] for tensors in files]


def simulate(module: torch.fx.GraphModule, calls: Calls) -> Calls:
    """The module's state is put back afterwards."""
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    engine = IntegerEngine(module)
    with torch.no_grad():
        outputs = [tree_leaves(engine.run(*args, enable_io_processing=False)) for args in calls]
        for buffer, saved in state:
            buffer.copy_(saved)
    return outputs


def run_in_executorch(case: Path, program: ExportedProgram, calls: Calls) -> Calls:
    if any(family(node) is decomposed.quantize_per_channel for node in program.graph.nodes):
        raise NotImplementedError("its quantize_per_channel aborts the process on f32 scales")

    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.runtime import Runtime

    import executorch.kernels.quantized  # noqa: F401  # isort: skip

    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    lowered = edge.to_executorch(ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True))
    (case / "model.pte").write_bytes(lowered.buffer)
    method = Runtime.get().load_program(case / "model.pte").load_method("forward")
    return [[output.clone() for output in method.execute(args)] for args in calls]


def worst_scores(case: Path, runs: list[Calls]) -> Scores:
    """For each output, the lowest ratio in any call of any run."""
    scores: Scores = {}
    for run in runs:
        for index, outputs in enumerate(run):
            for name, want in load_file(case / f"expected-{index}.safetensors").items():
                score = decibels(want.double().numpy(), outputs[int(name)].double().numpy())
                scores[name] = round(min(score, scores.get(name, EXACT_DB)), 1)
    return scores


def xnnpack_computes_something_else(program: ExportedProgram) -> bool:
    """It chooses a scale for each row where the model has one for the tensor, can be wrong on uint8 activations, and
    ignores the zero points of torchao's weights."""
    names = program.graph_signature.inputs_to_parameters
    for node in program.graph.nodes:
        if family(node) is decomposed.choose_qparams or torch.uint8 in node.args:
            return True
        if family(node) is torch.ops.torchao.dequantize_affine:
            zero_points = names.get(getattr(node.args[3], "name", None))
            if zero_points and program.state_dict[zero_points].any():
                return True
    return False


def write_tolerance(case: Path) -> dict[str, Any] | None:
    program = torch.export.load(case / "model.pt2")
    families = {family(node) for node in program.graph.nodes}
    if not families & ROUNDING or not families & PRODUCTS:
        return None
    calls = read_calls(case, program)
    module = program.module()
    torch.manual_seed(0)
    measured = {"simulated": worst_scores(case, [simulate(module, calls) for _ in range(SIMULATIONS)])}
    engines = ["simulated"] if xnnpack_computes_something_else(program) else ["simulated", "executorch"]
    try:
        measured["executorch"] = worst_scores(case, [run_in_executorch(case, program, calls)])
    except Exception as error:
        (case / "model.pte").unlink(missing_ok=True)
        print(f"{case.name}: not in ExecuTorch: {' '.join(str(error).split())[:160]}", file=sys.stderr)

    least = {}
    for name in measured["simulated"]:
        worst = min(measured[engine][name] for engine in engines if engine in measured)
        least[name] = round(min(worst - MARGIN_DB, CEILING_DB), 1)
    tolerance = {"least_db": least, "measured_db": measured}
    (case / "tolerance.json").write_text(json.dumps(tolerance) + "\n")
    return tolerance


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        print(f"{folder.name}: {write_tolerance(folder)}", flush=True)
