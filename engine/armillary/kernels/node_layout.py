"""Nodes laid out for the tuned kernels: in patches that fit in small balls, or in k-d tiles."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import inline, lean, plain_array
from armillary.kernels.simd import LANES, OCTET, QUARTET, aligned_zeros, load, sum_of_lanes

Panel = NDArray[np.float32]  # (octet, column, node in the octet)

_SKETCH_WIDTH = 2 * LANES
_LARGE = 3000  # from this many nodes on, a second level of balls saves time


class Patches(NamedTuple):
    order: NDArray[np.int64]  # (slot,) the node in each slot
    lines: NDArray[np.float32]  # (node, feature), in the nodes' own order
    labels: Panel  # `order` as floats, for selecting in lanes
    vacancy: Panel  # 0, or infinity for the slots that fill up the last octet
    nodes: Panel
    tangents: Panel  # each feature's e₁, e₂, e₁², e₁e₂, e₂²; empty for round noise
    octets_per_patch: int
    centres: Panel  # one per patch
    radii: NDArray[np.float32]  # with each feature in its own standard deviations
    # A large map also has a ball about each octet: one octet of centres for each patch.
    inner_centres: Panel
    inner_radii: NDArray[np.float32]  # (octet,)


def arrange(
    nodes: NDArray[np.float64], variance: NDArray[np.float64], tangents: NDArray[np.float64] | None
) -> Patches:
    n_nodes, n_features = nodes.shape
    # A row is compared with every centre and a few whole patches: √nodes balances the two.
    octets_per_patch = OCTET if n_nodes >= _LARGE else max(1, round(n_nodes**0.5 / 20))
    size = octets_per_patch * OCTET
    rounded = nodes.astype(np.float32, order="C")
    order = _compact_order(_sketch(rounded, variance), size)

    members = rounded.take(fill_up(order, size), 0)
    laid_out = panel(members[:n_nodes])
    centres, radii = _balls(members, size, variance)
    inner_centres, inner_radii = np.empty((0, n_features, OCTET), np.float32), radii[:0]
    if octets_per_patch == OCTET:
        inner_centres, inner_radii = _balls(members, OCTET, variance)

    products = np.empty((len(laid_out), 0, OCTET), np.float32)
    if tangents is not None:
        first, second = (panel(tangents[order, axis]) for axis in (0, 1))
        products = np.stack([first, second, first**2, first * second, second**2], axis=2)
    vacancy = np.zeros(len(laid_out) * OCTET)
    vacancy[n_nodes:] = np.inf
    return Patches(
        order=order,
        lines=rounded,
        labels=panel(order),
        vacancy=panel(vacancy),
        nodes=laid_out,
        tangents=products.reshape(len(laid_out), -1, OCTET),
        octets_per_patch=octets_per_patch,
        centres=centres,
        radii=radii,
        inner_centres=inner_centres,
        inner_radii=inner_radii,
    )


def _balls(nodes: NDArray[np.float32], size: int, variance: Any) -> tuple[Panel, Any]:
    """The centre of each run of `size` nodes, and its radius against the noise."""
    runs = nodes.reshape(-1, size, len(variance))
    centres = np.full(size, 1 / size, np.float32) @ runs
    squares = (runs - centres[:, None]).reshape(nodes.shape)
    squares *= squares
    energies = squares @ (1 / variance).astype(np.float32)
    return panel(centres), np.sqrt(energies.reshape(-1, size).max(1))


def panel(table: NDArray[Any]) -> Panel:
    """Lay out a table with one line per slot, so that an octet's entries lie side by side."""
    table = fill_up(table, OCTET)
    octets = table.reshape(len(table) // OCTET, OCTET, table[0].size)
    return octets.transpose(0, 2, 1).astype(np.float32, order="C")


def fill_up(table: NDArray[Any], multiple: int) -> NDArray[Any]:
    spare = -len(table) % multiple
    return np.concatenate([table, table[-1:].repeat(spare, 0)]) if spare else table


def _sketch(nodes: NDArray[np.float32], variance: NDArray[np.float64]) -> NDArray[np.float32]:
    """(node, 2, lane): few columns that roughly keep the nodes' distances against their noise."""
    weights = np.sqrt(variance.min() / variance).astype(np.float32)
    return (nodes @ (weights[:, None] * _folding(len(weights)))).reshape(-1, 2, LANES)


@cache
def _folding(n_features: int) -> NDArray[np.float32]:
    """Each feature goes into one column of the sketch, with a random sign."""
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (n_features, 1))
    return signs * np.eye(_SKETCH_WIDTH, dtype=np.float32)[np.arange(n_features) % _SKETCH_WIDTH]


def _compact_order(sketch: NDArray[np.float32], patch_size: int) -> NDArray[np.int64]:
    """Halve the nodes across their longest direction, repeatedly, down to octets.

    Neighbours on the lattice would not do: a map stretches and tears in data space.
    """
    order, key = np.arange(len(sketch)), np.empty(len(sketch))
    for starts in _halvings(len(sketch), patch_size):
        _rank_within_spans(sketch, order, starts, key)
        order = order[key.argsort()]
    return order


