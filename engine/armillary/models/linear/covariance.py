"""A Gaussian with a full covariance, fitted to rows with gaps and errors by EM.

PPCA gives all features the same noise. If their spreads differ widely, it fills the gaps of the
widest from the wrong ones, and its variances come out several times too large. This model has no
such fault, and costs the cube of the number of unknown values in a row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from armillary.errors import ArmillaryError
from armillary.estimators.learner import Iteration
from armillary.kernels.compiler import compiled
from armillary.parallel.block import Block, weights_of
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats, Moments

MAX_FEATURES = 128
UNEQUAL = 10  # the ratio of two features' variances
PRIOR_ROWS = 0.1  # of uncorrelated features, which keep the covariance invertible
MIN_VARIANCE = 1e-30
# Wide rows are refused if so few features hold their variance, and so much of it lies in gaps.
MIN_EFFECTIVE_FEATURES, MAX_VARIANCE_IN_GAPS = 20, 0.02


class Filled(NamedTuple):
    offsets: Floats  # (row, feature): the posterior mean of the true values, less the Gaussian's
    doubt: Floats  # (feature, feature): the weighted sum of their posterior covariances
    log_density: Floats  # (row,)


@dataclass(frozen=True)
class Gaussian:
    mean: Floats
    covariance: Floats

    @classmethod
    def steadied(cls, mean: Floats, covariance: Floats, n_rows: float) -> Self:
        ridge = PRIOR_ROWS / n_rows * covariance.diagonal() + MIN_VARIANCE
        return cls(mean, covariance + np.diag(ridge))

    def fill(self, block: Block) -> Filled:
        precision, log_determinant = self._inverse
        offsets = np.subtract(block.values, self.mean, dtype=np.float64, order="C")
        noise = np.zeros(offsets.shape)
        if block.errors is not None:
            np.square(block.errors, out=noise, dtype=np.float64)
        gaps = np.isnan(offsets)
        offsets[gaps], noise[gaps] = 0, np.inf
        pulls, weights = offsets @ precision, np.array(weights_of(block), np.float64)
        doubt, energies = _condition(offsets, noise, pulls, precision, weights)
        return Filled(offsets, doubt, -0.5 * (energies + log_determinant))

    @cached_property
    def _inverse(self) -> tuple[Floats, float]:
        """By way of the correlations, which are far better conditioned."""
        spreads = np.sqrt(self.covariance.diagonal())
        units = np.outer(spreads, spreads)
        log_determinant = np.linalg.slogdet(self.covariance / units)[1] + 2 * np.log(spreads).sum()
        return np.linalg.inv(self.covariance / units) / units, log_determinant


@dataclass(frozen=True, slots=True)
class Expected(Additive):
    """Weighted sums of what the true values are expected to be, about the Gaussian's mean."""

    weight: float
    total: Floats
    product: Floats
    objective: float

    @classmethod
    def of(cls, gaussian: Gaussian, block: Block) -> Self:
        (offsets, doubt, log_density), weights = gaussian.fill(block), weights_of(block)
        product = (offsets.T * weights) @ offsets + doubt
        return cls(weights.sum(), weights @ offsets, product, float(weights @ log_density))

    def moments(self, about: Gaussian) -> tuple[Floats, Floats]:
        shift, square = self.total / self.weight, self.product / self.weight
        return about.mean + shift, (square + square.T) / 2 - np.outer(shift, shift)


@dataclass(frozen=True)
class GaussianLearner:
    n_rows: float

    def start(self, sample: Block, rng: np.random.Generator) -> Gaussian:
        found = Moments.of(sample.values, sample.weights)
        variances = np.where(found.count > 1, found.deviation**2, 1)
        return Gaussian.steadied(found.mean, np.diag(variances), self.n_rows)

    def statistics(self, parameters: Gaussian) -> Callable[[Block], Expected]:
        return partial(Expected.of, parameters)

    def update(self, parameters: Gaussian, statistics: Expected, elapsed: float) -> Gaussian:
        return Gaussian.steadied(*statistics.moments(parameters), self.n_rows)

    def assess(
        self, before: Gaussian, statistics: Expected, after: Gaussian
    ) -> tuple[float, float]:
        """The movement is the largest change of the covariance, as a correlation."""
        spreads = np.sqrt(after.covariance.diagonal())
        change = np.abs(after.covariance - before.covariance) / np.outer(spreads, spreads)
        return statistics.objective / statistics.weight, float(change.max())

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return steps[-1].movement ** 2 < tol


def is_called_for(variances: Floats) -> bool:
    return len(variances) <= MAX_FEATURES and variances.max() > UNEQUAL * variances.min()


def refuse_if_dominated(variances: Floats, gap_shares: Floats) -> None:
    shares = variances / variances.sum()
    is_dominated = 1 / (shares @ shares) < MIN_EFFECTIVE_FEATURES
    if len(shares) > MAX_FEATURES and is_dominated and shares @ gap_shares > MAX_VARIANCE_IN_GAPS:
        raise ArmillaryError(
            f"A few of the {len(shares):,} features hold most of the variance, and their gaps "
            "would bias the components. Pass --scale standard, or --transform log for raw "
            f"intensities, or choose up to {MAX_FEATURES} features."
        )


@compiled
def _condition(offsets: Any, noise: Any, pulls: Any, precision: Any, weights: Any) -> Any:
    """Move each row's unknown values by δ, where (P + 1 / noise) δ = −pull over those values.

    Also gives −2 log p(row), less the covariance's log determinant.
    """
    n_rows, width = offsets.shape
    doubt, energies = np.zeros((width, width)), np.zeros(n_rows)
    unknown, system = np.empty(width, np.intp), np.empty((width + 1, width + 1))
    pivots = np.empty(width + 1)
    for row in range(n_rows):
        size, energy = 0, 0.0
        for feature in range(width):
            energy += offsets[row, feature] * pulls[row, feature]
            own = noise[row, feature]
            if own == 0:
                energy += np.log(2 * np.pi)
                continue
            if own < np.inf:
                energy += np.log(2 * np.pi * own)
            unknown[size] = feature
            size += 1
        for i in range(size):
            for j in range(size):
                system[i, j] = precision[unknown[i], unknown[j]]
            system[i, i] += 1 / noise[row, unknown[i]]
            system[i, size] = pulls[row, unknown[i]]
        for k in range(size):  # Gauss–Jordan in place, with the pulls as a last column
            pivot = system[k, k]
            energy += np.log(pivot) - system[k, size] ** 2 / pivot
            system[k, k] = 1
            for j in range(size + 1):
                pivots[j] = system[k, j] * (1 / pivot)
            for i in range(size):
                factor = system[i, k]
                system[i, k] = 0
                for j in range(size + 1):
                    system[i, j] -= factor * pivots[j]
            for j in range(size + 1):
                system[k, j] = pivots[j]
        for i in range(size):
            offsets[row, unknown[i]] -= system[i, size]
            for j in range(size):
                doubt[unknown[i], unknown[j]] += weights[row] * system[i, j]
        energies[row] = energy
    return doubt, energies
