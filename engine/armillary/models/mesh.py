"""A hexagonal mesh over a 2-D layout, lifted into the data space (Gamage et al., quollr).

Each occupied bin becomes a vertex at the mean of its rows. Bins are laid out and numbered as in the
R package quollr. A value counts by its precision 1 / (1 + s²), where s is its scaled error. A limit
counts as its bound, and differs from a vertex only if the vertex lies on its wrong side.
"""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.checks import takes
from armillary.errors import ArmillaryError
from armillary.estimators.base import Estimator, Job, Trained
from armillary.estimators.inputs import Input, accept
from armillary.estimators.training_data import TrainingData
from armillary.kernels.compiler import compiled
from armillary.kernels.dispatch import place
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import ROW_HEIGHT
from armillary.options.models import FitOptions
from armillary.parallel.block import Block, weights_of
from armillary.stats.moments import Floats

BUFFER = 0.1
MAX_BINS = 2**20
SHARPNESS = 1e-3  # a noise so small that the kernels treat a limit as a hard bound

Pair = tuple[float, float]


@dataclass(frozen=True)
class HexGrid:
    """A hexagonal grid in the layout's units. Bins count along rows; odd rows shift right."""

    origin: Pair  # the centre of bin 0
    width: float
    columns: int
    rows: int

    @classmethod
    def over(
        cls, low: Pair, high: Pair, columns: int, buffer: float = BUFFER, shift: Pair = (0, 0)
    ) -> Self:
        """Cover a rectangle. `shift` moves the origin left and down by fractions of a bin."""
        span = high[0] - low[0]
        ratio = (high[1] - low[1]) / span
        height = ratio + buffer * (1 + ratio)
        rows = math.ceil(1 + height * (columns - 1) / (ROW_HEIGHT * (1 + 2 * buffer)))
        if rows * columns > MAX_BINS:
            raise ArmillaryError(
                f"{columns:,} bins across need {rows:,} up, and a grid holds at most "
                f"{MAX_BINS:,}. Choose fewer, or give the layout's longer axis first."
            )
        width = span * height / (ROW_HEIGHT * (rows - 1))
        x = low[0] - buffer * span - shift[0] * width
        y = low[1] - buffer * ratio * span - shift[1] * width * ROW_HEIGHT
        return cls((x, y), width, columns + (shift[0] > 0), rows + (shift[1] > 0))

    def __len__(self) -> int:
        return self.columns * self.rows

    @property
    def right(self) -> float:
        """The right edge of the grid. Points beyond it join the last hexagons."""
        return self.origin[0] + self.columns * self.width

    def centres(self, bins: NDArray[Any]) -> Floats:
        row, column = np.divmod(bins, self.columns)
        return (
            self.width * np.stack([column + row % 2 / 2, row * ROW_HEIGHT], axis=-1) + self.origin
        )

    def corners(self, bins: NDArray[Any]) -> Floats:
        """Return the (bin, 6, 2) corners, anticlockwise from the top."""
        angles = np.radians(90 + 60 * np.arange(6))
        around = np.column_stack([np.cos(angles), np.sin(angles)]) * self.width / math.sqrt(3)
        return self.centres(bins)[:, None] + around

    def locate(self, places: NDArray[Any]) -> NDArray[np.int64]:
        """Return the nearest bin to each of (point, 2), the lower one on a tie; −1 for NaN."""
        return _locate((places - np.array(self.origin)) / self.width, self.columns, self.rows)

    def edges(self, bins: NDArray[Any]) -> NDArray[np.intp]:
        """Return (edge, 2) indices into the sorted `bins`, for those that share a side."""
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
        below = int(min(max(y / ROW_HEIGHT, 0), rows - 2))
        for row in range(below, below + 2):
            along = x - row % 2 / 2
            column = int(min(max(np.ceil(along - 0.5), 0), columns - 1))
            square = (along - column) ** 2 + (y - row * ROW_HEIGHT) ** 2
            if square < least:
                least, bins[point] = square, row * columns + column
    return bins


class MeshRows(NamedTuple):
    """A scaled block with its precisions, limits and weights as full arrays, for the kernels."""

    values: Floats  # (row, feature), 0 if missing
    precision: Floats  # 0 if missing
    limits: NDArray[np.int8]
    weights: Floats  # (row,)

    @classmethod
    def of(cls, block: Block) -> Self:
        present = ~np.isnan(block.values)
        return cls(
            np.where(present, block.values, np.float64(0)),
            present / (1.0 if block.errors is None else 1 + np.float64(block.errors) ** 2),
            np.zeros(present.shape, np.int8) if block.limits is None else block.limits,
            weights_of(block),
        )


@dataclass(frozen=True)
class BinSums:
    """Sums over the rows of each occupied bin. Those of two blocks add."""

    bins: NDArray[np.int64]  # sorted
    sums: Floats  # (bin, 4 + 2·feature): 1, w, w·place, w·p, w·p·t

    @classmethod
    def of(cls, grid: HexGrid, places: Floats, rows: MeshRows) -> Self:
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
    """Which bins and edges a mesh leaves out."""

    min_rows: int = 1
    min_density: float = 0  # the mean count of a bin's occupied neighbours, over that of all bins
    max_edge: float | None = None  # lifted length, over the median


