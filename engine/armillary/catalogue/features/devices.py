"""Arrays that live on an accelerator. Options are applied on the host, one block at a time."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array

from armillary.catalogue.block import Block


def is_on_device(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return False
    follows_standard = hasattr(array, "__array_namespace__") and hasattr(array, "__dlpack__")
    return follows_standard or is_cupy_array(array)


def to_host(array: Any) -> Any:
    if not is_on_device(array):
        return array
    return array.get() if is_cupy_array(array) else np.from_dlpack(array, device="cpu")


def returned(block: Block, origins: Iterable[Any]) -> Block:
    """A host block, on the device of the arrays that it was made from, if they have one."""
    like = next(filter(is_on_device, origins), None)
    if like is None:
        return block
    return block.converted(partial(array_namespace(like).asarray, device=device(like)))


def type_of(array: Any) -> np.dtype[Any]:
    """An array's type as NumPy names it."""
    return array.dtype if isinstance(array.dtype, np.dtype) else to_host(array[:0, ...]).dtype
