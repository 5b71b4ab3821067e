"""The maths of landmark Isomap (de Silva & Tenenbaum 2003).

A neighbour graph joins the anchors, which are a sample of the rows. Shortest paths from some of
them, the landmarks, are embedded by classical scaling. Any other row is then triangulated.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import eigsh
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.extmath import svd_flip

from armillary import progress
from armillary.errors import ArmillaryError
from armillary.kernels.compiler import compiled
from armillary.kernels.neighbors import Balls
from armillary.models.geometry import Indices
from armillary.stats.moments import Floats

MAX_SEARCHED_FEATURES = 64  # with more features, a brute-force search is faster than a tree
MAX_EDGES = 2**24
MAX_BRIDGED = 100
SOURCES_AT_ONCE = 128
SHORTEST = 1e-30  # the least edge length, because sparse matrices drop zeros
MAX_DENSE_LANDMARKS = 600
MIN_EIGENVALUE = 1e-6  # relative to the largest; smaller ones are float32 rounding
MAX_RESIDUAL_POINTS = 1000  # the most rows, and landmarks, that the residual variance uses


class Near(NamedTuple):
    """The (row, neighbour) nearest anchors, in order. An absent neighbour is infinitely far."""

    distances: Floats
    anchors: Indices


class Space(Protocol):
    """The anchors, which are the graph's vertices, and a way to find those nearest to a row."""

    @property
    def points(self) -> Floats: ...

    def near(self, rows: Floats, count: int) -> Near: ...

    def only(self, chosen: Indices) -> "Space": ...


@dataclass(frozen=True)
class Euclidean:
    points: Floats  # (anchor, feature)

    def near(self, rows: Floats, count: int) -> Near:
        count = min(count, len(self.points))
        if self.points.shape[1] > MAX_SEARCHED_FEATURES:
            search = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(self.points)
            return Near(*search.kneighbors(rows))
        return Near(*self._balls.nearest(rows, count))

    def only(self, chosen: Indices) -> "Euclidean":
        return Euclidean(self.points[chosen])

    @cached_property
    def _balls(self) -> Balls:
        return Balls.of(self.points)


@dataclass(frozen=True)
class Tabulated:
    """A space in which a row is its distances from all anchors, with NaN for unknown ones."""

    points: Floats  # (anchor, anchor); only the graph needs them
    columns: Any = Ellipsis

    def near(self, rows: Floats, count: int) -> Near:
        known = np.nan_to_num(rows[:, self.columns], nan=np.inf)
        anchors = known.argpartition(min(count, known.shape[1]) - 1, axis=1)[:, :count]
        order = np.take_along_axis(known, anchors, 1).argsort(axis=1, kind="stable")
        anchors = np.take_along_axis(anchors, order, 1)
        return Near(np.take_along_axis(known, anchors, 1).clip(0).astype(np.float64), anchors)

    def only(self, chosen: Indices) -> "Tabulated":
        return Tabulated(self.points, chosen)


