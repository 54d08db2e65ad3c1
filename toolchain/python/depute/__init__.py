"""Backend delegation and partitioning for models that PyTorch exported.

    lowered = depute.to_backend(torch.export.export(model, example), "cpu")
    lowered(*example)

Loading and running an artifact needs NumPy alone.
"""

from .errors import (
    CheckError,
    DeputeError,
    FormatError,
    InputError,
    PluginError,
    RunError,
    UnsupportedError,
    UsageError,
)
from .lowering import load, split_module, to_backend
from .plugins import Backend, Declined, Node, Partitioner, Region, Tags, Value
from .program import Explanation, Program
from .session import Session

__all__ = [
    "Backend",
    "CheckError",
    "Declined",
    "DeputeError",
    "Explanation",
    "FormatError",
    "InputError",
    "Node",
    "Partitioner",
    "PluginError",
    "Program",
    "Region",
    "RunError",
    "Session",
    "Tags",
    "UnsupportedError",
    "UsageError",
    "Value",
    "load",
    "split_module",
    "to_backend",
]
