"""An exact search for the nodes that matter to each row.

Rows are sorted by their nearest patches, so that the rows of a group are alike. A group then skips
every patch whose ball lies too far from all its rows. Where nothing can be skipped, the search
costs little more than comparing with every node.
"""

from typing import Any, NamedTuple

import numpy as np

from armillary.kernels.compiler import inline, inner, lean
from armillary.kernels.energies import (
    Loaded,
    Noise,
    PackedBlock,
    RowGroup,
    distances,
    gather,
    orientation,
    prefetch,
)
from armillary.kernels.limits import UsualLimits, censoring, match_usual
from armillary.kernels.mixture import Mixture
from armillary.kernels.node_layout import Patches
from armillary.kernels.simd import (
    LANES,
    OCTET,
    Lanes,
    aligned_zeros,
    anywhere,
    least_of_nodes,
    load,
    maximum,
    minimum,
    spread,
    sqrt,
    store,
    sum_of_nodes,
    vector,
    where,
)
from armillary.kernels.special import exp, log

NEGLIGIBLE = 28.0  # energy above a row's best at which a responsibility falls below 10⁻⁶
ROUNDING = 1 + 1e-4  # widens every bound, so that float32 cannot prune a winner
_DEEP = 0.7  # of the squared reach: a patch whose centre is so near has few octets to skip


class Search(NamedTuple):
    """A block, a mixture and all the buffers of a search."""

    rows: PackedBlock
    noise: Noise
    patches: Patches
    group: RowGroup
    usual: UsualLimits
    # (3, row): the nearest patch, or −1 for a row that takes no part; the next; and its pattern
    homes: Any
    to_centres: Any  # (patch, lane)
    to_inner: Any  # (octet in the patch, lane)
    found: Any  # the octets that matter to the group
    winners: Any  # (lane,)
    energies: Any  # (octet, node, lane); `soften` or `harden` turn them into weights

    @classmethod
    def of(cls, block: Any, mixture: Mixture) -> "Search":
        patches = mixture.patches
        return cls(
            PackedBlock.of(block),
            Noise.of(mixture),
            patches,
            RowGroup.allocate(block.values.shape[1]),
            UsualLimits.allocate(
                0 if block.limits is None else len(patches.nodes), block.values.shape[1]
            ),
            np.empty((3, len(block)), np.int32),
            aligned_zeros((len(patches.centres) * OCTET, LANES), np.float32),
            aligned_zeros((OCTET, LANES), np.float32),
            np.empty(len(patches.nodes), np.int64),
            np.empty(LANES, np.int64),
            aligned_zeros((len(patches.nodes), OCTET, LANES), np.float32),
        )

    def sort(self) -> tuple[Any, bool]:
        """The rows that take part, alike ones together, and whether all groups are plain."""
        plain = _find_homes(self, aligned_zeros((3, LANES), np.float32))
        order = np.flatnonzero(self.homes[0] >= 0)
        keys = self.homes[: 2 if plain else 3].take(order, 1)
        # NumPy sorts 16-bit keys by radix, in linear time.
        return order[np.lexsort(keys[::-1].astype(np.uint16))], plain


@inner
def _measure(group: RowGroup, loaded: Loaded, centres: Any, out: Any) -> None:
    for index in range(len(centres)):
        store(out[index * OCTET :], distances(group, loaded, centres[index]))


@lean
def _find_homes(search: Search, lanes: Any) -> bool:
    n_rows, weights, all_plain = len(search.rows.values), search.rows.weights, True
    for first in range(0, n_rows, LANES):
        for lane in range(LANES):
            search.group.rows[lane] = min(first + lane, n_rows - 1)
        loaded = gather(search.rows, search.noise, search.group)
        all_plain &= loaded.plain
        _measure(search.group, loaded, search.patches.centres, search.to_centres)

        least, next_least, home, next_home = vector(np.inf), vector(np.inf), vector(0), vector(0)
        for patch in range(len(search.patches.radii)):
            square = load(search.to_centres[patch])
            next_home = where(least <= square, where(next_least <= square, next_home, patch), home)
            next_least = minimum(next_least, maximum(least, square))
            home, least = where(least <= square, home, patch), minimum(least, square)
        store(lanes[0], where(loaded.n_present == 0, -1, home))
        store(lanes[1], next_home)
        store(lanes[2], loaded.pattern)
        for lane in range(min(LANES, n_rows - first)):
            unused = len(weights) > 0 and weights[first + lane] == 0
            search.homes[0, first + lane] = -1 if unused else lanes[0, lane]
            search.homes[1, first + lane] = lanes[1, lane]
            search.homes[2, first + lane] = lanes[2, lane]
    return all_plain


