"""Tensors on a GPU, which cross by DLPack. torch is never imported here."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from ._arrays import is_tensor, to_array, to_tensor
from .errors import InputError
from .plugins import _filled

DLPACK_CUDA = 2
LEGACY_DEFAULT_STREAM = 1


def gpu_of(value: Any) -> int | None:
    """The index of the GPU that a value is on."""
    if is_tensor(value):
        return value.device.index if value.is_cuda else None
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, None)
    return index if kind == DLPACK_CUDA else None


def first_on_gpu(values: Iterable[Any]) -> Any:
    return next((value for value in values if gpu_of(value) is not None), None)


def stream_of(value: Any) -> int:
    """torch's current stream. Other frameworks order their work against the default one when they are asked to."""
    own = sys.modules["torch"].cuda.current_stream(value.device).cuda_stream if is_tensor(value) else 0
    return own or LEGACY_DEFAULT_STREAM


def lent(value: Any, stream: int) -> Any:
    """A DLPack capsule, or an array if the value is on the host."""
    if gpu_of(value) is None:
        return to_array(value)
    if is_tensor(value):
        return sys.modules["torch"].utils.dlpack.to_dlpack(value.detach().resolve_neg().contiguous())
    return value.__dlpack__(stream=stream)


def check_writable(position: int, operands: list[Any]) -> None:
    target, others = operands[position], operands[:position] + operands[position + 1 :]
    if not is_tensor(target):
        raise InputError(f"the model writes to input {position}, so on a GPU it must be torch's")
    memory = target.untyped_storage().data_ptr()
    if any(step == 0 and size > 1 for step, size in zip(target.stride(), target.shape)):
        raise InputError(f"the model writes to input {position}, which repeats its elements")
    if any(is_tensor(other) and other.untyped_storage().data_ptr() == memory for other in others):
        raise InputError(f"the model writes to input {position}, which shares memory with another input")


class GpuKernel:
    """A kernel whose function takes and gives torch's tensors on the GPU. It must not write to its inputs."""

    is_for_gpu = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, args: dict[str, Any]) -> Callable[[list[Any], list[Any]], None]:
        def run(inputs: list[Any], outputs: list[Any]) -> None:
            tensors, (output,) = [to_tensor(own) for own in inputs], [to_tensor(own) for own in outputs]
            output.copy_(self.function(**{name: _filled(arg, tensors) for name, arg in args.items()}))
            sys.modules["torch"].cuda.current_stream(output.device).synchronize()

        return run
