"""A grid of hexagons over a 2-D layout, laid out and numbered as in the R package quollr."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.kernels.compiler import compiled
from armillary.models.geometry import Floats

BUFFER = 0.1
MAX_BINS = 2**20
RISE = math.sqrt(3) / 2  # from one row of hexagons to the next, in their widths

Pair = tuple[float, float]


@dataclass(frozen=True)
class Honeycomb:
    """In the layout's own units. Bins count from 0 along rows. Odd rows lie half a bin right."""

    origin: Pair  # the centre of bin 0
    width: float
    columns: int
    rows: int

    @classmethod
    def over(
        cls, low: Pair, high: Pair, columns: int, buffer: float = BUFFER, shift: Pair = (0, 0)
    ) -> Self:
        """`shift` moves the origin left and down by shares of a bin. A bin is added to make up."""
        span = high[0] - low[0]
        ratio = (high[1] - low[1]) / span
        height = ratio + buffer * (1 + ratio)
        rows = math.ceil(1 + height * (columns - 1) / (RISE * (1 + 2 * buffer)))
        if rows * columns > MAX_BINS:
            raise ArmillaryError(
                f"{columns:,} bins across need {rows:,} up, and a grid holds at most "
                f"{MAX_BINS:,}. Choose fewer, or give the layout's longer axis first."
            )
        width = span * height / (RISE * (rows - 1))
        x = low[0] - buffer * span - shift[0] * width
        y = low[1] - buffer * ratio * span - shift[1] * width * RISE
        return cls((x, y), width, columns + (shift[0] > 0), rows + (shift[1] > 0))

    def __len__(self) -> int:
        return self.columns * self.rows

    @property
    def right(self) -> float:
        """Where the hexagons end. Points beyond join the last ones."""
        return self.origin[0] + self.columns * self.width

    def centres(self, bins: NDArray[Any]) -> Floats:
        row, column = np.divmod(bins, self.columns)
        return self.width * np.stack([column + row % 2 / 2, row * RISE], axis=-1) + self.origin

    def corners(self, bins: NDArray[Any]) -> Floats:
        """(bin, 6, 2), anticlockwise from the top."""
        angles = np.radians(90 + 60 * np.arange(6))
        around = np.column_stack([np.cos(angles), np.sin(angles)]) * self.width / math.sqrt(3)
        return self.centres(bins)[:, None] + around

    def locate(self, places: NDArray[Any]) -> NDArray[np.int64]:
        """The nearest bin to each of (point, 2), the lower one on a tie; −1 for NaN."""
        return _locate((places - np.array(self.origin)) / self.width, self.columns, self.rows)

    def edges(self, bins: NDArray[Any]) -> NDArray[np.intp]:
        """(edge, 2): the positions of those sorted `bins` that share a side."""
        row, column = np.divmod(bins, self.columns)
        pairs = []
        for rise, beside in (0, column + 1), (1, column + row % 2 - 1), (1, column + row % 2):
            other = (row + rise) * self.columns + beside
            joined = (beside >= 0) & (beside < self.columns) & np.isin(other, bins)
            pairs.append(np.c_[np.flatnonzero(joined), np.searchsorted(bins, other[joined])])
        return np.concatenate(pairs)


@compiled
def _locate(places: Any, columns: int, rows: int) -> Any:
    """The nearest centre lies in the row below a point or in the row above it."""
    bins = np.full(len(places), -1)
    for point in range(len(places)):
        x, y, least = places[point, 0], places[point, 1], np.inf
        if not np.isfinite(x + y):
            continue
        below = int(min(max(y / RISE, 0), rows - 2))
        for row in range(below, below + 2):
            along = x - row % 2 / 2
            column = int(min(max(np.ceil(along - 0.5), 0), columns - 1))
            square = (along - column) ** 2 + (y - row * RISE) ** 2
            if square < least:
                least, bins[point] = square, row * columns + column
    return bins
