"""`compare` reweights a reference sample, cell by cell, to represent a target catalogue.

This is how weak-lensing surveys calibrate redshifts (Masters et al. 2015; Wright et al. 2020).
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from sklearn.neighbors import NearestNeighbors

from armillary.analysis.calibration.balance import MAX_FEATURES, products_of
from armillary.analysis.calibration.comparison import (
    BUCKETS,
    Comparison,
    ReferenceValues,
    Side,
    Strata,
    known_weights,
)
from armillary.analysis.projection import Projection
from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.features.options import Rules, parse_rules
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.options.analysis import CompareOptions
from armillary.stats.additive import SumDict
from armillary.stats.histogram import bins_of, cross_count, edges_of
from armillary.stats.moments import Floats, Moments, ratio
from armillary.stats.sampling import keys_of

NEIGHBOURS = 6
MAX_STRATA = 2**17
ROWS_PER_CELL = 3  # on average, for each of `min_rows`, where an embedding's nodes are grouped


@takes(CompareOptions)
def compare(
    target: Any,
    reference: Any,
    value: str | None = None,
    *,
    edges: Sequence[float] | None = None,
    bin_by: str | None = None,
    per: Literal["node", "cluster"] | None = None,
    n_clusters: int | None = None,
    min_rows: int = CompareOptions.min_rows,
    tolerance: float = CompareOptions.tolerance,
    weights: str | None = None,
    where: str | None = None,
    reference_weights: str | None = None,
    reference_where: str | None = None,
    missing: Rules = None,
    bins: int | Sequence[float] = CompareOptions.bins,
    n_bootstrap: int = CompareOptions.n_bootstrap,
    seed: int = CompareOptions.seed,
    **rules: Any,
) -> Comparison:
    """Reweight a reference sample with known values so that it represents a target catalogue.

    Target rows are *gold* if their cell holds enough reference rows that resemble them. The
    comparison takes one pass over the target and two over the reference.

    Parameters
    ----------
    target, reference : projection or path
        Two catalogues, projected with the same model.

    Returns
    -------
    Comparison
        It has the gold fraction `coverage`, the tables `cells`, `bins`, `distribution` and
        `coarseness`, the bootstrap's `replicas`, and the projections `gold` and `reweighted`.

    References
    ----------
    Masters et al. (2015), ApJ 813, 53. Wright et al. (2020), A&A 637, A100.

    Examples
    --------
    >>> import armillary as arm
    >>> data = arm.simulate(rows=500)
    >>> placed = arm.SOM(grid=(4, 4)).fit(data).project(data)
    >>> arm.compare(placed, placed, "redshift", min_rows=1).coverage
    1.0
    """
    if (bin_by and edges is None) or (edges is not None and not (bin_by or value)):
        raise ArmillaryError("Tomographic bins need --edges, and --bin-by or --value to apply to.")
    # The rules for limits may name columns that only one side has.
    target, reference = (Projection.of(one, strict=False, **rules) for one in (target, reference))
    target.require_same_map(reference)
    target, reference = _with_codes(missing, target, reference)
    cells = target.cells(per or "node", n_clusters)
    limits = edges_of([-np.inf, np.inf] if edges is None else edges)
    if target.n_nodes * len(limits) > MAX_STRATA:
        raise ArmillaryError(f"Nodes × bins may not pass {MAX_STRATA:,}. Choose fewer bins.")

    ours = _read(target, {"by": bin_by}, where, weights)
    theirs = _read(reference, {"value": value, "by": bin_by}, reference_where, reference_weights)
    first = theirs.reduce(_by_node, target.n_nodes, description="Scanning")
    _check_some(reference, first.weight, f", and has a value of {value}" if value else "")
    if per is None and n_clusters is None:
        cells = target.cells("node", target.count_for(first.count.sum() / ROWS_PER_CELL / min_rows))
    guesses = np.zeros(target.n_nodes)
    if edges is not None and not bin_by:
        guesses = _guesses(target.model.scaled_nodes_, first.weight, first.total)
    strata = Strata(limits, bins_of(limits, guesses))
    grid = edges_of(bins, np.nanmin(first.low), np.nanmax(first.high))

    nodes = target.model.scaled_nodes_
    tested = target.most_varied(MAX_FEATURES if tolerance < np.inf else 0)
    stand_ins = nodes[:, tested].repeat(strata.shape[1], 0)

    def with_features(source: Projection, blocks: ColumnBlocks) -> ColumnBlocks:
        return blocks.beside({"features": source.scaled_values(tested)} if len(tested) else {})

    counted = with_features(target, ours).reduce(_count, strata, description="Counting")
    ours.is_checked = True
    within = f", and lies within the edges of {bin_by or value}" * (edges is not None)
    _check_some(target, counted["counts"].weight, within)
    shared = strata, grid, stand_ins, seed
    sums = with_features(reference, theirs).reduce(
        _reference_sums, *shared, description="Reweighting"
    )
    draws = np.random.default_rng(seed).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, n_bootstrap)
    sides = (
        Side(target, ours, **counted),
        Side(reference, theirs, sums.pop("counts"), sums.pop("features"), sums.pop("nodes")),
    )
    values = ReferenceValues(value, grid, draws, stand_ins, **sums) if value else None
    return Comparison(*sides, strata, cells, min_rows, tolerance, values)


def _read(
    source: Projection, columns: dict[str, str | None], where: str | None, weights: str | None
) -> ColumnBlocks:
    given = {key: text for key, text in columns.items() if text}
    for text in given.values():
        if source.schema.check_types(source.schema.tree(text), text) not in ("number", "condition"):
            raise ArmillaryError(f"{text!r} of {source.name} holds no numbers.")
    return source.read(given, where, weights)


def _with_codes(missing: Rules, *both: Projection) -> list[Projection]:
    """Give each rule to the sides that have its columns; if neither has, both will refuse it."""
    rules = parse_rules("missing", missing)
    holders = [[one for one in both if one.schema.matches(rule.pattern)] or both for rule in rules]
    pairs = list(zip(rules, holders, strict=True))
    return [one.with_missing([rule.text for rule, own in pairs if one in own]) for one in both]


def _guesses(nodes: Floats, weight: Floats, total: Floats) -> Floats:
    """Estimate each node's value from the rows of its neighbours.

    Its own rows would sort the cells into bins by their noise, and bias the outer bins outwards.
    """
    held = np.flatnonzero(weight)
    search = NearestNeighbors(n_neighbors=min(NEIGHBOURS + 1, len(held))).fit(nodes[held])
    near = held[search.kneighbors(nodes, return_distance=False)]
    others = (near != np.arange(len(nodes))[:, None]) | (len(held) == 1)
    return ratio((others * total[near]).sum(1), (others * weight[near]).sum(1))


def _check_some(source: Projection, weight: Floats, more: str) -> None:
    if not weight.any():
        raise ArmillaryError(
            f"No chosen row of {source.name} is placed with a weight above 0{more}."
        )


def _values(part: ColumnBlock, weights: Floats) -> Floats:
    return np.where(weights > 0, part.values.get("value", 0), 0).astype(np.float64)


def _by_node(n_nodes: int, part: ColumnBlock) -> Moments:
    weights = known_weights(part)
    return Moments.by_group(part.columns["node"], n_nodes, _values(part, weights), weights)


def _count(strata: Strata, part: ColumnBlock) -> SumDict:
    (stratum, weights), size = strata.of(part), int(np.prod(strata.shape))
    features = part.columns.get("features", np.empty((len(weights), 0)))
    return SumDict(
        counts=Moments.by_group(stratum, size, weights, weights),
        features=Moments.by_group(stratum, size, features, weights),
        nodes=_by_node(strata.shape[0], part),
    )


def _reference_sums(
    strata: Strata, edges: Floats, stand_ins: Floats, seed: int, part: ColumnBlock
) -> SumDict:
    (stratum, weights), size, n_bins = strata.of(part), len(stand_ins), strata.shape[1]
    rows = np.flatnonzero(weights)
    keys = keys_of(part.first_row, len(weights), seed)[rows]
    stratum, values, weights = stratum[rows], _values(part, weights)[rows], weights[rows]
    buckets = (keys % BUCKETS).astype(int)
    columns = buckets * len(edges) + 1 + bins_of(edges, values)
    features = part.columns["features"][rows] if stand_ins.size else np.empty((len(rows), 0))
    lines = np.column_stack([np.where(np.isnan(features), stand_ins[stratum], features), values])
    sums = {
        "totals": cross_count(stratum, buckets, (size, BUCKETS), weights * values, sparse=True),
        "histograms": cross_count(
            stratum, columns, (size, BUCKETS * len(edges)), weights, sparse=True
        ),
        "products": products_of(stratum % n_bins, weights, lines, n_bins),
    }
    return _count(strata, part) + SumDict(sums)
