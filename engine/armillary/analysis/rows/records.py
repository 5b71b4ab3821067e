"""A few rows of a catalogue as text."""

from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr

from armillary.analysis.atlas import Atlas
from armillary.analysis.rows.subsets import ROW_NUMBER
from armillary.catalogue.features.schema import Schema

MOST_COLUMNS = 100


class Records(NamedTuple):
    names: list[str]
    rows: list[int]  # positions in the catalogue
    cells: list[list[str]]  # (row, column); empty where a value is missing


def records(
    atlas: Atlas, dataset: xr.Dataset, rows: Any, names: list[str] | None = None
) -> Records:
    """Some `rows` of a `subset`: by default ids, then text, then the other columns."""
    schema = Schema.of(dataset.isel(row=rows))
    if names is None:
        text = [name for name in atlas.columns if not schema.is_numeric(name)]
        ordered = [atlas.id_column or ROW_NUMBER, *text, *atlas.measurements, *atlas.columns]
        names = [name for name in dict.fromkeys(ordered) if name in schema.addresses][:MOST_COLUMNS]
    wanted = []
    for name in [ROW_NUMBER, *names]:
        (data, nulls, *_), index = schema.variable(name), schema.addresses[name].position
        wanted.append([a if a is None or index is None else a[:, index] for a in (data, nulls)])
    (numbers, _), *columns = dask.compute(wanted)[0]
    cells = zip(*(_texts(values, nulls) for values, nulls in columns), strict=True)
    return Records(names, numbers.tolist(), [list(row) for row in cells])


def _texts(values: Any, nulls: Any) -> list[str]:
    if values.dtype.kind == "f":
        nulls, digits = np.isnan(values), 6 if values.dtype.itemsize <= 4 else 9
        texts = [f"{value:.{digits}g}" for value in values]
    else:
        texts = list(map(str, values))
    return texts if nulls is None else np.where(nulls, "", texts).tolist()
