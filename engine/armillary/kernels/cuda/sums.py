"""A GPU thread for each node and part of the rows: it adds up those that the search marked.

No float is added atomically, so the sums have the same bits in every run.
"""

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
from armillary.kernels.cuda.runtime import exp, jit, lowest_bit, quotient, registers, xp
from armillary.kernels.cuda.search import LEAST, NODE, TOTAL

WARP = 32
# The layers of a node's sums: Σ R q g², Σ R p g, Σ R p, Σ R q g and Σ R q. They are of the gaps
# g = t − y, since sums of the values themselves would cancel in float32.
SQUARE, GAP, WEIGHT, FINE_GAP, FINE_WEIGHT = range(5)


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
        squad, part = thread // WARP // n_parts, thread // WARP % n_parts
        slot = squad * WARP + thread % WARP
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
            word = xp.int64(marks[squad, part, turn])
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
                    gap = row[VALUE][d] - node[0][d] if row[PRECISION][d] > 0.0 else 0.0
                    p = share * row[RELATIVE][d]
                    q = p
                    if n_layers == 5:
                        q *= row[RELATIVE][d]
                    own[SQUARE][d] += q * gap * gap
                    own[GAP][d] += p * gap
                    own[WEIGHT][d] += p
                    own[FINE_GAP][d] += q * gap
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
                        sums[part, FINE_GAP * n_features + d, slot] += q * sigma * hazard
                    sums[part, GAP * n_features + d, slot] += p * sigma * hazard
                    sums[part, d, slot] += q * sigma * sigma * (1.0 - z * hazard)

        for layer in jit.range(n_layers, unroll=True):
            for d in jit.range(n_features, unroll=True):
                sums[part, layer * n_features + d, slot] += own[layer][d]
        sums[part, n_layers * n_features, slot] = hits

    return add
