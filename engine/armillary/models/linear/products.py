"""Products with thin matrices, for which BLAS and its float64 copies take several times longer."""

from functools import partial
from typing import Any

import numpy as np

from armillary.kernels.compiler import compiled
from armillary.stats.moments import Floats, frozen

MAX_GRAM_FEATURES, MAX_AXES = 32, 8
TILE_ROWS = 144  # no power of two, whose lines would share a few sets of the cache

_summing = partial(compiled, fastmath={"reassoc", "contract"})


def gram(values: Any, roots: Floats) -> Floats:
    """XᵀX in float64, where X is the rows with a 1 appended, each times its root."""
    size = values.shape[1] + 1
    upper = np.triu(_gram(frozen(values), frozen(roots))[:size, :size])
    return upper + np.triu(upper, 1).T


def along(values: Any, centre: Floats, factor: Floats, axes: Floats) -> tuple[Floats, Floats]:
    """The (row, axis) scores of (values − centre) × factor, and their squared lengths."""
    return _along(*map(frozen, (values, centre, factor, axes)))


@_summing
def _gram(values: Any, roots: Any) -> Any:
    n_rows, width = values.shape
    size = (width + 3) // 3 * 3
    product, tile = np.zeros((size, size)), np.zeros((size, TILE_ROWS))
    for start in range(0, n_rows, TILE_ROWS):
        rows, factors = values[start : start + TILE_ROWS], roots[start : start + TILE_ROWS]
        for row in range(len(rows)):
            for feature in range(width):
                tile[feature, row] = rows[row, feature] * factors[row]
            tile[width, row] = factors[row]
        for i in range(0, size, 3):  # nine sums at a time stay in registers
            for j in range(i, size, 3):
                ax = ay = az = bx = by = bz = cx = cy = cz = 0.0
                for row in range(len(rows)):
                    a, b, c = tile[i, row], tile[i + 1, row], tile[i + 2, row]
                    x, y, z = tile[j, row], tile[j + 1, row], tile[j + 2, row]
                    ax, ay, az = ax + a * x, ay + a * y, az + a * z
                    bx, by, bz = bx + b * x, by + b * y, bz + b * z
                    cx, cy, cz = cx + c * x, cy + c * y, cz + c * z
                sums = ax, ay, az, bx, by, bz, cx, cy, cz
                for at in range(9):
                    product[i + at // 3, j + at % 3] += sums[at]
    return product


@_summing
def _along(values: Any, centre: Any, factor: Any, axes: Any) -> Any:
    """Three axes at a time, since most of the work is in the reading."""
    scores, lengths = np.empty((len(values), len(axes))), np.empty(len(values))
    for i in range(0, len(axes), 3):
        j, k = min(i + 1, len(axes) - 1), min(i + 2, len(axes) - 1)
        first, second, third = axes[i], axes[j], axes[k]
        for row in range(len(values)):
            x = y = z = length = 0.0
            for feature in range(len(centre)):
                offset = (values[row, feature] - centre[feature]) * factor[feature]
                x += offset * first[feature]
                y += offset * second[feature]
                z += offset * third[feature]
                length += offset * offset
            scores[row, i], scores[row, j], scores[row, k], lengths[row] = x, y, z, length
    return scores, lengths
