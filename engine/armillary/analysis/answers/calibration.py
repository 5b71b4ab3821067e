"""A reference sample with known values, reweighted cell by cell to stand for a target catalogue.

This is how weak-lensing surveys calibrate redshifts (Masters et al. 2015; Wright et al. 2020).
A *stratum* is the rows of one cell in one tomographic bin.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from armillary.analysis.answers.balance import FeatureSums, is_skewed, watched
from armillary.analysis.answers.placed import Floats, Integers, Placed, ratio, weights_in
from armillary.analysis.answers.sums import Counts, Look, bins_of, edges_of
from armillary.catalogue.features.options import Rules
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice, check_count
from armillary.estimators.lottery import tickets_of
from armillary.estimators.portions import Several
from armillary.fitting.blocks import Blocks, Part

BUCKETS = 512  # rows are dealt into these at random, and the bootstrap draws whole buckets
NEIGHBOURS = 6
MOST_STRATA, MOST_DRAWS = 2**17, 10_000
CUTS = 24


def compare(
    target: Any,
    reference: Any,
    value: str | None = None,
    *,
    edges: Sequence[float] | None = None,
    bin_by: str | None = None,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    min_rows: int = 10,
    tolerance: float = 0.25,
    weights: str | None = None,
    where: str | None = None,
    reference_weights: str | None = None,
    reference_where: str | None = None,
    missing: Rules = None,
    bins: int | Sequence[float] = 60,
    n_bootstrap: int = 200,
    seed: int = 0,
) -> "Comparison":
    """Compare two projections on one map: one pass over the target, and two over the reference.

    Parameters
    ----------
    value
        The reference's column to calibrate, such as its redshift. Rows without it take no part.
    edges, bin_by
        Tomographic bins of a column that both have, such as a photometric redshift. Without
        `bin_by`, each node is binned by the mean `value` of the nodes most like it.
    per, n_clusters
        The cells: nodes, the target's clusters, or a cut into so many clusters.
    min_rows
        The reference rows that a cell needs, within a bin, for its target rows to be gold.
    tolerance
        Nor is a cell gold if a feature's mean among its reference rows differs from the target's
        by more than chance, and by so many of the cell's standard deviations. `inf` spares that
        test, and the reading of the features.
    missing
        The reference's codes for gaps, which also apply to `bin_by`.
    bins
        Of the distribution of `value`: a count, or edges.
    """
    check_choice("per", per, ("node", "cluster"))
    check_count("min_rows", min_rows, 1)
    if not tolerance >= 0:
        raise ArmillaryError(f"The tolerance is {tolerance}. Give 0 or more.")
    check_count("seed", seed, 0)
    if not 2 <= n_bootstrap <= MOST_DRAWS:
        raise ArmillaryError(f"Cannot bootstrap {n_bootstrap} times. Choose 2 to {MOST_DRAWS:,}.")
    if (bin_by and edges is None) or (edges is not None and not (bin_by or value)):
        raise ArmillaryError("Tomographic bins need --edges, and --bin-by or --value to apply to.")
    wide, known = Placed(target), Placed(reference, missing)
    wide.share_map(known)
    cells = wide.cells(per, n_clusters)
    limits = edges_of([-np.inf, np.inf] if edges is None else edges)
    if wide.n_nodes * len(limits) > MOST_STRATA:
        raise ArmillaryError(f"Nodes × bins may not pass {MOST_STRATA:,}. Choose fewer bins.")

    ours, theirs = wide.rows(weights, where), known.rows(reference_weights, reference_where)
    if value:
        theirs["value"] = known.numbers(value)
    if bin_by:
        ours["by"], theirs["by"] = wide.numbers(bin_by), known.numbers(bin_by)
    blocks = Blocks.of(theirs)
    first = blocks.reduce(_look, wide.n_nodes, blocks.n_rows, description="Looking").parts
    _check_some(known, first["weight"], f", a value of {value}" if value else "")
    guesses = np.zeros(wide.n_nodes)
    if edges is not None and not bin_by:
        guesses = _guesses(wide.map.scaled_nodes_, first["weight"], first["total"])
    strata = Strata(limits, bins_of(limits, guesses))
    grid = edges_of(bins, *first["look"].sample[[0, -1]])

    def with_features(source: Placed, columns: dict[str, Any]) -> Blocks[Part]:
        if tolerance == np.inf:
            return Blocks.of(columns)
        values = source.measurements()["values"][:, watched(wide.map.scaled_nodes_)]
        return Blocks.of(columns | {"features": values})

    counted = with_features(wide, ours).reduce(_count, strata, description="Counting").parts
    _check_some(wide, counted["counts"].weight, " and a bin" * (edges is not None))
    blocks = with_features(known, theirs)
    sums = blocks.reduce(_reference_sums, strata, grid, seed, description="Reweighting").parts
    draws = np.random.default_rng(seed).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, n_bootstrap)
    sides = Side(wide, ours, **counted), Side(known, theirs, sums["counts"], sums["features"])
    spread = Spread(value, grid, sums["totals"], sums["histograms"], draws) if value else None
    return Comparison(*sides, strata, cells, min_rows, tolerance, spread)


@dataclass(frozen=True)
class Strata:
    """Rows are first summed by node and bin, which serves any cut of the map."""

    edges: Floats
    node_bins: Integers  # for rows that have no column to be binned by

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.node_bins), len(self.edges) - 1

    def bins(self, part: Part) -> Integers:
        columns = part.columns
        found = (
            bins_of(self.edges, columns["by"])
            if "by" in columns
            else self.node_bins[columns["node"]]
        )
        return np.where(columns["node"] >= 0, found, -1)

    def of(self, part: Part) -> tuple[Integers, Floats]:
        """Each row's stratum and weight. A row that takes no part has the weight 0."""
        bins = self.bins(part)
        strata = part.columns["node"].astype(np.intp) * self.shape[1] + bins
        return np.where(bins >= 0, strata, 0), _known_weights(part) * (bins >= 0)


