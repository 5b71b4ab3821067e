"""`stability` measures how well each cluster returns when the map is fitted to other rows."""

import math
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from armillary import progress
from armillary.analysis.cell_stats import require_rows
from armillary.analysis.clusters import tree_in
from armillary.analysis.projection import Projection, weights_in
from armillary.checks import takes
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import row_weights
from armillary.features import FeatureOptions
from armillary.features.projected import reading_of
from armillary.features.query import SAMPLE_WEIGHT
from armillary.features.reader import ColumnBlock
from armillary.io.projections import catalogue_of
from armillary.models.linear.reduced import MAP_SETTINGS
from armillary.models.nec.modularity import MODULARITY
from armillary.models.nec.nec import NEC
from armillary.options.analysis import StabilityOptions
from armillary.stats.histogram import cross_count
from armillary.stats.moments import ratio
from armillary.stats.sampling import KeyedSample, keys_of

MAX_ROWS, MAX_VALUES = 100_000, 2**24
KEPT_SHARE = 0.8


@takes(StabilityOptions)
def stability(
    clustered: Any,
    n_subsamples: int = StabilityOptions.n_subsamples,
    *,
    seed: int = StabilityOptions.seed,
) -> pd.Series:
    """Measure how well each cluster returns when a new map of most of the rows is clustered.

    Each subsample is 80% of the rows, or of 100,000 random ones. A cluster's stability is its
    Jaccard index with the most similar new cluster, averaged over the subsamples. Above 0.75 a
    cluster is stable, and below 0.5 it has dissolved. A PCA under the map is not fitted again.

    Parameters
    ----------
    clustered : projection, Atlas or path
        A projection, usually the result of `cluster`.

    Returns
    -------
    pandas.Series
        For each cluster, a number from 0 to 1; NaN if no subsample holds any of its rows.

    References
    ----------
    Hennig (2007). Cluster-wise assessment of cluster stability.

    Examples
    --------
    >>> import armillary as arm
    >>> from sklearn.datasets import make_blobs
    >>> X, y = make_blobs(150, n_features=8, centers=3, random_state=0)
    >>> clustered = arm.cluster(arm.SOM(grid=(6, 6)).fit(X).project(X))
    >>> arm.stability(clustered, 2).tolist()
    [1.0, 1.0, 1.0]
    """
    source, rng = Projection.of(clustered), np.random.default_rng(seed)
    tree, (nodes, weights, values, errors, limits) = tree_in(source), _sample(source, seed)
    unset = dict.fromkeys(field.name for field in fields(FeatureOptions))
    model = clone(source.model).set_params(**unset | MAP_SETTINGS)
    nec = NEC(model, method=tree.method, connected=tree.connected, resolution=tree.resolution)
    is_own_count = tree.method == MODULARITY and tree.n_clusters in tree.supported

    labels, scores = tree.cut()[nodes], []
    with progress.bar("Subsampling", n_subsamples, "fits") as bar:
        for _ in range(n_subsamples):
            rows = rng.permutation(len(nodes))[: math.ceil(KEPT_SHARE * len(nodes))]
            beside = {"errors": errors[rows], "limits": limits[rows]}
            beside = {name: array for name, array in beside.items() if array.any()}
            again = nec.fit(values[rows], sample_weight=weights[rows], **beside).tree_
            count = again.n_clusters if is_own_count else min(tree.n_clusters, again.most_clusters)
            found = nec.cut(count).predict(values[rows], **beside)
            shared = cross_count(labels[rows], found, (tree.n_clusters, count), weights[rows])
            sizes = shared.sum(1, keepdims=True)
            best = ratio(shared, sizes + shared.sum(0) - shared, 0).max(1)
            scores.append(np.where(sizes[:, 0] > 0, best, np.nan))
            bar.update()
    return pd.DataFrame(scores).mean().rename("stability").rename_axis("cluster")


def _sample(source: Projection, seed: int) -> tuple[Any, ...]:
    """Return the nodes, weights and scaled features of random rows, counted as in the tree."""
    dataset, features = source.dataset, source.scaled_features()
    where = "selected" if "selected" in dataset.attrs["results"] else None
    table = accept(catalogue_of(dataset))
    factors = row_weights(source.estimator.features_, table, reading_of(dataset).get("where"))
    blocks = source.read((), where).beside(
        features | dict(zip([SAMPLE_WEIGHT], factors, strict=False))
    )
    size = min(MAX_ROWS, MAX_VALUES // features["values"].shape[1])
    sample = blocks.reduce(_candidates, size, seed, description="Sampling").winners()
    require_rows(source, len(sample[0]) > 0)
    return sample


def _candidates(size: int, seed: int, block: ColumnBlock) -> KeyedSample:
    weights, columns = weights_in(block), block.columns
    rows = columns["node"], weights, columns["values"], columns["errors"], columns["limits"]
    keys = keys_of(block.first_row, len(weights), seed)
    return KeyedSample.of(size, keys, rows, np.flatnonzero(weights))
