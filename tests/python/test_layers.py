import copy
import json
import os
import pickle
from pathlib import Path

import depute
import numpy as np
import pytest
import torch
from depute import kit, testing
from layer_backend import Layers
from models import Counter, backends_of, close, command, exported, python
from safetensors.torch import save_file
from torch import nn

QUANTIZED = """
    %q = input : i8[4, 2]
    %w = parameter "w" [1, -2, 3, 4] : i8[2, 2]
    %scales = parameter "scales" [0.5, 0.25] : f32[2]
    %x = quantized_decomposed.dequantize_per_tensor.default(%q, 0.5, 3, -128, 127, i8)
    %weight = quantized_decomposed.dequantize_per_channel.default(%w, %scales, None, 0, -127, 127, i8)
    %product = aten.linear.default(%x, %weight)
    %positive = aten.relu.default(%product)
    %y = quantized_decomposed.quantize_per_tensor.default(%positive, 0.25, -128, -128, 127, i8)
    return (%y)"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.norm(self.a(x)).relu()
        return self.b(x).relu().sin().relu()


@pytest.fixture
def net():
    model, x = Net().eval(), torch.randn(1, 3, 6, 6)
    return model, x, exported(model, x)


def test_patterns_and_passes_hold_under_a_selector(net):
    model, x, program = net
    lowered = depute.to_backend(program, "layers:source_fn=torch.nn.Conv2d", backends=[Layers()])
    taken = [node["name"] for node in lowered.explain().data["nodes"] if node["delegate"]]
    assert taken == ["conv2d", "relu", "conv2d_1", "relu_1"]
    close(lowered(x), model(x))


def test_a_match_is_declined_by_its_weights(net):
    model, x, _ = net
    model.b.weight.data *= 1e4
    lines = testing.describe_partition(exported(model, x), Layers())
    assert "conv2d_1 (aten.conv2d.default): left, declined: its weights are too large" in lines


def test_verify_and_the_kit_find_a_faulty_layer(net):
    _, x, program = net
    with pytest.raises(depute.CheckError, match=r"`conv2d_1`.*test_layers.py:\d+.*together with `relu_1`"):
        depute.to_backend(program, "layers:option=fault=conv2d_1", backends=[Layers()]).verify(x)
    coverage = testing.check(Layers(), extreme_values=True, samples=[program])
    coverage.assert_passed()
    assert coverage.layers == ["conv2d + relu"]
    with pytest.raises(AssertionError, match="`conv2d_1`"):
        testing.check(Layers(), options={"fault": "conv2d_1"}, samples=[program]).assert_passed()


def test_a_run_of_the_kit_that_tested_nothing_fails():
    class Idle(Layers):
        def patterns(self):
            return []

    with pytest.raises(AssertionError, match="nothing was tested"):
        testing.check(Idle()).assert_passed()


def test_a_backends_tolerance_applies(net):
    class Rough(Layers):
        def tolerance(self, options):
            return depute.Tolerance(relative=100.0)

    _, x, program = net
    depute.to_backend(program, "layers:option=fault=conv2d_1", backends=[Rough()]).verify(x)


def test_an_own_partitioner_searches_the_graph_and_reviews_boundaries(net):
    class Wide(depute.Partitioner):
        def partition(self, nodes, tags):
            for match in nodes.matches(depute.Pattern.op("relu", depute.Pattern.op("conv2d"))):
                assert nodes.producer(match[1].inputs[0]) == match[0]
                assert nodes.readers(match[0].results[0]) == (match[1],)
                tags.claim_alone(match)

        def review(self, nodes):
            if nodes.outputs[0].shape[1] < 4:
                raise depute.Declined(f"{nodes.boundary_bytes} bytes for too little")

    class Picky(Layers):
        def own_partitioner(self, options):
            return Wide(self)

    lines = testing.describe_partition(net[2], Picky())
    assert "relu (aten.relu.default): lowered_module_0 (layers)" in lines
    assert "conv2d_1 (aten.conv2d.default): left, region vetoed: 384 bytes for too little" in lines


def test_a_quantized_op_is_shown_whole():
    class Integers(Layers):
        def supports_quantized(self, op):
            self.op = op

    backend = Integers()
    assert "left" not in testing.describe_partition(depute.parse(QUANTIZED), backend)
    x, weight = backend.op.operands
    assert (x.value.name, x.scheme.granularity, *x.scheme.scales, *x.scheme.zero_points) == ("q", "tensor", 0.5, 3)
    assert (weight.scheme.axis, list(weight.scheme.scales), weight.scheme.range) == (0, [0.5, 0.25], (-127, 127))
    assert weight.value.array().tolist() == [[1, -2], [3, 4]]
    assert backend.op.activation.clamp == (0, np.inf) and len(backend.op.nodes) == 5


def test_a_pass_of_ones_own_and_the_kits_plans(net):
    def as_cosine(node):
        if node.op == "aten.sin.default":
            return kit.Call("aten.cos", kit.Call("aten.sub.Tensor", node.args["self"], np.float32(np.pi / 2)))

    class Rewriting(Layers):
        def run_passes(self, graph, options):
            graph = kit.rewrite(kit.fold_batch_norms(kit.remove_identities(kit.fold_constants(graph))), as_cosine)
            self.layouts = kit.assign_layouts(graph, lambda node: "last" if "conv" in node.op else None)
            self.halved = kit.convert_dtype(graph, "float32", "float16")
            return graph

    model, x, program = net
    backend = Rewriting()
    lowered = depute.to_backend(program, backend)
    assert "aten.cos" in str(lowered) and "aten.sin" not in str(lowered)
    close(lowered(x), model(x))
    assert len(backend.layouts.transposed) == 2 and "relu" in {node.name for node in backend.layouts.channels_last}
    assert {node.results[0].dtype for node in backend.halved[:-1]} == {"float16"}
    assert kit.plan_arena([(100, 0, 1), (30, 1, 2), (70, 2, 3)], 64) == kit.Arena([0, 128, 0], 192)


def test_a_replacement_of_another_shape_is_refused(net):
    class Shrinking(Layers):
        def run_passes(self, graph, options):
            return kit.rewrite(graph, lambda node: np.zeros(1, np.float32) if node.name == "sin" else None)

    with pytest.raises(depute.PluginError, match="`sin`.*its replacement does not give"):
        depute.to_backend(net[2], Shrinking())


def test_programs_are_pickled_with_their_backends_and_first_state(net):
    model, x, program = net
    restored = pickle.loads(pickle.dumps(depute.to_backend(program, Layers(), "cpu")))
    assert backends_of(restored) == ["layers", "cpu"]
    close(restored(x), model(x))
    counter = depute.to_backend(exported(Counter(), torch.ones(3)))
    first = counter(torch.ones(3))
    close(copy.deepcopy(counter)(torch.ones(3)), first)


def test_the_command_finds_installed_backends_and_survives_a_broken_one(net, tmp_path, monkeypatch):
    _, x, program = net
    (tmp_path / "vendor-1.dist-info").mkdir()
    (tmp_path / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    entries = "[depute.backends]\nlayers = layer_backend:Layers\nbroken = no_such_module:Backend\n"
    (tmp_path / "vendor-1.dist-info/entry_points.txt").write_text(entries)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parent)]))
    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "net.pt2")
    save_file({"x": x}, "x.safetensors")

    command("lower", "net.pt2", "-o", "net.dpt", "--to", "layers", "--to", "cpu")
    profile = json.loads(command("bench", "net.dpt", "-i", "x.safetensors", "--profile", "--json"))["profile"]
    assert any("self.norm(self.a(x))" in row["name"] for row in profile["sources"])
    usable = {row["name"]: row["usable"] for row in json.loads(command("backends", "--json"))}
    assert usable["layers"] and not usable["broken"]
    refusal = python("-m", "depute", "explain", "net.pt2", "--to", "broken")
    assert refusal.returncode == 1 and "No module named 'no_such_module'" in refusal.stderr
    assert "panicked" not in refusal.stderr


def test_pytest_keeps_partitions_as_snapshots(tmp_path):
    def run(target, *options):
        program = "%x = input : f32[2]  %y = aten.sin.default(%x)  return (%y)"
        call = f"assert_partition(depute.parse({program!r}), {target!r})"
        test = f"import depute\ndef test_it(assert_partition):\n    {call}"
        (tmp_path / "test_vendor.py").write_text(test)
        return python("-m", "pytest", "-p", "no:cacheprovider", tmp_path, *options)

    assert "has no snapshot" in run("cpu").stdout
    assert run("cpu", "--update-partitions").returncode == run("cpu").returncode == 0
    assert "-y (aten.sin.default): lowered_module_0 (cpu)" in run("cpu:except_op=sin").stdout
