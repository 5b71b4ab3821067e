"""The clusters of a projection: finding them, comparing them with labels, and their profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import entropy

from armillary.analysis.cell_stats import ALL_ROWS, Cells, Numbers, sum_columns
from armillary.analysis.projection import Projection
from armillary.analysis.series.design import recorded_in
from armillary.analysis.summarize import summarize
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Names, listed
from armillary.features.reader import ColumnBlock
from armillary.io import opener
from armillary.io.projections import model_of
from armillary.models.nec.modularity import MODULARITY
from armillary.models.nec.nec import NEC
from armillary.models.nec.tree import ClusterTree, is_projected_by, tree_of, with_clusters
from armillary.models.registry import load
from armillary.options.analysis import ClusterOptions
from armillary.parallel.block import Block
from armillary.stats.additive import SumDict
from armillary.stats.categories import MISSING
from armillary.stats.moments import Integers, Moments, ratio
from armillary.store.columns import source_name

MAX_FEATURES = 64  # in a profile, unless columns are named


@takes(ClusterOptions)
def cluster(
    placed: Any,
    *,
    n_clusters: int | None = None,
    threshold: float | None = None,
    method: str | None = None,
    connected: bool | None = None,
    resolution: float | None = None,
    tree: Any = None,
    names: Mapping[Any, str] | Sequence[str] | None = None,
) -> xr.Dataset:
    """Group the nodes of a map into clusters, and label each row with its cluster.

    By default the clusters are the separate groups, however rare, so a continuum is one cluster.
    If the projection already has a tree with these settings, that tree is cut again and no
    feature is read.

    Parameters
    ----------
    placed : projection or path
        Rows projected onto a SOM, GTM, PPS or embedding.

    Returns
    -------
    xarray.Dataset
        The projection with the result `cluster`, which is −1 for rows without a node.
        Named clusters add the result `cluster_name`.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> int(arm.cluster(placed, n_clusters=3)["cluster"].max().values)
    2
    """
    placed = opener.open(placed)
    if "node" not in placed.attrs.get("results", ()):
        raise ArmillaryError(
            f"{source_name(placed)} is not a projection onto a SOM, GTM, PPS or embedding. "
            "Make one with `armillary project`."
        )
    found = tree_of(placed) if tree is None else _tree_from(opener.open(tree), placed)
    given: dict[str, Any] = {"method": method, "connected": connected, "resolution": resolution}
    settings = {name: value for name, value in given.items() if value is not None}
    if found is None or any(getattr(found, name) != value for name, value in settings.items()):
        if tree is not None:
            raise ArmillaryError(
                "--tree was built with another --method, --connected or --resolution. "
                "Leave out either the tree or that setting."
            )
        settings.setdefault("method", "negentropy" if connected else MODULARITY)
        found = NEC(load(placed), n_clusters, threshold, **settings).fit(placed).tree_
    found = found.choosing(n_clusters, threshold)
    return with_clusters(placed, found if names is None else found.naming(names))


def tree_in(clustered: Any) -> ClusterTree:
    """The projection's stored tree, or else one that is grown when first asked for."""
    source = Projection.of(clustered)

    def grow() -> ClusterTree:
        return NEC(source.n_nodes and source.estimator, method=MODULARITY).fit(source.dataset).tree_

    return source.cached("cluster tree", lambda: tree_of(source.dataset) or grow())


def _tree_from(source: xr.Dataset, placed: xr.Dataset) -> ClusterTree:
    if (tree := tree_of(source)) is None:
        raise ArmillaryError(f"{source_name(source)} holds no tree. Run `armillary cluster` on it.")
    if not is_projected_by(placed, model_of(source) or source):
        raise ArmillaryError(
            f"{source_name(source)} and {source_name(placed)} come from different maps, so their "
            "nodes do not match. Project both with one model."
        )
    return tree


@dataclass(frozen=True)
class Agreement:
    """How well clusters match labels, over the rows that have both."""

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
        """The mutual information, divided by the mean of the two entropies."""
        counts = self.table.to_numpy(float)
        apart = entropy(counts.sum(0)) + entropy(counts.sum(1))
        return float(2 - 2 * entropy(counts.ravel()) / apart) if apart else 1.0

    @property
    def matches(self) -> pd.DataFrame:
        """Each cluster's commonest label, with its `purity` and its `coverage` (completeness)."""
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
    """Compare the clusters of a projection with known labels, such as cell types.

    Parameters
    ----------
    clustered : projection, Atlas or path
        A projection, usually the result of `cluster`.
    reference : str
        The column of labels. Rows without a label are left out.
    n_clusters : int, optional
        Cut the tree into this many clusters, in place of the stored cut.

    Returns
    -------
    Agreement
        It has the contingency `table`, each cluster's best `matches`, the `adjusted_rand` index
        and the normalised `mutual_information`.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> len(arm.agreement(arm.cluster(placed, n_clusters=3), "class").table)
    3
    """
    source = Projection.of(clustered)
    table = contingency(source, reference, n_clusters).drop(columns=MISSING, errors="ignore")
    if not table.any(axis=None):
        raise ArmillaryError(f"No row of {source.name} has both a cluster and a {reference!r}.")
    return Agreement(table)


