"""How well clusters agree with a reference labelling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import entropy

from armillary.analysis.atlas import Atlas
from armillary.analysis.classes import MISSING
from armillary.analysis.clusters.cutting import clusters_of_rows, own_column, tree_in
from armillary.errors import ArmillaryError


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
