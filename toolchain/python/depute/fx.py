"""A replacement for torch.fx's `CapabilityBasedPartitioner` that takes linear time."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import _get_qualified_name
from torch.fx.passes.infra import partitioner
from torch.fx.passes.infra.partitioner import Partition
from torch.fx.passes.operator_support import OperatorSupportBase

from . import _native

__all__ = ["CapabilityBasedPartitioner", "Partition"]


class CapabilityBasedPartitioner(partitioner.CapabilityBasedPartitioner):
    """It finds the same regions, the last one first. With `skip_horizontal_fusion` it runs torch's own algorithm."""

    def __init__(
        self,
        graph_module: GraphModule,
        operator_support: OperatorSupportBase,
        allows_single_node_partition: bool = False,
        non_compute_ops: Sequence[str] | None = None,
        allowed_single_node_partition_ops: Sequence[str] | None = None,
        skip_horizontal_fusion: bool = False,
    ) -> None:
        # torch's constructor is not called, since it takes quadratic time.
        self.graph_module, self.operator_support = graph_module, operator_support
        self.allows_single_node_partition = allows_single_node_partition
        self.non_compute_ops = non_compute_ops or []
        self.allowed_single_node_partition_ops = allowed_single_node_partition_ops or []
        self.skip_horizontal_fusion = skip_horizontal_fusion

    @cached_property
    def dependency_viewer(self) -> Any:
        return partitioner._DependencyViewer(self.graph_module)

    def propose_partitions(self) -> list[Partition]:
        if self.skip_horizontal_fusion:
            return super().propose_partitions()
        nodes, modules = list(self.graph_module.graph.nodes), dict(self.graph_module.named_modules())
        position = {node: at for at, node in enumerate(nodes)}
        supported = [bool(self.operator_support.is_node_supported(modules, node)) for node in reversed(nodes)][::-1]
        links = [(position[source], at) for at, node in enumerate(nodes) for source in node.all_input_nodes]
        level = {node: own for node, own, is_in in zip(nodes, _native.levels(supported, links), supported) if is_in}
        for node in nodes:
            if all(user.op == "call_function" and user.target is operator.getitem for user in node.users):
                for user in node.users:
                    level.pop(user, None)
                    level.update({user: level[node]} if node in level else {})
        partitions = {own: Partition(id=own) for own in sorted(set(level.values()))}
        for node in nodes:
            if node in level:
                partitions[level[node]].add_node(node, len(nodes) - 1 - position[node])
        return [
            own for own in partitions.values() if self.allows_single_node_partition or self._computes(own.nodes) > 1
        ]

    def _computes(self, nodes: dict[Node, int | None]) -> int:
        idle = {"torch.ops.aten.view", "_operator.getitem", *self.non_compute_ops}
        names = [
            _get_qualified_name(node.target) for node in nodes if node.op == "call_function" and callable(node.target)
        ]
        return sum((name not in idle) + (name in self.allowed_single_node_partition_ops) for name in names)
