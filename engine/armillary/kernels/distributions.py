"""Each row's distribution of a target as four Gaussians: merging nodes into them, and summaries.

The lanes hold the rows.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from armillary.kernels import gaussians
from armillary.kernels.compiler import inner, lean
from armillary.kernels.gaussians import GROUP, MIN_VARIANCE, condition_rows
from armillary.kernels.simd import (
    LANES,
    QUARTET,
    aligned_zeros,
    least_of_nodes,
    load,
    load_quartet,
    maximum,
    minimum,
    quartet,
    sqrt,
    store,
    turn_square,
    vector,
    where,
)
from armillary.kernels.special import exp, log, normal_cdf
from armillary.parallel.block import Block

N_COMPONENTS = QUARTET
CLIMBS, BISECTIONS = 10, 22
FAR, TINY = 1e6, 1e-30


class Distributions(NamedTuple):
    """A mixture of Gaussians for each row, as arrays of shape (component, row)."""

    weights: Any
    means: Any
    widths: Any  # standard deviations

    def cdf(self, values: Any) -> Any:
        return (self.weights * ndtr((values - self.means) / self.widths)).sum(0)

    def quantile(self, level: float) -> Any:
        return self._summary(_quantile, level, float(ndtri(level)))

    def peak(self, smoothing: float = 0.0) -> Any:
        """Return the mode, after convolving with a Gaussian of this width."""
        return self._summary(_peak, smoothing**2)

    def _summary(self, kernel: Any, *arguments: float) -> Any:
        n_rows = self.weights.shape[1]
        tiles = np.ones((3, N_COMPONENTS, -(-n_rows // LANES), LANES), np.float32)
        for tile, part in zip(tiles, self, strict=True):
            tile.reshape(N_COMPONENTS, -1)[:, :n_rows] = part
        out = np.empty(tiles.shape[2:], np.float32)
        kernel(*tiles, *arguments, out)
        return out.ravel()[:n_rows]


def distributions(table: Any, log_shares: Any, block: Block) -> tuple[Distributions, Any]:
    """Return each row's distribution, and its misfit averaged over its likely nodes.

    `log_shares` is (member, node). Each member is a mixture, and all members count equally.
    """
    n_tiles, padded = -(-len(block) // LANES), len(table) * GROUP
    by_row = aligned_zeros((4, LANES, len(table), QUARTET, LANES), np.float32)
    by_node = aligned_zeros((5, padded, LANES), np.float32)
    merged = aligned_zeros((3, N_COMPONENTS, LANES), np.float32)
    out = np.empty((3, N_COMPONENTS, n_tiles, LANES), np.float32)
    misfit = np.empty((n_tiles, LANES), np.float32)
    room = by_row, by_row.reshape(4, LANES, padded), np.arange(LANES), by_node, merged
    rows, shares = gaussians.row_arrays(block), np.array(log_shares, np.float32)
    _distributions(table, shares, rows, gaussians.workspace(table), room, out, misfit)
    found = out.reshape(3, N_COMPONENTS, -1)[..., : len(block)]
    return Distributions(*found), misfit.ravel()[: len(block)]


@lean
def _distributions(
    table: Any, log_shares: Any, rows: Any, workspace: Any, room: Any, out: Any, misfit: Any
) -> None:
    values, errors, sides = rows
    order, work = workspace
    by_row, flat, lanes, by_node, merged = room
    for tile in range(len(misfit)):
        span = slice(tile * LANES, (tile + 1) * LANES)
        condition_rows(table, values[span], errors[span], sides[span], order, work, by_row)
        for which in range(4):
            for first in range(0, log_shares.size, LANES):
                turn_square(flat[which], lanes, first, by_node[which])
        _weigh(log_shares, by_node, misfit[tile])
        _choose_seeds(by_node, log_shares.size, merged)
        _merge(by_node, log_shares.size, merged)
        for which in range(3):
            for component in range(N_COMPONENTS):
                store(out[which, component, tile], load(merged[which, component]))


@inner
def _weigh(log_shares: Any, by_node: Any, mean_misfit: Any) -> None:
    """Replace the nodes' log-precisions by their posterior weights, which add up to 1."""
    misfits, weights = by_node[0], by_node[1]
    n_members, n_nodes = log_shares.shape
    misfit = vector(0)
    for member in range(n_members):
        first, top, total = member * n_nodes, vector(-np.inf), vector(0)
        for node in range(first, first + n_nodes):
            likelihood = 0.5 * (load(weights[node]) - load(misfits[node]))
            logit = likelihood + log_shares[member, node - first]
            store(weights[node], logit)
            top = maximum(top, logit)
        for node in range(first, first + n_nodes):
            weight = exp(load(weights[node]) - top)
            store(weights[node], weight)
            total += weight
        factor = 1 / (total * n_members)
        for node in range(first, first + n_nodes):
            weight = load(weights[node]) * factor
            store(weights[node], weight)
            misfit += weight * load(misfits[node])
    store(mean_misfit, misfit)


