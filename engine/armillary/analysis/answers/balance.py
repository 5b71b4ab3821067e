"""Whether the reference rows of a cell look like its target rows.

A survey's selection can cut through a cell. The cell then has spectra, but of one side only.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from armillary.analysis.answers.placed import Floats, Integers, ratio
from armillary.fitting.learner import Additive
from armillary.kernels.compiling import compiled

MOST_FEATURES = 32
FALSE_ALARMS = 0.05  # of the cells that are sampled fairly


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
    return np.sort(np.argsort(-nodes.std(0), kind="stable")[:MOST_FEATURES])


def is_skewed(
    target: FeatureSums, reference: FeatureSums, pooled: Callable[[Any], Any], tolerance: float
) -> Any:
    """Whether a mean differs by more than chance, and by `tolerance` of the target's spread."""
    weight, held = pooled(target.weight), pooled(reference.weight)
    mean = ratio(pooled(target.total), weight)
    # The floor keeps rounding from counting as a shift where all values are equal.
    variance = np.maximum(ratio(pooled(target.square), weight) - mean**2, 1e-8)
    shift = np.abs(ratio(pooled(reference.total), held) - mean) / np.sqrt(variance)
    by_chance = np.sqrt(ratio(pooled(reference.squared_weight), held**2))
    sigmas = NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(mean.shape[1], 1))
    return (shift > np.maximum(sigmas * by_chance, tolerance)).any(1)
