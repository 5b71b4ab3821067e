"""Rows by name, and short lists of rows with columns by which to know them."""

import re
from typing import Any

import dask
import numpy as np
import pandas as pd

from armillary.analysis.answers.columns import expanded
from armillary.analysis.atlas import Atlas
from armillary.analysis.rows.subsets import ROW_NUMBER
from armillary.catalogue.features.columns import evaluate
from armillary.catalogue.features.options import Names
from armillary.catalogue.features.schema import Variable
from armillary.errors import ArmillaryError, preview
from armillary.fitting.blocks import Blocks, Part

MOST_NAMESAKES = 5  # to list in a message
_WHOLE = re.compile(r"-?[0-9]{1,30}")


def check_length(count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ArmillaryError(f"Cannot list {count:,} rows. Choose 1 to {most:,}.")


def naming(atlas: Atlas, columns: Names) -> list[str]:
    """Any id, and the columns, globs or expressions, once they are known to exist."""
    names = list(
        dict.fromkeys(filter(None, [atlas.id_column, *expanded(atlas.table.schema, columns)]))
    )
    for name in names:
        atlas.table.schema.tree(name)
    return names


def described(atlas: Atlas, lines: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """With the named columns after the row numbers. Only the blocks of these rows are read."""
    dataset, rows = atlas.table.dataset, lines[ROW_NUMBER].to_numpy()
    wanted = {name: evaluate(dataset, name).data[rows] for name in names if name not in lines}
    (found,) = dask.compute(wanted)
    return lines.assign(**found)[[ROW_NUMBER, *found, *lines.columns.drop(ROW_NUMBER)]]


def position_of(atlas: Atlas, row: int | str) -> int:
    """Of a row given by its position; or else by its id, by any text, or as `COLUMN=VALUE`."""
    text, table = str(row).strip(), atlas.table
    if _WHOLE.fullmatch(text) and 0 <= int(text) < table.n_rows:
        return int(text)
    variables = {name: v for name, v in table.schema.variables.items() if v.data.ndim == 1}
    column, equals, value = map(str.strip, text.partition("="))
    if equals and column in variables:
        names = [column]
    else:
        texts = [name for name, one in variables.items() if one.data.dtype.kind in "OUT"]
        names, value = list(dict.fromkeys(filter(None, [atlas.id_column, *texts]))), text
    for name in names:
        found = _holding(variables[name], value)
        if len(found) == 1:
            return found[0]
        if found:
            raise ArmillaryError(
                f"Several rows of {atlas.name} have the {name} {value}, such as "
                f"{preview(found[:MOST_NAMESAKES])}. Give one of these positions."
            )
    searched = f", and nothing in {preview(names)} is {value!r}" * bool(names)
    raise ArmillaryError(
        f"There is no row {row} in {atlas.name}. "
        f"Positions run from 0 to {table.n_rows - 1:,}{searched}."
    )


def _holding(variable: Variable, text: str) -> list[int]:
    is_whole = variable.data.dtype.kind in "iu"
    if not text or (is_whole and not _WHOLE.fullmatch(text)):
        return []
    nulls = {} if variable.nulls is None else {"nulls": variable.nulls}
    blocks = Blocks.of({"values": variable.data} | nulls)
    return blocks.reduce(_positions, int(text) if is_whole else text, description="Finding the row")


def _positions(wanted: Any, part: Part) -> list[int]:
    is_it = (part.columns["values"] == wanted) & ~part.columns.get("nulls", np.False_)
    return (part.first_row + np.flatnonzero(is_it)[:MOST_NAMESAKES]).tolist()
