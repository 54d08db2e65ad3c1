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


def to_array(value: Any) -> Array:
    """A contiguous array. It shares the value's memory if the layout allows. bfloat16 becomes its bits, as uint16."""
    if not isinstance(value, np.ndarray):
        if is_tensor(value):
            torch = sys.modules["torch"]
            try:
                value = (value.view(torch.uint16) if value.dtype is torch.bfloat16 else value).numpy(force=True)
            except (TypeError, RuntimeError) as error:
                raise InputError(f"a tensor cannot be read: {error}") from error
        elif isinstance(value, np.generic):
            value = np.asarray(value)
        else:
            raise InputError(f"expected a tensor or an array, not {type(value).__name__}")
    flags = value.flags
    if flags.c_contiguous and flags.aligned and value.dtype.isnative:
        return value
    return np.array(value, value.dtype.newbyteorder("="), order="C")


def to_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor
