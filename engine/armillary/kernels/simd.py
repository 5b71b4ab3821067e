"""SIMD vectors for numba: their arithmetic, and their passage to and from arrays.

A value is one float32 vector of `LANES` rows, or an *octet*: eight such vectors, one per node.
Where the lanes run over nodes instead, four vectors make a *quartet*.
Scalars, vectors and octets broadcast against each other, so a kernel reads like its formula while
its operands stay in registers. LLVM lowers the vectors to whatever the processor has.
"""

import ctypes
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from toolz import partition

Lanes: TypeAlias = Any  # inside compiled code, a `LanesType`

CPU_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
LANES = 16 if "+avx512f" in CPU_FEATURES else 8
OCTET, QUARTET = 8, 4

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_TRUTHS = ir.VectorType(ir.IntType(1), LANES)
_FUSED = ("contract",)  # a multiply and an add may fuse; NaN and infinity keep their meaning


def aligned_zeros(shape: tuple[int, ...], kind: type) -> Any:
    """An array that starts on a cache line, so that no vector in it straddles two."""
    size = math.prod(shape) * np.dtype(kind).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64  # `raw.ctypes` is slow
    return np.ndarray(shape, kind, raw, start)


class LanesType(types.Type):
    def __init__(self, count: int, truths: bool = False) -> None:
        self.count, self.truths = count, truths
        super().__init__(f"Lanes({count}, {truths})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        vector = _TRUTHS if kind.truths else FLOATS
        super().__init__(manager, kind, ir.ArrayType(vector, kind.count))


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGERS(0))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, arguments, **options)


def elementwise(emit: Callable[..., Any], *kinds: Any, truths: bool = False) -> Any:
    """The signature and code of `emit(builder, *vectors)`, with its operands broadcast."""
    count = max(getattr(kind, "count", 1) for kind in kinds)

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def vectors(kind: Any, value: Any) -> list[Any]:
            if isinstance(kind, LanesType):
                return cgutils.unpack_tuple(builder, value) * (count // kind.count)
            return [_splat(builder, context.cast(builder, value, kind, types.float32))] * count

        operands = zip(*map(vectors, kinds, values), strict=True)
        return cgutils.pack_array(builder, [emit(builder, *vectors) for vectors in operands])

    return LanesType(count, truths)(*kinds), code


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a: elementwise(emit, a))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: elementwise(emit, a, b))


def _define(symbols: list[Any], emit: Callable[..., Any], truths: bool = False) -> None:
    """Emit operators in place. As overloads, each mix of operands would be compiled by itself."""

    def typer(a: Any, b: Any) -> Any:
        if isinstance(a, LanesType) or isinstance(b, LanesType):
            return elementwise(emit, a, b, truths=truths)[0].return_type
        return None

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return elementwise(emit, *signature.args)[1](context, builder, signature, values)

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        for kinds in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
            lower_builtin(symbol, *kinds)(code)


_define([operator.add, operator.iadd], lambda b, x, y: b.fadd(x, y, flags=_FUSED))
_define([operator.sub, operator.isub], lambda b, x, y: b.fsub(x, y, flags=_FUSED))
_define([operator.mul, operator.imul], lambda b, x, y: b.fmul(x, y, flags=_FUSED))
_define([operator.truediv], lambda b, x, y: b.fdiv(x, y))
_define([operator.lt], lambda b, x, y: b.fcmp_ordered("<", x, y), truths=True)
_define([operator.le], lambda b, x, y: b.fcmp_ordered("<=", x, y), truths=True)
_define([operator.gt], lambda b, x, y: b.fcmp_ordered(">", x, y), truths=True)
_define([operator.ge], lambda b, x, y: b.fcmp_ordered(">=", x, y), truths=True)
_define([operator.eq], lambda b, x, y: b.fcmp_ordered("==", x, y), truths=True)


