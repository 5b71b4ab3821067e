"""Where a map's nodes lie, and which are neighbours. Training, scores and plots all use this."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull, KDTree

from armillary.kernels.charts import Charts
from armillary.stats.moments import Floats

Indices = NDArray[np.intp]

ROW_HEIGHT = math.sqrt(3) / 2  # of a hexagonal lattice
# Of the local projection. Lengths are in node spacings, and squares in those among the data.
N_CANDIDATES, CANDIDATE_RADIUS, TANGENT_RADIUS = 9, 1.6, 0.8
RIDGE, REACH, WIDTH = 0.01, 4.0, 1.0  # a stronger ridge or a shorter reach shows the lattice


@dataclass(frozen=True)
class Geometry:
    """A grid on a plane or a torus, or a Fibonacci lattice on the unit sphere.

    A grid's nodes are in row-major order, with x along a row. They lie one unit apart, or if
    `normalized` they span [−1, 1]². A hexagonal grid shifts its odd rows by half a step.
    """

    surface: str
    n_nodes: int
    shape: tuple[int, int] | None = None  # (rows, columns)
    hexagonal: bool = False
    normalized: bool = False
    rotation: tuple[float, ...] | None = None  # of a sphere: a 3 × 3 matrix, row by row

    @classmethod
    def grid(cls, shape: Any, surface: str = "plane", **layout: Any) -> Self:
        rows, columns = map(int, shape)
        return cls(surface, rows * columns, (rows, columns), **layout)

    @cached_property
    def points(self) -> Floats:
        """The nodes' coordinates, with shape (node, axis)."""
        index = np.arange(self.n_nodes)
        if self.shape is None:
            height = 1 - (2 * index + 1) / self.n_nodes
            longitude = index * math.pi * (3 - math.sqrt(5))
            radius = np.sqrt(1 - height**2)
            points = np.stack([radius * np.cos(longitude), radius * np.sin(longitude), height], 1)
            return points if self.rotation is None else points @ np.reshape(self.rotation, (3, 3))
        row, column = np.divmod(index, self.shape[1])
        steps = np.stack([column + 0.5 * self.hexagonal * (row % 2), row], 1)
        return steps * self.spacing - self.normalized

    @cached_property
    def spacing(self) -> Floats:
        """The step along each axis; on a sphere, the RMS chord to the nearest node."""
        if self.shape is None:
            chords = np.full(self.n_nodes, np.inf)
            lengths = np.linalg.norm(self.offsets(*self.edges.T), axis=1)
            np.minimum.at(chords, self.edges, lengths[:, None])
            return np.full(3, math.sqrt(np.mean(chords**2)))
        if self.normalized:
            return 2 / (np.array(self.shape[::-1]) - 1)
        return np.array([1, ROW_HEIGHT if self.hexagonal else 1.0])

    @property
    def period(self) -> Floats | None:
        return self.spacing * self.shape[::-1] if self.shape and self.surface == "torus" else None

    @property
    def cell(self) -> Floats | None:
        """The corners of a grid node's cell, relative to the node."""
        if self.shape is None:
            return None
        if not self.hexagonal:
            return np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * self.spacing / 2
        angles = np.radians(np.arange(30, 390, 60))
        return np.stack([np.cos(angles), np.sin(angles)], 1) / math.sqrt(3)

    @property
    def cell_area(self) -> float:
        return 4 * math.pi / self.n_nodes if self.shape is None else float(self.spacing.prod())

    @cached_property
    def extent(self) -> Floats | None:
        """((left, right), (low, high)) of a plane with its cells, or of one period of a torus."""
        if self.cell is None:
            return None
        low, high = self.points.min(0), self.points.max(0)
        margin = self.cell.max(0) if self.period is None else (self.period - (high - low)) / 2
        return np.stack([low - margin, high + margin], 1)

    @cached_property
    def triangles(self) -> Indices:
        """The corners of the faces that cover the surface, with shape (face, 3)."""
        if self.shape is None:
            return np.sort(ConvexHull(self.points).simplices.astype(np.intp), axis=1)
        here, right, above, diagonal = (self._shifted(*step) for step in np.ndindex(2, 2))
        leans_right = (self.hexagonal & (here // self.shape[1] % 2 == 1))[:, None]
        first = np.where(leans_right, np.c_[here, right, diagonal], np.c_[here, right, above])
        second = np.where(leans_right, np.c_[here, diagonal, above], np.c_[right, diagonal, above])
        return _distinct(np.concatenate([first, second]))

    @cached_property
    def edges(self) -> Indices:
        """The (edge, 2) neighbours: four per node in a rectangular grid, else about six."""
        if self.shape is None or (self.hexagonal and len(self.triangles)):
            return _distinct(self.triangles[:, [[0, 1], [1, 2], [0, 2]]].reshape(-1, 2))
        here = self._shifted(0, 0)
        return _distinct(np.r_[np.c_[here, self._shifted(0, 1)], np.c_[here, self._shifted(1, 0)]])

    @cached_property
    def fans(self) -> Indices:
        """The (node, face, 2) other corners of the faces at each node, padded with the node."""
        faces = self.triangles if len(self.triangles) else self.edges[:, [0, 1, 1]]
        corners = np.concatenate([np.roll(faces, shift, axis=1) for shift in range(3)])
        corners = corners[corners[:, 0].argsort(kind="stable")]
        slots = np.arange(len(corners)) - np.searchsorted(corners[:, 0], corners[:, 0])
        fans = np.tile(np.arange(self.n_nodes)[:, None, None], (1, slots.max() + 1, 2))
        fans[corners[:, 0], slots] = corners[:, 1:]
        return fans

    def offsets(self, origins: Any, targets: Any) -> Floats:
        """Return the shortest displacements between nodes, which may wrap around a torus."""
        return shortest(self.points[targets] - self.points[origins], self.period)

    def adjacent(self, first: Any, second: Any) -> NDArray[np.bool_]:
        """Return whether cells of a unit grid touch, even if only at a corner."""
        offsets = self.offsets(first, second)
        return np.einsum("na,na->n", offsets, offsets) < 2.5

    def settle(self, places: Floats) -> Floats:
        """Move points back onto the unit sphere, or into one period of the torus."""
        if self.extent is None:
            return places / np.linalg.norm(places, axis=1, keepdims=True)
        if self.period is None:
            return places
        return (places - self.extent[:, 0]) % self.period + self.extent[:, 0]

    def confine(self, places: Floats) -> Floats:
        """Settle places, and squeeze those beyond a plane's outer nodes into the nodes' cells."""
        if self.extent is None or self.period is not None:
            return self.settle(places)
        for column, nodes, (_, edge) in zip(places.T, self.points.T, self.extent, strict=True):
            beyond = np.flatnonzero((column < nodes.min()) | (column > nodes.max()))
            rim = column[beyond].clip(nodes.min(), nodes.max())
            excess = column[beyond] - rim
            column[beyond] = rim + excess / np.sqrt(1 + (excess / (edge - nodes.max())) ** 2)
        return places

    def charts(self, nodes: Floats) -> Charts:
        """Regress the values of the nodes around each node on their places."""
        unit = np.ones(2) if self.shape and not self.normalized else self.spacing
        points = (self.points - self.points.min(0)) / unit
        tree = KDTree(points, boxsize=self.period)
        lengths, near = tree.query(points, range(1, min(N_CANDIDATES, self.n_nodes) + 1))
        offsets, frames = self.offsets(np.c_[: self.n_nodes], near), self.frames(self.points)

        weights = np.exp(-0.5 * (lengths / TANGENT_RADIUS) ** 2) * (lengths < CANDIDATE_RADIUS)
        weights /= weights.sum(1, keepdims=True)
        steps = (offsets / unit) @ frames.mT
        steps -= weights[:, None] @ steps
        weighted = (weights[..., None] * steps).mT
        # A map of one row has no slope across it.
        slopes = np.linalg.solve(weighted @ steps + 1e-9 * np.eye(2), weighted)
        tangents = np.zeros((self.n_nodes, 2, nodes.shape[1]))
        for rank, others in enumerate(near.T):
            tangents += slopes[..., rank, None] * (nodes[others] - nodes)[:, None]
        squares = np.einsum("kad,kad->k", tangents, tangents) / 2
        return Charts(
            self.points,
            np.where(lengths < CANDIDATE_RADIUS, near, -1).astype(np.int32),
            tangents.astype(np.float32),
            RIDGE * squares,
            np.full(self.n_nodes, REACH),
            WIDTH * np.vecdot(weights, squares[near]),
            frames * unit,
            offsets,
        )

    def frames(self, places: Floats) -> Floats:
        """Return (point, 2, axis) orthonormal directions along the surface."""
        if self.shape is not None:
            return np.broadcast_to(np.eye(2), (len(places), 2, 2))
        first = np.cross(places, np.eye(3)[np.abs(places).argmin(1)])
        first /= np.linalg.norm(first, axis=1, keepdims=True)
        return np.stack([first, np.cross(places, first)], 1)

    def points_on(self, other: "Geometry") -> Floats:
        """Return where these nodes would lie on another map of the same surface."""
        if self.shape is None:
            return self.points
        shares = (self.points - self.points.min(0)) / np.maximum(np.ptp(self.points, axis=0), 1)
        return other.points.min(0) + shares * np.ptp(other.points, axis=0)

    def _shifted(self, up: int, right: int) -> Indices:
        """Return the node at that offset from each node; −1 beyond the edge of a plane."""
        assert self.shape
        nodes = np.arange(self.n_nodes).reshape(self.shape)
        if self.surface == "torus":
            return np.roll(nodes, (-up, -right), (0, 1)).ravel()
        return np.pad(nodes[up:, right:], ((0, up), (0, right)), constant_values=-1).ravel()


def shortest(steps: Floats, period: Any) -> Floats:
    return steps if period is None else steps - period * np.rint(steps / period)


def _distinct(corners: Indices) -> Indices:
    """Return the distinct edges or faces, without those that leave the grid or collapse."""
    corners = np.sort(corners, axis=1)
    return np.unique(corners[(corners[:, 0] >= 0) & np.diff(corners, axis=1).all(1)], axis=0)
