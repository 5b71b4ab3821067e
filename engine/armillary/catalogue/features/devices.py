"""Arrays that live on an accelerator. Options are applied on the host, one block at a time."""

from typing import Any

import numpy as np
from array_api_compat import is_cupy_array


def is_on_device(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return False
    follows_standard = hasattr(array, "__array_namespace__") and hasattr(array, "__dlpack__")
    return follows_standard or is_cupy_array(array)


def to_host(array: Any) -> Any:
    if not is_on_device(array):
        return array
    return array.get() if is_cupy_array(array) else np.from_dlpack(array, device="cpu")


def type_of(array: Any) -> np.dtype[Any]:
    """An array's type as NumPy names it."""
    return array.dtype if isinstance(array.dtype, np.dtype) else to_host(array[:0, ...]).dtype
