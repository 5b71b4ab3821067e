"""Whether a cell's reference rows look like its target rows, and means adjusted for the difference.

A survey's selection can cut through a cell. The cell then has spectra, but of one side only.

Within a cell, the value goes on varying with the features. Where the reference's features are off,
by chance or by selection, so is its mean value: by the slope times that offset. This is survey
sampling's regression estimator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from armillary.analysis.projection import Floats, Integers, ratio
from armillary.kernels.compiler import compiled
from armillary.stats.additive import Additive

MAX_FEATURES = 32
# The share of fairly sampled cells that fail by chance. It leaves room below the promised 5% for
# cells whose values are far from Gaussian.
FALSE_ALARMS = 0.01


@dataclass(frozen=True, slots=True)
class FeatureSums(Additive):
    """(stratum, feature), over the scaled values that are present."""

    weight: Floats
    squared_weight: Floats
    total: Floats
    square: Floats

    @classmethod
    def of(cls, strata: Integers, weights: Floats, values: Any, size: int) -> Self:
        sums = _feature_sums(strata, weights, np.ascontiguousarray(values, np.float32), size)
        return cls(*sums.swapaxes(0, 1))

    def moments(self, pooled: Callable[[Any], Any]) -> tuple[Floats, Floats, Floats]:
        """The effective rows, mean and variance in each pooled stratum; NaN if it is empty."""
        weight = pooled(self.weight)
        mean = ratio(pooled(self.total), weight)
        variance = ratio(pooled(self.square), weight) - mean**2
        return ratio(weight**2, pooled(self.squared_weight)), mean, variance

    def filled(self, weight: Floats, stand_ins: Floats) -> Floats:
        """The totals of rows of this `weight`, with a stand-in at each gap."""
        return self.total + (weight[:, None] - self.weight) * stand_ins


@compiled
def _feature_sums(strata: Any, weights: Any, values: Any, size: int) -> Any:
    sums = np.zeros((size, 4, values.shape[1]))
    for row in np.flatnonzero(weights):
        stratum, weight = strata[row], weights[row]
        for feature in range(values.shape[1]):
            value = values[row, feature]
            counted, value = (weight, np.float64(value)) if value == value else (0.0, 0.0)
            sums[stratum, 0, feature] += counted
            sums[stratum, 1, feature] += counted * weight
            sums[stratum, 2, feature] += counted * value
            sums[stratum, 3, feature] += counted * value * value
    return sums


def watched(nodes: Floats) -> Integers:
    """The features that vary most over the map."""
    return np.sort(np.argsort(-nodes.std(0), kind="stable")[:MAX_FEATURES])


def is_skewed(
    target: FeatureSums, reference: FeatureSums, pooled: Callable[[Any], Any], tolerance: float
) -> Any:
    """Whether a mean differs by more than chance, and by `tolerance` of the cell's spread.

    Both means are noisy. In a fair cell both sides have one distribution, so its variance comes
    from all their rows together, as in a permutation test. That holds however few either has.
    """
    n_target, target_mean, target_variance = target.moments(pooled)
    n_reference, reference_mean, reference_variance = reference.moments(pooled)
    shift, n_rows = np.abs(reference_mean - target_mean), n_target + n_reference
    by_chance = 1 / n_target + 1 / n_reference  # the variance of the shift, in units of a row's
    scatter = n_target * target_variance + n_reference * reference_variance + shift**2 / by_chance
    # The floor keeps rounding from counting as a shift where all values are equal.
    spread = np.sqrt(np.maximum(scatter / (n_rows - 1), 1e-8))
    sigmas = NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(shift.shape[1], 1))
    return (shift > spread * np.maximum(sigmas * np.sqrt(by_chance), tolerance)).any(1)


ROWS_PER_SLOPE = 10


def products_of(bins: Integers, weights: Floats, lines: Floats, n_bins: int) -> Floats:
    """(bin, term, term) Σ w u uᵀ, where a row's terms u are its features and then its value."""
    own = (np.flatnonzero(bins == number) for number in range(n_bins))
    return np.array([(lines[rows].T * weights[rows]) @ lines[rows] for rows in own])


def adjustment(
    products: Floats, weight: Floats, means: Floats, offset: Floats, n_rows: Any
) -> tuple[float, float, float]:
    """What to add to one bin's mean; the variance within its cells; and the share of that left.

    The reference has a `weight` and (cell, term) `means` in each cell, and its features lie
    `offset` below the target's.
    """
    within = products - (means.T * weight) @ means
    freedom = n_rows - np.count_nonzero(weight)
    variance = float(ratio(max(within[-1, -1], 0) * n_rows, weight.sum() * freedom, 0))
    if freedom < ROWS_PER_SLOPE * len(offset):
        return 0, variance, 1
    slopes = np.linalg.lstsq(within[:-1, :-1], within[:-1, -1], rcond=1e-6)[0]
    left = max(1 - float(ratio(slopes @ within[:-1, -1], within[-1, -1], 0)), 0)
    return float(slopes @ offset), variance, left * freedom / (freedom - len(offset))
