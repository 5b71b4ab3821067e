"""Classical scaling of landmarks, and any row's place among them (de Silva & Tenenbaum 2003)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.sparse.linalg import eigsh
from sklearn.utils.extmath import svd_flip

from armillary.kernels.compiler import compiled
from armillary.models.geometry import Floats
from armillary.models.isomap.geodesics import Indices, Near

MAX_DENSE_LANDMARKS = 600
MIN_EIGENVALUE = 1e-6  # over the largest: less is the rounding of float32 paths
MAX_JUDGED = 1000  # rows, and landmarks


@dataclass(frozen=True)
class Triangulation:
    """A row with geodesic distances γ from the landmarks lies at (γ² − squares) @ projector."""

    geodesics: NDArray[np.float32]  # (anchor, landmark); infinite for one that is not embedded
    squares: Floats  # (landmark,): the mean of γ² over the landmarks
    projector: Floats  # (landmark, axis); 0 for an axis that the distances do not have

    @classmethod
    def of(cls, geodesics: Any, landmarks: Indices, weights: Floats, n_axes: int) -> Self:
        """Diagonalise −½ W^½ H Γ² Hᵀ W^½, where H takes out the weighted mean."""
        shares = weights[landmarks] / weights[landmarks].sum()
        kernel = np.square(geodesics[landmarks], dtype=np.float64)
        squares, roots = shares @ kernel, np.sqrt(shares)
        kernel -= squares
        kernel -= (kernel @ shares)[:, None]
        kernel *= -0.5 * roots
        kernel *= roots[:, None]
        values, vectors = _leading(kernel, min(n_axes, len(landmarks) - 1))
        kept = values > MIN_EIGENVALUE * values[0]
        vectors, _ = svd_flip(vectors[:, kept] / roots[:, None], None)
        projector = np.zeros((len(landmarks), n_axes))
        projector[:, : kept.sum()] = -0.5 * shares[:, None] * vectors / np.sqrt(values[kept])
        return cls(geodesics, squares, projector)

    def place(self, near: Near) -> Floats:
        """Paths lead through a row's neighbours. It is unplaced if the nearest is not embedded."""
        placed = np.isfinite(near.distances[:, 0] + self.geodesics[near.anchors[:, 0], 0])
        distances, anchors = near.distances[placed].astype(np.float32), near.anchors[placed]
        places = np.full((len(placed), self.projector.shape[1]), np.nan)
        axes = self.projector.T.copy()
        places[placed] = _triangulate(distances, anchors, self.geodesics, self.squares, axes)
        return places

    def residual_variance(self, members: Indices, landmarks: Indices, weights: Floats) -> Floats:
        """1 − corr(geodesic, embedded distance)² with 1, 2… axes, over row–landmark pairs.

        The first of the `members` and `landmarks` stand for all, so shuffle them.
        """
        rows, ends = members[:MAX_JUDGED], landmarks[:MAX_JUDGED]
        ours, theirs = (self.place(Near(np.zeros((len(a), 1)), a[:, None])) for a in (rows, ends))
        own, other = (weights[some] / weights[some].sum() for some in (rows, ends))
        along = self.geodesics[rows, : len(ends)].astype(np.float64)
        along -= own @ along @ other
        mean, square, product = _straight_moments(ours, theirs.T.copy(), along, own, other)
        return np.clip(1 - product**2 / ((square - mean**2) * (own @ along**2 @ other)), 0, 1)


def _leading(kernel: Floats, count: int) -> tuple[Floats, Floats]:
    size = len(kernel)
    if size <= MAX_DENSE_LANDMARKS or 4 * count > size:
        values, vectors = eigh(kernel, subset_by_index=(size - count, size - 1))
    else:
        start = np.random.default_rng(0).normal(size=size)
        values, vectors = eigsh(kernel, count, which="LA", v0=start)
    return values[::-1], vectors[:, ::-1]


@partial(compiled, fastmath={"reassoc", "contract"})
def _straight_moments(rows: Any, ends: Any, along: Any, own: Any, other: Any) -> Any:
    """(3, axis): the weighted means of d, d² and d × `along`, where d uses the axes so far."""
    moments, squares = np.zeros((3, len(ends))), np.empty(len(other))
    for row in range(len(rows)):
        squares[:] = 0
        for axis in range(len(ends)):
            place, mean, square, product = rows[row, axis], 0.0, 0.0, 0.0
            for end in range(len(squares)):
                squares[end] += (ends[axis, end] - place) ** 2
            for end in range(len(squares)):
                weighed = other[end] * np.sqrt(squares[end])
                mean += weighed
                square += other[end] * squares[end]
                product += weighed * along[row, end]
            moments[0, axis] += own[row] * mean
            moments[1, axis] += own[row] * square
            moments[2, axis] += own[row] * product
    return moments


@partial(compiled, fastmath={"reassoc", "contract"})
def _triangulate(distances: Any, anchors: Any, geodesics: Any, squares: Any, axes: Any) -> Any:
    places, paths = np.empty((len(anchors), len(axes))), np.empty(len(squares), np.float32)
    for row in range(len(anchors)):
        paths[:] = np.inf
        for neighbour in range(anchors.shape[1]):
            first, onward = distances[row, neighbour], geodesics[anchors[row, neighbour]]
            for landmark in range(len(paths)):
                length = first + onward[landmark]
                paths[landmark] = length if length < paths[landmark] else paths[landmark]
        for axis in range(len(axes)):
            total = 0.0
            for landmark in range(len(paths)):
                excess = np.float64(paths[landmark]) ** 2 - squares[landmark]
                total += excess * axes[axis, landmark]
            places[row, axis] = total
    return places
