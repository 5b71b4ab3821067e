"""A small figure of its prototype on each node, found pixel by pixel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NOTHING = -1


def bars(across: NDArray[Any], up: NDArray[Any], nodes: Any, shares: NDArray[Any]) -> Any:
    """The feature whose bar covers each pixel. Offsets from its node run from −1 to 1."""
    n_features = shares.shape[1]
    place = (across / 0.8 + 1) / 2 * n_features
    feature = np.clip(place, 0, n_features - 1).astype(int)
    height = (up / 0.7 + 1) / 2
    inside = (abs(across) < 0.8) & (height > 0) & (height < 0.05 + 0.95 * shares[nodes, feature])
    return np.where(inside, feature, NOTHING)


def pies(across: NDArray[Any], up: NDArray[Any], nodes: Any, shares: NDArray[Any]) -> Any:
    """Equal sectors, clockwise from the top, each with an area in proportion to its feature."""
    n_features = shares.shape[1]
    feature = (np.arctan2(across, up) / (2 * np.pi) % 1 * n_features).astype(int) % n_features
    inside = across**2 + up**2 < 0.9 * (0.03 + 0.97 * shares[nodes, feature])
    return np.where(inside, feature, NOTHING)


def spectra(centres: NDArray[Any], reach: float, prototypes: NDArray[Any]) -> NDArray[Any]:
    """Lines (node, feature, 2) through scaled prototypes, all on one vertical scale."""
    heights = np.clip(prototypes / max(np.quantile(abs(prototypes), 0.99), 1e-30), -1, 1)
    across = np.broadcast_to(np.linspace(-1, 1, prototypes.shape[1]), heights.shape)
    return centres[:, None] + 0.8 * reach * np.stack([across, heights], axis=-1)
