"""The rows most like a given one."""

from bisect import bisect
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from armillary.analysis.answers.indexing import home_of, trees_of
from armillary.analysis.answers.kdtree import Nearest, Singles
from armillary.analysis.answers.listing import check_length, described, naming, position_of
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
    The first search of a large store leaves an index beside it, and later ones read little.
    """
    atlas = Atlas.of(placed)
    check_length(count, MOST_ALIKE)
    names, position = naming(atlas, columns), position_of(atlas, row)
    if not (found := most_like(atlas, position, count, once=atlas is not placed)):
        raise ArmillaryError(f"Row {row} has no measurement to share with another. Choose another.")
    table = described(atlas, pd.DataFrame(found, columns=[ROW_NUMBER, "difference"]), names)
    table.attrs["like_row"] = position
    return table


def most_like(atlas: Atlas, row: int, count: int, once: bool = False) -> list[tuple[int, float]]:
    """Positions and differences. `once` spares an index that no later search could find."""
    check_row(atlas.table, row)
    found = nearest(atlas, row, count + 1, once)
    differences = np.sqrt(found.sums / max(found.has.sum(), 1)).tolist()
    pairs = zip(found.rows.tolist(), differences, strict=True)
    return [pair for pair in pairs if pair[0] != row][:count]


def nearest(atlas: Atlas, row: int, count: int, once: bool = False) -> Nearest:
    table, vectors = atlas.table, atlas.vectors
    if table.n_rows * len(vectors.names) <= MOST_HELD_VALUES:
        values = table.fact("scaled rows", lambda: np.asarray(_values(atlas)))
        return Nearest(values[row], count).scan(0, values)
    if once and home_of(atlas) is None:
        target = _scaled(vectors.scaling, vectors.of_row(row))[""][0]
        blocks = Blocks.of({"values": _values(atlas)})
        return blocks.reduce(_scan, target, count, description="Searching")
    trees = table.fact("index", lambda: trees_of(atlas, partial(_values, atlas)))
    starts = list(trees)
    start = starts[bisect(starts, row) - 1]
    return Nearest(trees[start].values_of(row - start), count).search(trees)


def _values(atlas: Atlas) -> da.Array:
    vectors = atlas.vectors
    like = {"": np.empty((0, len(vectors.names)), np.float32)}
    return vectors.blocks().per_row(_scaled, vectors.scaling, like=like)[""]


def _scaled(scaling: Scaling, block: Block) -> dict[str, Singles]:
    return {"": scaling.apply(Block(block.values)).values.clip(-FARTHEST, FARTHEST)}


def _scan(target: Singles, count: int, part: Part) -> Nearest:
    return Nearest(target, count).scan(part.first_row, part.columns["values"])
