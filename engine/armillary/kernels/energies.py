"""Groups of rows laid out with one row in each SIMD lane, and their energies at eight nodes.

Differences are taken directly, never through |t|² − 2t·y + |y|², which cancels in float32.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from armillary.kernels.compiler import inline, inner, plain_array
from armillary.kernels.mixture import Mixture
from armillary.kernels.simd import (
    LANES,
    Lanes,
    absolute,
    add_square,
    aligned_zeros,
    anywhere,
    keep_rolled,
    load,
    maximum,
    minimum,
    octet,
    spread,
    sqrt,
    store,
    turn_square,
    vector,
    where,
)
from armillary.kernels.special import log
from armillary.parallel.block import Block

MAX_VALUE = 1e12  # values are clipped here, so that their squares stay finite in float32


class PackedBlock(NamedTuple):
    """A block in the one form that is compiled, with empty arrays in place of None."""

    values: Any
    errors: Any
    limits: Any
    weights: Any

    @classmethod
    def of(cls, block: Block) -> "PackedBlock":
        def bare(array: Any, kind: type, ndim: int) -> Any:
            return np.empty((0,) * ndim, kind) if array is None else plain_array(array, kind)

        return cls(
            bare(block.values, np.float32, 2),
            bare(block.errors, np.float32, 2),
            bare(block.limits, np.int8, 2),
            bare(block.weights, np.float64, 1),
        )


class Noise(NamedTuple):
    """A mixture's noise, and the bound `energy ≥ shrink × distance² + offset` that it allows."""

    variance: Any
    uniform: bool
    error_gain: float
    across: float
    excess: float
    shrink: float
    offset: float

    @classmethod
    def of(cls, mixture: Mixture) -> "Noise":
        stretch = mixture.alpha / mixture.across
        return cls(
            mixture.variance.astype(np.float32),
            bool((mixture.variance == mixture.variance[0]).all()),
            float(mixture.error_gain),
            float(mixture.across),
            float(mixture.excess),
            min(1.0, 1 / stretch),
            min(0.0, 2 * math.log(stretch)),
        )


class RowGroup(NamedTuple):
    """Buffers for `LANES` rows, each (feature, lane) unless noted."""

    rows: Any  # (lane,) positions in the block
    values: Any  # 0 if missing
    noise: Any  # error_gain·s²
    present: Any  # 1 for a measurement or a limit
    precision: Any  # of a measurement across the tangents, else 0
    side: Any  # ±1/σ for a limit, else 0
    censored: Any  # (feature,) those with a limit in some lane come first

    @classmethod
    def allocate(cls, n_features: int) -> "RowGroup":
        values, noise, present, precision, side = lane_buffer(5, n_features)
        rows, censored = np.zeros(LANES, np.int64), np.zeros(n_features, np.int64)
        return cls(rows, values, noise, present, precision, side, censored)


class Loaded(NamedTuple):
    """What kind of group `gather` found."""

    plain: bool  # every value has the same precision
    common: np.float32  # the precision that all measured values share, or 0
    n_censored: int
    n_present: Lanes
    most_precision: Lanes  # of any value, times its feature's variance
    pattern: Lanes  # alike for rows that have the same features measured


def lane_buffer(count: int, n_features: int) -> Any:
    """(count, feature, lane), each with room after it for `transpose` to end on a whole square."""
    return aligned_zeros((count, n_features + -n_features % LANES, LANES), np.float32)[
        :, :n_features
    ]


@intrinsic
def prefetch(_: Any, table: Any, row: Any) -> Any:
    """Begin to fetch both ends of a row into the cache. An empty table is harmless."""

    def code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, word = context.make_array(table)(context, builder, values[0]), ir.IntType(32)
        width = builder.extract_value(array.shape, 1)
        start = builder.mul(values[1], width)
        for offset in start, builder.add(start, builder.sub(width, width.type(1))):
            address = builder.bitcast(builder.gep(array.data, [offset]), cgutils.voidptr_t)
            given = address, word(0), word(3), word(1)  # to read, into every cache, as data
            kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in given])
            name = "llvm.prefetch.p0"
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), given)

    return types.none(table, types.intp), code


@inner
def transpose(table: Any, rows: Any, out: Any) -> None:
    """Put a row of `table` in each lane of `out`, which comes from `lane_buffer`."""
    for first in range(0, table.shape[1], LANES):
        turn_square(table, rows, first, out)


