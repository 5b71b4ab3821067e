"""Checks for a GPU, and moves blocks and arrays to it and back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from threading import Semaphore
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks

KEPT_SHARE = 0.5  # of free device memory; the rest is for the kernels' tiles
LONG_BLOCK_VALUES = 2**26
# Two threads keep a device busy while Python prepares; more would only take its memory.
_turns = Semaphore(2)


def is_on_device(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return False
    follows_standard = hasattr(array, "__array_namespace__") and hasattr(array, "__dlpack__")
    return follows_standard or is_cupy_array(array)


def to_host(array: Any) -> Any:
    if not is_on_device(array):
        return array
    return array.get() if is_cupy_array(array) else np.from_dlpack(array, device="cpu")


class HostView:
    """A (row, column) device array that is indexed like a NumPy one, and copies only that part."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape = array, array.shape

    def __getitem__(self, key: Any) -> Any:
        rows, *columns = key if isinstance(key, tuple) else (key, ...)
        if isinstance(rows, slice):
            return to_host(self.array[slice(*rows.indices(self.shape[0])), *columns])
        xp = array_namespace(self.array)
        positions = xp.asarray(rows, device=device(self.array))
        return to_host(xp.take(self.array, positions, axis=0))[:, *columns]


@contextmanager
def turn_on_device(array: Any) -> Iterator[None]:
    """Wait for a turn on the array's device, if it is on one. Turns must not be nested."""
    with (
        _turns if is_on_device(array) else nullcontext(),
        array.device if is_cupy_array(array) else nullcontext(),
    ):
        yield


def type_of(array: Any) -> np.dtype[Any]:
    """An array's type as NumPy names it."""
    return array.dtype if isinstance(array.dtype, np.dtype) else to_host(array[:0, ...]).dtype


def require_local_gpu() -> None:
    """Check for a GPU without opening it: on many clusters, only one process may do that."""
    _ask_cuda("getDeviceCount")


def require_gpu() -> int:
    """Check for GPUs where the passes will run, and say how many bytes of blocks they can keep."""
    if not (client := progress.current_client()):
        return int(KEPT_SHARE * _free_bytes())
    # A task waits for a queued worker, where `run` would find none.
    client.submit(int, pure=False).result()
    answers = client.run(_free_bytes, on_error="return").values()
    if faults := [answer for answer in answers if isinstance(answer, ArmillaryError)]:
        raise ArmillaryError(
            f"{len(faults)} of {len(answers)} workers cannot use a GPU, and each needs its own. "
            f"{faults[0]}"
        )
    # Blocks are shared out evenly, so the fullest device sets the limit. Lost workers are ignored.
    free = [answer for answer in answers if isinstance(answer, int)]
    return int(KEPT_SHARE * min(free, default=0) * len(free))


def in_long_blocks(blocks: Blocks[Block], n_features: int) -> Blocks[Block]:
    """The same rows on the GPU, in longer blocks, because short ones would leave it idle."""
    count = max(LONG_BLOCK_VALUES // (max(blocks.sizes) * n_features), 1)
    return blocks.joined(Block.concatenate, count).map(on_device)


def on_device(block: Block) -> Block:
    return block.converted(_cupy().asarray)


def on_host(block: Block) -> Block:
    return block.converted(to_host)


def _cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError:
        raise ArmillaryError(
            "--gpu needs CuPy, which is not installed. Install 'armillary[cuda12]' or "
            "'armillary[cuda13]', or run without it."
        ) from None


def _free_bytes() -> int:
    return int(_ask_cuda("memGetInfo")[0])


def _ask_cuda(question: str) -> Any:
    runtime = _cupy().cuda.runtime
    try:
        return getattr(runtime, question)()
    except RuntimeError as error:
        raise ArmillaryError(
            f"--gpu found no usable device ({error}). Ask for no more workers than "
            "there are GPUs, or run without it."
        ) from None
