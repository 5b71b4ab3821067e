"""Rows as curves: Andrews' Fourier series, and parallel coordinates."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.analysis.places.spaces import Window


def andrews_angles(n_features: int) -> NDArray[np.float64]:
    """Enough points on [−π, π] for the fastest term to look smooth."""
    return np.linspace(-np.pi, np.pi, min(max(6 * n_features, 64), 256) + 1)


def andrews(values: NDArray[Any], angles: NDArray[Any]) -> NDArray[Any]:
    """t₁/√2 + t₂ sin θ + t₃ cos θ + t₄ sin 2θ + …, (row, angle). A missing term is left out."""
    term = np.arange(values.shape[1])[:, None]
    phase = (term + 1) // 2 * angles
    table = np.where(term % 2, np.sin(phase), np.cos(phase))
    table[0] = np.sqrt(0.5)
    return np.nan_to_num(values) @ table


def usual_ranges(values: NDArray[Any]) -> NDArray[np.float64]:
    """(2, feature): the ends of each axis. They leave out far outliers, and never meet."""
    filled = np.where(np.isnan(values).all(axis=0), 0, values).astype(np.float64)
    low, high = np.nanquantile(filled, [0.001, 0.999] if len(values) > 1000 else [0, 1], axis=0)
    return np.array([low, high]) + np.outer([-0.5, 0.5], low == high)


def between(values: NDArray[Any], low: Any, high: Any) -> NDArray[Any]:
    """Heights on parallel axes that run from `low` (0) to `high` (1). Gaps stay gaps."""
    return (values - low) / (high - low)


def rasterize(
    xs: NDArray[Any], heights: NDArray[Any], amounts: NDArray[Any] | None, window: Window
) -> NDArray[np.float32]:
    """Totals by pixel, as in `raster`, of lines through `heights` (row, point). NaN breaks them."""
    import datashader as ds  # slow to load, and only curves need it

    depth = 1 if amounts is None else 4
    if not len(heights):
        return np.zeros((window.height, window.width, depth), np.float32)
    # As one long line with breaks: Datashader would compile anew for each number of columns.
    lifted = np.column_stack([heights, np.full(len(heights), np.nan)])
    columns = {"x": np.tile(np.append(xs, np.nan), len(heights)), "y": lifted.ravel()}
    sums = {"rows": ds.count()}
    if amounts is not None:
        for name, amount in zip("abc", amounts[:, 1:].T, strict=True):
            columns[name], sums[name] = amount.repeat(len(xs) + 1), ds.sum(name)
    canvas = ds.Canvas(window.width, window.height, window.x, window.y)
    totals = canvas.line(pd.DataFrame(columns, dtype=np.float64), "x", "y", ds.summary(**sums))
    return np.nan_to_num(np.stack([totals[name].values for name in sums], -1, dtype=np.float32))
