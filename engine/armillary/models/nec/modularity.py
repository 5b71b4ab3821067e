"""Clusters as communities in a graph of the nodes' neighbours.

Modularity cuts every large group into pieces, and overlooks very small ones. So unless a
resolution is given, small islands are set apart, and pieces that are not separated are merged.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.neighbors import NearestNeighbors

from armillary.kernels.compiler import compiled
from armillary.models.geometry import Indices
from armillary.models.nec.cut import (
    CLUSTER_PENALTY,
    MIN_GAIN,
    Pieces,
    build_tree,
    evidence,
    ridge_for,
)
from armillary.models.nec.linkage import (
    WARD_OF_ROWS,
    Separation,
    Ward,
    agglomerate,
    merges_of,
    owners,
    renumbered,
    separated,
)
from armillary.models.nec.node_moments import Groups, membership, n_axes_for
from armillary.models.nec.tree import ClusterTree, count_seeds
from armillary.stats.moments import Floats

MODULARITY = "modularity"
NEIGHBOR_ROWS, MIN_NEIGHBORS = 20, 5  # a node is linked to nodes that hold about this many rows
MAX_SWEEPS = 50
MIN_SEPARATION = 3.5  # any two parts of a flat density on a line have √12 = 3.46
ISLAND_SEPARATION = 5.0
MIN_CLUSTER_ROWS = 10
MIN_GRAPH_ROWS = 200  # with fewer, a row's neighbours would reach into other groups
MIN_SAMPLES_PER_CLUSTER = 3  # on average, in such a short table
SIGNAL_RATIO = 1.3  # of an axis's variance to the median one's


def modularity_tree(
    groups: Groups, nodes: Floats, edges: Indices, resolution: float | None
) -> ClusterTree:
    """Build a tree whose chosen cut is the communities. Above and below that cut it is NEC's.

    With too few rows for a graph, it is NEC's own tree, or Ward's if features outnumber the rows.
    """

    def grow(groups: Groups, method: str, labels: Indices | None = None) -> ClusterTree:
        merges = merges_of(groups, nodes, edges, method, False, labels)
        return ClusterTree.of(merges, groups.weight, MODULARITY, False)

    if (n_rows := groups.weight.sum()) < MIN_GRAPH_ROWS and resolution is None:
        if n_rows >= nodes.shape[1]:
            tree = build_tree(groups, nodes, edges, "negentropy", False)
            return replace(tree, method=MODULARITY, supported=(tree.n_clusters,))
        tree = grow(signal := _without_noise_axes(groups), WARD_OF_ROWS)
        count = _count_for_few_rows(tree, signal)
    else:
        is_used, labels = groups.weight > 0, np.zeros(len(groups), np.intp)
        if np.count_nonzero(is_used) > 1:
            labels[is_used] = communities(groups[is_used], resolution)
        tree, count = grow(groups, "negentropy", labels), int(labels.max()) + 1
    return replace(tree, n_clusters=count, supported=(count,), resolution=resolution)


def communities(groups: Groups, resolution: float | None) -> Indices:
    """Return a label for each node, all of which hold rows."""
    graph = neighbor_graph(groups)
    labels = louvain(graph, resolution or 1, np.random.default_rng(0))
    if resolution:
        return labels
    pieces = renumbered(labels + (labels.max() + 1) * _islands(groups, graph))
    return _supported(groups, pieces)


def neighbor_graph(groups: Groups) -> csr_array:
    """Return the symmetric (node, node) weights of links, which add up to 1.

    Each node shares its rows' weight among its nearest nodes. A link is stronger if its ends have
    the same neighbours (Levine et al. 2015).
    """
    n_nodes, weight = len(groups), groups.weight
    count = min(max(round(NEIGHBOR_ROWS / weight.mean()), MIN_NEIGHBORS), n_nodes - 1)
    search = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(groups.means)
    distances, neighbors = search.kneighbors()
    excess = distances**2 - distances[:, :1] ** 2
    shares = np.exp(-excess / np.maximum(excess.mean(1, keepdims=True), np.finfo(float).tiny))
    shares /= shares.sum(1, keepdims=True)

    ends = np.arange(n_nodes).repeat(count), neighbors.ravel()
    near = csr_array((np.ones(neighbors.size), ends), (n_nodes,) * 2) + membership(range(n_nodes))
    common = (near @ near.T)[ends].reshape(shares.shape)
    strengths = weight[:, None] * shares * common / (2 * (count + 1) - common)
    graph = csr_array((strengths.ravel(), ends), near.shape)
    return (graph + graph.T) / (2 * graph.sum())


def louvain(graph: csr_array, resolution: float, rng: np.random.Generator) -> Indices:
    """Return communities of high modularity (Blondel et al. 2008).

    Vertices move between communities, and then whole communities do. On the way back the vertices
    move again, which repairs the borders (Rotta and Noack 2011).
    """
    links = graph.indptr.astype(np.intp), graph.indices.astype(np.intp), graph.data

    def moved(labels: Indices) -> Indices:
        _move(*links, graph.sum(1), float(resolution), rng.permutation(len(labels)), labels)
        return renumbered(labels)

    labels = moved(np.arange(graph.shape[0]))
    if labels.max() + 1 == len(labels):
        return labels
    members = membership(labels)
    return moved(louvain(csr_array(members @ graph @ members.T), resolution, rng)[labels])


@compiled
def _move(
    starts: Any, others: Any, links: Any, degrees: Any, resolution: float, order: Any, labels: Any
) -> None:
    """Move each vertex to the neighbouring community that gains most, until none moves."""
    totals, shared = np.zeros(len(labels)), np.zeros(len(labels))
    for vertex in order:
        totals[labels[vertex]] += degrees[vertex]
    for _ in range(MAX_SWEEPS):
        has_moved = False
        for vertex in order:
            best, charge = labels[vertex], resolution * degrees[vertex]
            totals[best] -= degrees[vertex]
            for link in range(starts[vertex], starts[vertex + 1]):
                if others[link] != vertex:
                    shared[labels[others[link]]] += links[link]
            most = shared[best] - charge * totals[best] + 1e-9 * degrees[vertex]
            for link in range(starts[vertex], starts[vertex + 1]):
                label = labels[others[link]]
                gain = shared[label] - charge * totals[label]
                if gain > most:
                    best, most = label, gain
            for link in range(starts[vertex], starts[vertex + 1]):
                shared[labels[others[link]]] = 0
            has_moved |= best != labels[vertex]
            labels[vertex] = best
            totals[best] += degrees[vertex]
        if not has_moved:
            return


def _islands(groups: Groups, graph: csr_array) -> Indices:
    """Label the groups that lie far apart. Ward's criterion finds them even on a single node."""
    chain = np.arange(len(groups))  # keeps the graph in one piece
    edges = np.vstack([np.column_stack(graph.nonzero()), np.column_stack([chain[:-1], chain[1:]])])
    merges = agglomerate(Ward(groups), edges, count_seeds(groups.weight))
    seeds = renumbered(owners(merges, len(groups)))
    return separated(groups, seeds, ISLAND_SEPARATION, MIN_CLUSTER_ROWS)


