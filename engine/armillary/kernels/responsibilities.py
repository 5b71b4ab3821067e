"""Each row's posterior over the nodes, as a sparse matrix. It is always computed on the host."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from armillary.kernels import portable
from armillary.kernels.compiler import lean
from armillary.kernels.dispatch import MIN_FLOAT32_LOG_DENSITY
from armillary.kernels.mixture import Mixture
from armillary.kernels.search import NEGLIGIBLE, Search, explore, soften
from armillary.kernels.simd import LANES, OCTET, aligned_zeros, store
from armillary.parallel.block import Block

MAX_ENTRIES = 2**24  # of the rows that are taken at a time, if every node mattered to each


def responsibilities(block: Block, mixture: Mixture) -> csr_array:
    """Return the (row, node) matrix, without entries below 10⁻⁶ of their row's largest."""
    step, block = max(MAX_ENTRIES // len(mixture.nodes), 1), replace(block, weights=None)
    starts = range(0, max(len(block), 1), step)
    return vstack([_of_rows(block[start : start + step], mixture) for start in starts], "csr")


def _of_rows(block: Block, mixture: Mixture) -> csr_array:
    shape = len(block), len(mixture.nodes)
    search, is_far = Search.of(block, mixture), np.zeros(len(block), np.bool_)
    rows, nodes = np.empty((2, shape[0] * shape[1]), np.int32)
    shares, lanes = np.empty(len(rows), np.float32), aligned_zeros((2, LANES), np.float32)
    count = _list_entries(search, search.sort()[0], lanes, rows, nodes, shares, is_far)
    matrix = csr_array((shares[:count], (rows[:count], nodes[:count])), shape)
    # In float32 all nodes are equally far from a distant row.
    if len(far := np.flatnonzero(is_far)):
        exact = portable.responsibilities(block[far], mixture)
        row, node = np.nonzero(exact > np.exp(-NEGLIGIBLE / 2) * exact.max(1, keepdims=True))
        matrix += csr_array((exact[row, node].astype(np.float32), (far[row], node)), shape)
    return matrix


@lean
def _list_entries(
    search: Search, order: Any, lanes: Any, rows: Any, nodes: Any, shares: Any, is_far: Any
) -> int:
    n_entries = 0
    for first in range(0, len(order), LANES):
        loaded, count = explore(search, order, first, NEGLIGIBLE, np.bool_(False))
        found = search.found[:count]
        total, _, log_density = soften(search, loaded, found)
        store(lanes[0], total)
        store(lanes[1], log_density)
        for lane in range(min(LANES, len(order) - first)):
            row = search.group.rows[lane]
            is_far[row] = not lanes[1, lane] >= MIN_FLOAT32_LOG_DENSITY
            if is_far[row]:
                continue
            for index in found:
                for place in range(OCTET):
                    weight = search.energies[index, place, lane]
                    if weight > 0:
                        rows[n_entries] = row
                        nodes[n_entries] = search.patches.order[index * OCTET + place]
                        shares[n_entries] = weight / lanes[0, lane]
                        n_entries += 1
    return n_entries
