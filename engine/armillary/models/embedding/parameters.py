"""A fitted neighbour embedding, and the steps that make one from its nodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from armillary.kernels.charts import Charts
from armillary.kernels.dispatch import place
from armillary.kernels.mixture import Mixture
from armillary.models.embedding.layout import (
    TINY,
    FreeGeometry,
    affinities,
    anchors,
    drawn_in,
    lay_out,
)
from armillary.models.embedding.quantizer import Centroids, NodeStats
from armillary.models.geometry import Indices
from armillary.models.isomap.geodesics import Euclidean
from armillary.parallel.block import Block, is_measured
from armillary.parallel.gpu import on_host
from armillary.stats.moments import Floats

PERPLEXITIES, NEIGHBORS_PER_PERPLEXITY = (25, 60), 2.5
MIN_POPULATION, GAP = 5, 2.0
CHART_NEIGHBORS, CANDIDATES = 32, 8
NEAR_QUANTILE = 0.15  # of the neighbours' distances in the layout: the rest may be torn away
MAX_REACH = 1.5  # in median reaches
RIDGE, WIDTH = 0.2, 0.4
SMOOTHING_NEIGHBORS = 16
CALIBRATION_ROWS, FALSE_ALARMS = 20_000, 0.01


@dataclass(frozen=True)
class Embedding:
    centroids: Centroids
    graph: csr_array
    geometry: FreeGeometry
    charts: Charts
    usual_squares: Floats  # (node,) the squared distance at which a new row lies from its node
    tolerance: float = 1.0  # the multiple of that distance beyond which a row is flagged

    @property
    def nodes(self) -> Floats:
        return self.centroids.nodes

    @property
    def mixture(self) -> Mixture:
        return self.centroids.mixture

    def novelty(self, block: Block, node: Any, distance: Any) -> Floats:
        """The distance over the largest that the node's spread and the row's errors explain."""
        expected = self.usual_squares[node]
        if block.errors is not None:
            rows: Any = on_host(block)
            noise = np.where(is_measured(rows), rows.errors.astype(np.float64) ** 2, 0)
            weights = ~np.isnan(rows.values) / (self.centroids.variance + noise)
            mean = np.vecdot(weights, noise) / (weights.sum(1) + TINY**2)  # as in the distance
            expected = expected + noise.shape[1] * mean
        return np.minimum(distance / (self.tolerance * np.sqrt(expected)), 1e30)


def default_perplexity(rows_per_node: float) -> float:
    """With many rows at each node, the layout's clumps would show. A wider kernel evens them."""
    return float(np.clip(16 * np.cbrt(rows_per_node), *PERPLEXITIES))


def embed(
    centroids: Centroids,
    stats: NodeStats,
    sample: Block,
    perplexity: float | None,
    arrangement: float,
) -> Embedding:
    """Link the nodes to their neighbours, lay them out, and prepare to place rows among them."""
    nodes, masses = centroids.nodes, np.maximum(stats.hits / stats.hits.sum(), TINY)
    perplexity = perplexity or default_perplexity(stats.n_rows.mean())
    perplexity = min(perplexity, max((len(nodes) - 1) / 3, 1))
    count = max(round(NEIGHBORS_PER_PERPLEXITY * perplexity), CHART_NEIGHBORS)
    distances, neighbors = Euclidean(nodes).near(nodes, count + 1)
    squares, neighbors = distances[:, 1:] ** 2 + TINY, neighbors[:, 1:]

    own = _own_squares(stats, squares[:, 0])
    graph = affinities(np.c_[own, squares], np.c_[: len(nodes), neighbors], perplexity, masses)
    places = drawn_in(lay_out(graph, masses, anchors(nodes, masses, graph), arrangement), masses)
    charts = _charts(nodes, places, squares[:, :CHART_NEIGHBORS], neighbors[:, :CHART_NEIGHBORS])
    geometry = FreeGeometry(places, float(np.median(charts.reach)))

    # A row has drawn its node towards itself. Without it, a lone row would go to the next node.
    spread = np.log((stats.squares + squares[:, 0]) / stats.n_rows)
    usual = np.exp(np.c_[spread, spread[neighbors[:, :SMOOTHING_NEIGHBORS]]].mean(1))
    embedding = Embedding(centroids, graph, geometry, charts, usual)
    rows = sample[:CALIBRATION_ROWS]
    node, distance = place(rows, centroids.mixture)
    n_rows = stats.n_rows[node]
    left_out = distance * n_rows / np.maximum(n_rows - 1, 1)
    left_out = np.where(n_rows > 1, left_out, np.sqrt(squares[node, 0]))
    ratios = embedding.novelty(rows, np.where(n_rows > 1, node, neighbors[node, 0]), left_out)
    return replace(embedding, tolerance=max(float(np.quantile(ratios, 1 - FALSE_ALARMS)), 1.0))


def _own_squares(stats: NodeStats, to_nearest: Floats) -> Floats:
    """The squared distance at which each node counts as its own neighbour.

    It is well beyond where the spread of its rows would put the next node, so it matters only for
    a population that has a single node and a gap around it.
    """
    spreads = stats.squares / stats.n_rows + TINY
    if not (is_populous := stats.n_rows >= MIN_POPULATION).any():
        return np.full(len(spreads), np.inf)
    usual = np.median((to_nearest / spreads)[is_populous])
    return np.where(is_populous, GAP * usual * spreads, np.inf)


def _charts(nodes: Floats, places: Floats, squares: Floats, neighbors: Indices) -> Charts:
    """Fit each node's linear map to those of its neighbours that stayed near in the layout."""
    offsets = places[neighbors] - places[:, None]
    apart = np.vecdot(offsets, offsets)
    near = np.quantile(apart, NEAR_QUANTILE, axis=1) + TINY
    near = np.minimum(near, MAX_REACH**2 * np.median(near))
    # Rows of a lone node would otherwise all take the longest step, and draw a ring.
    offsets /= np.sqrt(np.maximum(apart.min(1) / near, 1))[:, None, None]
    weighted = (offsets / (1 + apart / near[:, None])[..., None] ** 2).mT
    moments = weighted @ offsets
    moments += np.eye(2) * (0.02 * np.linalg.trace(moments) + TINY**2)[:, None, None]
    slopes = np.linalg.solve(moments, weighted)
    tangents = sum(
        slopes[..., rank, None] * (nodes[others] - nodes)[:, None]
        for rank, others in enumerate(neighbors.T)
    )

    # A row blends only places that lie close together, so it cannot land between two islands.
    kept = np.where(apart <= 3 * near[:, None], neighbors, -1)
    kept = np.take_along_axis(kept, np.argsort(kept < 0, axis=1, kind="stable"), axis=1)
    return Charts(
        places,
        np.c_[: len(nodes), kept[:, : CANDIDATES - 1]].astype(np.int32),
        np.asarray(tangents, np.float32),
        RIDGE * np.einsum("kad,kad->k", tangents, tangents) / 2 + TINY,
        np.sqrt(near),
        WIDTH * squares[:, :4].mean(1),
    )
