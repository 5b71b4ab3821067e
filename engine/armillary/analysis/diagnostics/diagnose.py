"""`diagnose` measures how well 2-D layouts fit their data. All layouts and grids share passes."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from armillary.analysis.diagnostics import neighborhoods
from armillary.analysis.diagnostics.layouts import (
    Layout,
    LayoutRows,
    extents_of,
    flat,
    is_projection,
    layout_blocks,
    layouts_of,
    paths_of,
)
from armillary.checks import check_options, takes
from armillary.errors import ArmillaryError, preview
from armillary.estimators.checks import check_count
from armillary.estimators.inputs import Input, accept
from armillary.features import FeatureOptions
from armillary.io.projections import model_input, model_of, write_projection
from armillary.io.sources import linked_paths
from armillary.models.geometry import Floats
from armillary.models.mesh import BinSums, HexGrid, HexMesh, LiftedMesh, MeshRows, Pruning
from armillary.options.analysis import BinningOptions, DiagnoseOptions
from armillary.parallel.blocks import Blocks
from armillary.stats.additive import SumDict
from armillary.store.atomic import PathLike, check_output

COARSEST, USUAL, FINEST = 5, 30, 200  # numbers of bins across
N_GRIDS = 12
MAX_VERTEX_VALUES = 2**26

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Binning(BinningOptions):
    """How to cut a layout into hexagons, and which of them to keep."""

    def __post_init__(self) -> None:
        check_options(BinningOptions, vars(self))
        for count in [] if self.sweep is None else self.sweep:
            check_count("--sweep", count, 2)
        if np.shape(self.shift) != (2,) or not all(0 <= share < 1 for share in self.shift):
            raise ArmillaryError(f"--shift is {self.shift}. Give two shares of a bin, from 0 to 1.")

    def counts(self, extent: Floats, n_rows: int) -> tuple[int, list[int]]:
        """The bins across the mesh and each grid of the sweep, up to about one bin per row."""
        width, height = extent[1] - extent[0]
        n_bins = min(n_rows, FINEST**2 * max(height / width, 1) ** 0.5)
        finest = np.clip(math.sqrt(n_bins * width / max(height, width / FINEST)), COARSEST, FINEST)
        sweep = np.geomspace(COARSEST, int(finest), N_GRIDS) if self.sweep is None else self.sweep
        usual = int(np.clip(round(finest / 2), COARSEST, USUAL))
        return self.bins or usual, sorted({round(count) for count in sweep})

    def grid(self, extent: Floats, columns: int) -> HexGrid:
        low, high = extent.tolist()
        return HexGrid.over(low, high, int(columns), self.buffer, self.shift)

    def lift(self, grid: HexGrid, sums: BinSums, min_rows: int) -> HexMesh:
        pruning = Pruning(self.min_rows or min_rows, self.min_density, self.max_edge)
        return HexMesh.of(grid, sums, pruning, self.centroids == "mean")


@dataclass(frozen=True)
class Diagnosis:
    """The tables, the lifted mesh and the projection that `diagnose` returns."""

    errors: pd.DataFrame  # a line for each layout and grid
    neighbourhoods: pd.DataFrame  # a line for each layout
    mesh: LiftedMesh  # of the first layout
    placed: xr.Dataset  # a projection: that layout, with each row's bins and residual
    _inputs: tuple[str, ...] = ()  # the files of the data and of the layouts

    @property
    def verdict(self) -> str:
        """How far each layout can be trusted, and which is the best, in words."""
        return neighborhoods.verdict(self.neighbourhoods)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a projection, which also serves as a model for new rows."""
        check_output(path, overwrite, linked_paths(self._inputs))
        write_projection(self.placed, path, overwrite=overwrite)


class Trial(NamedTuple):
    layout: int
    columns: int
    grid: HexGrid


