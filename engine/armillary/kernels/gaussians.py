"""Gaussians of inputs and a target, conditioned on each row with its own errors and limits.

The lanes hold the nodes. A row's errors are added to their covariances, so each pair of a row and a
node has its own Cholesky factor. Measured inputs are eliminated first, and then the limits, each by
the mean and variance of its truncated normal. What is left is the distribution of the target.
"""

from typing import Any, NamedTuple

import numpy as np

from armillary.kernels.compiler import inline, inner, lean, plain_array
from armillary.kernels.mixture import Floats
from armillary.kernels.simd import (
    LANES,
    QUARTET,
    aligned_zeros,
    load_quartet,
    maximum,
    minimum,
    quartet,
    sqrt,
    store,
)
from armillary.kernels.special import log, normal_cdf
from armillary.parallel.block import Block

GROUP = QUARTET * LANES  # the nodes that are worked on together
# In scaled units. These keep every square, and a product of eight widths, within float32.
MIN_VARIANCE, MAX_ERROR, MAX_VALUE = 1e-8, 1e4, 1e4


class Conditionals(NamedTuple):
    """Arrays of shape (row, node)."""

    misfit: Any  # χ² of the measured inputs, less twice the log-probability of the limits
    log_precision: Any  # minus the log-determinant of the measured inputs' covariance
    mean: Any  # of the target
    variance: Any


