"""The index of look-alikes: a tree for each run of rows, in one Arrow file that is read in place.

Rows are stored in sky order, so those near a given one lie in every block. Hence this sorted copy.
"""

import json
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from shutil import disk_usage
from threading import Lock
from typing import Any

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import xarray as xr
from dask.base import tokenize
from dask.utils import format_bytes
from toolz import partition_all

from armillary import progress
from armillary.analysis.answers.kdtree import Tree
from armillary.analysis.atlas import Atlas
from armillary.catalogue.columns import block_rows, source_name
from armillary.catalogue.links import origin_of
from armillary.catalogue.output import is_store, replacing
from armillary.catalogue.readers.source import scratch_folder
from armillary.catalogue.store import store_attrs
from armillary.errors import ArmillaryError

LAYOUT = "k-d trees 1"
TREE_VALUES, MOST_TREE_ROWS = 2**24, 2**20
VALUE_BYTES, ROW_BYTES = 4.3, 4
MOST_OF_DISK = 0.25  # of what is free
TREES_AT_ONCE = 4  # they pass through this process

log = logging.getLogger(__name__)
_building = Lock()  # an explorer's visitors share one index
_scratch = cache(scratch_folder)


def _home_of(dataset: xr.Dataset) -> Path | None:
    """Beside the store, if these are all the rows of one."""
    if not is_store(store := Path(source_name(dataset)).expanduser().resolve()):
        return None
    attrs = store_attrs(store)
    is_whole = (attrs["id"], attrs["layout"]["rows"]) == (
        dataset.attrs.get("id"),
        dataset.sizes.get("row"),
    )
    return store.with_name(f"{store.name}.alike") if is_whole else None


def trees_of(atlas: Atlas, values: Callable[[], Any], is_once: bool) -> dict[int, Tree] | None:
    """By their first rows, or None if an index has no place. `values()` is read for a new one.

    One that lasts only for this process would not repay a search that `is_once`.
    """
    if (home := _home_of(atlas.table.given)) is None and is_once:
        return None
    facts, paths = _facts(atlas), [home] if home else []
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


def _facts(atlas: Atlas) -> dict[str, str]:
    """All that the scaled features depend on."""
    dataset, vectors = atlas.table.given, atlas.vectors
    facts = {
        "layout": LAYOUT,
        "features": json.dumps([vectors.features.to_dict(), dataset.attrs.get("reading")]),
        "scaling": json.dumps([vectors.scaling.center.tolist(), vectors.scaling.scale.tolist()]),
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
    """Nobody asked for this file, so it is announced, and leaves most of the disk to others."""
    size, free = round(n_rows * (VALUE_BYTES * width + ROW_BYTES)), disk_usage(path.parent).free
    if size > free * MOST_OF_DISK:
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
    most_rows = min(TREE_VALUES // values.shape[1], MOST_TREE_ROWS)
    runs = partition_all(max(most_rows // max(values.chunks[0]), 1), values.to_delayed().ravel())
    kinds = [(name, pa.int32() if name == "rows" else pa.float32()) for name in Tree._fields]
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
    """A line of the file: one tree, flattened."""
    values = np.concatenate(blocks)
    tree = Tree.of(values)
    line = {
        name: pa.ListArray.from_arrays([0, part.size], part.ravel())
        for name, part in tree._asdict().items()
    }
    return pa.record_batch(line | {"shapes": [[p.shape for p in tree]], "n_rows": [len(values)]})


def _read(path: Path) -> dict[int, Tree]:
    trees, first_row = {}, 0
    for line in pa.ipc.open_file(pa.memory_map(str(path))).read_all().to_batches():
        shapes = zip(Tree._fields, line["shapes"][0].as_py(), strict=True)
        trees[first_row] = Tree(*(line[n].values.to_numpy().reshape(shape) for n, shape in shapes))
        first_row += line["n_rows"][0].as_py()
    return trees
