"""A projection's clusters: cutting its tree, agreement with labels, and each cluster's profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import entropy

from armillary.analysis.series.design import recorded_in
from armillary.errors import ArmillaryError
from armillary.features.options import Names, listed
from armillary.io import opener
from armillary.io.projections import PREFIX, model_of
from armillary.models.geometry import Floats
from armillary.models.nec.nec import NEC
from armillary.models.nec.node_moments import pooled
from armillary.models.nec.tree import ClusterTree, is_placed_by, labelled, row_labels, tree_of
from armillary.models.registry import load
from armillary.stats.categories import MISSING
from armillary.store.columns import source_name
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import FEATURE, NODE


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


def tree_in(atlas: Atlas) -> ClusterTree:
    """The stored tree, or else one that is grown when first asked for."""

    def find() -> ClusterTree:
        dataset = atlas.table.dataset
        return tree_of(dataset) or NEC(atlas.fitted and atlas.estimator).fit(dataset).tree_

    return atlas.table.fact("cluster tree", find)


def clusters_of_rows(atlas: Atlas, n_clusters: int | None = None) -> da.Array:
    return row_labels(atlas.table.numbers(NODE), tree_in(atlas).cut(n_clusters))


def own_column(atlas: Atlas, name: str) -> str:
    """A catalogue's column, also if a result has taken its name, as `cluster` often does."""
    return PREFIX + name if PREFIX + name in atlas.table.dataset.variables else name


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
    atlas = Atlas.of(clustered, hold=False)
    table = contingency(atlas, reference, n_clusters).drop(columns=MISSING, errors="ignore")
    if not table.any(axis=None):
        raise ArmillaryError(f"No row of {atlas.name} has both a cluster and a {reference!r}.")
    return Agreement(table)


def overview(atlas: Atlas, match: Agreement | None = None) -> pd.DataFrame:
    """Each cluster's nodes and share of the weight, and any best match."""
    tree = tree_in(atlas)
    table = pd.DataFrame({"nodes": np.bincount(tree.cut()), "share": tree.shares()})
    return (table.join(match.matches) if match else table).reset_index(names="cluster")


def contingency(atlas: Atlas, reference: str, n_clusters: int | None = None) -> pd.DataFrame:
    """The rows of each cluster under each label, the missing one included."""
    table, column = atlas.table, own_column(atlas, reference)
    labels = table.classes(column).labels
    shape = tree_in(atlas).count(n_clusters), len(labels)

    def count() -> Any:
        arrays = [clusters_of_rows(atlas, n_clusters), table.codes(column)]
        return table.reduce(count_pairs, arrays, shape)

    counts = table.fact(("contingency", column, shape), count)
    return pd.DataFrame(counts, columns=list(labels)).rename_axis(index="cluster")


def count_pairs(shape: tuple[int, int], first_row: int, clusters: Any, codes: Any) -> Any:
    cells = (clusters.astype(np.int64) * shape[1] + codes)[clusters >= 0]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


MAX_FEATURES = 64


def prototypes(
    clustered: Any, columns: Names = None, n_clusters: int | None = None
) -> pd.DataFrame:
    """By cluster and column: the count of values, their mean, deviation and the mean's error.

    The columns are by default the samples of time courses, or else the map's features. An `Atlas`
    keeps each node's sums, so another `n_clusters` takes no further pass.
    """
    atlas = Atlas.of(clustered, hold=False)
    return _pooled(atlas, tree_in(atlas).cut(n_clusters), _names(atlas, columns))


def prototype_of(atlas: Atlas, nodes: Sequence[int]) -> pd.DataFrame:
    """The same by column, for the rows of some nodes."""
    is_member = np.isin(np.arange(len(atlas.mesh)), nodes)
    return _pooled(atlas, is_member.astype(int), _names(atlas, None)).loc[1]


def _pooled(atlas: Atlas, labels: Any, names: tuple[str, ...]) -> pd.DataFrame:
    sums = atlas.table.fact(("node sums", names), lambda: _node_sums(atlas, names))
    count, total, squares = pooled(labels, sums).transpose(2, 0, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = total / count
        variance = np.where(count > 1, (squares - total * mean).clip(0) / (count - 1), np.nan)
        found = {"count": count.astype(int), "mean": mean, "deviation": np.sqrt(variance)}
        found["error"] = np.sqrt(variance / count)
    plain = [name.removeprefix(FEATURE) for name in names]
    index = pd.MultiIndex.from_product([range(len(count)), plain], names=["cluster", "column"])
    return pd.DataFrame({name: values.ravel() for name, values in found.items()}, index)


def _names(atlas: Atlas, columns: Names) -> tuple[str, ...]:
    if columns:
        matches = {text: atlas.table.schema.matches(text) for text in listed(columns)}
        names = [[one.column for one in found] or [text] for text, found in matches.items()]
        return tuple(dict.fromkeys(name for some in names for name in some))
    if experiments := recorded_in(atlas.table.dataset):
        return tuple(column for experiment in experiments for column in experiment.columns)
    shown = atlas.feature_numbers(None, MAX_FEATURES)
    return tuple(FEATURE + atlas.vectors.names[number] for number in shown)


def _node_sums(atlas: Atlas, names: tuple[str, ...]) -> Floats:
    arrays = [atlas.table.numbers(NODE), *atlas.table.several(names)]
    return atlas.table.reduce(_sum_powers, arrays, len(atlas.mesh))


def _sum_powers(n_nodes: int, first_row: int, nodes: Any, *columns: Any) -> Floats:
    """(node, column, power)."""
    sums = np.empty((n_nodes, len(columns), 3))
    for number, column in enumerate(columns):
        counted = (nodes >= 0) & np.isfinite(column)
        homes, values = nodes[counted], column[counted].astype(np.float64)
        for power, weights in enumerate((None, values, values**2)):
            sums[:, number, power] = np.bincount(homes, weights, n_nodes)
    return sums
