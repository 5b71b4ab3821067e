"""A grid of hexagons over a 2-D layout, laid out and numbered as in the R package quollr.

A layout's bins lifted among the data, each to the mean of its rows (Gamage et al., quollr).

A value counts by its precision 1 / (1 + s²), with its error s in scaled units. A limit stands at
its bound, and differs from a vertex only if that lies on its wrong side.
"""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.estimators.base import Estimator, Job, Trained
from armillary.estimators.inputs import Input, accept
from armillary.estimators.training_data import TrainingData
from armillary.kernels.compiler import compiled
from armillary.kernels.dispatch import place
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Floats
from armillary.parallel.block import Block

BUFFER = 0.1
MAX_BINS = 2**20
RISE = math.sqrt(3) / 2  # from one row of hexagons to the next, in their widths
SHARPNESS = 1e-3  # a noise so small that the kernels treat a limit as a hard bound

Pair = tuple[float, float]


@dataclass(frozen=True)
class Honeycomb:
    """In the layout's own units. Bins count from 0 along rows. Odd rows lie half a bin right."""

    origin: Pair  # the centre of bin 0
    width: float
    columns: int
    rows: int

    @classmethod
    def over(
        cls, low: Pair, high: Pair, columns: int, buffer: float = BUFFER, shift: Pair = (0, 0)
    ) -> Self:
        """`shift` moves the origin left and down by shares of a bin. A bin is added to make up."""
        span = high[0] - low[0]
        ratio = (high[1] - low[1]) / span
        height = ratio + buffer * (1 + ratio)
        rows = math.ceil(1 + height * (columns - 1) / (RISE * (1 + 2 * buffer)))
        if rows * columns > MAX_BINS:
            raise ArmillaryError(
                f"{columns:,} bins across need {rows:,} up, and a grid holds at most "
                f"{MAX_BINS:,}. Choose fewer, or give the layout's longer axis first."
            )
        width = span * height / (RISE * (rows - 1))
        x = low[0] - buffer * span - shift[0] * width
        y = low[1] - buffer * ratio * span - shift[1] * width * RISE
        return cls((x, y), width, columns + (shift[0] > 0), rows + (shift[1] > 0))

    def __len__(self) -> int:
        return self.columns * self.rows

    @property
    def right(self) -> float:
        """Where the hexagons end. Points beyond join the last ones."""
        return self.origin[0] + self.columns * self.width

    def centres(self, bins: NDArray[Any]) -> Floats:
        row, column = np.divmod(bins, self.columns)
        return self.width * np.stack([column + row % 2 / 2, row * RISE], axis=-1) + self.origin

    def corners(self, bins: NDArray[Any]) -> Floats:
        """(bin, 6, 2), anticlockwise from the top."""
        angles = np.radians(90 + 60 * np.arange(6))
        around = np.column_stack([np.cos(angles), np.sin(angles)]) * self.width / math.sqrt(3)
        return self.centres(bins)[:, None] + around

    def locate(self, places: NDArray[Any]) -> NDArray[np.int64]:
        """The nearest bin to each of (point, 2), the lower one on a tie; −1 for NaN."""
        return _locate((places - np.array(self.origin)) / self.width, self.columns, self.rows)

    def edges(self, bins: NDArray[Any]) -> NDArray[np.intp]:
        """(edge, 2): the positions of those sorted `bins` that share a side."""
        row, column = np.divmod(bins, self.columns)
        pairs = []
        for rise, beside in (0, column + 1), (1, column + row % 2 - 1), (1, column + row % 2):
            other = (row + rise) * self.columns + beside
            joined = (beside >= 0) & (beside < self.columns) & np.isin(other, bins)
            pairs.append(np.c_[np.flatnonzero(joined), np.searchsorted(bins, other[joined])])
        return np.concatenate(pairs)


@compiled
def _locate(places: Any, columns: int, rows: int) -> Any:
    """The nearest centre lies in the row below a point or in the row above it."""
    bins = np.full(len(places), -1)
    for point in range(len(places)):
        x, y, least = places[point, 0], places[point, 1], np.inf
        if not np.isfinite(x + y):
            continue
        below = int(min(max(y / RISE, 0), rows - 2))
        for row in range(below, below + 2):
            along = x - row % 2 / 2
            column = int(min(max(np.ceil(along - 0.5), 0), columns - 1))
            square = (along - column) ** 2 + (y - row * RISE) ** 2
            if square < least:
                least, bins[point] = square, row * columns + column
    return bins


