"""Places between the nodes: a row follows the linear maps of the nodes around its best one."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled, inline, plain_array
from armillary.kernels.energies import MAX_VALUE, PackedBlock
from armillary.kernels.mixture import Floats, Mixture
from armillary.parallel.block import Block
from armillary.parallel.gpu import on_host


class Charts(NamedTuple):
    """A linear map J at each node, from places near it to values."""

    places: Floats  # (node, 2)
    candidates: NDArray[np.int32]  # (node, candidate): the node itself first; −1 fills up
    tangents: NDArray[np.float32]  # (node, 2, feature)
    ridge: Floats  # (node,)
    reach: Floats  # (node,) the longest step
    width: Floats  # (node,) a candidate weighs exp(−its extra squared distance / width)


def local_places(block: Block, mixture: Mixture, node: Any, charts: Charts) -> Floats:
    """Average the candidates' ridge steps (J P Jᵀ + λ)⁻¹ J P (t − y). NaN where `node` is −1.

    P is a value's relative precision. A limit counts only if the best node violates it.
    """
    places = np.full((len(block), 2), np.nan)
    noise = mixture.error_gain / mixture.variance
    kinds = np.float64, np.int32, np.float32, np.float64, np.float64, np.float64
    _place_rows(
        PackedBlock.of(on_host(block)),
        plain_array(node, np.int32),
        plain_array(mixture.nodes, np.float32),
        noise.astype(np.float32),
        Charts(*map(plain_array, charts, kinds)),
        np.empty((2, len(noise)), np.float32),
        places,
    )
    return places


@inline
def _load_row(
    rows: PackedBlock, row: int, home: Any, noise: Any, values: Any, precisions: Any
) -> None:
    largest = np.float32(MAX_VALUE)
    for d in range(len(values)):
        value = rows.values[row, d]
        precisions[d] = value == value
        values[d] = min(max(value, -largest), largest) if value == value else np.float32(0)
    if len(rows.errors):
        for d in range(len(values)):
            if precisions[d] > 0:
                precisions[d] = 1 / (1 + noise[d] * min(rows.errors[row, d], largest) ** 2)
    if len(rows.limits):
        for d in range(len(values)):
            precisions[d] *= (values[d] - home[d]) * rows.limits[row, d] >= 0


@partial(compiled, fastmath={"reassoc", "contract"}, _nrt=False)
def _place_rows(
    rows: PackedBlock, best: Any, nodes: Any, noise: Any, charts: Charts, buffers: Any, out: Any
) -> None:
    values, precisions, zero = buffers[0], buffers[1], np.float32(0)
    for row in range(len(best)):
        home = best[row]
        if home < 0:
            continue
        _load_row(rows, row, nodes[home], noise, values, precisions)
        least = total = x = y = 0.0
        for node in charts.candidates[home]:
            if node < 0:
                break
            centre, first, second = nodes[node], charts.tangents[node, 0], charts.tangents[node, 1]
            square = u = v = aa = ab = bb = zero
            for d in range(len(values)):
                diff = values[d] - centre[d]
                a, b = precisions[d] * first[d], precisions[d] * second[d]
                square += precisions[d] * diff * diff
                u, v = u + a * diff, v + b * diff
                aa, ab, bb = aa + a * first[d], ab + a * second[d], bb + b * second[d]
            a2, b2 = aa + charts.ridge[node], bb + charts.ridge[node]
            dx, dy, determinant = b2 * u - ab * v, a2 * v - ab * u, a2 * b2 - ab * ab
            soft = 1 / np.sqrt(determinant**2 + (dx * dx + dy * dy) / charts.reach[node] ** 2)
            if node == home:
                least = np.float64(square)
            weight = np.exp(np.float32(min(least - square, 0.0) / charts.width[home]))
            x += weight * (charts.places[node, 0] + soft * dx)
            y += weight * (charts.places[node, 1] + soft * dy)
            total += weight
        out[row, 0], out[row, 1] = x / total, y / total
