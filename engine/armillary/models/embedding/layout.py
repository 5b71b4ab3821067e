"""The graph of the nodes' neighbours, and its layout in a plane by a weighted, anchored t-SNE."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.spatial import Delaunay, KDTree
from scipy.spatial.distance import cdist

from armillary import progress
from armillary.kernels.forces import PADDING, attract, repel
from armillary.models.geometry import Indices
from armillary.models.principal import principal
from armillary.parallel.block import Block
from armillary.parallel.blocks import on_threads
from armillary.stats.moments import Floats

BISECTIONS = 11
MAX_WIDENING = 2.0  # of a node's kernel over its neighbours' median, so that it spans no gap
MIN_AFFINITY = 1e-3  # of a node's total; weaker links are dropped
LANDMARKS, SCALING_STEPS, SMOOTHING_STEPS = 256, 20, 5
MAX_RADIUS = 4.0  # of an anchor, in mean radii, so that outliers do not shrink the picture
STEPS, EXAGGERATED_STEPS, EXAGGERATION, MOMENTUM = 250, 60, 4.0, 0.85
GAP_SPACINGS, GAP_PER_SHARE = 1.5, 25.0  # 0.1% of the rows may lie 2.5% of the width away
NODES_PER_TASK = 32 * PADDING
CELL_RADIUS = 1.5  # spacings
TINY = 1e-12


def affinities(squares: Floats, neighbors: Indices, perplexity: float, masses: Floats) -> csr_array:
    """Return t-SNE's symmetric (node, node) affinities, in proportion to both nodes' masses.

    `squares` and `neighbors` are (node, neighbour), and start with the node itself. What it gives
    to itself is dropped, so a tight population on a single node is only weakly tied to any other.
    """
    excess = (squares - squares.min(1, keepdims=True)).astype(np.float32)
    usual = np.median(excess[:, 1:], axis=1, keepdims=True) + np.float32(TINY)
    excess = np.minimum(excess, 1e6 * usual) / usual
    log_precision, step = np.ones_like(usual), 4.0

    for _ in range(BISECTIONS):
        energy = np.minimum(np.exp(log_precision) * excess, 60)
        weights = np.exp(-energy)
        total = weights.sum(1)
        entropy = np.log(total) + np.vecdot(weights, energy) / total
        log_precision[:, 0] += np.where(entropy > np.log(perplexity), step, -step)
        step /= 2
    around = np.median((log_precision - np.log(usual))[neighbors, 0], axis=1, keepdims=True)
    log_precision = np.maximum(log_precision, around + np.log(usual / MAX_WIDENING)).clip(max=30)

    shares = masses[neighbors] * np.exp(-np.minimum(np.exp(log_precision) * excess, 60))
    shares /= shares.sum(1, keepdims=True)
    shares[:, 0] = 0
    nodes, ranks = np.nonzero(shares > MIN_AFFINITY)
    links = masses[nodes] * shares[nodes, ranks] / 2, (nodes, neighbors[nodes, ranks])
    graph = csr_array(links, (len(masses),) * 2)
    return (graph + graph.T).astype(np.float32)


def anchors(nodes: Floats, masses: Floats, graph: csr_array) -> Floats:
    """Return (node, 2) places that keep the large distances, with a mean radius of 1.

    They lie halfway between the principal plane and a metric scaling, which also separates
    populations that differ only along later axes.
    """
    shuffled = np.random.default_rng(0).permutation(len(nodes))  # wide tables use only the first
    mean, axes = principal(Block(nodes, weights=masses)[shuffled], 2)
    plane = (nodes - mean) @ axes.T / (np.linalg.norm(axes, axis=1) + TINY)
    marks = np.searchsorted(masses.cumsum(), (np.arange(LANDMARKS) + 0.5) / LANDMARKS)
    wanted, places = cdist(nodes, nodes[marks]), plane
    for _ in range(SCALING_STEPS):  # Guttman's transform
        found = cdist(places, places[marks])
        ratios = np.divide(wanted, found, out=found, where=found > 1e-6 * wanted)
        pulls = ratios.sum(1)[:, None] * places - ratios @ places[marks]
        places = places[marks].mean(0) + pulls / LANDMARKS
    places = plane + places
    links = diags_array(1 / masses) @ graph
    degrees = links.sum(1)[:, None]
    for _ in range(SMOOTHING_STEPS):  # neighbours with distant anchors would be torn apart
        places += (links @ places - degrees * places) / np.maximum(degrees, 1)
    places -= masses @ places
    radii = np.hypot(*places.T) + TINY
    places /= np.hypot(radii, MAX_RADIUS * masses @ radii)[:, None]
    places -= masses @ places
    return places / (masses @ np.hypot(*places.T) + TINY)


def lay_out(graph: csr_array, masses: Floats, anchored_at: Floats, arrangement: float) -> Floats:
    """Return (node, 2) places by gradient descent with t-SNE's gains and early exaggeration.

    Each node is also pulled towards its anchor, enlarged to the layout's current size.
    """
    links = csr_array(diags_array(1 / masses) @ graph, dtype=np.float32)
    parts = links.indptr.astype(np.int32), links.indices.astype(np.int32), links.data
    stiffness, n_nodes = np.maximum(links.sum(1), 1), len(masses)
    target = np.ascontiguousarray(anchored_at.T, np.float32)
    padded = np.pad(target, ((0, 0), (0, -n_nodes % PADDING)))
    padded_masses = np.pad(masses.astype(np.float32), (0, -n_nodes % PADDING))
    places, weights = padded[:, :n_nodes], padded_masses[:n_nodes]
    pushes, pulls = np.empty((3, len(padded_masses)), np.float32), np.empty_like(target)
    velocity, gains = np.zeros_like(target), np.ones_like(target)
    spans = list(pairwise([*range(0, n_nodes, NODES_PER_TASK), len(padded_masses)]))
    with progress.bar("Laying out", STEPS, "steps") as bar:
        for step in range(STEPS):
            exaggeration = EXAGGERATION ** max(1 - step / EXAGGERATED_STEPS, 0)
            list(on_threads(partial(repel, padded, padded_masses, pushes), spans))
            attract(padded, *parts, pulls)
            force = exaggeration * pulls + pushes[:2, :n_nodes] / (weights @ pushes[2, :n_nodes])
            force += arrangement * _anchor_force(places, target, weights)
            gains = np.where(force * velocity > 0, gains + 0.2, np.maximum(0.8 * gains, 0.01))
            velocity = MOMENTUM * velocity + gains * force / (exaggeration * stiffness)
            places += velocity
            places -= (places @ weights)[:, None]
            bar.update()
    return places.T.astype(np.float64, order="C")


def drawn_in(places: Floats, masses: Floats) -> Floats:
    """Narrow the empty strips that only a few rows lie beyond, so that the rest fills the frame.

    Each island moves as a whole, and the nodes keep their order along both axes.
    """
    width, moved = 4 * masses @ np.hypot(*places.T), places.copy()
    for along in moved.T:
        order = along.argsort()
        gaps, before = np.diff(along[order]), masses[order].cumsum()[:-1]
        beyond = np.minimum(before, 1 - before)
        widest = width * np.maximum(GAP_PER_SHARE * beyond, GAP_SPACINGS / np.sqrt(len(masses)))
        along[order[1:]] -= (gaps - widest).clip(0).cumsum()
    return moved - masses @ moved


def _anchor_force(places: Any, target: Any, masses: Any) -> Any:
    """A bounded pull that, like t-SNE's forces, weakens as the layout grows, and keeps its size."""
    squares = (places**2).sum(0)
    size = masses @ np.sqrt(squares) + TINY
    offsets = target - places / size
    force = offsets / (np.sqrt(1 + (offsets**2).sum(0)) * max(size, 1))
    return force - places * ((force * places).sum(0) @ masses / (squares @ masses + TINY))


