"""The cluster tree of a map's nodes, which can be cut anywhere without the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from armillary.checks import check_options
from armillary.errors import ArmillaryError
from armillary.estimators.storage import Nested
from armillary.io.projections import attach, catalogue_of, model_of
from armillary.models.geometry import Indices
from armillary.options.models import NECOptions
from armillary.stats.moments import Floats

CLUSTER, NAME = "cluster", "cluster_name"
MAX_SEEDS = 128
TREE = Nested(
    "clustering",
    unprefixed=(CLUSTER, NAME, "cluster_weight", "linkage", "node", "merge", "merge_field"),
)


@dataclass(frozen=True, eq=False)
class ClusterTree:
    """A tree of merges. Clusters are numbered as they split off, so finer cuts keep the numbers."""

    linkage: Floats  # (merge, 4) in SciPy's form, with the nodes as leaves
    weight: Floats  # (node,) the total weight of each node's rows
    method: str
    connected: bool
    n_clusters: int = 1  # of the chosen cut
    supported: tuple[int, ...] = (1,)  # the numbers of clusters that the evidence supports
    resolution: float | None = None  # that was given to the method "modularity"
    names: NDArray[np.object_] | None = None  # (node,) "" if unnamed. They outlast a new cut.

    @classmethod
    def of(cls, merges: Sequence[tuple[int, int, float]], weight: Floats, *settings: Any) -> Self:
        """Build the tree. A merge's height is the greatest cost so far, because costs can fall."""
        sets, branch, lines = DisjointSet(range(len(weight))), list(range(len(weight))), []
        for number, (first, second, cost) in enumerate(merges, len(weight)):
            sides = branch[sets[first]], branch[sets[second]]
            sets.merge(first, second)
            branch[sets[first]] = number
            lines.append((*sides, cost, sets.subset_size(first)))
        linkage = np.array(lines, np.float64)
        linkage[:, 2] = np.maximum.accumulate(linkage[:, 2])
        return cls(linkage, weight, *settings)

    @property
    def most_clusters(self) -> int:
        return int(np.count_nonzero(self.weight))

    @property
    def thresholds(self) -> Floats:
        """The least thresholds that leave 1, 2, … `most_clusters` clusters."""
        return np.append(self.linkage[::-1, 2], 0)[: self.most_clusters]

    def count(self, n_clusters: int | None = None, threshold: float | None = None) -> int:
        """Return the number of clusters of a cut; with no arguments, of the chosen cut."""
        check_cut(n_clusters, threshold)
        if threshold is not None:
            return 1 + int(np.count_nonzero(self.thresholds > threshold))
        if n_clusters is not None and n_clusters > self.most_clusters:
            raise ArmillaryError(
                f"Only {self.most_clusters:,} nodes hold rows, so there cannot be "
                f"{n_clusters:,} clusters. Ask for fewer."
            )
        return int(n_clusters or self.n_clusters)

    def choosing(self, n_clusters: int | None = None, threshold: float | None = None) -> Self:
        return replace(self, n_clusters=self.count(n_clusters, threshold))

    def cut(self, n_clusters: int | None = None, threshold: float | None = None) -> NDArray[Any]:
        """Return each node's cluster. A threshold keeps the merges up to that height."""
        finest, parents = self.lineage
        numbers = np.arange(len(parents), dtype=np.int32)
        into = np.where(numbers < self.count(n_clusters, threshold), numbers, parents)
        while not np.array_equal(further := into[into], into):
            into = further
        return into[finest].astype(np.int32)

    def shares(self, n_clusters: int | None = None) -> Floats:
        """Return each cluster's share of the rows' weight."""
        return np.bincount(self.cut(n_clusters), self.weight) / self.weight.sum()

    def naming(self, names: Mapping[Any, str] | Sequence[str]) -> Self:
        """Return the tree with names for clusters of the chosen cut. Others keep their names."""
        if not isinstance(names, Mapping):
            if isinstance(names, str) or len(names) != self.n_clusters:
                raise ArmillaryError(
                    f"Give a list of {self.n_clusters} names, one for each cluster, or a dict from "
                    "clusters to names."
                )
            names = dict(enumerate(names))
        labels = self.cut()
        of_nodes = np.full(len(labels), "", object) if self.names is None else self.names.copy()
        for cluster, name in names.items():
            if not (str(cluster).isdecimal() and int(cluster) < self.n_clusters):
                raise ArmillaryError(
                    f"There is no cluster {cluster!r} to call {name!r}. "
                    f"The clusters are numbered from 0 to {self.n_clusters - 1}."
                )
            of_nodes[labels == int(cluster)] = str(name)
        return replace(self, names=of_nodes)

    def cluster_names(self, n_clusters: int | None = None) -> NDArray[np.object_]:
        """Return the name that all nodes of each cluster share, or else an empty text."""
        labels = self.cut(n_clusters)
        names = pd.Series("" if self.names is None else self.names, range(len(labels)))
        by_cluster = names.groupby(labels)
        return by_cluster.first().where(by_cluster.nunique() == 1, "").to_numpy(object)

    @cached_property
    def lineage(self) -> tuple[Indices, Indices]:
        """Each node's cluster in the finest cut, and for each cluster the one that it split from.

        The heavier side of a split keeps its number.
        """
        n_nodes, sides = len(self.weight), self.linkage[:, :2].astype(int).tolist()
        weight = self.weight.tolist()
        for first, second in sides:
            weight.append(weight[first] + weight[second])
        numbers, parents = [0] * len(weight), [0] * n_nodes
        for fresh, pair in enumerate(reversed(sides), 1):
            lighter, heavier = sorted(pair, key=weight.__getitem__)
            numbers[heavier] = parents[fresh] = numbers[-fresh]
            numbers[lighter] = fresh
        return np.array(numbers[:n_nodes]), np.array(parents)

    @property
    def plateaus(self) -> pd.DataFrame:
        """The range of thresholds that gives each count, by falling `ratio` of its ends."""
        counts = np.arange(2, count_seeds(self.weight) + 1)
        low, high = self.thresholds[counts - 1], self.thresholds[counts - 2]
        table = pd.DataFrame({"clusters": counts, "low": low, "high": high})
        table = table.assign(
            ratio=table.high / table.low, supported=np.isin(counts, self.supported)
        )
        table = table[(table.ratio > 1) & (table.low > 0)]
        return table.sort_values("ratio", ascending=False, kind="stable", ignore_index=True)

    def stored_in(self, model: xr.Dataset) -> xr.Dataset:
        facts = {"method": self.method, "connected": self.connected, "n_clusters": self.n_clusters}
        variables = {
            "cluster": ("node", self.cut()),
            "cluster_weight": ("node", self.weight),
            "linkage": (("merge", "merge_field"), self.linkage),
        }
        if self.names is not None:
            variables[NAME] = "node", self.names
        attrs = facts | {"supported": list(self.supported)}
        attrs |= {} if self.resolution is None else {"resolution": self.resolution}
        return TREE.store(
            xr.Dataset(variables, attrs=attrs), model.drop_vars(NAME, errors="ignore")
        )

    @classmethod
    def from_dataset(cls, model: xr.Dataset) -> Self:
        part = TREE.load(model)
        facts: Any = part.attrs | {"supported": tuple(part.attrs["supported"])}
        names = part[NAME].values.astype(object) if NAME in part else None
        return cls(part["linkage"].values, part["cluster_weight"].values, **facts, names=names)


