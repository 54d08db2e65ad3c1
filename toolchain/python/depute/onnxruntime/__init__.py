"""The backend "onnxruntime", which turns each region into ONNX and runs it in ONNX Runtime.

It needs `pip install 'depute[onnxruntime]'`, or `onnx` and another build of `onnxruntime`.
"""

from .backend import OnnxRuntime

__all__ = ["OnnxRuntime"]
