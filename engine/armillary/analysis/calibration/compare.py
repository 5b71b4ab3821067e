"""A reference sample with known values, reweighted cell by cell to stand for a target catalogue.

This is how weak-lensing surveys calibrate redshifts (Masters et al. 2015; Wright et al. 2020).
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from armillary.analysis.calibration.balance import FeatureSums, products_of, watched
from armillary.analysis.calibration.comparison import (
    BUCKETS,
    Comparison,
    Side,
    Spread,
    Strata,
    known_weights,
)
from armillary.analysis.cell_sums import SAMPLE_ROWS, ColumnSample, Counts, bins_of, edges_of
from armillary.analysis.projection import Floats, Projection, ratio
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_count
from armillary.features.options import FeatureOptions, Rules
from armillary.features.reader import ColumnBlock, ColumnBlocks
from armillary.stats.additive import SumDict
from armillary.stats.sampling import keys_of

NEIGHBOURS = 6
MAX_STRATA, MAX_DRAWS = 2**17, 10_000


def compare(
    target: Any,
    reference: Any,
    value: str | None = None,
    *,
    edges: Sequence[float] | None = None,
    bin_by: str | None = None,
    per: Literal["node", "cluster"] = "node",
    n_clusters: int | None = None,
    min_rows: int = 10,
    tolerance: float = 0.25,
    weights: str | None = None,
    where: str | None = None,
    reference_weights: str | None = None,
    reference_where: str | None = None,
    missing: Rules = None,
    bins: int | Sequence[float] = 60,
    n_bootstrap: int = 200,
    seed: int = 0,
) -> Comparison:
    """Compare two projections on one map: one pass over the target, and two over the reference.

    Parameters
    ----------
    value
        The reference's column to calibrate, such as its redshift. Rows without it take no part.
    edges, bin_by
        Tomographic bins of a column that both have, such as a photometric redshift. Without
        `bin_by`, each node is binned by the mean `value` of the nodes most like it.
    per, n_clusters
        The cells: nodes, the target's clusters, or a cut into so many clusters.
    min_rows
        The reference rows that a cell needs, within a bin, for its target rows to be gold.
    tolerance
        Nor is a cell gold if a feature's mean among its reference rows differs from the target's
        by more than chance, and by so many of the cell's standard deviations. `inf` spares that
        test, and the reading of the features.
    missing
        Codes for gaps. Each applies in whichever catalogue has its columns.
    bins
        Of the distribution of `value`: a count, or edges.
    """
    check_count("min_rows", min_rows, 1)
    if not tolerance >= 0:
        raise ArmillaryError(f"The tolerance is {tolerance}. Give 0 or more.")
    check_count("seed", seed, 0)
    if not 2 <= n_bootstrap <= MAX_DRAWS:
        raise ArmillaryError(f"Cannot bootstrap {n_bootstrap} times. Choose 2 to {MAX_DRAWS:,}.")
    if (bin_by and edges is None) or (edges is not None and not (bin_by or value)):
        raise ArmillaryError("Tomographic bins need --edges, and --bin-by or --value to apply to.")
    wide, known = Projection.of(target), Projection.of(reference)
    wide.require_same_map(known)
    wide, known = _with_codes(missing, wide, known)
    cells = wide.cells(per, n_clusters)
    limits = edges_of([-np.inf, np.inf] if edges is None else edges)
    if wide.n_nodes * len(limits) > MAX_STRATA:
        raise ArmillaryError(f"Nodes × bins may not pass {MAX_STRATA:,}. Choose fewer bins.")

    ours = _read(wide, {"by": bin_by}, where, weights)
    theirs = _read(known, {"value": value, "by": bin_by}, reference_where, reference_weights)
    first = theirs.reduce(_look, wide.n_nodes, known.n_rows, description="Looking")
    _check_some(known, first["weight"], f", and has a value of {value}" if value else "")
    guesses = np.zeros(wide.n_nodes)
    if edges is not None and not bin_by:
        guesses = _guesses(wide.model.scaled_nodes_, first["weight"], first["total"])
    strata = Strata(limits, bins_of(limits, guesses))
    grid = edges_of(bins, *first["look"].sample[[0, -1]])

    nodes = wide.model.scaled_nodes_
    tested = watched(nodes)[: None if tolerance < np.inf else 0]
    stand_ins = nodes[:, tested].repeat(strata.shape[1], 0)

    def with_features(source: Projection, blocks: ColumnBlocks) -> ColumnBlocks:
        return blocks.beside({"features": source.scaled_values(tested)} if len(tested) else {})

    counted = with_features(wide, ours).reduce(_count, strata, description="Counting")
    ours.is_checked = True
    within = f", and lies within the edges of {bin_by or value}" * (edges is not None)
    _check_some(wide, counted["counts"].weight, within)
    shared = strata, grid, stand_ins, seed
    sums = with_features(known, theirs).reduce(_reference_sums, *shared, description="Reweighting")
    draws = np.random.default_rng(seed).multinomial(BUCKETS, [1 / BUCKETS] * BUCKETS, n_bootstrap)
    sides = (
        Side(wide, ours, **counted),
        Side(known, theirs, sums.pop("counts"), sums.pop("features"), sums.pop("node_counts")),
    )
    spread = Spread(value, grid, draws, first["total"], stand_ins, **sums) if value else None
    return Comparison(*sides, strata, cells, min_rows, tolerance, spread)


def _read(
    source: Projection, columns: dict[str, str | None], where: str | None, weights: str | None
) -> ColumnBlocks:
    given = {key: text for key, text in columns.items() if text}
    for text in given.values():
        if source.schema.check_types(source.schema.tree(text), text) not in ("number", "condition"):
            raise ArmillaryError(f"{text!r} of {source.name} holds no numbers.")
    return source.read(given, where, weights)


def _with_codes(missing: Rules, *both: Projection) -> list[Projection]:
    """A rule whose columns neither has goes to both, to be refused where it is used."""
    rules = FeatureOptions(missing=missing).rules("missing")
    holders = [[one for one in both if one.schema.matches(rule.pattern)] or both for rule in rules]
    pairs = list(zip(rules, holders, strict=True))
    return [one.with_missing([rule.text for rule, own in pairs if one in own]) for one in both]


def _guesses(nodes: Floats, weight: Floats, total: Floats) -> Floats:
    """Each node's value, from other nodes' rows.

    Its own would sort the cells into bins by their noise, and bias the outer bins outwards.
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


