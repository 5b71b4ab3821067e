"""The tuned kernels for projecting: each row's nearest nodes, or its posterior."""

from dataclasses import replace
from typing import Any

import numpy as np

from armillary.kernels import euclidean, portable
from armillary.kernels.compiler import inner, lean
from armillary.kernels.energies import (
    Loaded,
    lane_buffer,
    orientation,
    tie_bound,
    transpose,
)
from armillary.kernels.limits import beyond_limit
from armillary.kernels.mixture import Mixture, Nearest, Posterior
from armillary.kernels.node_layout import panel
from armillary.kernels.search import NEGLIGIBLE, Search, explore, soften, winner
from armillary.kernels.simd import (
    LANES,
    OCTET,
    Lanes,
    anywhere,
    least_of_nodes,
    load,
    maximum,
    spread,
    sqrt,
    store,
    sum_of_lanes,
    sum_of_nodes,
    vector,
    where,
)
from armillary.parallel.block import Block

_LIMIT_ROUNDING = 1e-6  # of a limit's energy
_DISTANT = 1e6  # beyond this distance, even float64 squares blur the differences between nodes


def nearest(block: Block, mixture: Mixture) -> Nearest:
    search, results = _prepare(block, mixture, 4)
    patches = mixture.patches
    suspects = np.zeros(len(patches.nodes), np.bool_)
    _find_nearest(search, search.sort()[0], _buffer(mixture), results, suspects)
    node, runner_up, distance, doubt = results.T
    found = Nearest(_as_labels(node), _as_labels(runner_up), distance.copy())
    # Where float32 cannot tell the best nodes apart, search again at the block's own precision.
    if len(close := np.flatnonzero(doubt > 0)):
        few = np.sort(patches.order[suspects.repeat(OCTET)[: len(patches.order)]])
        tangents = None if mixture.tangents is None else mixture.tangents[few]
        among = replace(mixture, nodes=mixture.nodes[few], tangents=tangents)
        node, runner_up, found.distance[close] = portable.nearest(block[close], among)
        found.node[close], found.runner_up[close] = few[node], few[runner_up]
    return found


def place(block: Block, mixture: Mixture) -> tuple[Any, Any]:
    """Like `nearest` without the runner-up, which allows a faster search for most rows."""
    if not euclidean.suits(block, mixture):
        return nearest(block, mixture)[::2]
    node, distance = euclidean.nearest(block.values, mixture)
    if block.limits is not None:
        node[block.limits.any(1)] = -1
    if len(rest := np.flatnonzero((node < 0) | (distance > _DISTANT))):
        node[rest], _, distance[rest] = nearest(block[rest], mixture)
    return node, distance


def posterior(block: Block, mixture: Mixture, table: Any, fill: bool) -> Posterior:
    n_filled = block.values.shape[1] if fill else 0
    search, results = _prepare(block, mixture, 4 + table.shape[1] + n_filled)
    lines = panel(table[mixture.patches.order])
    _find_posterior(search, search.sort()[0], _buffer(mixture), lines, fill, results)
    node, distance, log_density, entropy = results[:, :4].T
    mean, expected = np.split(results[:, 4:], [table.shape[1]], axis=1)
    return Posterior(_as_labels(node), distance, log_density, entropy, mean, expected)


def _prepare(block: Block, mixture: Mixture, n_columns: int) -> tuple[Search, Any]:
    search = Search.of(replace(block, weights=None), mixture)
    return search, np.full((len(block), n_columns), np.nan, np.float32)


def _buffer(mixture: Mixture) -> Any:
    return lane_buffer(1, mixture.nodes.shape[1])[0]


def _as_labels(nodes: Any) -> Any:
    return np.where(np.isfinite(nodes), nodes, -1).astype(np.int32)


@inner
def _emit(rows: Any, lanes: Lanes, buffer: Any, results: Any, column: int) -> None:
    store(buffer[0], lanes)
    for lane in range(len(rows)):
        results[rows[lane], column] = buffer[0, lane]


@inner
def _distance(search: Search, node: Lanes, buffer: Any) -> Lanes:
    """The distance that `Posterior` defines."""
    group = search.group
    store(buffer[0], node)
    for lane in range(LANES):
        search.winners[lane] = buffer[0, lane]
    transpose(search.patches.lines, search.winners, buffer)
    square, total = vector(0), vector(0)
    for d in range(len(buffer)):
        diff, side = load(group.values[d]) - load(buffer[d]), load(group.side[d])
        precision = load(group.present[d]) / (search.noise.variance[d] + load(group.noise[d]))
        square += where(diff * side >= 0, precision * diff * diff, 0)
        total += precision
    return sqrt(len(buffer) * square / total)


