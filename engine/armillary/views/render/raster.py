"""Passes that add rows up by pixel, by bin or by node.

The pixels are those of Datashader's `Canvas.points`. They are found here because one scan must
also turn the sphere, apply the selection and mix any number of classes, all without a copy.
"""

from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled
from armillary.views.data.index import listed, near
from armillary.views.data.spaces import NODE, Bounds, Space, Window
from armillary.views.data.table import Table, tiles

CLICK_PIXELS = 12


class Paint(NamedTuple):
    """What each row adds to its pixel: the four numbers that its code looks up. The first is 1."""

    codes: Any  # (row,) uint16
    amounts: NDArray[np.uint8]  # (code, 4)


def by_pixel(
    table: Table, space: Space, window: Window, paint: Paint | None, mask: da.Array | None
) -> NDArray[Any]:
    """Totals (height, width, 4) of the paint of the rows in `mask`; with no paint, 1: counts."""
    columns = table.several(space.columns)
    totals = _totals(
        table, _Pixels(space, window), columns, paint, mask, near(table, space, window)
    )
    return totals.reshape(window.height, window.width, -1)


def of_points(x: NDArray[Any], y: NDArray[Any], window: Window, paint: Paint | None) -> Any:
    """The same totals, of points in memory."""
    codes, amounts = paint or (None, None)
    totals = _add_block(_Pixels(None, window), amounts, np.uint32, 0, codes, None, x, y)
    return totals.reshape(window.height, window.width, -1)


def by_node(table: Table, n_nodes: int, paint: Paint | None, mask: da.Array | None) -> NDArray[Any]:
    """Totals (node, 4 or 1)."""
    return _totals(table, _Numbered(n_nodes), [table.numbers(NODE)], paint, mask)


def histogram(
    table: Table,
    column: str,
    bounds: Bounds,
    n_bins: int,
    mask: da.Array | None,
    classes: str | None = None,
) -> NDArray[Any]:
    """Counts (class, bin): one row of them, unless a column of `classes` is named."""
    values = table.numbers(column)
    if classes is None:
        second, window = values, Window(bounds, bounds, n_bins, 1)
    else:
        count = len(table.classes(classes).labels)
        second, window = table.codes(classes), Window(bounds, (-0.5, count - 0.5), n_bins, count)
    totals = _totals(table, _Pixels(None, window), [values, second], None, mask)
    return totals.reshape(-1, n_bins)


def row_at(table: Table, space: Space, window: Window, x: float, y: float) -> int | None:
    """The row drawn nearest to a click, if any is within reach."""
    columns = table.several(space.columns)
    found = table.reduce(_near_click, columns, space, (x, y), window.pixel)
    return min(found)[1] if found else None


def _near_click(
    space: Space, click: Bounds, pixel: Bounds, first_row: int, *columns: NDArray[Any]
) -> list[tuple[float, int]]:
    found = []
    for tile in tiles(len(columns[0])):
        x, y = space.project(*(column[tile] for column in columns))
        squares = ((x - click[0]) / pixel[0]) ** 2 + ((y - click[1]) / pixel[1]) ** 2
        near = np.flatnonzero(squares <= CLICK_PIXELS**2)
        if len(near):
            best = near[squares[near].argmin()]
            found.append((float(squares[best]), int(first_row + tile.start + best)))
    return found


class _Pixels(NamedTuple):
    space: Space | None
    window: Window

    @property
    def size(self) -> int:
        return self.window.width * self.window.height

    def of(self, *values: NDArray[Any]) -> NDArray[np.int32]:
        x, y = self.space.project(*values) if self.space else values
        return locate(x, y, self.window)


class _Numbered(NamedTuple):
    size: int

    def of(self, *values: NDArray[Any]) -> NDArray[np.int32]:
        return values[0]