@dataclass(frozen=True)
class Side:
    source: Placed
    columns: dict[str, Any]
    counts: Counts  # by node and bin
    features: FeatureSums


@dataclass(frozen=True)
class Spread:
    """The reference's values, by bucket."""

    name: str
    edges: Floats
    totals: Any  # sparse (node and bin, bucket) Σ w z
    histograms: Any  # sparse (node and bin, bucket × (1 + bin of z)) Σ w; outside the edges first
    draws: Integers  # (replica, bucket): how often each is drawn


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Tables are small and at hand. `gold` and `reweighted` are as lazy as the projections."""

    target: Side
    reference: Side
    strata: Strata
    node_cells: Integers
    min_rows: int
    tolerance: float
    spread: Spread | None

    def __repr__(self) -> str:
        return f"Coverage {self.coverage:.1%}\n{self.bins.to_string(index=False)}"

    @property
    def coverage(self) -> float:
        """The gold share of the target's weight."""
        return float(np.average(self._is_gold, weights=self.target.counts.weight))

    @property
    def sampled(self) -> float:
        """The share in cells that have enough reference rows, fairly drawn or not."""
        return float(np.average(self._has_enough, weights=self.target.counts.weight))

    @property
    def effective_rows(self) -> float:
        """(Σw)²/Σw² of the reweighted reference."""
        counts = self.reference.counts
        return float(ratio((self._gains @ counts.weight) ** 2, self._gains**2 @ counts.squares, 0))

    @cached_property
    def cells(self) -> pd.DataFrame:
        """Each cell's rows on both sides. One that lacks spectra has a coverage below 1."""

        def by_cell(sums: Floats) -> Floats:
            return np.bincount(self.node_cells, sums.reshape(self.strata.shape).sum(1))

        ours, theirs = self.target.counts, self.reference.counts
        table = {
            "cell": np.arange(self.node_cells.max() + 1),
            "target_rows": by_cell(ours.rows).astype(int),
            "target_weight": by_cell(ours.weight),
            "reference_rows": by_cell(theirs.rows).astype(int),
            "reference_weight": by_cell(theirs.weight),
            "coverage": ratio(by_cell(ours.weight * self._is_gold), by_cell(ours.weight)),
        }
        if self.spread:
            table["mean"] = ratio(by_cell(self.spread.totals.sum(1)), table["reference_weight"])
        return pd.DataFrame(table)

    @cached_property
    def bins(self) -> pd.DataFrame:
        """Each tomographic bin, with the mean value of its gold rows and its bootstrap error."""

        def by_bin(sums: Floats) -> Floats:
            return sums.reshape(self.strata.shape).sum(0)

        ours, theirs, gains = self.target.counts, self.reference.counts, self._gains
        gold = by_bin(gains * theirs.weight)
        table = {
            "bin": np.arange(self.strata.shape[1]),
            "low": self.strata.edges[:-1],
            "high": self.strata.edges[1:],
            "target_rows": by_bin(ours.rows).astype(int),
            "gold_rows": by_bin(ours.rows * self._is_gold).astype(int),
            "coverage": ratio(gold, by_bin(ours.weight)),
            "reference_rows": by_bin(theirs.rows).astype(int),
            "effective_rows": ratio(gold**2, by_bin(gains**2 * theirs.squares), 0),
        }
        if self.spread:
            table["unweighted_mean"] = ratio(
                by_bin(self.spread.totals.sum(1)), by_bin(theirs.weight)
            )
            table["mean"], table["error"] = self._estimates[0][:, 0], self._estimates[1][:, 0]
        return pd.DataFrame(table)

    @property
    def distribution(self) -> pd.DataFrame:
        """n(z): the density of the value among each bin's gold rows, with bootstrap errors."""
        if not self.spread:
            raise ArmillaryError("A distribution needs the reference's column. Give --value.")
        edges, n_bins = self.spread.edges, self.strata.shape[1]
        density, error = ((table[:, 2:] / np.diff(edges)).ravel() for table in self._estimates)
        low, high = np.tile(edges[:-1], n_bins), np.tile(edges[1:], n_bins)
        bins = np.arange(n_bins).repeat(len(edges) - 1)
        return pd.DataFrame(
            {"bin": bins, "low": low, "high": high, "density": density, "error": error}
        )

    @cached_property
    def coarseness(self) -> pd.DataFrame:
        """Coverage, and each bin's mean, as the nodes merge into ever fewer clusters."""
        tree, lines = self.target.source.tree, []
        for count in np.unique(np.geomspace(1, tree.most_clusters, CUTS).round().astype(int)):
            cut = replace(self, node_cells=tree.cut(count))
            line = {"clusters": count, "sampled": cut.sampled, "coverage": cut.coverage}
            line["effective_rows"] = cut.effective_rows
            if self.spread:
                means = self._by_bin(cut._gains, self.spread.totals.sum(1))
                gold = self._by_bin(cut._gains, self.reference.counts.weight)
                line |= {f"mean_{at}": mean for at, mean in enumerate(ratio(means, gold))}
            lines.append(line)
        return pd.DataFrame(lines)

    @cached_property
    def gold(self) -> xr.Dataset:
        """The target's projection with `tomographic_bin` and `gold`. It keeps the tables too."""
        like = {"bin": np.empty(0, np.int32), "gold": np.empty(0, bool)}
        found = Blocks.of(self.target.columns).per_row(_flag, self.strata, self._is_gold, like=like)
        results = {
            "tomographic_bin": (found["bin"], "The row's tomographic bin; -1 if it has none"),
            "gold": (found["gold"], "Whether the reference sample represents the row"),
        }
        tables = {"coarseness": self.coarseness, "nodes": self.cells.iloc[self.node_cells]}
        tables |= {"distribution": self.distribution} if self.spread and self.coverage else {}
        kept = {name: table.to_json(orient="split", index=False) for name, table in tables.items()}
        value = self.spread.name if self.spread else ""
        return self.target.source.adding(results, comparison=kept | {"value": value})

    @cached_property
    def reweighted(self) -> xr.Dataset:
        """The reference's projection with `calibration_weight`, which sums to the gold weight."""
        like = {"bin": np.empty(0, np.int32), "weight": np.empty(0)}
        blocks = Blocks.of(self.reference.columns)
        found = blocks.per_row(_reweigh, self.strata, self._gains, like=like)
        results = {
            "tomographic_bin": (found["bin"], "The row's tomographic bin; -1 if it has none"),
            "calibration_weight": (found["weight"], "The target's weight that the row stands for"),
        }
        return self.reference.source.adding(results)

    @cached_property
    def _pools(self) -> Integers:
        """For each node and bin, its stratum."""
        n_bins = self.strata.shape[1]
        return (self.node_cells[:, None].astype(np.intp) * n_bins + np.arange(n_bins)).ravel()

    @cached_property
    def _members(self) -> Any:
        size = len(self._pools)
        return sparse.csr_array((np.ones(size), (self._pools, np.arange(size))))

    def _pooled(self, sums: Floats) -> Floats:
        return (self._members @ sums)[self._pools]

    @property
    def _has_enough(self) -> Any:
        return self._pooled(self.reference.counts.rows) >= self.min_rows

    @cached_property
    def _is_gold(self) -> Any:
        sums = self.target.features, self.reference.features
        return self._has_enough & ~is_skewed(*sums, self._pooled, self.tolerance)

    def _gains_for(self, reference_weight: Floats) -> Floats:
        gold = self._pooled(self.target.counts.weight) * self._is_gold
        return ratio(gold, self._pooled(reference_weight), 0)

    @cached_property
    def _gains(self) -> Floats:
        """For each node and bin, the factor of its reference rows' weights."""
        return self._gains_for(self.reference.counts.weight)

    def _by_bin(self, gains: Floats, sums: Floats) -> Floats:
        return (gains * sums).reshape(self.strata.shape).sum(0)

    @cached_property
    def _estimates(self) -> tuple[Floats, Floats]:
        """(bin, 2 + bin of z): the mean, the share outside, and the shares; then their errors."""
        assert self.spread
        totals, histograms = self.spread.totals, self.spread.histograms.tocoo()
        n_bins, width = self.strata.shape[1], len(self.spread.edges)
        bucket, column = np.divmod(histograms.col, width)
        entries, entry = np.unique(
            histograms.row.astype(np.intp) * width + column, return_inverse=True
        )
        by_bucket = sparse.csr_array((histograms.data, (entry, bucket)), (len(entries), BUCKETS))
        strata, column = np.divmod(entries, width)

        def estimate(draw: Any) -> Floats:
            weights = by_bucket @ draw
            gains = self._gains_for(np.bincount(strata, weights, len(self._pools)))
            shares = np.bincount(
                strata % n_bins * width + column, gains[strata] * weights, n_bins * width
            )
            shares = shares.reshape(n_bins, width)
            sums = np.column_stack([self._by_bin(gains, totals @ draw), shares])
            return ratio(sums, shares.sum(1, keepdims=True))

        replicas = np.ma.masked_invalid([estimate(draw) for draw in self.spread.draws])
        return estimate(np.ones(BUCKETS)), replicas.std(0, ddof=1).filled(np.nan)


