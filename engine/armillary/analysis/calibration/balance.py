"""Tests whether a cell's reference rows resemble its target rows, and corrects for differences.

A survey's selection can cut through a cell. The cell then has spectra, but of one side only.

Within a cell, the value goes on varying with the features. Where the reference's features are off,
by chance or by selection, so is its mean value: by the slope times that offset. This is survey
sampling's regression estimator.
"""

from statistics import NormalDist
from typing import Any

import numpy as np

from armillary.stats.moments import Floats, Integers, Moments, ratio

MAX_FEATURES = 32
# The share of fairly sampled cells that fail by chance. It leaves room below the promised 5% for
# cells whose values are far from Gaussian.
FALSE_ALARMS = 0.01
ROWS_PER_SLOPE = 10


def is_skewed(target: Moments, reference: Moments, tolerance: float) -> Any:
    """For each cell, whether a feature's mean differs beyond chance and `tolerance` spreads.

    Both means are noisy. In a fair cell both sides have one distribution, so its variance comes
    from all their rows together, as in a permutation test. That holds however few either has.
    """
    n_target, n_reference = (
        np.where(side.weight > 0, side.effective_count, np.nan) for side in (target, reference)
    )
    shift, n_rows = np.abs(reference.mean - target.mean), n_target + n_reference
    by_chance = 1 / n_target + 1 / n_reference  # the variance of the shift, in units of a row's
    scatter = n_target * target.variance + n_reference * reference.variance + shift**2 / by_chance
    # The floor keeps rounding from counting as a shift where all values are equal.
    spread = np.sqrt(np.maximum(scatter / (n_rows - 1), 1e-8))
    sigmas = NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(shift.shape[1], 1))
    return (shift > spread * np.maximum(sigmas * np.sqrt(by_chance), tolerance)).any(1)


def products_of(bins: Integers, weights: Floats, lines: Floats, n_bins: int) -> Floats:
    """(bin, term, term) Σ w u uᵀ, where a row's terms u are its features and then its value."""
    own = (np.flatnonzero(bins == number) for number in range(n_bins))
    return np.array([(lines[rows].T * weights[rows]) @ lines[rows] for rows in own])


def adjustment(
    products: Floats, weight: Floats, means: Floats, offset: Floats, n_rows: Any
) -> tuple[float, float, float]:
    """The correction to a bin's mean, the variance within its cells, and its unexplained share.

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
