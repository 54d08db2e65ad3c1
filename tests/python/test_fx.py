import operator
import random

import pytest
import torch
from depute.fx import CapabilityBasedPartitioner
from models import LinearSinLinear, close, exported
from torch.fx.passes.infra import partitioner
from torch.fx.passes.operator_support import create_op_support


def random_graph(rng):
    graph = torch.fx.Graph()
    values = [graph.placeholder(name) for name in "xy"]
    for _ in range(rng.randint(1, 30)):
        a, b = (rng.choice(values[-rng.choice([3, 30]) :]) for _ in range(2))
        if rng.random() < 0.15:
            pair = graph.call_function(torch.sort, (a,))
            values += [graph.call_function(operator.getitem, (pair, 0)) for _ in range(rng.randint(1, 2))]
        else:
            values.append(graph.call_function(rng.choice([torch.add, torch.mul]), (a, b)))
    graph.output([value for value in values if not value.users])
    return torch.fx.GraphModule({}, graph)


def regions(kind, module, supported, **options):
    found = kind(module, create_op_support(lambda _, node: node.name in supported), **options).propose_partitions()
    return sorted(sorted(node.name for node in region.nodes) for region in found)


def test_it_finds_the_regions_that_torch_finds():
    for seed in range(500):
        rng = random.Random(seed)
        module, share = random_graph(rng), rng.choice([0.5, 0.7, 0.9])
        supported = {node.name for node in module.graph.nodes if node.op == "call_function" and rng.random() < share}
        options = {"allows_single_node_partition": seed % 2 == 0, "non_compute_ops": ["torch.mul"] * (seed % 3 == 0)}
        expected = regions(partitioner.CapabilityBasedPartitioner, module, supported, **options)
        assert regions(CapabilityBasedPartitioner, module, supported, **options) == expected, seed


def test_the_fused_module_gives_the_same_numbers():
    for seed in range(30):
        rng, inputs = random.Random(seed), torch.rand(2, 5) / 4
        module = random_graph(rng)
        supported = {node for node in module.graph.nodes if node.op == "call_function" and rng.random() < 0.7}
        expected, support = module(*inputs), create_op_support(lambda _, node: node in supported)
        fused = CapabilityBasedPartitioner(module, support, True).partition_and_fuse()
        fused.recompile()
        close(fused(*inputs), expected)


@pytest.mark.filterwarnings("ignore")
def test_executorch_runs_what_our_partitioner_tagged():
    import executorch.backends.xnnpack.xnnpack_preprocess  # noqa: F401
    from depute.executorch import CapabilityPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    model, x = LinearSinLinear().eval(), torch.randn(3, 8)
    linears = CapabilityPartitioner(
        "XnnpackBackend", lambda node: "linear" in str(node.target), keep_whole=[torch.ops.aten.linear.default]
    )
    program = to_edge_transform_and_lower(exported(model, x), partitioner=[linears]).to_executorch()
    assert [delegate.id for delegate in program.executorch_program.execution_plan[0].delegates] == [
        "XnnpackBackend"
    ] * 2
    close(Runtime.get().load_program(program.buffer).load_method("forward").execute([x])[0], model(x))
