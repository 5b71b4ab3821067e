"""The tuned kernel for training: sums over the rows of a block, for each node."""

from typing import Any, NamedTuple

import numpy as np

from armillary.kernels import euclidean
from armillary.kernels.compiler import inner, lean
from armillary.kernels.energies import MAX_VALUE, Loaded, PackedBlock, RowGroup, transpose
from armillary.kernels.limits import beyond_limit, is_known
from armillary.kernels.mixture import Mixture, Sums
from armillary.kernels.search import NEGLIGIBLE, Search, explore, harden, soften, winner
from armillary.kernels.simd import (
    LANES,
    OCTET,
    Lanes,
    add_row_sums,
    add_to,
    aligned_zeros,
    anywhere,
    load,
    octet,
    spread,
    store,
    sum_of_nodes,
    vector,
    where,
)
from armillary.parallel.block import Block

_TINY = float(np.finfo(np.float32).tiny)


class _Totals(NamedTuple):
    """Running sums. A row's *terms* are 1, then per feature p·t, p, q·t and q, as far as needed."""

    n_layers: int  # 1 if p = 1 throughout; 2 if q = p; else 4
    terms: Any  # (term, lane) of the current group, times each row's share
    by_row: Any  # the same as (strip of terms, lane, term in the strip)
    lanes: Any  # 0, 1, 2...
    spare: Any  # (lane,)
    # Σ R × term, in the layout that suits the assignment. The other is empty.
    by_node: Any  # hard: (node, strip of terms, term in the strip)
    by_octet: Any  # soft: (octet, strip of terms, node, term in the strip)
    # (3, octet, feature, node) what limits add to Σ R p t and Σ R q t, and Σ R of the usual limits
    of_limits: Any
    by_lane: Any  # (feature + 2, lane) `fine_square`, `n_values` and `objective`


