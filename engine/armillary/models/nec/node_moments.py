"""What clustering needs from the rows: the first two moments of each node's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_svd

from armillary.kernels.compiler import compiled
from armillary.kernels.energies import PackedBlock
from armillary.kernels.mixture import MIN_VARIANCE
from armillary.models.linear.spectrum import Spectrum, rough_spectrum
from armillary.models.linear.subspaces import infer
from armillary.parallel.block import Block, is_measured, weights_of
from armillary.parallel.blocks import Blocks
from armillary.stats.additive import Additive
from armillary.stats.moments import Floats

MAX_AXES = 32  # wider rows are reduced to this many principal axes
ROWS_PER_AXIS = 10  # with fewer, the directions that separate groups are fitted to noise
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

    def along(self, n_axes: int) -> Self:
        """Return the sums along the first axes only."""
        return type(self)(self.weight, self.total[:, :n_axes], self.products[:, :n_axes, :n_axes])

    def pooled(self, labels: Any) -> Self:
        parts = self.weight, self.total, self.products
        return type(self)(*(pooled(labels, part) for part in parts))


@dataclass(frozen=True, slots=True)
class NodeMoments(Additive):
    groups: Groups
    squared_weights: float
    guessed: float  # the weight of the values that nodes supplied: missing, limits or noisy

    @property
    def in_rows(self) -> Groups:
        """The sums with weights rescaled to the effective number of rows, (Σw)² / Σw²."""
        return self.groups * (self.groups.weight.sum() / self.squared_weights)

    def has_rows_for(self, n_features: int) -> bool:
        """Return whether there are enough rows that the map cannot have fitted their noise.

        A direction has a coefficient for each feature, and so does each imputed value of a row.
        """
        weight = self.groups.weight.sum()
        n_coefficients = n_features * (1 + self.guessed / weight)
        return bool(weight**2 / self.squared_weights >= ROWS_PER_AXIS * n_coefficients)


def membership(labels: Any) -> csr_array:
    """Return the (label, item) matrix that has a 1 where an item has a label."""
    return csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))


def pooled(labels: Any, values: Floats) -> Floats:
    """Sum the rows of `values` that share a label."""
    return (membership(labels) @ values.reshape(len(labels), -1)).reshape(-1, *values.shape[1:])


def axes_of(nodes: Floats, hits: Floats) -> Floats | None:
    """Return the (feature, axis) principal axes of the nodes, or None if features are few."""
    if nodes.shape[1] <= MAX_AXES:
        return None
    weights = hits + hits.mean() / 100 if hits.any() else np.ones(len(nodes))
    centred = nodes - np.average(nodes, axis=0, weights=weights)
    weighted = centred * np.sqrt(weights)[:, None]
    return randomized_svd(weighted, MAX_AXES, n_oversamples=MAX_AXES, random_state=0)[2].T


def n_axes_for(n_rows: float) -> int:
    """Return the number of axes along which so many rows can show the shape of their groups."""
    return min(max(round(n_rows / ROWS_PER_AXIS), 2), MAX_AXES)


def row_spectrum(blocks: Blocks[Block], n_features: int, n_axes: int) -> Spectrum:
    """Return principal axes of the rows, without using the map.

    In a wide table each node leans towards its own rows, so along the nodes' axes even noise forms
    tight clumps. Along the principal axes of the rows, a Gaussian stays Gaussian.
    """
    return rough_spectrum(blocks.map(_directions), n_features, min(n_axes, n_features))


def _directions(block: Block) -> Block:
    """Return complete rows of equal length, so that no noisy row gets an axis of its own."""
    values = np.nan_to_num(block.values).astype(np.float64)
    if block.errors is not None:
        values /= 1 + block.errors**2
    lengths = np.sqrt(np.mean(values**2, axis=1, keepdims=True))
    return Block(values / np.where(lengths > 0, lengths, 1), weights=block.weights)


def score_moments(
    block: Block, node: Any, locate: Locate, nodes: Floats, spectrum: Spectrum
) -> NodeMoments:
    """Return `node_moments` along the axes of `spectrum`, which also imputes and denoises."""
    values, axes = block.values, spectrum.axes.T
    if block.errors is not None or np.isnan(values).any():
        values = infer(block, spectrum.subspaces, fill=True).filled
    scores = Block(values @ axes, weights=block.weights)
    return node_moments(scores, node, locate, nodes @ axes, None)


def node_moments(
    block: Block, node: Any, locate: Locate, nodes: Floats, axes: Floats | None
) -> NodeMoments:
    """Sum each row at its own `node`, whose cluster it will get."""
    weights = weights_of(block)
    used = np.flatnonzero((node >= 0) & (weights > 0))
    # NumPy sorts 16-bit keys by radix, in linear time.
    order = used[node[used].astype(np.min_scalar_type(len(nodes))).argsort(kind="stable")]
    n_nodes, n_axes = len(nodes), (block.values if axes is None else axes).shape[1]
    bounds = np.searchsorted(node[order], np.arange(n_nodes + 1))
    is_exact = block.errors is None and block.limits is None and not np.isnan(block.values).any()
    miss = np.zeros(1)
    if len(order) and not is_exact:
        packed, miss = PackedBlock.of(block), _guessing_error(block, order, locate, nodes)
    sums = np.zeros((n_nodes, n_axes + 1, n_axes + 1))
    guessed = np.zeros(nodes.shape)
    rows = np.ones((np.diff(bounds).max(), n_axes + 1))
    for number, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if start == stop:
            continue
        members, own = order[start:stop], rows[: stop - start]
        if is_exact:
            values = block.values.take(members, 0)
        else:
            values = _expected(packed, members, nodes[number], miss, guessed[number])
        own[:, 1:] = values if axes is None else values @ axes
        weighted = own if block.weights is None else own * weights[members, None]
        np.matmul(weighted.T, own, out=sums[number])
    # Without the variance of the guesses, rows that lack one feature would form a thin cluster.
    diagonal, doubts = np.arange(1, n_axes + 1), miss * guessed
    sums[:, diagonal, diagonal] += doubts if axes is None else doubts @ axes**2
    groups = Groups(sums[:, 0, 0], sums[:, 0, 1:], sums[:, 1:, 1:])
    return NodeMoments(groups, float((weights[used] ** 2).sum()), float(guessed.sum()))


def _guessing_error(block: Block, used: Any, locate: Locate, nodes: Floats) -> Floats:
    """Return, for each feature, the mean squared error when a node imputes a hidden value.

    This is far larger than the residual of a value that helped to choose the node. It is at least
    the typical measurement error.
    """
    rng = np.random.default_rng(0)
    rows = block[used[rng.integers(len(used), size=TRIAL_ROWS)]]
    measured, noise = is_measured(rows), np.zeros(nodes.shape[1])
    if rows.errors is not None:  # an unusually noisy value is no test
        noise = np.median(rows.errors**2, axis=0)
        measured &= rows.errors**2 <= noise
    feature = (measured * rng.random(measured.shape)).argmax(1)
    hidden = np.arange(TRIAL_ROWS), feature
    truth = rows.values[hidden]
    rows.values[hidden] = np.nan
    node = locate(rows)
    squares = (truth - nodes[node, feature])[measured[hidden] & (node >= 0)] ** 2
    return np.maximum(max(squares.mean(), MIN_VARIANCE) if len(squares) else 1.0, noise)


@compiled
def _expected(rows: PackedBlock, members: Any, centre: Any, miss: Any, guessed: Any) -> Any:
    """Shrink uncertain values towards their node, and add the weight that it supplied to `guessed`.

    Values of typical precision stay as they are, because shrinking them would turn every node into
    a tight clump.
    """
    expected = np.empty((len(members), len(centre)))
    for place in range(len(members)):
        row = members[place]
        weight = rows.weights[row] if len(rows.weights) else 1.0
        for d in range(len(centre)):
            offset = rows.values[row, d] - centre[d]
            error = np.float64(rows.errors[row, d]) if len(rows.errors) else 0.0
            side = rows.limits[row, d] if len(rows.limits) else 0
            # A limit says something only if the node lies on its wrong side. NaN fails this too.
            is_known = side * offset >= 0
            trust = miss[d] / max(error * error, miss[d]) if is_known else 0.0
            expected[place, d] = centre[d] + (trust * offset if is_known else 0.0)
            guessed[d] += weight * (1 - trust)
    return expected
