"""`carry` transfers the values of known rows to the other rows in their cells of a map."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.cell_stats import mixture_of, shares_of
from armillary.analysis.projection import Projection, weights_in
from armillary.analysis.summarize import summarize
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.kernels.mixture import Mixture
from armillary.options.analysis import CarryOptions
from armillary.options.base import options_of
from armillary.options.data import LimitOptions
from armillary.stats.categories import MISSING, encode
from armillary.stats.moments import Floats, Integers, ratio

Outputs = dict[str, tuple[Any, str]]  # by suffix: the value if unsupported, and a description

SUPPORTED: Outputs = {"supported": (False, "Whether the row's cell holds enough known rows")}
ROWS_PER_CELL = 8  # on average, for each of `min_rows`, where an embedding's nodes are grouped
ROUNDING = 1e-9  # of a fraction of a cell's weight


@takes(CarryOptions)
def carry(
    known: Any,
    columns: Names = None,
    *,
    onto: Any = None,
    classes: Names = None,
    per: Literal["node", "cluster"] | None = None,
    n_clusters: int | None = None,
    min_rows: float = CarryOptions.min_rows,
    missing: Rules = None,
    **counting: Any,
) -> xr.Dataset:
    """Estimate columns for the rows of a projection from the known rows in the same cells.

    Wherever a known row occurs in `onto`, it is left out of its own cell, so that its estimate can
    be scored against its value. In another catalogue, it is recognised by its id and its node.

    Parameters
    ----------
    known : projection or path
        The rows whose values are known, such as spectroscopic redshifts or cell types.
    **counting
        `weights`, `where` and `soft`, which apply to the known rows as in `summarize`.

    Returns
    -------
    xarray.Dataset
        The projection `onto` with more results. A number `z` gives `z_carried` and
        `z_uncertainty`, and a class gives `z_carried` and `z_probability`. They are blank, and
        `z_supported` is false, in cells with fewer than `min_rows` known rows.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> arm.carry(placed, "redshift")["redshift_carried"].shape
    (500,)
    """
    limits = {name: counting.pop(name, None) for name in options_of(LimitOptions)}
    source = Projection.of(known, missing, **limits)
    target = source if onto is None else Projection.of(onto)
    source.require_same_map(target)
    if not (names := source.reader.expand([*listed(columns), *listed(classes)])):
        raise ArmillaryError("Name a column to carry.")
    options = {"per": per or "node", "classes": classes, "quantiles": (), **counting}
    summary = summarize(source, columns, n_clusters=n_clusters, **options)
    if per is None and n_clusters is None:
        n_known = min(float(summary[f"{name}_effective_rows"].sum()) for name in names)
        if n_clusters := source.count_for(n_known / (ROWS_PER_CELL * min_rows)):
            summary = summarize(source, columns, n_clusters=n_clusters, **options)
    cells = source.cells(per or "node", n_clusters)

    carriers = {name: Carrier.of(summary, name, min_rows) for name in names}
    by_node = {
        column: table
        for carrier in carriers.values()
        for column, table in carrier.by_node(cells).items()
    }
    are_same = _are_same_rows(source, target)
    id_column = None if are_same else _shared_id(source, target)
    if are_same or id_column:
        mixture = mixture_of(source) if counting.get("soft") else None
        blocks = source.read(names, counting.get("where"), counting.get("weights"))
        blocks = blocks.beside(source.scaled_features() if mixture else {})
        blocks.is_checked = True  # by `summarize`
        left_out = partial(_left_out, by_node, carriers, cells, mixture)
    if are_same:
        found = blocks.per_row(left_out, like=by_node)
    elif id_column:
        blocks = blocks.beside({"id": source.dataset[id_column].data})
        rows = target.read().beside({"id": target.dataset[id_column].data})
        found = rows.per_row(_recognised, by_node, _twins(blocks, left_out, rows), like=by_node)
    else:
        found = target.read().per_row(_looked_up, by_node, like=by_node)
    results = {
        f"{name}_{suffix}": (found[f"{name}_{suffix}"], description.format(name))
        for name, carrier in carriers.items()
        for suffix, (_, description) in carrier.statistics.columns.items()
    }
    return target.with_results(results)


class Means:
    """Estimates of a number. Variances are shrunk by one row's worth towards that of all cells."""

    columns: ClassVar[Outputs] = {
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
        """Leave out rows with these `values`, each with the fraction `own` of its cell's weight."""
        offset, odds = values - self.mean[cells], own / (1 - own)
        scatter = rows * np.maximum(self.variance[cells] - odds * offset**2, 0) / (1 - own)
        variance = (scatter + self.pooled) / np.maximum(rows, 1) * (1 + ratio(1, rows))
        return {"carried": self.mean[cells] - odds * offset, "uncertainty": np.sqrt(variance)}


class Majorities:
    """Estimates of a class, with a Dirichlet prior so that one known row does not mean certainty.

    The prior's strength comes from the method of moments. It is weak if two rows of one cell
    disagree far less often than any two rows do.
    """

    columns: ClassVar[Outputs] = {
        "carried": ("", "The cell's commonest {}"),
        "probability": (np.nan, "Probability of that class"),
    } | SUPPORTED

    def __init__(self, summary: xr.Dataset, name: str, rows: Floats) -> None:
        fractions = np.nan_to_num(summary[f"{name}_fraction"].values)
        self.labels, self.overall = summary[f"{name}_class"].values, rows @ fractions / rows.sum()
        anywhere = 1 - self.overall @ self.overall
        mixed = rows @ (1 - (fractions**2).sum(1))
        within = (mixed + anywhere / 2) / ((rows - 1).clip(0).sum() + 1)
        self.prior_rows = min(float(ratio(within, anywhere - within, np.inf)), rows.sum())
        # Leaving out one row can only give the lead to the second class.
        self.leaders = np.sort(np.argsort(-fractions, axis=1, kind="stable")[:, :2], axis=1)
        self.fractions = np.take_along_axis(fractions, self.leaders, 1)

    def encode(self, values: Any) -> Floats:
        """Positions among the labels; NaN for a row without one."""
        codes = encode((MISSING, *self.labels), values)
        return np.where(codes > 0, codes - 1.0, np.nan)

    def estimates(self, cells: Integers, rows: Floats, own: Floats, values: Any) -> dict[str, Any]:
        """Leave out rows with these `values`, each with the fraction `own` of its cell's weight."""
        leaders = self.leaders[cells]
        fractions = self.fractions[cells] - own[:, None] * (leaders == values[:, None])
        # A tie goes to the first label. Left to rounding, it could reveal the row's own.
        is_best = fractions >= fractions.max(1, keepdims=True) - ROUNDING
        best = leaders[np.arange(len(cells)), is_best.argmax(1)]
        votes = rows * fractions.max(1) / (1 - own) + self.prior_rows * self.overall[best]
        return {"carried": self.labels[best], "probability": ratio(votes, rows + self.prior_rows)}


class Carrier(NamedTuple):
    """The estimates of one column in each cell."""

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
        """The results for each node, and then a blank entry for rows with the node −1."""
        rows, nothing = np.append(self.rows[cells], 0), np.zeros(len(cells) + 1)
        return self._columns(np.append(cells, 0), rows, nothing, nothing)

    def without(
        self, cells: Integers, weights: Floats, shares: Floats, values: Floats
    ) -> dict[str, Any]:
        """The results for known rows, with each row's share of its cell left out."""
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


def _are_same_rows(source: Projection, target: Projection) -> bool:
    """On one map, only identical rows give an identical sequence of nodes."""
    ours, theirs = source.dataset["node"].data, target.dataset["node"].data
    return source is target or (len(ours) == len(theirs) and bool((ours == theirs).all()))


def _shared_id(source: Projection, target: Projection) -> str | None:
    """A column that identifies the rows of one projection, and that the other has too."""
    shared = source.schema.variables.keys() & target.schema.variables.keys()
    return next((name for name in (source.id_column, target.id_column) if name in shared), None)


def _keys(block: ColumnBlock) -> NDArray[np.uint64]:
    """Hash each row's id and node. Unrelated catalogues may share ids, but seldom their nodes."""
    ids = block.columns["id"]
    ids = ids.astype(np.int64 if ids.dtype.kind in "iu" else object)
    return pd.util.hash_array(ids) + block.columns["node"].astype(np.uint64)


class Twins(NamedTuple):
    """The results of known rows that may occur in another catalogue, in order of their keys."""

    keys: NDArray[np.uint64]
    results: dict[str, Any]


def _twins(
    known: ColumnBlocks, left_out: Callable[[ColumnBlock], dict[str, Any]], target: ColumnBlocks
) -> Twins:
    """Collect the known rows' own results, for no more rows than the shorter catalogue has."""
    wanted = np.concatenate([*target.in_order(_keys)]) if target.n_rows < known.n_rows else None
    parts = list(known.in_order(partial(_keyed, left_out, wanted)))
    all_keys = np.concatenate([part.keys for part in parts])
    keys, first, counts = np.unique(all_keys, return_index=True, return_counts=True)
    first = first[counts == 1]  # a repeated or blank id identifies no row
    results = {
        name: np.concatenate([part.results[name] for part in parts])[first]
        for name in parts[0].results
    }
    return Twins(keys[counts == 1], results)


def _keyed(
    left_out: Callable[[ColumnBlock], dict[str, Any]],
    wanted: NDArray[np.uint64] | None,
    block: ColumnBlock,
) -> Twins:
    keys = _keys(block)
    kept = slice(None) if wanted is None else np.isin(keys, wanted)
    return Twins(keys[kept], {name: values[kept] for name, values in left_out(block).items()})


def _recognised(by_node: dict[str, Any], twins: Twins, block: ColumnBlock) -> dict[str, Any]:
    """Look up each row's node, but give a known row the result that leaves it out."""
    found, keys = _looked_up(by_node, block), _keys(block)
    positions = np.searchsorted(twins.keys, keys)
    is_known = np.searchsorted(twins.keys, keys, "right") > positions
    for name, values in twins.results.items():
        found[name][is_known] = values[positions[is_known]]
    return found


def _looked_up(by_node: dict[str, Any], block: ColumnBlock) -> dict[str, Any]:
    return {name: table[block.columns["node"]] for name, table in by_node.items()}


def _left_out(
    by_node: dict[str, Any],
    carriers: dict[str, Carrier],
    node_cells: Integers,
    mixture: Mixture | None,
    block: ColumnBlock,
) -> dict[str, Any]:
    """Estimate each known row from the other rows of its cell."""
    found, weights = _looked_up(by_node, block), weights_in(block)
    cells, shares = node_cells[block.columns["node"]], np.zeros(len(weights))
    for rows, nodes, given in shares_of(mixture, block, weights):
        positions = np.arange(len(weights))[rows]
        shares += np.bincount(
            positions, given * (node_cells[nodes] == cells[positions]), len(weights)
        )
    for name, column in block.values.items():
        values = carriers[name].statistics.encode(column)
        known = np.flatnonzero((shares > 0) & ~np.isnan(values))
        own = cells[known], weights[known], shares[known], values[known]
        for result, estimates in carriers[name].without(*own).items():
            found[result][known] = estimates
    return found
