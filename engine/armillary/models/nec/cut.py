"""Building the cluster tree, and choosing where to cut it when no count is given.

The longest plateau of the tree is nearly always that of two clusters. The Bayesian evidence alone
splits real clusters, which are never quite Gaussian, into many. So a clear plateau is chosen if the
evidence supports it. Otherwise the evidence decides, with a penalty for each cluster.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp, multigammaln

from armillary.kernels.mixture import MIN_VARIANCE
from armillary.models.geometry import Indices
from armillary.models.nec.linkage import (
    Stretched,
    Ward,
    agglomerate,
    all_pairs,
    merges_of,
    renumbered,
    separated,
)
from armillary.models.nec.node_moments import Groups, pooled
from armillary.models.nec.tree import ClusterTree, count_seeds
from armillary.stats.moments import Floats

POOLING_ROWS = np.array([1, 4, 16, 64, 256, 1e5])  # prior rows that pull the covariances together
# These two are shares of the largest gain in evidence of any cut over a single cluster.
MIN_PLATEAU_SHARE = 0.9  # a plateau counts only if its cut gains this much
CLUSTER_PENALTY = 0.02  # what each cluster costs
MIN_GAIN = 5.0  # a Bayes factor of 150, "very strong" for Kass and Raftery (1995)
CLEAR_RATIO = 4.0  # between the ends of a plateau
PATIENCE, SETTLING_PATIENCE = 30, 8  # counts to try beyond the best so far
CONCENTRIC = 2.0  # a lower separation than even the two halves of a Gaussian have, 2.65
MAX_PIECES = 1024
MAX_SHELLS = 6
MAX_ROUNDS = 20
RIDGE = 0.01  # a floor on variances, as a share of the variance within seeds


def evidence(pieces: Groups, labels: Any, ridge: Floats) -> float:
    """Return the log marginal likelihood of the rows if each cluster is Gaussian, up to a constant.

    Shares, means and covariances are integrated out, the last under an inverse Wishart prior about
    the pooled covariance. One Gaussian always scores higher than its own two halves.
    """
    clusters = pieces.pooled(labels)
    counts, (n_clusters, n_axes) = clusters.weight, clusters.total.shape
    n_rows, free = counts.sum(), np.maximum(counts - 1, 0)
    overall = clusters.whole.scatter / n_rows
    scatter = clusters.scatter + free[:, None, None] * ridge
    shared = clusters.scatter.sum(0) / max(n_rows - n_clusters, 1) + ridge
    whiten = np.linalg.inv(np.linalg.cholesky(shared))
    own, between = (np.linalg.eigvalsh(whiten @ m @ whiten.T).clip(0) for m in (scatter, overall))

    priors = (n_axes + POOLING_ROWS)[:, None]
    fits = np.sum(
        multigammaln((priors + free) / 2, n_axes)
        - multigammaln(priors / 2, n_axes)
        - n_axes * free / 2 * np.log(priors / 2)
        - (priors + free) / 2 * np.log1p(own / priors[..., None]).sum(2),
        axis=1,
    )
    volume = n_rows * np.log(whiten.diagonal()).sum()
    means = -0.5 * (np.log1p(np.outer(counts, between)).sum() + n_clusters * n_axes)
    shares = gammaln(counts + 1).sum() + gammaln(n_clusters) - gammaln(n_rows + n_clusters)
    renumberings, prior = gammaln(n_clusters + 1), priors[fits.argmax()]
    covariances = (scatter + prior * shared) / (free + prior)[:, None, None]
    overlap = _overlap(pieces, labels, clusters, covariances)
    return float(fits.max() + volume + means + shares + renumberings + overlap)


def ridge_for(groups: Groups) -> Floats:
    within = groups.scatter.sum(0) / groups.weight.sum()
    return max(RIDGE * within.diagonal().mean(), MIN_VARIANCE) * np.eye(len(within))


def _overlap(pieces: Groups, labels: Any, clusters: Groups, covariances: Floats) -> float:
    """Return the gain in likelihood when a piece may belong to any cluster, not only its own."""
    precisions = np.linalg.inv(covariances)
    pulls = np.matvec(precisions, clusters.means)
    traces = pieces.products.reshape(len(pieces), -1) @ precisions.reshape(len(clusters), -1).T
    squares = (traces - 2 * pieces.total @ pulls.T) / pieces.weight[:, None]
    offsets = np.vecdot(pulls, clusters.means) + np.linalg.slogdet(covariances)[1]
    logs = np.log(clusters.weight) - (squares + offsets) / 2
    return float(pieces.weight @ (logsumexp(logs, axis=1) - logs[np.arange(len(logs)), labels]))


class Cut(NamedTuple):
    labels: Indices  # of the pieces
    gain: float  # in evidence, over one cluster

    @property
    def n_clusters(self) -> int:
        return int(self.labels.max()) + 1


def build_tree(
    groups: Groups, nodes: Floats, edges: Indices, method: str, connected: bool
) -> ClusterTree:
    """Build the tree of a map's nodes, and choose its default cut."""

    def grow(labels: Any = None) -> ClusterTree:
        merges = merges_of(groups, nodes, edges, method, connected, labels)
        return ClusterTree.of(merges, groups.weight, method, connected)

    tree = grow()
    pieces = Pieces(tree, groups)
    cuts = _until_no_gain(map(pieces.cut, range(1, pieces.n_seeds + 1)), PATIENCE, _likeliest)
    tree = replace(tree, supported=_supported(pieces, cuts))
    clear = tree.plateaus.query(f"supported and ratio >= {CLEAR_RATIO}")["clusters"]
    # A SciPy linkage ignores spread, so its finer cuts split a wide cluster before tight ones.
    if method != "negentropy":
        return tree.choosing(int(max(clear, default=tree.supported[0])))
    # Take the finest clear plateau, so that one distant cluster does not hide the nearer ones.
    own = pieces.cut(int(clear.max())) if len(clear) else _best_after_penalty(cuts)
    # Moving nodes between clusters could disconnect them.
    if connected or pieces.n_seeds == 1:
        return tree.choosing(own.n_clusters)
    if len(clear):
        chosen = _likeliest([own, pieces.settled(own.labels)])
    else:
        cuts += _until_no_gain(
            pieces.settled_cuts(), SETTLING_PATIENCE, lambda c: _best_after_penalty(cuts + c)
        )
        chosen = _best_after_penalty(cuts)
    if not np.array_equal(chosen.labels, own.labels):
        tree = replace(grow(chosen.labels[pieces.of_node]), supported=tree.supported)
    return tree.choosing(chosen.n_clusters)


