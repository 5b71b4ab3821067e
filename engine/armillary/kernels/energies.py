"""The energy of a group of rows at an octet of nodes.

Differences are taken directly, never through |t|² − 2t·y + |y|², which cancels in float32.
"""

from typing import Any

import numpy as np

from armillary.kernels.compiler import inline, inner
from armillary.kernels.row_groups import Loaded, Noise, RowGroup
from armillary.kernels.simd import Lanes, load, maximum, octet, spread, sqrt, where
from armillary.kernels.special import log, normal_cdf

_EPSILON = float(np.finfo(np.float32).eps)
_SATISFIED = 20.0  # a z at which Φ is 1: it switches off the lanes that hold no limit
_FACTORS_PER_LOG = 4  # the product of this many masses cannot underflow


@inline
def distances(group: RowGroup, loaded: Loaded, nodes: Any) -> Lanes:
    """Σ precision × (t − y)², where a limit counts only if the node breaks it."""
    total = octet(0)
    if loaded.plain:
        for d in range(len(nodes)):
            gap = load(group.values[d]) - spread(nodes[d], 0)
            total += gap * gap
        return total * load(group.precision[0])
    for d in range(len(nodes)):
        gap = load(group.values[d]) - spread(nodes[d], 0)
        total += gap * load(group.precision[d]) * gap
    for d in group.censored[: loaded.n_censored]:
        breach = maximum((load(group.values[d]) - spread(nodes[d], 0)) * load(group.side[d]), 0)
        total += breach * breach
    return total


@inline
def rivalry(least: Lanes, norm: Lanes, n_features: int) -> Lanes:
    """The energy up to which a node may beat the `least` but for rounding; `norm` is that at 0."""
    length = sqrt(least)
    length += _EPSILON * (2 * sqrt(norm) + (4 + n_features**0.5) * length)
    return length * length


@inline
def orientation(
    group: RowGroup, plain: bool, noise: Noise, nodes: Any, tangents: Any
) -> tuple[Lanes, Lanes, Lanes]:
    """What stretched noise adds to the energy, and the mean offset along each tangent.

    By Woodbury's identity, with g the excess variance, P the precisions and E the tangents:
    u = EᵀP(t − y), C = I + g EᵀPE, and the energy gains log|C| − g uᵀC⁻¹u.
    """
    u1, u2 = octet(0), octet(0)
    for d in range(len(nodes)):
        pull = load(group.values[d]) - spread(nodes[d], 0)
        if not plain:
            pull *= load(group.precision[d])
        u1 += pull * spread(tangents[5 * d], 0)
        u2 += pull * spread(tangents[5 * d + 1], 0)
    if plain:  # the tangents stay orthonormal, so C is a multiple of I
        precision = load(group.precision[0])
        c = 1 + noise.excess * precision
        gain = noise.excess * precision / c
        return 2 * log(c) - gain * precision * (u1 * u1 + u2 * u2), gain * u1, gain * u2

    c11, c12, c22 = octet(1), octet(0), octet(1)
    for d in range(len(nodes)):
        scaled = noise.excess * load(group.precision[d])
        c11 += scaled * spread(tangents[5 * d + 2], 0)
        c12 += scaled * spread(tangents[5 * d + 3], 0)
        c22 += scaled * spread(tangents[5 * d + 4], 0)
    determinant = c11 * c22 - c12 * c12
    scale = noise.excess / determinant
    along1, along2 = scale * (c22 * u1 - c12 * u2), scale * (c11 * u2 - c12 * u1)
    return log(determinant) - along1 * u1 - along2 * u2, along1, along2


@inline
def _clearance(group: RowGroup, nodes: Any, d: int) -> Lanes:
    """By how many σ each node satisfies each limit."""
    side = load(group.side[d])
    return where(side == 0, _SATISFIED, (spread(nodes[d], 0) - load(group.values[d])) * side)


@inner
def censoring(group: RowGroup, loaded: Loaded, nodes: Any) -> Lanes:
    """−2 Σ log Φ(z) over the limits, less the breaches that `distances` has counted."""
    energy = octet(0)
    for first in range(0, loaded.n_censored, _FACTORS_PER_LOG):
        product = octet(1)
        for index in range(first, min(first + _FACTORS_PER_LOG, loaded.n_censored)):
            product *= normal_cdf(_clearance(group, nodes, group.censored[index]))[0]
        energy -= 2 * log(product)
    return energy


@inner
def beyond_limit(group: RowGroup, nodes: Any, d: int) -> tuple[Lanes, Lanes]:
    """The mean of t − y and of (t − y)² given a limit on feature `d`; 0 in the other lanes."""
    z, side = _clearance(group, nodes, d), load(group.side[d])
    mass, slope = normal_cdf(z)
    hazard, sigma = slope / mass, where(side == 0, 0, 1 / side)
    return sigma * hazard, sigma * sigma * (1 - z * hazard)
