"""Values and labels, carried from the rows that have them to every row of their cell."""

from typing import Any, Literal

import numpy as np
import xarray as xr

from armillary.analysis.answers.columns import expanded
from armillary.analysis.answers.placed import Floats, Placed, ratio
from armillary.analysis.answers.summaries import summarize
from armillary.catalogue.features.options import Names, Rules, listed
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_number
from armillary.fitting.blocks import Blocks, Part

Tables = dict[str, tuple[Any, Any, str]]  # by cell; without support; and the description


def carry(
    known: Any,
    columns: Names = None,
    *,
    onto: Any = None,
    classes: Names = None,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    min_rows: float = 1,
    missing: Rules = None,
    **counting: Any,
) -> xr.Dataset:
    """The projection `onto` (by default `known` itself) with what its cells say of each column.

    A number `z` gives `z_carried` and `z_uncertainty`; classes give `z_carried` and
    `z_probability`. `z_supported` is false, and the others are blank, where a cell has fewer than
    `min_rows` effective known rows. `weights`, `where` and `soft` apply to the known rows, as in
    `summarize`.
    """
    check_number("min_rows", min_rows)
    source = Placed(known, missing)
    target = source if onto is None else Placed(onto)
    source.share_map(target)
    if not (names := expanded(source.schema, [*listed(columns), *listed(classes)])):
        raise ArmillaryError("Name a column to carry.")
    cells = source.cells(per, n_clusters)
    options = {"per": per, "n_clusters": n_clusters, "missing": missing, **counting}
    summary = summarize(source.dataset, columns, classes=classes, quantiles=(), **options)

    by_node, descriptions = {}, {}
    for name in names:
        rows = summary[f"{name}_effective_rows"].values
        supported = rows >= min_rows * (1 - 1e-9)
        tables = (_of_numbers if f"{name}_mean" in summary else _of_classes)(summary, name, rows)
        tables["supported"] = supported, False, "Whether the row's cell holds enough known rows"
        for suffix, (table, blank, description) in tables.items():
            # The unplaced have the node −1, and so the last entry.
            filled = np.append(np.where(supported, table, blank)[cells], blank).astype(table.dtype)
            by_node[f"{name}_{suffix}"], descriptions[f"{name}_{suffix}"] = filled, description
    found = Blocks.of(target.rows(None, None)).per_row(_looked_up, by_node, like=by_node)
    return target.adding({name: (found[name], descriptions[name]) for name in by_node})


def _of_numbers(summary: xr.Dataset, name: str, rows: Floats) -> Tables:
    """A cell's variance borrows one row's worth from all cells, since one row shows no spread."""
    scatter = np.nan_to_num(summary[f"{name}_std"].values ** 2 * rows)
    pooled = ratio(scatter.sum(), np.maximum(rows - 1, 0).sum().round(6))
    variance = (scatter + pooled) / np.maximum(rows, 1) * (1 + ratio(1, rows))
    return {
        "carried": (summary[f"{name}_mean"].values, np.nan, f"The cell's mean of {name}"),
        "uncertainty": (np.sqrt(variance), np.nan, "Standard deviation of a new row about it"),
    }


def _of_classes(summary: xr.Dataset, name: str, rows: Floats) -> Tables:
    """Each cell borrows rows from all cells, so that a single known row does not mean certainty.

    It borrows few if two rows of one cell disagree far less often than any two do: this is the
    strength of a Dirichlet prior, by the method of moments.
    """
    fractions = np.nan_to_num(summary[f"{name}_fraction"].values)
    overall = rows @ fractions / rows.sum()
    anywhere = 1 - overall @ overall
    within = (rows @ (1 - (fractions**2).sum(1)) + anywhere / 2) / ((rows - 1).clip(0).sum() + 1)
    borrowed = min(float(ratio(within, anywhere - within, np.inf)), rows.sum())
    chance = (rows * fractions.max(1) + borrowed * overall[fractions.argmax(1)]) / (rows + borrowed)
    labels = summary[f"{name}_class"].values[fractions.argmax(1)]
    return {
        "carried": (labels, "", f"The cell's commonest {name}"),
        "probability": (chance, np.nan, "Probability of that class"),
    }


def _looked_up(by_node: dict[str, Any], part: Part) -> dict[str, Any]:
    return {name: table[part.columns["node"]] for name, table in by_node.items()}
