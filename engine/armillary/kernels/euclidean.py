"""The nearest node of rows whose values are all measured, and all equally well.

Here the lanes run over nodes, so a row meets only the few tiles that it needs itself: first its
*home*, which has the nearest centre, and then those whose boxes lie nearer than its best node
there. Rows are sorted by their homes, so that a group's tiles stay in the cache.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from armillary.kernels import sieve
from armillary.kernels.compiler import inline, inner, lean, plain_array
from armillary.kernels.energies import MAX_VALUE, lane_buffer, prefetch, tie_bound, transpose
from armillary.kernels.mixture import Mixture
from armillary.kernels.node_layout import Tiles
from armillary.kernels.simd import (
    LANES,
    OCTET,
    Lanes,
    aligned_zeros,
    anywhere,
    apart,
    as_bits,
    keep_rolled,
    load,
    load_quartet,
    maximum,
    minimum,
    octet,
    quartet,
    spread,
    store,
    vector,
    where,
)
from armillary.parallel.block import Block

_Best: TypeAlias = tuple[Lanes, Lanes, Lanes]  # the least square, its node, and the next least

_ROOM_FOR_FOUR = LANES == 16  # AVX-512 has the registers for four rows at a tile
_DUMMY_ROW = 1 << LANES  # the bit of a dummy row, which pads an odd number of rows
_UNSIFTED = np.empty((0, 0), np.uint16)
MIN_SIFTED_NODES, MIN_SIFTED_ROWS = 2000, 2000
SIEVE_COST = 0.3  # as a share of comparing a row with every tile


class _Buffers(NamedTuple):
    """A block in float32, and buffers for a group of `LANES` of its rows."""

    values: Any
    exact: Any  # the block in float64, or empty if it came in float32
    rows: Any  # (row,) their positions in the block
    columns: Any  # (feature, row)
    to_outer: Any  # (octet of outer boxes, box, row)
    best: Any  # (3, row, lane) the `_Best` of the nodes that each lane has seen
    turned: Any  # (3, lane, row)
    visits: Any  # (visit, 2) a tile, and a bit for each row that needs it
    lanes: Any  # 0, 1, 2...
    spare: Any  # (4, row)


def suits(block: Block, mixture: Mixture) -> bool:
    """Whether the energy of a fully measured row is a multiple of its squared distance."""
    return block.errors is None and mixture.tangents is None and not np.ptp(mixture.variance)


def nearest(values: Any, mixture: Mixture) -> tuple[Any, Any]:
    """Each row's exact nearest node and distance. A missing or huge value gives node −1."""
    (n_rows, n_features), tiles = values.shape, mixture.tiles
    buffers = _Buffers(
        plain_array(values, np.float32),
        plain_array(values[:0] if values.dtype == np.float32 else values, np.float64),
        np.zeros(LANES + 1, np.int64),
        lane_buffer(1, n_features)[0],
        aligned_zeros((len(tiles.outer_boxes[0]), OCTET, LANES), np.float32),
        aligned_zeros((3, LANES + 1, LANES), np.float32),
        aligned_zeros((3, LANES, LANES), np.float32),
        np.empty((len(tiles.nodes) + 1, 2), np.int64),
        np.arange(LANES),
        aligned_zeros((4, LANES), np.float32),
    )
    nodes, squares = np.empty(n_rows, np.int32), np.empty(n_rows, np.float32)
    _find_homes(np.arange(n_rows), tiles, buffers, nodes)
    order = nodes.astype(np.uint16).argsort(kind="stable")  # by radix, in linear time
    possible = _UNSIFTED
    if _gains_by_sieve(order, mixture, buffers, nodes):
        possible = sieve.sift(buffers.values, order, mixture.codes)
    _find_nodes(order, possible, tiles, buffers, nodes, squares)
    return nodes, np.sqrt(squares)


