"""Backend delegation and partitioning for models that PyTorch exported.

    lowered = depute.to_backend(torch.export.export(model, example), "cpu")
    lowered(*example)

Loading and running an artifact needs NumPy alone.
"""

from .errors import (
    CacheFullError,
    CheckError,
    DeputeError,
    FormatError,
    InputError,
    PluginError,
    RunError,
    UnsupportedError,
    UsageError,
)
from .generation import generate
from .graph import Graph, Pattern
from .libraries import Library
from .lowering import load, parse, split_module, to_backend
from .nodes import Activation, Choice, FusedLayer, Node, Operand, QuantizedOp, Scheme, Value
from .plugins import Backend, Declined, Executable, Partitioner, ProposedRegion, Region, Sizes, Tags, Tolerance
from .program import Explanation, Program
from .session import Session

__all__ = [
    "Activation",
    "Backend",
    "CacheFullError",
    "CheckError",
    "Choice",
    "Declined",
    "DeputeError",
    "Executable",
    "Explanation",
    "FormatError",
    "FusedLayer",
    "Graph",
    "InputError",
    "Library",
    "Node",
    "Operand",
    "Partitioner",
    "Pattern",
    "PluginError",
    "Program",
    "ProposedRegion",
    "QuantizedOp",
    "Region",
    "RunError",
    "Scheme",
    "Session",
    "Sizes",
    "Tags",
    "Tolerance",
    "UnsupportedError",
    "UsageError",
    "Value",
    "generate",
    "load",
    "parse",
    "split_module",
    "to_backend",
]
