"""All that the fused kernels ask of CUDA. Without a device, the tests put plain Python here."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy as xp
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic
from numba.cuda.libdevice import erfcxf as erfcx
from numba.cuda.libdevice import fast_expf as exp

__all__ = ["cuda", "erfcx", "exp", "inline", "kernel", "launch", "load_four", "store_four", "xp"]

_FOUR = ir.VectorType(ir.FloatType(), 4)

# A few rows cannot fill a device, and that is no fault of the user's.
warnings.filterwarnings("ignore", message=r".*Grid size \d+ will likely result in GPU under")


def kernel(function: Callable[..., None]) -> Any:
    compiled = cuda.jit(function, fastmath=True)
    with suppress(RuntimeError):  # no folder is writable: compile in each process instead
        compiled.enable_caching()
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """A part of a kernel. Its constant arguments fold, so that its arrays stay in registers."""
    return cuda.jit(function, device=True, forceinline=True, fastmath=True)


def launch(compiled: Any, n_threads: int, together: int, *arguments: Any) -> None:
    compiled[-(-n_threads // together), together](*arguments)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _FOUR.as_pointer())


@intrinsic
def load_four(_: Any, flat: Any, index: Any) -> Any:
    """Four floats in one instruction: single loads would starve the arithmetic."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        four = builder.load(_address(context, builder, flat, *values), align=16)
        floats = [builder.extract_element(four, ir.IntType(32)(place)) for place in range(4)]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(types.float32, 4)(flat, types.int64), generate


@intrinsic
def store_four(_: Any, flat: Any, index: Any, floats: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        four = ir.Constant(_FOUR, ir.Undefined)
        for place in range(4):
            one = builder.extract_value(values[2], place)
            four = builder.insert_element(four, one, ir.IntType(32)(place))
        builder.store(four, _address(context, builder, flat, *values[:2]), align=16)

    return types.void(flat, types.int64, types.UniTuple(types.float32, 4)), generate
