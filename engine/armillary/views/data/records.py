"""Single rows: as text for a table, and as features beside the prototype of their node."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from toolz import identity

from armillary.analysis.projection import only_rows
from armillary.errors import ArmillaryError
from armillary.features.reader import ColumnBlock
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import NODE
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.data.table import Table

MAX_COLUMNS = 100


class Inspection(NamedTuple):
    """One row's scaled features, beside the prototype of its node."""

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
        values, below, above = vectors.in_units(around, 1e-14)
        return values, abs(above - below) / (2 * step)


def inspect(atlas: Atlas, row: int) -> Inspection:
    table = atlas.table
    if not (isinstance(row, int | np.integer) and 0 <= row < table.n_rows):
        raise ArmillaryError(f"There is no row {row}. Rows count from 0 to {table.n_rows - 1:,}.")

    def look() -> Inspection:
        measured = atlas.vectors.of_row(row)
        node = -1 if atlas.model is None else int(table.numbers(NODE)[row])
        prototype = (
            atlas.prototypes[node] if node >= 0 else np.full(measured.values.shape[1], np.nan)
        )
        scaled = atlas.vectors.scaling.apply(measured, np.float64)
        return Inspection(node if node >= 0 else None, scaled, prototype)

    return table.fact(("inspection", row), look)


class Records(NamedTuple):
    names: list[str]
    rows: list[int]  # positions in the catalogue
    cells: list[list[str]]  # (row, column); empty where a value is missing


def records(
    atlas: Atlas, rows: Any, names: list[str] | None = None, exact: bool = False
) -> Records:
    """Some columns or expressions of the rows at these positions, as text.

    By default the ids come first, then the text, the features and the other columns. Numbers are
    rounded, unless they must be `exact`.
    """
    table, schema = atlas.table, atlas.table.schema
    if names is None:
        text = [name for name in atlas.columns if not schema.is_numeric(name)]
        ordered = [atlas.id_column or ROW_NUMBER, *text, *atlas.measurements, *atlas.columns]
        names = list(dict.fromkeys(ordered))[:MAX_COLUMNS]
    rows = np.asarray(rows, np.int64)
    distinct, order = np.unique(rows, return_inverse=True)
    wanted = [name for name in names if name != ROW_NUMBER or name in schema.addresses]
    texts = {ROW_NUMBER: distinct.astype(str)}
    if wanted:
        texts |= _read_texts(table, wanted, distinct, exact)
    cells = np.column_stack([texts[name] for name in names])[order]
    return Records(names, rows.tolist(), cells.tolist())


def _read_texts(
    table: Table, names: list[str], rows: NDArray[np.int64], exact: bool
) -> dict[str, Any]:
    """Numbers are the reader's. Labels, and ids that a float cannot hold, are shown as stored."""
    schema, stored = table.schema, {}
    numbers = [n for n in names if n not in schema.addresses or table.reader.is_numeric(n)]
    for name in filter(schema.addresses.__contains__, names):
        (data, nulls), index = schema.variable(name)[:2], schema.addresses[name][1]
        if name not in numbers or (index is None and data.dtype.kind in "iu"):
            for key, array in (name, data), (f"{name} is null", nulls):
                if array is not None:
                    stored[key] = array if index is None else array[:, index]
    read = table.read(numbers, stored)
    picked = Blocks.of(read.arrays, table.stored).map(partial(only_rows, rows))
    parts = picked.take(table.blocks_with(rows))
    blocks = [replace(read, arrays=part.columns).array(identity) for part in parts]
    return {
        name: np.concatenate([_texts(name, block, exact) for block in blocks]) for name in names
    }


def _texts(name: str, block: ColumnBlock, exact: bool) -> NDArray[np.str_]:
    values: Any = block.values.get(name)
    stored: Any = block.columns.get(name)
    if values is None or values.dtype.kind != "f":
        texts = np.array([*map(str, block.values.get(name, stored))], np.str_)
        return np.where(block.columns.get(f"{name} is null", False), "", texts)
    digits = 6 if values.dtype.itemsize <= 4 else 9
    write = partial(np.format_float_positional, trim="-") if exact else f"{{:.{digits}g}}".format
    texts = np.array([*map(write, values)], str)
    if stored is not None:
        texts = np.where(stored == values, stored.astype(str), texts)
    return np.where(np.isnan(values), "", texts)
