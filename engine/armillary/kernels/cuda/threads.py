"""What one GPU thread does: lay out a row, search the map for it, or add up the rows of a node.

Each kernel is compiled for one `Form`, since a thread's registers cannot be indexed at run time.
No float is added atomically, so a result has the same bits in every run.
"""

import math
from functools import cache
from typing import Any, NamedTuple

from numpy import float32, int32, int64

from armillary.kernels.cuda.energies import (
    HALF,
    ONE,
    PRECISION,
    RELATIVE,
    SIDE,
    VALUE,
    ZERO,
    censoring,
    distance,
    fetch,
    limit,
    orientation,
)
from armillary.kernels.cuda.runtime import cuda, exp, inline, kernel, load_four, store_four
from armillary.kernels.groups import FARTHEST
from armillary.kernels.search import NEGLIGIBLE

WARP = 32
# What a search is for: the best node, sums by responsibility, the best two, or the posterior.
HARD, SOFT, NEAREST, POSTERIOR = range(4)
# The columns of its results. The last four are the posterior mean of a table.
NODE, LEAST, LOG_DENSITY, TOTAL, N_PRESENT, RUNNER_UP, NEXT_LEAST, NORM, DISTANCE, ENTROPY = range(
    10
)
MEAN, N_RESULTS = 10, 14
# The layers of a node's sums, with g = t − y: Σ R q g², Σ R p g, Σ R p, Σ R q g and Σ R q.
SQUARE, GAP, WEIGHT, FINE_GAP, FINE_WEIGHT = range(5)

_FARTHEST, _NEGLIGIBLE, _TWO_PI = float32([FARTHEST, NEGLIGIBLE, 2 * math.pi])
_UNSEEN, _SLACK = float32([1e38, 1 - 1e-5])  # the slack covers the rounding of a bound