@inner
def _choose_seeds(by_node: Any, n_nodes: int, seeds: Any) -> None:
    """Take the heaviest node, and then those whose weight × divergence from the taken is most."""
    logs, weights, means, variances = by_node[0], by_node[1], by_node[2], by_node[3]
    divergences = by_node[4]
    for node in range(n_nodes):
        store(logs[node], log(load(variances[node])) + 1)
        store(divergences[node], vector(FAR))
    mean, variance, precision, offset = vector(0), vector(1), vector(0), vector(FAR)
    for component in range(N_COMPONENTS):
        best, last = vector(-np.inf), mean
        for node in range(n_nodes):
            own_mean, own_variance = load(means[node]), load(variances[node])
            gap = own_mean - last
            divergence = (own_variance + gap * gap) * precision + offset - load(logs[node])
            divergence = minimum(divergence, load(divergences[node]))
            store(divergences[node], divergence)
            score = divergence * load(weights[node])
            mean = where(best < score, own_mean, mean)
            variance = where(best < score, own_variance, variance)
            best = maximum(best, score)
        precision, offset = 1 / variance, log(variance)
        # The small step breaks the tie between equal seeds, of which few nodes give several.
        store(seeds[0, component], offset + 1e-3 * component)
        store(seeds[1, component], mean)
        store(seeds[2, component], precision)


@inner
def _merge(by_node: Any, n_nodes: int, merged: Any) -> None:
    """Give each node to its closest seed, and replace the seeds by their weight, mean and width.

    This is one step of Goldberger & Roweis (2005). It keeps the mixture's mean and variance.
    """
    offset, centre = load_quartet(merged[0]), load_quartet(merged[1])
    precision = load_quartet(merged[2])
    total, shift, square = quartet(0), quartet(0), quartet(0)
    for node in range(n_nodes):
        gap = load(by_node[2, node]) - centre
        moment = load(by_node[3, node]) + gap * gap
        cost = moment * precision + offset
        weight = where(cost <= least_of_nodes(cost), load(by_node[1, node]), 0)
        total += weight
        shift += weight * gap
        square += weight * moment
    shift, square = shift / maximum(total, TINY), square / maximum(total, TINY)
    store(merged[0], total)
    store(merged[1], centre + shift)
    store(merged[2], sqrt(maximum(square - shift * shift, MIN_VARIANCE)))


@lean
def _peak(weights: Any, means: Any, widths: Any, smoothing: float, out: Any) -> None:
    """Climb by mean shift from the mean of each component, and keep the highest end."""
    for tile in range(len(out)):
        best, peak = vector(-1), vector(0)
        for start in range(N_COMPONENTS):
            place, density = load(means[start, tile]), vector(0)
            for _ in range(CLIMBS):
                density, pull, total = vector(0), vector(0), vector(TINY)
                for at in range(N_COMPONENTS):
                    width, gap = load(widths[at, tile]), load(means[at, tile]) - place
                    precision = 1 / (width * width + smoothing)
                    height = load(weights[at, tile]) * sqrt(precision)
                    height *= exp(-0.5 * gap * gap * precision)
                    density += height
                    pull += height * precision * gap
                    total += height * precision
                place += pull / total
            peak, best = where(best < density, place, peak), maximum(best, density)
        store(out[tile], peak)


@lean
def _quantile(weights: Any, means: Any, widths: Any, level: float, sigmas: float, out: Any) -> None:
    """Bisect between the least and the greatest of the components' own quantiles."""
    for tile in range(len(out)):
        low, high = vector(np.inf), vector(-np.inf)
        for at in range(N_COMPONENTS):
            own = load(means[at, tile]) + sigmas * load(widths[at, tile])
            counts = load(weights[at, tile]) >= 1 / FAR
            low = where(counts, minimum(low, own), low)
            high = where(counts, maximum(high, own), high)
        for _ in range(BISECTIONS):
            middle, mass = 0.5 * (low + high), vector(0)
            for at in range(N_COMPONENTS):
                z = (middle - load(means[at, tile])) / load(widths[at, tile])
                below = minimum(z, 0)
                mass += load(weights[at, tile]) * normal_cdf(z)[0] * exp(-0.5 * below * below)
            low, high = where(mass < level, middle, low), where(mass < level, high, middle)
        store(out[tile], 0.5 * (low + high))
