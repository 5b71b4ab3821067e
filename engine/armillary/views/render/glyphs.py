"""Datashader's points and lines, with their compiled loops cached on disk.

Datashader generates a loop for each reduction, which Numba cannot cache, and which takes up to a
second to compile in every process. A function of ours that calls the loop can be cached, with the
loop inside it. All uses of Datashader's private names are in this module.
"""

from contextlib import suppress
from functools import cache
from threading import Lock
from types import FunctionType
from typing import Any
from zlib import crc32

import datashader as ds
from datashader.core import LinearAxis
from datashader.core import bypixel as bypixel
from datashader.glyphs import LineAxis0, Point
from datashader.transfer_functions._cpu_utils import masked_clip_2d
from numba.extending import register_jitable

from armillary.kernels.compiler import compiled

_BUILDING = Lock()
_jitable = cache(register_jitable)
_loop: Any = None  # each copy of `_call_loop` has its own


def _call_loop(*arguments: Any) -> None:
    _loop(*arguments)


# These are ordinary functions, which Datashader only omits to cache.
for _kernel in LinearAxis.mapper, LinearAxis.inverse_mapper, masked_clip_2d:
    with suppress(RuntimeError):  # no folder is writable
        _kernel.enable_caching()


class _Cached:
    def _build_extend(self, to_x: Any, to_y: Any, info: Any, append: Any, *rest: Any) -> Any:
        build = super()._build_extend  # type: ignore[misc]
        with _BUILDING:
            # A line hands `append` on. A dispatcher would go as an address, which cannot be cached.
            extend = build(to_x, to_y, info, _jitable(append.py_func), *rest)
            _cache_loop(extend, append.py_func, type(self).__name__)
        return extend


class Points(_Cached, Point):
    """Each row adds to the pixel that it lies in."""


class Polyline(_Cached, LineAxis0):
    """Each row adds to the pixels on the way to the next row."""


@cache
def _cache_loop(extend: Any, append: Any, glyph: str) -> None:
    """Replace the loop inside `extend`. `append` is the generated code of the reduction."""
    code = append.__code__
    called = [getattr(append.__globals__.get(name), "__qualname__", name) for name in code.co_names]
    digest = crc32(repr((ds.__version__, glyph, code.co_code, called)).encode())
    cell = extend.__closure__[extend.__code__.co_freevars.index("extend_cpu")]
    cell.cell_contents.py_func.__qualname__ += f"_{digest:08x}"  # its symbol must be its own
    caller = FunctionType(_call_loop.__code__, globals() | {"_loop": cell.cell_contents})
    cell.cell_contents = compiled(caller, digest)