def as_table(means: Floats, covariances: Floats) -> Any:
    """Lay out the nodes, whose last variable is the target. The first fill the last group up."""
    n_nodes, size = means.shape
    table = aligned_zeros((-(-n_nodes // GROUP), size + 1, size, QUARTET, LANES), np.float32)
    lines = np.concatenate([covariances, means[:, None]], 1)
    lines = np.resize(lines, (len(table), QUARTET, LANES, size + 1, size))
    table[:] = lines.transpose(0, 3, 4, 1, 2)
    return table


def row_arrays(block: Block) -> tuple[Any, ...]:
    """Return a scaled block's values, errors and sides of limits, as the kernels take them."""
    shape = block.values.shape
    parts = (block.values, np.float32), (block.errors, np.float32), (block.limits, np.int8)
    return tuple(
        np.zeros(shape, kind) if part is None else plain_array(part, kind) for part, kind in parts
    )


def workspace(table: Any) -> tuple[Any, Any]:
    """Return room for a row's order of inputs, and for a factor above two further lines."""
    size = table.shape[2]
    return np.zeros(size, np.uint64), aligned_zeros((size + 2, size, QUARTET, LANES), np.float32)


def condition(table: Any, n_nodes: int, block: Block) -> Conditionals:
    """Condition every node on every row."""
    found = aligned_zeros((4, len(block), len(table), QUARTET, LANES), np.float32)
    condition_rows(table, *row_arrays(block), *workspace(table), found)
    return Conditionals(*found.reshape(4, len(block), -1)[..., :n_nodes])


def gradients(table: Any, block: Block, *slopes: Any) -> tuple[Floats, Floats]:
    """Return an objective's gradient in the nodes' means, and twice that in their covariances.

    The (row, node) `slopes` are its derivatives in the log-density of the inputs, in the mean of
    the target, and in half of the target's variance.
    """
    size, n_nodes = table.shape[2], slopes[0].shape[1]
    padded = aligned_zeros((3, len(block), len(table), QUARTET, LANES), np.float32)
    for line, slope in zip(padded, slopes, strict=True):
        line.reshape(len(block), -1)[:, :n_nodes] = slope
    sums = aligned_zeros(table.shape, np.float32)
    _add_gradients(table, *row_arrays(block), *workspace(table), padded, sums)
    sums = sums.transpose(0, 3, 4, 1, 2).reshape(-1, size + 1, size)[:n_nodes].astype(np.float64)
    half = sums[:, :size]  # each pair of variables was added in one order or the other
    return sums[:, size], half + half.mT - half * np.eye(size)


@inner
def _arrange(values: Any, errors: Any, sides: Any, order: Any) -> int:
    """List the measured inputs, then the limits, then the target. Return the number of inputs."""
    count = 0
    for wants_limits in range(2):
        for at in range(len(values)):
            is_known = values[at] == values[at] and errors[at] < MAX_ERROR
            if is_known and (sides[at] != 0) == wants_limits:
                order[count] = at
                count += 1
    order[count] = len(values)
    return count


@inline
def _eliminate(
    nodes: Any, values: Any, errors: Any, sides: Any, order: Any, count: int, work: Any
) -> Any:
    """Return the `Conditionals` of one group.

    `work` is left with the factor C, its diagonal inverted, and below it C⁻¹ (x − μ).
    """
    size, last = len(values) + 1, np.uint64(count)  # unsigned indices need no test of their sign
    means, whitened = nodes[size], work[size]
    misfit, log_root, product = quartet(0), quartet(0), quartet(1)
    mean, variance = misfit, product
    for j in range(np.uint64(count + 1)):
        at, line = order[j], work[j]
        mean, variance = load_quartet(means[at]), load_quartet(nodes[at, at])
        for k in range(j):
            variance -= load_quartet(line[k]) * load_quartet(line[k])
            mean += load_quartet(line[k]) * load_quartet(whitened[k])
        variance = maximum(variance, MIN_VARIANCE)
        if j == last:
            break
        root = 1 / sqrt(variance + errors[at] * errors[at])
        z = (min(max(values[at], -MAX_VALUE), MAX_VALUE) - mean) * root
        if sides[at] == 0:
            misfit += z * z
            product *= root
            if j & 7 == 7:
                log_root += log(product)
                product = quartet(1)
        else:
            inside = z * -sides[at]
            mass, bell = normal_cdf(inside)
            hazard, below = bell / mass, minimum(inside, 0)
            misfit += below * below - 2 * log(mass)
            shrink = sqrt(minimum(maximum(hazard * (hazard + inside), MIN_VARIANCE), 1))
            root, z = root * shrink, hazard * sides[at] / shrink
        store(line[j], root)
        store(whitened[j], z)
        for i in range(np.uint64(j + 1), np.uint64(count + 1)):
            covariance = load_quartet(nodes[at, order[i]])
            for k in range(j):
                covariance -= load_quartet(work[i, k]) * load_quartet(line[k])
            store(work[i, j], covariance * root)
    return misfit, 2 * (log_root + log(product)), mean, variance


@lean
def condition_rows(
    table: Any, values: Any, errors: Any, sides: Any, order: Any, work: Any, out: Any
) -> None:
    for row in range(len(values)):
        count = _arrange(values[row], errors[row], sides[row], order)
        for group in range(len(table)):
            misfit, log_precision, mean, variance = _eliminate(
                table[group], values[row], errors[row], sides[row], order, count, work
            )
            store(out[0, row, group], misfit)
            store(out[1, row, group], log_precision)
            store(out[2, row, group], mean)
            store(out[3, row, group], variance)


@lean
def _add_gradients(
    table: Any, values: Any, errors: Any, sides: Any, order: Any, work: Any, slopes: Any, sums: Any
) -> None:
    # With T the inputs' covariance, a = T⁻¹ (x − μ), and w the target's line of C⁻¹:
    #   d log p = aᵀ dμ + ½ tr((a aᵀ − T⁻¹) dΣ),  d mean = wᵀ dμ + wᵀ dΣ a,  d variance = wᵀ dΣ w.
    size = values.shape[1] + 1
    whitened, pulls = work[size], work[size + 1]
    for row in range(len(values)):
        count = _arrange(values[row], errors[row], sides[row], order)
        for group in range(len(table)):
            _eliminate(table[group], values[row], errors[row], sides[row], order, count, work)
            store(work[count, count], quartet(1))
            _invert(work, count + 1)
            by_density = load_quartet(slopes[0, row, group])
            by_mean = load_quartet(slopes[1, row, group])
            by_variance = load_quartet(slopes[2, row, group])
            for i in range(count + 1):
                a, w = quartet(0), load_quartet(work[count, i])
                for k in range(i, count):
                    a += load_quartet(work[k, i]) * load_quartet(whitened[k])
                store(pulls[i], a)
                with_a, with_w = by_density * a + by_mean * w, by_mean * a + by_variance * w
                total = sums[group, size, order[i]]
                store(total, load_quartet(total) + with_a)
                for j in range(i + 1):
                    inverse = quartet(0)
                    for k in range(i, count):
                        inverse += load_quartet(work[k, i]) * load_quartet(work[k, j])
                    term = with_a * load_quartet(pulls[j]) + with_w * load_quartet(work[count, j])
                    total = sums[group, order[i], order[j]]
                    store(total, load_quartet(total) + term - by_density * inverse)


@inline
def _invert(lower: Any, size: int) -> None:
    """Invert, in place, a lower triangle whose diagonal is inverted already."""
    for i in range(size):
        for j in range(i):
            total = quartet(0)
            for k in range(j, i):
                total -= load_quartet(lower[i, k]) * load_quartet(lower[k, j])
            store(lower[i, j], total * load_quartet(lower[i, i]))