@dataclass(frozen=True)
class HexMesh:
    grid: HexGrid
    bins: NDArray[np.int64]  # (vertex,), sorted
    counts: NDArray[np.int64]
    places: Floats  # (vertex, 2) on the layout
    vertices: Floats  # (vertex, feature), scaled
    edges: NDArray[np.intp]  # (edge, 2) vertices

    @classmethod
    def of(cls, grid: HexGrid, found: BinSums, pruning: Pruning, at_means: bool = False) -> Self:
        """Build the mesh. A feature that all rows of a bin lack takes its overall mean."""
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
        """The edges' lengths in the data space. Long ones join rows that lie far apart."""
        return _lengths(self.vertices, self.edges)

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture(self.vertices, np.full(self.vertices.shape[1], SHARPNESS), SHARPNESS)

    def nearest(self, block: Block) -> NDArray[Any]:
        """Return each row's nearest vertex in the data space; −1 if it has no values."""
        return place(block, self.mixture)[0]

    def own(self, places: Floats) -> NDArray[np.intp]:
        """Return the vertex of the bin at each position of the layout; −1 if it has none."""
        vertex = np.full(len(self.grid) + 1, -1)
        vertex[self.bins] = np.arange(len(self.bins))
        return vertex[self.grid.locate(places)]

    def misfit(self, rows: MeshRows, vertex: NDArray[Any]) -> Floats:
        """Return each row's Σ|e| and Σe² from its vertex, scaled up to all features."""
        return _misfit(rows, self.vertices, vertex.astype(np.int64))


def _lengths(vertices: Floats, edges: NDArray[Any]) -> Floats:
    return np.linalg.norm(vertices[edges[:, 0]] - vertices[edges[:, 1]], axis=1)


def _crowding(edges: NDArray[Any], counts: NDArray[Any]) -> Floats:
    around = np.bincount(edges.ravel(), counts[edges[:, ::-1]].ravel(), len(counts))
    return around / np.bincount(edges.ravel(), minlength=len(counts)).clip(1) / counts.mean()


@compiled
def _sum_bins(lines: Any, n_lines: int, places: Any, rows: MeshRows) -> Any:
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
def _misfit(rows: MeshRows, vertices: Any, vertex: Any) -> Any:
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


@takes(FitOptions)
@dataclass(kw_only=True, eq=False, repr=False)
class LiftedMesh(Estimator):
    """A hexagonal mesh over a 2-D layout, with each vertex at the mean of its bin's rows.

    `armillary.diagnose` makes one from a layout such as a UMAP; it has no `fit` of its own. It
    projects a new row onto the layout at its nearest vertex.

    Attributes
    ----------
    vertices_ : array of shape (n_vertices, n_features)
        The vertices, in the input's units.
    bins_, edges_ : DataFrame
        The occupied bins, and the edges between them.

    References
    ----------
    Gamage et al., the R package quollr.

    Examples
    --------
    >>> import armillary as arm
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> mesh = arm.diagnose(X, X[:, :2]).mesh
    >>> mesh.transform(X[:10]).shape
    (10, 2)
    """

    _uses: ClassVar = frozenset({"errors", "limits"})
    _n_features_out: ClassVar = 2

    def scan(self, table: Input) -> TrainingData:
        self.check_settings()
        return self._scan(table, self._seed())

    def with_mesh(self, data: TrainingData, lifted: HexMesh) -> Self:
        self._set_fitted(data.features, data.scaling, lifted, [], self._settings())
        return self

    @property
    def vertices_(self) -> Floats:
        """The vertices in the input's units, with shape (n_vertices, n_features)."""
        return self._in_input_units(self.parameters_.vertices)

    @property
    def bins_(self) -> pd.DataFrame:
        """A table with each vertex's bin, number of rows, and position on the layout."""
        lifted = self.parameters_
        x, y = lifted.places.T
        return pd.DataFrame({"bin": lifted.bins, "rows": lifted.counts, "x": x, "y": y})

    @property
    def edges_(self) -> pd.DataFrame:
        """A table with each edge's two bins, and its length in the data space."""
        start, end = self.parameters_.bins[self.parameters_.edges].T
        lengths = self._unit * self.parameters_.lengths
        return pd.DataFrame({"start": start, "end": end, "length": lengths})

    def predict(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return the bin of each row's nearest vertex.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows,)
            −1 for a row that has no values.
        """
        return self._column("bin", accept(X, errors=errors, limits=limits))

    def residuals(self, X: Any, *, errors: Any = None, limits: Any = None) -> Any:
        """Return each value minus that of the row's nearest vertex, without scaling.

        Parameters
        ----------
        X, errors, limits
            The rows, as for `transform`.

        Returns
        -------
        array of shape (n_rows, n_features)
        """
        return self._column("residuals", accept(X, errors=errors, limits=limits))

    def _train(self, job: Job) -> Trained:
        raise ArmillaryError("A mesh is made from a layout. Call armillary.diagnose(X, layout).")

    def _result_names(self) -> list[str]:
        return ["coordinates", "bin", "distance"]

    def _project_block(self, block: Block, wanted: list[str]) -> dict[str, Any]:
        lifted = self.parameters_
        vertex = lifted.nearest(block)
        results = {
            "coordinates": np.vstack([lifted.places, (np.nan, np.nan)])[vertex],
            "bin": np.append(lifted.bins, -1)[vertex],
            "distance": np.sqrt(lifted.misfit(MeshRows.of(block), vertex)[:, 1]),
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
    def _load_parameters(cls, dataset: xr.Dataset) -> HexMesh:
        grid = dataset.attrs["grid"]
        arrays = {name: dataset[name].values for name in _DIMENSIONS}
        return HexMesh(HexGrid(**grid | {"origin": tuple(grid["origin"])}), **arrays)