def _lesser(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _power_of_two(builder: Any, whole: Any) -> Any:
    biased = builder.add(builder.fptosi(whole, INTEGERS), INTEGERS(127))
    return builder.bitcast(builder.shl(biased, INTEGERS(23)), FLOATS)


def _nearest_exponent(builder: Any, x: Any) -> Any:
    above_root_half = builder.sub(builder.bitcast(x, INTEGERS), INTEGERS(0x3F3504F3))
    return builder.sitofp(builder.ashr(above_root_half, INTEGERS(23)), FLOATS)


vector = _unary(lambda b, x: x)
sqrt = _unary(lambda b, x: _call(b, "sqrt", FLOATS, x))
absolute = _unary(lambda b, x: _call(b, "fabs", FLOATS, x))
rint = _unary(lambda b, x: _call(b, "rint", FLOATS, x))
power_of_two = _unary(_power_of_two)  # of whole numbers from -126 to 127
nearest_exponent = _unary(_nearest_exponent)  # n such that x / 2ⁿ lies in [√½, √2)
minimum = _binary(_lesser)
maximum = _binary(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def where(_: Any, truths: Any, a: Any, b: Any) -> Any:
    return elementwise(ir.IRBuilder.select, truths, a, b)


def _add_square(builder: Any, total: Any, x: Any, y: Any, weight: Any) -> Any:
    diff = builder.fsub(x, y, flags=_FUSED)
    if weight.type == _TRUTHS:
        weighted = diff = builder.select(weight, diff, FLOATS(0))
    else:
        weighted = builder.fmul(diff, weight, flags=_FUSED)
    return builder.fadd(total, builder.fmul(weighted, diff, flags=_FUSED), flags=_FUSED)


@intrinsic
def add_square(_: Any, total: Any, x: Any, y: Any, weight: Any) -> Any:
    """`total + weight × (x − y)²`, node by node: AVX2 has no room for eight differences at once."""
    return elementwise(_add_square, total, x, y, weight)


@intrinsic
def keep_rolled(_: Any) -> Any:
    """Keep LLVM from unrolling the loop that this opens, and spilling its sums, under AVX2."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if LANES == 8:
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.none(), code


def _filler(count: int) -> Any:
    def typer(_: Any, scalar: Any) -> Any:
        _, one = elementwise(lambda b, x: x, scalar)

        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            vectors = cgutils.unpack_tuple(builder, one(context, builder, signature, values))
            return cgutils.pack_array(builder, vectors * count)

        return LanesType(count)(scalar), code

    return intrinsic(typer)


octet, quartet = _filler(OCTET), _filler(QUARTET)  # that holds one number throughout


@intrinsic
def apart(_: Any, lanes: Any) -> Any:
    """The vectors of an octet or a quartet, as a tuple."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, [v]) for v in vectors])

    return types.UniTuple(LanesType(1), lanes.count)(lanes), code


def _across_nodes(emit: Callable[..., Any]) -> Any:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[0])
        while len(vectors) > 1:  # pairwise, for a short chain of dependencies
            vectors = [emit(builder, *pair) for pair in partition(2, vectors)]
        return cgutils.pack_array(builder, vectors)

    return intrinsic(lambda _, nodes: (LanesType(1)(nodes), code))


least_of_nodes = _across_nodes(_lesser)
sum_of_nodes = _across_nodes(ir.IRBuilder.fadd)


@intrinsic
def sum_of_lanes(_: Any, lanes: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero, (value,) = ir.FloatType()(0), cgutils.unpack_tuple(builder, values[0])
        return _call(builder, "vector.reduce.fadd", zero.type, zero, value, fastmath=("reassoc",))

    return types.float32(lanes), code


@intrinsic
def as_bits(_: Any, truths: Any) -> Any:
    """One vector of truths as a number, with the first lane in its lowest bit."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (value,) = cgutils.unpack_tuple(builder, values[0])
        return builder.zext(builder.bitcast(value, ir.IntType(LANES)), ir.IntType(64))

    return types.int64(truths), code


@intrinsic
def anywhere(_: Any, truths: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        either = reduce(builder.or_, cgutils.unpack_tuple(builder, values[0]))
        bits = builder.bitcast(either, ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(truths), code


def _pointers(context: Any, builder: Any, kind: Any, array: Any, count: int, step: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return [builder.gep(data, [ir.IntType(64)(i * step)]) for i in range(count)]


def _count(view: Any) -> int:
    assert view.layout == "C", "vectors must be contiguous"
    return 1 if view.ndim == 1 else OCTET


def _reader(count: Callable[[Any], int]) -> Any:
    def typer(_: Any, view: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            starts = _pointers(context, builder, view, values[0], count(view), LANES)
            pointers = [builder.bitcast(start, FLOATS.as_pointer()) for start in starts]
            return cgutils.pack_array(builder, [builder.load(at, align=4) for at in pointers])

        return LanesType(count(view))(view), code

    return intrinsic(typer)


load = _reader(_count)  # a (lane,) array as a vector, or a (node, lane) array as an octet
load_quartet = _reader(lambda _: QUARTET)  # from a (vector, lane) array


@intrinsic
def spread(_: Any, view: Any, start: Any) -> Any:
    """An octet of one number per node: `view[start + node]`, or `view[node, start]` in 2-D."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        step = 1 if _count(view) == 1 else LANES
        starts = _pointers(context, builder, view, values[0], OCTET, step)
        scalars = [builder.load(builder.gep(at, [values[1]])) for at in starts]
        return cgutils.pack_array(builder, [_splat(builder, scalar) for scalar in scalars])

    return LanesType(OCTET)(view, types.intp), code


def _writer(write: Callable[..., Any]) -> Any:
    def typer(_: Any, view: Any, lanes: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            starts = _pointers(context, builder, view, values[0], lanes.count, LANES)
            for at, value in zip(starts, cgutils.unpack_tuple(builder, values[1]), strict=True):
                write(builder, at, value)

        return types.none(view, lanes), code

    return intrinsic(typer)


def _store(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(at, FLOATS.as_pointer()), align=4)


def _add_wide(builder: Any, at: Any, value: Any) -> None:
    doubles = ir.VectorType(ir.DoubleType(), value.type.count)
    at = builder.bitcast(at, doubles.as_pointer())
    total = builder.fadd(builder.load(at, align=8), builder.fpext(value, doubles))
    builder.store(total, at, align=8)


store = _writer(_store)  # the inverse of `load`
add_to = _writer(_add_wide)  # onto a float64 array shaped as for `load`


def _unzip(builder: Any, a: Any, b: Any, width: int = LANES) -> list[Any]:
    """The even and the odd elements of two vectors, laid end to end."""
    places = ir.VectorType(ir.IntType(32), width)
    return [builder.shuffle_vector(a, b, places([*range(odd, 2 * width, 2)])) for odd in (0, 1)]


@intrinsic
def add_row_sums(_: Any, view: Any, lanes: Any) -> Any:
    """Add an octet's sums over its lanes onto a float64 (node,) array."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[1])
        while len(vectors) > 1:
            vectors = [builder.fadd(*_unzip(builder, *pair)) for pair in partition(2, vectors)]
        (sums,) = vectors
        if LANES > OCTET:
            sums = builder.fadd(*_unzip(builder, sums, sums, OCTET))
        _add_wide(builder, _pointers(context, builder, view, values[0], 1, 1)[0], sums)

    return types.none(view, lanes), code


@intrinsic
def turn_square(_: Any, table: Any, rows: Any, first: Any, out: Any) -> Any:
    """`out[first + d, lane] = table[rows[lane], first + d]` for `LANES` of d; 0 past the table."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, target = (
            context.make_array(kind)(context, builder, value)
            for kind, value in ((table, values[0]), (out, values[3]))
        )
        start, width = values[2], builder.extract_value(source.shape, 1)
        left = _splat(builder, builder.sitofp(builder.sub(width, start), ir.FloatType()))
        inside = builder.fcmp_ordered("<", FLOATS([*map(float, range(LANES))]), left)
        line = ir.VectorType(context.get_data_type(table.dtype), LANES)
        name = f"llvm.masked.load.v{LANES}{line.element.intrinsic_name}.p0"
        vectors = []
        for row in _pointers(context, builder, rows, values[1], LANES, 1):
            offset = builder.add(builder.mul(builder.load(row), width), start)
            given = builder.gep(source.data, [offset]), ir.IntType(32)(1), inside, line(None)
            kind = ir.FunctionType(line, [argument.type for argument in given])
            read = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)
            vectors.append(read if line == FLOATS else builder.sitofp(read, FLOATS))
        for _ in range(LANES.bit_length() - 1):
            halves = [_unzip(builder, *pair) for pair in partition(2, vectors)]
            vectors = [half[odd] for odd in (0, 1) for half in halves]
        corner = builder.gep(target.data, [builder.mul(start, start.type(LANES))])
        for d, value in enumerate(vectors):
            _store(builder, builder.gep(corner, [start.type(d * LANES)]), value)

    return types.none(table, rows, types.intp, out), code