@takes(DiagnoseOptions)
def diagnose(
    X: Any,
    layout: Any = None,
    *,
    n_neighbors: int = DiagnoseOptions.n_neighbors,
    sample_weight: Any = None,
    random_state: int = DiagnoseOptions.random_state,
    **options: Any,
) -> Diagnosis:
    """Measure how well a map, or any other 2-D layout such as UMAP, fits its data.

    The layout is cut into hexagonal bins, whose means form a mesh in the space of the features.
    A good layout leaves the rows close to that mesh, and keeps their neighbours.

    Parameters
    ----------
    X : projection, catalogue, table or array
        The data. A projection's own map is the first layout, and its rows are read as its model
        reads them. Other data is not rescaled unless `scale` is given.
    layout : array, table, projection, path, two column names, or a dict of those, optional
        Further layouts of the same rows, each with two axes.
    sample_weight : array of shape (rows,), optional
        The weight of each row.
    **options
        `scale`, the feature options of the estimators, and these settings of the grids: `bins`
        and `sweep` (the bins across the mesh, and across each grid to compare), `buffer`, `shift`,
        `centroids` ("center" or "mean"), `min_rows`, `min_density` and `max_edge`.

    Returns
    -------
    Diagnosis
        It has the data frames `errors` and `neighbourhoods`, the `mesh` of the first layout, that
        layout as the projection `placed`, and a `verdict` in words.

    References
    ----------
    Gamage, Cook, Harrison, Lydeamore and Talagala (2025), "Choosing better NLDR layouts by
    evaluating the model in the high-dimensional data space".

    Examples
    --------
    >>> import numpy as np
    >>> import armillary as arm
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> arm.diagnose(X, X[:, :2], sweep=[5, 8]).errors["across"].tolist()
    [5, 8]
    """
    binning = Binning(**{f.name: options.pop(f.name) for f in fields(Binning) if f.name in options})
    table = accept(X, sample_weight=sample_weight)
    layouts = layouts_of(table.dataset, layout)
    mesh, table = _mesh_and_table(table, layouts, options | {"random_state": random_state})
    data = mesh.scan(table)
    blocks = layout_blocks(table, data, layouts, mesh._seed())
    extents, n_rows = extents_of(blocks, layouts, data)

    trials = [
        Trial(number, columns, binning.grid(extent, columns))
        for number, extent in enumerate(extents)
        for columns in binning.counts(extent, n_rows)[1]
    ]
    columns = binning.counts(extents[0], n_rows)[0]
    trials.append(Trial(0, columns, binning.grid(extents[0], columns)))
    _check_grids(trials, extents, layouts, n_rows, len(data.features))
    sample, *sums = blocks.reduce(_sum, trials, n_rows, description="Lifting").values()
    mesh = mesh.with_mesh(data, binning.lift(trials[-1].grid, sums[-1], 1))

    errors = pd.DataFrame(_errors(blocks, trials[:-1], sums[:-1], binning, layouts, mesh._unit))
    scores = pd.DataFrame(neighborhoods.table(sample, layouts, n_neighbors))
    tables = {"errors": errors, "neighbourhoods": scores}
    report = {
        name: json.loads(lines.to_json(orient="records", double_precision=15))
        for name, lines in tables.items()
    }
    placed = _projection(table, mesh, layouts[0]).assign_attrs(diagnosis=report)
    return Diagnosis(errors, scores, mesh, placed, (*table.paths, *paths_of(X), *paths_of(layout)))


def _mesh_and_table(
    table: Input, layouts: list[Layout], options: dict[str, Any]
) -> tuple[LiftedMesh, Input]:
    """An unfitted mesh with the settings for reading the rows, and the table without results."""
    settings: dict[str, Any] = {"scale": "none"}
    model = model_of(dataset := table.dataset)
    if is_projection(dataset):
        # A map of principal components has its features among the results.
        names = [] if model is None else model["feature"].values.tolist()
        rest = dataset.drop_vars({*dataset.attrs["results"]} - {*names})
        record = None if model is None else model.attrs["recorded"]
        table = replace(accept(rest), beside=table.beside, fallback_record=record)
    if is_projection(dataset) and model is not None and not options.get("features"):
        own = model.attrs["settings"] | model_input(dataset)[1]
        if own.get("library_size"):
            raise ArmillaryError(
                f"{table.name} was projected from normalised counts, but holds raw ones. Choose "
                "the features, or export its components and give it as their --layout."
            )
        settings = {key: own[key] for key in ("scale", *(f.name for f in fields(FeatureOptions)))}
        if not (settings["features"] or "features" in (table.recorded or ())):
            settings["features"] = names
    if table.is_frame and not options.get("features"):
        drawn = {name for layout in layouts for name in layout.columns}
        settings["features"] = [name for name in table.default_columns if name not in drawn]
    return LiftedMesh(**settings | options), table


