"""A bin's mean, adjusted for what the reference rows of its cells still lack.

Within a cell, the value goes on varying with the features. Where the reference's features are off,
by chance or by selection, so is its mean value: by the slope times that offset. This is survey
sampling's regression estimator.
"""

from typing import Any

import numpy as np

from armillary.analysis.answers.placed import Floats, Integers, ratio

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