class Values(NamedTuple):
    """A scaled block with every default written out."""

    values: Floats  # (row, feature), 0 in a gap
    precision: Floats  # 0 in a gap
    limits: NDArray[np.int8]
    weights: Floats  # (row,)

    @classmethod
    def of(cls, block: Block) -> Self:
        present = ~np.isnan(block.values)
        return cls(
            np.where(present, block.values, np.float64(0)),
            present / (1.0 if block.errors is None else 1 + np.float64(block.errors) ** 2),
            np.zeros(present.shape, np.int8) if block.limits is None else block.limits,
            np.ones(len(block)) if block.weights is None else block.weights,
        )


@dataclass(frozen=True)
class BinSums:
    """Sums over the rows of each occupied bin. Those of two blocks add."""

    bins: NDArray[np.int64]  # sorted
    sums: Floats  # (bin, 4 + 2·feature): 1, w, w·place, w·p, w·p·t

    @classmethod
    def of(cls, grid: Honeycomb, places: Floats, rows: Values) -> Self:
        homes = grid.locate(places)
        occupied = np.bincount(homes + 1, minlength=len(grid) + 1)[1:] > 0
        lines = np.append(occupied.cumsum() - 1, -1)[homes]
        return cls(np.flatnonzero(occupied), _sum_bins(lines, occupied.sum(), places, rows))

    def __add__(self, other: Self) -> Self:
        bins = np.union1d(self.bins, other.bins)
        sums = np.zeros((len(bins), self.sums.shape[1]))
        for part in self, other:
            sums[np.searchsorted(bins, part.bins)] += part.sums
        return type(self)(bins, sums)


class Pruning(NamedTuple):
    """What a mesh leaves out."""

    min_rows: int = 1
    min_density: float = 0  # the mean count of a bin's occupied neighbours, over that of all bins
    max_edge: float | None = None  # lifted length, over the median


@dataclass(frozen=True)
class Lifted:
    grid: Honeycomb
    bins: NDArray[np.int64]  # (vertex,), sorted
    counts: NDArray[np.int64]
    places: Floats  # (vertex, 2) on the layout
    vertices: Floats  # (vertex, feature), scaled
    edges: NDArray[np.intp]  # (edge, 2) vertices

    @classmethod
    def of(cls, grid: Honeycomb, found: BinSums, pruning: Pruning, at_means: bool = False) -> Self:
        """A feature that a bin's rows all lack takes its mean over the catalogue."""
        counts = found.sums[:, 0].astype(np.int64)
        kept = counts >= pruning.min_rows
        if pruning.min_density:
            kept &= _crowding(grid.edges(found.bins), counts) >= pruning.min_density
        if not kept.any():
            raise ArmillaryError(
                f"No bin is left of a grid {grid.columns} across: the fullest holds "
                f"{counts.max(initial=0):,} rows. Choose fewer bins, or lower --min-rows and "
                "--min-density."
            )
        bins, sums = found.bins[kept], found.sums[kept]
        weight, total = np.split(sums[:, 4:], 2, axis=1)
        vertices = np.divide(total, weight, out=np.zeros_like(total), where=weight > 0)
        edges = grid.edges(bins)
        if pruning.max_edge and len(edges):
            lengths = _lengths(vertices, edges)
            edges = edges[lengths <= pruning.max_edge * np.median(lengths)]
        places = sums[:, 2:4] / sums[:, 1:2] if at_means else grid.centres(bins)
        return cls(grid, bins, counts[kept], places, vertices, edges)

    @property
    def lengths(self) -> Floats:
        """Of the lifted edges. Long ones show where the layout joins rows that lie far apart."""
        return _lengths(self.vertices, self.edges)

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.vertices, np.full(self.vertices.shape[1], SHARPNESS), SHARPNESS)

    def nearest(self, block: Block) -> NDArray[Any]:
        """Each row's nearest vertex among the data; −1 if it holds nothing."""
        return place(block, self.mixture)[0]

    def own(self, places: Floats) -> NDArray[np.intp]:
        """The vertex of each place's bin; −1 if it has none."""
        vertex = np.full(len(self.grid) + 1, -1)
        vertex[self.bins] = np.arange(len(self.bins))
        return vertex[self.grid.locate(places)]

    def misfit(self, rows: Values, vertex: NDArray[Any]) -> Floats:
        """(row, 2): Σ|e| and Σe² from a vertex, made up to all features. NaN for the vertex −1."""
        return _misfit(rows, self.vertices, vertex.astype(np.int64))


def _lengths(vertices: Floats, edges: NDArray[Any]) -> Floats:
    return np.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]], axis=1)


def _crowding(edges: NDArray[Any], counts: NDArray[Any]) -> Floats:
    around = np.bincount(edges.ravel(), counts[edges[:, ::-1]].ravel(), len(counts))
    return around / np.bincount(edges.ravel(), minlength=len(counts)).clip(1) / counts.mean()


