"""Rows by name, and short lists of rows with columns by which to know them."""

import re
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from armillary.analysis.columns import expanded
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, listed
from armillary.features.reader import evaluate
from armillary.features.schema import Schema, Variable
from armillary.parallel.blocks import Blocks, Part
from armillary.views.data.atlas import id_column_of
from armillary.views.data.subsets import ROW_NUMBER

MAX_NAMESAKES = 5  # to list in a message
_WHOLE = re.compile(r"-?[0-9]{1,30}")


def check_length(count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ArmillaryError(f"Cannot list {count:,} rows. Choose 1 to {most:,}.")


class RowList:
    """Any id, and the `columns`, globs or expressions, which are checked at once."""

    def __init__(self, dataset: xr.Dataset, schema: Schema, columns: Names) -> None:
        self.dataset, self.schema = dataset, schema
        self.ids = listed(id_column_of(schema))
        self.names = list(dict.fromkeys([*self.ids, *expanded(schema, columns)]))
        for name in self.names:
            schema.tree(name)

    def described(self, lines: pd.DataFrame) -> pd.DataFrame:
        """With the columns after the row numbers. Only the blocks of these rows are read."""
        rows, names = lines[ROW_NUMBER].to_numpy(), [n for n in self.names if n not in lines]
        (found,) = dask.compute({n: evaluate(self.dataset, n).data[rows] for n in names})
        return pd.concat(
            [lines[ROW_NUMBER], pd.DataFrame(found, lines.index), lines.drop(columns=ROW_NUMBER)],
            axis=1,
        )

    def position_of(self, row: int | str) -> int:
        """Of a row given by its position; or else by its id, by any text, or as `COLUMN=VALUE`."""
        text, n_rows, table = str(row).strip(), self.dataset.sizes["row"], self.schema.name
        if _WHOLE.fullmatch(text) and 0 <= int(text) < n_rows:
            return int(text)
        variables = {name: v for name, v in self.schema.variables.items() if v.data.ndim == 1}
        column, equals, value = map(str.strip, text.partition("="))
        if equals and column in variables:
            names = [column]
        else:
            texts = [name for name, one in variables.items() if one.data.dtype.kind in "OUT"]
            names, value = list(dict.fromkeys([*self.ids, *texts])), text
        for name in names:
            found = _holding(variables[name], value)
            if len(found) == 1:
                return found[0]
            if found:
                raise ArmillaryError(
                    f"Several rows of {table} have the {name} {value}, such as "
                    f"{preview(found[:MAX_NAMESAKES])}. Give one of these positions."
                )
        searched = f", and nothing in {preview(names)} equals {value!r}" * bool(names)
        raise ArmillaryError(
            f"There is no row {row} in {table}. Positions run from 0 to {n_rows - 1:,}{searched}."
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
    return (part.first_row + np.flatnonzero(is_it)[:MAX_NAMESAKES]).tolist()
