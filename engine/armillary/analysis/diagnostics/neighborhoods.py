"""Trustworthiness and continuity (Venna & Kaski 2001), without a matrix of distances."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from armillary.analysis.diagnostics.layouts import Layout, LayoutRows
from armillary.kernels.compiler import compiled
from armillary.models.geometry import Floats
from armillary.models.mesh import MeshRows
from armillary.parallel.block import Block
from armillary.parallel.blocks import Blocks, MemoryBlocks
from armillary.stats.sampling import KeyedSample, cutoff_for

N_SAMPLES, SAMPLE_ROWS = 5, 5000
GOOD, FAIR = 0.95, 0.85  # a layout at random scores 0.5
MIN_LEAD = 0.005  # the spread between samples of 5,000 rows is a few thousandths
TRUSTWORTHINESS = (
    "rows that lie together are alike",
    "some rows that lie together are not alike",
    "many rows that lie together are not alike, so do not trust its groups",
)
CONTINUITY = (
    "similar rows stay together",
    "some similar rows are torn apart",
    "many similar rows are torn apart, so do not trust its gaps",
)


def candidates(rows: LayoutRows, n_rows: int) -> KeyedSample:
    """The rows of a block that may be in the samples of a table of `n_rows`."""
    size = N_SAMPLES * SAMPLE_ROWS
    likely = np.flatnonzero(rows.keys <= np.uint64(cutoff_for(size, n_rows)))
    return KeyedSample.of(size, rows.keys, (rows.block, *rows.places), likely)


def table(sample: KeyedSample, layouts: list[Layout], k: int) -> Iterator[dict[str, Any]]:
    """Each layout's scores: their mean and spread over disjoint samples, if there are enough."""
    block, *positions = sample.winners()
    size = min(len(block), SAMPLE_ROWS)
    k = min(k, (size - 1) // 2)  # the scores' scale holds only below half the rows
    count = min(len(block) // size, N_SAMPLES)
    samples: Blocks[Any] = MemoryBlocks(np.split(np.arange(count * size), count), (size,) * count)
    for layout, places in zip(layouts, positions, strict=True):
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


def verdict(table: pd.DataFrame) -> str:
    """Put each layout's scores into words, and name the best layout if one stands out."""
    both = table[["trustworthiness", "continuity"]].to_numpy()
    if not (table["neighbors"].all() and np.isfinite(both).all()):
        return "There are too few rows to judge a layout by its neighbourhoods."
    grades, names = (both < GOOD).astype(int) + (both < FAIR), table["layout"].tolist()
    lines = [
        f"{name} is {('good', 'fair', 'poor')[max(trust, continuity)]}: "
        f"{TRUSTWORTHINESS[trust]}; {CONTINUITY[continuity]}."
        for name, (trust, continuity) in zip(names, grades, strict=True)
    ]
    if len(names) > 1:
        means = both.mean(1)
        margin = np.fmax(MIN_LEAD, table[["trustworthiness_sd", "continuity_sd"]].max(axis=None))
        *rest, last = table["layout"][means >= means.max() - margin]
        lines.append(
            f"{', '.join(rest)} and {last} keep neighbours about equally well."
            if rest
            else f"{last} keeps neighbours best."
        )
    return "\n".join(lines)


def _score(block: Block, places: Floats, k: int, period: Any, rows: Any) -> list[Floats]:
    return [scores(MeshRows.of(block[rows]), places[rows], k, period)]


def scores(rows: MeshRows, places: Floats, k: int, period: Floats | None = None) -> Floats:
    """Trustworthiness and continuity: whether the layout and the data share k neighbours.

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
                offset = abs(places[axis, other] - place)
                across[other] += (min(offset, length - offset) if length else offset) ** 2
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
