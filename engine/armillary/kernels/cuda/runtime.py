"""All that the fused kernels ask of CUDA. Without a device, the tests put plain Python here.

CuPy's compiler lacks local arrays and a few instructions. They are added as it defines its own.
"""

import warnings
from threading import Lock
from typing import Any

import cupy as xp
from cupyx import jit
from cupyx.jit._cuda_types import ArrayBase, Ptr, Scalar, void
from cupyx.jit._internal_types import BuiltinFunc, Data

__all__ = ["jit", "xp"]

_FLOAT, _INT = Scalar(xp.float32), Scalar(xp.int32)
_launching = Lock()

warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental", FutureWarning)


class _Instruction(BuiltinFunc):
    def __init__(self, template: str, result: Any = _FLOAT) -> None:
        self._template, self._result = template, result

    def call(self, env: Any, *arguments: Any) -> Any:
        codes = (Data.init(argument, env).code for argument in arguments)
        return Data(self._template.format(*codes), self._result)


class _Registers(ArrayBase):
    def __init__(self, n_layers: int, width: int) -> None:
        super().__init__(Ptr(_FLOAT), 1)
        self._shape = f"[{n_layers}][{width}]"

    def __str__(self) -> str:
        return f"float{self._shape}"

    def declvar(self, name: str, value: Any) -> str:
        alignment = "" if value is None else "__align__(16) "  # a parameter takes none
        return f"{alignment}float {name}{self._shape}"


class _Declaration(BuiltinFunc):
    def call_const(self, env: Any, n_layers: int, width: int) -> Any:
        return Data("", _Registers(n_layers, width))


# A thread's own (layer, feature) floats. They stay in registers if every loop over them unrolls.
registers: Any = _Declaration()
# Four floats between a layer and an array at once: single loads would starve the arithmetic.
load_four: Any = _Instruction("*(float4*)&{0}[{1}] = __ldg((const float4*)&{2}[{3}])", void)
store_four: Any = _Instruction("*(float4*)&{2}[{3}] = *(float4*)&{0}[{1}]", void)
lowest_bit: Any = _Instruction("(__ffsll({}) - 1)", _INT)
erfcx: Any = _Instruction("erfcxf({})")
exp: Any = _Instruction("__expf({})")
log: Any = _Instruction("__logf({})")
quotient: Any = _Instruction("__fdividef({}, {})")


def launch(kernel: Any, n_threads: int, together: int, *arguments: Any) -> None:
    """Start a kernel. Its first launch compiles it, which CuPy does not guard against threads."""
    with _launching:
        kernel[-(-n_threads // together), together](*arguments)
