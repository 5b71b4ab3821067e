"""Finds the rows most similar to a given one, with a stored index of k-d trees for large tables.

Similar rows can lie in any block of a store, so the index is a sorted copy of the scaled features.
"""

import json
import logging
import os
from bisect import bisect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from shutil import disk_usage
from threading import Lock
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from dask.base import tokenize
from dask.utils import format_bytes
from toolz import partition_all

from armillary import progress
from armillary.analysis.projection import Projection
from armillary.analysis.row_list import ROW_NUMBER, RowList, check_length
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.scaling import Scaling
from armillary.features.options import Names, Rules
from armillary.kernels.neighbors import KdTree, NearestRows, Singles
from armillary.options.analysis import LookAlikeOptions
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, Part
from armillary.store.atomic import is_store, replacing
from armillary.store.columns import block_rows, source_name
from armillary.store.files import scratch_folder
from armillary.store.links import origin_of
from armillary.store.stores import store_attrs

LAYOUT = "k-d trees 1"
TREE_VALUES, MAX_TREE_ROWS = 2**24, 2**20
VALUE_BYTES, ROW_BYTES = 4.3, 4
MAX_OF_DISK = 0.25  # of what is free
TREES_AT_ONCE = 4  # each is held in this process's memory until it is written

log = logging.getLogger(__name__)
_building = Lock()  # an explorer's visitors share one index
_scratch = cache(scratch_folder)


def _home_of(dataset: xr.Dataset) -> Path | None:
    """The index's path beside the store, or None unless the dataset is a whole store."""
    if not is_store(store := Path(source_name(dataset)).expanduser().resolve()):
        return None
    attrs = store_attrs(store)
    is_whole = (attrs["id"], attrs["layout"]["rows"]) == (
        dataset.attrs.get("id"),
        dataset.sizes.get("row"),
    )
    return store.with_name(f"{store.name}.alike") if is_whole else None


def trees_of(
    projection: Projection, values: Callable[[], Any], is_once: bool
) -> dict[int, KdTree] | None:
    """The index's trees by their first rows, or None if there is nowhere to put an index.

    A missing index is built from `values()`. If the search `is_once`, no temporary one is built.
    """
    if (home := _home_of(projection.dataset)) is None and is_once:
        return None
    facts, paths = _facts(projection), [home] if home else []
    paths += [] if is_once else [_scratch() / tokenize(facts)]
    with _building:
        for path in paths:
            # A column that has been added since changes no feature.
            if (known := _facts_in(path)) and known.items() <= facts.items():
                return _read(path)
        for path in paths:
            try:
                _write(path, values(), facts)
            except ArmillaryError as error:
                log.warning(f"Searching without an index in {path}. {error}")
            else:
                return _read(path)
    return None


def _facts(projection: Projection) -> dict[str, str]:
    """Everything that the scaled features depend on, by which a stale index is recognised."""
    dataset, space = projection.dataset, projection.space
    facts = {
        "layout": LAYOUT,
        "features": json.dumps([space.features.to_dict(), projection.space_input[1]]),
        "scaling": json.dumps([space.scaling.center.tolist(), space.scaling.scale.tolist()]),
    }
    for name, variable in dataset.variables.items():
        origin = origin_of(variable)
        known_by = (origin.link.id, origin.column) if origin else variable.data
        facts[f"column {name}"] = tokenize(known_by)
    return facts