@inner
def gather(rows: PackedBlock, noise: Noise, group: RowGroup) -> Loaded:
    """Fill `group` with the rows that `group.rows` names."""
    transpose(rows.values, group.rows, group.values)
    if len(rows.errors):
        transpose(rows.errors, group.rows, group.noise)
    if len(rows.limits):
        transpose(rows.limits, group.rows, group.side)

    n_features = len(group.values)
    n_censored, n_present, most_precision, pattern = 0, vector(0), vector(0), vector(0)
    for d in range(n_features):
        value, error = load(group.values[d]), minimum(load(group.noise[d]), MAX_VALUE)
        present = where(value == value, 1, 0)
        side = load(group.side[d]) * present
        extra = noise.error_gain * error * error
        precision = where(side == 0, present / (noise.across * noise.variance[d] + extra), 0)
        if anywhere(side * side == 1):
            side = side / sqrt(noise.variance[d] + extra)
            group.censored[n_censored] = d
            n_censored += 1
        clipped = minimum(maximum(value, -MAX_VALUE), MAX_VALUE)
        store(group.values[d], where(value == value, clipped, 0))
        store(group.noise[d], extra)
        store(group.present[d], present)
        store(group.precision[d], precision)
        store(group.side[d], side)
        n_present += present
        most_precision = maximum(most_precision, (precision + side * side) * noise.variance[d])
        pattern += where(precision == 0, 1 << d % 16, 0)
    complete = not anywhere(n_present <= n_features - 0.5)
    even = noise.uniform and len(rows.errors) == 0
    common = np.float32(even) / np.float32(noise.across * noise.variance[0])
    plain = even and complete and n_censored == 0
    return Loaded(plain, common, n_censored, n_present, most_precision, pattern)


_EPSILON = float(np.finfo(np.float32).eps)


@inline
def distances(group: RowGroup, loaded: Loaded, nodes: Any) -> Lanes:
    """Σ precision × (t − y)², where a limit counts only if the node violates it."""
    total = octet(0)
    if loaded.plain:
        for d in range(len(nodes)):
            keep_rolled()
            total = add_square(total, load(group.values[d]), spread(nodes[d], 0), 1)
        return total * load(group.precision[0])
    if loaded.common:  # a mask costs less than a product
        for d in range(len(nodes)):
            keep_rolled()
            is_measured = load(group.precision[d]) > 0
            total = add_square(total, load(group.values[d]), spread(nodes[d], 0), is_measured)
        total *= loaded.common
    else:
        for d in range(len(nodes)):
            keep_rolled()
            precision = load(group.precision[d])
            total = add_square(total, load(group.values[d]), spread(nodes[d], 0), precision)
    for d in group.censored[: loaded.n_censored]:
        violation = maximum((load(group.values[d]) - spread(nodes[d], 0)) * load(group.side[d]), 0)
        total += violation * violation
    return total


@inline
def tie_bound(least: Lanes, norm: Lanes, n_features: int) -> Lanes:
    """The highest energy that rounding could confuse with `least`. `norm` is the energy at 0."""
    length = sqrt(least)
    length += _EPSILON * (2 * sqrt(norm) + (4 + n_features**0.5) * length)
    return length * length


@inline
def orientation(
    group: RowGroup, loaded: Loaded, noise: Noise, nodes: Any, tangents: Any
) -> tuple[Lanes, Lanes, Lanes]:
    """What stretched noise adds to the energy, and the mean offset along each tangent.

    By Woodbury's identity, with g the excess variance, P the precisions and E the tangents:
    u = EᵀP(t − y), C = I + g EᵀPE, and the energy gains log|C| − g uᵀC⁻¹u.
    """
    u1, u2 = octet(0), octet(0)
    for d in range(len(nodes)):
        pull = load(group.values[d]) - spread(nodes[d], 0)
        if not loaded.plain:
            pull *= load(group.precision[d])
        u1 += pull * spread(tangents[5 * d], 0)
        u2 += pull * spread(tangents[5 * d + 1], 0)
    if loaded.plain:  # the tangents stay orthonormal, so C is a multiple of I
        precision = load(group.precision[0])
        c = 1 + noise.excess * precision
        gain = noise.excess * precision / c
        return 2 * log(c) - gain * precision * (u1 * u1 + u2 * u2), gain * u1, gain * u2

    c11 = c22 = octet(1 + noise.excess * loaded.common)
    c12 = octet(0)
    for d in range(len(nodes)):  # only departures from the common precision change C
        if not anywhere(absolute(load(group.precision[d]) - loaded.common) > 0):
            continue
        scaled = noise.excess * (load(group.precision[d]) - loaded.common)
        c11 += scaled * spread(tangents[5 * d + 2], 0)
        c12 += scaled * spread(tangents[5 * d + 3], 0)
        c22 += scaled * spread(tangents[5 * d + 4], 0)
    determinant = c11 * c22 - c12 * c12
    scale = noise.excess / determinant
    along1, along2 = scale * (c22 * u1 - c12 * u2), scale * (c11 * u2 - c12 * u1)
    return log(determinant) - along1 * u1 - along2 * u2, along1, along2