def _supported(groups: Groups, labels: Indices) -> Indices:
    """Merge clusters until each is separated from its nearest, with very strong evidence.

    A few rows, or the tail of a Gaussian, can look well separated by chance.
    """
    while (labels := separated(groups, labels, MIN_SEPARATION, MIN_CLUSTER_ROWS)).any():
        nearest = Separation(groups.pooled(labels)).table().argmin(1).tolist()
        pairs = {(min(pair), max(pair)) for pair in enumerate(nearest)}
        gain, first, second = min((_gain(groups, labels, *pair), *pair) for pair in pairs)
        if gain >= MIN_GAIN:
            break
        labels = renumbered(np.where(labels == second, first, labels))
    return labels


def _gain(groups: Groups, labels: Indices, first: int, second: int) -> float:
    """Return the evidence that two clusters are two Gaussians rather than one."""
    is_member = np.isin(labels, (first, second))
    pieces, sides = groups[is_member], (labels[is_member] == second).astype(np.intp)
    ridge = ridge_for(pieces.pooled(sides))
    return evidence(pieces, sides, ridge) - evidence(pieces, 0 * sides, ridge)


def _without_noise_axes(groups: Groups) -> Groups:
    """Keep as many principal axes as the rows support, and any more that stand out from noise."""
    n_rows, variances = groups.weight.sum(), groups.whole.scatter.diagonal()
    if len(variances) <= n_axes_for(n_rows):
        return groups
    n_signals = int(np.count_nonzero(variances > SIGNAL_RATIO * np.median(variances)))
    return groups.along(max(n_axes_for(n_rows), min(n_signals, round(n_rows / 4))))


def _count_for_few_rows(tree: ClusterTree, groups: Groups) -> int:
    """Return the count with the most penalised evidence, among cuts into separate clusters."""
    n_rows = groups.weight.sum()
    pieces = Pieces(tree, groups)
    most = min(tree.most_clusters, max(round(n_rows / MIN_SAMPLES_PER_CLUSTER), 1))
    cuts = [*map(pieces.cut, range(1, most + 1))]
    penalty = CLUSTER_PENALTY * max(cut.gain for cut in cuts)
    cuts.sort(key=lambda cut: penalty * cut.n_clusters - cut.gain)
    return next(
        cut.n_clusters
        for cut in cuts
        if Separation(pieces.groups.pooled(cut.labels)).table().min() >= MIN_SEPARATION
    )
