"""Values and labels, carried from the rows that have them to every row of their cell."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import xarray as xr

from armillary.analysis.answers.adding import shared
from armillary.analysis.answers.columns import Reading, expanded
from armillary.analysis.answers.placed import Floats, Integers, Placed, ratio, totals, weights_in
from armillary.analysis.answers.summaries import mixture_of, summarize
from armillary.analysis.classes import MISSING, encode
from armillary.catalogue.features.options import Names, Rules, listed
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_number
from armillary.fitting.blocks import Blocks, Part
from armillary.kernels.mixture import Mixture

Columns = dict[str, tuple[Any, str]]  # by suffix: the value without support, and the description

SUPPORTED: Columns = {"supported": (False, "Whether the row's cell holds enough known rows")}
ROUNDING = 1e-9  # of a fraction of a cell's weight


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

    Where `onto` holds the same rows as `known`, each known row is left out of its own cell, so its
    results can be scored against its value.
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

    carriers = {name: Carrier.of(summary, name, min_rows) for name in names}
    by_node = {
        column: table
        for carrier in carriers.values()
        for column, table in carrier.by_node(cells).items()
    }
    if _are_same_rows(source, target):
        reading, arrays = source.columns(names).reading(names)
        arrays |= source.rows(counting.get("weights"), counting.get("where"))
        mixture = mixture_of(source) if counting.get("soft") else None
        blocks = Blocks.of(arrays | (source.measurements() if mixture else {}))
        found = blocks.per_row(_left_out, by_node, carriers, cells, reading, mixture, like=by_node)
    else:
        found = Blocks.of(target.rows(None, None)).per_row(_looked_up, by_node, like=by_node)
    results = {
        f"{name}_{suffix}": (found[f"{name}_{suffix}"], description.format(name))
        for name, carrier in carriers.items()
        for suffix, (_, description) in carrier.statistics.columns.items()
    }
    return target.adding(results)


class Means:
    """A cell's variance borrows one row's worth from all cells, since one row shows no spread."""

    columns: ClassVar[Columns] = {
        "carried": (np.nan, "The cell's mean of {}"),
        "uncertainty": (np.nan, "Standard deviation of a new row about it"),
    } | SUPPORTED

    def __init__(self, summary: xr.Dataset, name: str, rows: Floats) -> None:
        self.mean = summary[f"{name}_mean"].values
        self.variance = np.nan_to_num(summary[f"{name}_std"].values ** 2)
        self.pooled = ratio(self.variance @ rows, np.maximum(rows - 1, 0).sum().round(6))

    def encode(self, values: Any) -> Floats:
        return np.asarray(values, np.float64)

    def estimates(self, cells: Integers, rows: Floats, own: Floats, values: Any) -> dict[str, Any]:
        """Without a row of these `values`, which holds the fraction `own` of its cell's weight."""
        offset, odds = values - self.mean[cells], own / (1 - own)
        scatter = rows * np.maximum(self.variance[cells] - odds * offset**2, 0) / (1 - own)
        variance = (scatter + self.pooled) / np.maximum(rows, 1) * (1 + ratio(1, rows))
        return {"carried": self.mean[cells] - odds * offset, "uncertainty": np.sqrt(variance)}


class Majorities:
    """Each cell borrows rows from all cells, so that a single known row does not mean certainty.

    It borrows few if two rows of one cell disagree far less often than any two do: this is the
    strength of a Dirichlet prior, by the method of moments.
    """

    columns: ClassVar[Columns] = {
        "carried": ("", "The cell's commonest {}"),
        "probability": (np.nan, "Probability of that class"),
    } | SUPPORTED

    def __init__(self, summary: xr.Dataset, name: str, rows: Floats) -> None:
        fractions = np.nan_to_num(summary[f"{name}_fraction"].values)
        self.labels, self.overall = summary[f"{name}_class"].values, rows @ fractions / rows.sum()
        anywhere = 1 - self.overall @ self.overall
        mixed = rows @ (1 - (fractions**2).sum(1))
        within = (mixed + anywhere / 2) / ((rows - 1).clip(0).sum() + 1)
        self.borrowed = min(float(ratio(within, anywhere - within, np.inf)), rows.sum())
        # Leaving out one row can only give the lead to the second class.
        self.leaders = np.sort(np.argsort(-fractions, axis=1, kind="stable")[:, :2], axis=1)
        self.fractions = np.take_along_axis(fractions, self.leaders, 1)

    def encode(self, values: Any) -> Floats:
        """Positions among the labels; NaN for a row without one."""
        codes = encode((MISSING, *self.labels), values)
        return np.where(codes > 0, codes - 1.0, np.nan)

    def estimates(self, cells: Integers, rows: Floats, own: Floats, values: Any) -> dict[str, Any]:
        """Without a row of these `values`, which holds the fraction `own` of its cell's weight."""
        leaders = self.leaders[cells]
        fractions = self.fractions[cells] - own[:, None] * (leaders == values[:, None])
        # A tie goes to the first label. Left to rounding, it could reveal the row's own.
        is_best = fractions >= fractions.max(1, keepdims=True) - ROUNDING
        best = leaders[np.arange(len(cells)), is_best.argmax(1)]
        votes = rows * fractions.max(1) / (1 - own) + self.borrowed * self.overall[best]
        return {"carried": self.labels[best], "probability": ratio(votes, rows + self.borrowed)}


