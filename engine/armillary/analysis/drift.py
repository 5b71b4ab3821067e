"""`drift` measures how far new rows have moved from a reference set on the same map."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.projection import Projection, block_in
from armillary.errors import ArmillaryError
from armillary.kernels.dispatch import place
from armillary.kernels.mixture import Mixture
from armillary.parallel.blocks import Blocks, Part
from armillary.stats.additive import Additive
from armillary.stats.moments import Integers, Moments

CHANCE_DRAWS = 32
MAX_NODES_SHOWN = 5
ROWS_PER_LANDMARK = 50


@dataclass(frozen=True)
class DriftStats(Additive):
    hits: NDArray[np.int64]  # (1 + node,), with the rows that have no node first
    scores: Moments  # of one column

    @property
    def shares(self) -> NDArray[np.float64]:
        return self.hits / self.hits.sum()

    @property
    def mean(self) -> float:
        return self.scores.mean[0]

    @property
    def spread(self) -> float:
        return self.scores.deviation[0]


def drift(reference: xr.Dataset, placed: xr.Dataset, rows: slice = slice(None)) -> dict[str, Any]:
    """Compare some `rows` of a projection with a reference projection on the same map.

    `occupancy_shift` is the share of rows that would have to change node for the two to agree
    (total variation), less what sampling alone would give: 0 for one population, 1 for two that
    share no node. `score_shift` is the change of the mean log-density, or of the mean distance on
    a SOM or an embedding, in the reference's standard deviations.
    """
    source, target = Projection.of(reference), Projection.of(placed)
    source.require_same_map(target)
    score = "log_density" if "log_density" in target.dataset.attrs["results"] else "distance"
    nodes = _landmarks(source)
    before = _stats_of(source, slice(None), score, nodes)
    after = _stats_of(target, rows, score, nodes)
    if not before.spread:
        raise ArmillaryError(
            f"All rows of {source.name} have the same score. Choose a larger reference."
        )
    seen, by_chance = _variation(before.shares, after.shares), _chance_variation(before, after)
    change = (after.shares - before.shares)[1:]
    return {
        "reference_rows": int(before.hits.sum()),
        "rows": int(after.hits.sum()),
        "first_row": rows.start or 0,
        "unplaced_rows": int(after.hits[0]),
        "occupancy_shift": float(max(seen - by_chance, 0) / (1 - by_chance)),
        "total_variation": float(seen),
        "total_variation_by_chance": float(by_chance),
        "score": score,
        "reference_mean_score": float(before.mean),
        "mean_score": float(after.mean),
        "score_shift": float((after.mean - before.mean) / before.spread),
        "most_changed": [
            {
                "node": int(nodes[node]),
                "reference_share": float(before.shares[1 + node]),
                "share": float(after.shares[1 + node]),
            }
            for node in np.argsort(-np.abs(change), kind="stable")[:MAX_NODES_SHOWN]
        ],
    }


def _landmarks(reference: Projection) -> Integers:
    """The nodes by which rows are counted and scored: all, or a random few of an embedding's.

    With few rows at each node, those of the fit lie far closer to their nodes than new rows do.
    """
    count = max(reference.n_rows // ROWS_PER_LANDMARK, 2)
    if not reference.is_embedding or count >= reference.n_nodes:
        return np.arange(reference.n_nodes)
    hits, rng = reference.model.hits_, np.random.default_rng(0)
    return np.sort(rng.choice(len(hits), count, replace=False, p=hits / hits.sum()))


def _stats_of(placed: Projection, rows: slice, score: str, nodes: Integers) -> DriftStats:
    if len(nodes) == placed.n_nodes:
        columns = {"node": placed.dataset["node"].data, "score": placed.dataset[score].data}
        count = partial(_stored_stats, len(nodes))
    else:
        centroids = placed.model.parameters_.centroids
        columns = placed.scaled_features()
        count = partial(_landmark_stats, replace(centroids, nodes=centroids.nodes[nodes]).mixture)
    blocks = Blocks.of({name: column[rows] for name, column in columns.items()})
    stats = blocks.reduce(count, description="Counting")
    if not stats.scores.count[0]:
        raise ArmillaryError(f"No row of {placed.name} could be placed on the map.")
    return stats


def _stored_stats(n_nodes: int, part: Part) -> DriftStats:
    return _block_stats(n_nodes, part.columns["node"], part.columns["score"])


def _landmark_stats(mixture: Mixture, part: Part) -> DriftStats:
    return _block_stats(len(mixture.nodes), *place(block_in(part), mixture))


def _block_stats(n_nodes: int, node: Any, scores: Any) -> DriftStats:
    scores = scores[np.isfinite(scores)].astype(np.float64)
    hits = np.bincount(node + 1, minlength=1 + n_nodes)
    return DriftStats(hits, Moments.of(scores[:, None]))


def _variation(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    return np.abs(one - other).sum(axis=-1).mean() / 2


def _chance_variation(before: DriftStats, after: DriftStats) -> float:
    """The mean total variation of two samples of these sizes from their pooled population."""
    rng, pooled = np.random.default_rng(0), (before + after).shares
    sizes = (stats.hits.sum() for stats in (before, after))
    return _variation(*(rng.multinomial(size, pooled, CHANCE_DRAWS) / size for size in sizes))