def neighbour_graph(space: Space, n_neighbors: int, radius: float | None) -> csr_array:
    """Join each anchor to its nearest neighbours, or to all within `radius`, in both directions."""
    n_anchors, rows = len(space.points), np.arange(len(space.points))
    count, edges = (16 if radius else n_neighbors) + 1, []
    while len(rows):
        count = min(count, n_anchors)
        if len(rows) * count > MAX_EDGES:
            raise ArmillaryError(
                f"The graph would have over {MAX_EDGES:,} edges. Choose a smaller neighbourhood, "
                "or fewer anchors."
            )
        unfinished = []
        for some in np.array_split(rows, -(-len(rows) // 1024)):
            distances, anchors = space.near(space.points[some], count)
            joined = distances <= radius if radius else distances < np.inf
            more = joined[:, -1] & bool(radius and count < n_anchors)
            joined[more] = False
            edges.append((distances[joined], some.repeat(joined.sum(axis=1)), anchors[joined]))
            unfinished.append(some[more])
        rows, count = np.concatenate(unfinished), 4 * count
    return _undirected(n_anchors, *map(np.concatenate, zip(*edges, strict=True)))


def components(graph: csr_array) -> tuple[Indices, Indices]:
    """Return each anchor's connected component, and their sizes. The largest is number 0."""
    labels = connected_components(graph, directed=False)[1]
    order = np.argsort(-np.bincount(labels), kind="stable")
    return np.argsort(order)[labels], np.bincount(labels)[order]


def bridged(graph: csr_array, space: Space) -> csr_array:
    """Join each smaller component to its nearest other by the shortest link, until one is left."""
    labels, sizes = components(graph)
    if len(sizes) > MAX_BRIDGED:
        raise ArmillaryError(
            f"The graph has {len(sizes):,} components, and at most {MAX_BRIDGED} can be bridged. "
            "Choose a larger neighbourhood."
        )
    if len(sizes) == 1:
        return graph
    links = []
    for label in range(1, len(sizes)):
        inside, outside = np.flatnonzero(labels == label), np.flatnonzero(labels != label)
        distances, anchors = space.only(outside).near(space.points[inside], 1)
        at = distances.argmin()
        if np.isinf(distances[at, 0]):
            raise ArmillaryError("No known distance leaves one component, so it has no bridge.")
        links.append((distances[at, 0], inside[at], outside[anchors[at, 0]]))
    bridges = _undirected(len(labels), *map(np.array, zip(*links, strict=True)))
    return bridged(graph.maximum(bridges), space)


def shortest_paths(graph: csr_array, sources: Indices) -> NDArray[np.float32]:
    """Return (anchor, source) path lengths, which are infinite between components."""
    lengths = np.empty((graph.shape[0], len(sources)), np.float32)
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    with progress.bar("Finding paths", len(sources), "landmarks") as bar:
        for start in range(0, len(sources), SOURCES_AT_ONCE):
            some = sources[start : start + SOURCES_AT_ONCE]
            paths = np.full((len(order), len(some)), np.inf)
            paths[some, np.arange(len(some))] = 0
            _shorten(paths, graph.indptr, graph.indices, graph.data, order)
            lengths[:, start : start + len(some)] = paths
            bar.update(len(some))
    return lengths


@compiled
def _shorten(paths: Any, firsts: Any, ends: Any, lengths: Any, order: Any) -> None:
    """Run Bellman–Ford, which unlike Dijkstra's method can be vectorised over many sources.

    Sweeps alternate in direction, so that one sweep extends a path over many edges.
    """
    has_changed = np.ones(len(order), np.bool_)
    while has_changed.any():
        for anchor in order:
            if not has_changed[anchor]:
                continue
            has_changed[anchor], here = False, paths[anchor]
            for edge in range(firsts[anchor], firsts[anchor + 1]):
                there, length, is_shorter = paths[ends[edge]], lengths[edge], False
                for source in range(len(here)):
                    path = here[source] + length
                    is_shorter |= path < there[source]
                    there[source] = path if path < there[source] else there[source]
                has_changed[ends[edge]] |= is_shorter
        order = order[::-1].copy()


def _undirected(n_anchors: int, lengths: Floats, starts: Indices, ends: Indices) -> csr_array:
    graph = csr_array((lengths.clip(SHORTEST), (starts, ends)), shape=(n_anchors, n_anchors))
    return graph.maximum(graph.T).tocsr()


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
        """Return coordinates via each row's neighbours; NaN if the nearest is not embedded."""
        placed = np.isfinite(near.distances[:, 0] + self.geodesics[near.anchors[:, 0], 0])
        distances, anchors = near.distances[placed].astype(np.float32), near.anchors[placed]
        places = np.full((len(placed), self.projector.shape[1]), np.nan)
        axes = self.projector.T.copy()
        places[placed] = _triangulate(distances, anchors, self.geodesics, self.squares, axes)
        return places

    def residual_variance(self, members: Indices, landmarks: Indices, weights: Floats) -> Floats:
        """Return 1 − corr(geodesic, embedded distance)² for 1, 2… axes, over row–landmark pairs.

        Only the first `members` and `landmarks` are used, so they must be shuffled.
        """
        rows, ends = members[:MAX_RESIDUAL_POINTS], landmarks[:MAX_RESIDUAL_POINTS]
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
                weighted = other[end] * np.sqrt(squares[end])
                mean += weighted
                square += other[end] * squares[end]
                product += weighted * along[row, end]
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
