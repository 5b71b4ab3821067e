"""Nodes laid out for the tuned kernels: in octets, and those in patches that fit in small balls."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiling import lean
from armillary.kernels.lanes import OCTET

Panel = NDArray[np.float32]  # (octet, column, node in the octet)


class Patches(NamedTuple):
    order: NDArray[np.int64]  # (slot,) the node in each slot
    labels: Panel  # `order` as floats, for selecting in lanes
    vacancy: Panel  # 0, or infinity for the slots that fill up the last octet
    nodes: Panel
    tangents: Panel  # each feature's e₁, e₂, e₁², e₁e₂, e₂²; empty for round noise
    octets_per_patch: int
    centres: Panel  # one per patch
    radii: NDArray[np.float32]


def arrange(nodes: NDArray[np.float64], tangents: NDArray[np.float64] | None) -> Patches:
    n_nodes, n_features = nodes.shape
    # Every row meets every centre, and a few whole patches: √nodes balances the two.
    octets_per_patch = max(1, round(n_nodes**0.5 / 20))
    size = octets_per_patch * OCTET
    order = _compact_order(nodes, size)

    members = nodes[_fill(order, size)].reshape(-1, size, n_features)
    centres = members.mean(1).astype(np.float32)
    offsets = members.astype(np.float32) - centres[:, None]
    radii = np.sqrt(np.einsum("pnd,pnd->pn", offsets, offsets).max(1))

    products = np.empty((n_nodes, 0))
    if tangents is not None:
        first, second = tangents[order].transpose(1, 0, 2)
        products = np.stack([first, second, first**2, first * second, second**2], axis=2)
    slots = np.arange(len(_fill(order, OCTET)))
    return Patches(
        order=order,
        labels=panel(order),
        vacancy=panel(np.where(slots < n_nodes, 0, np.inf)),
        nodes=panel(nodes[order]),
        tangents=panel(products),
        octets_per_patch=octets_per_patch,
        centres=panel(centres),
        radii=radii,
    )


def panel(table: NDArray[Any]) -> Panel:
    """Lay out a table with one line per slot, so that an octet's entries lie side by side."""
    table = _fill(table, OCTET)
    octets = table.reshape(len(table) // OCTET, OCTET, table[0].size)
    return np.ascontiguousarray(octets.transpose(0, 2, 1), np.float32)


def _fill(table: NDArray[Any], multiple: int) -> NDArray[Any]:
    spare = -len(table) % multiple
    return np.concatenate([table, table[-1:].repeat(spare, 0)]) if spare else table


def _compact_order(nodes: NDArray[np.float64], patch_size: int) -> NDArray[np.int64]:
    """Halve the nodes across their longest direction, again and again, down to octets.

    Neighbours on the lattice would not do: a map stretches and tears in data space.
    """
    nodes = np.array(nodes, np.float32, order="C")
    order = np.arange(len(nodes))
    starts = np.array([0, len(nodes)])
    key = np.empty(len(nodes))
    while (sizes := np.diff(starts)).max() > OCTET:
        _rank_within_spans(nodes, order, starts, np.empty((2, nodes.shape[1]), np.float32), key)
        order = order[key.argsort()]
        unit = np.where(sizes > patch_size, patch_size, OCTET)
        middles = starts[:-1] + (sizes + unit - 1) // unit // 2 * unit
        starts = np.union1d(starts, middles)
    return order


@lean
def _rank_within_spans(nodes: Any, order: Any, starts: Any, scratch: Any, key: Any) -> None:
    """Set `key` to each span's number, plus a fraction that rises along the span."""
    origin, axis = scratch[0], scratch[1]
    for span in range(len(starts) - 1):
        far = order[starts[span]]
        for _ in range(2):  # the farthest from any node, and the farthest from that, span the rest
            near, length = far, np.float32(0)
            for slot in range(starts[span], starts[span + 1]):
                square = np.float32(0)
                for d in range(nodes.shape[1]):
                    square += (nodes[order[slot], d] - nodes[near, d]) ** 2
                if square > length:
                    far, length = order[slot], square
        for d in range(nodes.shape[1]):
            origin[d], axis[d] = nodes[near, d], nodes[far, d] - nodes[near, d]
        for slot in range(starts[span], starts[span + 1]):
            along = np.float32(0)
            for d in range(nodes.shape[1]):
                along += (nodes[order[slot], d] - origin[d]) * axis[d]
            key[slot] = span + (0.5 + 0.25 * along / length if length > 0 else 0.5)
