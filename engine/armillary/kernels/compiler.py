"""Decorators that compile kernels with numba, release the GIL, and cache the code on disk."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numba import njit
from numba.core import event

from armillary import progress

log = logging.getLogger(__name__)

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def compiled(function: Callable[..., Any], source_digest: int = 0, **options: Any) -> Any:
    """Compile a function that Python calls, and cache it under a name for this kind of processor.

    Numba numbers a function's cache files without a lock. Two unlike processors that shared a name
    could take the same number, and one would then load the other's machine code.
    """
    kernel = njit(**_OPTIONS, **options)(function)
    name, processor = function.__qualname__, kernel.targetctx.codegen().magic_tuple()
    function.__qualname__ = f"{name}_{crc32(repr(processor).encode(), source_digest):08x}"
    with suppress(RuntimeError):  # no folder is writable: compile in each process instead
        kernel.enable_caching()
    kernel.cache_name, function.__qualname__ = function.__qualname__, name
    return kernel


def awaits_caching(kernel: Any) -> bool:
    """Whether a `compiled` kernel has a folder for its cache, but is not in it yet."""
    folder = kernel.stats.cache_path
    return folder is not None and not any(Path(folder).glob(f"*{kernel.cache_name}*.nbi"))


def lean(function: Callable[..., Any]) -> Any:
    """Compile an entry point that allocates nothing, and so need not count references to views."""
    # Numba's cache would miss an edit to a part of the kernel that lies in another file.
    return compiled(function, _source_digest(), _nrt=False, no_cfunc_wrapper=True)


def inner(function: Callable[..., Any]) -> Any:
    """Compile a part of a `lean` kernel."""
    return njit(**_OPTIONS, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a part of a `lean` kernel whose vectors must stay in registers."""
    return njit(
        **_OPTIONS, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
    )(function)


def plain_array(array: Any, kind: type) -> Any:
    """A contiguous, writable array. Numba would compile a kernel again for any other kind."""
    return np.require(array, kind, ("C", "W", "E"))


@cache
def _source_digest() -> int:
    return crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class _CompilationNotice(event.Listener):
    """Tells the user once that kernels are compiling. Numba sends no event for a cached one."""

    given = False

    def on_start(self, started: Any) -> None:
        module = str(started.data["dispatcher"].__module__)  # generated functions have none
        if not self.given and module.startswith("armillary.kernels."):
            self.given = True
            level = logging.WARNING if progress.is_watched() else logging.INFO
            log.log(level, "Compiling the kernels for this processor. Later runs will skip this.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
