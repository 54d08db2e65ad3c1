import json
import traceback

import depute
import numpy as np
import pytest
import torch
from models import LinearSinLinear, backends_of, close, exported


class Arrays(depute.Backend):
    """Runs a few ops with NumPy."""

    name = "arrays"
    kernels = {"aten.sin.default": np.sin, "aten.linear.default": lambda x, weight, bias: x @ weight.T + bias}

    def supports(self, node):
        if node.op not in self.kernels:
            raise depute.Declined("NumPy does sines and linear layers only")

    def compile(self, region, options):
        steps = [(node.results[0].name, node.op, [value.name for value in node.inputs]) for node in region.nodes]
        names = [[value.name for value in values] for values in (region.inputs, region.outputs)]
        return json.dumps([steps, *names, {name: array.tolist() for name, array in region.weights.items()}]).encode()

    def load(self, blob):
        steps, inputs, outputs, weights = json.loads(blob)

        def run(arrays):
            values = {name: np.float32(weight) for name, weight in weights.items()} | dict(zip(inputs, arrays))
            for name, op, operands in steps:
                values[name] = self.kernels[op](*(values[operand] for operand in operands))
            return [values[name] for name in outputs]

        return run


class Linears(depute.Partitioner):
    def partition(self, nodes, tags):
        for node in nodes:
            if node.source_fn == "torch.nn.Linear":
                tags.claim(node)
            else:
                tags.decline(node, "no linear layer")


class Everything(depute.Partitioner):
    def partition(self, nodes, tags):
        self.offered = [node.op for node in nodes]
        for node in nodes:
            tags.claim(node)


def reasons(program):
    nodes = program.explain().data["nodes"]
    return {node["name"]: [reason["message"] for reason in node["reasons"]] for node in nodes if node["reasons"]}


def test_a_partitioner_gives_reasons_and_never_sees_an_earlier_delegate():
    model, x, greedy = LinearSinLinear(), torch.randn(3, 8), Everything()
    first = depute.to_backend(exported(model, x), Linears(Arrays()))
    assert backends_of(first) == ["arrays", "arrays"] and "no linear layer" in reasons(first)["sin"][0]
    second = depute.to_backend(first, greedy)
    assert greedy.offered == ["aten.sin.default"]
    close(second(x), model(x))


def test_a_group_that_would_close_a_cycle_is_left_and_a_review_can_refuse():
    class Together(depute.Partitioner):
        def partition(self, nodes, tags):
            tags.claim_together(node for node in nodes if node.op == "aten.linear.default")

    class Picky(Everything):
        def review(self, nodes):
            raise depute.Declined(f"{len(nodes)} are too many")

    program = exported(LinearSinLinear(), torch.randn(3, 8))
    assert "cycle" in reasons(depute.to_backend(program, Together()))["linear"][0]
    assert "3 are too many" in reasons(depute.to_backend(program, Picky()))["sin"][0]


def test_a_backend_is_stored_and_loaded(tmp_path):
    model, x = LinearSinLinear(), torch.randn(3, 8)
    depute.to_backend(exported(model, x), "arrays:except_module=b", backends=[Arrays()]).save(tmp_path / "model.dpt")
    close(depute.load(tmp_path / "model.dpt", backends=[Arrays()])(x), model(x))
    with pytest.raises(depute.UnsupportedError, match="arrays"):
        depute.load(tmp_path / "model.dpt")(x)


def test_verify_names_the_wrong_op_and_a_wrong_shape_is_refused():
    backend, x = Arrays(), torch.randn(3, 8)
    backend.kernels = Arrays.kernels | {"aten.sin.default": np.cos}
    lowered = depute.to_backend(exported(LinearSinLinear(), x), backend)
    with pytest.raises(depute.CheckError, match="aten.sin"):
        lowered.verify(x)
    backend.kernels["aten.sin.default"] = lambda x: x[:1]
    with pytest.raises(depute.PluginError, match=r"result 0 is f32\[1, 4\]"):
        lowered(x)


def test_verify_judges_small_results_by_their_size_and_allows_for_cancellation():
    backend, x = Arrays(), torch.randn(4, 300)
    backend.kernels = {"aten.sin.default": np.zeros_like}
    with pytest.raises(depute.CheckError, match="aten.sin"):
        depute.to_backend(exported(torch.sin, x), backend).verify(x * 1e-7)
    depute.to_backend(exported(lambda x: torch.layer_norm(x, [300]).mean(1), x)).verify(x)


@pytest.mark.parametrize("hook", ["partition", "review", "supports", "compile", "load"])
def test_an_exception_arrives_with_its_traceback(hook, capfd):
    def broken(*_):
        return {}["the key"]

    partitioner, x = Linears(Arrays()), torch.randn(3, 8)
    setattr(partitioner if hasattr(partitioner, hook) else partitioner.backend, hook, broken)
    with pytest.raises(depute.PluginError, match="arrays") as caught:
        depute.to_backend(exported(LinearSinLinear(), x), partitioner)(x)
    assert isinstance(caught.value.__cause__, KeyError)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"
    assert "panicked" not in capfd.readouterr().err


def test_a_kernel_runs_a_custom_op():
    @torch.library.custom_op("plugins::scaled", mutates_args=())
    def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by

    scaled.register_fake(lambda x, by: torch.empty_like(x))
    x = torch.randn(4)
    lowered = depute.to_backend(
        exported(lambda x: scaled(x.sin(), 3.0), x), kernels={"plugins::scaled": lambda x, by: x * by}
    )
    close(lowered(x), x.sin() * 3)