@inner
def explore(
    search: Search, order: Any, first: int, margin: float, runner_up: bool
) -> tuple[Loaded, int]:
    """Load the group that starts at `order[first]`, and count the octets that matter to it.

    A node matters within `margin` of a row's least energy, or of its second least.
    """
    patches, group, noise = search.patches, search.group, search.noise
    for lane in range(LANES):
        group.rows[lane] = order[min(first + lane, len(order) - 1)]
    for at in range(first + LANES, min(first + 2 * LANES, len(order))):
        prefetch(search.rows.values, order[at])
        prefetch(search.rows.errors, order[at])
        prefetch(search.rows.limits, order[at])
    loaded = gather(search.rows, noise, group)
    match_usual(group, loaded, search.usual)
    _measure(group, loaded, patches.centres, search.to_centres)

    stretch = sqrt(loaded.most_precision) * ROUNDING
    least, next_least = vector(np.inf), vector(np.inf)
    ceiling, reach = vector(np.inf), vector(np.inf)  # on the energy, and on the distance
    count = np.intp(0)  # for a literal 0, numba would compile `_keep_below` twice
    # The rows' own patches come first: they bring the ceiling down at once.
    for step in range(-2 * LANES, len(patches.radii)):
        patch = step if step >= 0 else search.homes[2 + step // LANES, group.rows[step % LANES]]
        to_centre = search.to_centres[patch]
        within = reach + stretch * patches.radii[patch]
        if not anywhere(load(to_centre) <= within * within):
            continue
        sifts = len(patches.inner_radii) > 0 and not anywhere(
            load(to_centre) <= _DEEP * reach * reach
        )
        if sifts:
            _measure(group, loaded, patches.inner_centres[patch : patch + 1], search.to_inner)
        store(to_centre, vector(np.nan))  # visited

        start = patch * patches.octets_per_patch
        for index in range(start, min(start + patches.octets_per_patch, len(patches.nodes))):
            if sifts:
                within = reach + stretch * patches.inner_radii[index]
                if not anywhere(load(search.to_inner[index - start]) <= within * within):
                    continue
            nodes = patches.nodes[index]
            energy = distances(group, loaded, nodes) + spread(patches.vacancy[index, 0], 0)
            if not anywhere(least_of_nodes(energy) <= reach * reach):
                continue
            if patches.tangents.shape[1]:
                energy += orientation(group, loaded, noise, nodes, patches.tangents[index])[0]
            if loaded.n_censored:
                energy += censoring(group, loaded, search.usual, nodes, index)
            store(search.energies[index], energy)
            search.found[count] = index
            count += 1

            lowest = least_of_nodes(energy)
            if runner_up:
                others = least_of_nodes(where(energy == lowest, np.inf, energy))
                next_least = minimum(minimum(next_least, others), maximum(least, lowest))
            least = minimum(least, lowest)
            ceiling = (next_least if runner_up else least) + margin
            reach = sqrt(maximum(ceiling - noise.offset, 0) / noise.shrink) * ROUNDING
    return loaded, _keep_below(search.energies, search.found, count, ceiling)


@inline
def _keep_below(energies: Any, found: Any, count: int, ceiling: Lanes) -> int:
    kept = 0
    for at in range(count):
        found[kept] = index = found[at]
        kept += anywhere(least_of_nodes(load(energies[index])) <= ceiling)
    return kept


@inner
def winner(search: Search, found: Any, excluded: Lanes) -> tuple[Lanes, Lanes]:
    """Each row's least energy and its node, apart from the `excluded` one. Ties go to the first."""
    least, node = vector(np.inf), vector(np.inf)
    for index in found:
        labels = spread(search.patches.labels[index, 0], 0)
        energy = where(labels == excluded, np.inf, load(search.energies[index]))
        lowest = least_of_nodes(energy)
        label = least_of_nodes(where(energy == lowest, labels, np.inf))
        node = where(lowest == least, minimum(node, label), where(lowest <= least, label, node))
        least = minimum(least, lowest)
    return least, node


@inner
def harden(search: Search, found: Any, node: Lanes) -> None:
    """Replace the energies by 1 at each row's `node`, and 0 elsewhere."""
    patches = search.patches
    for index in found:
        labels = spread(patches.labels[index, 0], 0) + spread(patches.vacancy[index, 0], 0)
        store(search.energies[index], where(labels == node, 1, 0))


@inner
def soften(search: Search, loaded: Loaded, found: Any) -> tuple[Lanes, Lanes, Lanes]:
    """Replace the energies by unnormalised responsibilities.

    Returns their sum, their entropy and the row's log-density.
    """
    least = vector(np.inf)
    for index in found:
        least = minimum(least, least_of_nodes(load(search.energies[index])))
    total, surprise = vector(0), vector(0)
    for index in found:
        exponent = maximum(0.5 * (least - load(search.energies[index])), -100)
        # A row must not gain from the nodes that only its neighbours in the group brought in.
        weight = where(exponent <= -NEGLIGIBLE / 2, 0, exp(exponent))
        store(search.energies[index], weight)
        total += sum_of_nodes(weight)
        surprise -= sum_of_nodes(weight * exponent)

    precisions = search.group.precision
    normaliser = vector(0)  # Σ log(precision / 2π)
    for d in range(1 if loaded.plain else len(precisions)):
        precision = load(precisions[d])
        normaliser += where(precision == 0, 0, log(precision * (0.5 / np.pi)))
    if loaded.plain:
        normaliser *= len(precisions)
    log_total = log(total)
    log_density = log_total + 0.5 * (normaliser - least) - np.log(len(search.patches.order))
    return total, log_total + surprise / total, log_density
