"""The geometry of Andrews curves, parallel coordinates and tours."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import expm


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


Frame = NDArray[np.float64]  # (feature, axis), with orthonormal columns

STEP = 0.05  # radians from one frame to the next


def all_orders(n_features: int) -> Iterator[tuple[int, ...]]:
    """Every order of the features, without ever listing them."""
    return permutations(range(n_features))


def wegman_orders(n_features: int) -> list[tuple[int, ...]]:
    """The fewest orders in which every two features are neighbours once (Wegman 1990)."""
    steps = np.arange(n_features)
    zigzag = np.cumsum(np.where(steps % 2, steps, -steps))
    return [tuple(((zigzag + j) % n_features).tolist()) for j in range((n_features + 1) // 2)]


def grand_tour(start: Frame, seed: int = 0) -> Iterator[Frame]:
    """Frames without end, along geodesics from `start` to random targets (Asimov 1985)."""
    rng = np.random.default_rng(seed)
    frame = start
    while True:
        yield frame
        leg = _rotation(frame, rng) if len(frame) == frame.shape[1] else _geodesic(frame, rng)
        yield from leg[:-1]
        frame = leg[-1]


def _geodesic(frame: Frame, rng: np.random.Generator) -> list[Frame]:
    target = np.linalg.qr(rng.normal(size=frame.shape)).Q
    left, cosines, right = np.linalg.svd(frame.T @ target)
    here = frame @ left
    away = target @ right.T - here * cosines
    sines = np.linalg.norm(away, axis=0)
    angles = np.arctan2(sines, cosines)
    away = np.divide(away, sines, out=np.zeros_like(away), where=sines > 1e-8)
    return [
        (here * np.cos(share * angles) + away * np.sin(share * angles)) @ left.T
        for share in _shares(float(np.linalg.norm(angles)))
    ]


def _rotation(frame: Frame, rng: np.random.Generator) -> list[Frame]:
    """A frame of all the features cannot change its span, so it turns within it."""
    noise = rng.normal(size=frame.shape)
    generator = noise - noise.T
    angle = float(np.linalg.norm(generator)) / np.sqrt(2)
    return [frame @ expm(share * generator) for share in _shares(angle)]


def _shares(angle: float) -> NDArray[np.float64]:
    """Even steps through a leg, the last at its end."""
    count = max(round(angle / STEP), 1)
    return np.arange(1, count + 1) / count


def principal_frame(values: NDArray[np.floating], n_axes: int) -> Frame:
    """The directions of most variance in centred (row, feature) values: where a tour starts."""
    filled = np.nan_to_num(values).astype(np.float64)
    filled = np.clip(filled, *np.quantile(filled, [0.01, 0.99], axis=0))  # lest outliers choose
    return np.linalg.eigh(filled.T @ filled).eigenvectors[:, ::-1][:, :n_axes]
