"""Exact searches for the k nearest rows: in a k-d tree that allows missing values, and in balls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.kernels.compiler import compiled

Singles = NDArray[np.float32]

MISSING_COST = 2.0  # the mean squared difference between two standardised values
LEAF_ROWS, TRIAL_ROWS = 64, 16
TILE_VALUES = 2**16
LOW, HIGH, MISSING = range(3)  # the lines of a box; the last is the cost of any missing value


class KdTree(NamedTuple):
    rows: NDArray[np.int32]  # (branch, leaf, place), from 0; −1 fills the spare places
    values: Singles  # (branch, leaf, feature, place)
    boxes: Singles  # (branch, leaf, line, feature)
    branch_boxes: Singles  # (branch, line, feature)

    @classmethod
    def of(cls, values: Singles) -> Self:
        """Halve the rows repeatedly, each time along the feature that varies most."""
        (n_rows, width), values = values.shape, np.ascontiguousarray(values)
        depth = max(math.ceil(math.log2(n_rows / LEAF_ROWS)), 0)
        # The spare places wrap around to the first rows, so they widen no box.
        order = np.arange(math.ceil(n_rows / 2**depth) * 2**depth)[None]
        for _ in range(depth):
            count, size = order.shape
            trial = np.nan_to_num(values.take(order[:, :: size // TRIAL_ROWS].T, 0, mode="wrap"))
            keys = values.take(order * width + trial.var(0).argmax(1)[:, None], mode="wrap")
            # With NaN among them, NumPy would not partition the keys in vectors.
            halves = np.fmax(keys, -np.inf).argpartition(size // 2)
            order = order.take(halves + size * np.arange(count)[:, None]).reshape(2 * count, -1)
        order = order.reshape(2 ** (depth // 2), -1, order.shape[1])
        leaves = np.stack([values.take(branch, 0, mode="wrap").mT.copy() for branch in order])
        costs = np.where(np.isnan(leaves).any(-1), np.float32(MISSING_COST), np.float32(np.inf))
        boxes = np.stack([np.fmin.reduce(leaves, -1), np.fmax.reduce(leaves, -1), costs], 2)
        outer = np.fmin.reduce(boxes, 1)
        outer[:, HIGH] = np.fmax.reduce(boxes[:, :, HIGH], 1)
        return cls(np.where(order < n_rows, order, -1).astype(np.int32), leaves, boxes, outer)

    def values_of(self, row: int) -> Singles:
        branch, leaf, place = np.unravel_index((self.rows == row).argmax(), self.rows.shape)
        return self.values[branch, leaf, :, place]


@dataclass
class NearestRows:
    """The `count` rows so far with the least sums of squares over the target's features."""

    target: Singles
    count: int
    rows: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    sums: Singles = field(default_factory=lambda: np.empty(0, np.float32))
    n_compared: int = 0

    def __post_init__(self) -> None:
        self.has = np.isfinite(self.target).astype(np.float32)

    def __add__(self, other: Self) -> Self:
        both = type(self)(self.target, self.count, self.rows, self.sums)
        both._enter(other.rows, other.sums)
        return both

    @property
    def worst(self) -> float:
        if len(self.sums) == self.count:
            return self.sums[-1]
        return np.inf if self.has.any() else 0

    def scan(self, first_row: int, values: Singles) -> Self:
        """Compare the target with every row of a (row, feature) array."""
        step = TILE_VALUES // len(self.target) + 1
        for start in range(0, len(values), step):
            tile = values[start : start + step]
            self._compare(first_row, np.arange(start, start + len(tile)), tile.T)
        return self

    def search(self, trees: dict[int, KdTree]) -> Self:
        """Open the nearest boxes first, and none that lies beyond the worst row found.

        The trees are given by their first rows.
        """
        branches = [(start, at) for start, tree in trees.items() for at in range(len(tree.rows))]
        bounds = np.concatenate([self._bounds(tree.branch_boxes) for tree in trees.values()])
        for number in bounds.argsort(kind="stable"):
            if bounds[number] >= self.worst:
                break
            start, at = branches[number]
            self._open(start, *(part[at] for part in trees[start][:3]))
        return self

    def _open(self, first_row: int, rows: Any, values: Singles, boxes: Singles) -> None:
        bounds, step = self._bounds(boxes), TILE_VALUES // values[0].size + 1
        waiting = bounds.argsort(kind="stable")
        while len(waiting := waiting[bounds[waiting] < self.worst]):
            self._compare(first_row, rows[waiting[:step]], values[waiting[:step]])
            waiting = waiting[step:]

    def _bounds(self, boxes: Singles) -> Singles:
        """The least sum that a row of each box can have."""
        outside = np.maximum(boxes[:, LOW] - self.target, self.target - boxes[:, HIGH]).clip(0)
        return np.fmin(outside**2, boxes[:, MISSING])[:, self.has > 0].sum(1)

    def _compare(self, first_row: int, rows: Any, values: Singles) -> None:
        """`values` is (..., feature, row). A row that shares no feature never matches."""
        squares = values - np.where(self.has, self.target, 0)[:, None]
        sums = self.has @ np.square(squares, out=squares)
        shared = rows >= 0
        if np.isnan(sums).any():
            n_missing = self.has @ np.isnan(squares).astype(np.float32)
            sums = self.has @ np.fmax(squares, 0) + MISSING_COST * n_missing
            shared &= n_missing < self.has.sum()
        self.n_compared += rows.size
        if (closer := shared & (sums < self.worst)).any():
            self._enter(rows[closer] + np.int64(first_row), sums[closer])

    def _enter(self, rows: Any, sums: Singles) -> None:
        rows, sums = np.concatenate([self.rows, rows]), np.concatenate([self.sums, sums])
        best = np.lexsort([rows, sums])[: self.count]
        self.rows, self.sums = rows[best], sums[best]


BALL = 64  # anchors
STRIDE = 4  # features that one sweep along a ball takes
SLACK = np.float32(1.0001)  # for rounding, in the test of whether a ball is too far


class Balls(NamedTuple):
    members: Singles  # (ball, feature, member); infinitely far where a ball is not full
    anchors: NDArray[np.intp]  # (ball, member)
    centres: Singles  # (feature, ball)
    radii: Singles

    @classmethod
    def of(cls, points: NDArray[np.float64]) -> Self:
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

    def nearest(
        self, rows: NDArray[np.float64], count: int
    ) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """(row, neighbour) distances and anchors, nearest first."""
        squares, anchors = _search(_padded(rows), *self, count)
        return np.sqrt(squares, dtype=np.float64), anchors


def _padded(rows: NDArray[np.float64]) -> Singles:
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