class Carrier(NamedTuple):
    """What the cells say of one column."""

    name: str
    weight: Floats  # (cell,) of the known rows
    rows: Floats  # (cell,) their effective number
    min_rows: float
    statistics: Means | Majorities

    @classmethod
    def of(cls, summary: xr.Dataset, name: str, min_rows: float) -> Self:
        weight, rows = summary[f"{name}_weight"].values, summary[f"{name}_effective_rows"].values
        kind = Means if f"{name}_mean" in summary else Majorities
        return cls(name, weight, rows, min_rows, kind(summary, name, rows))

    def by_node(self, cells: Integers) -> dict[str, Any]:
        """The unplaced have the node −1, and so get the last entry, which is blank."""
        rows, nothing = np.append(self.rows[cells], 0), np.zeros(len(cells) + 1)
        return self._columns(np.append(cells, 0), rows, nothing, nothing)

    def without(
        self, cells: Integers, weights: Floats, shares: Floats, values: Floats
    ) -> dict[str, Any]:
        """For known rows, each of which gave a share of its weight to its cell."""
        relative = ratio(weights, self.weight[cells], 0)
        own = relative * shares
        is_alone = own > 1 - ROUNDING
        own[is_alone] = 0
        rows = ratio((1 - own) ** 2, ratio(1, self.rows[cells]) - own * relative, 0)
        return self._columns(cells, rows * ~is_alone, own, values)

    def _columns(self, cells: Integers, rows: Floats, own: Floats, values: Any) -> dict[str, Any]:
        supported = rows >= self.min_rows * (1 - 1e-6)
        found = self.statistics.estimates(cells, rows, own, values) | {"supported": supported}
        return {
            f"{self.name}_{suffix}": np.where(supported, found[suffix], blank)
            for suffix, (blank, _) in self.statistics.columns.items()
        }


def _are_same_rows(source: Placed, target: Placed) -> bool:
    """On one map, only the same rows fall into the same nodes, one after another."""
    ours, theirs = source.dataset["node"].data, target.dataset["node"].data
    return source is target or (len(ours) == len(theirs) and bool((ours == theirs).all()))


def _looked_up(by_node: dict[str, Any], part: Part) -> dict[str, Any]:
    return {name: table[part.columns["node"]] for name, table in by_node.items()}


def _left_out(
    by_node: dict[str, Any],
    carriers: dict[str, Carrier],
    node_cells: Integers,
    reading: Reading,
    mixture: Mixture | None,
    part: Part,
) -> dict[str, Any]:
    """Each known row gets what the other rows of its cell say."""
    found, weights = _looked_up(by_node, part), weights_in(part)
    cells, shares = node_cells[part.columns["node"]], np.zeros(len(weights))
    for rows, nodes, given in shared(mixture, part, weights):
        positions = np.arange(len(weights))[rows]
        shares += totals(positions, given * (node_cells[nodes] == cells[positions]), len(weights))
    for name, column in reading.each(part):
        values = carriers[name].statistics.encode(column)
        known = np.flatnonzero((shares > 0) & ~np.isnan(values))
        own = cells[known], weights[known], shares[known], values[known]
        for result, estimates in carriers[name].without(*own).items():
            found[result][known] = estimates
    return found
