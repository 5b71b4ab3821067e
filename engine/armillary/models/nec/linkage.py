"""The order in which nodes merge: by negentropy along Fisher's direction, or by a SciPy linkage.

A node has too few rows to show whether they are Gaussian, and adding one node hardly changes a
large cluster, which would then absorb the whole map node by node. So nodes are first pooled into
*seeds* by Ward's criterion, and between seeds the negentropy is weighted by that criterion.
"""

import heapq
import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
from scipy.cluster import hierarchy
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from sklearn.cluster import AgglomerativeClustering
from sklearn.neighbors import kneighbors_graph

from armillary.estimators.checks import check_memory
from armillary.kernels.mixture import MIN_VARIANCE
from armillary.models.geometry import Indices
from armillary.models.nec.node_moments import Groups
from armillary.models.nec.tree import count_seeds
from armillary.stats.moments import Floats

CONNECTABLE = ("negentropy", "ward", "average", "complete", "single")
WARD_OF_ROWS = "Ward's linkage, with each node weighted by its rows"
N_NEIGHBOURS = 8
CLEARLY_APART = 50  # about seven standard deviations, squared
PRIOR_GAP_ROWS = 0.1  # assumed between any two groups, so that tiny ones are never clearly apart
MIN_STEP = 0.9  # the greatest ratio of a merge within labels to the first between them
# Hyvärinen's (1998) weights of the odd and the even contrast.
ODD, EVEN = 36 / (8 * math.sqrt(3) - 9), 24 / (16 * math.sqrt(3) - 27)

Merge = tuple[int, int, float]  # a member of each side, and the cost


def merges_of(
    groups: Groups, nodes: Floats, edges: Indices, method: str, connected: bool, labels: Any = None
) -> list[Merge]:
    """Return every merge of the map's nodes, in order. Empty nodes join a neighbour first.

    With negentropy, nodes that share one of the `labels` merge before any others.
    """
    used, home = np.flatnonzero(groups.weight > 0), _homes(groups.weight > 0, nodes, edges)
    groups, edges = groups[used], np.searchsorted(used, home)[edges]
    if len(used) == 1:
        merges = []
    elif method == "negentropy":
        merges = _by_negentropy(groups, edges, connected, None if labels is None else labels[used])
    elif method == WARD_OF_ROWS:
        merges = agglomerate(Ward(groups), all_pairs(len(groups)))
    else:
        merges = list(_by_linkage(groups.means, method, edges if connected else None))
    empty = [(at, node, 0.0) for node, at in enumerate(home.tolist()) if at != node]
    return empty + [(used[first], used[second], cost) for first, second, cost in merges]


def negentropy(shares: Floats, means: Floats, variances: Floats) -> Floats:
    """Hyvärinen's approximation for (..., part) mixtures of Gaussians on a line. 0 if Gaussian."""
    means = means - np.vecdot(shares, means)[..., None]
    spread = np.maximum(np.vecdot(shares, means**2 + variances), np.finfo(float).tiny)[..., None]
    means, widened = means / np.sqrt(spread), 1 + variances / spread
    bumps = shares * np.exp(-(means**2) / (2 * widened)) / np.sqrt(widened)
    return ODD * np.vecdot(bumps, means / widened) ** 2 + EVEN * (bumps.sum(-1) - 0.5**0.5) ** 2


class Ward:
    """Ward's cost of a merge: the scatter that it adds."""

    def __init__(self, groups: Groups) -> None:
        self.weight, self.means = groups.weight.copy(), groups.means

    def __call__(self, group: int, others: Indices) -> Floats:
        steps = self.means[others] - self.means[group]
        return np.vecdot(steps, steps) / (1 / self.weight[others] + 1 / self.weight[group])

    def absorb(self, group: int, other: int) -> None:
        self.weight[group] += self.weight[other]
        step = self.means[other] - self.means[group]
        self.means[group] += step * self.weight[other] / self.weight[group]


class Stretched(Ward):
    """Ward's cost as a share of all scatter, increased for groups that are clearly apart.

    Merging two tight groups adds little scatter, however empty the gap between them.
    """

    def __init__(self, groups: Groups) -> None:
        super().__init__(groups)
        self.scatter, self.n_rows = groups.scatter, groups.weight.sum()
        self.all_scatter = max(np.trace(groups.whole.scatter), MIN_VARIANCE)

    def __call__(self, group: int, others: Indices) -> Floats:
        steps = self.means[others] - self.means[group]
        excess = np.maximum(self.separation(group, others), 1)
        # A clear gap counts for no less than the radius of all the data.
        gaps = np.vecdot(steps, steps) * excess**2 / self.all_scatter
        gaps += np.minimum(excess - 1, 1) / self.n_rows
        return gaps / (1 / self.weight[group] + 1 / self.weight[others])

    def separation(self, group: int, others: Indices) -> Floats:
        """Return the squared gap relative to the pair's spread; above 1 they are clearly apart."""
        steps = self.means[others] - self.means[group]
        fourths = np.vecdot(steps, steps) ** 2
        along = np.vecdot(steps, np.matvec(self.scatter[group] + self.scatter[others], steps))
        along = (along + PRIOR_GAP_ROWS * fourths) / (self.weight[group] + self.weight[others])
        return fourths / np.maximum(CLEARLY_APART * along, np.finfo(float).tiny)

    def absorb(self, group: int, other: int) -> None:
        step = self.means[other] - self.means[group]
        between = np.outer(step, step) / (1 / self.weight[group] + 1 / self.weight[other])
        self.scatter[group] += self.scatter[other] + between
        super().absorb(group, other)


