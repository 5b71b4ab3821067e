"""The kernels that run on the GPU.

First, one thread for each row lays the row out and searches the map. Then one thread for each node
and part of the rows adds up the rows that the search marked. No float is added atomically, so the
sums have the same bits in every run.
"""

import math
from functools import cache
from typing import Any

from armillary.kernels.cuda.energies import (
    PRECISION,
    RELATIVE,
    SIDE,
    VALUE,
    Form,
    censoring,
    fetcher,
    measurer,
    normal_cdf,
    orienter,
)
from armillary.kernels.cuda.runtime import exp, jit, lowest_bit, quotient, registers, store_four, xp
from armillary.kernels.energies import MAX_VALUE
from armillary.kernels.search import NEGLIGIBLE, ROUNDING

# What a search is for: the best node, sums by responsibility, the best two, or the posterior.
HARD, SOFT, NEAREST, POSTERIOR = range(4)
# The columns of its results. Sums need only the first five; the last are the mean of a table.
NODE, LEAST, LOG_DENSITY, TOTAL, N_PRESENT = range(5)
RUNNER_UP, NEXT_LEAST, NORM, DISTANCE, ENTROPY, MEAN = range(5, 11)
TABLE_COLUMNS = 4

_UNSEEN, _TWO_PI = 1e37, 2 * math.pi


@cache
def preparer(form: Form) -> Any:
    n_features, plain, has_errors, has_limits, _ = form
    width, n_layers = form.width, form.row_layers
    fetch_centre, distance = fetcher(width, 1, 1), measurer(n_features)

    @jit.rawkernel()
    def prepare(
        values: Any,
        errors: Any,
        limits: Any,
        variance: Any,
        error_gain: float,
        across: float,
        centres: Any,
        n_patches: int,
        rows: Any,
        censored: Any,
        keys: Any,
    ) -> None:
        """Write a row's line and the bits of its limits, and key it by its two nearest patches."""
        index = xp.int32(jit.grid(1))
        if index >= len(keys):
            return
        row = registers(4, width)
        bits = xp.int64(0)
        for d in jit.range(n_features, unroll=True):
            value = values[index * n_features + d]
            present, extra, side = 1.0 if value == value else 0.0, 0.0, 0.0
            if has_errors:
                error = xp.fmin(errors[index * n_features + d], MAX_VALUE)
                extra = present * error_gain * error * error
            if has_limits:
                side = present * limits[index * n_features + d]
            row[VALUE][d] = present * xp.fmin(xp.fmax(value, -MAX_VALUE), MAX_VALUE)
            row[PRECISION][d] = 1.0
            if not plain:
                row[PRECISION][d] = 0.0 if side != 0.0 else present / (across * variance[d] + extra)
            row[RELATIVE][d] = present * variance[d] / (variance[d] + extra)
            row[SIDE][d] = side / xp.sqrt(variance[d] + extra)
            bits |= xp.int64(side != 0.0) << d
        for layer in jit.range(n_layers, unroll=True):
            for d in jit.range(n_features, width, unroll=True):
                row[layer][d] = 0.0
            for d in jit.range(0, width, 4, unroll=True):
                store_four(row[layer], d, rows, (index * n_layers + layer) * width + d)
        if has_limits:
            censored[index] = bits

        centre = registers(1, width)
        first, second, least, next_least = 0, 0, _UNSEEN, _UNSEEN
        for patch in range(n_patches):
            fetch_centre(centre, centres, patch)
            square = distance(row, centre)
            second = first if square < least else patch if square < next_least else second
            first = patch if square < least else first
            next_least = xp.fmin(next_least, xp.fmax(least, square))
            least = xp.fmin(least, square)
        keys[index] = xp.uint32(first * n_patches + second)

    return prepare