@cache
def _halvings(n_nodes: int, patch_size: int) -> list[NDArray[np.int64]]:
    """Where the spans start at each level. None cuts across a patch or an octet."""
    levels = [np.array([0, n_nodes])]
    while (sizes := np.diff(levels[-1])).max() > OCTET:
        unit = np.where(sizes > patch_size, patch_size, OCTET)
        middles = levels[-1][:-1] + (sizes + unit - 1) // unit // 2 * unit
        levels.append(np.union1d(levels[-1], middles))
    return levels[:-1]


@inline
def _product(origin: Any, a: Any, b: Any) -> Any:
    """(a − origin) · (b − origin), of three lines of a sketch."""
    low, high = load(origin[0]), load(origin[1])
    return sum_of_lanes(
        (load(a[0]) - low) * (load(b[0]) - low) + (load(a[1]) - high) * (load(b[1]) - high)
    )


@lean
def _rank_within_spans(sketch: Any, order: Any, starts: Any, key: Any) -> None:
    """Set `key` to each span's number, plus a fraction that rises along the span."""
    for span in range(len(starts) - 1):
        far = order[starts[span]]
        for _ in range(2):  # the farthest from any node, and the farthest from that, span the rest
            near, length = far, np.float32(0)
            for slot in range(starts[span], starts[span + 1]):
                square = _product(sketch[near], sketch[order[slot]], sketch[order[slot]])
                if square > length:
                    far, length = order[slot], square
        for slot in range(starts[span], starts[span + 1]):
            along = _product(sketch[near], sketch[far], sketch[order[slot]])
            key[slot] = span + (0.5 + 0.25 * along / length if length > 0 else 0.5)


_SIZE = QUARTET * LANES
_SAMPLE_NODES = 64  # enough to choose the feature for a cut


class Tiles(NamedTuple):
    nodes: NDArray[np.float32]  # (tile, feature, vector, lane); infinite in a vacant slot
    labels: NDArray[np.float32]  # (tile, vector, lane) the node in each slot
    exact: NDArray[np.float64]  # (node, feature)
    centres: Panel  # of each tile: |c|² / 2, and then c
    boxes: tuple[Panel, Panel]  # the low and high corners about each tile
    outer_boxes: tuple[Panel, Panel]  # about each octet of tiles


def arrange_tiles(nodes: NDArray[np.float64]) -> Tiles:
    n_nodes, n_features = nodes.shape
    order = fill_up(_tree_order(nodes), _SIZE)
    members = nodes.astype(np.float32).take(order, 0).reshape(-1, _SIZE, n_features)
    centres = np.full(_SIZE, 1 / _SIZE, np.float32) @ members
    low, high = panel(members.min(1)), panel(members.max(1))
    members.reshape(-1, n_features)[n_nodes:] = np.inf
    laid_out = aligned_zeros((len(members), n_features, QUARTET, LANES), np.float32)
    laid_out.reshape(members.mT.shape)[:] = members.mT
    labels = aligned_zeros((len(members), QUARTET, LANES), np.float32)
    labels.reshape(-1)[:] = order
    return Tiles(
        nodes=laid_out,
        labels=labels,
        exact=plain_array(nodes, np.float64),
        centres=panel(np.column_stack([np.vecdot(centres, centres) / 2, centres])),
        boxes=(low, high),
        outer_boxes=(panel(low.min(2)), panel(high.max(2))),
    )


def _tree_order(nodes: NDArray[np.float64]) -> NDArray[np.int64]:
    """Cut runs of 2ⁿ tiles in half, each across the feature that varies most in it."""
    order, half = np.arange(len(nodes)), 1 << len(nodes).bit_length()
    while (half := half // 2) >= _SIZE:
        for cut in range(half, len(nodes), 2 * half):
            run = order[cut - half : cut + half]
            sample = nodes[run[:: len(run) // _SAMPLE_NODES or 1]]
            sample -= sample.sum(0) / len(sample)  # `var` takes three times as long
            feature = np.einsum("nd,nd->d", sample, sample).argmax()
            run[:] = run[nodes[run, feature].argsort()]
    return order


class Codes(NamedTuple):
    """The nodes of the tiles, less their mean, rounded to bytes for `sieve`."""

    mean: NDArray[np.float32]  # (feature,), filled up with zeros to whole words
    # (tile, octet, word, node) four features' multiples of `step`, plus 128. That offset adds the
    # same to all of a row's scores.
    words: NDArray[np.float32]
    halves: NDArray[np.float32]  # (tile, octet, node) half the squared length
    step: float
    length: float  # the greatest of any node
    error: float  # the farthest that rounding moves a node


def encode(tiles: Tiles) -> Codes:
    nodes = tiles.exact[tiles.labels.ravel().astype(np.intp)]
    nodes = np.pad(nodes, ((0, 0), (0, -nodes.shape[1] % 4)))
    mean = nodes.mean(0).astype(np.float32)
    nodes -= mean
    step = float(np.abs(nodes).max()) / 127 or 1.0
    wholes = np.rint(nodes / step)
    squares, errors = (np.vecdot(table, table) for table in (nodes, nodes - step * wholes))
    octets = len(tiles.nodes), _SIZE // OCTET, OCTET
    words = (wholes + 128).astype(np.uint8).view(np.float32).reshape(*octets, -1).mT.copy()
    halves = (squares / 2).astype(np.float32).reshape(octets)
    return Codes(mean, words, halves, step, squares.max() ** 0.5, errors.max() ** 0.5)
