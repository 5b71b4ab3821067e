"""Cross-tabulates two maps of the same rows: how many rows each pair of cells shares."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from armillary.analysis.projection import Projection, weights_in
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Rules
from armillary.features.reader import ColumnBlock
from armillary.io.pairing import check_rows
from armillary.options.analysis import CellOptions
from armillary.stats.histogram import cross_count
from armillary.stats.moments import Integers

COLUMNS = {
    "first_cell": "The row's cell on this map; -1 if it is not in the cross-table",
    "second_cell": "Its cell on the other map",
    "pair_weight": "Its weight in the cross-table",
}


@takes(CellOptions)
def crosstab(
    first: Any,
    second: Any,
    *,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    weights: str | None = None,
    where: str | None = None,
    missing: Rules = None,
    **limits: Any,
) -> pd.DataFrame:
    """Count the rows that each cell of one map shares with each cell of another.

    Only rows that have a node on both maps count. Columns are read from the first projection.

    Parameters
    ----------
    first, second : projection or path
        The same rows, projected onto two maps.

    Returns
    -------
    pandas.DataFrame
        A line for each pair of cells that share rows, with the columns `first`, `second`,
        `weight`, `share_of_first` and `share_of_second`.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> other = arm.SOM(grid=(3, 3)).fit(data).project(data)
    >>> float(arm.crosstab(placed, other)["weight"].sum())
    500.0
    """
    pair = _Pair(first, second, per, n_clusters, weights, where, missing=missing, **limits)
    table = pair.blocks.reduce(_count, *pair.cells, description="Counting").tocoo()
    if not table.nnz:
        raise ArmillaryError(
            f"No row of {pair.one.name} is on both maps, meets the condition and weighs above 0."
        )
    return pd.DataFrame(
        {
            "first": table.row,
            "second": table.col,
            "weight": table.data,
            "share_of_first": table.data / table.sum(1)[table.row],
            "share_of_second": table.data / table.sum(0)[table.col],
        }
    )


@takes(CellOptions)
def crossed(first: Any, second: Any, **options: Any) -> xr.Dataset:
    """Add each row's cells on two maps to the first projection, for the explorer to compare them.

    Parameters
    ----------
    first, second : projection or path
        The same rows, projected onto two maps.
    **options
        The options of `crosstab`.

    Returns
    -------
    xarray.Dataset
        The first projection with the results `first_cell`, `second_cell` and `pair_weight`.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> other = arm.SOM(grid=(3, 3)).fit(data).project(data)
    >>> arm.crossed(placed, other)["second_cell"].shape
    (500,)
    """
    pair = _Pair(first, second, **options)
    like = dict(zip(COLUMNS, (np.empty(0, kind) for kind in ("i4", "i4", "f8")), strict=True))
    found = pair.blocks.per_row(_paired, *pair.cells, like=like)
    about = {
        "maps": [Path(one.name).name for one in (pair.one, pair.other)],
        "shape": [int(cells.max()) + 1 for cells in pair.cells],
    }
    return pair.one.with_results(
        {name: (found[name], COLUMNS[name]) for name in like}, crosstab=about
    )


class _Pair:
    """Two projections that have been checked to hold the same rows."""

    def __init__(
        self,
        first: Any,
        second: Any,
        per: str = "node",
        n_clusters: int | None = None,
        weights: str | None = None,
        where: str | None = None,
        **rules: Any,
    ) -> None:
        both = Projection.of(first, **rules), Projection.of(second)
        self.one, self.other = both
        self.cells = [one.cells(per, n_clusters).astype(np.int32) for one in both]
        catalogues = {one.dataset.attrs.get("catalogue", {}).get("id") for one in both} - {None}
        if len(catalogues) > 1:
            raise ArmillaryError(
                f"{self.one.name} and {self.other.name} do not hold the same rows. "
                "Project one catalogue with both models."
            )
        results = [name for one in both for name in one.dataset.attrs["results"]]
        check_rows(self.one.dataset, self.other.dataset, results)
        other = {"other": self.other.dataset["node"].data}
        self.blocks = self.one.read((), where, weights).beside(other)


def _paired(down: Integers, across: Integers, part: ColumnBlock) -> dict[str, Any]:
    weights = weights_in(part) * (part.columns["other"] >= 0)
    both = down.take(part.columns["node"]), across.take(part.columns["other"])
    columns = [*(np.where(weights > 0, cells, -1) for cells in both), weights]
    return dict(zip(COLUMNS, columns, strict=True))


def _count(down: Integers, across: Integers, part: ColumnBlock) -> sparse.csr_array:
    first, second, weights = _paired(down, across, part).values()
    return cross_count(first, second, (down.max() + 1, across.max() + 1), weights, sparse=True)
