#!/usr/bin/env python3
"""Times the Python package: `python_package.py ZOO/llama-80`. The model is from tests/corpus/zoo.py."""

import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import depute
import depute.fx
import torch
from torch.fx.passes.infra import partitioner
from torch.fx.passes.operator_support import create_op_support


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=10_000, repeat=5)) * 100


def call_overhead() -> None:
    x = torch.randn(4)
    lowered, array = depute.to_backend(torch.export.export(torch.nn.ReLU(), (x,)), threads=1), x.numpy()
    tensors, arrays = microseconds(lambda: lowered(x)), microseconds(lambda: lowered(array))
    print(f"a whole call of a one-op model: {tensors:.1f} us with tensors, {arrays:.1f} us with arrays")


def region_forming(case: Path) -> None:
    module = torch.export.load(case / "model.pt2").graph_module
    support = create_op_support(lambda _, node: node.op == "call_function" and "silu" not in str(node.target))

    def timed(kind: Any) -> tuple[float, set[frozenset[torch.fx.Node]]]:
        start = time.perf_counter()
        regions = kind(module, support, allows_single_node_partition=True).propose_partitions()
        return time.perf_counter() - start, {frozenset(region.nodes) for region in regions}

    ours, found = timed(depute.fx.CapabilityBasedPartitioner)
    theirs, expected = timed(partitioner.CapabilityBasedPartitioner)
    print(f"{len(module.graph.nodes)} nodes, {len(found)} regions, {'the same' if found == expected else 'OTHERS'}")
    print(f"depute.fx {ours * 1e3:.1f} ms, torch.fx {theirs:.1f} s: {theirs / ours:.0f} times as fast")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    call_overhead()
    region_forming(Path(sys.argv[1]))
