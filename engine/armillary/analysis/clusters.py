"""A projection's clusters: cutting its tree, agreement with labels, and each cluster's profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import entropy

from armillary.analysis.projection import Projection
from armillary.analysis.series.design import recorded_in
from armillary.analysis.summarize import summarize
from armillary.errors import ArmillaryError
from armillary.features.options import Names, listed
from armillary.features.reader import ColumnBlock
from armillary.io import opener
from armillary.io.projections import model_of
from armillary.models.geometry import Floats
from armillary.models.nec.nec import NEC
from armillary.models.nec.node_moments import pooled
from armillary.models.nec.tree import ClusterTree, is_placed_by, labelled, tree_of
from armillary.models.registry import load
from armillary.parallel.block import Block
from armillary.stats.categories import MISSING
from armillary.store.columns import source_name


def cluster(
    placed: Any,
    *,
    n_clusters: int | None = None,
    threshold: float | None = None,
    method: str | None = None,
    connected: bool | None = None,
    tree: Any = None,
) -> xr.Dataset:
    """The projection with each row's `cluster`. The settings are those of `NEC`.

    If it has been clustered in that manner before, its tree is cut again and no feature is read.
    `tree` is another clustered projection of the same map, or a saved `NEC`, whose tree to use.
    """
    placed = opener.open(placed)
    if "node" not in placed.attrs.get("results", ()):
        raise ArmillaryError(
            f"{source_name(placed)} is not a projection onto a SOM, GTM or PPS. "
            "Make one with `armillary project`."
        )
    found = tree_of(placed) if tree is None else _lent(opener.open(tree), placed)
    given: dict[str, Any] = {"method": method, "connected": connected}
    manner = {name: value for name, value in given.items() if value is not None}
    if found is None or any(getattr(found, name) != value for name, value in manner.items()):
        if tree is not None:
            raise ArmillaryError("--tree was grown in another manner. Leave out it, or the manner.")
        found = NEC(load(placed), n_clusters, threshold, **manner).fit(placed).tree_
    return labelled(placed, found.choosing(n_clusters, threshold))


def tree_in(clustered: Any) -> ClusterTree:
    """The projection's stored tree, or else one that is grown when first asked for."""
    source = Projection.of(clustered)

    def grow() -> ClusterTree:
        return NEC(source.n_nodes and source.estimator).fit(source.dataset).tree_

    return source.cached("cluster tree", lambda: tree_of(source.dataset) or grow())


def own_column(clustered: Any, name: str) -> str:
    """A catalogue's column, also if a result has taken its name, as `cluster` often does."""
    return Projection.of(clustered).catalogue_column(name)


def _lent(source: xr.Dataset, placed: xr.Dataset) -> ClusterTree:
    if (tree := tree_of(source)) is None:
        raise ArmillaryError(f"{source_name(source)} holds no tree. Run `armillary cluster` on it.")
    if not is_placed_by(placed, model_of(source) or source):
        raise ArmillaryError(
            f"{source_name(source)} and {source_name(placed)} come from different maps, so their "
            "nodes do not match. Project both with one model."
        )
    return tree


@dataclass(frozen=True)
class Agreement:
    """Over the rows that have both a cluster and a label."""

    table: pd.DataFrame  # clusters down, labels across

    @property
    def adjusted_rand(self) -> float:
        """1 for the same partition, and about 0 by chance (Hubert and Arabie 1985)."""
        counts = self.table.to_numpy(float)
        both, down, across, pairs = (
            float(np.sum(n * (n - 1))) for n in (counts, counts.sum(1), counts.sum(0), counts.sum())
        )
        if both == down == across:
            return 1.0
        chance = down * across / pairs
        return (both - chance) / ((down + across) / 2 - chance)

    @property
    def mutual_information(self) -> float:
        """As a share of the mean of the two entropies."""
        counts = self.table.to_numpy(float)
        apart = entropy(counts.sum(0)) + entropy(counts.sum(1))
        return float(2 - 2 * entropy(counts.ravel()) / apart) if apart else 1.0

    @property
    def matches(self) -> pd.DataFrame:
        """Each cluster's commonest label, its share of the cluster, and the cluster's of it."""
        table = self.table[self.table.any(axis=1)]
        best, shared = table.idxmax(axis=1), table.max(axis=1)
        return pd.DataFrame(
            {
                "best_match": best,
                "purity": shared / table.sum(axis=1),
                "coverage": shared / table.sum()[best].to_numpy(),
            }
        )


