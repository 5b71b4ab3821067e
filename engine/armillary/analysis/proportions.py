"""`proportions` gives the share of each sample's rows that lies in each cluster."""

from typing import Any

import numpy as np
import pandas as pd

from armillary.analysis.cell_stats import ClassWeights, require_rows
from armillary.analysis.clusters import tree_in
from armillary.analysis.projection import Projection, weights_in
from armillary.checks import takes
from armillary.errors import OptionError
from armillary.features.options import Names, Rules, listed
from armillary.features.reader import ColumnBlock
from armillary.options.analysis import ProportionOptions
from armillary.stats import categories
from armillary.stats.additive import SumDict
from armillary.stats.histogram import cross_count
from armillary.stats.moments import Integers


@takes(ProportionOptions)
def proportions(
    clustered: Any,
    by: Names = None,
    *,
    counts: bool = False,
    n_clusters: int | None = None,
    weights: str | None = None,
    where: str | None = None,
    missing: Rules = None,
    **limits: Any,
) -> pd.DataFrame:
    """Tabulate the share of each sample's rows that lies in each cluster, in one pass.

    Parameters
    ----------
    clustered : projection, Atlas or path
        A projection, usually the result of `cluster`.

    Returns
    -------
    pandas.DataFrame
        A line for each sample, which adds up to 1, and a column for each cluster. A column is
        headed by the cluster's name if it has one, and clusters of one name are added together.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> table = arm.proportions(arm.cluster(placed, n_clusters=3), "class", counts=True)
    >>> int(table.sum().sum())
    500
    """
    if not (names := list(dict.fromkeys(listed(by)))):
        raise OptionError("by", "is missing. Name the column that tells the samples apart.")
    source = Projection.of(clustered, missing, **limits)
    tree, columns = tree_in(source), [*map(source.catalogue_column, names)]
    blocks = source.read(columns, where, weights)
    found = blocks.reduce(_count, columns, tree.cut(n_clusters), description="Counting").weights
    require_rows(source, bool(found))

    index = pd.MultiIndex.from_tuples([*found], names=names)
    table = pd.DataFrame([*found.values()], index if len(names) > 1 else index.get_level_values(0))
    given = tree.cluster_names(n_clusters).tolist()
    headings = [name or (str(at) if str(at) in given else at) for at, name in enumerate(given)]
    table = table.T.groupby(pd.Index(headings, name="cluster"), sort=False).sum().T.sort_index()
    if counts:
        return table if weights else table.astype(np.int64)
    return table.div(table.sum(axis=1), axis=0)


def _count(columns: list[str], labels: Integers, block: ColumnBlock) -> ClassWeights:
    weights, name = weights_in(block), ", ".join(columns)
    rows = np.flatnonzero(weights)
    samples = np.zeros(len(rows), np.intp)
    for column in columns:
        codes, found = categories.factorized(block.values[column][rows])
        samples = pd.factorize(samples * len(found) + codes)[0]
    firsts = rows[np.unique(samples, return_index=True)[1]]
    categories.check_few(name, len(firsts))
    shape = len(firsts), int(labels.max()) + 1
    table = cross_count(samples, labels[block.columns["node"][rows]], shape, weights[rows])
    each = (categories.factorized(block.values[column][firsts]) for column in columns)
    keys = zip(*([found[code] for code in codes] for codes, found in each), strict=True)
    return ClassWeights(name, SumDict(zip(keys, table, strict=True)))
