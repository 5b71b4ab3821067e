"""Exact weighted quantiles in each cell, by selection, which is quicker than a sort."""

from typing import Any

import numpy as np

from armillary.kernels.compiler import compiled


@compiled
def selected(cells: Any, weights: Any, values: Any, wanted: Any) -> Any:
    """(cell, level): the least value at which the cell's weight reaches each rising `wanted`."""
    starts = np.zeros(len(wanted) + 1, np.intp)
    for cell in cells:
        starts[np.uintp(cell + 1)] += 1
    starts = starts.cumsum()
    stops, lines = starts[:-1].copy(), np.empty((len(values), 2))
    for row, value in enumerate(values):
        if weights[row] > 0 and value == value:
            cell = np.uintp(cells[row])
            at = np.uintp(stops[cell])
            lines[at, 0], lines[at, 1] = value, weights[row]
            stops[cell] += 1

    found, lot = np.full(wanted.shape, np.nan), 1
    # Runs of lines that hold some of the levels, with the weight that lies below them.
    runs = [(0, 0, 0, 0, 0.0)] * wanted.shape[1]
    for cell in np.flatnonzero(stops > starts[:-1]):
        runs[0], n_runs = (starts[cell], stops[cell], 0, wanted.shape[1], 0.0), 1
        while n_runs:
            n_runs -= 1
            start, stop, first, last, below = runs[n_runs]
            lot = (lot * 1664525 + 1013904223) % 2**32  # so that no order of rows is slow
            pivot = lines[start + (lot * (stop - start) >> 32), 0]
            middle, held = _parted(lines, start, stop, pivot, False)
            is_least = middle == start
            if is_least:
                middle, held = _parted(lines, start, stop, pivot, True)
            split = first
            for level in range(first, last):
                found[cell, level] = pivot  # until a later run knows better
                split += (wanted[cell, level] <= below + held) | (middle == stop)
            if split < last:
                runs[n_runs], n_runs = (middle, stop, split, last, below + held), n_runs + 1
            if split > first and not is_least:
                runs[n_runs], n_runs = (start, middle, first, split, below), n_runs + 1
    return found


@compiled
def _parted(lines: Any, start: int, stop: int, pivot: float, with_ties: bool) -> tuple[int, float]:
    """Move the lesser values to the front, without a branch. Give their end and their weight."""
    end, held = start, 0.0
    for row in range(start, stop):
        at, front = np.uintp(row), np.uintp(end)
        value, weight = lines[at, 0], lines[at, 1]
        lines[at, 0], lines[at, 1] = lines[front, 0], lines[front, 1]
        lines[front, 0], lines[front, 1] = value, weight
        is_less = value <= pivot if with_ties else value < pivot
        end += is_less
        held += weight * is_less
    return end, held
