"""A partitioner for ExecuTorch, on `depute.fx`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase, create_op_support

from .fx import CapabilityBasedPartitioner

__all__ = ["CapabilityPartitioner"]


class CapabilityPartitioner(Partitioner):
    """Tags the fewest regions of supported nodes for the ExecuTorch backend `backend_id`, control-flow bodies included.

    `keep_whole` lists the ops that `to_edge_transform_and_lower` should not decompose.
    """

    def __init__(
        self,
        backend_id: str,
        supports: OperatorSupportBase | Callable[[Node], bool],
        compile_specs: Sequence[CompileSpec] = (),
        keep_whole: Sequence[torch._ops.OpOverload] = (),
    ) -> None:
        super().__init__()
        self.delegation_spec = DelegationSpec(backend_id, list(compile_specs))
        self.supports, self.keep_whole = supports, list(keep_whole)

    def _is_supported(self, modules: Any, node: Node) -> bool:
        producer = node.args[0] if node.target is operator.getitem and isinstance(node.args[0], Node) else node
        if node.op != "call_function" or producer.target is torch.ops.higher_order.executorch_call_delegate:
            return False
        if isinstance(self.supports, OperatorSupportBase):
            return self.supports.is_node_supported(modules, producer)
        return self.supports(producer)

    def partition(self, exported_program: torch.export.ExportedProgram) -> PartitionResult:
        tags: dict[str, DelegationSpec] = {}
        for module in exported_program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                regions = CapabilityBasedPartitioner(module, create_op_support(self._is_supported), True)
                for region in regions.propose_partitions():
                    tag = f"tag{len(tags)}"
                    tags[tag] = self.delegation_spec
                    for node in region.nodes:
                        node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)

    def ops_to_not_decompose(self, ep: torch.export.ExportedProgram) -> tuple[list[torch._ops.OpOverload], None]:
        return self.keep_whole, None