def _guesses(nodes: Floats, weight: Floats, total: Floats) -> Floats:
    """Each node's value, from other nodes' rows.

    Its own would sort the cells into bins by their noise, and bias the outer bins outwards.
    """
    held = np.flatnonzero(weight)
    search = NearestNeighbors(n_neighbors=min(NEIGHBOURS + 1, len(held))).fit(nodes[held])
    near = held[search.kneighbors(nodes, return_distance=False)]
    others = (near != np.arange(len(nodes))[:, None]) | (len(held) == 1)
    return ratio((others * total[near]).sum(1), (others * weight[near]).sum(1))


def _check_some(source: Placed, weight: Floats, more: str) -> None:
    if not weight.any():
        raise ArmillaryError(
            f"No row of {source.name} that meets the condition has a node, a weight above 0{more}."
        )


def _known_weights(part: Part) -> Floats:
    return weights_in(part) * np.isfinite(part.columns.get("value", 0))


def _values(part: Part, weights: Floats) -> Floats:
    return np.where(weights > 0, part.columns.get("value", 0), 0).astype(np.float64)


def _look(n_nodes: int, n_rows: int, part: Part) -> Several:
    weights, nodes = _known_weights(part), np.maximum(part.columns["node"], 0)
    values = _values(part, weights)
    look = Look.at_numbers(np.where(weights > 0, values, np.nan), part.first_row, n_rows)
    weight, total = (np.bincount(nodes, term, n_nodes) for term in (weights, weights * values))
    return Several({"look": look, "weight": weight, "total": total})


