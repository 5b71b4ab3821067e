"""A k-d tree of rows that have gaps, as plain arrays, and the exact search of many such."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Singles = NDArray[np.float32]

GAP_COST = 2.0  # the mean squared difference between two standardised values
LEAF_ROWS, TRIAL_ROWS = 64, 16
TILE_VALUES = 2**16
LOW, HIGH, GAP = range(3)  # the lines of a box; GAP is what a gap costs, if the box has one


class Tree(NamedTuple):
    rows: NDArray[np.int32]  # (branch, leaf, place), from 0; −1 fills the spare places
    values: Singles  # (branch, leaf, feature, place)
    boxes: Singles  # (branch, leaf, line, feature)
    branch_boxes: Singles  # (branch, line, feature)

    @classmethod
    def of(cls, values: Singles) -> Self:
        """Halve the rows again and again, each time along the feature that varies most."""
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
        gaps = np.where(np.isnan(leaves).any(-1), np.float32(GAP_COST), np.float32(np.inf))
        boxes = np.stack([np.fmin.reduce(leaves, -1), np.fmax.reduce(leaves, -1), gaps], 2)
        outer = np.fmin.reduce(boxes, 1)
        outer[:, HIGH] = np.fmax.reduce(boxes[:, :, HIGH], 1)
        return cls(np.where(order < n_rows, order, -1).astype(np.int32), leaves, boxes, outer)

    def values_of(self, row: int) -> Singles:
        branch, leaf, place = np.unravel_index((self.rows == row).argmax(), self.rows.shape)
        return self.values[branch, leaf, :, place]


@dataclass
class Nearest:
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
        """Try every (row, feature)."""
        step = TILE_VALUES // len(self.target) + 1
        for start in range(0, len(values), step):
            tile = values[start : start + step]
            self._compare(first_row, np.arange(start, start + len(tile)), tile.T)
        return self

    def search(self, trees: dict[int, Tree]) -> Self:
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
        return np.fmin(outside**2, boxes[:, GAP])[:, self.has > 0].sum(1)

    def _compare(self, first_row: int, rows: Any, values: Singles) -> None:
        """`values` is (..., feature, row). A row that shares no feature is like nothing."""
        squares = values - np.where(self.has, self.target, 0)[:, None]
        sums = self.has @ np.square(squares, out=squares)
        shared = rows >= 0
        if np.isnan(sums).any():
            n_gaps = self.has @ np.isnan(squares).astype(np.float32)
            sums = self.has @ np.fmax(squares, 0) + GAP_COST * n_gaps
            shared &= n_gaps < self.has.sum()
        self.n_compared += rows.size
        if (closer := shared & (sums < self.worst)).any():
            self._enter(rows[closer] + np.int64(first_row), sums[closer])

    def _enter(self, rows: Any, sums: Singles) -> None:
        rows, sums = np.concatenate([self.rows, rows]), np.concatenate([self.sums, sums])
        best = np.lexsort([rows, sums])[: self.count]
        self.rows, self.sums = rows[best], sums[best]
