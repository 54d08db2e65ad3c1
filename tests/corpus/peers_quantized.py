#!/usr/bin/env python3
"""Times the int8 peers beside the built program on quantized.py's real CNNs and encoders. Needs requirements.txt.

    peers_quantized.py prepare CASE...                              leaves int8.onnx and int8.xml
    peers_quantized.py run CASE... [--binary BINARY] [--threads N]  latency of the last call, peers in turns

ExecuTorch runs the case itself, from the model.pte that quantized.py left. ONNX Runtime and OpenVINO each quantize the
same float model in the way that they recommend: statically, but for ONNX Runtime's encoders. So their answers differ,
and `prepare` prints how close each engine, and PyTorch's own answer, comes to the float model's, in dB.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from check import decibels
from peers import ROUNDS, last_input, median_ms
from safetensors.torch import load_file

# Keeps OpenVINO and NNCF from reporting usage.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Feed = dict[str, np.ndarray]
Call = Callable[[], Any]
Row = dict[str, float]


def read_arguments(path: Path) -> list[torch.Tensor]:
    return [tensor for _, tensor in sorted(load_file(path).items())]


def feed(args: list[torch.Tensor]) -> Feed:
    return {f"input_{position}": tensor.numpy() for position, tensor in enumerate(args)}


def quantize_for_onnxruntime(source: Path, target: Path, samples: list[Feed], is_encoder: bool) -> None:
    from onnxruntime import quantization as ort

    folded = source.with_name("folded.onnx")
    ort.quant_pre_process(source, folded, skip_symbolic_shape=True)
    if is_encoder:
        ort.quantize_dynamic(folded, target, op_types_to_quantize=["MatMul"], per_channel=True)
    else:
        remaining = iter(samples)
        reader = SimpleNamespace(get_next=lambda: next(remaining, None))
        ort.quantize_static(folded, target, reader, per_channel=True, activation_type=ort.QuantType.QUInt8)


def quantize_for_openvino(source: Path, target: Path, samples: list[Feed], is_encoder: bool) -> None:
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if is_encoder else None
    model = nncf.quantize(openvino.Core().read_model(source), nncf.Dataset(samples), model_type=kind)
    openvino.save_model(model, target, compress_to_fp16=False)


def load_in_onnxruntime(case: Path, args: list[torch.Tensor], threads: int) -> Call:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return partial(onnxruntime.InferenceSession(case / "int8.onnx", settings).run, None, feed(args))


def load_in_openvino(case: Path, args: list[torch.Tensor], threads: int) -> Call:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_HYPER_THREADING": True}
    request = openvino.Core().compile_model(case / "int8.xml", "CPU", settings).create_infer_request()
    return partial(request.infer, feed(args), share_outputs=True)


def load_in_executorch(case: Path, args: list[torch.Tensor], threads: int) -> Call:
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(threads)
    return partial(Runtime.get().load_program(case / "model.pte").load_method("forward").execute, args)


def load_in_peers(case: Path, threads: int) -> dict[str, Call]:
    args = read_arguments(last_input(case))
    loaders = {"onnxruntime": load_in_onnxruntime, "openvino": load_in_openvino, "executorch": load_in_executorch}
    return {name: load(case, args, threads) for name, load in loaders.items()}


def prepare(case: Path, _options: argparse.Namespace) -> Row:
    from quantized import FLOAT_MODELS

    torch.manual_seed(0)
    module = FLOAT_MODELS[case.name]().module
    *calibration, args = map(read_arguments, sorted(case.glob("input-*.safetensors")))
    samples = [feed(sample) for sample in calibration]
    is_encoder = not args[0].is_floating_point()
    want = module(*args).numpy()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "float.onnx")
        torch.onnx.export(module, tuple(args), source, input_names=list(feed(args)), external_data=False, verbose=False)
        quantize_for_onnxruntime(source, case / "int8.onnx", samples, is_encoder)
        quantize_for_openvino(source, case / "int8.xml", samples, is_encoder)
    answers = {name: torch.as_tensor(call()[0]) for name, call in load_in_peers(case, 1).items()}
    answers["pytorch"] = load_file(case / f"expected-{len(calibration)}.safetensors")["0"]
    return {f"{name}_db": decibels(want, answer.numpy()) for name, answer in answers.items()}


def run(case: Path, options: argparse.Namespace) -> Row:
    calls = load_in_peers(case, options.threads)
    timers: dict[str, Callable[[], float]] = {name: partial(median_ms, call) for name, call in calls.items()}
    with tempfile.TemporaryDirectory() as scratch:
        if options.binary:
            lowered = f"{scratch}/lowered"
            subprocess.check_output([options.binary, "lower", case / "model.pt2", "-o", lowered])
            bench = [options.binary, "bench", lowered, "-i", last_input(case), f"--threads={options.threads}", "--json"]
            timers["ours"] = lambda: json.loads(subprocess.check_output(bench))["median_ms"]
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    row = {f"{name}_ms": min(times[name] for times in rounds) for name in timers}
    if options.binary:
        row["speedup"] = min(row[f"{name}_ms"] for name in calls) / row["ours_ms"]
    return row


def main() -> None:
    jobs = {"prepare": prepare, "run": run}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("cases", nargs="+", type=Path)
    parser.add_argument("--binary")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    for case in options.cases:
        row = jobs[options.job](case, options)
        print(json.dumps({"case": case.name} | {key: round(value, 3) for key, value in row.items()}), flush=True)


if __name__ == "__main__":
    main()
