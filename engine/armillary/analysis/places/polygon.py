"""Which points lie inside an outline drawn by hand."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiling import compiled

BANDS = 512


class Polygon:
    """An outline under the even-odd rule. A point meets only the edges at its own height."""

    def __init__(self, xs: Any, ys: Any) -> None:
        start = np.column_stack([xs, ys]).astype(np.float64)
        self.low, self.high = start.min(axis=0), start.max(axis=0)
        edges = np.hstack([start, np.roll(start, -1, axis=0)])
        edges = edges[edges[:, 1] != edges[:, 3]]
        self.per_height = BANDS / ((self.high[1] - self.low[1]) or 1)
        ends = np.sort(((edges[:, 1::2] - self.low[1]) * self.per_height).astype(int), axis=1)
        bands = np.arange(BANDS + 1)[:, None]
        band, edge = np.nonzero((ends[:, 0] <= bands) & (bands <= ends[:, 1]))
        self.edges = edges[edge]
        self.starts = np.searchsorted(band, np.arange(BANDS + 2))

    def contains(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.bool_]:
        return _contains(x, y, self.low, self.high, self.per_height, self.starts, self.edges)


@compiled
def _contains(
    x: Any, y: Any, low: Any, high: Any, per_height: float, starts: Any, edges: Any
) -> Any:
    (left, bottom), (right, top) = low, high
    inside = np.empty(len(x), np.bool_)
    for at in range(len(x)):
        inside[at] = (x[at] >= left) & (x[at] <= right) & (y[at] >= bottom) & (y[at] <= top)
    for i in np.flatnonzero(inside):
        band, odd = int((y[i] - bottom) * per_height), False
        for edge in range(starts[band], starts[band + 1]):
            x0, y0, x1, y1 = edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3]
            to_the_left = ((x[i] - x0) * (y1 - y0) < (y[i] - y0) * (x1 - x0)) == (y1 > y0)
            odd ^= ((y0 > y[i]) != (y1 > y[i])) & to_the_left
        inside[i] = odd
    return inside
