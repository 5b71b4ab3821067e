"""How well a mixture of Gaussians, one for each cluster, accounts for the rows."""

from typing import Any

import numpy as np
from scipy.special import gammaln, logsumexp, multigammaln

from armillary.models.clustering.moments import Groups
from armillary.models.geometry import Floats

ALIKENESS = np.array([1, 4, 16, 64, 256, 1e5])  # prior rows that pull the covariances together


def evidence(pieces: Groups, labels: Any, ridge: Floats) -> float:
    """The log probability of the rows if each cluster is Gaussian, plus a constant.

    Shares, means and covariances are integrated out; the last under an inverse Wishart prior about
    the pooled covariance. One Gaussian always beats its own halves.
    """
    clusters = pieces.pooled(labels)
    counts, (n_clusters, n_axes) = clusters.weight, clusters.total.shape
    n_rows, free = counts.sum(), np.maximum(counts - 1, 0)
    overall = clusters.whole.scatter / n_rows
    scatter = clusters.scatter + free[:, None, None] * ridge
    shared = clusters.scatter.sum(0) / max(n_rows - n_clusters, 1) + ridge
    whiten = np.linalg.inv(np.linalg.cholesky(shared))
    own, between = (np.linalg.eigvalsh(whiten @ m @ whiten.T).clip(0) for m in (scatter, overall))

    priors = (n_axes + ALIKENESS)[:, None]
    fits = np.sum(
        multigammaln((priors + free) / 2, n_axes)
        - multigammaln(priors / 2, n_axes)
        - n_axes * free / 2 * np.log(priors / 2)
        - (priors + free) / 2 * np.log1p(own / priors[..., None]).sum(2),
        axis=1,
    )
    volume = n_rows * np.log(whiten.diagonal()).sum()
    means = -0.5 * (np.log1p(np.outer(counts, between)).sum() + n_clusters * n_axes)
    shares = gammaln(counts + 1).sum() + gammaln(n_clusters) - gammaln(n_rows + n_clusters)
    renumberings, prior = gammaln(n_clusters + 1), priors[fits.argmax()]
    covariances = (scatter + prior * shared) / (free + prior)[:, None, None]
    overlap = _overlap(pieces, labels, clusters, covariances)
    return float(fits.max() + volume + means + shares + renumberings + overlap)


def _overlap(pieces: Groups, labels: Any, clusters: Groups, covariances: Floats) -> float:
    """What the pieces gain if they may belong to any cluster, and not only to their own."""
    precisions = np.linalg.inv(covariances)
    pulls = np.matvec(precisions, clusters.means)
    traces = pieces.products.reshape(len(pieces), -1) @ precisions.reshape(len(clusters), -1).T
    squares = (traces - 2 * pieces.total @ pulls.T) / pieces.weight[:, None]
    offsets = np.vecdot(pulls, clusters.means) + np.linalg.slogdet(covariances)[1]
    logs = np.log(clusters.weight) - (squares + offsets) / 2
    return float(pieces.weight @ (logsumexp(logs, axis=1) - logs[np.arange(len(logs)), labels]))