class Negentropy(Stretched):
    """The stretched cost, times the negentropy of the union along Fisher's direction."""

    def __init__(self, seeds: Groups) -> None:
        super().__init__(seeds)
        self.seed_weight, self.seed_means = seeds.weight, seeds.means
        self.owner, n_axes = np.arange(len(seeds)), seeds.total.shape[1]
        # Every covariance is shrunk to a ball, by as many rows as there are axes.
        within = max(np.trace(self.scatter.sum(0)) / self.n_rows, MIN_VARIANCE)
        self.prior = within * np.eye(n_axes)
        self.covariances = (self.scatter + self.prior) / (seeds.weight + n_axes)[:, None, None]

    def __call__(self, group: int, others: Indices) -> Floats:
        within = self.scatter[group] + self.scatter[others] + self.prior
        steps = self.means[others] - self.means[group]
        directions = np.linalg.solve(within, steps[..., None])[..., 0]
        weights = self.seed_weight * ((self.owner == group) | (self.owner == others[:, None]))
        parts = np.flatnonzero(weights.any(0))
        return super().__call__(group, others) * negentropy(
            weights[:, parts] / weights.sum(1, keepdims=True),
            directions @ self.seed_means[parts].T,
            np.vecdot(directions @ self.covariances[parts], directions).T,
        )

    def absorb(self, group: int, other: int) -> None:
        self.owner[self.owner == other] = group
        super().absorb(group, other)


class Separation(Stretched):
    """The gap between two groups along Fisher's direction, over the mean of their deviations.

    A rare group counts as much as a common one, with two exceptions. The share p at the end of an
    exponential tail lies ln(1 / p) from the rest, so a group so rare needs that gap, or at most 7,
    to reach `least`. And one of under `min_rows` gets less than 1, so it joins its nearest first.
    """

    def __init__(self, groups: Groups, least: float = math.inf, min_rows: float = 0) -> None:
        super().__init__(groups)
        self.least, self.min_rows = least, min_rows

    def __call__(self, group: int, others: Indices) -> Floats:
        steps, weight = self.means[others] - self.means[group], self.weight
        within = self.scatter[group] + self.scatter[others]
        # The covariance is shrunk to a ball, by as many rows as there are axes.
        ball = np.linalg.trace(within) / (weight[group] + weight[others]) + MIN_VARIANCE
        within += ball[:, None, None] * np.eye(steps.shape[1])
        directions = np.linalg.solve(within, steps[..., None])[..., 0]
        own, theirs = (
            np.vecdot(directions, np.matvec(self.scatter[side], directions)).clip(0) / weight[side]
            for side in (group, others)
        )
        gaps = 2 * np.vecdot(directions, steps) / np.maximum(own**0.5 + theirs**0.5, 1e-30)
        tails = np.abs(np.log(weight[group] / weight[others])).clip(max=CLEARLY_APART**0.5)
        gaps /= np.maximum(tails / self.least, 1)
        is_small = np.minimum(weight[group], weight[others]) < self.min_rows
        squares = np.vecdot(steps, steps) * self.n_rows / self.all_scatter
        return np.where(is_small, squares / (1 + squares), gaps)

    def table(self) -> Floats:
        """Return the separations of all pairs, with infinity on the diagonal."""
        every = np.arange(len(self.weight))
        return np.array(
            [np.where(every == one, np.inf, self(one, every)) for one in every.tolist()]
        )


def separated(groups: Groups, labels: Indices, least: float, min_rows: float = 0) -> Indices:
    """Merge the least separated clusters, until all are at least this far apart."""
    clusters = groups.pooled(labels)
    merges = agglomerate(Separation(clusters, least, min_rows), all_pairs(len(clusters)))
    close = list(takewhile(lambda merge: merge[2] < least, merges))
    return renumbered(owners(close, len(clusters)))[labels]


def all_pairs(count: int) -> Indices:
    return np.column_stack(np.triu_indices(count, 1))


def renumbered(labels: Indices) -> Indices:
    """Return the labels as 0, 1, 2 and so on, without gaps."""
    return np.unique(labels, return_inverse=True)[1]