class Form(NamedTuple):
    n_features: int
    plain: bool
    has_errors: bool
    has_limits: bool
    oriented: bool

    @property
    def width(self) -> int:
        return -(-self.n_features // 4) * 4

    @property
    def row_layers(self) -> int:
        return 1 if self.plain else 3 + self.has_limits

    @property
    def node_layers(self) -> int:
        return 3 if self.oriented else 1

    def sum_layers(self, hard: bool) -> int:
        return 2 if self.plain else 3 if hard or not self.has_errors else 5


@cache
def preparer(form: Form) -> Any:
    """A thread for each row writes its line, and names its two nearest patches in one key."""
    n_features, plain, has_errors, has_limits, _ = form
    width, n_layers = form.width, form.row_layers

    @kernel
    def prepare(
        values: Any,
        errors: Any,
        limits: Any,
        variance: Any,
        centres: Any,
        error_gain: float,
        across: float,
        rows: Any,
        censored: Any,
        keys: Any,
    ) -> None:
        index = cuda.grid(1)
        if index >= len(keys):
            return
        row, centre = cuda.local.array((4, width), float32), cuda.local.array((1, width), float32)
        bits = 0
        for d in range(width):
            place = index * n_features + d
            value = values[place] if d < n_features else ZERO
            present = ONE if plain or (d < n_features and value == value) else ZERO
            row[VALUE, d] = min(max(value, -_FARTHEST), _FARTHEST) if present else ZERO
            error = min(errors[place], _FARTHEST) if has_errors and present else ZERO
            side = float32(limits[place]) if has_limits and present else ZERO
            own, extra = variance[min(d, n_features - 1)], error_gain * error * error
            row[PRECISION, d] = ZERO if side else present / (across * own + extra)
            row[RELATIVE, d] = present * own / (own + extra) if has_errors else present
            row[SIDE, d] = side / math.sqrt(own + extra)
            bits |= int64(side != ZERO) << d
        for layer in range(n_layers):
            for d in range(0, width, 4):
                four = row[layer, d], row[layer, d + 1], row[layer, d + 2], row[layer, d + 3]
                store_four(rows, (index * n_layers + layer) * width + d, four)
        if has_limits:
            censored[index] = bits

        n_patches = len(centres) // width
        first, second, least, next_least = int32(0), int32(0), _UNSEEN, _UNSEEN
        for patch in range(int32(n_patches)):
            fetch(centres, patch * width, centre, 1)
            square = distance(row, centre, n_features, plain, ONE)
            second = first if square < least else patch if square < next_least else second
            first = patch if square < least else first
            least, next_least = min(least, square), min(next_least, max(least, square))
        keys[index] = first * n_patches + second

    return prepare


@inline
def _mark(marks: Any, slot: int, index: int, n_parts: int, words_per_part: int) -> None:
    """Tell the warp that holds this node to count this row. Parts take turns at words of rows."""
    turn, part = divmod(int32(index >> 5), int32(n_parts))
    cuda.atomic.or_(
        marks, ((slot >> 5) * n_parts + part) * words_per_part + turn, 1 << (index & 31)
    )


@cache
def searcher(form: Form, purpose: int) -> Any:
    """A thread for each row visits the patches that could matter to it, its nearest two first.

    Rows come in the order of their keys, so the threads of a warp mostly want the same patches.
    """
    n_features, plain, _, has_limits, oriented = form
    width, line, node_layers = form.width, form.row_layers * form.width, form.node_layers
    soft = purpose in (SOFT, POSTERIOR)

    @kernel
    def search(
        rows: Any,
        censored: Any,
        keys: Any,
        order: Any,
        nodes: Any,
        centres: Any,
        radii: Any,
        table: Any,
        variance: Any,
        patch_size: int,
        noise: Any,
        marks: Any,
        n_parts: int,
        words_per_part: int,
        results: Any,
    ) -> None:
        index = cuda.grid(1)
        if index >= len(order):
            return
        common, excess, shrink, offset = noise
        source, n_nodes = order[index], int32(len(nodes) // (node_layers * width))
        row, node = cuda.local.array((4, width), float32), cuda.local.array((3, width), float32)
        fetch(rows, source * line, row, 1 if plain else 2)
        bits = censored[source] if has_limits else 0
        sharpest = common * variance[0] if plain else ZERO
        for d in range(0 if plain else n_features):
            sharpest = max(sharpest, row[PRECISION, d] * variance[d])
        sharpest = math.sqrt(sharpest)

        best, runner_up, marked = int32(0), int32(0), int32(-1)
        least = next_least = reach = _UNSEEN
        total = moment = mean0 = mean1 = mean2 = mean3 = ZERO
        first, second = divmod(int32(keys[source]), int32(len(radii)))
        for step in range(int32(-2), int32(len(radii))):
            patch = first if step == -2 else second if step == -1 else step
            if (step > -2 and patch == first) or (step > -1 and patch == second):
                continue
            fetch(centres, patch * width, node, 1)
            far = _SLACK * math.sqrt(distance(row, node, n_features, plain, common))
            near = max(far - sharpest * radii[patch], ZERO)
            if shrink * near * near + offset > reach:
                continue
            begin = int32(patch * patch_size)
            for slot in range(begin, int32(min(begin + patch_size, n_nodes))):
                fetch(nodes, slot * node_layers * width, node, node_layers)
                energy = distance(row, node, n_features, plain, common)
                if oriented:
                    energy += orientation(row, node, n_features, plain, common, excess)
                if has_limits and energy <= reach:
                    start = slot * node_layers * width
                    energy += censoring(rows, source * line, nodes, start, width, bits)
                if soft and energy <= reach:
                    # Sums are kept relative to the best node so far.
                    rise = HALF * (energy - least)
                    ratio = exp(-abs(rise))
                    old, new = (ratio, ONE) if rise < ZERO else (ONE, ratio)
                    moment = old * (moment - min(rise, ZERO) * total) + new * max(rise, ZERO)
                    total = old * total + new
                    if purpose == POSTERIOR:
                        a, b, c, e = load_four(table, 4 * slot)
                        mean0, mean1 = old * mean0 + new * a, old * mean1 + new * b
                        mean2, mean3 = old * mean2 + new * c, old * mean3 + new * e
                    elif slot >> 5 != marked:
                        marked = int32(slot >> 5)
                        _mark(marks, slot, index, n_parts, words_per_part)
                runner_up = best if energy < least else slot if energy < next_least else runner_up
                best = slot if energy < least else best
                least, next_least = min(least, energy), min(next_least, max(least, energy))
                reach = least + _NEGLIGIBLE if soft else least if purpose == HARD else next_least

        if purpose == HARD:
            _mark(marks, best, index, n_parts, words_per_part)
        fetch(rows, source * line, row, line // width)
        fetch(nodes, best * node_layers * width, node, 1)
        n_present = normaliser = norm = square = weight = ZERO
        for d in range(n_features):
            value, precision = row[VALUE, d], common if plain else row[PRECISION, d]
            relative = ONE if plain else row[RELATIVE, d]
            gap, round_precision = value - node[0, d], relative / variance[d]
            n_present += ONE if relative > ZERO else ZERO
            normaliser += math.log(_TWO_PI / precision) if precision > ZERO else ZERO
            norm += precision * value * value
            counts = not has_limits or gap * row[SIDE, d] >= ZERO
            square += round_precision * gap * gap if counts else ZERO
            weight += round_precision

        results[NODE, index], results[LEAST, index] = best, least
        results[N_PRESENT, index] = n_present
        if soft:
            results[TOTAL, index] = total
            log_mean = math.log(total / float32(n_nodes))
            results[LOG_DENSITY, index] = log_mean - HALF * (least + normaliser)
        if purpose >= NEAREST:
            results[DISTANCE, index] = math.sqrt(float32(n_features) * square / weight)
        if purpose == NEAREST:
            results[RUNNER_UP, index], results[NEXT_LEAST, index] = runner_up, next_least
            results[NORM, index] = norm
        if purpose == POSTERIOR:
            results[ENTROPY, index] = math.log(total) + moment / total
            results[MEAN, index], results[MEAN + 1, index] = mean0 / total, mean1 / total
            results[MEAN + 2, index], results[MEAN + 3, index] = mean2 / total, mean3 / total

    return search


@cache
def adder(form: Form, hard: bool) -> Any:
    """A thread for each node and part adds up the rows that the search marked for its warp.

    It sums offsets from the node, since sums of the values themselves would cancel in float32.
    """
    n_features, plain, _, has_limits, oriented = form
    width, line, node_layers = form.width, form.row_layers * form.width, form.node_layers
    n_layers = form.sum_layers(hard)

    @kernel
    def add(
        rows: Any,
        censored: Any,
        order: Any,
        nodes: Any,
        noise: Any,
        marks: Any,
        words_per_part: int,
        results: Any,
        weights: Any,
        sums: Any,  # (part, layer × feature + 1, slot), zeroed; the last term is the hits
    ) -> None:
        common, excess, _, _ = noise
        n_parts, warp = len(sums), cuda.grid(1) >> 5
        squad, part = divmod(warp, n_parts)
        slot = squad * WARP + (cuda.grid(1) & 31)
        start = slot * node_layers * width
        if start >= len(nodes):
            return
        row, node = cuda.local.array((4, width), float32), cuda.local.array((3, width), float32)
        own, hits = cuda.local.array((5, width), float32), ZERO
        fetch(nodes, start, node, node_layers)
        for layer in range(n_layers):
            for d in range(n_features):
                own[layer, d] = ZERO

        for turn in range(words_per_part):
            word = marks[warp * words_per_part + turn]
            while word:
                index = (turn * n_parts + part) * WARP + cuda.ffs(word) - 1
                word &= word - 1
                source, share = order[index], weights[index]
                fetch(rows, source * line, row, 1 if plain else 3)
                bits = censored[source] if has_limits else 0
                if hard:
                    share = share if results[NODE, index] == float32(slot) else ZERO
                else:
                    least = results[LEAST, index]
                    energy = distance(row, node, n_features, plain, common)
                    if oriented:
                        energy += orientation(row, node, n_features, plain, common, excess)
                    if has_limits:
                        energy += censoring(rows, source * line, nodes, start, width, bits)
                    share *= exp(min(HALF * (least - energy), ZERO)) / results[TOTAL, index]

                hits += share
                for d in range(n_features):
                    gap = row[VALUE, d] - node[0, d] if plain or row[PRECISION, d] else ZERO
                    p = share if plain else share * row[RELATIVE, d]
                    q = p * row[RELATIVE, d] if n_layers == 5 else p
                    own[SQUARE, d] += q * gap * gap
                    own[GAP, d] += p * gap
                    own[WEIGHT, d] += p
                    own[FINE_GAP, d] += q * gap
                    own[FINE_WEIGHT, d] += q
                while bits and share:  # a feature found at run time has no register
                    d = cuda.ffs(bits) - 1
                    bits &= bits - 1
                    _, shift, spread = limit(rows, source * line + d, width, nodes[start + d])
                    relative = rows[source * line + RELATIVE * width + d]
                    p = share * relative
                    q = p * relative if n_layers == 5 else p
                    sums[part, SQUARE * n_features + d, slot] += q * spread
                    sums[part, GAP * n_features + d, slot] += p * shift
                    if n_layers == 5:
                        sums[part, FINE_GAP * n_features + d, slot] += q * shift

        for layer in range(n_layers):
            for d in range(n_features):
                sums[part, layer * n_features + d, slot] += own[layer, d]
        sums[part, n_layers * n_features, slot] = hits

    return add
