"""Finds a row by its id or name, and adds ids and columns to a short list of rows."""

import re
from typing import Any

import dask
import numpy as np
import pandas as pd

from armillary.analysis.projection import Projection
from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, listed
from armillary.features.query import names_in
from armillary.features.schema import Variable
from armillary.parallel.blocks import Blocks, Part

ROW_NUMBER = "row_number"
MAX_NAMESAKES = 5  # to list in a message
_WHOLE = re.compile(r"-?[0-9]{1,30}")


def check_length(count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ArmillaryError(f"Cannot list {count:,} rows. Choose 1 to {most:,}.")


class RowList:
    """Describes rows by their id, if any, and by some `columns`: names, globs or expressions."""

    def __init__(self, projection: Projection, columns: Names) -> None:
        self.reader, self.schema = projection.reader, projection.schema
        self.n_rows = projection.n_rows
        self.ids = listed(projection.id_column)
        wanted = self.reader.expand(columns)
        # Parsing them reports a mistake before the search, not after it.
        read = names_in(*map(self.schema.tree, wanted))
        flags = self.reader.flags_of(read)  # or a limit would be listed as a measurement
        self.names = list(dict.fromkeys([*self.ids, *wanted, *flags]))

    def described(self, lines: pd.DataFrame) -> pd.DataFrame:
        """Insert the columns after the row numbers. Only the blocks of these rows are read."""
        rows, names = lines[ROW_NUMBER].to_numpy(), [n for n in self.names if n not in lines]
        (found,) = dask.compute({n: self.reader.evaluate(n)[rows] for n in names})
        return pd.concat(
            [lines[ROW_NUMBER], pd.DataFrame(found, lines.index), lines.drop(columns=ROW_NUMBER)],
            axis=1,
        )

    def position_of(self, row: int | str) -> int:
        """Find a row from its position, its id, its text in any column, or `COLUMN=VALUE`."""
        text, n_rows, table = str(row).strip(), self.n_rows, self.schema.name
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
