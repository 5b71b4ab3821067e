"""Rows laid out for the tuned kernels: a group holds one row in each SIMD lane."""

import math
from typing import Any, NamedTuple

import numpy as np

from armillary.kernels.compiler import inner, plain_array
from armillary.kernels.mixture import Mixture
from armillary.kernels.simd import (
    LANES,
    Lanes,
    aligned_zeros,
    anywhere,
    load,
    maximum,
    minimum,
    sqrt,
    store,
    turn_square,
    vector,
    where,
)
from armillary.parallel.block import Block

FARTHEST = 1e12  # values are clipped here, so that their squares stay finite in float32


class PackedBlock(NamedTuple):
    """A block in the one form that is compiled: what it lacks is an empty array."""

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
    n_censored: int
    n_present: Lanes
    most_precision: Lanes  # of any value, times its feature's variance
    pattern: Lanes  # alike for rows that have the same features measured


def lane_buffer(count: int, n_features: int) -> Any:
    """(count, feature, lane), each with room after it for `transpose` to end on a whole square."""
    return aligned_zeros((count, n_features + -n_features % LANES, LANES), np.float32)[
        :, :n_features
    ]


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
        value, error = load(group.values[d]), minimum(load(group.noise[d]), FARTHEST)
        present = where(value == value, 1, 0)
        side = load(group.side[d]) * present
        extra = noise.error_gain * error * error
        precision = where(side == 0, present / (noise.across * noise.variance[d] + extra), 0)
        if anywhere(side * side == 1):
            side = side / sqrt(noise.variance[d] + extra)
            group.censored[n_censored] = d
            n_censored += 1
        clipped = minimum(maximum(value, -FARTHEST), FARTHEST)
        store(group.values[d], where(value == value, clipped, 0))
        store(group.noise[d], extra)
        store(group.present[d], present)
        store(group.precision[d], precision)
        store(group.side[d], side)
        n_present += present
        most_precision = maximum(most_precision, (precision + side * side) * noise.variance[d])
        pattern += where(precision == 0, 1 << d % 16, 0)
    complete = not anywhere(n_present <= n_features - 0.5)
    plain = complete and noise.uniform and n_censored == 0 and len(rows.errors) == 0
    return Loaded(plain, n_censored, n_present, most_precision, pattern)