def _check_grids(
    trials: list[Trial], extents: list[Floats], layouts: list[Layout], n_rows: int, width: int
) -> None:
    n_vertices = sum(min(len(trial.grid), n_rows) for trial in trials)
    if n_vertices * width > MAX_VERTEX_VALUES:
        raise ArmillaryError(
            f"These grids have up to {n_vertices:,} vertices of {width:,} features, which is "
            f"over {MAX_VERTEX_VALUES:,} values. Choose coarser ones with --sweep."
        )
    for number, (layout, extent) in enumerate(zip(layouts, extents, strict=True)):
        if short := {
            t.columns for t in trials if t.layout == number and t.grid.right < extent[1, 0]
        }:
            log.warning(
                f"{layout.name} is so flat that the grids of {preview(sorted(short))} bins across "
                "stop short of its right end. The rows beyond join the last bins."
            )


def _sum(trials: list[Trial], n_rows: int, rows: LayoutRows) -> SumDict:
    """The sample, and then the sums of each trial."""
    values, places = MeshRows.of(rows.block), list(map(flat, rows.places))
    sums = (BinSums.of(trial.grid, places[trial.layout], values) for trial in trials)
    return SumDict(enumerate([neighborhoods.candidates(rows, n_rows), *sums]))


def _errors(
    blocks: Blocks[LayoutRows],
    trials: list[Trial],
    sums: list[BinSums],
    binning: Binning,
    layouts: list[Layout],
    unit: float,
) -> Iterator[dict[str, Any]]:
    # A row that is alone in its bin has no error, which would favour fine grids.
    meshes = [
        (trial, HexMesh.of(trial.grid, found, Pruning()), binning.lift(trial.grid, found, 2))
        for trial, found in zip(trials, sums, strict=True)
        if found.sums[:, 0].max() >= (binning.min_rows or 2)
    ]
    totals: Any = blocks.reduce(_misfits, meshes, description="Measuring errors") if meshes else []
    for (trial, whole, pruned), (weight, absolute, near, own) in zip(meshes, totals, strict=True):
        yield {
            "layout": layouts[trial.layout].name,
            "across": trial.columns,
            "up": trial.grid.rows,
            "occupied": len(whole.bins),
            "kept": len(pruned.bins),
            "error": unit * absolute,
            "hbe": unit * math.sqrt(near / weight),
            "own_bin_rmse": unit * math.sqrt(own / weight),
        }


def _misfits(meshes: list[tuple[Trial, HexMesh, HexMesh]], rows: LayoutRows) -> Floats:
    values, places = MeshRows.of(rows.block), list(map(flat, rows.places))
    totals = np.zeros((len(meshes), 4))
    for line, (trial, whole, pruned) in zip(totals, meshes, strict=True):
        near = pruned.misfit(values, pruned.nearest(rows.block))
        own = whole.misfit(values, whole.own(places[trial.layout]))
        line[:] = (
            values.weights.sum(),
            *np.einsum("n,nc->c", values.weights, np.c_[near, own[:, 1]]),
        )
    return totals


def _projection(table: Input, mesh: LiftedMesh, layout: Layout) -> xr.Dataset:
    """The mesh's projection, with the layout's own positions and bins beside the predicted."""
    placed = mesh.project(table)
    points = da.stack([da.asarray(axis) for axis in layout.axes], axis=1).rechunk({1: -1})
    points = points.astype(np.float64).map_blocks(flat, chunks=(points.chunks[0], 2), dtype=float)
    bins = points.map_blocks(mesh.parameters_.grid.locate, drop_axis=1, meta=np.empty(0, int))
    own = {"coordinates": points.astype(np.float32), "bin": bins.astype(np.int32)}
    if not table.lazy:
        own = dask.compute(own)[0]
    predicted = {f"predicted_{name}": placed[name].variable for name in own}
    results = [*placed.attrs["results"], *predicted]
    given = {
        name: xr.Variable(placed[name].dims, values, placed[name].attrs)
        for name, values in own.items()
    }
    return placed.assign(given | predicted).unify_chunks().assign_attrs(results=results)
