"""The energy of one row at one node, in one GPU thread.

A row or a node is a *line* of layers, each padded with zeros to a multiple of four floats.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from armillary.kernels.cuda.runtime import erfcx, exp, jit, load_four, log, lowest_bit, quotient, xp

# A row's layers, as in `RowGroup`. RELATIVE is the p of `Sums`.
VALUE, PRECISION, RELATIVE, SIDE = range(4)
# A node's layers are its position, and then any two tangents.

_ROOT_HALF, _PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


class Form(NamedTuple):
    """What a kernel is compiled for, since registers cannot be indexed at run time."""

    n_features: int
    plain: bool  # all values have one `common` precision, so a row's line is only its values
    has_errors: bool
    has_limits: bool
    oriented: bool

    @property
    def width(self) -> int:
        return -(-self.n_features // 4) * 4

    @property
    def row_layers(self) -> int:
        return 1 if self.plain else 3 + self.has_limits

    @property
    def node_layers(self) -> int:
        return 3 if self.oriented else 1

    def sum_layers(self, hard: bool) -> int:
        return 2 if self.plain else 3 if hard or not self.has_errors else 5


@cache
def fetcher(width: int, n_stored: int, n_layers: int) -> Any:
    @jit.rawkernel(device=True)
    def fetch(held: Any, lines: Any, index: int) -> None:
        """Layers that are not stored get constants, which the compiler folds away."""
        for layer in jit.range(n_stored, unroll=True):
            for d in jit.range(0, width, 4, unroll=True):
                load_four(held[layer], d, lines, (index * n_stored + layer) * width + d)
        for layer in jit.range(n_stored, n_layers, unroll=True):
            for d in jit.range(width, unroll=True):
                held[layer][d] = 0.0 if layer == SIDE else 1.0

    return fetch


@cache
def measurer(n_features: int) -> Any:
    @jit.rawkernel(device=True)
    def distance(row: Any, node: Any) -> Any:
        """Σ precision × (t − y)²."""
        total = 0.0
        for d in jit.range(n_features, unroll=True):
            diff = row[VALUE][d] - node[0][d]
            total += row[PRECISION][d] * diff * diff
        return total

    return distance


@cache
def orienter(n_features: int, plain: bool) -> Any:
    @jit.rawkernel(device=True)
    def orientation(row: Any, node: Any, common: float, excess: float) -> Any:
        """What stretched noise adds to the energy: see `kernels.energies.orientation`."""
        u1, u2, c11, c12, c22 = 0.0, 0.0, 0.0, 0.0, 0.0
        for d in jit.range(n_features, unroll=True):
            diff = row[VALUE][d] - node[0][d]
            pull1 = row[PRECISION][d] * node[1][d]
            pull2 = row[PRECISION][d] * node[2][d]
            u1 += pull1 * diff
            u2 += pull2 * diff
            c11 += pull1 * node[1][d]
            c12 += pull1 * node[2][d]
            c22 += pull2 * node[2][d]
        if plain:  # the tangents stay orthonormal
            u1, u2, c11, c12, c22 = common * u1, common * u2, common, 0.0, common
        c11, c12, c22 = 1.0 + excess * c11, excess * c12, 1.0 + excess * c22
        determinant = c11 * c22 - c12 * c12
        along = (c22 * u1 - c12 * u2) * u1 + (c11 * u2 - c12 * u1) * u2
        return log(determinant) - quotient(excess, determinant) * along

    return orientation


@jit.rawkernel(device=True)
def normal_cdf(z: float) -> Any:
    """Φ(z) and Φ'(z), both divided by exp(−z²/2) below zero, so that they cannot underflow."""
    tail = 0.5 * erfcx(_ROOT_HALF * xp.abs(z))
    bell = exp(-0.5 * z * z) if z > 0.0 else 1.0
    return 1.0 - bell * tail if z > 0.0 else tail, _PEAK * bell


@jit.rawkernel(device=True)
def censoring(rows: Any, row: int, nodes: Any, node: int, width: int, censored: int) -> Any:
    """−2 Σ log Φ(z) over the limits. `row` and `node` start lines; `censored` has their bits."""
    energy = 0.0
    while censored:
        d = lowest_bit(censored)
        censored &= censored - 1
        z = (nodes[node + d] - rows[row + d]) * rows[row + SIDE * width + d]
        violation = xp.fmin(z, 0.0)
        energy += violation * violation - 2.0 * log(normal_cdf(z)[0])
    return energy
