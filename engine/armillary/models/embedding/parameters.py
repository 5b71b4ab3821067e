"""A fitted neighbour embedding, and the steps that make one from its nodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from armillary.kernels.charts import Charts
from armillary.kernels.dispatch import place
from armillary.kernels.mixture import Mixture
from armillary.models.embedding.layout import TINY, FreeGeometry, affinities, anchors, lay_out
from armillary.models.embedding.quantizer import Centroids, NodeStats
from armillary.models.geometry import Indices
from armillary.models.isomap.geodesics import Euclidean
from armillary.parallel.block import Block, is_measured
from armillary.parallel.gpu import on_host
from armillary.stats.moments import Floats

NEIGHBORS_PER_PERPLEXITY = 2.5
MIN_POPULATION = 5  # a node with this many rows is its own neighbour
CHART_NEIGHBORS, CANDIDATES = 16, 6
NEAR_QUANTILE = 0.3  # of the neighbours' distances in the layout: the rest may be torn away
MAX_REACH = 2.0  # in median reaches
RIDGE, WIDTH = 0.3, 0.3
CALIBRATION_ROWS, FALSE_ALARMS = 20_000, 1e-3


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
            rows = on_host(block)
            noise = np.where(is_measured(rows), np.square(rows.errors, dtype=np.float64), 0)
            weights = ~np.isnan(rows.values) / (self.centroids.variance + noise)
            mean = np.vecdot(weights, noise) / (weights.sum(1) + TINY**2)  # as in the distance
            expected = expected + noise.shape[1] * mean
        return np.minimum(distance / (self.tolerance * np.sqrt(expected)), 1e30)


def embed(
    centroids: Centroids, stats: NodeStats, sample: Block, perplexity: float, arrangement: float
) -> Embedding:
    """Link the nodes to their neighbours, lay them out, and prepare to place rows among them."""
    nodes, masses = centroids.nodes, np.maximum(stats.hits / stats.hits.sum(), TINY)
    perplexity = min(perplexity, max((len(nodes) - 1) / 3, 1))
    count = max(round(NEIGHBORS_PER_PERPLEXITY * perplexity), CHART_NEIGHBORS)
    distances, neighbors = Euclidean(nodes).near(nodes, count + 1)
    squares, neighbors = distances[:, 1:] ** 2 + TINY, neighbors[:, 1:]

    own = np.where(stats.n_rows >= MIN_POPULATION, stats.squares / stats.n_rows, np.inf)
    graph = affinities(np.c_[own, squares], np.c_[: len(nodes), neighbors], perplexity, masses)
    places = lay_out(graph, masses, anchors(nodes, masses), arrangement)
    charts = _charts(nodes, places, squares[:, :CHART_NEIGHBORS], neighbors[:, :CHART_NEIGHBORS])
    geometry = FreeGeometry(places, float(np.median(charts.reach)))

    # A row has drawn its node towards itself. Without it, a lone row would go to the next node.
    spread = np.log((stats.squares + squares[:, 0]) / stats.n_rows)
    usual = np.exp(np.c_[spread, spread[neighbors[:, :CHART_NEIGHBORS]]].mean(1))
    embedding = Embedding(centroids, graph, geometry, charts, usual)
    rows = sample[:CALIBRATION_ROWS]
    node, distance = place(rows, centroids.mixture)
    n_rows = stats.n_rows[node]
    left_out = distance * n_rows / np.maximum(n_rows - 1, 1)
    left_out = np.where(n_rows > 1, left_out, np.sqrt(squares[node, 0]))
    ratios = embedding.novelty(rows, np.where(n_rows > 1, node, neighbors[node, 0]), left_out)
    return replace(embedding, tolerance=max(float(np.quantile(ratios, 1 - FALSE_ALARMS)), 1.0))


def _charts(nodes: Floats, places: Floats, squares: Floats, neighbors: Indices) -> Charts:
    """Fit each node's linear map to those of its neighbours that stayed near in the layout."""
    offsets = places[neighbors] - places[:, None]
    apart = np.vecdot(offsets, offsets)
    near = np.quantile(apart, NEAR_QUANTILE, axis=1) + TINY
    near = np.minimum(near, MAX_REACH**2 * np.median(near))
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