def overview(clustered: Any, match: Agreement | None = None) -> pd.DataFrame:
    """Each cluster's number of nodes, its share of the weight, and any best matching label."""
    tree = tree_in(clustered)
    table = pd.DataFrame({"nodes": np.bincount(tree.cut()), "share": tree.shares()})
    if tree.names is not None:
        table.insert(0, "name", tree.cluster_names())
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


def prototypes(
    clustered: Any, columns: Names = None, n_clusters: int | None = None
) -> pd.DataFrame:
    """Compute the mean profile of each cluster, reading the columns as `summarize` does.

    Parameters
    ----------
    clustered : projection, Atlas or path
        A projection, usually the result of `cluster`.
    columns : str or list of str, optional
        Names, globs or expressions. The default is the samples of time courses, or else the
        map's features (up to the 64 that vary most).
    n_clusters : int, optional
        Cut the tree into this many clusters, in place of the stored cut.
        An Atlas keeps each node's sums, so another cut of it takes no further pass.

    Returns
    -------
    pandas.DataFrame
        For each cluster and column: the `count` of values, their `mean`, their sample standard
        `deviation`, and the standard `error` of the mean.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> arm.prototypes(arm.cluster(placed, n_clusters=3), "redshift").shape
    (3, 4)
    """
    source = Projection.of(clustered)
    return _profiles(source, tree_in(source).cut(n_clusters), columns)


def prototype_of(clustered: Any, nodes: Sequence[int]) -> pd.DataFrame:
    """As `prototypes`, for one cluster that consists of these nodes."""
    source = Projection.of(clustered)
    return _profiles(source, np.isin(np.arange(source.n_nodes), nodes).astype(int), None).loc[1]


def _profiles(source: Projection, labels: Integers, columns: Names) -> pd.DataFrame:
    by_node = source.cached(("node moments", *listed(columns)), lambda: _by_node(source, columns))
    pooled = [moments.pooled(labels) for moments in by_node.values()]
    count, mean, squares = (
        np.column_stack([getattr(moments, field) for moments in pooled])
        for field in ("count", "mean", "squares")
    )
    variance = ratio(squares, count - 1)
    found = {
        "count": count.astype(int),
        "mean": np.where(count > 0, mean, np.nan),
        "deviation": np.sqrt(variance),
        "error": np.sqrt(ratio(variance, count)),
    }
    index = pd.MultiIndex.from_product([range(len(count)), [*by_node]], names=["cluster", "column"])
    return pd.DataFrame({name: values.ravel() for name, values in found.items()}, index)


def _by_node(source: Projection, columns: Names) -> dict[str, Moments]:
    cells, experiments = Cells(source.cells("node")), recorded_in(source.dataset)
    names = source.reader.expand(columns) or [c for one in experiments for c in one.columns]
    if text := [name for name in names if not source.reader.is_numeric(name)]:
        raise ArmillaryError(f"{text[0]!r} of {source.name} holds no numbers.")
    if names:
        sums = sum_columns(source, cells, {name: Numbers(name) for name in names})
        return {name: found["moments"] for name, found in sums if name is not ALL_ROWS}
    # Features differ from columns of the same name by their transforms, so the model reads them.
    shown = source.most_varied(MAX_FEATURES)
    names = np.array(source.space.features.names)[shown].tolist()
    like = {"features": np.empty((0, len(shown)))}
    blocks = source.read().beside(source.feature_blocks().per_row(_picked, shown, like=like))
    return blocks.reduce(_feature_moments, names, cells.size, description="Summarising")


def _picked(positions: Integers, block: Block) -> dict[str, Any]:
    return {"features": block.values[:, positions].astype(np.float64)}


def _feature_moments(names: list[str], n_nodes: int, block: ColumnBlock) -> SumDict:
    nodes, columns = block.columns["node"], zip(names, block.columns["features"].T, strict=True)
    return SumDict({name: Moments.by_group(nodes, n_nodes, values) for name, values in columns})
