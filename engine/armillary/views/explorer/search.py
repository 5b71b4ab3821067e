"""Finds rows and columns from a part of their name, and orders rows by a column."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.parallel.blocks import Blocks, Part
from armillary.views.data.atlas import Atlas
from armillary.views.render.scene import Scene


def columns_like(atlas: Atlas, text: str) -> list[str]:
    """The columns whose names contain a text, in any case. The closest come first."""
    typed = text.strip()
    wanted = typed.lower()
    found = [name for name in atlas.columns if wanted in name.lower()]
    return sorted(found, key=lambda n: (n != typed, n.lower() != wanted, n.lower().find(wanted)))


def rows_like(atlas: Atlas, text: str, most: int) -> list[tuple[int, str]]:
    """The rows whose id or other text contains a text, each with the column that does.

    Whole values come first, then those that start with it. Without ids, a number is a position.
    """
    text, columns, variables = text.strip().lower(), atlas.texts, atlas.table.schema.variables
    if text.isdecimal() and atlas.id_column in variables.keys() - columns.keys():
        columns = {atlas.id_column: variables[atlas.id_column].data} | columns
    found = Blocks.of(columns).reduce(_matches, list(columns), text, most) if columns else []
    if atlas.id_column is None and text.isdecimal() and int(text) < atlas.table.n_rows:
        found.append((-1, 0, int(text), ""))
    rows: dict[int, str] = {}
    for *_, row, name in sorted(found):
        rows.setdefault(row, name)
    return list(rows.items())[:most]


def sorted_rows(scene: Scene, column: str, descending: bool, count: int) -> NDArray[np.int64]:
    """The first selected rows in the order of a column. Those without a value come last."""
    table = scene.table

    def find() -> NDArray[np.int64]:
        values = table.aligned(table.reader.evaluate(column))  # in its own type, for long ids
        parts = table.reduce(_leading, [values, scene.mask], descending, count)
        return _first(pd.concat(parts).sort_index(), descending, count).index.to_numpy()

    return table.fact(("sorted", column, descending, scene.selection, count), find)


def _matches(names: list[str], text: str, most: int, part: Part) -> list[tuple[int, int, int, str]]:
    found = []
    for priority, name in enumerate(names):
        values = np.strings.lower(part.columns[name].astype("T"))
        rows = np.flatnonzero(np.strings.find(values, text) >= 0)
        ranks = 2 - np.strings.startswith(values[rows], text) - (values[rows] == text)
        best = np.argsort(ranks, kind="stable")[:most]
        found += [(int(ranks[at]), priority, part.first_row + int(rows[at]), name) for at in best]
    return found


def _leading(descending: bool, count: int, first_row: int, values: Any, mask: Any) -> list[Any]:
    rows = np.arange(len(values)) if mask is None else np.flatnonzero(mask)
    values = values[rows].astype(object) if values.dtype.kind in "UT" else values[rows]
    return [_first(pd.Series(values, first_row + rows), descending, count)]


def _first(values: pd.Series, descending: bool, count: int) -> pd.Series:
    if values.dtype.kind in "fiu" and values.count() > count:  # quicker than sorting them all
        return values.nlargest(count) if descending else values.nsmallest(count)
    return values.sort_values(ascending=not descending, kind="stable").head(count)
