"""The map's nodes for drawing: the node under each pixel, and the ranges of prototypes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial import KDTree
from scipy.spatial.distance import squareform

from armillary.kernels.compiler import compiled
from armillary.models.geometry import Geometry
from armillary.views.data.spaces import MapSpace, Window

BAND_LINES = 16


class Mesh:
    """The nodes of a map and the edges between neighbours."""

    def __init__(self, geometry: Geometry) -> None:
        self.points, self.edges = geometry.points, geometry.edges.astype(np.int64)
        self.spacing = float(geometry.spacing.min())
        period, cell, n_axes = geometry.period, geometry.cell, self.points.shape[1]
        self._period = np.zeros(n_axes) if period is None else period
        # Beyond a plane's border the nearest node is on the rim, but the place is outside its cell.
        corners = np.empty((0, n_axes)) if cell is None or period is not None else cell
        self._sides = (corners + np.roll(corners, 1, axis=0)) / 2
        self._reach = 1.7 * float(geometry.spacing.max())
        both_ways = np.concatenate([self.edges, self.edges[:, ::-1]])
        both_ways = both_ways[np.argsort(both_ways[:, 0], kind="stable")]
        self._starts = np.searchsorted(both_ways[:, 0], np.arange(len(self.points) + 1))
        self._neighbours = np.ascontiguousarray(both_ways[:, 1])

    def __len__(self) -> int:
        return len(self.points)

    def cells(self, space: MapSpace, window: Window) -> NDArray[np.int32]:
        """The nearest node to each pixel, (height, width); −1 off the map."""
        return at_pixels(self.nearest, space, window)

    def nearest(self, places: NDArray[Any]) -> NDArray[np.int32]:
        flat = places.reshape(-1, places.shape[-1])
        nodes = _walk(flat, self.points, self._period, self._starts, self._neighbours, self._sides)
        return nodes.reshape(places.shape[:-1])

    def blend(self, values: NDArray[Any], places: NDArray[Any]) -> NDArray[np.float64]:
        """Node values at any places (..., axis), weighted smoothly by distance. NaN off the map."""
        flat = places.reshape(-1, places.shape[-1])
        blended = _blend(flat, self.nearest(flat), self._around, self.points, values, self._reach)
        return blended.reshape(places.shape[:-1])

    @cached_property
    def _around(self) -> NDArray[np.intp]:
        return KDTree(self.points).query(self.points, range(1, min(len(self), 21) + 1))[1]

    def segments(self, space: MapSpace) -> NDArray[np.float64]:
        """The edges on the screen, (edge, end, 2), without those that cross a seam or a horizon."""
        ends = np.column_stack(space.project(*self.points.T))[self.edges]
        lengths = np.linalg.norm(ends[:, 0] - ends[:, 1], axis=1)
        return ends[lengths < 3 * np.nanmedian(lengths)] if len(ends) else ends


def at_pixels(function: Callable[[Any], Any], space: MapSpace, window: Window) -> NDArray[Any]:
    """A function of each pixel's place on the map. Narrow bands keep the temporary arrays small."""
    bands = (np.split(axis, range(BAND_LINES, len(axis), BAND_LINES)) for axis in window.centres())
    return np.concatenate([function(space.unproject(x, y)) for x, y in zip(*bands, strict=True)])


@compiled
def _walk(places: Any, points: Any, period: Any, starts: Any, neighbours: Any, sides: Any) -> Any:
    """Walk from the last pixel's node to ever nearer neighbours, which ends at the nearest node."""

    def square(place: int, node: int) -> float:
        total = 0.0
        for axis in range(len(period)):
            offset = places[place, axis] - points[node, axis]
            if period[axis] > 0:
                offset -= period[axis] * np.rint(offset / period[axis])
            total += offset * offset
        return total

    nodes, node = np.full(len(places), -1, np.int32), 0
    for place in range(len(places)):
        best, settled = square(place, node), -1
        while node != settled and not np.isnan(best):
            settled = node
            for other in neighbours[starts[settled] : starts[settled + 1]]:
                distance = square(place, other)
                if distance < best:
                    best, node = distance, other
        inside = not np.isnan(best)
        for side in range(len(sides)):
            x, y = sides[side, 0], sides[side, 1]
            along = (places[place, 0] - points[node, 0]) * x + (
                places[place, 1] - points[node, 1]
            ) * y
            inside &= along <= 1.000001 * (x * x + y * y)
        if inside:
            nodes[place] = node
    return nodes


@compiled
def _blend(places: Any, nodes: Any, around: Any, points: Any, values: Any, reach: float) -> Any:
    blended = np.full(len(places), np.nan)
    for place in np.flatnonzero(nodes >= 0):
        total, weights = 0.0, 0.0
        for node in around[nodes[place]]:
            square = 0.0
            for axis in range(points.shape[1]):
                square += (places[place, axis] - points[node, axis]) ** 2
            weight = max(1 - square / reach**2, 0.0) ** 4
            total, weights = total + weight * values[node], weights + weight
        blended[place] = total / weights
    return blended


def redundancy_order(prototypes: NDArray[Any]) -> NDArray[np.intp]:
    """Order features so that those whose planes look alike, or like negatives, lie together."""
    if prototypes.shape[1] < 3:
        return np.arange(prototypes.shape[1])
    centred = prototypes - prototypes.mean(axis=0)
    units = centred / np.maximum(np.linalg.norm(centred, axis=0), np.finfo(float).tiny)
    unlike = squareform(np.maximum(1 - np.abs(units.T @ units), 0), checks=False)
    return leaves_list(linkage(unlike, "average", optimal_ordering=True))


def within_usual(prototypes: NDArray[Any], hits: NDArray[Any]) -> NDArray[np.float64]:
    """Clip prototypes to the range that holds 99% of the rows. Empty nodes can lie far outside."""
    weights = hits if hits.any() else None
    ends = np.quantile(prototypes, [0.005, 0.995], axis=0, weights=weights, method="inverted_cdf")
    return np.clip(prototypes, *ends)


def shares_of_range(prototypes: NDArray[Any]) -> NDArray[np.float64]:
    """Rescale each feature from 0 at its lowest node to 1 at its highest."""
    above = prototypes - prototypes.min(axis=0)
    return above / np.maximum(above.max(axis=0), np.finfo(float).tiny)
