"""Each cluster's mean and spread in the measured columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from armillary.analysis.atlas import Atlas
from armillary.analysis.clusters.cutting import tree_in
from armillary.analysis.places.spaces import FEATURE, NODE
from armillary.analysis.series.design import recorded_in
from armillary.catalogue.features.options import Names, listed
from armillary.models.clustering.moments import pooled
from armillary.models.geometry import Floats

MOST_FEATURES = 64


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
    shown = atlas.feature_numbers(None, MOST_FEATURES)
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