def count_seeds(weight: Floats) -> int:
    """Return the largest number of groups that can each have enough rows to show a shape."""
    return min(int(np.count_nonzero(weight)), MAX_SEEDS, max(round(weight.sum() ** 0.5), 2))


def tree_of(dataset: xr.Dataset) -> ClusterTree | None:
    """Return the tree that a projection or a saved model holds, if any."""
    model = dataset if dataset.attrs.get("kind") == "model" else model_of(dataset)
    return (
        None if model is None or TREE.name not in model.attrs else ClusterTree.from_dataset(model)
    )


def check_cut(n_clusters: int | None, threshold: float | None) -> None:
    check_options(NECOptions, {"n_clusters": n_clusters, "threshold": threshold})
    if n_clusters is not None and threshold is not None:
        raise ArmillaryError("Cut by a number of clusters or by a threshold, not both.")


def with_clusters(projection: xr.Dataset, tree: ClusterTree) -> xr.Dataset:
    """Add the rows' `cluster` and any `cluster_name` to a projection, and the tree to its model."""
    model = model_of(projection)
    assert model is not None
    description = {"description": "The row's cluster; -1 if the row has no values"}
    column = xr.Variable("row", row_labels(projection["node"].data, tree.cut()), description)
    kept = [name for name in projection.attrs["results"] if name != NAME]
    results = projection[kept].assign({CLUSTER: column})
    if tree.names is not None:
        names = _looked_up(projection["node"].data, np.append(tree.names, ""))
        results[NAME] = "row", names, {"description": "The name given to the row's cluster"}
    catalogue = catalogue_of(projection)
    return attach(results, catalogue if "row" in catalogue.dims else None, tree.stored_in(model))


def row_labels(nodes: Any, node_labels: Any) -> Any:
    """Look up each row's cluster from its node. The result is lazy if `nodes` is."""
    return _looked_up(nodes, np.append(node_labels, -1).astype(np.int32))


def _looked_up(nodes: Any, table: NDArray[Any]) -> Any:
    is_lazy = hasattr(nodes, "dask")
    return nodes.map_blocks(table.take, meta=table[:0]) if is_lazy else table.take(nodes)


def is_projected_by(projection: xr.Dataset, model: xr.Dataset) -> bool:
    """Return whether the projection was made by a map with this model's nodes."""
    own = model_of(projection)
    return own is not None and "nodes" in own and np.array_equal(own["nodes"], model["nodes"])
