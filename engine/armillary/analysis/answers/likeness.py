"""The rows most like a given one. Each node's rows lie in a box, and far boxes are never opened."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from armillary.analysis.answers.listing import check_length, described, naming
from armillary.analysis.atlas import Atlas
from armillary.analysis.places.spaces import NODE
from armillary.analysis.rows.inspection import check_row
from armillary.analysis.rows.subsets import ROW_NUMBER
from armillary.catalogue.features.options import Names
from armillary.errors import ArmillaryError
from armillary.kernels.compiling import compiled

GAP_COST = 2.0  # the mean squared difference between two standardised values
MOST_ALIKE = 10_000
LOW, HIGH, GAP, END = range(4)  # the lines of a box; END is where its rows end in the order
# Numba has no half precision, so it looks values up by their bits.
with np.errstate(invalid="ignore"):
    _HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def look_alikes(placed: Any, row: int, count: int = 10, columns: Names = None) -> pd.DataFrame:
    """The rows of least root-mean-square `difference` over the scaled features that `row` has.

    The first search reads the features. Given an `Atlas`, later ones reuse what it holds.
    """
    atlas = Atlas.of(placed)
    check_length(count, MOST_ALIKE)
    names = naming(atlas, columns)
    if not (found := most_like(atlas, row, count, whole=True)):
        raise ArmillaryError(f"Row {row} has no measurement to share with another. Choose another.")
    return described(atlas, pd.DataFrame(found, columns=[ROW_NUMBER, "difference"]), names)


def most_like(atlas: Atlas, row: int, count: int, whole: bool = False) -> list[tuple[int, float]]:
    """Among the rows that the atlas holds. If those are a sample, `whole` reads them all."""
    table, vectors = atlas.table, atlas.vectors
    check_row(table, row)
    target = vectors.scaling.apply(vectors.of_row(row)).values[0]
    if np.isnan(target).all():
        return []
    if whole and vectors.stride > 1:
        arrays = [*map(table.aligned, vectors.lazy()), None, None]
    else:
        arrays = [*vectors.held, *_index(atlas)]
    found = table.reduce(_closest, arrays, target, count + 1)
    return [(other, gap) for gap, other in sorted(found) if other != row][:count]


def _index(atlas: Atlas) -> list[Any]:
    """For each held block, its rows in the order of their nodes, and the nodes' boxes."""
    if atlas.model is None:
        return [None, None]
    values, count = atlas.vectors.held[1], len(atlas.prototypes) + 1
    nodes = atlas.vectors.thinned(atlas.table.numbers(NODE))

    def make() -> list[da.Array]:
        boxes = da.blockwise(
            partial(_boxes, count),
            "rlf",
            *(nodes, "r", values, "rf"),
            new_axes={"l": 4},
            adjust_chunks={"r": count},
            meta=np.empty((0, 0, 0)),
        )
        return [nodes.map_blocks(_order, meta=np.empty(0, np.int32)), boxes]

    return atlas.table.memory.pinned("boxes", make)


def _order(nodes: Any) -> Any:
    return np.argsort(nodes, kind="stable").astype(np.int32)


def _boxes(count: int, nodes: Any, values: Any) -> Any:
    boxes, cells = np.empty((count, 4, values.shape[1])), nodes.astype(np.int32) + 1
    boxes[:, LOW], boxes[:, HIGH], boxes[:, GAP] = np.inf, -np.inf, np.inf
    boxes[:, END] = np.bincount(cells, minlength=count).cumsum()[:, None]
    _widen(boxes, cells, values.view(np.uint16), _HALVES)
    return boxes


@compiled
def _widen(boxes: Any, cells: Any, bits: Any, halves: Any) -> None:
    for row in range(len(bits)):
        box = boxes[cells[row]]
        for feature in range(bits.shape[1]):
            value = halves[bits[row, feature]]
            if np.isnan(value):
                box[GAP, feature] = GAP_COST
            else:
                box[LOW, feature] = min(box[LOW, feature], value)
                box[HIGH, feature] = max(box[HIGH, feature], value)


def _closest(
    target: Any, count: int, first_row: int, rows: Any, values: Any, order: Any, boxes: Any
) -> list[tuple[float, int]]:
    compared = np.flatnonzero(~np.isnan(target))
    if boxes is None:
        order, bounds, ends = np.arange(len(rows), dtype=np.int32), np.zeros(1), [len(rows)]
    else:
        outside = np.maximum(boxes[:, LOW] - target, target - boxes[:, HIGH]).clip(0)
        bounds, ends = np.minimum(outside**2, boxes[:, GAP])[:, compared].sum(1), boxes[:, END, 0]
    starts, bits = np.array([0, *ends], np.int64), values.view(np.uint16)
    places, sums = _least_sums(
        bits, _HALVES, target, compared, count, order, starts, bounds, bounds.argsort()
    )
    gaps = np.sqrt(sums / len(compared))
    return [(float(gap), int(rows[at])) for gap, at in zip(gaps, places, strict=True) if at >= 0]


@compiled
def _least_sums(
    bits: Any,
    halves: Any,
    target: Any,
    compared: Any,
    count: int,
    order: Any,
    starts: Any,
    bounds: Any,
    nearest_first: Any,
) -> Any:
    """Within a box, most rows are ruled out by their first few features."""
    places, sums, worst = np.full(count, -1), np.full(count, np.inf), 0
    for box in nearest_first:
        if bounds[box] >= sums[worst]:
            break
        for row in order[starts[box] : starts[box + 1]]:
            total, shared = 0.0, False
            for feature in compared:
                gap = halves[bits[row, feature]] - target[feature]
                shared |= not np.isnan(gap)
                total += GAP_COST if np.isnan(gap) else gap * gap
                if total >= sums[worst]:
                    break
            if shared and total < sums[worst]:
                places[worst], sums[worst] = row, total
                worst = int(sums.argmax())
    return places, sums
