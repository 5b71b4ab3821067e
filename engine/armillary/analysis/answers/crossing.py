"""Two maps of the same rows, cell against cell."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import sparse

from armillary.analysis.answers.placed import Integers, Placed, weights_in
from armillary.errors import ArmillaryError
from armillary.fitting.blocks import Blocks, Part


def crosstab(
    first: Any,
    second: Any,
    *,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    weights: str | None = None,
    where: str | None = None,
) -> pd.DataFrame:
    """A line for each pair of cells that share rows, with their weight and its share of each cell.

    `weights` and `where` are read from the first. Only rows that both maps place count.
    """
    one, other = Placed(first), Placed(second)
    _check_same_rows(one, other)
    cells = one.cells(per, n_clusters), other.cells(per, n_clusters)
    blocks = Blocks.of(one.rows(weights, where) | {"other": other.rows(None, None)["node"]})
    table = blocks.reduce(_count, *cells, description="Counting").tocoo()
    return pd.DataFrame(
        {
            "first": table.row,
            "second": table.col,
            "weight": table.data,
            "share_of_first": table.data / table.sum(1)[table.row],
            "share_of_second": table.data / table.sum(0)[table.col],
        }
    )


def _check_same_rows(*both: Placed) -> None:
    sizes = {one.dataset.sizes["row"] for one in both}
    catalogues = {one.dataset.attrs.get("catalogue", {}).get("id") for one in both} - {None}
    if len(sizes) > 1 or len(catalogues) > 1:
        raise ArmillaryError(
            f"{both[0].name} and {both[1].name} do not hold the same rows. "
            "Project one catalogue with both models."
        )


def _count(down: Integers, across: Integers, part: Part) -> Any:
    weights = weights_in(part) * (part.columns["other"] >= 0)
    rows = np.flatnonzero(weights)
    pairs = down[part.columns["node"][rows]], across[part.columns["other"][rows]]
    return sparse.csr_array((weights[rows], pairs), (down.max() + 1, across.max() + 1))
