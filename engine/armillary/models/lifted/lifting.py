"""A layout's bins lifted among the data, each to the mean of its rows (Gamage et al., quollr).

A value counts by its precision 1 / (1 + s²), with its error s in scaled units. A limit stands at
its bound, and differs from a vertex only if that lies on its wrong side.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.catalogue.block import Block
from armillary.errors import ArmillaryError
from armillary.kernels.compiling import compiled
from armillary.kernels.dispatch import place
from armillary.kernels.mixture import Mixture
from armillary.models.geometry import Floats
from armillary.models.lifted.honeycomb import Honeycomb

SHARPNESS = 1e-3  # a noise so small that the kernels treat a limit as a hard bound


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
