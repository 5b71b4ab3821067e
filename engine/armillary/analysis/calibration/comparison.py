"""`Comparison`, the result of `compare`: gold rows, weights, distributions and their errors.

A *stratum* is the rows of one cell in one tomographic bin.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from armillary.analysis.calibration.balance import adjustment, is_skewed
from armillary.analysis.projection import Projection, weights_in
from armillary.errors import ArmillaryError
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.stats.histogram import bins_of
from armillary.stats.moments import Floats, Integers, Moments, ratio

BUCKETS = 512  # rows are dealt into these at random, and the bootstrap draws whole buckets
CUTS = 24


@dataclass(frozen=True)
class Strata:
    """Rows are first summed by node and bin, which serves any cut of the map."""

    edges: Floats
    node_bins: Integers  # for rows that have no column to be binned by

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.node_bins), len(self.edges) - 1

    def bins(self, part: ColumnBlock) -> Integers:
        nodes, by = part.columns["node"], part.values.get("by")
        found = self.node_bins[nodes] if by is None else bins_of(self.edges, by)
        return np.where(nodes >= 0, found, -1)

    def of(self, part: ColumnBlock) -> tuple[Integers, Floats]:
        """Each row's stratum and weight. A row that takes no part has the weight 0."""
        bins = self.bins(part)
        strata = part.columns["node"].astype(np.intp) * self.shape[1] + bins
        return np.where(bins >= 0, strata, 0), known_weights(part) * (bins >= 0)


@dataclass(frozen=True)
class Side:
    """The target or the reference, with its sums."""

    source: Projection
    blocks: ColumnBlocks
    counts: Moments  # by node and bin
    features: Moments  # (node and bin, feature)
    nodes: Moments  # of the value by node, with the rows that lie outside every bin

    def feature_totals(self, stand_ins: Floats) -> Floats:
        """The weighted sums of the features, with stand-ins for missing values."""
        missing = self.counts.weight[:, None] - self.features.weight
        return self.features.total + missing * stand_ins


