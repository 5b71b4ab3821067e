"""Whether the reference rows of a cell look like its target rows.

A survey's selection can cut through a cell. The cell then has spectra, but of one side only.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from scipy import sparse

from armillary.analysis.answers.placed import Floats, Integers, ratio
from armillary.fitting.learner import Additive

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
        rows = np.flatnonzero(weights)
        members = sparse.csc_array(
            (weights[rows], strata[rows], np.arange(len(rows) + 1)), (size, len(rows))
        )
        values = values.take(rows, 0).astype(np.float64)
        present = (values == values).astype(np.float64)
        values[present == 0] = 0
        return cls(
            members @ present, members.power(2) @ present, members @ values, members @ values**2
        )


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
