"""Rows whose truth is known."""

import numpy as np


def sheet(n_rows, n_features=6, noise=0.1, seed=0):
    """Rows scattered about a gently curved sheet, and their places on it before the scatter."""
    shape, rng = np.random.default_rng(99), np.random.default_rng(seed)
    latent = rng.uniform(-1, 1, (n_rows, 2))
    clean = 1.5 * np.sin(latent @ shape.normal(0, 0.9, (2, n_features)) + np.arange(n_features) / 4)
    return clean + rng.normal(0, noise, clean.shape), clean


def with_gaps(rows, share=0.25, seed=1):
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, np.nan, rows)