def _gains_by_sieve(order: Any, mixture: Mixture, buffers: _Buffers, homes: Any) -> bool:
    """Search for one group of rows, to see if the sieve spares more visits than it costs."""
    (n_nodes, n_features), tiles = mixture.nodes.shape, mixture.tiles
    is_large = n_nodes >= MIN_SIFTED_NODES and len(order) >= MIN_SIFTED_ROWS
    if not (sieve.IS_AVAILABLE and is_large and n_features <= sieve.MAX_FEATURES):
        return False
    some, squares = order[:: len(order) // LANES][:LANES].copy(), np.empty(len(order), np.float32)

    def share_visited(possible: Any) -> Any:
        count = _find_nodes(some, possible, tiles, buffers, homes.copy(), squares)
        return np.bitwise_count(buffers.visits[:count, 1]).sum() / (LANES * len(tiles.nodes))

    gain = share_visited(_UNSIFTED) - SIEVE_COST
    return bool(gain > 0 and gain > share_visited(sieve.sift(buffers.values, some, mixture.codes)))


@inner
def _gather(rows: Any, buffers: _Buffers) -> None:
    for lane in range(len(rows)):
        buffers.rows[lane] = rows[lane]
    transpose(buffers.values, buffers.rows, buffers.columns)


@lean
def _find_homes(order: Any, tiles: Tiles, buffers: _Buffers, homes: Any) -> None:
    """Choose homes by dot products. Rounding is harmless, as any home gives the same result."""
    for first in range(0, len(order), LANES):
        rows = order[first : first + LANES]
        _gather(rows, buffers)
        least, home = vector(np.inf), vector(0)
        for index in range(len(tiles.centres)):
            scores = spread(tiles.centres[index, 0], 0)
            for d in range(len(buffers.columns)):
                scores -= load(buffers.columns[d]) * spread(tiles.centres[index, d + 1], 0)
            for place, score in enumerate(apart(scores)):
                home = where(score < least, vector(index * OCTET) + place, home)
                least = minimum(score, least)
        store(buffers.spare[0], home)
        for lane in range(len(rows)):
            homes[rows[lane]] = buffers.spare[0, lane]


@lean
def _find_nodes(
    order: Any, possible: Any, tiles: Tiles, buffers: _Buffers, nodes: Any, squares: Any
) -> int:
    """Replace each row's home, in `nodes`, by its node. Returns the last count of visits."""
    n_features, spare, count = len(buffers.columns), buffers.spare, 0
    for first in range(0, len(order), LANES):
        rows = order[first : first + LANES]
        _gather(rows, buffers)
        for at in range(first + LANES, min(first + 2 * LANES, len(order))):
            prefetch(buffers.values, order[at])
        norm = vector(0)
        for d in range(n_features):
            norm += load(buffers.columns[d]) * load(buffers.columns[d])
        store(spare[0], vector(-1))
        for lane in range(len(rows)):
            spare[0, lane] = nodes[rows[lane]]
        home = where(norm <= MAX_VALUE**2, load(spare[0]), -1)

        for lane in range(LANES):
            store(buffers.best[0, lane], vector(np.inf))
            store(buffers.best[2, lane], vector(np.inf))
        least = _visit(tiles, buffers, _plan_homes(buffers, home))[0]
        ceiling = where(home < 0, -1, tie_bound(least, norm, n_features))
        for index in range(len(buffers.to_outer)):
            store(buffers.to_outer[index], _to_boxes(buffers.columns, tiles.outer_boxes, index))
        if len(possible):
            count = _plan_sifted(possible[first // LANES], buffers, home)
        else:
            count = _plan_rest(tiles, buffers, home, ceiling)
        least, node, next_least = _visit(tiles, buffers, count)

        store(spare[0], where(home < 0, -1, node))
        store(spare[1], least)
        store(spare[2], next_least)
        store(spare[3], where(home < 0, -1, tie_bound(least, norm, n_features)))
        for lane in range(len(rows)):
            row = rows[lane]
            nodes[row], squares[row] = spare[0, lane], spare[1, lane]
            if spare[2, lane] <= spare[3, lane]:
                nodes[row] = _break_tie(tiles, buffers, lane, spare[3, lane])
    return count


@inline
def _plan_homes(buffers: _Buffers, home: Lanes) -> int:
    count, waiting = 0, as_bits(home >= 0)
    while waiting:
        tile = np.intp(buffers.spare[0, trailing_zeros(waiting)])
        buffers.visits[count, 0], buffers.visits[count, 1] = tile, as_bits(home == tile)
        waiting &= ~as_bits(home == tile)
        count += 1
    return count


@inline
def _plan_rest(tiles: Tiles, buffers: _Buffers, home: Lanes, ceiling: Lanes) -> int:
    """List the other tiles whose boxes lie within a row's `ceiling`, and count them."""
    count = 0
    for outer in range(len(tiles.centres)):
        if anywhere(load(buffers.to_outer[outer // OCTET, outer % OCTET]) <= ceiling):
            for place, square in enumerate(apart(_to_boxes(buffers.columns, tiles.boxes, outer))):
                tile = outer * OCTET + place
                wanting = as_bits(square <= ceiling) & ~as_bits(home == tile)
                buffers.visits[count, 0], buffers.visits[count, 1] = tile, wanting
                count += (wanting != 0) & (tile < len(tiles.nodes))  # a branch is unpredictable
    return count


@inline
def _plan_sifted(possible: Any, buffers: _Buffers, home: Lanes) -> int:
    count = 0
    for tile in range(len(possible)):
        wanting = possible[tile] & as_bits(home >= 0) & ~as_bits(home == tile)
        buffers.visits[count, 0], buffers.visits[count, 1] = tile, wanting
        count += wanting != 0
    return count


@inline
def _to_boxes(columns: Any, boxes: Any, index: int) -> Lanes:
    """Rounded as `_squares` is, so that no node seems nearer than its box."""
    total, lows, highs = octet(0), boxes[0][index], boxes[1][index]
    for d in range(len(columns)):
        value = load(columns[d])
        diff = value - minimum(maximum(value, spread(lows[d], 0)), spread(highs[d], 0))
        total += diff * diff
    return total


@inner
def _visit(tiles: Tiles, buffers: _Buffers, count: int) -> _Best:
    """Compare the rows with the planned tiles, and return each row's best node so far."""
    for index in range(count):
        tile, waiting = buffers.visits[index, 0], buffers.visits[index, 1]
        nodes, labels = tiles.nodes[tile], tiles.labels[tile]
        while waiting:
            a, b, waiting = _take_two(waiting)
            if _ROOM_FOR_FOUR and waiting:
                c, d, waiting = _take_two(waiting)
                squares = _squares(nodes, buffers, a, b, c, d)
                _record(buffers.best, c, squares[2], labels)
                _record(buffers.best, d, squares[3], labels)
            else:
                squares = _squares(nodes, buffers, a, b, a, b)
            _record(buffers.best, a, squares[0], labels)
            _record(buffers.best, b, squares[1], labels)

    turned = buffers.turned
    for layer in range(3):
        transpose(buffers.best[layer], buffers.lanes, turned[layer])
    least, node, next_least = vector(np.inf), vector(0), vector(np.inf)
    for lane in range(LANES):
        best = least, node, minimum(next_least, load(turned[2, lane]))
        least, node, next_least = _better(best, load(turned[0, lane]), load(turned[1, lane]))
    return least, node, next_least


@inline
def _take_two(waiting: int) -> tuple[int, int, int]:
    rest = waiting & waiting - 1
    return trailing_zeros(waiting), trailing_zeros(rest | _DUMMY_ROW), rest & rest - 1


@inline
def _squares(tile: Any, buffers: _Buffers, a: int, b: int, c: int, d: int) -> Any:
    """Four rows' squared distances from a tile's nodes. Those that go unused cost nothing."""
    values, rows = buffers.values, buffers.rows
    w, x, y, z = values[rows[a]], values[rows[b]], values[rows[c]], values[rows[d]]
    of_w = of_x = of_y = of_z = quartet(0)
    for i in range(len(tile)):
        keep_rolled()
        nodes = load_quartet(tile[i])
        of_w += (nodes - w[i]) * (nodes - w[i])
        of_x += (nodes - x[i]) * (nodes - x[i])
        of_y += (nodes - y[i]) * (nodes - y[i])
        of_z += (nodes - z[i]) * (nodes - z[i])
    return of_w, of_x, of_y, of_z


@inline
def _record(bests: Any, row: int, squares: Lanes, labels: Any) -> None:
    best = load(bests[0, row]), load(bests[1, row]), load(bests[2, row])
    for place, square in enumerate(apart(squares)):
        best = _better(best, square, load(labels[place]))
    for layer, lanes in enumerate(best):
        store(bests[layer, row], lanes)


@inline
def _better(best: _Best, square: Lanes, label: Lanes) -> _Best:
    least, node, next_least = best
    next_least = minimum(next_least, maximum(least, square))
    return minimum(square, least), where(square < least, label, node), next_least


@inner
def _break_tie(tiles: Tiles, buffers: _Buffers, row: int, ceiling: float) -> np.intp:
    """The best in float64 of the nodes that float32 cannot tell apart. Ties go to the first."""
    least, best, at = np.inf, np.intp(-1), buffers.rows[row]
    for tile in range(len(tiles.nodes)):
        if buffers.to_outer[tile // OCTET**2, tile // OCTET % OCTET, row] > ceiling:
            continue
        of_tile = _squares(tiles.nodes[tile], buffers, row, row, row, row)[0]
        for place, squares in enumerate(apart(of_tile)):
            rivals = as_bits(squares <= ceiling)
            while rivals:
                node, square = np.intp(tiles.labels[tile, place, trailing_zeros(rivals)]), 0.0
                rivals &= rivals - 1
                for d in range(len(buffers.columns)):
                    value = buffers.exact[at, d] if len(buffers.exact) else buffers.values[at, d]
                    diff = value - tiles.exact[node, d]
                    square += diff * diff
                if square < least or (square == least and node < best):
                    least, best = square, node
    return best
