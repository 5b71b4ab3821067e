"""Statistics of any column in each node or cluster, and their transfer to other rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from toolz import partition_all

from armillary.analysis.cell_stats import ALL, Adder, Classes, Numbers, shared, weight_variables
from armillary.analysis.cell_sums import SAMPLE_ROWS, ColumnSample, check_sums, edges_of
from armillary.analysis.projection import Floats, Integers, Projection, ratio, totals, weights_in
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_number
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.kernels.mixture import Mixture
from armillary.models.gtm import GTM
from armillary.parallel.lazy import even_chunks
from armillary.stats import categories
from armillary.stats.additive import SumDict
from armillary.stats.categories import MISSING, encode
from armillary.store.columns import BLOCK_ROWS

MAX_EXACT_ROWS = 2**18
RANK_SUMS, MIN_RANKS, MAX_RANKS = 2**20, 128, 1024
PASS_SUMS = 2**23  # more columns than fit take more passes
MAX_SOFT_NODES = 4096
NO_EDGES = np.empty(0)


def summarize(
    placed: Any,
    columns: Names = None,
    *,
    classes: Names = None,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    by: str | None = None,
    weights: str | None = None,
    where: str | None = None,
    missing: Rules = None,
    soft: bool = False,
    quantiles: Sequence[float] = (0.16, 0.5, 0.84),
    bins: int | Sequence[float] | None = None,
) -> xr.Dataset:
    """Statistics of columns or expressions in each cell, in one or two passes over those columns.

    Parameters
    ----------
    columns, classes
        Names, globs or expressions.
        Numbers get a mean, a spread, `quantiles` and, with `bins` (a count, or edges), a histogram.
        Text, conditions, and numbers named under `classes` get the fraction in each class.
    per, n_clusters
        The cells: nodes, the projection's clusters, or a cut into so many clusters.
    by
        A column whose classes are summarised apart, along the dimension `group`.
    soft
        Share each row among the nodes of a GTM or PPS by its responsibilities.

    Returns
    -------
    `rows`, `weight` and `effective_rows`; and for a column `z`: `z_weight`, `z_effective_rows`, and
    `z_mean`, `z_std`, `z_quantile`, `z_histogram` or else `z_fraction`. NaN where there is nothing.
    """
    source, levels = Projection.of(placed, missing), np.array(quantiles, np.float64, ndmin=1)
    if not ((levels >= 0) & (levels <= 1)).all():
        raise ArmillaryError(f"The quantiles are {quantiles}. Each must be from 0 to 1.")
    cells = source.cells(per, n_clusters)
    mixture = mixture_of(source) if soft else None
    as_classes = set(source.reader.expand(classes))
    names = source.reader.expand([*listed(columns), *listed(classes)])
    numbers = [name for name in names if source.reader.is_numeric(name) and name not in as_classes]
    is_exact = not soft and source.n_rows <= MAX_EXACT_ROWS
    is_ranked = len(levels) > 0 and not is_exact

    sampled = numbers if is_ranked or bins is not None else []
    needs_look = bool(sampled or by)
    looks: dict[str, ColumnSample] = {}
    groups: tuple[str, ...] = ("",)
    if needs_look:
        looks, groups = _looked_at(
            source, source.read([*names, *listed(by)], where, weights), sampled, by
        )
    size = (int(cells.max()) + 1) * len(groups)
    check_sums(size, 1)
    n_ranks = int(np.clip(RANK_SUMS // size, MIN_RANKS, MAX_RANKS)) * is_ranked
    plans: dict[str, Classes | Numbers] = {name: Classes(name) for name in names}
    plans |= {n: _planned(n, looks.get(n), levels, n_ranks, bins, size) for n in numbers}

    features = source.scaled_features() if soft else {}
    sums: dict[Any, Any] = {}
    for some in _batches(plans, size, source.n_rows * is_exact):
        blocks = source.read([*some, *listed(by)], where, weights).beside(features)
        blocks.is_checked = needs_look
        if not blocks.is_lazy:  # each block fills tables of its own, so short ones would be slow
            blocks.sizes = even_chunks(source.n_rows, BLOCK_ROWS)
        adder = Adder(cells, groups, size, listed(by), some, mixture)
        found = blocks.reduce(Adder.sums, adder, description="Summarising")
        _require_rows(source, found[ALL].weight.any())
        sums[ALL] = found[ALL]
        for name, plan in some.items():
            sums[name] = plan.results(found[name])

    counts = sums.pop(ALL)
    flat = {"rows": (("cell",), counts.rows)} | weight_variables("", counts)
    for variables in sums.values():
        flat |= variables
    dimension = "node" if per == "node" and n_clusters is None else "cluster"
    lines = {dimension: np.arange(size // len(groups))}
    return _shaped(flat, lines | ({"group": np.array(groups, object)} if by else {}))


def as_table(summary: xr.Dataset) -> pd.DataFrame:
    """A line for each cell and group, and a column for each quantile, bin and class."""
    lines = summary["rows"].dims
    columns = {}
    for name, variable in summary.data_vars.items():
        values = variable.values.reshape(summary["rows"].size, -1)
        if variable.ndim == len(lines):
            columns[str(name)] = values[:, 0]
        else:
            labels = summary[variable.dims[-1]].values
            columns |= {f"{name}_{label}": values[:, at] for at, label in enumerate(labels)}
    index = pd.MultiIndex.from_product([summary[name].values for name in lines], names=lines)
    return pd.concat([index.to_frame(index=False), pd.DataFrame(columns)], axis=1)


def _looked_at(
    source: Projection, blocks: ColumnBlocks, sampled: list[str], by: str | None
) -> tuple[dict[str, ColumnSample], tuple[str, ...]]:
    """The first pass, which samples some columns and finds the groups."""
    share = min(SAMPLE_ROWS, PASS_SUMS // max(len(sampled), 1)) / max(blocks.n_rows, 1)
    found = blocks.reduce(_look, sampled, listed(by), share, description="Looking")
    _require_rows(source, found["rows"])
    return found["looks"], categories.census(by, found["groups"]).labels if by else ("",)


def _require_rows(source: Projection, any_counts: bool) -> None:
    if not any_counts:
        raise ArmillaryError(
            f"No row of {source.name} is placed, meets the condition and has a weight above 0."
        )


def _look(sampled: list[str], by: list[str], share: float, part: ColumnBlock) -> SumDict:
    counted = weights_in(part) > 0
    looks = {n: ColumnSample.at(part.values[n], counted, part.first_row, share) for n in sampled}
    groups = (categories.count_values(name, part.values[name][counted]) for name in by)
    return SumDict(rows=int(counted.sum()), looks=SumDict(looks), groups=sum(groups, Counter()))


def _planned(
    name: str, look: ColumnSample | None, levels: Floats, n_ranks: int, bins: Any, size: int
) -> Numbers:
    if look is None or not len(look.sample):
        return Numbers(name, levels, NO_EDGES, NO_EDGES)
    ranks = look.ranks(n_ranks) if n_ranks else NO_EDGES
    edges = NO_EDGES if bins is None else edges_of(bins, look.sample[0], look.sample[-1])
    check_sums(size, max(len(ranks), len(edges)))
    return Numbers(name, levels, ranks, edges)


def _batches(plans: dict[str, Any], size: int, n_listed: int) -> Iterator[dict[str, Any]]:
    """As many columns at a time as keep the sums of a block small. There is at least one batch."""
    most = max((plan.n_sums(size, n_listed) for plan in plans.values()), default=1)
    return (
        map(dict, partition_all(max(PASS_SUMS // most, 1), plans.items())) if plans else iter([{}])
    )


def _shaped(flat: dict[str, Any], lines: dict[str, Any]) -> xr.Dataset:
    """With the dimension `cell` unfolded into `lines`."""
    shape, variables = tuple(map(len, lines.values())), {}
    for name, (dims, values, *attrs) in flat.items():
        if dims[0] == "cell":
            dims, values = (*lines, *dims[1:]), values.reshape(shape + values.shape[1:])
        variables[name] = xr.Variable(dims, values, *attrs)
    return xr.Dataset(variables, lines)


def mixture_of(source: Projection) -> Mixture:
    if not isinstance(source.model, GTM) or source.n_nodes > MAX_SOFT_NODES:
        raise ArmillaryError(
            f"Sharing rows by responsibility needs a GTM or PPS of up to {MAX_SOFT_NODES:,} "
            f"nodes. Summarise {source.name} without --soft."
        )
    return source.model.parameters_.mixture


Outputs = dict[str, tuple[Any, str]]  # by suffix: the value without support, and the description

SUPPORTED: Outputs = {"supported": (False, "Whether the row's cell holds enough known rows")}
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
    source = Projection.of(known, missing)
    target = source if onto is None else Projection.of(onto)
    source.require_same_map(target)
    if not (names := source.reader.expand([*listed(columns), *listed(classes)])):
        raise ArmillaryError("Name a column to carry.")
    cells = source.cells(per, n_clusters)
    options = {"per": per, "n_clusters": n_clusters, **counting}
    summary = summarize(source, columns, classes=classes, quantiles=(), **options)

    carriers = {name: Carrier.of(summary, name, min_rows) for name in names}
    by_node = {
        column: table
        for carrier in carriers.values()
        for column, table in carrier.by_node(cells).items()
    }
    if _are_same_rows(source, target):
        mixture = mixture_of(source) if counting.get("soft") else None
        blocks = source.read(names, counting.get("where"), counting.get("weights"))
        blocks = blocks.beside(source.scaled_features() if mixture else {})
        blocks.is_checked = True  # by `summarize`
        found = blocks.per_row(_left_out, by_node, carriers, cells, mixture, like=by_node)
    else:
        found = target.read().per_row(_looked_up, by_node, like=by_node)
    results = {
        f"{name}_{suffix}": (found[f"{name}_{suffix}"], description.format(name))
        for name, carrier in carriers.items()
        for suffix, (_, description) in carrier.statistics.columns.items()
    }
    return target.with_results(results)


class Means:
    """A cell's variance borrows one row's worth from all cells, since one row shows no spread."""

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


def _are_same_rows(source: Projection, target: Projection) -> bool:
    """On one map, only the same rows fall into the same nodes, one after another."""
    ours, theirs = source.dataset["node"].data, target.dataset["node"].data
    return source is target or (len(ours) == len(theirs) and bool((ours == theirs).all()))


def _looked_up(by_node: dict[str, Any], part: ColumnBlock) -> dict[str, Any]:
    return {name: table[part.columns["node"]] for name, table in by_node.items()}


def _left_out(
    by_node: dict[str, Any],
    carriers: dict[str, Carrier],
    node_cells: Integers,
    mixture: Mixture | None,
    part: ColumnBlock,
) -> dict[str, Any]:
    """Each known row gets what the other rows of its cell say."""
    found, weights = _looked_up(by_node, part), weights_in(part)
    cells, shares = node_cells[part.columns["node"]], np.zeros(len(weights))
    for rows, nodes, given in shared(mixture, part, weights):
        positions = np.arange(len(weights))[rows]
        shares += totals(positions, given * (node_cells[nodes] == cells[positions]), len(weights))
    for name, column in part.values.items():
        values = carriers[name].statistics.encode(column)
        known = np.flatnonzero((shares > 0) & ~np.isnan(values))
        own = cells[known], weights[known], shares[known], values[known]
        for result, estimates in carriers[name].without(*own).items():
            found[result][known] = estimates
    return found
