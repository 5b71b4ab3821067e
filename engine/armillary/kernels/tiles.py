"""Nodes laid out across the lanes, in tiles that are the leaves of a k-d tree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiling import plain_array
from armillary.kernels.lanes import LANES, QUARTET, aligned_zeros
from armillary.kernels.patches import Panel, fill_up, panel

_SIZE = QUARTET * LANES
_JUDGES = 64  # nodes enough to choose the feature for a cut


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
    centres = members.mean(1)
    low, high = panel(members.min(1)), panel(members.max(1))
    members.reshape(-1, n_features)[n_nodes:] = np.inf
    laid_out = aligned_zeros((len(members), n_features, QUARTET, LANES), np.float32)
    laid_out.reshape(members.mT.shape)[:] = members.mT
    labels = aligned_zeros((len(members), QUARTET, LANES), np.float32)
    labels.flat = order
    return Tiles(
        nodes=laid_out,
        labels=labels,
        exact=plain_array(nodes, np.float64),
        centres=panel(np.c_[np.vecdot(centres, centres) / 2, centres]),
        boxes=(low, high),
        outer_boxes=(panel(low.min(2)), panel(high.max(2))),
    )


def _tree_order(nodes: NDArray[np.float64]) -> NDArray[np.int64]:
    """Cut runs of 2ⁿ tiles in half, each across the feature that varies most in it."""
    order, half = np.arange(len(nodes)), 1 << len(nodes).bit_length()
    while (half := half // 2) >= _SIZE:
        for cut in range(half, len(nodes), 2 * half):
            run = order[cut - half : cut + half]
            judges = nodes[run[:: len(run) // _JUDGES or 1]]
            judges -= judges.sum(0) / len(judges)  # `var` takes thrice as long
            feature = np.einsum("nd,nd->d", judges, judges).argmax()
            run[:] = run[nodes[run, feature].argsort()]
    return order
