"""The nodes of a neighbour embedding: k-means, with missing values, errors and limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from armillary.estimators.learner import Iteration, moved
from armillary.kernels.dispatch import place, posterior, sum_rows
from armillary.kernels.mixture import Mixture, Sums
from armillary.models.isomap.geodesics import Euclidean
from armillary.parallel.block import Block, is_measured, weights_of
from armillary.parallel.gpu import to_host
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats

SEED_ROWS_PER_NODE = 20
# The share of nodes that start at rows far from the other nodes, so that rare populations get some.
FAR_SHARE = 0.25
ROUGH_NEIGHBORS, PRIOR_WIDTH = 6, 2.0  # the width is in distances to those neighbours
MIN_VARIANCE = 0.01  # of scaled values, so that no precise value alone decides a row's node


@dataclass(frozen=True)
class Centroids:
    """Nodes, and a metric in which a value with error s weighs 1 / (variance + s²)."""

    nodes: Floats  # (node, feature)
    variance: float  # of true values about their node

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.nodes, np.full(self.nodes.shape[1], self.variance))


@dataclass(frozen=True)
class Quantizer:
    """The learner of the nodes. They start at rows, and move to the means of their rows."""

    n_nodes: int
    # A fit with many rows at each node. It supplies the variance, which cannot be measured at nodes
    # of a single row, and the values that the starting rows leave uncertain.
    rough: Centroids | None = None

    def start(self, sample: Block, rng: np.random.Generator) -> Centroids:
        variance = self.rough.variance if self.rough else 1.0
        if len(sample) <= self.n_nodes:
            return Centroids(np.unique(self._completed(sample), axis=0), variance)
        rows = sample[: SEED_ROWS_PER_NODE * self.n_nodes]

        def drawn(count: int, chances: Floats) -> Floats:
            keys = chances / rng.exponential(size=len(rows))
            return self._completed(rows[np.argsort(-keys, kind="stable")[:count]])

        nodes = np.unique(drawn(int((1 - FAR_SHARE) * self.n_nodes), weights_of(rows)), axis=0)
        squares = place(rows, Centroids(nodes, variance).mixture)[1].astype(np.float64) ** 2
        far = drawn(self.n_nodes - len(nodes), weights_of(rows) * squares)
        return Centroids(np.unique(np.vstack([nodes, far]), axis=0), variance)

    def statistics(self, parameters: Centroids) -> Callable[[Block], Sums]:
        return partial(sum_rows, mixture=parameters.mixture, hard=True)

    def update(self, parameters: Centroids, statistics: Sums, elapsed: float) -> Centroids:
        """An EM step: a value that is missing or noisy pulls its node less, or not at all."""
        hits, nodes = statistics.hits[:, None], parameters.nodes
        pull = statistics.total - statistics.weight * nodes
        nodes = nodes + np.divide(pull, hits, out=np.zeros_like(nodes), where=hits > 0)
        if self.rough:
            return Centroids(nodes, self.rough.variance)
        variance = statistics.residual(nodes).sum() / statistics.n_values
        return Centroids(nodes, max(float(variance), MIN_VARIANCE))

    def assess(self, before: Centroids, statistics: Sums, after: Centroids) -> tuple[float, float]:
        objective = statistics.objective * before.variance / statistics.n_values
        return float(objective), moved(before.nodes, after.nodes, after.variance)

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return steps[-1].movement ** 2 < tol

    def _completed(self, rows: Block) -> Floats:
        """Move each value towards the rough fit's expectation, as far as it is uncertain."""
        values = rows.values.astype(np.float64)
        if rows.errors is None and is_measured(rows).all():
            return values
        rough = self.rough or Centroids(np.zeros((1, values.shape[1])), 1.0)
        expected = posterior(rows, rough.mixture, rough.nodes[:, :0], fill=True).expected
        noise = 0.0 if rows.errors is None else rows.errors.astype(np.float64) ** 2
        if len(rough.nodes) > 1:
            precision = np.where(is_measured(rows), 1 / (rough.variance + noise), 0)
            residuals = np.where(is_measured(rows), values - expected, 0)
            steps = _steps_between(rough.nodes, place(rows, rough.mixture)[0], residuals, precision)
            expected = expected + np.where(is_measured(rows) | np.isnan(values), steps, 0)
        trust = rough.variance / (rough.variance + noise)
        return np.where(is_measured(rows), expected + trust * (values - expected), expected)


def _steps_between(nodes: Floats, node: Any, residuals: Floats, precision: Floats) -> Floats:
    """The part of each row's residual that lies towards the neighbours of its node.

    It is a posterior mean, under a Gaussian prior that spans those neighbours. Without it,
    uncertain rows would gather at the rough nodes, and each of those would become a false island.
    """
    neighbors = Euclidean(nodes).near(nodes, ROUGH_NEIGHBORS + 1)[1][:, 1:]
    steps = np.zeros_like(residuals)
    for home, others in enumerate(neighbors):
        rows = node == home
        axes = PRIOR_WIDTH * (nodes[others] - nodes[home]) / np.sqrt(len(others))
        weighted = precision[rows, None] * axes
        moments = weighted @ axes.T + np.eye(len(axes))
        steps[rows] = np.linalg.solve(moments, weighted @ residuals[rows, :, None])[..., 0] @ axes
    return steps


@dataclass(frozen=True)
class NodeStats(Additive):
    """Sums over each node's rows."""

    hits: Floats  # their weight
    n_rows: Floats
    squares: Floats  # of their distances from the node, unweighted
    distance: float  # weighted, over all nodes

    def __mul__(self, factor: float) -> Self:
        """Multiply the rows' weights, which leaves the unweighted sums as they are."""
        return replace(self, hits=self.hits * factor, distance=self.distance * factor)


def node_stats(centroids: Centroids, block: Block) -> NodeStats:
    node, distance = place(block, centroids.mixture)
    weights, distance = to_host(weights_of(block)), distance.astype(np.float64)
    hits, n_rows, squares = (
        np.bincount(node, terms, len(centroids.nodes)).astype(np.float64)
        for terms in (weights, None, distance**2)
    )
    return NodeStats(hits, n_rows, squares, float(weights @ distance))
