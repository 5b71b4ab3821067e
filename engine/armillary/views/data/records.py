"""A few rows in full: as text, and as measurements beside the prototype of their node."""

from typing import Any, NamedTuple

import dask
import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.parallel.block import Block
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import NODE
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.data.table import Table


class Inspection(NamedTuple):
    node: int | None
    scaled: Block  # of one row
    prototype: NDArray[np.float64]  # scaled; NaN if the row has no node

    @property
    def limits(self) -> NDArray[Any]:
        flags = self.scaled.limits
        return np.zeros(len(self.prototype), np.int8) if flags is None else flags[0]

    @property
    def errors(self) -> NDArray[Any]:
        errors = self.scaled.errors
        return np.zeros(len(self.prototype)) if errors is None else errors[0]

    def in_units(self, atlas: Atlas) -> tuple[NDArray[Any], NDArray[Any]]:
        """Values and errors as the catalogue has them. Errors follow the slope of a transform."""
        step, vectors = 1e-4, atlas.vectors
        around = self.scaled.values[0] + step * np.outer([0, -1, 1], self.errors)
        values, below, above = vectors.features.untransform(vectors.scaling.restore(around))
        return values, abs(above - below) / (2 * step)


def check_row(table: Table, row: int) -> None:
    if not (isinstance(row, int | np.integer) and 0 <= row < table.n_rows):
        raise ArmillaryError(f"There is no row {row}. Rows count from 0 to {table.n_rows - 1:,}.")


def inspect(atlas: Atlas, table: Table, row: int) -> Inspection:
    check_row(table, row)

    def look() -> Inspection:
        measured = atlas.vectors.of_row(row)
        node = -1 if atlas.model is None else int(table.numbers(NODE)[row])
        prototype = (
            atlas.prototypes[node] if node >= 0 else np.full(measured.values.shape[1], np.nan)
        )
        scaled = atlas.vectors.scaling.apply(measured, np.float64)
        return Inspection(node if node >= 0 else None, scaled, prototype)

    return table.fact(("inspection", row), look)


MAX_COLUMNS = 100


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
        names = list(dict.fromkeys(ordered))[:MAX_COLUMNS]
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
