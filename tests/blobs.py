"""Gaussians of unequal size and spread."""

import numpy as np


def blobs(n_rows=2000, n_features=6, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(5, n_rows, p=[0.45, 0.27, 0.16, 0.1, 0.02])
    centres = 8 * np.linalg.qr(rng.normal(size=(n_features, n_features)))[0][:5]
    spreads = np.array([1.5, 0.5, 1, 0.7, 0.3])[labels, None]
    return centres[labels] + spreads * rng.normal(size=(n_rows, n_features)), labels