def _count(strata: Strata, part: Part) -> Several:
    (stratum, weights), size = strata.of(part), int(np.prod(strata.shape))
    values = part.columns.get("features", np.empty((len(weights), 0)))
    counts = Counts.of(stratum, weights, 1.0, size)
    return Several({"counts": counts, "features": FeatureSums.of(stratum, weights, values, size)})


def _reference_sums(strata: Strata, edges: Floats, seed: int, part: Part) -> Several:
    (stratum, weights), size = strata.of(part), int(np.prod(strata.shape))
    rows = np.flatnonzero(weights)
    stratum, values, weights = stratum[rows], _values(part, weights)[rows], weights[rows]
    buckets = (tickets_of(part.first_row, len(part.columns["node"]), seed)[rows] % BUCKETS).astype(
        int
    )
    columns = buckets * len(edges) + 1 + bins_of(edges, values)
    return _count(strata, part) + Several(
        {
            "totals": sparse.csr_array((weights * values, (stratum, buckets)), (size, BUCKETS)),
            "histograms": sparse.csr_array(
                (weights, (stratum, columns)), (size, BUCKETS * len(edges))
            ),
        }
    )


def _flag(strata: Strata, is_gold: Any, part: Part) -> dict[str, Any]:
    stratum, weights = strata.of(part)
    return {"bin": strata.bins(part).astype(np.int32), "gold": is_gold[stratum] & (weights > 0)}


def _reweigh(strata: Strata, gains: Floats, part: Part) -> dict[str, Any]:
    stratum, weights = strata.of(part)
    return {"bin": strata.bins(part).astype(np.int32), "weight": gains[stratum] * weights}
