"""A fit of a GTM or PPS that does not fold, and the turn of a sphere that shows it best.

The likelihood rewards a sheet that folds to fill a cloud of more than two dimensions. Here each row
goes to its nearest node instead, and the sums are blurred over the map as in a SOM.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

from armillary.estimators.learner import Iteration, moved
from armillary.kernels.dispatch import sum_rows
from armillary.kernels.mixture import MIN_VARIANCE, Mixture, Sums
from armillary.models.kohonen import smooth
from armillary.models.manifold import ExpectationMaximization, Manifold
from armillary.parallel.block import Block
from armillary.stats.moments import Floats

MIN_RADIUS = 0.9  # of the blur at the end, in node spacings
FIRST_RADIUS, LAST_RADIUS = 1 / 4, MIN_RADIUS / 32  # as shares of √nodes
WIDE_FEATURES = 100, 2000  # between these counts, that radius grows with the features
VARIANCE_STEPS, VARIANCE_TOLERANCE = 30, 3e-3
N_TURNS, MAX_TURNED_NODES = 512, 2048
SEAM_WIDTH, POLE_WIDTH = 0.15, 0.3  # in radians


@dataclass(frozen=True)
class Unfolding(ExpectationMaximization):
    """The M-step of a GTM, on sums that are blurred by a Gaussian whose radius shrinks."""

    def statistics(self, parameters: Manifold) -> Callable[[Block], Sums]:
        variance = np.full(parameters.nodes.shape[1], parameters.variance)
        return partial(sum_rows, mixture=Mixture(parameters.nodes, variance), hard=True)

    def update(self, parameters: Manifold, statistics: Sums, elapsed: float) -> Manifold:
        geometry = self.basis.geometry
        side = math.sqrt(geometry.n_nodes)
        # With many features a row would draw its node onto itself, and the lattice would show.
        n_features = np.clip(parameters.nodes.shape[1] - len(self.idle), *WIDE_FEATURES)
        last = max(MIN_RADIUS * (n_features / WIDE_FEATURES[0]) ** 0.25, LAST_RADIUS * side)
        first = last if self.first else max(FIRST_RADIUS * side, last)  # a refit keeps its layout
        radius = first * (last / first) ** elapsed
        sums = statistics.total, statistics.weight
        blurred = smooth(replace(geometry, normalized=False), radius, *sums)
        total, weight = (table / (2 * math.pi * radius**2) for table in blurred)
        weights = self.solve(total, weight, parameters.variance)
        if 0 < elapsed < 1 and not self.first:
            weights += (self.stride - 1) * (weights - parameters.weights)
        n_values = statistics.n_values * (1 - len(self.idle) / weights.shape[1])
        misfit = statistics.residual(self.basis.design @ weights).sum() / n_values
        return replace(parameters, weights=weights, variance=max(float(misfit), MIN_VARIANCE))

    def assess(self, before: Manifold, statistics: Sums, after: Manifold) -> tuple[float, float]:
        """The objective is the mean weighted square of a value's distance from its best node."""
        movement = moved(before.nodes, after.nodes, after.variance)
        return float(statistics.objective * before.variance / statistics.n_values), movement

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return (elapsed == 1 or self.first is not None) and steps[-1].movement ** 2 < tol

    def finish(self, manifold: Manifold, sample: Block) -> Manifold:
        """Fit the variance by EM with the nodes held still, and turn a new sphere."""
        for _ in range(VARIANCE_STEPS):
            sums, before = sum_rows(sample, manifold.mixture), manifold.variance
            manifold = replace(manifold, variance=self.variance(sums, manifold.nodes, before))
            if abs(manifold.variance / before - 1) < VARIANCE_TOLERANCE:
                break
        if manifold.geometry.surface == "sphere" and not self.first:
            return manifold.turned(best_turn(manifold.geometry.points, sums.hits))
        return manifold


def best_turn(points: Floats, hits: Floats) -> Floats:
    """Return the rotation that leaves the fewest rows near the poles and the meridian at 180°."""
    every = slice(None, None, 1 + len(points) // MAX_TURNED_NODES)
    turns = Rotation.from_quat(np.random.default_rng(0).normal(size=(N_TURNS, 4))).as_matrix()
    x, y = (turns[:, :, axis] @ points[every].T for axis in (0, 1))
    to_seam, to_pole = y * y + np.maximum(x, 0) ** 2, x * x + y * y
    nearness = np.exp(-0.5 * to_seam / SEAM_WIDTH**2) + np.exp(-0.5 * to_pole / POLE_WIDTH**2)
    return turns[(nearness @ hits[every]).argmin()]
