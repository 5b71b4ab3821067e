"""The closest point to each row on the triangles about its node, for any array library."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from armillary.catalogue.block import Block
from armillary.catalogue.features.devices import to_host
from armillary.kernels.mixture import Floats, Mixture
from armillary.kernels.portable import tile_rows

_TINY = 1e-300


def closest_in_fans(block: Block, mixture: Mixture, node: Any, fans: Any) -> tuple[Any, Floats]:
    """Each row's best face, as its (row, 2) far corners and their barycentric weights.

    `fans` is (node, face, 2). A limit counts only where the node breaks it.
    """
    xp, where = array_namespace(block.values), device(block.values)

    def floats(array: Any) -> Any:
        return xp.astype(xp.asarray(array, device=where), xp.float64)

    nodes, variance = floats(mixture.nodes), floats(mixture.variance)
    sides = [floats(mixture.nodes[fans[..., i]] - mixture.nodes[:, None]) for i in (0, 1)]
    faces, shares = np.zeros(len(block), np.intp), np.zeros((len(block), 2))
    step = tile_rows(block, fans.shape[1] * block.values.shape[1])
    for first in range(0, len(block), step):
        span = slice(first, min(first + step, len(block)))
        rows, home = block[span], xp.asarray(node[span], device=where)
        gap = floats(rows.values) - xp.take(nodes, home, axis=0)
        counts = ~xp.isnan(gap) if rows.limits is None else gap * floats(rows.limits) >= 0
        noise = 0.0 if rows.errors is None else mixture.error_gain * floats(rows.errors) ** 2
        precision = xp.where(counts, 1 / (variance + noise), 0.0)[:, None, :]
        a, b = (xp.take(side, home, axis=0) for side in sides)
        found = closest_on_faces(xp, xp.where(counts, gap, 0.0)[:, None, :], precision, a, b)
        faces[span], shares[span, 0], shares[span, 1] = map(to_host, found)
    return fans[node, faces], shares


def closest_on_faces(xp: Any, gap: Any, precision: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Minimise |gap − ua − vb|² over u, v ≥ 0, u + v ≤ 1: inside, or on one of three edges."""
    pa, pb = precision * a, precision * b
    aa, ab, bb, ga, gb = (
        xp.vecdot(*pair) for pair in ((pa, a), (pa, b), (pb, b), (pa, gap), (pb, gap))
    )

    def along(reach: Any, square: Any) -> Any:
        square = xp.maximum(square, _TINY)
        return xp.minimum(xp.maximum(reach, 0.0), square) / square

    determinant, zero = aa * bb - ab * ab, xp.zeros_like(aa)
    u, v = ga * bb - gb * ab, gb * aa - ga * ab
    inside = (u >= 0) & (v >= 0) & (u + v <= determinant) & (determinant > 0)
    scale = xp.where(inside, 1 / xp.maximum(determinant, _TINY), 0.0)
    far = along(gb - ga + aa - ab, aa - 2 * ab + bb)
    u = xp.stack([u * scale, along(ga, aa), zero, 1 - far])
    v = xp.stack([v * scale, zero, along(gb, bb), far])
    change = u * (u * aa + 2 * v * ab - 2 * ga) + v * (v * bb - 2 * gb)

    u, v, change = (xp.concat(xp.unstack(table), axis=1) for table in (u, v, change))
    best = xp.argmin(change, axis=1, keepdims=True)
    u, v = (xp.take_along_axis(table, best, axis=1)[:, 0] for table in (u, v))
    return best[:, 0] % aa.shape[1], u, v
