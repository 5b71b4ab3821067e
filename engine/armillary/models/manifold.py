"""The maths of GTM (Bishop, Svensén & Williams 1998) and PPS (Chang & Ghosh 2001).

Both map a latent surface into the data space with radial basis functions, and put a Gaussian at
each node. A PPS scales its variance along the surface by `alpha`. With alpha = 1 it is a GTM.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy.linalg.lapack import dposv
from scipy.spatial.distance import cdist

from armillary.estimators.learner import Iteration, moved
from armillary.kernels.charts import Charts
from armillary.kernels.dispatch import sum_rows
from armillary.kernels.mixture import MIN_VARIANCE, Mixture, Sums
from armillary.models.geometry import Geometry
from armillary.models.principal import principal
from armillary.parallel.block import Block
from armillary.stats.moments import Floats

# Exponents are floored here, which keeps the products of basis functions clear of subnormals.
MIN_EXPONENT = -150.0


@dataclass(frozen=True)
class Basis:
    """The basis functions: Gaussians about `centres`, the latent coordinates, and a constant."""

    geometry: Geometry
    centres: Floats  # (centre, axis)
    widths: Floats  # (axis,)

    @classmethod
    def on(cls, nodes: Geometry, centres: Geometry, width: float = 1.0) -> Self:
        """Return a basis whose width is given in units of the spacing of its centres."""
        return cls(nodes, centres.points, width * centres.spacing)

    def at(self, places: Floats) -> Floats:
        """Return the design matrix Φ at latent points, with shape (point, function)."""
        return np.hstack([self._gaussians(places), places, np.ones((len(places), 1))])

    def slopes_at(self, places: Floats) -> Floats:
        """Return the derivatives of Φ along the surface, with shape (point, 2, function)."""
        gaussians, offsets = self._gaussians(places), (places[:, None] - self.centres) / self.widths
        frames = self.geometry.frames(places)
        of_gaussians = -gaussians[:, None] * (frames @ (offsets / self.widths).transpose(0, 2, 1))
        return np.concatenate([of_gaussians, frames, np.zeros((len(places), 2, 1))], axis=2)

    @cached_property
    def design(self) -> Floats:
        return self.at(self.geometry.points)

    @cached_property
    def slopes(self) -> Floats:
        return self.slopes_at(self.geometry.points)

    def _gaussians(self, places: Floats) -> Floats:
        exponents = -0.5 * cdist(places / self.widths, self.centres / self.widths, "sqeuclidean")
        return np.exp(np.maximum(exponents, MIN_EXPONENT, out=exponents), out=exponents)


@dataclass(frozen=True)
class Manifold:
    """The parameters of a GTM or PPS."""

    basis: Basis
    weights: Floats  # (function, feature)
    variance: float
    alpha: float

    @property
    def geometry(self) -> Geometry:
        return self.basis.geometry

    @cached_property
    def nodes(self) -> Floats:
        return self.basis.design @ self.weights

    @property
    def jacobians(self) -> Floats:
        """The derivatives of the nodes along the surface, with shape (node, 2, feature)."""
        return np.tensordot(self.basis.slopes, self.weights, 1)

    @cached_property
    def mixture(self) -> Mixture:
        variance = np.full(self.weights.shape[1], self.variance)
        if self.alpha == 1:
            return Mixture(self.nodes, variance)
        tangents = _orthonormal(self.jacobians)
        return Mixture(self.nodes, variance, tangents=tangents, alpha=self.alpha)

    @cached_property
    def charts(self) -> Charts:
        return self.geometry.charts(self.nodes)

    def turned(self, rotation: Floats) -> Self:
        """Return the same sphere with its coordinates multiplied by a rotation matrix."""
        geometry = replace(self.geometry, rotation=tuple(rotation.ravel().tolist()))
        basis = Basis(geometry, self.basis.centres @ rotation, self.basis.widths)
        weights = self.weights.copy()
        weights[-4:-1] = rotation.T @ weights[-4:-1]  # those of the coordinates themselves
        return replace(self, basis=basis, weights=weights)


@dataclass(frozen=True)
class ExpectationMaximization:
    """The EM algorithm of a GTM. A PPS uses the same M-step, so its likelihood may fall."""

    basis: Basis
    alpha: float
    regularization: float
    has_errors: bool
    first: tuple[Floats, float] | None = None  # nodes and variance to start from
    idle: tuple[int, ...] = ()  # constant features, which must not dilute the variance
    stride: float = 1.0  # over-relaxation, where 1 is plain EM. The last steps always use 1
    max_movement_to_stride: float = 0.05  # lengthening a larger step would fold the map

    def start(self, sample: Block, rng: np.random.Generator) -> Manifold:
        if self.first:
            nodes, variance = self.first
            return Manifold(self.basis, _regress(self.basis.design, nodes), variance, self.alpha)
        geometry, axes = self.basis.geometry, principal(sample)
        n_axes = geometry.points.shape[1]
        nodes = axes.spanned(geometry.points * (geometry.shape or (1,))[::-1])
        weights = np.zeros((self.basis.design.shape[1], nodes.shape[1]))
        weights[-n_axes - 1 :] = _regress(self.basis.design[:, -n_axes - 1 :], nodes)
        steps = np.subtract(*nodes[geometry.edges.T])
        variance = max(
            float(axes.variances[n_axes]), float(np.vecdot(steps, steps).mean()) / 2, MIN_VARIANCE
        )
        return Manifold(self.basis, weights, float(variance), self.alpha)

    def statistics(self, parameters: Manifold) -> Callable[[Block], Sums]:
        return partial(sum_rows, mixture=parameters.mixture)

    def update(self, parameters: Manifold, statistics: Sums, elapsed: float) -> Manifold:
        design, before = self.basis.design, parameters.variance
        weights = self.solve(statistics.total, statistics.weight, before)
        movement = moved(parameters.nodes, design @ weights, before)
        if elapsed < 1 and movement < self.max_movement_to_stride:
            # EM's bound is a parabola in W, so a stride up to 2 cannot lower the likelihood.
            weights += (self.stride - 1) * (weights - parameters.weights)
        variance = self.variance(statistics, design @ weights, before)
        return replace(parameters, weights=weights, variance=variance)

    def solve(self, total: Floats, weight: Floats, variance: float) -> Floats:
        """Solve (ΦᵀAΦ + vΛ)W = ΦᵀB. With missing values or errors, each feature has its own A."""
        design, prior = self.basis.design, np.diag(variance * self._precisions)
        targets = np.hsplit(design.T @ total, weight.shape[1])
        solutions = []
        for root, target in zip(np.sqrt(weight.T), targets, strict=True):
            weighted = root[:, None] * design
            solutions.append(_solve(weighted.T @ weighted + prior, target))
        return np.hstack(solutions)

    def variance(self, statistics: Sums, nodes: Floats, before: float) -> float:
        """Return the next estimate of the variance of the noise about `nodes`."""
        counts = np.broadcast_to(statistics.fine_weight, statistics.fine_total.shape)
        totals = np.stack([statistics.residual(nodes), counts.sum(0)])
        variance = np.divide(*np.delete(totals, list(self.idle), axis=1).sum(1))
        if self.has_errors:  # then this is a scoring step, which may overshoot
            variance = np.clip(variance, before / 2, before * 2)
        return max(float(variance), MIN_VARIANCE)

    def assess(self, before: Manifold, statistics: Sums, after: Manifold) -> tuple[float, float]:
        """The objective is the penalised log-likelihood per row, in scaled units."""
        penalty = self._precisions @ np.vecdot(before.weights, before.weights) / 2
        movement = moved(before.nodes, after.nodes, after.variance)
        return float((statistics.objective - penalty) / statistics.hits.sum()), movement

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        if self.alpha != 1:
            return steps[-1].movement ** 2 < tol
        return len(steps) > 1 and abs(steps[-1].objective - steps[-2].objective) < tol

    @cached_property
    def _precisions(self) -> Floats:
        """The diagonal of the prior precision Λ. The constant term is not penalised."""
        return np.r_[np.full(self.basis.design.shape[1] - 1, self.regularization), 0]


def _solve(matrix: Floats, target: Floats) -> Floats:
    _, solution, failed = dposv(matrix, target)
    return _regress(matrix, target) if failed else solution


def _regress(matrix: Floats, target: Floats) -> Floats:
    return np.asarray(np.linalg.lstsq(matrix, target)[0], np.float64)


def _orthonormal(pairs: Floats) -> Floats:
    """Apply Gram–Schmidt to (node, 2, feature) vectors. QR completes a degenerate pair."""
    first, second = pairs[:, 0], pairs[:, 1]
    with np.errstate(invalid="ignore", divide="ignore"):
        first = first / np.sqrt(np.vecdot(first, first))[:, None]
        second = second - first * np.vecdot(first, second)[:, None]
        second = second / np.sqrt(np.vecdot(second, second))[:, None]
    frames = np.stack([first, second], axis=1)
    flat = ~(np.abs(np.vecdot(first, second)) < 1e-9)
    frames[flat] = np.linalg.qr(pairs[flat].transpose(0, 2, 1))[0].transpose(0, 2, 1)
    return frames
