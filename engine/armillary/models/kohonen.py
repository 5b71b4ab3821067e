"""The maths of the batch self-organising map (Kohonen 1995)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from armillary.estimators.learner import Iteration, moved
from armillary.kernels.charts import Charts
from armillary.kernels.dispatch import nearest, sum_rows
from armillary.kernels.mixture import MIN_VARIANCE, Mixture, Nearest, Sums
from armillary.models.geometry import Geometry, shortest
from armillary.parallel.block import Block, weights_of
from armillary.parallel.gpu import to_host
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats

MIN_KERNEL_WEIGHT = 1e-100  # so that products of two weights avoid slow subnormal numbers
MAX_SPHERE_SOURCES, SPHERE_TILE = 4096, 64


@dataclass(frozen=True)
class Codebook:
    """Prototypes, and a metric in which a value with error s weighs 1 / (floor² + s²)."""

    geometry: Geometry
    nodes: Floats  # (node, feature)
    # (feature,). Fits use 1, the scaled spread: with unequal floors, the feature with the lowest
    # decides every row's node. Stores from 0.2.0 and earlier may hold other values.
    floors: Floats
    misfit: float = 1.0  # the mean weighted squared residual, which sets the sharpness of limits

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.nodes, self.misfit * self.floors**2, error_gain=self.misfit)

    @cached_property
    def charts(self) -> Charts:
        return self.geometry.charts(self.nodes)


@dataclass(frozen=True)
class KohonenRule:
    """The learner of a SOM: batch updates with a shrinking Gaussian neighbourhood."""

    geometry: Geometry
    sigma_start: float
    sigma_end: float
    first_nodes: Floats | None = None  # by default, random rows
    stride: float = 1.0  # over-relaxation while the radius shrinks; 1 is Kohonen's rule

    def start(self, sample: Block, rng: np.random.Generator) -> Codebook:
        geometry, nodes = self.geometry, self.first_nodes
        if nodes is None:
            rows = sample.values[rng.integers(len(sample), size=geometry.n_nodes)]
            nodes = np.nan_to_num(rows.astype(np.float64))
        return Codebook(geometry, nodes, np.ones(nodes.shape[1]))

    def statistics(self, parameters: Codebook) -> Callable[[Block], Sums]:
        return partial(sum_rows, mixture=parameters.mixture, hard=True)

    def update(self, parameters: Codebook, statistics: Sums, elapsed: float) -> Codebook:
        """Move each node to the weighted mean of its neighbourhood's rows.

        A value that no row informs stays where it was.
        """
        sigma = self.sigma_start * (self.sigma_end / self.sigma_start) ** elapsed
        # Smoothing after the sum costs nothing per row.
        total, weight = smooth(self.geometry, sigma, statistics.total, statistics.weight)
        with np.errstate(divide="ignore", invalid="ignore"):
            nodes = np.divide(total, weight, out=total)
        if not weight.all():
            np.copyto(nodes, parameters.nodes, where=weight == 0)
        if self.stride != 1 and 0 < elapsed < 1:
            nodes -= parameters.nodes
            nodes *= self.stride
            nodes += parameters.nodes
        misfit = statistics.residual(nodes).sum() / statistics.n_values
        return replace(parameters, nodes=nodes, misfit=max(float(misfit), MIN_VARIANCE))

    def assess(self, before: Codebook, statistics: Sums, after: Codebook) -> tuple[float, float]:
        """The objective is the mean weighted square of a value's distance from its best node."""
        movement = moved(before.nodes, after.nodes, after.mixture.variance)
        return float(statistics.objective * before.misfit / statistics.n_values), movement

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return elapsed == 1 and steps[-1].movement ** 2 < tol


def smooth(geometry: Geometry, sigma: float, *tables: Floats) -> list[Floats]:
    """Σₗ exp(−distance(k, l)² / 2σ²) × table[l] for each table and each node k.

    A Gaussian is the product of one along the rows and one along the columns, so no (node, node)
    array is needed. The odd and even rows of a hexagonal grid are two rectangular grids.
    """
    if geometry.shape is None:
        return _smooth_sphere(geometry, sigma, tables)
    points = geometry.points.reshape(*geometry.shape, 2)
    periods = (None, None) if geometry.period is None else geometry.period

    def kernel(targets: Floats, sources: Floats, axis: int) -> Floats:
        steps = shortest(targets[:, None, axis] - sources[:, axis], periods[axis])
        weights = np.exp(-0.5 * (steps / sigma) ** 2)
        return np.where(weights > MIN_KERNEL_WEIGHT, weights, 0)

    n_grids = min(1 + geometry.hexagonal, len(points))
    across = kernel(points[:, 0], points[:, 0], 1)
    along = [[kernel(to, by, 0) for by in points[:n_grids]] for to in points[:n_grids]]

    def smoothed(table: Floats) -> Floats:
        by_row = table.reshape(len(points), -1)
        result = np.empty((*points.shape[:2], table.shape[1]))
        for target, source in np.ndindex(n_grids, n_grids):
            part = result[target::n_grids]
            pooled = across[target::n_grids, source::n_grids] @ by_row[source::n_grids]
            if source:
                part += along[target][source] @ pooled.reshape(part.shape)
            else:
                np.matmul(along[target][source], pooled.reshape(part.shape), out=part)
        return result.reshape(table.shape)

    return [smoothed(table) for table in tables]


def _smooth_sphere(geometry: Geometry, sigma: float, tables: Sequence[Floats]) -> list[Floats]:
    """The sums of a large sphere are first pooled on a coarser one, so the cost stays linear."""
    points = sources = geometry.points
    sums = np.hstack(tables)
    if len(points) > MAX_SPHERE_SOURCES:
        sources, fine = Geometry("sphere", MAX_SPHERE_SOURCES).points, sums
        sums = np.zeros((len(sources), fine.shape[1]))
        np.add.at(sums, KDTree(sources).query(points)[1], fine)
    sharpness = 1 / (sigma**2 * geometry.cell_area)
    blurred = [
        np.exp(np.maximum(sharpness * (tile @ sources.T - 1), np.log(MIN_KERNEL_WEIGHT))) @ sums
        for tile in np.array_split(points, 1 + len(points) // SPHERE_TILE)
    ]
    return np.hsplit(np.vstack(blurred), np.cumsum([table.shape[1] for table in tables[:-1]]))


@dataclass(frozen=True)
class FitStats(Additive):
    """Weighted sums that measure how well a codebook fits."""

    hits: Floats
    distance: float
    torn: float  # the weight of the rows with a topographic error


def fit_stats(codebook: Codebook, block: Block) -> FitStats:
    found = nearest(block, codebook.mixture)
    weights = to_host(weights_of(block))
    hits = np.bincount(found.node, weights, len(codebook.nodes)).astype(np.float64)
    return FitStats(
        hits,
        float(weights @ found.distance),
        float(weights @ is_topographic_error(codebook.geometry, found)),
    )


def is_topographic_error(geometry: Geometry, found: Nearest) -> Any:
    """Return whether each row's two nearest nodes are not neighbours: a topographic error."""
    return ~geometry.adjacent(found.node, found.runner_up)