class Pieces:
    """The finest parts of a tree that are considered, and scored ways to group them."""

    def __init__(self, tree: ClusterTree, groups: Groups) -> None:
        self.tree, self.of_node = tree, tree.cut(min(tree.most_clusters, MAX_PIECES))
        self.groups, self.n_seeds = groups.pooled(self.of_node), count_seeds(groups.weight)
        self.members = np.unique(self.of_node, return_index=True)[1]
        self.seeds = self.groups.pooled(self._labels(self.n_seeds))
        self.ridge = ridge_for(self.seeds)
        self.of_one = evidence(self.groups, self._labels(1), self.ridge)

    def cut(self, count: int) -> Cut:
        return self._scored(self._labels(count))

    def settled(self, labels: Indices) -> Cut:
        """Move each piece to the cluster that Fisher's discriminant gives it, until none moves.

        Where clusters touch, early merges set their borders by chance, and later ones keep them.
        """
        pieces, products = self.groups, self.seeds.whole.products
        for _ in range(MAX_ROUNDS):
            totals = pooled(labels, pieces.total)
            means = totals / np.bincount(labels, pieces.weight)[:, None]
            within = (products - totals.T @ means) / pieces.weight.sum() + self.ridge
            pulls = np.linalg.solve(within, means.T)
            nearest = (pieces.means @ pulls - np.vecdot(means, pulls.T) / 2).argmax(1)
            if np.array_equal(nearest, labels):
                break
            labels = renumbered(nearest)
        return self._scored(labels)

    def settled_cuts(self) -> Iterator[Cut]:
        """Yield, for each count from two, the better of this tree's cut and Ward's, refined."""
        pairs = all_pairs(self.n_seeds)
        seed_of, merges = self._labels(self.n_seeds), agglomerate(Ward(self.seeds), pairs)
        wards = ClusterTree.of(merges, self.seeds.weight, "ward", False)
        for count in range(2, self.n_seeds + 1):
            starts = self._labels(count), wards.cut(count)[seed_of]
            yield _likeliest([*map(self.settled, starts)])

    def splits_clearly(self, count: int) -> bool:
        """Return whether this cut's newest cluster is clearly apart from the one it split from."""
        newest, parents = count - 1, self.tree.lineage[1]
        cost = Stretched(self.groups.pooled(self._labels(count)))
        return bool(cost.separation(newest, parents[[newest]])[0] > 1)

    def _labels(self, count: int) -> Indices:
        return self.tree.cut(count)[self.members]

    def _scored(self, labels: Indices) -> Cut:
        gain = evidence(self.groups, labels, self.ridge) - self.of_one
        # Rows whose noise differs in size are Gaussians inside each other, which are no clusters.
        if (
            gain > 0
            and labels.max() < MAX_SHELLS
            and not separated(self.groups, labels, CONCENTRIC).any()
        ):
            gain = 0
        return Cut(labels, gain if gain >= MIN_GAIN else min(gain, 0))


def _supported(pieces: Pieces, cuts: list[Cut]) -> tuple[int, ...]:
    best = _likeliest(cuts)
    counts = [
        cut.n_clusters
        for cut in cuts[: best.n_clusters]
        if cut.gain >= MIN_PLATEAU_SHARE * best.gain
    ]
    # The evidence expects clusters of like spread, and so overlooks a gap between very tight ones.
    finer = range(best.n_clusters + 1, pieces.n_seeds + 1)
    return *counts, *takewhile(pieces.splits_clearly, finer)


def _likeliest(cuts: list[Cut]) -> Cut:
    return max(cuts, key=lambda cut: cut.gain)


def _best_after_penalty(cuts: list[Cut]) -> Cut:
    penalty = CLUSTER_PENALTY * _likeliest(cuts).gain
    return max(cuts, key=lambda cut: cut.gain - penalty * cut.n_clusters)


def _until_no_gain(
    cuts: Iterable[Cut], patience: int, best: Callable[[list[Cut]], Cut]
) -> list[Cut]:
    """Take finer and finer cuts, until they have `patience` more clusters than the best."""
    found: list[Cut] = []
    for cut in cuts:
        found.append(cut)
        if len(found) >= best(found).n_clusters + patience:
            break
    return found
