"""Rows listed by where they lie on the map, so that a close-up need not visit the rest."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from armillary.analysis.places.spaces import MAP_AXES, AllSky, Globe, Plane, Space, Window
from armillary.analysis.rows.table import Table
from armillary.kernels.compiling import compiled

FEWEST_ROWS = 10**6  # fewer are scanned in no time
MOST_SHARE = 0.2  # of the cells, or half that of the rows: more are faster to scan
_SIDES = {2: 128, 3: 48}  # cells along each axis
_PROBES = 16


def near(table: Table, space: Space, window: Window) -> tuple[NDArray[Any], da.Array] | None:
    """Runs of cells (run, start and stop) that cover a window, and the index; or None to scan."""
    n_axes = len(space.columns)
    on_map = space.columns == MAP_AXES[:n_axes] and isinstance(space, Plane | Globe | AllSky)
    repays = FEWEST_ROWS <= table.n_rows <= table.memory.budget / 40
    if not (repays and on_map):
        return None
    low, high = np.array([table.summary(axis).bounds(0) for axis in space.columns]).T
    side = _SIDES[n_axes]
    per_unit = side / (high - low)
    first, last = np.clip(np.floor((_box(space, window) - low) * per_unit), 0, side - 1).astype(int)
    if np.prod((last + 1 - first) / side) > MOST_SHARE:
        return None
    lines = np.meshgrid(*map(range, first[:-1], last[:-1] + 1))
    starts = np.ravel_multi_index([line.ravel() for line in lines], [side] * (n_axes - 1)) * side
    runs = starts[:, None] + [first[-1], last[-1] + 1]

    def build() -> da.Array:
        sizes = tuple(side**n_axes + 2 + size for size in table.chunks)
        columns = table.several(space.columns)
        sort = partial(_index, low, per_unit, side)
        return da.map_blocks(sort, *columns, chunks=(sizes,), meta=np.empty(0, np.int32))

    return runs, table.memory.get(("index", n_axes), build)


def _box(space: Any, window: Window) -> NDArray[np.float64]:
    """(least and greatest, axis) of all places in a window."""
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
    return _sorted(tuple(map(np.ascontiguousarray, columns)), low, per_unit, side)


@compiled
def _sorted(columns: Any, low: Any, per_unit: Any, side: int) -> Any:
    """A counting sort: where each cell's rows start, and then the rows. The unplaced come last."""
    n_rows, count = len(columns[0]), side ** len(columns)
    cells, index = np.zeros(n_rows, np.int32), np.zeros(count + 2 + n_rows, np.int32)
    for axis, column in enumerate(columns):
        for row in range(n_rows):
            along = min(max((column[row] - low[axis]) * per_unit[axis], 0), side - 1)
            cells[row] = (
                min(cells[row] * side + int(along), count) if np.isfinite(column[row]) else count
            )
    for row in range(n_rows):
        index[cells[row] + 1] += 1
    index[0] = count + 2
    for cell in range(count + 1):
        index[cell + 1] += index[cell]
    free = index[: count + 1].copy()
    for row in range(n_rows):
        index[free[cells[row]]] = row
        free[cells[row]] += 1
    return index


def narrowed(runs: NDArray[Any], index: NDArray[np.int32], blocks: Sequence[Any]) -> Sequence[Any]:
    """Blocks of columns, cut down to the rows in these cells if that repays."""
    spans = index[runs]
    if (count := int(np.diff(spans).sum())) > MOST_SHARE / 2 * len(blocks[-1]):
        return blocks
    return [block if block is None else _take(block, index, spans, count) for block in blocks]


@compiled
def _take(values: Any, index: Any, spans: Any, count: int) -> Any:
    taken, filled = np.empty(count, values.dtype), 0
    for span in range(len(spans)):
        for row in index[spans[span, 0] : spans[span, 1]]:
            taken[filled] = values[np.uint32(row)]
            filled += 1
    return taken
