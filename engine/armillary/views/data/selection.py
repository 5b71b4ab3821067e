"""Selections as predicates on rows, which are small, exact for any table, and can be saved."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, Self

import dask.array as da
import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from armillary.errors import preview
from armillary.kernels.compiler import compiled
from armillary.views.data.spaces import BOUNDED, FEATURE, MAP_AXES, NODE, Space
from armillary.views.data.table import Table, tiles

BANDS = 512


class Polygon:
    """An outline under the even-odd rule. A point is tested only against edges at its height."""

    def __init__(self, xs: Any, ys: Any) -> None:
        start = np.column_stack([xs, ys]).astype(np.float64)
        self.low, self.high = start.min(axis=0), start.max(axis=0)
        edges = np.hstack([start, np.roll(start, -1, axis=0)])
        edges = edges[edges[:, 1] != edges[:, 3]]
        self.per_height = BANDS / ((self.high[1] - self.low[1]) or 1)
        ends = np.sort(((edges[:, 1::2] - self.low[1]) * self.per_height).astype(int), axis=1)
        bands = np.arange(BANDS + 1)[:, None]
        band, edge = np.nonzero((ends[:, 0] <= bands) & (bands <= ends[:, 1]))
        self.edges = edges[edge]
        self.starts = np.searchsorted(band, np.arange(BANDS + 2))

    def contains(self, x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.bool_]:
        return _contains(x, y, self.low, self.high, self.per_height, self.starts, self.edges)


@compiled
def _contains(
    x: Any, y: Any, low: Any, high: Any, per_height: float, starts: Any, edges: Any
) -> Any:
    (left, bottom), (right, top) = low, high
    inside = np.empty(len(x), np.bool_)
    for at in range(len(x)):
        inside[at] = (x[at] >= left) & (x[at] <= right) & (y[at] >= bottom) & (y[at] <= top)
    for i in np.flatnonzero(inside):
        band, odd = int((y[i] - bottom) * per_height), False
        for edge in range(starts[band], starts[band + 1]):
            x0, y0, x1, y1 = edges[edge, 0], edges[edge, 1], edges[edge, 2], edges[edge, 3]
            to_the_left = ((x[i] - x0) * (y1 - y0) < (y[i] - y0) * (x1 - x0)) == (y1 > y0)
            odd ^= ((y0 > y[i]) != (y1 > y[i])) & to_the_left
        inside[i] = odd
    return inside


@dataclass(frozen=True)
class Outline:
    """Rows that a space shows inside a lasso or a box."""

    space: Space
    corners: Annotated[tuple[tuple[float, float], ...], Field(min_length=1)]
    kind: Literal["outline"] = field(default="outline", repr=False)

    def __str__(self) -> str:
        names = [name.removeprefix(FEATURE).removeprefix(BOUNDED) for name in self.space.columns]
        return f"outline on {'the map' if names[0] in MAP_AXES else preview(names, 3)}"

    def mask(self, table: Table) -> da.Array:
        inside = partial(_inside, self.space, Polygon(*zip(*self.corners, strict=True)))
        return table.per_row(inside, self.space.columns, bool)


def _inside(space: Space, polygon: Polygon, *columns: NDArray[Any]) -> NDArray[np.bool_]:
    inside = np.empty(len(columns[0]), bool)
    for tile in tiles(len(inside)):
        inside[tile] = polygon.contains(*space.project(*(column[tile] for column in columns)))
    return inside


@dataclass(frozen=True)
class Range:
    """Rows with `low` ≤ a column or expression ≤ `high`."""

    column: str
    low: float
    high: float
    kind: Literal["range"] = field(default="range", repr=False)

    @classmethod
    def rounded(cls, column: str, ends: Any, steps: Any) -> Self:
        """With each end rounded within its step, so that it is short and is shown in full."""
        decimals = np.ceil(-np.log10(np.broadcast_to(steps, 2))).astype(int).tolist()
        low, high = (round(float(end), n) + 0 for end, n in zip(ends, decimals, strict=True))
        return cls(column, low, high)

    def __str__(self) -> str:
        return f"{self.low:.15g} ≤ {self.column.removeprefix(FEATURE)} ≤ {self.high:.15g}"

    def mask(self, table: Table) -> da.Array:
        return table.derive(self._holds, [table.numbers(self.column)], bool)

    def _holds(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        # As in a condition, a float32 column is compared in its own precision.
        return (values >= float(self.low)) & (values <= float(self.high))


@dataclass(frozen=True)
class Classes:
    """Rows with any of these labels in a column."""

    column: str
    labels: tuple[str, ...]
    kind: Literal["classes"] = field(default="classes", repr=False)

    def __str__(self) -> str:
        return f"{self.column}: {', '.join(self.labels)}"

    def mask(self, table: Table) -> da.Array:
        chosen = np.array([label in self.labels for label in table.classes(self.column).labels])
        return table.derive(chosen.__getitem__, [table.codes(self.column)], bool)


@dataclass(frozen=True)
class InClass:
    """Rows of some classes that an outline or a range also holds."""

    classes: Classes
    part: Outline | Range
    kind: Literal["in class"] = field(default="in class", repr=False)

    def __str__(self) -> str:
        return f"{self.part} in {self.classes}"

    def mask(self, table: Table) -> da.Array:
        return self.classes.mask(table) & self.part.mask(table)


@dataclass(frozen=True)
class Where:
    """Rows for which an expression is true."""

    expression: str
    kind: Literal["where"] = field(default="where", repr=False)

    def __str__(self) -> str:
        return self.expression

    def mask(self, table: Table) -> da.Array:
        return table.condition(self.expression)


@dataclass(frozen=True)
class Node:
    """The rows of one node."""

    node: int
    kind: Literal["node"] = field(default="node", repr=False)

    def __str__(self) -> str:
        return f"node {self.node}"

    def mask(self, table: Table) -> da.Array:
        return table.numbers(NODE) == self.node


@dataclass(frozen=True, kw_only=True)
class Cluster(Node):
    """The rows of all a cluster's nodes, of which `node` is one."""

    cluster: int
    nodes: tuple[int, ...]
    among: int = 0  # the number of clusters in its cut, if that is known
    kind: Literal["cluster"] = field(default="cluster", repr=False)  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"cluster {self.cluster}" + f" of {self.among}" * bool(self.among)

    def mask(self, table: Table) -> da.Array:
        return table.derive(partial(np.isin, test_elements=self.nodes), [table.numbers(NODE)], bool)