def _totals(
    table: Table,
    bins: _Pixels | _Numbered,
    columns: list[da.Array],
    paint: Paint | None,
    mask: da.Array | None,
    shortlist: tuple[NDArray[Any], da.Array] | None = None,
) -> NDArray[Any]:
    greatest = table.n_rows * (1 if paint is None else 255)
    dtype = np.promote_types(np.min_scalar_type(greatest), np.uint32).type
    codes, amounts = paint or (None, None)
    if shortlist is None:
        return table.reduce(_add_block, [codes, mask, *columns], bins, amounts, dtype)
    runs, index = shortlist
    return table.reduce(_add_listed, [index, codes, mask, *columns], runs, bins, amounts, dtype)


def _add_listed(
    runs: Any, bins: Any, amounts: Any, dtype: type, first_row: int, index: Any, *blocks: Any
) -> NDArray[Any]:
    if (found := listed(runs, index)) is None:
        return _add_block(bins, amounts, dtype, first_row, *blocks)
    rows, columns = found
    pixels = np.concatenate([bins.of(*columns[:, tile]) for tile in tiles(len(rows) or 1)])
    in_view = _chosen(pixels, None)
    codes, mask = (
        None if block is None else block.take(rows.take(in_view)) for block in blocks[:2]
    )
    return _add_block(
        _Numbered(bins.size), amounts, dtype, first_row, codes, mask, pixels.take(in_view)
    )


def _add_block(
    bins: _Pixels | _Numbered,
    amounts: Any,
    dtype: type,
    first_row: int,
    codes: Any,
    mask: Any,
    *columns: NDArray[Any],
) -> NDArray[Any]:
    totals: NDArray[Any] = np.zeros((bins.size, 1 if codes is None else 4), dtype)
    words = None if codes is None else amounts.astype(dtype).view(np.uint64)
    for tile in tiles(len(columns[0])):
        places = bins.of(*(column[tile] for column in columns))
        chosen = _chosen(places, None if mask is None else mask[tile])
        if codes is None:
            _count(places, chosen, totals)
        else:
            _add(places, chosen, codes[tile], words, totals.view(np.uint64))
    return totals


def locate(x: NDArray[Any], y: NDArray[Any], window: Window) -> NDArray[np.int32]:
    """The flat index of each point's pixel; −1 outside the window or if missing."""
    return _locate(x, y, *map(float, (*window.x, *window.y)), window.width, window.height)


@compiled
def _locate(
    x: Any, y: Any, left: float, right: float, low: float, high: float, width: int, height: int
) -> Any:
    per_x, per_y = width / (right - left), height / (high - low)
    places = np.empty(len(x), np.int32)
    for i in range(len(x)):
        inside = (x[i] >= left) & (x[i] <= right) & (y[i] >= low) & (y[i] <= high)
        column = np.int32(min((x[i] - left) * per_x, width - 1.0) if inside else -1.0)
        line = np.int32(min((y[i] - low) * per_y, height - 1.0) if inside else 0.0)
        places[i] = line * np.int32(width) + column
    return places


@compiled
def _chosen(places: Any, mask: Any) -> Any:
    """The rows to add. Listing them first spares the adding loops a branch they cannot predict."""
    chosen, count = np.empty(len(places), np.uint32), np.uint64(0)
    for i in range(len(places)):
        chosen[count] = i
        count += np.uint64((places[i] >= 0) & (True if mask is None else mask[i]))
    return chosen[:count]


@compiled
def _count(places: Any, chosen: Any, totals: Any) -> None:
    for i in chosen:
        totals[np.uint32(places[i]), 0] += 1


@compiled
def _add(places: Any, chosen: Any, codes: Any, amounts: Any, totals: Any) -> None:
    """In 64-bit words, so that narrow totals are added two at a time."""
    is_wide = amounts.shape[1] == 4
    for i in chosen:
        place, code = np.uint32(places[i]), codes[i]
        totals[place, 0] += amounts[code, 0]
        totals[place, 1] += amounts[code, 1]
        if is_wide:
            totals[place, 2] += amounts[code, 2]
            totals[place, 3] += amounts[code, 3]
