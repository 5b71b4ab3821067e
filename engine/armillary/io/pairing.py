"""Checks that two inputs which are paired row by row really hold the same rows.

Rows are paired by position. Where both inputs identify their rows, by an index or by shared
columns, these must agree. Inputs that disagree are refused and never aligned: an index that was
reset on one side looks just like another order, and aligning on it would scramble the rows.
"""

from collections.abc import Collection
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from armillary.errors import ArmillaryError
from armillary.store.columns import source_name, visible
from armillary.store.links import origin_of

# The columns in which the readers and projections keep an index that has no name.
INDEX_COLUMNS = ("index", "row", "obs_names", "barcode", "var_names")


def check_index(table: xr.Dataset | pd.Index, index: pd.Index, name: str, table_name: str) -> None:
    """Refuse the input `name` if its `index` contradicts a catalogue, or another input's index."""
    own = table if isinstance(table, pd.Index) else _index_like(table, index)
    if own is None or len(own) != len(index) or own.equals(index):
        return
    for position, (expected, found) in enumerate(zip(own, index, strict=True)):
        if str(found) != str(expected):
            raise ArmillaryError(
                f"The index of {name} has other rows than {table_name}, or has them in another "
                f"order: at position {position:,} it has {found}, not {expected}. Put the rows in "
                "the same order. If they do match by position, drop the index with .to_numpy()."
            )


def check_lazy_index(own: Any, index: Any, name: str, table_name: str) -> None:
    """As `check_index`, for two indexes of which at least one belongs to a Dask frame."""
    (ours, we_count), (theirs, they_count) = _digest(own), _digest(index)
    if ours != theirs and not (we_count and they_count):
        raise ArmillaryError(
            f"The index of {name} has other rows than {table_name}, or has them in another order. "
            "Put the rows in the same order. If they do match by position, pass an array instead."
        )


def _digest(index: Any) -> tuple[int, bool]:
    """A hash of the labels in their order, and whether each partition merely counts from 0."""
    parts = [index] if isinstance(index, pd.Index) else index.to_delayed()
    sums = dask.compute(*(dask.delayed(_hashed)(part) for part in parts))
    digest = first_row = 0
    for n_rows, total, weighted, _ in sums:
        digest, first_row = digest + first_row * total + weighted, first_row + n_rows
    return digest % 2**64, all(counts for *_, counts in sums)


def _hashed(index: pd.Index) -> tuple[int, int, int, bool]:
    hashes = pd.util.hash_pandas_object(index).to_numpy()
    weighted = hashes @ np.arange(1, len(index) + 1, dtype=np.uint64)
    return len(index), int(hashes.sum()), int(weighted), index.equals(pd.RangeIndex(len(index)))


def check_rows(first: xr.Dataset, second: xr.Dataset, skipped: Collection[str] = ()) -> None:
    """Refuse two tables whose lengths differ, or whose shared columns show different rows."""
    if reason := _disagreement(first, second, skipped):
        raise ArmillaryError(
            f"{source_name(first)} and {source_name(second)} {reason}, so their rows do not match. "
            "Give the same rows in the same order, or join them by id with "
            "`armillary ingest --join`."
        )


def _index_like(catalogue: xr.Dataset, index: pd.Index) -> pd.Index | None:
    """The catalogue's own labels of the kind that `index` holds, if it has any."""
    if all(name in catalogue.variables for name in index.names):
        levels = [catalogue[name].values for name in index.names]
        return pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
    counting = pd.RangeIndex(catalogue.sizes["row"])
    is_numbered = index.dtype.kind in "iu"
    for name in INDEX_COLUMNS:
        if name in catalogue.variables and (catalogue[name].dtype.kind in "iu") == is_numbered:
            own = pd.Index(catalogue[name].values.tolist())
            # A plain count from 0 claims nothing, unless the catalogue has shuffled that count.
            return None if index.equals(counting) and not _is_shuffled(own) else own
    return counting if _is_shuffled(index) else None


def _is_shuffled(index: pd.Index) -> bool:
    """Whether it holds the row numbers in another order, as after sorting a frame."""
    counting = pd.RangeIndex(len(index))
    is_numbered = index.dtype.kind in "iu" and index.name is None
    return is_numbered and not index.equals(counting) and index.sort_values().equals(counting)


def _disagreement(first: xr.Dataset, second: xr.Dataset, skipped: Collection[str]) -> str | None:
    if (n_rows := first.sizes["row"]) != second.sizes["row"]:
        return f"differ in length (one has {n_rows:,} rows, the other {second.sizes['row']:,})"
    exact: dict[str, Any] = {}
    measured: dict[str, Any] = {}  # one such column is enough to show another order
    for name in sorted({*visible(first)} & {*visible(second)} - {*skipped}):
        ours, theirs = first.variables[name], second.variables[name]
        origin, other = origin_of(ours), origin_of(theirs)
        if origin and other and origin.link == other.link:
            return None  # both are still a column of one file, row for row
        if ours.dims == theirs.dims == ("row",):
            kinds = {ours.dtype.kind, theirs.dtype.kind}
            if "f" not in kinds:
                exact[name] = _differ(ours.data, theirs.data).any()
            elif kinds == {"f"} and not measured:
                measured[name] = _is_reordered(ours.data, theirs.data)
    for name, differs in dask.compute(exact | measured)[0].items():
        if differs:
            return f"differ in {name!r}"
    # A projection keeps its frame's index as a column, unless that is the plain count.
    if not exact and "results" in first.attrs and "results" in second.attrs:
        indexes = (pd.Index(one["index"].values) for one in (first, second) if "index" in one)
        if any(map(_is_shuffled, indexes)):
            return "differ in 'index'"
    return None


def _differ(ours: Any, theirs: Any) -> Any:
    return (ours != theirs) & ((ours == ours) | (theirs == theirs))


def _is_reordered(ours: Any, theirs: Any) -> Any:
    """Two measurements of the same rows may differ, but not by being the same values reordered."""
    # A sum of bit patterns is exact in any order, and needs no sort.
    bits = [values.astype(np.float64).view(np.uint64) for values in (ours, theirs)]
    return (bits[0].sum() == bits[1].sum()) & (bits[0] != bits[1]).any()