def _facts_in(path: Path) -> dict[str, str] | None:
    try:
        return json.loads(pa.ipc.open_file(pa.memory_map(str(path))).schema.metadata[b"alike"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _claim_room(path: Path, n_rows: int, width: int) -> None:
    """Announce the index, which the user did not ask for, and refuse to fill the disk with it."""
    size, free = round(n_rows * (VALUE_BYTES * width + ROW_BYTES)), disk_usage(path.parent).free
    if size > free * MAX_OF_DISK:
        raise ArmillaryError(
            f"It would take {format_bytes(size)}, of only {format_bytes(free)} that are free."
        )
    log.warning(
        f"Writing an index of {format_bytes(size)} to {path}, so that later searches read few "
        "rows. You may delete it."
    )


def _write(path: Path, values: Any, facts: dict[str, str]) -> None:
    if not isinstance(values, da.Array):
        values = da.from_array(values, (block_rows([values]), -1), name=False)
    most_rows = min(TREE_VALUES // values.shape[1], MAX_TREE_ROWS)
    runs = partition_all(max(most_rows // max(values.chunks[0]), 1), values.to_delayed().ravel())
    kinds = [(name, pa.int32() if name == "rows" else pa.float32()) for name in KdTree._fields]
    columns = [(name, pa.list_(kind)) for name, kind in kinds]
    columns += [("shapes", pa.list_(pa.list_(pa.int64()))), ("n_rows", pa.int64())]
    schema = pa.schema(columns, {"alike": json.dumps(facts)})
    if path.exists() and _facts_in(path) is None:
        raise ArmillaryError("That is another file, or a damaged index. Move or delete it.")
    with replacing(path, overwrite=True) as draft:
        _claim_room(path, *values.shape)
        with (
            pa.ipc.new_file(str(draft), schema) as file,
            progress.bar("Indexing", len(values)) as bar,
        ):
            for tasks in partition_all(TREES_AT_ONCE, map(dask.delayed(_grown), runs)):
                for line in dask.compute(*tasks):
                    file.write_batch(line.cast(schema))
                    bar.update(line["n_rows"][0].as_py())


def _grown(blocks: tuple[Any, ...]) -> pa.RecordBatch:
    """One tree, flattened into a record of the index file."""
    values = np.concatenate(blocks)
    tree = KdTree.of(values)
    line = {
        name: pa.ListArray.from_arrays([0, part.size], part.ravel())
        for name, part in tree._asdict().items()
    }
    return pa.record_batch(line | {"shapes": [[p.shape for p in tree]], "n_rows": [len(values)]})


def _read(path: Path) -> dict[int, KdTree]:
    trees, first_row = {}, 0
    for line in pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches():
        shapes = zip(KdTree._fields, line["shapes"][0].as_py(), strict=True)
        trees[first_row] = KdTree(
            *(line[n].values.to_numpy().reshape(shape) for n, shape in shapes)
        )
        first_row += line["n_rows"][0].as_py()
    return trees


MAX_ALIKE = 10_000
MAX_HELD_VALUES = 2**22  # so few are scanned in milliseconds, and need no index
FARTHEST = 1e15  # the largest scaled value, so that its square fits in float32


@takes(LookAlikeOptions)
def look_alikes(
    placed: Any,
    row: int | str,
    count: int = LookAlikeOptions.count,
    columns: Names = None,
    *,
    missing: Rules = None,
    **limits: Any,
) -> pd.DataFrame:
    """Find the rows that are most similar to a given row.

    The first search of a large store writes an index beside it, if there is room, for later ones.

    Parameters
    ----------
    placed : Dataset or path
        A projection.

    Returns
    -------
    pandas.DataFrame
        The rows, most similar first. `difference` is the root-mean-square difference over the
        scaled features that `row` has.

    Examples
    --------
    >>> import armillary as arm
    >>> sky = arm.simulate(rows=500)
    >>> projection = arm.SOM(grid=(4, 4)).fit(sky).project(sky)
    >>> len(arm.look_alikes(projection, 0, count=3))
    3
    """
    check_length(count, MAX_ALIKE)
    projection = Projection.of(placed, missing, **limits)
    listing = RowList(projection, columns)
    position = listing.position_of(row)
    is_once = isinstance(placed, str | os.PathLike | xr.Dataset)
    found = _others(nearest(projection, position, count + 1, is_once), position)
    if not found:
        raise ArmillaryError(f"Row {row} has no measurement to share with another. Choose another.")
    table = listing.described(pd.DataFrame(found, columns=[ROW_NUMBER, "difference"]))
    table.attrs["like_row"] = position
    return table


def most_like(placed: Any, row: int, count: int) -> list[tuple[int, float]]:
    """The positions and differences of the rows most like one, for an explorer's repeated use."""
    projection = Projection.of(placed)
    if not 0 <= row < projection.n_rows:
        raise ArmillaryError(
            f"There is no row {row}. Rows count from 0 to {projection.n_rows - 1:,}."
        )
    return _others(nearest(projection, row, count + 1), row)


def nearest(projection: Projection, row: int, count: int, is_once: bool = False) -> NearestRows:
    if projection.n_rows * len(projection.space.features) <= MAX_HELD_VALUES:
        values = projection.cached("scaled rows", lambda: np.asarray(_values(projection)))
        return NearestRows(values[row], count).scan(0, values)
    trees = projection.cached(
        "index", lambda: trees_of(projection, partial(_values, projection), is_once)
    )
    if trees is None:
        values = _values(projection)
        blocks = Blocks.of({"values": values})
        return blocks.reduce(_scan, np.asarray(values[row]), count, description="Searching")
    starts = list(trees)
    start = starts[bisect(starts, row) - 1]
    return NearestRows(trees[start].values_of(row - start), count).search(trees)


def _others(found: NearestRows, row: int) -> list[tuple[int, float]]:
    differences = np.sqrt(found.sums / max(found.has.sum(), 1)).tolist()
    pairs = zip(found.rows.tolist(), differences, strict=True)
    return [pair for pair in pairs if pair[0] != row][: found.count - 1]


def _values(projection: Projection) -> Any:
    space = projection.space
    like = {"": np.empty((0, len(space.features)), np.float32)}
    return projection.feature_blocks().per_row(_scaled, space.scaling, like=like)[""]


def _scaled(scaling: Scaling, block: Block) -> dict[str, Singles]:
    return {"": scaling.apply(Block(block.values)).values.clip(-FARTHEST, FARTHEST)}


def _scan(target: Singles, count: int, part: Part) -> NearestRows:
    return NearestRows(target, count).scan(part.first_row, part.columns["values"])
