"""The one pass that clustering needs: the first two moments of each node's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_svd

from armillary.catalogue.block import Block, weights_of
from armillary.fitting.learner import Additive
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Floats

MOST_AXES = 32  # wider rows are seen along the nodes' principal axes
TRIAL_ROWS = 1000

Locate = Callable[[Block], Any]  # each row's node


@dataclass(frozen=True, slots=True)
class Groups(Additive):
    """Weighted sums over the rows of some groups: nodes, or clusters of them."""

    weight: Floats  # (group,)
    total: Floats  # (group, axis)
    products: Floats  # (group, axis, axis)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(self.weight[chosen], self.total[chosen], self.products[chosen])

    @property
    def means(self) -> Floats:
        return self.total / self.weight[..., None]

    @property
    def scatter(self) -> Floats:
        """The sums of products about each group's own mean."""
        return self.products - self.total[..., None] * self.means[..., None, :]

    @property
    def whole(self) -> Self:
        return type(self)(self.weight.sum(0), self.total.sum(0), self.products.sum(0))

    def pooled(self, labels: Any) -> Self:
        parts = self.weight, self.total, self.products
        return type(self)(*(pooled(labels, part) for part in parts))


@dataclass(frozen=True, slots=True)
class NodeMoments(Additive):
    groups: Groups
    squared_weights: float

    @property
    def in_rows(self) -> Groups:
        """Weights as effective rows, which add up to (Σw)² / Σw² whatever their unit."""
        return self.groups * (self.groups.weight.sum() / self.squared_weights)


def pooled(labels: Any, values: Floats) -> Floats:
    """The sums of the lines of `values` that share a label."""
    members = csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    return (members @ values.reshape(len(labels), -1)).reshape(-1, *values.shape[1:])


def axes_of(nodes: Floats, hits: Floats) -> Floats | None:
    """(feature, axis) directions in which the nodes differ most, if the features are too many."""
    if nodes.shape[1] <= MOST_AXES:
        return None
    weights = hits + hits.mean() / 100 if hits.any() else np.ones(len(nodes))
    centred = nodes - np.average(nodes, axis=0, weights=weights)
    weighted = centred * np.sqrt(weights)[:, None]
    return randomized_svd(weighted, MOST_AXES, n_oversamples=MOST_AXES, random_state=0)[2].T


def node_moments(
    block: Block, locate: Locate, mixture: Mixture, axes: Floats | None
) -> NodeMoments:
    """Each row counts at its own node, the one whose label it will carry."""
    node = locate(block)
    weights = weights_of(block)
    used = np.flatnonzero((node >= 0) & (weights > 0))
    # NumPy sorts 16-bit keys by radix, in linear time.
    order = used[node[used].astype(np.min_scalar_type(len(mixture.nodes))).argsort(kind="stable")]
    n_nodes, n_axes = len(mixture.nodes), (block.values if axes is None else axes).shape[1]
    block, bounds = block[order], np.searchsorted(node[order], np.arange(n_nodes + 1))
    has_gaps = np.isnan(block.values).any()
    is_exact = block.errors is None and block.limits is None and not has_gaps
    surprise = _guessing_error(block, locate, mixture) if has_gaps else 0.0
    sums = np.zeros((n_nodes, n_axes + 1, n_axes + 1))
    doubts = np.zeros(mixture.nodes.shape)
    rows = np.ones((np.diff(bounds).max(), n_axes + 1))
    for number, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if start == stop:
            continue
        values, own = block.values[start:stop], rows[: stop - start]
        if not is_exact:
            values, doubts[number] = _expected(block[start:stop], mixture, number, surprise)
        own[:, 1:] = values if axes is None else values @ axes
        weighted = own if block.weights is None else own * block.weights[start:stop, None]
        np.matmul(weighted.T, own, out=sums[number])
    diagonal = np.arange(1, n_axes + 1)
    sums[:, diagonal, diagonal] += doubts if axes is None else doubts @ axes**2
    groups = Groups(sums[:, 0, 0], sums[:, 0, 1:], sums[:, 1:, 1:])
    return NodeMoments(groups, float((weights[used] ** 2).sum()))


def _guessing_error(block: Block, locate: Locate, mixture: Mixture) -> float:
    """The mean square by which a node misses a hidden value: far more than one that chose it."""
    rng = np.random.default_rng(0)
    rows = block[rng.integers(len(block), size=TRIAL_ROWS)]
    measured = ~np.isnan(rows.values) & (True if rows.limits is None else rows.limits == 0)
    feature = (measured * rng.random(measured.shape)).argmax(1)
    hidden = np.arange(TRIAL_ROWS), feature
    truth = rows.values[hidden]
    rows.values[hidden] = np.nan
    node = locate(rows)
    squares = (truth - mixture.nodes[node, feature]) ** 2
    if rows.errors is not None:  # a value that is mostly noise is no test
        measured &= mixture.error_gain * rows.errors**2 <= mixture.variance
    counted = measured[hidden] & (node >= 0)
    return float(squares[counted].mean()) if counted.any() else 1.0


def _expected(rows: Block, mixture: Mixture, node: int, surprise: float) -> tuple[Floats, Floats]:
    """True values as the node expects them, and the weighted sum of their variances.

    Without the variances, rows that share a gap would pass for a very thin cluster.
    """
    centre, variance = mixture.nodes[node], mixture.variance
    offsets, trust = np.nan_to_num(rows.values - centre), 1.0 * ~np.isnan(rows.values)
    if rows.errors is not None:
        trust *= variance / (variance + mixture.error_gain * rows.errors**2)
    if rows.limits is not None:  # a limit says something only if the node lies on its wrong side
        trust *= rows.limits * offsets >= 0
    weights = weights_of(rows)
    gaps = (weights @ np.isnan(rows.values)) * np.maximum(surprise - variance, 0)
    return centre + trust * offsets, variance * (weights @ (1 - trust)) + gaps