@dataclass(frozen=True)
class FreeGeometry:
    """Nodes anywhere in a plane, with the part of `Geometry` that analyses and views use."""

    points: Floats  # (node, 2)
    step: float  # the usual distance between neighbouring nodes
    shape: None = None

    surface: ClassVar[str] = "plane"
    period: ClassVar[None] = None

    @property
    def n_nodes(self) -> int:
        return len(self.points)

    @property
    def spacing(self) -> Floats:
        return np.full(2, self.step)

    @property
    def cell(self) -> Floats:
        """The corners of the area about a node. Places in no node's area are off the map."""
        angles = np.radians(np.arange(0, 360, 30))
        return CELL_RADIUS * self.step * np.stack([np.cos(angles), np.sin(angles)], 1)

    @cached_property
    def cell_area(self) -> Floats:
        """Each node's share of the plane, estimated from its distance to its nearest few."""
        count = min(6, self.n_nodes - 1)
        radii = KDTree(self.points).query(self.points, [count + 1])[0][:, 0]
        return np.pi * np.maximum(radii, self.step / 100) ** 2 / count

    @property
    def extent(self) -> Floats:
        margin = CELL_RADIUS * self.step
        return np.stack([self.points.min(0) - margin, self.points.max(0) + margin], 1)

    @cached_property
    def edges(self) -> Indices:
        """The (edge, 2) neighbours in the plane. They join all nodes, across any gaps."""
        if self.n_nodes < 4:
            return np.column_stack(np.triu_indices(self.n_nodes, 1))
        # Joggling keeps nodes that coincide or lie on a line.
        faces = np.sort(Delaunay(self.points, qhull_options="QJ").simplices.astype(np.intp))
        return np.unique(faces[:, [[0, 1], [1, 2], [0, 2]]].reshape(-1, 2), axis=0)

    def settle(self, places: Floats) -> Floats:
        return places
