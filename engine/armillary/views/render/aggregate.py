"""Aggregation of rows into pixels, histogram bins or nodes, with Datashader.

This module prepares what Datashader receives: it turns the sphere, applies the selection and
looks up the rows of a close-up in the index. An aggregate is an array (height, width, channel).
Channel 0 counts the rows, and the others depend on the `ColorColumn`:

- for numbers: the count of rows that have a value, and the sum of their values;
- for up to `MAX_CLASS_CHANNELS` classes: the count of each class;
- for more classes: the sums of red, green and blue, so that memory does not grow with them.

Each combination of reduction and dtypes is compiled separately. All views therefore go through
`_aggregate`, which uses only a few combinations.
"""

from typing import Any, NamedTuple

import dask.array as da
import datashader as ds
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.views.data.index import listed, near
from armillary.views.data.spaces import NODE, Bounds, Globe, Plane, Space, Window
from armillary.views.data.table import Table
from armillary.views.render.glyphs import Points, Polyline, bypixel

MAX_CLASS_CHANNELS = 8

Aggregate = NDArray[Any]


class ColorColumn(NamedTuple):
    """The column that colours the rows."""

    values: Any  # (row,): float32 numbers, or class codes
    class_colors: NDArray[np.uint8] | None = None  # (class, RGB), or None for numbers


def by_pixel(
    table: Table,
    space: Space,
    window: Window,
    color: ColorColumn | None,
    mask: da.Array | None,
    weights: da.Array | None = None,
) -> Aggregate:
    """Aggregate the rows in `mask`. With `weights`, each row counts by its weight."""
    values, class_colors = color or (None, None)
    arrays = [values, weights, mask, *table.several(space.columns)]
    if (found := near(table, space, window)) is None:
        return table.reduce(_of_block, arrays, space, window, class_colors)
    runs, index = found
    return table.reduce(_of_close_up, [index, *arrays], runs, space, window, class_colors)


def by_node(
    table: Table, n_nodes: int, color: ColorColumn | None, mask: da.Array | None
) -> Aggregate:
    """Aggregate the rows in `mask` by their node, as (node, channel)."""
    bounds = (-0.5, n_nodes - 0.5)
    return by_pixel(table, Plane((NODE, NODE)), Window(bounds, bounds, n_nodes, 1), color, mask)[0]


def histogram(
    table: Table,
    column: str,
    bounds: Bounds,
    n_bins: int,
    mask: da.Array | None,
    classes: str | None = None,
) -> NDArray[Any]:
    """Count rows as (class, bin). Without a column of `classes`, all rows are one class."""
    x = table.numbers(column)
    if classes is None:
        y, window = x, Window(bounds, bounds, n_bins, 1)
    else:
        count = len(table.classes(classes).labels)
        y, window = table.codes(classes), Window(bounds, (-0.5, count - 0.5), n_bins, count)
    return table.reduce(_of_block, [None, None, mask, x, y], Plane(), window, None)[..., 0]


def of_points(
    x: NDArray[Any], y: NDArray[Any], window: Window, color: ColorColumn | None
) -> Aggregate:
    """Aggregate points that are in memory."""
    return _aggregate(Points, window, x, y, color)


def of_lines(
    x: NDArray[Any], heights: NDArray[Any], window: Window, color: ColorColumn | None
) -> Aggregate:
    """Aggregate a line through each row of `heights` (row, point). NaN breaks a line."""
    if not len(heights):
        return of_points(np.empty(0, np.float32), np.empty(0, np.float32), window, color)
    # One long line with breaks, because Datashader would compile anew for each number of columns.
    y = np.column_stack([heights, np.full(len(heights), np.nan)]).ravel()
    color = color and color._replace(values=color.values.repeat(len(x) + 1))
    return _aggregate(Polyline, window, np.tile(np.append(x, np.nan), len(heights)), y, color)