def agreement(clustered: Any, reference: str, n_clusters: int | None = None) -> Agreement:
    """Compare a projection's clusters with a column. Rows whose label is blank are left out."""
    source = Projection.of(clustered)
    table = contingency(source, reference, n_clusters).drop(columns=MISSING, errors="ignore")
    if not table.any(axis=None):
        raise ArmillaryError(f"No row of {source.name} has both a cluster and a {reference!r}.")
    return Agreement(table)


def overview(clustered: Any, match: Agreement | None = None) -> pd.DataFrame:
    """Each cluster's nodes and share of the weight, and any best match."""
    tree = tree_in(clustered)
    table = pd.DataFrame({"nodes": np.bincount(tree.cut()), "share": tree.shares()})
    return (table.join(match.matches) if match else table).reset_index(names="cluster")


def contingency(source: Projection, reference: str, n_clusters: int | None = None) -> pd.DataFrame:
    """The number of rows of each cluster under each label, or under `MISSING`."""
    column = source.catalogue_column(reference)
    by_node = source.cached(("contingency", column), lambda: _counts_by_node(source, column))
    return by_node.groupby(tree_in(source).cut(n_clusters).astype(int)).sum().rename_axis("cluster")


def _counts_by_node(source: Projection, column: str) -> pd.DataFrame:
    summary = summarize(source, classes=column, quantiles=())
    shares, known = summary[f"{column}_fraction"], summary[f"{column}_weight"]
    table = pd.DataFrame((shares * known).values, columns=list(summary[f"{column}_class"].values))
    table[MISSING] = (summary["weight"] - known).values
    return table.fillna(0).round().astype(np.int64)


MAX_FEATURES = 64


def prototypes(
    clustered: Any, columns: Names = None, n_clusters: int | None = None
) -> pd.DataFrame:
    """By cluster and column: the count of values, their mean, deviation and the mean's error.

    The columns are by default the samples of time courses, or else the map's features. An `Atlas`
    keeps each node's sums, so another `n_clusters` takes no further pass.
    """
    source = Projection.of(clustered)
    return _pooled(source, tree_in(source).cut(n_clusters), columns)


def prototype_of(clustered: Any, nodes: Sequence[int]) -> pd.DataFrame:
    """The same by column, for the rows of some nodes."""
    source = Projection.of(clustered)
    return _pooled(source, np.isin(np.arange(source.n_nodes), nodes).astype(int), None).loc[1]


def _pooled(source: Projection, labels: Any, columns: Names) -> pd.DataFrame:
    key = "node sums", *listed(columns)
    names, sums = source.cached(key, lambda: _node_sums(source, columns))
    count, total, squares = pooled(labels, sums).transpose(2, 0, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = total / count
        variance = np.where(count > 1, (squares - total * mean).clip(0) / (count - 1), np.nan)
        found = {"count": count.astype(int), "mean": mean, "deviation": np.sqrt(variance)}
        found["error"] = np.sqrt(variance / count)
    index = pd.MultiIndex.from_product([range(len(count)), names], names=["cluster", "column"])
    return pd.DataFrame({name: values.ravel() for name, values in found.items()}, index)


def _node_sums(source: Projection, columns: Names) -> tuple[list[str], Floats]:
    experiments = recorded_in(source.dataset)
    names = source.reader.expand(columns) or [c for one in experiments or () for c in one.columns]
    if text := [name for name in names if not source.reader.is_numeric(name)]:
        raise ArmillaryError(f"{text[0]!r} of {source.name} holds no numbers.")
    blocks = source.read(names)
    if not names:
        shown = source.most_varied(MAX_FEATURES)
        names = np.array(source.space.features.names)[shown].tolist()
        like = {"features": np.empty((0, len(shown)))}
        blocks = blocks.beside(source.feature_blocks().per_row(partial(_picked, shown), like=like))
    return names, blocks.reduce(_sum_powers, source.n_nodes, description="Summarising")


def _picked(positions: Any, block: Block) -> dict[str, Any]:
    return {"features": block.values[:, positions].astype(np.float64)}


def _sum_powers(n_nodes: int, block: ColumnBlock) -> Floats:
    """(node, column, power)."""
    nodes, columns = block.columns["node"], [*block.values.values()] or block.columns["features"].T
    sums = np.empty((n_nodes, len(columns), 3))
    for number, column in enumerate(columns):
        counted = (nodes >= 0) & np.isfinite(column)
        homes, values = nodes[counted], column[counted].astype(np.float64)
        for power, weights in enumerate((None, values, values**2)):
            sums[:, number, power] = np.bincount(homes, weights, n_nodes)
    return sums
