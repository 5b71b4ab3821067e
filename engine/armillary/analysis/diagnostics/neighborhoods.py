"""Trustworthiness and continuity (Venna & Kaski 2001), without a matrix of distances."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from armillary.analysis.diagnostics.layouts import Layout, LayoutRows
from armillary.kernels.compiler import compiled
from armillary.models.geometry import Floats
from armillary.models.mesh import Values
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, MemoryBlocks

N_SAMPLES, SAMPLE_ROWS = 5, 5000


def share_needed(n_rows: int) -> float:
    """The chance with which to draw each row, so that the samples are all but sure to fill."""
    return 1.05 * N_SAMPLES * SAMPLE_ROWS / n_rows


def table(
    parts: list[LayoutRows], layouts: list[Layout], k: int, seed: int
) -> Iterator[dict[str, Any]]:
    """The mean and spread over disjoint samples, or all rows at once if they are few."""
    block = Block.concatenate([part.block for part in parts])
    size = min(len(block), SAMPLE_ROWS)
    k = min(k, (size - 1) // 2)  # the scores' scale holds only below half the rows
    order = np.random.default_rng(seed).permutation(len(block))
    count = min(len(block) // size, N_SAMPLES)
    samples: Blocks[Any] = MemoryBlocks(np.split(order[: count * size], count), (size,) * count)
    for number, layout in enumerate(layouts):
        places = np.concatenate([part.places[number] for part in parts])
        found = np.array(samples.reduce(_score, block, places, k, layout.period))
        spread = found.std(axis=0, ddof=1) if count > 1 else (np.nan, np.nan)
        yield {
            "layout": layout.name,
            "trustworthiness": found[:, 0].mean(),
            "trustworthiness_sd": spread[0],
            "continuity": found[:, 1].mean(),
            "continuity_sd": spread[1],
            "neighbors": k,
            "samples": count,
            "sample_rows": size,
        }


def _score(block: Block, places: Floats, k: int, period: Any, rows: Any) -> list[Floats]:
    return [scores(Values.of(block[rows]), places[rows], k, period)]


def scores(rows: Values, places: Floats, k: int, period: Floats | None = None) -> Floats:
    """Are neighbours on the layout neighbours among the data, and the other way round?

    Ties go to the earlier row, so shuffle the rows. On a sphere, chords rank as arcs do.
    """
    n_rows = len(places)
    columns = (np.ascontiguousarray(a.T) for a in (rows.values, rows.precision, places))
    wraps = np.zeros(places.shape[1]) if period is None else np.array(period, float)
    return 1 - 2 * _excess_ranks(*columns, wraps, k) / (n_rows * k * (2 * n_rows - 3 * k - 1))


@compiled
def _excess_ranks(values: Any, precision: Any, places: Any, period: Any, k: int) -> Any:
    n_rows, excess = values.shape[1], np.zeros(2)
    among, shared, across = np.empty(n_rows), np.empty(n_rows), np.empty(n_rows)
    for row in range(n_rows):
        among[:], shared[:], across[:] = 0, 0, 0
        for feature in range(len(values)):
            value, own = values[feature, row], precision[feature, row]
            for other in range(n_rows):
                weight = own * precision[feature, other]
                among[other] += weight * (values[feature, other] - value) ** 2
                shared[other] += weight
        for other in range(n_rows):
            among[other] = among[other] / shared[other] if shared[other] else np.inf
        for axis in range(len(places)):
            place, length = places[axis, row], period[axis]
            for other in range(n_rows):
                gap = abs(places[axis, other] - place)
                across[other] += (min(gap, length - gap) if length else gap) ** 2
        among[row] = across[row] = np.inf
        excess[0] += _excess(across, among, k)
        excess[1] += _excess(among, across, k)
    return excess


@compiled
def _excess(choosing: Any, ranking: Any, k: int) -> int:
    """By how much the ranks of the k nearest in one space exceed k in the other."""
    nearest, least = np.zeros(k, np.int64), np.full(k, np.inf)
    for other in range(len(choosing)):
        if choosing[other] < least[k - 1]:
            at = k - 1
            while at and least[at - 1] > choosing[other]:
                nearest[at], least[at] = nearest[at - 1], least[at - 1]
                at -= 1
            nearest[at], least[at] = other, choosing[other]
    total = 0
    for neighbour in nearest:
        distance, rank = ranking[neighbour], 1
        for other in range(len(ranking)):
            is_tied = (ranking[other] == distance) & (other < neighbour)
            rank += (ranking[other] < distance) | is_tied
        total += max(rank - k, 0)
    return total
