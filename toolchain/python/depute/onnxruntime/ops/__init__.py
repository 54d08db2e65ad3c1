"""From ATen to ONNX. Importing a module here fills its part of the table."""

from . import layers, movement, pointwise, quantized, reductions
from .table import ALL_DTYPES, convert, require_plain_tensors

__all__ = [
    "ALL_DTYPES",
    "convert",
    "layers",
    "movement",
    "pointwise",
    "quantized",
    "reductions",
    "require_plain_tensors",
]