@lean
def _find_nearest(search: Search, order: Any, buffer: Any, results: Any, suspects: Any) -> None:
    """`suspects` marks the octets that may hold the winner of a row in doubt."""
    group = search.group
    for first in range(0, len(order), LANES):
        loaded, count = explore(search, order, first, _LIMIT_ROUNDING, np.bool_(True))
        found = search.found[:count]
        least, node = winner(search, found, vector(-1))
        next_least, runner_up = winner(search, found, node)

        norm = vector(0)
        for d in range(len(buffer)):
            norm += load(group.precision[d]) * load(group.values[d]) * load(group.values[d])
        bound = tie_bound(
            maximum(least, 0) + _LIMIT_ROUNDING * loaded.n_censored, norm, len(buffer)
        )
        doubt = bound - next_least
        distance = _distance(search, node, buffer)
        for column, lanes in enumerate((node, runner_up, distance, doubt)):
            _emit(search.group.rows, lanes, buffer, results, column)

        if anywhere(doubt >= 0):
            margin = 2.0 * sum_of_lanes(where(doubt >= 0, bound - least, 0))
            _, count = explore(search, order, first, margin, np.bool_(True))
            for index in search.found[:count]:
                lowest = least_of_nodes(load(search.energies[index]))
                suspects[index] |= anywhere(where(doubt >= 0, lowest, np.inf) <= bound)


@lean
def _find_posterior(
    search: Search, order: Any, buffer: Any, table: Any, fill: bool, results: Any
) -> None:
    n_columns = table.shape[1]
    for first in range(0, len(order), LANES):
        loaded, count = explore(search, order, first, NEGLIGIBLE, np.bool_(False))
        found = search.found[:count]
        _sort(found)  # one order of summing makes a row independent of its group
        _, node = winner(search, found, vector(-1))
        total, entropy, log_density = soften(search, loaded, found)
        distance = _distance(search, node, buffer)
        for column, lanes in enumerate((node, distance, log_density, entropy)):
            _emit(search.group.rows, lanes, buffer, results, column)
        for column in range(n_columns):
            mean = vector(0)
            for index in found:
                entries = spread(table[index, column], 0)
                mean += sum_of_nodes(load(search.energies[index]) * entries)
            _emit(search.group.rows, mean / total, buffer, results, 4 + column)
        if fill:
            _sum_expected(search, loaded, found, buffer)
            for d in range(len(buffer)):  # upwards, since `_emit` overwrites the first line
                _emit(
                    search.group.rows, load(buffer[d]) / total, buffer, results, 4 + n_columns + d
                )


@inner
def _sort(nearly_sorted: Any) -> None:
    for place in range(1, len(nearly_sorted)):
        item = nearly_sorted[place]
        while place and nearly_sorted[place - 1] > item:
            nearly_sorted[place] = nearly_sorted[place - 1]
            place -= 1
        nearly_sorted[place] = item


@inner
def _sum_expected(search: Search, loaded: Loaded, found: Any, out: Any) -> None:
    """Σ responsibility × the mean of each value at that node, treated as missing or as a limit."""
    group, patches = search.group, search.patches
    for d in range(len(out)):
        store(out[d], vector(0))
    for index in found:
        nodes, tangents = patches.nodes[index], patches.tangents[index]
        weight = load(search.energies[index])
        for d in range(len(out)):
            store(out[d], load(out[d]) + sum_of_nodes(weight * spread(nodes[d], 0)))
        if len(tangents):
            _, first, second = orientation(group, loaded, search.noise, nodes, tangents)
            for d in range(len(out)):
                shift = first * spread(tangents[5 * d], 0) + second * spread(tangents[5 * d + 1], 0)
                shift = where(load(group.side[d]) == 0, shift, 0)
                store(out[d], load(out[d]) + sum_of_nodes(weight * shift))
        for d in group.censored[: loaded.n_censored]:
            shift = beyond_limit(group, search.usual, nodes, index, d)[0]
            store(out[d], load(out[d]) + sum_of_nodes(weight * shift))