def _look(n_nodes: int, n_rows: int, part: ColumnBlock) -> SumDict:
    weights, nodes = known_weights(part), np.maximum(part.columns["node"], 0)
    values = _values(part, weights)
    look = ColumnSample.at(values, weights > 0, part.first_row, SAMPLE_ROWS / n_rows)
    weight, total = (np.bincount(nodes, term, n_nodes) for term in (weights, weights * values))
    return SumDict({"look": look, "weight": weight, "total": total})


def _count(strata: Strata, part: ColumnBlock) -> SumDict:
    (stratum, weights), size = strata.of(part), int(np.prod(strata.shape))
    values = part.columns.get("features", np.empty((len(weights), 0)))
    nodes = np.maximum(part.columns["node"], 0).astype(np.intp)
    sums = {
        "counts": Counts.of(stratum, weights, size),
        "features": FeatureSums.of(stratum, weights, values, size),
        "node_counts": Counts.of(nodes, known_weights(part), strata.shape[0]),
    }
    return SumDict(sums)


def _reference_sums(
    strata: Strata, edges: Floats, stand_ins: Floats, seed: int, part: ColumnBlock
) -> SumDict:
    (stratum, weights), size, n_bins = strata.of(part), len(stand_ins), strata.shape[1]
    rows = np.flatnonzero(weights)
    tickets = keys_of(part.first_row, len(weights), seed)[rows]
    stratum, values, weights = stratum[rows], _values(part, weights)[rows], weights[rows]
    buckets = (tickets % BUCKETS).astype(int)
    columns = buckets * len(edges) + 1 + bins_of(edges, values)
    features = part.columns["features"][rows] if stand_ins.size else np.empty((len(rows), 0))
    lines = np.column_stack([np.where(np.isnan(features), stand_ins[stratum], features), values])
    sums = {
        "totals": sparse.csr_array((weights * values, (stratum, buckets)), (size, BUCKETS)),
        "histograms": sparse.csr_array((weights, (stratum, columns)), (size, BUCKETS * len(edges))),
        "products": products_of(stratum % n_bins, weights, lines, n_bins),
    }
    return _count(strata, part) + SumDict(sums)
