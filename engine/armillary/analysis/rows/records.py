"""A few rows of a catalogue as text."""

from typing import Any, NamedTuple

import dask
import numpy as np

from armillary.analysis.atlas import Atlas
from armillary.analysis.rows.subsets import ROW_NUMBER

MOST_COLUMNS = 100


class Records(NamedTuple):
    names: list[str]
    rows: list[int]  # positions in the catalogue
    cells: list[list[str]]  # (row, column); empty where a value is missing


def records(atlas: Atlas, rows: Any, names: list[str] | None = None) -> Records:
    """Rows by position: by default their ids, then text, then the other columns."""
    table, schema, rows = atlas.table, atlas.table.schema, np.asarray(rows, np.int64)
    if names is None:
        text = [name for name in atlas.columns if not schema.is_numeric(name)]
        ordered = [atlas.id_column or ROW_NUMBER, *text, *atlas.measurements, *atlas.columns]
        names = list(dict.fromkeys(ordered))[:MOST_COLUMNS]
    places = [schema.addresses.get(name, (ROW_NUMBER, None)) for name in names]
    wanted = {
        name: [a if a is None else table.take(a, rows) for a in schema.variables[name][:2]]
        for name in {name for name, _ in places} & schema.variables.keys()
    }
    taken = {ROW_NUMBER: [rows, None]} | dask.compute(wanted)[0]
    columns = (
        _texts(*(a if a is None or index is None else a[:, index] for a in taken[name]))
        for name, index in places
    )
    return Records(names, rows.tolist(), [list(line) for line in zip(*columns, strict=True)])


def _texts(values: Any, nulls: Any) -> list[str]:
    if values.dtype.kind == "f":
        nulls, digits = np.isnan(values), 6 if values.dtype.itemsize <= 4 else 9
        texts = [f"{value:.{digits}g}" for value in values]
    else:
        texts = list(map(str, values))
    return texts if nulls is None else np.where(nulls, "", texts).tolist()
