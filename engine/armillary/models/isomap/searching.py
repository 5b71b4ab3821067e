"""The nearest anchors of a row: an exact search, which skips the balls of anchors that lie far."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiling import compiled
from armillary.models.geometry import Floats

BALL = 64  # anchors
STRIDE = 4  # features that one sweep along a ball takes
SLACK = np.float32(1.0001)  # for rounding, in the test of whether a ball is too far

Singles = NDArray[np.float32]


class Balls(NamedTuple):
    members: Singles  # (ball, feature, member); infinitely far where a ball is not full
    anchors: NDArray[np.intp]  # (ball, member)
    centres: Singles  # (feature, ball)
    radii: Singles

    @classmethod
    def of(cls, points: Floats) -> Self:
        singles = _padded(points)
        groups = list(_halved(singles, np.arange(len(points))))
        members = np.full((len(groups), singles.shape[1], BALL), np.inf, np.float32)
        anchors = np.zeros((len(groups), BALL), np.intp)
        centres = np.array([singles[group].mean(0) for group in groups])
        radii = np.empty(len(groups), np.float32)
        for ball, group in enumerate(groups):
            members[ball, :, : len(group)], anchors[ball, : len(group)] = singles[group].T, group
            radii[ball] = np.linalg.norm(singles[group] - centres[ball], axis=1).max()
        return cls(members, anchors, centres.T.copy(), radii)

    def nearest(self, rows: Floats, count: int) -> tuple[Floats, NDArray[np.intp]]:
        """(row, neighbour) distances and anchors, nearest first."""
        squares, anchors = _search(_padded(rows), *self, count)
        return np.sqrt(squares, dtype=np.float64), anchors


def _padded(rows: Floats) -> Singles:
    padded = np.zeros((len(rows), -(-rows.shape[1] // STRIDE) * STRIDE), np.float32)
    padded[:, : rows.shape[1]] = rows
    return padded


def _halved(points: Singles, chosen: Any) -> Iterator[Any]:
    """Cut across the longest axis, so that all balls but one are full."""
    if len(chosen) <= BALL:
        yield chosen
        return
    offsets = points[chosen] - points[chosen].mean(0, np.float64)
    order = np.argsort(offsets @ np.linalg.eigh(offsets.T @ offsets).eigenvectors[:, -1])
    for half in np.split(chosen[order], [BALL * -(-len(chosen) // (2 * BALL))]):
        yield from _halved(points, half)


@partial(compiled, fastmath={"contract"}, inline="always")
def _square(row: Any, columns: Any, squares: Any) -> None:
    """The squared distances of a row from (feature, point) columns."""
    for point in range(len(squares)):
        squares[point] = 0
    for at in range(0, len(row), STRIDE):
        a, b, c, d = row[at], row[at + 1], row[at + 2], row[at + 3]
        of_a, of_b, of_c, of_d = columns[at], columns[at + 1], columns[at + 2], columns[at + 3]
        for point in range(len(squares)):
            w, x, y, z = of_a[point] - a, of_b[point] - b, of_c[point] - c, of_d[point] - d
            squares[point] += w * w + x * x + y * y + z * z


@partial(compiled, inline="always")
def _sink(squares: Any, anchors: Any, size: int, square: Any, anchor: int) -> None:
    """Put an anchor in place of the farthest, which is the top of a heap."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and squares[child + 1] > squares[child]
        if squares[child] <= square:
            break
        squares[at], anchors[at], at = squares[child], anchors[child], child
    squares[at], anchors[at] = square, anchor


@partial(compiled, fastmath={"contract"})
def _search(rows: Any, members: Any, anchors: Any, centres: Any, radii: Any, count: int) -> Any:
    all_squares = np.empty((len(rows), count), np.float32)
    all_anchors = np.empty((len(rows), count), np.intp)
    to_centres, to_members = np.empty(len(radii), np.float32), np.empty(BALL, np.float32)
    squares, found = np.empty(count, np.float32), np.empty(count, np.intp)
    for number in range(len(rows)):
        squares[:], found[:], reach = np.inf, 0, np.float32(np.inf)
        _square(rows[number], centres, to_centres)
        # Neighbouring balls have close numbers, and XOR goes outward from the nearest.
        first = to_centres.argmin()
        for step in range(2 ** int(np.ceil(np.log2(len(radii))))):
            ball = first ^ step
            if ball >= len(radii) or to_centres[ball] > SLACK * (radii[ball] + reach) ** 2:
                continue
            _square(rows[number], members[ball], to_members)
            n_nearer, farthest = 0, squares[0]
            for member in range(BALL):
                n_nearer += to_members[member] < farthest
            for member in range(BALL if n_nearer else 0):
                if to_members[member] < squares[0]:
                    _sink(squares, found, count, to_members[member], anchors[ball, member])
            reach = np.sqrt(squares[0])
        for last in range(count - 1, -1, -1):
            all_squares[number, last], all_anchors[number, last] = squares[0], found[0]
            _sink(squares, found, last, squares[last], found[last])
    return all_squares, all_anchors
