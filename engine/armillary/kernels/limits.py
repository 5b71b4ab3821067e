"""What a group's limits add to its energies at eight nodes, and their expected values there.

Many rows often have the same limit in a feature, such as a band's depth. What the first limit that
a block shows in each feature gives at a node is therefore computed once, and then recalled.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from armillary.kernels.compiler import inline, inner
from armillary.kernels.energies import Loaded, RowGroup
from armillary.kernels.simd import (
    LANES,
    OCTET,
    Lanes,
    absolute,
    aligned_zeros,
    anywhere,
    as_bits,
    load,
    octet,
    spread,
    store,
    vector,
    where,
)
from armillary.kernels.special import log, normal_cdf

_SATISFIED = 20.0  # a z at which Φ is 1: it switches off the lanes that hold no limit
_FACTORS_PER_LOG = 4  # the product of this many masses cannot underflow


class UsualLimits(NamedTuple):
    bounds: Any  # (feature, 2) the value and the side of the first limit; the side is 0 until then
    lanes: Any  # (feature,) a lane with that limit, or −1 if the group has any other
    terms: Any  # (octet, feature, 3, node) the energy and both moments; NaN until known
    spare: Any  # (node, lane)

    @classmethod
    def allocate(cls, n_octets: int, n_features: int) -> "UsualLimits":
        return cls(
            np.zeros((n_features, 2), np.float32),
            np.empty(n_features, np.int64),
            np.full((n_octets, n_features, 3, OCTET), np.nan, np.float32),
            aligned_zeros((OCTET, LANES), np.float32),
        )


@inline
def match_usual(group: RowGroup, loaded: Loaded, usual: UsualLimits) -> None:
    for index in range(loaded.n_censored):
        d = group.censored[index]
        value, side = load(group.values[d]), load(group.side[d])
        lane, bound = trailing_zeros(~as_bits(side == 0)) & LANES - 1, usual.bounds[d]
        if bound[1] == 0:
            bound[0], bound[1] = group.values[d, lane], group.side[d, lane]
        change = absolute(value - bound[0]) + absolute(side - bound[1])
        is_other = group.side[d, lane] == 0 or anywhere(where(side == 0, 0, change) > 0)
        usual.lanes[d] = -1 if is_other else lane


@inline
def is_known(usual: UsualLimits, d: int, terms: Any) -> bool:
    """Whether the group has only the usual limit on feature `d`, and its `terms` are computed."""
    return usual.lanes[d] >= 0 and terms[0] == terms[0]


@inline
def _remember(usual: UsualLimits, d: int, found: Lanes, terms: Any) -> None:
    store(usual.spare, found)
    for node in range(OCTET):
        terms[node] = usual.spare[node, usual.lanes[d]]


@inline
def _clearance(group: RowGroup, nodes: Any, d: int) -> Lanes:
    """By how many σ each node satisfies each limit."""
    side = load(group.side[d])
    return where(side == 0, _SATISFIED, (spread(nodes[d], 0) - load(group.values[d])) * side)


@inner
def censoring(group: RowGroup, loaded: Loaded, usual: UsualLimits, nodes: Any, index: int) -> Lanes:
    """−2 Σ log Φ(z) over the limits, less the violations that `distances` has counted."""
    energy = octet(0)
    for first in range(0, loaded.n_censored, _FACTORS_PER_LOG):
        product, has_factors = octet(1), False
        for place in range(first, min(first + _FACTORS_PER_LOG, loaded.n_censored)):
            d = group.censored[place]
            known = usual.terms[index, d, 0]
            if is_known(usual, d, known):
                energy += where(load(group.side[d]) == 0, 0, vector(1)) * spread(known, 0)
                continue
            mass = normal_cdf(_clearance(group, nodes, d))[0]
            if usual.lanes[d] >= 0:
                _remember(usual, d, -2 * log(mass), known)
            product, has_factors = product * mass, True
        if has_factors:
            energy -= 2 * log(product)
    return energy


@inner
def beyond_limit(
    group: RowGroup, usual: UsualLimits, nodes: Any, index: int, d: int
) -> tuple[Lanes, Lanes]:
    """The mean of t − y and of (t − y)² given a limit on feature `d`; 0 in the other lanes."""
    z, side = _clearance(group, nodes, d), load(group.side[d])
    mass, slope = normal_cdf(z)
    hazard, sigma = slope / mass, where(side == 0, 0, 1 / side)
    shift, square = sigma * hazard, sigma * sigma * (1 - z * hazard)
    if usual.lanes[d] >= 0:
        _remember(usual, d, shift, usual.terms[index, d, 1])
        _remember(usual, d, square, usual.terms[index, d, 2])
    return shift, square
