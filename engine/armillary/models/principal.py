"""The principal axes of a sample, which initialise the maps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import qr

from armillary.parallel.block import Block, weights_of

N_AXES, SPARE_AXES = 4, 10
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


def principal(sample: Block, n_axes: int = N_AXES, n_iter: int = 7) -> Principal:
    """Count missing values as the mean, and limits as values. Surplus axes are zero.

    The axes of a wide sample are approximate, and `n_iter` power iterations refine them.
    """
    n_features = sample.values.shape[1]
    sample = sample[: max(MAX_VALUES // n_features, 1000)]
    weights = weights_of(sample)
    weights = weights / weights.sum()
    centred, missing = sample.values.astype(np.float64), np.isnan(sample.values)
    centred[missing] = 0
    mean = weights @ centred
    if missing.any():
        mean /= np.maximum(weights @ ~missing, np.finfo(float).tiny)
    centred -= mean
    centred[missing] = 0
    centred *= np.sqrt(weights)[:, None]

    if n_features <= MAX_EXACT_FEATURES:
        variances, vectors = np.linalg.eigh(centred.T @ centred)
        found = (vectors * np.sqrt(variances.clip(0))).T
    else:
        lines = _leading_mixtures(centred.astype(sample.values.dtype, copy=False), n_axes, n_iter)
        found = np.linalg.eigh(lines @ lines.T)[1].T @ lines
    axes = np.zeros((n_axes, n_features))
    for axis, line in zip(axes, found[::-1], strict=False):
        # The first of the largest entries is positive, whatever the rounding.
        sizes = np.abs(line) / (np.linalg.norm(line) or 1)
        axis[:] = line * np.sign(line[sizes.round(4).argmax()])
    return Principal(mean, axes)


def _leading_mixtures(rows: NDArray[Any], n_axes: int, n_iter: int) -> NDArray[np.float64]:
    """Mix the rows into a few lines with nearly the same leading axes (Halko et al. 2011)."""
    shape = n_axes + SPARE_AXES, rows.shape[1]
    lines = np.random.default_rng(0).standard_normal(shape).astype(rows.dtype)
    for _ in range(n_iter + 1):
        lines = qr(rows @ lines.T, mode="economic", check_finite=False)[0].T @ rows
    return lines.astype(np.float64)