def sum_rows(block: Block, mixture: Mixture, hard: bool) -> Sums:
    if hard and euclidean.suits(block, mixture) and _is_complete(block):
        return _sum_complete(PackedBlock.of(block), mixture)
    search = Search.of(block, mixture)
    order, plain = search.sort()
    n_octets, n_features, _ = mixture.patches.nodes.shape
    n_layers = 1 if plain else 2 if hard or block.errors is None else 4
    n_strips = -(-(1 + n_layers * n_features) // LANES)
    totals = _Totals(
        n_layers,
        aligned_zeros((n_strips * LANES, LANES), np.float32),
        aligned_zeros((n_strips, LANES, LANES), np.float32),
        np.arange(LANES),
        aligned_zeros((LANES,), np.float32),
        aligned_zeros((len(mixture.nodes) if hard else 0, n_strips, LANES), np.float64),
        aligned_zeros((0 if hard else n_octets, n_strips, OCTET, LANES), np.float64),
        np.zeros((3, 0 if block.limits is None else n_octets, n_features, OCTET)),
        aligned_zeros((n_features + 2, LANES), np.float64),
    )
    # Weights are brought near 1, since their products with responsibilities are float32.
    unit = 1.0 if block.weights is None else float(search.rows.weights.max(initial=1e-300))
    _sum_groups(search, order, hard, unit, totals)
    if totals.of_limits[2].any():
        _add_usual_limits(search, totals)
    sums = _unpack(totals, mixture.patches.order, n_features)
    return sums if unit == 1 else sums * unit


def _is_complete(block: Block) -> bool:
    """Whether the block has no limit, and no missing or huge value."""
    reach = MAX_VALUE / (2 * block.values.shape[1]) ** 0.5
    return block.limits is None and -reach < block.values.min() and block.values.max() < reach


def _sum_complete(rows: PackedBlock, mixture: Mixture) -> Sums:
    node, distance = euclidean.nearest(rows.values, mixture)
    weights = rows.weights if len(rows.weights) else np.ones(len(node))
    total, square = np.zeros(mixture.nodes.shape), np.zeros(len(mixture.variance))
    _add_rows(rows.values, weights, node, total, square)
    hits = np.bincount(node, weights, len(total)).astype(np.float64)
    objective, weight = weights @ distance**2 / mixture.variance[0], hits[:, None]
    return Sums(hits, weight, total, weight, total, square, hits.sum() * len(square), objective)


@lean
def _add_rows(values: Any, weights: Any, nodes: Any, total: Any, square: Any) -> None:
    for row in range(len(values)):
        line, sums, weight = values[row], total[nodes[row]], weights[row]
        for d in range(len(line)):
            sums[d] += weight * line[d]
            square[d] += weight * line[d] * line[d]


def _add_usual_limits(search: Search, totals: _Totals) -> None:
    """Add the expected values of the limits that `_add_limits` has only counted."""
    first, fine, counts = totals.of_limits
    y, terms = search.patches.nodes, search.usual.terms
    shift, square = (np.where(counts == 0, 0, terms[:, :, moment]) for moment in (1, 2))
    p = (search.noise.variance * search.usual.bounds[:, 1] ** 2)[:, None]
    fine_counts = counts * (p * p if totals.n_layers == 4 else p)
    first += counts * (p * (y + shift))
    fine += fine_counts * (y + shift)
    totals.by_lane[:-2, 0] += np.einsum("odn,odn->d", fine_counts, y * (y + 2 * shift) + square)


def _unpack(totals: _Totals, order: Any, n_features: int) -> Sums:
    octets, places = np.divmod(order.argsort(), OCTET)
    table = totals.by_node if totals.by_node.size else totals.by_octet[octets, :, places]
    table = table.reshape(len(order), -1)
    hits = table[:, :1]
    layers = [table[:, 1 + n * n_features :][:, :n_features] for n in range(totals.n_layers)]
    if totals.of_limits.size and totals.n_layers > 1:
        for total, extra in zip(layers[::2], totals.of_limits[:2], strict=False):
            total += extra[octets, :, places]
    total, weight = [*layers, hits][:2]
    fine_total, fine_weight = layers[2:] or (total, weight)
    scalars = totals.by_lane.sum(1)
    return Sums(
        hits[:, 0].copy(), weight, total, fine_weight, fine_total, scalars[:-2], *scalars[-2:]
    )


@lean
def _sum_groups(search: Search, order: Any, hard: bool, unit: float, totals: _Totals) -> None:
    weights = search.rows.weights
    for first in range(0, len(order), LANES):
        loaded, count = explore(search, order, first, 0.0 if hard else NEGLIGIBLE, np.bool_(False))
        found = search.found[:count]
        if hard:
            objective, node = winner(search, found, vector(-1))
            if loaded.n_censored:
                harden(search, found, node)
            total = vector(1)
        else:
            total, _, objective = soften(search, loaded, found)
            node = vector(0)

        for lane in range(LANES):
            given = weights[search.group.rows[lane]] / unit if len(weights) else 1.0
            totals.spare[lane] = given if first + lane < len(order) else 0.0
        weight = load(totals.spare)
        add_to(totals.by_lane[-2], weight * loaded.n_present)
        add_to(totals.by_lane[-1], weight * objective)
        _write_terms(search, weight, weight / total, totals)
        if hard:
            _add_hard_terms(node, totals)
        else:
            _add_soft_terms(search, found, totals)
        if loaded.n_censored:
            _add_limits(search, loaded, found, weight / total, totals)


@inner
def _precisions(
    group: RowGroup, variance: float, d: int, n_layers: int
) -> tuple[Lanes, Lanes, Lanes]:
    """p, q, and the part of t² that `fine_square` leaves out."""
    present = load(group.present[d])
    if n_layers == 1:
        return present, present, vector(0)
    noise = load(group.noise[d])
    p = present * variance / (variance + noise)
    return (p, p * p, noise) if n_layers == 4 else (p, p, vector(0))


@inner
def _write_terms(search: Search, weight: Lanes, share: Lanes, totals: _Totals) -> None:
    group, terms, n_features = search.group, totals.terms, len(search.group.values)
    store(terms[0], share)
    for d in range(n_features):
        p, q, noise = _precisions(search.group, search.noise.variance[d], d, totals.n_layers)
        value = where(load(group.side[d]) == 0, load(group.values[d]), 0)
        add_to(totals.by_lane[d], weight * q * (value * value - noise))
        store(terms[1 + d], share * p * value)
        if totals.n_layers > 1:
            store(terms[1 + n_features + d], share * p)
        if totals.n_layers > 2:
            store(terms[1 + 2 * n_features + d], share * q * value)
            store(terms[1 + 3 * n_features + d], share * q)
    for strip in range(len(totals.by_row)):
        transpose(terms[strip * LANES :], totals.lanes, totals.by_row[strip])


@inner
def _add_hard_terms(node: Lanes, totals: _Totals) -> None:
    store(totals.spare, node)
    for row in range(len(totals.spare)):
        sums = totals.by_node[np.intp(totals.spare[row])]
        for strip in range(len(sums)):
            add_to(sums[strip], load(totals.by_row[strip, row]))


@inner
def _add_soft_terms(search: Search, found: Any, totals: _Totals) -> None:
    """The product Rᵀ × terms, for the octets found. Here the lanes run over terms."""
    for index in found:
        responsibilities = search.energies[index]
        for strip in range(len(totals.by_row)):
            total = octet(0)
            for row in range(LANES):
                total += load(totals.by_row[strip, row]) * spread(responsibilities, row)
            add_to(totals.by_octet[index, strip], total)


@inner
def _add_limits(search: Search, loaded: Loaded, found: Any, share: Lanes, totals: _Totals) -> None:
    for d in search.group.censored[: loaded.n_censored]:
        p, q, _ = _precisions(search.group, search.noise.variance[d], d, totals.n_layers)
        limited = where(load(search.group.side[d]) == 0, 0, share)
        for index in found:
            nodes = search.patches.nodes[index]
            weight, y = limited * load(search.energies[index]), spread(nodes[d], 0)
            if is_known(search.usual, d, search.usual.terms[index, d, 1]):
                add_row_sums(totals.of_limits[2, index, d], weight)
                continue
            if not anywhere(sum_of_nodes(weight) >= _TINY):
                continue
            shift, square = beyond_limit(search.group, search.usual, nodes, index, d)
            add_row_sums(totals.of_limits[0, index, d], weight * p * (y + shift))
            if totals.n_layers == 4:
                add_row_sums(totals.of_limits[1, index, d], weight * q * (y + shift))
            add_to(totals.by_lane[d], q * sum_of_nodes(weight * (y * (y + 2 * shift) + square)))
