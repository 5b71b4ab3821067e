"""A Gaussian with a full covariance, fitted by EM to rows with missing values and errors.

PPCA gives all features the same noise. If their spreads differ widely, it imputes the widest
features badly, and its variances come out several times too large. This model does not, but its
cost per row is the cube of the number of unknown values.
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
UNEQUAL_RATIO = 10  # of two features' variances, above which this model is used
PRIOR_ROWS = 0.1  # the weight of a diagonal prior, which keeps the covariance invertible
MIN_VARIANCE = 1e-30
# A wide table is refused if fewer features than this hold its variance, and more of it is missing.
MIN_EFFECTIVE_FEATURES, MAX_VARIANCE_IN_GAPS = 20, 0.02


class Filled(NamedTuple):
    offsets: Floats  # (row, feature): the posterior mean of the true values, less the Gaussian's
    uncertainty: Floats  # (feature, feature): the weighted sum of their posterior covariances
    log_density: Floats  # (row,)


@dataclass(frozen=True)
class Gaussian:
    mean: Floats
    covariance: Floats

    @classmethod
    def steadied(cls, mean: Floats, covariance: Floats, n_rows: float) -> Self:
        """Return a Gaussian whose covariance has a small ridge added."""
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
        gradients, weights = offsets @ precision, np.array(weights_of(block), np.float64)
        uncertainty, energies = _condition(offsets, noise, gradients, precision, weights)
        return Filled(offsets, uncertainty, -0.5 * (energies + log_determinant))

    @cached_property
    def _inverse(self) -> tuple[Floats, float]:
        """The precision and log determinant, from the better conditioned correlation matrix."""
        spreads = np.sqrt(self.covariance.diagonal())
        units = np.outer(spreads, spreads)
        log_determinant = np.linalg.slogdet(self.covariance / units)[1] + 2 * np.log(spreads).sum()
        return np.linalg.inv(self.covariance / units) / units, log_determinant


@dataclass(frozen=True, slots=True)
class GaussianSums(Additive):
    """Weighted sums of the expected true values, about the Gaussian's mean."""

    weight: float
    total: Floats
    product: Floats
    objective: float

    @classmethod
    def of(cls, gaussian: Gaussian, block: Block) -> Self:
        (offsets, uncertainty, log_density), weights = gaussian.fill(block), weights_of(block)
        product = (offsets.T * weights) @ offsets + uncertainty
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

    def statistics(self, parameters: Gaussian) -> Callable[[Block], GaussianSums]:
        return partial(GaussianSums.of, parameters)

    def update(self, parameters: Gaussian, statistics: GaussianSums, elapsed: float) -> Gaussian:
        return Gaussian.steadied(*statistics.moments(parameters), self.n_rows)

    def assess(
        self, before: Gaussian, statistics: GaussianSums, after: Gaussian
    ) -> tuple[float, float]:
        """The movement is the largest change of the covariance, as a correlation."""
        spreads = np.sqrt(after.covariance.diagonal())
        change = np.abs(after.covariance - before.covariance) / np.outer(spreads, spreads)
        return statistics.objective / statistics.weight, float(change.max())

    def converged(self, steps: Sequence[Iteration], elapsed: float, tol: float) -> bool:
        return steps[-1].movement ** 2 < tol


def is_called_for(variances: Floats) -> bool:
    return len(variances) <= MAX_FEATURES and variances.max() > UNEQUAL_RATIO * variances.min()


def refuse_if_dominated(variances: Floats, gap_shares: Floats) -> None:
    shares = variances / variances.sum()
    is_dominated = 1 / (shares @ shares) < MIN_EFFECTIVE_FEATURES
    if len(shares) > MAX_FEATURES and is_dominated and shares @ gap_shares > MAX_VARIANCE_IN_GAPS:
        raise ArmillaryError(
            f"A few of the {len(shares):,} features hold most of the variance, and their missing "
            "values would bias the components. Pass --scale standard, or --transform log for raw "
            f"intensities, or choose up to {MAX_FEATURES} features."
        )


@compiled
def _condition(offsets: Any, noise: Any, gradients: Any, precision: Any, weights: Any) -> Any:
    """Move each row's unknown values by δ, where (P + 1 / noise) δ = −gradient over those values.

    Returns the summed posterior covariance, and each row's −2 log p minus the log determinant.
    """
    n_rows, width = offsets.shape
    uncertainty, energies = np.zeros((width, width)), np.zeros(n_rows)
    unknown, system = np.empty(width, np.intp), np.empty((width + 1, width + 1))
    pivots = np.empty(width + 1)
    for row in range(n_rows):
        size, energy = 0, 0.0
        for feature in range(width):
            energy += offsets[row, feature] * gradients[row, feature]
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
            system[i, size] = gradients[row, unknown[i]]
        for k in range(size):  # Gauss–Jordan in place, with the gradients as a last column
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
                uncertainty[unknown[i], unknown[j]] += weights[row] * system[i, j]
        energies[row] = energy
    return uncertainty, energies
