"""A short list of rows, with columns by which to know them."""

import dask
import pandas as pd

from armillary.analysis.atlas import Atlas
from armillary.analysis.rows.subsets import ROW_NUMBER
from armillary.catalogue.features.columns import evaluate
from armillary.catalogue.features.options import Names, listed
from armillary.errors import ArmillaryError


def check_length(count: int, most: int) -> None:
    if not 1 <= count <= most:
        raise ArmillaryError(f"Cannot list {count:,} rows. Choose 1 to {most:,}.")


def naming(atlas: Atlas, columns: Names) -> list[str]:
    """Any id, and the columns or expressions, once they are known to exist."""
    names = list(dict.fromkeys(filter(None, [atlas.id_column, *listed(columns)])))
    for name in names:
        atlas.table.schema.tree(name)
    return names


def described(atlas: Atlas, lines: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """With the named columns after the row numbers. Only the blocks of these rows are read."""
    rows = atlas.table.dataset.isel(row=lines[ROW_NUMBER].to_numpy())
    (found,) = dask.compute(
        {name: evaluate(rows, name).data for name in names if name not in lines}
    )
    return lines.assign(**found)[[ROW_NUMBER, *found, *lines.columns.drop(ROW_NUMBER)]]
