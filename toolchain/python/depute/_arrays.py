"""Between torch's tensors and NumPy's arrays. torch is never imported here: without it, there is no tensor."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError

Array = NDArray[Any]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def view_of(value: Any) -> Array:
    """The value as an array, in its own memory if that is the CPU's. bfloat16 becomes its bits, as uint16."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not is_tensor(value):
        raise InputError(f"expected a tensor or an array, not {type(value).__name__}")
    torch = sys.modules["torch"]
    try:
        return (value.view(torch.uint16) if value.dtype is torch.bfloat16 else value).numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"a tensor cannot be read: {error}") from error


def to_array(value: Any) -> Array:
    """A contiguous array. It shares the value's memory if the layout allows."""
    value = view_of(value)
    flags = value.flags
    if flags.c_contiguous and flags.aligned and value.dtype.isnative:
        return value
    return np.array(value, value.dtype.newbyteorder("="), order="C")


def as_pairs(value: Any) -> Any:
    """A view of complex numbers as real ones, along a last dim of two."""
    if is_tensor(value) and value.is_complex():
        return sys.modules["torch"].view_as_real(value.resolve_conj())
    if isinstance(value, np.ndarray | np.generic) and np.iscomplexobj(value):
        return np.asarray(value)[..., None].view(np.real(value).dtype)
    raise InputError(f"expected a complex tensor or array, not {getattr(value, 'dtype', type(value).__name__)}")


def from_pairs(pairs: Array, as_tensor: bool) -> Any:
    """NumPy has no complex numbers of 16-bit parts, so those are widened."""
    if as_tensor:
        return sys.modules["torch"].view_as_complex(to_tensor(pairs))
    dtype = np.result_type(pairs, np.complex64)
    return pairs.astype(np.finfo(dtype).dtype, copy=False).view(dtype)[..., 0]


def to_tensor(array: Any) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(array, np.ndarray):
        return array if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor
