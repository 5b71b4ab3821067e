"""The principal axes of a sample, which initialise the maps."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.parallel.block import Block, weights_of

N_AXES = 4
MAX_VALUES = 2**19  # an initialisation need not use the whole sample
MAX_EXACT_FEATURES = 300


class Principal(NamedTuple):
    mean: NDArray[np.float64]  # (feature,)
    axes: NDArray[np.float64]  # (axis, feature), each as long as the rows' spread along it

    @property
    def variances(self) -> NDArray[np.float64]:
        return (self.axes**2).sum(1)

    def spanned(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Lay latent points out along the leading axes, with the rows' mean and spread.

        The latent axis with the largest spread goes along the first principal axis.
        """
        spread = points.std(0)
        standard = (points - points.mean(0)) / np.where(spread > 0, spread, 1)
        ranks = np.argsort(-spread.round(1), kind="stable")
        return self.mean + standard[:, ranks] @ self.axes[: len(ranks)]


def principal(sample: Block, n_axes: int = N_AXES, n_iter: int | str = "auto") -> Principal:
    """Count missing values as the mean, and limits as values. Surplus axes are zero.

    The axes of a wide sample are approximate, and `n_iter` power iterations refine them.
    """
    n_features = sample.values.shape[1]
    sample = sample[: max(MAX_VALUES // n_features, 1000)]
    weights = weights_of(sample)
    weights = weights / weights.sum()
    present = ~np.isnan(sample.values)
    values = np.where(present, sample.values, 0).astype(np.float64)
    mean = weights @ values / np.maximum(weights @ present, np.finfo(float).tiny)
    centred = (values - mean) * present * np.sqrt(weights)[:, None]

    if n_features <= MAX_EXACT_FEATURES:
        variances, vectors = np.linalg.eigh(centred.T @ centred)
        spreads, directions = np.sqrt(variances[::-1].clip(0)), vectors.T[::-1]
    else:
        from sklearn.utils.extmath import randomized_svd

        _, spreads, directions = randomized_svd(centred, n_axes, n_iter=n_iter, random_state=0)
    axes = np.zeros((n_axes, n_features))
    for axis, spread, direction in zip(axes, spreads, directions, strict=False):
        # The first of the largest entries is positive, whatever the rounding.
        axis[:] = spread * direction * np.sign(direction[np.abs(direction).round(4).argmax()])
    return Principal(mean, axes)
