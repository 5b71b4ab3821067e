"""Seeded inputs for the benchmarks."""

import numpy as np


def sheet(n_rows, n_features=21, seed=0):
    """A curved 4-D sheet with clumps and a little noise, in float32."""
    shape = np.random.default_rng(12345)
    clumps, bends = shape.normal(size=(12, 4)), shape.normal(size=(4, 32))
    phases, mixing = shape.uniform(0, 2 * np.pi, 32), shape.normal(size=(32, n_features))
    rng = np.random.default_rng(seed)
    latent = clumps[rng.integers(12, size=n_rows)] + rng.normal(0, 0.4, (n_rows, 4))
    rows = np.sin(0.5 * latent @ bends + phases) @ mixing / 4
    return (rows + rng.normal(0, 0.05, rows.shape)).astype(np.float32)


def noise(n_rows, n_features=21, seed=0):
    """One round Gaussian: nothing for pruning to exploit."""
    return np.random.default_rng(seed).standard_normal((n_rows, n_features), np.float32)


def with_gaps(rows, share=0.3, seed=1):
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, np.nan, rows)


def with_errors(rows, seed=1):
    """Noisier rows, and their errors: log-normal about a tenth of the rows' spread."""
    rng = np.random.default_rng(seed)
    errors = (0.1 * rows.std() * rng.lognormal(0, 0.5, rows.shape)).astype(np.float32)
    return rows + errors * rng.standard_normal(rows.shape, np.float32), errors
