"""A first look at every node in 8-bit integers, for rows that lie near the boxes of most tiles.

With u and v a row and a node less the nodes' mean, the nearest node has the least |v|²/2 − u·v.
Rounding them to û and v̂ moves that score by at most |u − û| |v| + |û| |v − v̂|, so a tile whose
least score is higher than another's by twice as much cannot hold the winner.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from armillary.kernels.compiler import lean
from armillary.kernels.energies import lane_buffer, transpose
from armillary.kernels.node_layout import Codes
from armillary.kernels.simd import (
    CPU_FEATURES,
    FLOATS,
    INTEGERS,
    LANES,
    absolute,
    as_bits,
    elementwise,
    least_of_nodes,
    load,
    maximum,
    minimum,
    octet,
    rint,
    spread,
    sqrt,
    store,
    vector,
)

# Only a processor that multiplies and adds four bytes in one instruction gains by the sieve.
IS_AVAILABLE = ("+avx512vnni" if LANES == 16 else "+avxvnni") in CPU_FEATURES
MAX_FEATURES = 4096  # the bounds below allow for the rounding of sums that are this long
_TINY = 1e-15  # covers lengths whose squares underflow


def _append_byte(builder: Any, word: Any, whole: Any) -> Any:
    kept = builder.lshr(builder.bitcast(word, INTEGERS), INTEGERS(8))
    byte = builder.shl(builder.fptosi(whole, INTEGERS), INTEGERS(24))
    return builder.bitcast(builder.or_(kept, byte), FLOATS)


def _add_products(builder: Any, *total_unsigned_signed: Any) -> Any:
    name, kind = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", ir.FunctionType(INTEGERS, [INTEGERS] * 3)
    words = [builder.bitcast(operand, INTEGERS) for operand in total_unsigned_signed]
    total = builder.call(cgutils.get_or_insert_function(builder.module, kind, name), words)
    return builder.bitcast(total, FLOATS)


def _as_number(builder: Any, word: Any) -> Any:
    return builder.sitofp(builder.bitcast(word, INTEGERS), FLOATS)


# A *word* is an integer or four bytes, which travel in the bits of a float.
append_byte = intrinsic(lambda _, word, whole: elementwise(_append_byte, word, whole))
add_products = intrinsic(lambda _, total, a, b: elementwise(_add_products, total, a, b))
as_number = intrinsic(lambda _, word: elementwise(_as_number, word))


class _Buffers(NamedTuple):
    rows: Any  # (lane,) positions in the block
    columns: Any  # (feature, lane), filled up with zeros to whole words
    words: Any  # (word, lane)
    scores: Any  # (tile, lane) the least in each


def sift(values: Any, order: Any, codes: Codes) -> Any:
    """(group of `LANES` rows in `order`, tile): a bit for each row whose winner may lie there."""
    n_tiles, _, n_words, _ = codes.words.shape
    lines = (lane_buffer(1, count)[0] for count in (4 * n_words, n_words, n_tiles))
    possible = np.empty((-(-len(order) // LANES), n_tiles), np.uint16)
    _sift_groups(values, order, codes, _Buffers(np.zeros(LANES, np.int64), *lines), possible)
    return possible


@lean
def _sift_groups(values: Any, order: Any, codes: Codes, buffers: _Buffers, possible: Any) -> None:
    columns, words, scores = buffers.columns, buffers.words, buffers.scores
    for group in range(len(possible)):
        for lane in range(LANES):
            buffers.rows[lane] = order[min(group * LANES + lane, len(order) - 1)]
        transpose(values, buffers.rows, columns)
        largest, norm = vector(_TINY), vector(0)
        for d in range(len(columns)):
            largest = maximum(absolute(load(columns[d]) - codes.mean[d]), largest)
            norm += load(columns[d]) * load(columns[d])

        step, word, length, error = largest / 127, vector(0), vector(0), vector(0)
        for d in range(len(columns)):
            value = load(columns[d]) - codes.mean[d]
            whole = rint(minimum(maximum(value / step, -127), 127))
            length += (whole * step) * (whole * step)
            error += (value - whole * step) * (value - whole * step)
            word = append_byte(word, whole)
            store(words[d // 4], word)
        length = sqrt(length) + _TINY
        # Float32 rounds the row itself, and then the sums that give its scores.
        rounding = 1e-7 * sqrt(norm) + 1e-6 * np.sqrt(len(columns)) * (length + codes.length)
        slack = (sqrt(error) + _TINY + rounding) * codes.length + length * codes.error

        least, unit = vector(np.inf), step * codes.step
        for tile in range(len(scores)):
            lowest = vector(np.inf)
            for index in range(codes.words.shape[1]):
                total, of_nodes = octet(0), codes.words[tile, index]
                for at in range(len(words)):
                    total = add_products(total, spread(of_nodes[at], 0), load(words[at]))
                score = spread(codes.halves[tile, index], 0) - unit * as_number(total)
                lowest = minimum(lowest, least_of_nodes(score))
            store(scores[tile], lowest)
            least = minimum(least, lowest)
        for tile in range(len(scores)):
            possible[group, tile] = ~as_bits(least + 2.002 * slack < load(scores[tile]))