@compiled
def _sum_bins(lines: Any, n_lines: int, places: Any, rows: Values) -> Any:
    width = rows.values.shape[1]
    sums = np.zeros((n_lines, 4 + 2 * width))
    for row in range(len(lines)):
        if lines[row] < 0:
            continue
        line, weight = sums[lines[row]], rows.weights[row]
        line[0] += 1
        line[1] += weight
        line[2] += weight * places[row, 0]
        line[3] += weight * places[row, 1]
        for feature in range(width):
            share = weight * rows.precision[row, feature]
            line[4 + feature] += share
            line[4 + width + feature] += share * rows.values[row, feature]
    return sums


@compiled
def _misfit(rows: Values, vertices: Any, vertex: Any) -> Any:
    width, found = vertices.shape[1], np.full((len(vertex), 2), np.nan)
    for row in range(len(vertex)):
        if vertex[row] < 0:
            continue
        absolute = square = total = 0.0
        for feature in range(width):
            gap = rows.values[row, feature] - vertices[vertex[row], feature]
            precision = rows.precision[row, feature]
            total += precision
            if gap * rows.limits[row, feature] >= 0:
                absolute += precision * abs(gap)
                square += precision * gap * gap
        found[row, 0], found[row, 1] = absolute * width / total, square * width / total
    return found


_DIMENSIONS = {
    "bins": ("vertex",),
    "counts": ("vertex",),
    "places": ("vertex", "axis"),
    "vertices": ("vertex", "feature"),
    "edges": ("edge", "end"),
}


@dataclass(kw_only=True, eq=False, repr=False)
class LiftedMesh(Estimator):
    """What `armillary.diagnose` makes of a layout. A row goes to its nearest vertex."""

    _uses: ClassVar = frozenset({"errors", "limits"})
    _n_features_out: ClassVar = 2

    def surveyed(self, table: Input) -> TrainingData:
        self.check_settings()
        return self._scan(table, self._seed())

    def holding(self, data: TrainingData, lifted: Lifted) -> Self:
        self._set_fitted(data.features, data.scaling, lifted, [], self._settings())
        return self

    @property
    def vertices_(self) -> Floats:
        """(vertex, feature), in the input's units."""
        return self._in_input_units(self.parameters_.vertices)

    @property
    def bins_(self) -> pd.DataFrame:
        """A line for each vertex: its bin, its count of rows, and its place on the layout."""
        lifted = self.parameters_
        x, y = lifted.places.T
        return pd.DataFrame({"bin": lifted.bins, "rows": lifted.counts, "x": x, "y": y})

    @property
    def edges_(self) -> pd.DataFrame:
        """A line for each edge: its two bins, and its length among the data."""
        start, end = self.parameters_.bins[self.parameters_.edges].T
        lengths = self._unit * self.parameters_.lengths
        return pd.DataFrame({"start": start, "end": end, "length": lengths})

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """The bin of each row's nearest vertex; −1 for a row that holds nothing."""
        return self._column("bin", accept(X, errors=errors, limits=limits))

    def residuals(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """(row, feature): each value less its nearest vertex's, unscaled."""
        return self._column("residuals", accept(X, errors=errors, limits=limits))

    def _train(self, job: Job) -> Trained:
        raise ArmillaryError("A mesh is lifted from a layout. Call armillary.diagnose(X, layout).")

    def _result_names(self) -> list[str]:
        return ["coordinates", "bin", "distance"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        lifted = self.parameters_
        vertex = lifted.nearest(block)
        results = {
            "coordinates": np.vstack([lifted.places, (np.nan, np.nan)])[vertex],
            "bin": np.append(lifted.bins, -1)[vertex],
            "distance": np.sqrt(lifted.misfit(Values.of(block), vertex)[:, 1]),
        }
        if "residuals" in wanted:
            gaps = (block.values - lifted.vertices[vertex]) * self.scaling_.scale
            beyond = False if block.limits is None else gaps * block.limits < 0
            results["residuals"] = np.where(beyond, 0, gaps)
        return results

    def _parameters_dataset(self) -> xr.Dataset:
        lifted = self.parameters_
        variables = {name: (dims, getattr(lifted, name)) for name, dims in _DIMENSIONS.items()}
        return xr.Dataset(variables, attrs={"grid": asdict(lifted.grid)})

    @classmethod
    def _load_parameters(cls, dataset: xr.Dataset) -> Lifted:
        grid = dataset.attrs["grid"]
        arrays = {name: dataset[name].values for name in _DIMENSIONS}
        return Lifted(Honeycomb(**grid | {"origin": tuple(grid["origin"])}), **arrays)