@dataclass(frozen=True)
class ReferenceValues:
    """The reference's values, by bucket."""

    name: str
    edges: Floats
    draws: Integers  # (replica, bucket): how often each is drawn
    stand_ins: Floats  # (node and bin, feature): the prototype's value, for a row that has none
    totals: Any  # sparse (node and bin, bucket) Σ w z
    histograms: Any  # sparse (node and bin, bucket × (1 + bin of z)) Σ w; outside the edges first
    products: Floats  # for `adjustment`


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. `gold` and `reweighted` are lazy if the projections are."""

    target: Side
    reference: Side
    strata: Strata
    node_cells: Integers
    min_rows: int
    tolerance: float
    values: ReferenceValues | None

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
        return float(
            ratio((self._gains @ counts.weight) ** 2, self._gains**2 @ counts.squared_weight, 0)
        )

    @cached_property
    def cells(self) -> pd.DataFrame:
        """All of each cell's rows on both sides, and the coverage of those within the bins."""
        ours, theirs = (
            side.nodes.pooled(self.node_cells) for side in (self.target, self.reference)
        )
        table = {
            "cell": np.arange(self.node_cells.max() + 1),
            "target_rows": ours.count.astype(int),
            "target_weight": ours.weight,
            "reference_rows": theirs.count.astype(int),
            "reference_weight": theirs.weight,
            "coverage": self._share_of_cells(self._is_gold),
        }
        if self.values:
            table["mean"] = np.where(theirs.weight > 0, theirs.mean, np.nan)
        return pd.DataFrame(table)

    @cached_property
    def bins(self) -> pd.DataFrame:
        """Each tomographic bin, with the mean value of its gold rows and its bootstrap error."""
        by_bin = partial(self._by_bin, 1)
        ours, theirs, gains = self.target.counts, self.reference.counts, self._gains
        gold = by_bin(gains * theirs.weight)
        table = {
            "bin": np.arange(self.strata.shape[1]),
            "low": self.strata.edges[:-1],
            "high": self.strata.edges[1:],
            "target_rows": by_bin(ours.count).astype(int),
            "gold_rows": by_bin(ours.count * self._is_gold).astype(int),
            "coverage": ratio(gold, by_bin(ours.weight)),
            "reference_rows": by_bin(theirs.count).astype(int),
            "effective_rows": ratio(gold**2, by_bin(gains**2 * theirs.squared_weight), 0),
        }
        if self.values:
            table["unweighted_mean"] = ratio(
                by_bin(self.values.totals.sum(1)), by_bin(theirs.weight)
            )
            table["mean"], table["error"] = self._estimates[0][:, 0], self._estimates[1][:, 0]
        if self.values and self.values.stand_ins.size:
            shifts, variances, shares = self._adjustments().T
            table["adjusted_mean"] = table["mean"] + shifts
            # The gold rows, too, are only so many draws from their cells.
            own = variances * ratio(by_bin(ours.squared_weight * self._is_gold), gold**2)
            table["adjusted_error"] = np.sqrt((table["error"] ** 2 + own) * shares)
        return pd.DataFrame(table)

    @property
    def distribution(self) -> pd.DataFrame:
        """n(z): the density of the value among each bin's gold rows, with bootstrap errors."""
        edges, n_bins = self._value_edges, self.strata.shape[1]
        density, error = ((table[:, 2:] / np.diff(edges)).ravel() for table in self._estimates)
        low, high = np.tile(edges[:-1], n_bins), np.tile(edges[1:], n_bins)
        bins = np.arange(n_bins).repeat(len(edges) - 1)
        return pd.DataFrame(
            {"bin": bins, "low": low, "high": high, "density": density, "error": error}
        )

    @property
    def replicas(self) -> xr.Dataset:
        """n(z) with a row for each `bin` and bootstrap `replica`. Replica 0 is the estimate itself.

        Exported to a name that ends in .qp.hdf5, it is an ensemble of histograms for qp.
        """
        edges = self._value_edges
        density = self._draws[..., 2:] / np.diff(edges)
        replica, bins = np.indices(density.shape[:2]).reshape(2, -1)
        form = {"pdf_name": "hist", "parameter": "pdfs", "bins": edges.tolist()}
        attrs = {"qp": form, "description": f"Density between the edges {form['bins']}"}
        rows = ("row", "value_bin"), density.reshape(len(bins), -1), attrs
        return xr.Dataset({"bin": ("row", bins), "replica": ("row", replica), "density": rows})

    @property
    def _value_edges(self) -> Floats:
        if not self.values:
            raise ArmillaryError("A distribution needs the reference's column. Give --value.")
        return self.values.edges

    @cached_property
    def coarseness(self) -> pd.DataFrame:
        """Coverage, and each bin's mean, as the nodes merge into ever fewer clusters."""
        tree, lines = self.target.source.tree, []
        for count in np.unique(np.geomspace(1, tree.most_clusters, CUTS).round().astype(int)):
            cut = replace(self, node_cells=tree.cut(count))
            line = {"clusters": count, "sampled": cut.sampled, "coverage": cut.coverage}
            line["effective_rows"] = cut.effective_rows
            if self.values:
                means = self._by_bin(cut._gains, self.values.totals.sum(1))
                gold = self._by_bin(cut._gains, self.reference.counts.weight)
                line |= {f"mean_{at}": mean for at, mean in enumerate(ratio(means, gold))}
            lines.append(line)
        return pd.DataFrame(lines)

    @cached_property
    def gold(self) -> xr.Dataset:
        """The target's projection with `tomographic_bin` and `gold`. It keeps the tables too."""
        like = {"bin": np.empty(0, np.int32), "gold": np.empty(0, bool)}
        found = self.target.blocks.per_row(_flag, self.strata, self._is_gold, like=like)
        results = {
            "tomographic_bin": (found["bin"], "The row's tomographic bin; -1 if it has none"),
            "gold": (found["gold"], "Whether the reference sample represents the row"),
        }
        cells = self.cells.assign(sampled=self._share_of_cells(self._has_enough))
        tables = {"nodes": cells.iloc[self.node_cells], "bins": self.bins}
        tables |= {"coarseness": self.coarseness} if self.target.source.can_cut else {}
        tables |= {"distribution": self.distribution} if self.values and self.coverage else {}
        kept = {name: table.to_json(orient="split", index=False) for name, table in tables.items()}
        facts = {"value": self.values.name if self.values else "", "min_rows": self.min_rows}
        facts |= {"coverage": self.coverage}
        return self.target.source.with_results(results, comparison=kept | facts)

    @cached_property
    def reweighted(self) -> xr.Dataset:
        """The reference's projection with `calibration_weight`, which sums to the gold weight."""
        like = {"bin": np.empty(0, np.int32), "weight": np.empty(0)}
        found = self.reference.blocks.per_row(_reweigh, self.strata, self._gains, like=like)
        results = {
            "tomographic_bin": (found["bin"], "The row's tomographic bin; -1 if it has none"),
            "calibration_weight": (found["weight"], "The target's weight that the row stands for"),
        }
        return self.reference.source.with_results(results)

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
        return self._pooled(self.reference.counts.count) >= self.min_rows

    @cached_property
    def _is_gold(self) -> Any:
        ours, theirs = (side.features.pooled(self._pools) for side in (self.target, self.reference))
        return self._has_enough & ~is_skewed(ours, theirs, self.tolerance)[self._pools]

    def _share_of_cells(self, is_chosen: Any) -> Floats:
        """For each cell, the share of the target's binned weight that lies in the chosen strata."""
        binned, chosen = (
            np.bincount(self.node_cells, weight.reshape(self.strata.shape).sum(1))
            for weight in (self.target.counts.weight, self.target.counts.weight * is_chosen)
        )
        return ratio(chosen, binned)

    def _gains_for(self, reference_weight: Any) -> Floats:
        gold = self._pooled(self.target.counts.weight) * self._is_gold
        return ratio(gold, self._pooled(reference_weight), 0)

    @cached_property
    def _gains(self) -> Floats:
        """For each node and bin, the factor of its reference rows' weights."""
        return self._gains_for(self.reference.counts.weight)

    def _by_bin(self, gains: Any, sums: Floats) -> Floats:
        return (gains * sums).reshape(self.strata.shape).sum(0)

    def _adjustments(self) -> Floats:
        """The `adjustment` of each bin."""
        assert self.values
        ours, theirs, gains = self.target, self.reference, self._gains
        wanted, held = (side.feature_totals(self.values.stand_ins) for side in (ours, theirs))
        weight, n_bins = self._members @ theirs.counts.weight, self.strata.shape[1]
        sums = self._members @ np.column_stack([held, self.values.totals.sum(1)])
        means = ratio(sums, weight[:, None], 0)
        lacking = self._is_gold[:, None] * wanted - gains[:, None] * held
        gold = self._by_bin(gains, theirs.counts.weight)
        offsets = ratio(lacking.reshape(*self.strata.shape, -1).sum(0), gold[:, None], 0)
        rows = self._by_bin(1, theirs.counts.count)
        return np.array(
            [
                adjustment(products, weight[at::n_bins], means[at::n_bins], offsets[at], rows[at])
                for at, products in enumerate(self.values.products)
            ]
        )

    @cached_property
    def _estimates(self) -> tuple[Floats, Floats]:
        """The estimates from the reference as it is, and their bootstrap errors."""
        return self._draws[0], np.ma.masked_invalid(self._draws[1:]).std(0, ddof=1).filled(np.nan)

    @cached_property
    def _draws(self) -> Floats:
        """(1 + replica, bin, 2 + bin of z): the mean, the share outside, and the shares."""
        assert self.values
        values, histograms = self.values.totals, self.values.histograms.tocoo()
        n_bins, width = self.strata.shape[1], len(self.values.edges)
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
            sums = np.column_stack([self._by_bin(gains, values @ draw), shares])
            return ratio(sums, shares.sum(1, keepdims=True))

        return np.array([estimate(draw) for draw in [np.ones(BUCKETS), *self.values.draws]])


def known_weights(part: ColumnBlock) -> Floats:
    return weights_in(part) * np.isfinite(part.values.get("value", 0))


def _flag(strata: Strata, is_gold: Any, part: ColumnBlock) -> dict[str, Any]:
    stratum, weights = strata.of(part)
    return {"bin": strata.bins(part).astype(np.int32), "gold": is_gold[stratum] & (weights > 0)}


def _reweigh(strata: Strata, gains: Floats, part: ColumnBlock) -> dict[str, Any]:
    stratum, weights = strata.of(part)
    return {"bin": strata.bins(part).astype(np.int32), "weight": gains[stratum] * weights}
