"""Enlarging the pixels of an aggregate into dots, so that sparse rows can be seen.

Datashader's `spread` is not used: its dots have jagged edges and one size, and its first call in
each process compiles for longer than all the rest of a first picture takes.
"""

from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.views.render.aggregate import Aggregate

COVERED_SHARE = 0.09  # the share of a picture that dots grow to fill
MIN_RADIUS, MAX_RADIUS = 0.6, 3.0  # in pixels on the screen
PILE_FACTOR = 5  # a pile holds this many times the rows of a crowded pixel


def crowded_count(aggregate: Aggregate) -> float:
    """The count at the top of a colour scale, ignoring the 2% of pixels that hold the most."""
    pixels = aggregate.reshape(-1, aggregate.shape[-1])
    counts = pixels[:: len(pixels) // 20_000 | 1, 0]
    counts = counts[counts > 0]
    return max(float(np.quantile(counts, 0.98, method="nearest")) if len(counts) else 0, 2.0)


def dot_radius(aggregate: Aggregate, detail: int = 1) -> float:
    """Large dots for few rows, and single pixels for many. `detail` is as in `Scene`."""
    occupied = np.count_nonzero(aggregate[..., 0]) / detail**0.5
    area = COVERED_SHARE * aggregate.shape[0] * aggregate.shape[1] / max(occupied, 1)
    return float(min(np.sqrt(area / np.pi), MAX_RADIUS * detail))


def spread(aggregate: Aggregate, radius: float) -> Aggregate:
    """Add each pixel to a smooth-edged disc around it."""
    if radius < MIN_RADIUS:
        return aggregate
    y, x = _where(aggregate[..., 0] > 0)
    return _add_discs(np.zeros(aggregate.shape, np.float32), y, x, aggregate[y, x], radius)


def flatten_piles(aggregate: Aggregate, detail: int = 1) -> Aggregate:
    """Share out each pile of rows over a disc, whose area shows how many they are.

    A model puts the rows of which it is sure right on their node, so thousands may share a pixel.
    """
    crowded = crowded_count(aggregate)
    y, x = _where(aggregate[..., 0] > PILE_FACTOR * crowded)
    if not len(y):
        return aggregate
    piles, rest = aggregate[y, x], aggregate.astype(np.float32)
    rest[y, x] = 0
    radii = np.minimum(np.sqrt(piles[:, 0] / crowded / np.pi), MAX_RADIUS * detail)
    return _add_discs(rest, y, x, piles / (np.pi * radii[:, None] ** 2), radii)


def _where(chosen: NDArray[np.bool_]) -> tuple[Any, Any]:
    """As `np.nonzero`, which is many times slower in two dimensions."""
    return np.divmod(np.flatnonzero(chosen), chosen.shape[1])


def _add_discs(target: Aggregate, y: Any, x: Any, amounts: Any, radius: Any) -> Aggregate:
    """Add `amounts` (disc, channel) in place, with one radius or one for each disc."""
    reach, (height, width, _) = int(np.max(radius) + 0.5), target.shape
    for dy, dx in product(range(-reach, reach + 1), repeat=2):
        cover = np.clip(radius + 0.5 - np.hypot(dy, dx), 0, 1)
        v, u = y + dy, x + dx
        shown = (cover > 0) & (v >= 0) & (v < height) & (u >= 0) & (u < width)
        target[v[shown], u[shown]] += (np.reshape(cover, (-1, 1)) * amounts)[shown]
    return target
