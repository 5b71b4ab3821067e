"""How kernels are compiled: without the GIL, so that threads share the work, and cached on disk."""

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


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls."""
    kernel = njit(**_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # no folder is writable: compile in each process instead
        kernel.enable_caching()
    return kernel


def lean(function: Callable[..., Any]) -> Any:
    """Compile an entry point that allocates nothing, and so need not count references to views."""
    name = function.__qualname__
    # Numba names its cache by the function, and would miss an edit to a part in another file.
    function.__qualname__ = f"{name}_{_source_digest():08x}"
    kernel = compiled(function, _nrt=False, no_cfunc_wrapper=True)
    function.__qualname__ = name
    return kernel


def inner(function: Callable[..., Any]) -> Any:
    """Compile a part of a `lean` kernel."""
    return njit(**_OPTIONS, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a part of a `lean` kernel whose vectors must stay in registers."""
    return njit(
        **_OPTIONS, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
    )(function)


def plain_array(array: Any, kind: type) -> Any:
    """Contiguous and writable, since a kernel is compiled again for any other sort of array."""
    return np.require(array, kind, ("C", "W", "E"))


@cache
def _source_digest() -> int:
    return crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class _Notice(event.Listener):
    """Explains the wait, once. Numba tells of a compilation only if its cache has failed."""

    given = False

    def on_start(self, started: Any) -> None:
        module = str(started.data["dispatcher"].__module__)  # generated functions have none
        if not self.given and module.startswith("armillary.kernels."):
            self.given = True
            level = logging.WARNING if progress.is_watched() else logging.INFO
            log.log(level, "Compiling the kernels for this processor. Later runs will skip this.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())
