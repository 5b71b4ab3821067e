"""The energy of one row at one node, in one GPU thread.

A row or a node is a *line* of layers, each padded with zeros to a multiple of four floats. A thread
holds the layers that it needs as a (layer, feature) array, which unrolling turns into registers.
"""

import math
from typing import Any

from numpy import float32

from armillary.kernels.cuda.runtime import cuda, erfcx, exp, inline, load_four

# A row's layers. Complete rows with equal noise are *plain*, and have only the first.
VALUE, PRECISION, RELATIVE, SIDE = range(4)  # as in `groups.Group`; RELATIVE is the p of `Sums`
# A node's layers are its position, and then any two tangents.

ZERO, HALF, ONE, TWO = float32([0, 0.5, 1, 2])
_ROOT_HALF, _PEAK = float32([math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)])


@inline
def fetch(lines: Any, start: int, held: Any, n_layers: int) -> None:
    width = held.shape[1]
    for layer in range(n_layers):
        for d in range(0, width, 4):
            four = load_four(lines, start + layer * width + d)
            held[layer, d], held[layer, d + 1], held[layer, d + 2], held[layer, d + 3] = four


@inline
def distance(row: Any, node: Any, n_features: int, plain: bool, common: float) -> Any:
    """Σ precision × (t − y)². `common` is the precision of a plain row's values."""
    total = ZERO
    for d in range(n_features):
        gap = row[VALUE, d] - node[0, d]
        total += gap * gap if plain else row[PRECISION, d] * gap * gap
    return total * common if plain else total


@inline
def orientation(
    row: Any, node: Any, n_features: int, plain: bool, common: float, excess: float
) -> Any:
    """What stretched noise adds to the energy: see `energies.orientation` for processors."""
    u1 = u2 = c11 = c12 = c22 = ZERO
    for d in range(n_features):
        gap, e1, e2 = row[VALUE, d] - node[0, d], node[1, d], node[2, d]
        pull1, pull2 = (e1, e2) if plain else (row[PRECISION, d] * e1, row[PRECISION, d] * e2)
        u1, u2 = u1 + pull1 * gap, u2 + pull2 * gap
        c11, c12, c22 = c11 + pull1 * e1, c12 + pull1 * e2, c22 + pull2 * e2
    if plain:
        u1, u2, c11, c12, c22 = common * u1, common * u2, common, ZERO, common
    c11, c12, c22 = ONE + excess * c11, excess * c12, ONE + excess * c22
    determinant = c11 * c22 - c12 * c12
    along = (c22 * u1 - c12 * u2) * u1 + (c11 * u2 - c12 * u1) * u2
    return math.log(determinant) - excess / determinant * along


@inline
def limit(rows: Any, start: int, width: int, position: float) -> tuple[Any, Any, Any]:
    """For the limit at `start`: −2 log Φ(z), and the mean of t − y and of (t − y)² beyond it."""
    side = rows[start + SIDE * width]
    z = (position - rows[start]) * side
    tail = HALF * erfcx(_ROOT_HALF * abs(z))  # Φ(−|z|) exp(z²/2), which cannot underflow
    bell = exp(-HALF * z * z) if z > ZERO else ONE
    mass = ONE - bell * tail if z > ZERO else tail
    breach, hazard, sigma = min(z, ZERO), _PEAK * bell / mass, ONE / side
    energy = breach * breach - TWO * math.log(mass)
    return energy, sigma * hazard, sigma * sigma * (ONE - z * hazard)


@inline
def censoring(rows: Any, row: int, nodes: Any, node: int, width: int, censored: int) -> Any:
    """The energy of a row's limits. `row` and `node` start lines; `censored` is a bit a feature."""
    energy = ZERO
    while censored:
        d = cuda.ffs(censored) - 1
        censored &= censored - 1
        energy += limit(rows, row + d, width, nodes[node + d])[0]
    return energy