def _of_close_up(
    runs: Any, space: Space, window: Window, class_colors: Any, first_row: int, *blocks: Any
) -> Aggregate:
    """Aggregate only the rows that the index lists near the window."""
    index, *arrays = blocks
    if (found := listed(runs, index)) is not None:
        rows, coordinates = found
        arrays = [*_take(arrays[:3], rows), *coordinates]
    return _of_block(space, window, class_colors, first_row, *arrays)


def _of_block(
    space: Space, window: Window, class_colors: Any, first_row: int, *arrays: Any
) -> Aggregate:
    """`arrays` are the colour values, the weights, the mask and the columns of the space."""
    values, weights, mask, *columns = arrays
    if mask is not None:
        values, weights, *columns = _take([values, weights, *columns], np.flatnonzero(mask))
    x, y = space.project(*columns)
    if isinstance(space, Globe):
        # Dropping the far side here is faster than Datashader's test of each row.
        values, weights, x, y = _take([values, weights, x, y], np.flatnonzero(~np.isnan(x)))
    color = None if values is None else ColorColumn(values, class_colors)
    return _aggregate(Points, window, x, y, color, weights)


def _take(arrays: Any, rows: Any) -> list[Any]:
    return [None if array is None else array.take(rows) for array in arrays]


def _aggregate(
    glyph: type[Points | Polyline],
    window: Window,
    x: NDArray[Any],
    y: NDArray[Any],
    color: ColorColumn | None,
    weights: NDArray[Any] | None = None,
) -> Aggregate:
    dtype = np.result_type(x, y, np.float32)
    columns: dict[str, Any] = {
        "x": np.require(x, dtype, ["C", "W"]),
        "y": np.require(y, dtype, ["C", "W"]),
    }
    rows = ds.count()
    if weights is not None:
        columns["weight"], rows = np.require(weights, np.float32, ["C", "W"]), ds.sum("weight")

    def draw(reduction: Any) -> Any:
        canvas = ds.Canvas(window.width, window.height, _floats(window.x), _floats(window.y))
        return bypixel(pd.DataFrame(columns, copy=False), canvas, glyph("x", "y"), reduction)

    if color is None:
        return _zero_if_empty(draw(rows).values)[..., None]
    values, class_colors = color

    def total(name: str, amount: NDArray[Any]) -> Any:
        columns[name] = np.require(
            amount if weights is None else amount * weights, "f4", ["C", "W"]
        )
        return ds.sum(name)

    if class_colors is None:
        known = ds.count("value") if weights is None else total("known", ~np.isnan(values))
        reductions = {"rows": rows, "known": known, "value": total("value", values)}
    elif (n_classes := len(class_colors)) > MAX_CLASS_CHANNELS:
        channels = zip("rgb", class_colors.T, strict=True)
        reductions = {"rows": rows} | {name: total(name, of.take(values)) for name, of in channels}
    else:
        # Each number of categories is compiled separately, so only two are used.
        # Category 0 has no rows, which leaves room for the total without a copy.
        categories = range(1 + (3 if n_classes <= 3 else MAX_CLASS_CHANNELS))
        columns["class"] = pd.Categorical.from_codes(values.astype(np.int8) + 1, categories)
        counts = _zero_if_empty(draw(ds.by("class", rows)).values)
        counts[..., 0] = np.einsum("yxc->yx", counts)
        return counts[..., : 1 + n_classes]
    sums = draw(ds.summary(**reductions))
    return np.moveaxis(_zero_if_empty(np.stack([sums[name].values for name in reductions])), 0, -1)


def _zero_if_empty(pixels: NDArray[Any]) -> NDArray[Any]:
    """Datashader's sum of no rows is NaN. No sum is negative here."""
    return np.fmax(pixels, 0, out=pixels) if pixels.dtype.kind == "f" else pixels


def _floats(bounds: Bounds) -> Bounds:
    return float(bounds[0]), float(bounds[1])
