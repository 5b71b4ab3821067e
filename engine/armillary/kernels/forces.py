"""The forces of t-SNE on weighted points in a plane (van der Maaten and Hinton 2008).

All pairs are compared, which for a few thousand points is faster than a tree. Each point sums its
own forces in a fixed order, so the result does not depend on the processor's SIMD width.
"""

from typing import Any

import numpy as np

from armillary.kernels.compiler import lean
from armillary.kernels.simd import LANES, OCTET, load, octet, spread, store, sum_of_nodes

PADDING = 16  # the number of points must be a multiple of this; spare ones have no mass


@lean
def repel(places: Any, masses: Any, out: Any, points: tuple[int, int]) -> None:
    """With w = 1 / (1 + d²), write Σ m w² × offset along each axis, and then Σ m w.

    `places` is (axis, point) and `out` is (3, point), both float32. Only the span of `points`
    is written, so that threads can share the work.
    """
    for first in range(points[0], points[1], LANES):
        lanes = slice(first, first + LANES)
        x, y = load(places[0][lanes]), load(places[1][lanes])
        along_x = along_y = total = octet(0)
        for other in range(0, len(masses), OCTET):
            dx, dy = x - spread(places[0], other), y - spread(places[1], other)
            closeness = 1 / (1 + dx * dx + dy * dy)
            weight = closeness * spread(masses, other)
            total += weight
            weight *= closeness
            along_x += weight * dx
            along_y += weight * dy
        store(out[0][lanes], sum_of_nodes(along_x))
        store(out[1][lanes], sum_of_nodes(along_y))
        store(out[2][lanes], sum_of_nodes(total))


@lean
def attract(places: Any, starts: Any, others: Any, affinities: Any, out: Any) -> None:
    """Write Σ affinity × w × offset along each axis, over the links of a CSR matrix."""
    for point in range(len(starts) - 1):
        along_x = along_y = np.float32(0)
        for link in range(np.uint32(starts[point]), np.uint32(starts[point + 1])):
            other = np.uint32(others[np.uint32(link)])
            dx, dy = places[0, other] - places[0, point], places[1, other] - places[1, point]
            weight = affinities[np.uint32(link)] / (np.float32(1) + dx * dx + dy * dy)
            along_x += weight * dx
            along_y += weight * dy
        out[0, point], out[1, point] = along_x, along_y