@jit.rawkernel(device=True)
def _mark(marks: Any, slot: int, index: int) -> None:
    """Have the warp that holds this node count this row. Its parts take turns at words of rows."""
    n_parts, word = xp.int32(marks.shape[1]), index >> 5
    bit = xp.uint32(1) << xp.uint32(index & 31)
    jit.atomic_or(marks, (slot >> 5, word % n_parts, word // n_parts), bit)


@cache
def searcher(form: Form, purpose: int) -> Any:
    n_features, plain, _, has_limits, oriented = form
    width, soft = form.width, purpose in (SOFT, POSTERIOR)
    row_line, node_line = form.row_layers * width, form.node_layers * width
    fetch_row, fetch_node = fetcher(width, form.row_layers, 4), fetcher(width, form.node_layers, 0)
    fetch_centre, fetch_entries = fetcher(width, 1, 1), fetcher(TABLE_COLUMNS, 1, 1)
    distance, orientation = measurer(n_features), orienter(n_features, plain)

    @jit.rawkernel()
    def search(
        rows: Any,
        censored: Any,
        order: Any,
        nodes: Any,
        common: float,
        excess: float,
        keys: Any,
        centres: Any,
        radii: Any,
        patch_size: int,
        variance: Any,
        shrink: float,
        offset: float,
        table: Any,
        marks: Any,
        results: Any,
    ) -> None:
        """Visit the patches that could matter to a row, its nearest two first.

        Rows come in the order of their keys, so the threads of a warp mostly want the same ones.
        """
        index = xp.int32(jit.grid(1))
        if index >= len(order):
            return
        source, n_patches = xp.int32(order[index]), xp.int32(len(radii))
        n_nodes = xp.int32(len(nodes)) // node_line
        row = registers(4, width)
        node = registers(3, width)
        entries = registers(1, TABLE_COLUMNS)
        mean = registers(1, TABLE_COLUMNS)
        for column in jit.range(TABLE_COLUMNS, unroll=True):
            mean[0][column] = 0.0
        fetch_row(row, rows, source)
        sharpest = 0.0
        for d in jit.range(n_features, unroll=True):
            sharpest = xp.fmax(sharpest, row[PRECISION][d] * variance[d])
        stretch = xp.sqrt(common * sharpest) * ROUNDING

        best, runner_up, marked, total, moment = 0, 0, -1, 0.0, 0.0
        least, next_least, ceiling, reach = _UNSEEN, _UNSEEN, _UNSEEN, _UNSEEN
        first, second = xp.int32(keys[source]) // n_patches, xp.int32(keys[source]) % n_patches
        for step in range(-2, n_patches):
            patch = first if step == -2 else second if step == -1 else step
            if (step > -2 and patch == first) or (step > -1 and patch == second):
                continue
            fetch_centre(node, centres, patch)
            within = reach + stretch * radii[patch]
            if common * distance(row, node) > within * within:
                continue
            for slot in range(patch * patch_size, min((patch + 1) * patch_size, n_nodes)):
                fetch_node(node, nodes, slot)
                energy = common * distance(row, node)
                if oriented:
                    energy += orientation(row, node, common, excess)
                if energy > ceiling:
                    continue
                if has_limits:
                    at = source * row_line
                    energy += censoring(rows, at, nodes, slot * node_line, width, censored[source])
                if soft:  # the sums stay relative to the best node so far
                    rise = 0.5 * (energy - least)
                    ratio = exp(-xp.abs(rise))
                    old, fresh = ratio if rise < 0.0 else 1.0, 1.0 if rise < 0.0 else ratio
                    moment = old * (moment - xp.fmin(rise, 0.0) * total) + fresh * xp.fmax(
                        rise, 0.0
                    )
                    total = old * total + fresh
                if purpose == POSTERIOR:
                    fetch_entries(entries, table, slot)
                    for column in jit.range(TABLE_COLUMNS, unroll=True):
                        mean[0][column] = old * mean[0][column] + fresh * entries[0][column]
                if purpose == SOFT and slot >> 5 != marked and energy <= ceiling:
                    marked = slot >> 5
                    _mark(marks, slot, index)
                runner_up = best if energy < least else slot if energy < next_least else runner_up
                best = slot if energy < least else best
                next_least = xp.fmin(next_least, xp.fmax(least, energy))
                least = xp.fmin(least, energy)
                ceiling = least + NEGLIGIBLE * soft
                if purpose == NEAREST:
                    ceiling = next_least
            reach = xp.sqrt(xp.fmax(ceiling - offset, 0.0) / shrink) * ROUNDING
        if purpose == HARD:
            _mark(marks, best, index)

        fetch_row(row, rows, source)
        fetch_node(node, nodes, best)
        n_present, normaliser, norm, square, weight = 0.0, 0.0, 0.0, 0.0, 0.0
        for d in jit.range(n_features, unroll=True):
            diff, precision = row[VALUE][d] - node[0][d], common * row[PRECISION][d]
            unstretched = row[RELATIVE][d] / variance[d]
            n_present += 1.0 if row[RELATIVE][d] > 0.0 else 0.0
            normaliser += xp.log(_TWO_PI / precision) if precision > 0.0 else 0.0
            norm += precision * row[VALUE][d] * row[VALUE][d]
            square += unstretched * diff * diff if diff * row[SIDE][d] >= 0.0 else 0.0
            weight += unstretched

        results[NODE, index] = best
        results[LEAST, index] = least
        results[N_PRESENT, index] = n_present
        if soft:
            results[TOTAL, index] = total
            results[LOG_DENSITY, index] = xp.log(total / n_nodes) - 0.5 * (least + normaliser)
        if purpose >= NEAREST:
            results[DISTANCE, index] = xp.sqrt(n_features * square / weight)
        if purpose == NEAREST:
            results[RUNNER_UP, index] = runner_up
            results[NEXT_LEAST, index] = next_least
            results[NORM, index] = norm
        if purpose == POSTERIOR:
            results[ENTROPY, index] = xp.log(total) + moment / total
            for column in jit.range(TABLE_COLUMNS, unroll=True):
                results[MEAN + column, index] = mean[0][column] / total

    return search


WARP = 32
# The layers of a node's sums: Σ R q g², Σ R p g, Σ R p, Σ R q g and Σ R q. They use the offsets
# g = t − y, since sums of the values themselves would cancel in float32.
SQUARE, DIFF, WEIGHT, FINE_DIFF, FINE_WEIGHT = range(5)


@cache
def adder(form: Form, hard: bool) -> Any:
    n_features, plain, _, has_limits, oriented = form
    width, n_layers = form.width, form.sum_layers(hard)
    row_line, node_line = form.row_layers * width, form.node_layers * width
    fetch_row, fetch_node = fetcher(width, form.row_layers, 4), fetcher(width, form.node_layers, 0)
    distance, orientation = measurer(n_features), orienter(n_features, plain)

    @jit.rawkernel()
    def add(
        rows: Any,
        censored: Any,
        order: Any,
        nodes: Any,
        common: float,
        excess: float,
        marks: Any,  # (warp of nodes, part, turn): a bit for each row
        results: Any,
        weights: Any,
        sums: Any,  # (part, layer × feature + 1, slot), zeroed; the last term is the hits
    ) -> None:
        thread, n_parts = xp.int32(jit.grid(1)), xp.int32(len(sums))
        warp, part = thread // WARP // n_parts, thread // WARP % n_parts
        slot = warp * WARP + thread % WARP
        if slot * node_line >= len(nodes):
            return
        row = registers(4, width)
        node = registers(3, width)
        own = registers(5, width)
        hits = 0.0
        fetch_node(node, nodes, slot)
        for layer in jit.range(5, unroll=True):
            for d in jit.range(n_features, unroll=True):
                own[layer][d] = 0.0

        for turn in range(xp.int32(marks.shape[2])):
            word = xp.int64(marks[warp, part, turn])
            while word:
                index = (turn * n_parts + part) * WARP + lowest_bit(word)
                word &= word - 1
                source, share = xp.int32(order[index]), weights[index]
                at = source * row_line
                fetch_row(row, rows, source)
                if hard:
                    share = share if results[NODE, index] == slot else 0.0
                else:
                    energy = common * distance(row, node)
                    if oriented:
                        energy += orientation(row, node, common, excess)
                    if has_limits:
                        start = slot * node_line
                        energy += censoring(rows, at, nodes, start, width, censored[source])
                    fall = xp.fmin(0.5 * (results[LEAST, index] - energy), 0.0)
                    share *= quotient(exp(fall), results[TOTAL, index])

                hits += share
                for d in jit.range(n_features, unroll=True):
                    diff = row[VALUE][d] - node[0][d] if row[PRECISION][d] > 0.0 else 0.0
                    p = share * row[RELATIVE][d]
                    q = p
                    if n_layers == 5:
                        q *= row[RELATIVE][d]
                    own[SQUARE][d] += q * diff * diff
                    own[DIFF][d] += p * diff
                    own[WEIGHT][d] += p
                    own[FINE_DIFF][d] += q * diff
                    own[FINE_WEIGHT][d] += q
                if not has_limits:
                    continue
                bits = censored[source] if share > 0.0 else 0
                while bits:  # a feature found at run time has no register
                    d = lowest_bit(bits)
                    bits &= bits - 1
                    side, relative = rows[at + SIDE * width + d], rows[at + RELATIVE * width + d]
                    z = (nodes[slot * node_line + d] - rows[at + d]) * side
                    mass, slope = normal_cdf(z)
                    hazard, sigma = quotient(slope, mass), quotient(1.0, side)
                    p = share * relative
                    q = p
                    if n_layers == 5:
                        q *= relative
                        sums[part, FINE_DIFF * n_features + d, slot] += q * sigma * hazard
                    sums[part, DIFF * n_features + d, slot] += p * sigma * hazard
                    sums[part, d, slot] += q * sigma * sigma * (1.0 - z * hazard)

        for layer in jit.range(n_layers, unroll=True):
            for d in jit.range(n_features, unroll=True):
                sums[part, layer * n_features + d, slot] += own[layer][d]
        sums[part, n_layers * n_features, slot] = hits

    return add
