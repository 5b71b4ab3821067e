"""Seeded inputs for the benchmarks."""

import os
from pathlib import Path

import numpy as np
import pandas as pd


def sheet(n_rows, n_features=21, seed=0, n_axes=4):
    """A curved sheet with clumps and a little noise, in float32."""
    shape = np.random.default_rng(12345)
    clumps, bends = shape.normal(size=(12, n_axes)), shape.normal(size=(n_axes, 32))
    phases, mixing = shape.uniform(0, 2 * np.pi, 32), shape.normal(size=(32, n_features))
    rng = np.random.default_rng(seed)
    latent = clumps[rng.integers(12, size=n_rows)] + rng.normal(0, 0.4, (n_rows, n_axes))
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


def public(name):
    return Path(os.environ["ARMILLARY_DATA"]) / name


def quasars():
    """The SDSS DR5 quasars' colours, i magnitude and redshift, standardised."""
    table = pd.read_csv(public("survey/sdss_dr5_quasars.tab.gz"), sep=r"\s+")
    bands = table[[f"{band}_mag" for band in "ugriz"]].to_numpy()
    rows = np.c_[np.diff(bands), bands[:, 3], table.z][(bands > 0).all(1)]
    return ((rows - rows.mean(0)) / rows.std(0)).astype(np.float32)


def with_limits(rows, share=0.1):
    """Each column's highest values replaced by a bound, and the flags that say so."""
    bounds = np.quantile(rows, 1 - share, axis=0).astype(rows.dtype)
    return np.minimum(rows, bounds), (rows > bounds).astype(np.int8)


def split(rows, n_held_out, seed=0):
    shuffled = np.random.default_rng(seed).permutation(rows)
    return shuffled[n_held_out:], shuffled[:n_held_out]