def agglomerate(cost: Ward, edges: Indices, until: int = 1, labels: Any = None) -> list[Merge]:
    """Merge the cheapest pair of neighbours repeatedly. The union keeps the first one's number.

    Pairs with different `labels` are merged only when no other pair is left.
    """
    n_groups = len(cost.weight)
    sides = [0] * n_groups if labels is None else labels.tolist()
    neighbours: list[set[int]] = [set() for _ in range(n_groups)]
    for first, second in edges[edges[:, 0] != edges[:, 1]].tolist():
        neighbours[first].add(second)
        neighbours[second].add(first)
    offers: list[tuple[bool, float, int, int, int]] = []
    merges: list[Merge] = []
    changed = [0] * n_groups  # the number of merges at each group's last change

    def offer(group: int, others: list[int]) -> None:
        for price, other in zip(cost(group, np.array(others, int)).tolist(), others, strict=True):
            heapq.heappush(offers, (sides[group] != sides[other], price, group, other, len(merges)))

    for group, others in enumerate(neighbours):
        offer(group, [other for other in others if other > group])
    while len(merges) < n_groups - until:
        _, price, group, other, made = heapq.heappop(offers)
        if made < max(changed[group], changed[other]):
            continue
        merges.append((group, other, price))
        cost.absorb(group, other)
        changed[group], changed[other] = len(merges), n_groups
        for third in neighbours[other]:
            neighbours[third].discard(other)
            neighbours[third].add(group)
        neighbours[group] = (neighbours[group] | neighbours[other]) - {group, other}
        offer(group, list(neighbours[group]))
    return merges


def owners(merges: list[Merge], n_groups: int) -> Indices:
    """Return the group that has absorbed each group after these merges of `agglomerate`."""
    owner = np.arange(n_groups)
    for group, other, _ in reversed(merges):
        owner[other] = owner[group]
    return owner


def _by_negentropy(groups: Groups, edges: Indices, connected: bool, labels: Any) -> list[Merge]:
    def merged(cost: Ward, edges: Indices, labels: Any, until: int) -> list[Merge]:
        if not connected:  # maps fold, so neighbours among the data count too
            graph = kneighbors_graph(cost.means, min(N_NEIGHBOURS, len(cost.means) - 1))
            edges = np.vstack([edges, np.column_stack(graph.nonzero())])
        if labels is not None:  # a chain through each label, in case it lies in several pieces
            order = labels.argsort(kind="stable")
            edges = np.vstack([edges, np.column_stack([order[:-1], order[1:]])])
        return agglomerate(cost, edges, until, labels)

    early = merged(Stretched(groups), edges, labels, count_seeds(groups.weight))
    heads, seed_of = np.unique(owners(early, len(groups)), return_inverse=True)
    cost = Negentropy(groups.pooled(seed_of))
    late = merged(cost, seed_of[edges], None if labels is None else labels[heads], 1)
    late = [(heads[first], heads[second], cost) for first, second, cost in late]
    # A cost that has waited may be lower than those before it, which would flatten the tree's top.
    if labels is not None and 0 < (n_within := len(heads) - len(np.unique(labels))) < len(late):
        ceiling = min(MIN_STEP * late[n_within][2], _highest_cost(late[:n_within]))
        late[:n_within] = _rescaled(late[:n_within], ceiling)
    # The two stages' costs have different units: let the first end where the second begins.
    return _rescaled(early, late[0][2]) + late


def _highest_cost(merges: list[Merge]) -> float:
    return max((cost for _, _, cost in merges), default=0)


def _rescaled(merges: list[Merge], highest: float) -> list[Merge]:
    factor = highest / (_highest_cost(merges) or 1)
    return [(first, second, cost * factor) for first, second, cost in merges]


def _by_linkage(means: Floats, method: str, edges: Indices | None) -> Iterator[Merge]:
    if edges is None:
        check_memory(8 * len(means) ** 2, f"{method} linkage to {len(means):,} nodes", "nodes")
        lines = hierarchy.linkage(means, method)[:, :3]
    else:
        graph = _graph(edges, np.ones(len(edges)), len(means))
        tree = AgglomerativeClustering(
            1, linkage=method, connectivity=graph, compute_distances=True
        )
        lines = np.column_stack([tree.fit(means).children_, tree.distances_])
    member = list(range(len(means)))
    for first, second, height in lines.tolist():
        member.append(member[int(first)])
        yield member[-1], member[int(second)], height


def _homes(is_used: Any, nodes: Floats, edges: Indices) -> Indices:
    """Return each node's nearest node that has rows, along the map's edges in the data space."""
    lengths = np.linalg.norm(nodes[edges[:, 0]] - nodes[edges[:, 1]], axis=1) + MIN_VARIANCE
    graph, starts = _graph(edges, lengths, len(nodes)), np.flatnonzero(is_used)
    return dijkstra(graph, False, starts, return_predecessors=True, min_only=True)[2]


def _graph(edges: Indices, lengths: Floats, size: int) -> Any:
    return coo_array((lengths, edges.T.astype(np.int32)), (size, size)).tocsr()
