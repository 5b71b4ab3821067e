"""The rows most like a given one."""

from bisect import bisect
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from armillary.analysis.answers.indexing import trees_of
from armillary.analysis.answers.kdtree import Nearest, Singles
from armillary.analysis.answers.listing import Listing, check_length
from armillary.analysis.atlas import Atlas
from armillary.analysis.rows.inspection import check_row
from armillary.analysis.rows.subsets import ROW_NUMBER
from armillary.catalogue.block import Block
from armillary.catalogue.features.options import Names
from armillary.errors import ArmillaryError
from armillary.estimators.scaling import Scaling
from armillary.fitting.blocks import Blocks, Part

MOST_ALIKE = 10_000
MOST_HELD_VALUES = 2**22  # so few are scanned in milliseconds, and need no index
FARTHEST = 1e15  # whose square is still a float32


def look_alikes(
    placed: Any, row: int | str, count: int = 10, columns: Names = None
) -> pd.DataFrame:
    """The rows of least root-mean-square `difference` over the scaled features that `row` has.

    `row` is a position from 0; or else an id or a name, which `"COLUMN=VALUE"` makes explicit.
    The first search of a large store leaves an index beside it if there is room, for later ones.
    """
    check_length(count, MOST_ALIKE)
    atlas = Atlas.of(placed)
    listing = Listing(atlas.table.given, atlas.table.schema, columns)
    position = listing.position_of(row)
    found = _others(nearest(atlas, position, count + 1, is_once=atlas is not placed), position)
    if not found:
        raise ArmillaryError(f"Row {row} has no measurement to share with another. Choose another.")
    table = listing.described(pd.DataFrame(found, columns=[ROW_NUMBER, "difference"]))
    table.attrs["like_row"] = position
    return table


def most_like(atlas: Atlas, row: int, count: int) -> list[tuple[int, float]]:
    """Positions and differences."""
    check_row(atlas.table, row)
    return _others(nearest(atlas, row, count + 1), row)


def nearest(atlas: Atlas, row: int, count: int, is_once: bool = False) -> Nearest:
    table = atlas.table
    if table.n_rows * len(atlas.vectors.names) <= MOST_HELD_VALUES:
        values = table.fact("scaled rows", lambda: np.asarray(_values(atlas)))
        return Nearest(values[row], count).scan(0, values)
    trees = table.fact("index", lambda: trees_of(atlas, partial(_values, atlas), is_once))
    if trees is None:
        values = _values(atlas)
        blocks = Blocks.of({"values": values})
        return blocks.reduce(_scan, np.asarray(values[row]), count, description="Searching")
    starts = list(trees)
    start = starts[bisect(starts, row) - 1]
    return Nearest(trees[start].values_of(row - start), count).search(trees)


def _others(found: Nearest, row: int) -> list[tuple[int, float]]:
    differences = np.sqrt(found.sums / max(found.has.sum(), 1)).tolist()
    pairs = zip(found.rows.tolist(), differences, strict=True)
    return [pair for pair in pairs if pair[0] != row][: found.count - 1]


def _values(atlas: Atlas) -> Any:
    vectors = atlas.vectors
    like = {"": np.empty((0, len(vectors.names)), np.float32)}
    return vectors.blocks().per_row(_scaled, vectors.scaling, like=like)[""]


def _scaled(scaling: Scaling, block: Block) -> dict[str, Singles]:
    return {"": scaling.apply(Block(block.values)).values.clip(-FARTHEST, FARTHEST)}


def _scan(target: Singles, count: int, part: Part) -> Nearest:
    return Nearest(target, count).scan(part.first_row, part.columns["values"])
