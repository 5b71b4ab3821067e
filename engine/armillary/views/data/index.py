"""A spatial index of the rows on the map, so that a close-up need not read the others."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled
from armillary.views.data.spaces import MAP_AXES, AllSky, Globe, Plane, Space, Window
from armillary.views.data.table import Table

MIN_ROWS = 10**6  # for fewer rows, reading them all is fast enough
MAX_SHARE = 0.2  # of the cells or of the rows: more are faster to scan
_SIDES = {2: 128, 3: 48}  # cells along each axis
_PROBES = 16


def near(table: Table, space: Space, window: Window) -> tuple[NDArray[Any], da.Array] | None:
    """Runs of cells (run, start and stop) that cover a window, and the index; or None to scan."""
    n_axes = len(space.columns)
    on_map = space.columns == MAP_AXES[:n_axes] and isinstance(space, Plane | Globe | AllSky)
    is_worthwhile = MIN_ROWS <= table.n_rows <= table.memory.budget / 64
    if not (is_worthwhile and on_map):
        return None
    low, high = np.array([table.summary(axis).bounds(0) for axis in space.columns]).T
    side = _SIDES[n_axes]
    per_unit = side / (high - low)
    first, last = np.clip(np.floor((_box(space, window) - low) * per_unit), 0, side - 1).astype(int)
    if np.prod((last + 1 - first) / side) > MAX_SHARE:
        return None
    lines = np.meshgrid(*map(range, first[:-1], last[:-1] + 1))
    starts = np.ravel_multi_index([line.ravel() for line in lines], [side] * (n_axes - 1)) * side
    runs = starts[:, None] + [first[-1], last[-1] + 1]

    def build() -> da.Array:
        sizes = tuple(side**n_axes + 1 + size for size in table.chunks)
        columns = table.several(space.columns)
        sort = partial(_index, low, per_unit, side)
        return da.map_blocks(
            sort, *columns, chunks=(sizes, 1 + n_axes), new_axis=1, meta=np.empty((0, 0), np.int32)
        )

    return runs, table.memory.get(("index", n_axes), build)


def _box(space: Any, window: Window) -> NDArray[np.float64]:
    """The bounding box (low and high, axis) of the map coordinates in a window."""
    if isinstance(space, Plane):
        return np.array([window.x, window.y]).T
    x, y = np.meshgrid(*(np.linspace(*ends, _PROBES) for ends in (window.x, window.y)))
    beyond = np.maximum(np.hypot(x / space.reach[0], y / space.reach[1]) + 1e-12, 1)
    places = space.unproject(x / beyond, y / beyond)  # a probe off the sphere moves to its rim
    # Between probes the surface can bulge, but by less than their distance.
    slack = max(np.linalg.norm(np.diff(places, axis=axis), axis=-1).max() for axis in (0, 1))
    slack += 1e-5  # rows are drawn in single precision
    return np.array([places.min(axis=(0, 1)) - slack, places.max(axis=(0, 1)) + slack])


def _index(low: Any, per_unit: Any, side: int, *columns: NDArray[Any]) -> NDArray[np.int32]:
    cells = np.zeros(len(columns[0]), np.int32)
    for column, least, scale in zip(columns, low, per_unit, strict=True):
        _refine(cells, column, least, scale, side)
    bits = tuple(np.ascontiguousarray(column).view(np.int32) for column in columns)
    return _sorted(cells, side ** len(columns), bits)


@compiled
def _refine(cells: Any, column: Any, least: float, scale: float, side: int) -> None:
    """Split the cells along one more axis. A row without coordinates may go in any cell."""
    for row in range(len(cells)):
        along = (column[row] - least) * scale
        cells[row] = cells[row] * side + np.int32(min(along, side - 1.0) if along > 0 else 0.0)


@compiled
def _sorted(cells: Any, count: int, columns: Any) -> Any:
    """A counting sort. The first lines say where each cell starts; then comes a line for each row.

    It holds the row's number and the bits of its coordinates, because gathering those from all
    over the table would take longer than the rest of a redraw.
    """
    starts = np.zeros(count + 1, np.int32)
    for cell in cells:
        starts[cell + 1] += 1
    starts = count + 1 + np.cumsum(starts)
    index = np.zeros((count + 1 + len(cells), 1 + len(columns)), np.int32)
    index[: count + 1, 0] = starts
    for row, cell in enumerate(cells):
        line = starts[cell]
        starts[cell] += 1
        index[line, 0] = row
        for axis in range(len(columns)):
            index[line, 1 + axis] = columns[axis][row]
    return index


def listed(runs: NDArray[Any], index: NDArray[np.int32]) -> tuple[NDArray[Any], Any] | None:
    """The rows in these cells, and their places (axis, row); or None if a scan is faster."""
    spans = index[runs, 0]
    if (count := int(np.diff(spans).sum())) > MAX_SHARE * len(index):
        return None
    lines = _take(index, spans, count)
    return lines[0], lines[1:].view(np.float32)


@compiled
def _take(index: Any, spans: Any, count: int) -> Any:
    taken, filled = np.empty((index.shape[1], count), np.int32), 0
    for span in range(len(spans)):
        lines = index[spans[span, 0] : spans[span, 1]]
        for column in range(index.shape[1]):
            into = taken[column, filled : filled + len(lines)]
            for line in range(len(lines)):
                into[line] = lines[line, column]
        filled += len(lines)
    return taken
