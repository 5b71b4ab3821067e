"""`markers` ranks the features that set each cluster apart from all other rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from scipy.stats import false_discovery_control, ttest_ind_from_stats

from armillary.analysis.cell_stats import require_rows
from armillary.analysis.clusters import tree_in
from armillary.analysis.projection import Projection, weights_in
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.inputs import accept
from armillary.estimators.new_data import read
from armillary.features import Features
from armillary.features.extractor import CountPreparation
from armillary.features.options import Rules
from armillary.features.projected import Adaptation, ModelTag, reading_of
from armillary.features.reader import ColumnBlock
from armillary.io.projections import catalogue_of
from armillary.options.analysis import MarkerOptions
from armillary.parallel.block import Block, is_measured
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats, Integers, Moments, ratio

PSEUDOCOUNT = 1e-9  # as in scanpy, so that a gene that is absent on one side has a fold change


@dataclass(frozen=True, slots=True)
class _ClusterStats(Additive):
    moments: Moments  # (cluster, feature)
    n_positive: Floats


@takes(MarkerOptions)
def markers(
    clustered: Any,
    count: int | None = None,
    *,
    n_clusters: int | None = None,
    where: str | None = None,
    missing: Rules = None,
    **limits: Any,
) -> pd.DataFrame:
    """Rank the features that set each cluster apart, in one pass over dense or sparse data.

    Each cluster is compared with all other rows by Welch's t-test, as in scanpy's
    `rank_genes_groups`. Values are normalised and transformed as the model reads them, but not
    scaled. All features are tested, also those that `variable_genes` or `min_cells` left out.

    The clusters were chosen to differ in these same values, so the p-values are too small.
    Use them to rank features, not as evidence that a cluster is real.

    Parameters
    ----------
    clustered : projection, Atlas or path
        A projection, usually the result of `cluster`.

    Returns
    -------
    pandas.DataFrame
        A line for each `cluster` and `feature`, by falling `score` (Welch's t) within a cluster.
        `effect_size` is Cohen's d. `mean` and `share` (of values above 0) are those of the
        cluster, and `mean_rest` and `share_rest` those of the other rows. `q` is `p` adjusted over
        a cluster's features by Benjamini and Hochberg's method. After the transform log1p there
        is also `log2_fold_change`, and for named clusters their `name`.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> arm.markers(arm.cluster(placed, n_clusters=3), 2)["cluster"].tolist()
    [0, 0, 1, 1, 2, 2]
    """
    source = Projection.of(clustered, missing, **limits)
    statistics, features = marker_statistics(source, n_clusters, where)
    best = np.argsort(-statistics["score"], axis=1, kind="stable")[:, :count]
    clusters = np.arange(len(best)).repeat(best.shape[1])
    names = tree_in(source).cluster_names(n_clusters)
    return pd.DataFrame(
        {"cluster": clusters}
        | ({"name": names[clusters]} if any(names) else {})
        | {"feature": np.array(features, object)[best.ravel()]}
        | {key: np.take_along_axis(part, best, 1).ravel() for key, part in statistics.items()}
    )


def marker_statistics(
    source: Projection, n_clusters: int | None = None, where: str | None = None
) -> tuple[dict[str, Floats], list[str]]:
    """Return the columns of `markers` as (cluster, feature) arrays, and the features' names."""
    tree, tag = tree_in(source), ModelTag.of(source.dataset)
    assert tag is not None
    if (n_clusters := tree.count(n_clusters)) == 1:
        raise ArmillaryError(
            f"{source.name} is one cluster, so there are no other rows to compare it with. "
            "Cut it into more with --clusters."
        )
    features = source.cached("marker features", lambda: _tested(tag.input_features, source))

    def compute() -> dict[str, Floats]:
        stats = _sum_clusters(source, tag, features, tree.cut(n_clusters), where)
        return _compared(stats, features)

    return source.cached(("markers", n_clusters, where), compute), features.labels


def _tested(features: Features, source: Projection) -> Features:
    """The model's features, and those that it left out if this catalogue has them."""
    if not features.left_out:
        return features
    columns = {*source.reader.schema.addresses}
    others = tuple(item for item in features.left_out if columns.issuperset(item.columns))
    return replace(features, items=features.items + others, left_out=())


def _sum_clusters(
    source: Projection, tag: ModelTag, features: Features, labels: Integers, where: str | None
) -> _ClusterStats:
    counts = CountPreparation(**tag.input_attrs.get("counts", {}))
    if len(features.under("log1p")) == len(features):  # taken this way, sparse rows stay sparse
        counts = replace(counts, log1p=True)
    if "row" not in (catalogue := catalogue_of(source.dataset)).dims:
        raise ArmillaryError(
            f"Markers are read from the catalogue of {source.name}, which is gone."
        )
    rows = read(
        accept(catalogue),
        features.without("log1p") if counts.log1p else features,
        sparse=True,
        force=True,
        is_validated=True,  # `project` has already looked for sentinels in these rows
        fit_record=tag.input_attrs.get("recorded"),
        **Adaptation.of(reading_of(source.dataset))._asdict(),
    )
    like = {"values": np.empty((0, len(features)))}
    blocks = source.read((), where).beside(rows.per_row(_measured, counts, like=like))
    blocks.sizes = rows.sizes
    stats = blocks.reduce(_sum_block, labels, description="Comparing")
    require_rows(source, bool(stats.moments.count.any()))
    return stats


def _measured(counts: CountPreparation, raw: Block) -> dict[str, Any]:
    block = counts.prepare(replace(raw, errors=None))
    if block.limits is None:
        return {"values": block.values}
    return {"values": np.where(is_measured(block), block.values, np.nan)}


def _sum_block(labels: Integers, block: ColumnBlock) -> _ClusterStats:
    values, n_clusters = block.columns["values"], int(labels.max()) + 1
    clusters = np.where(weights_in(block) > 0, labels[block.columns["node"]], -1)
    if not issparse(values):
        positive = np.equal.outer(range(n_clusters), clusters).astype(np.float32) @ (values > 0)
        return _ClusterStats(Moments.by_group(clusters, n_clusters, values), positive.astype(float))

    # Rows that do not count go to a spare cluster. The zeros that are not stored add to no sum.
    clusters, width = clusters.astype(np.intp) + 1, values.shape[1]
    cells = (clusters * width).repeat(np.diff(values.indptr)) + values.indices
    stored = values.data.astype(np.float64)
    total, squares, n_positive = (
        np.bincount(cells, terms, (n_clusters + 1) * width).reshape(-1, width)[1:].astype(float)
        for terms in (stored, stored**2, stored > 0)
    )
    sizes = np.bincount(clusters, minlength=n_clusters + 1).astype(float)
    count = np.broadcast_to(sizes[1:, None], total.shape)
    mean, unknown = ratio(total, count, 0), np.broadcast_to(np.nan, total.shape)
    squares = np.maximum(squares - total * mean, 0)
    return _ClusterStats(Moments(count, count, count, mean, squares, unknown, unknown), n_positive)


@np.errstate(all="ignore")
def _compared(stats: _ClusterStats, features: Features) -> dict[str, Floats]:
    """Compare each cluster with the rest, whose moments are those of all rows less its own."""
    own = stats.moments
    whole = own.pooled(np.zeros(len(own.count), int))
    n, n_rest = own.count, whole.count - own.count
    mean = np.where(n > 0, own.mean, np.nan)
    mean_rest = whole.mean + ratio(n * (whole.mean - own.mean), n_rest)
    gap = mean - mean_rest
    squares_rest = np.maximum(whole.squares - own.squares - gap**2 * n * n_rest / whole.count, 0)
    variance, variance_rest = ratio(own.squares, n - 1), ratio(squares_rest, n_rest - 1)
    score, p = ttest_ind_from_stats(
        mean, np.sqrt(variance), n, mean_rest, np.sqrt(variance_rest), n_rest, equal_var=False
    )
    # A constant feature, or a cluster of one row, gives no evidence.
    is_tested = ~np.isnan(score)
    p = np.where(is_tested, p, 1)
    found = {
        "score": np.where(is_tested, score, 0),
        "effect_size": np.where(is_tested, gap / np.sqrt((variance + variance_rest) / 2), 0),
        "mean": mean,
        "mean_rest": mean_rest,
    }
    if all(item.transform == "log1p" for item in features.items):
        inside, outside = (np.expm1(m).clip(0) + PSEUDOCOUNT for m in (mean, mean_rest))
        found["log2_fold_change"] = np.log2(inside / outside)
    return found | {
        "share": ratio(stats.n_positive, n),
        "share_rest": ratio(stats.n_positive.sum(0) - stats.n_positive, n_rest),
        "p": p,
        "q": false_discovery_control(p, axis=1),
    }