@dataclass(frozen=True)
class Rows:
    """Rows by their position in the catalogue."""

    rows: tuple[int, ...]
    kind: Literal["rows"] = field(default="rows", repr=False)

    def __str__(self) -> str:
        return f"{len(self.rows):,} chosen rows"

    def mask(self, table: Table) -> da.Array:
        return table.marking(np.array(self.rows, np.int64))


Predicate = Annotated[
    Outline | Range | Classes | InClass | Where | Node | Cluster | Rows, Field(discriminator="kind")
]
Mode = Literal["new", "add", "subtract", "intersect"]

_SIGNS = {"new": "", "add": "+ ", "subtract": "− ", "intersect": "∩ "}


@dataclass(frozen=True)
class Selection:
    """Predicates combined from first to last. With none, all rows are selected."""

    steps: tuple[tuple[Mode, Predicate], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __str__(self) -> str:
        return "  ".join(f"{_SIGNS[mode]}{predicate}" for mode, predicate in self.steps)

    def then(self, mode: Mode, predicate: Predicate) -> Self:
        """The selection with one more step. As a first step, `subtract` takes from all rows."""
        if mode == "new" or (not self and mode != "subtract"):
            return type(self)((("new", predicate),))
        return type(self)((*self.steps, (mode, predicate)))

    def mask(self, table: Table) -> da.Array | None:
        """True for each selected row. None stands for all of them."""
        return table.hold(self, partial(self._combine, table)) if self else None

    def count(self, table: Table) -> int:
        if not self:
            return table.n_rows
        return table.fact(("count", self), lambda: table.reduce(_count, [self.mask(table)]))

    def count_by_class(self, table: Table, column: str) -> list[int]:
        def add_up() -> list[int]:
            arrays = [self.mask(table), table.codes(column)]
            return table.reduce(_count_codes, arrays, len(table.classes(column).labels)).tolist()

        return table.fact(("count", self, column), add_up)

    def first_rows(self, table: Table, count: int) -> NDArray[np.int64]:
        if not self:
            return np.arange(min(count, table.n_rows))
        return np.array(table.reduce(_first, [self.mask(table)], count)[:count], np.int64)

    def _combine(self, table: Table) -> da.Array:
        before = type(self)(self.steps[:-1])
        mask = before.mask(table) if table.holds(before) else None
        for mode, predicate in self.steps if mask is None else self.steps[-1:]:
            mask = _combined(mask, mode, predicate.mask(table))
        assert mask is not None
        return mask


def _combined(before: da.Array | None, mode: Mode, chosen: da.Array) -> da.Array:
    if mode == "subtract":
        chosen = ~chosen
    if before is None or mode == "new":
        return chosen
    return before | chosen if mode == "add" else before & chosen


def _first(count: int, first_row: int, mask: NDArray[np.bool_]) -> list[int]:
    return (first_row + np.flatnonzero(mask)[:count]).tolist()


def _count(first_row: int, mask: NDArray[np.bool_]) -> int:
    return int(np.count_nonzero(mask))


def _count_codes(
    n_classes: int, first_row: int, mask: NDArray[np.bool_], codes: NDArray[np.uint16]
) -> NDArray[np.int64]:
    counts = np.zeros(n_classes, np.int64)
    for tile in tiles(len(mask)):
        counts += np.bincount(codes[tile].compress(mask[tile]), minlength=n_classes)
    return counts
