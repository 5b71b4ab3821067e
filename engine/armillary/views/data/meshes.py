"""The data for views of a layout's quality: its mesh in feature space, and its error tables."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.analysis.diagnostics.diagnose import Binning
from armillary.analysis.diagnostics.layouts import flat
from armillary.errors import ArmillaryError
from armillary.models.mesh import BinSums, HexMesh, LiftedMesh, MeshRows
from armillary.parallel.block import Block
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import MAP_AXES
from armillary.views.data.vectors import values_at

MAX_SAMPLE_VALUES = 2**22


def mesh_of(atlas: Atlas, bins: int | None) -> HexMesh:
    """The mesh that `diagnose` stored, or with other `bins` or none stored, one from a sample."""
    if bins is None and isinstance(model := atlas.projection.feature_model, LiftedMesh):
        return model.parameters_
    return atlas.table.fact(("lifted", bins), lambda: _lifted(atlas, Binning(bins=bins)))


def holding(atlas: Atlas, mesh: HexMesh, selection: Selection) -> NDArray[np.bool_]:
    """The vertices whose bins hold a selected row."""

    def count() -> NDArray[Any]:
        arrays = [selection.mask(atlas.table), *_axes(atlas)]
        return atlas.table.reduce(_count, arrays, mesh.grid)

    return atlas.table.fact(("bins", mesh.grid, selection), count)[mesh.bins + 1] > 0


def residual_variances(atlas: Atlas) -> pd.DataFrame | None:
    """The residual variance by dimension of an Isomap, fitted here or imported from MATLAB."""
    if lines := atlas.layout_attrs.get("isomap"):
        return pd.DataFrame(lines)
    return getattr(atlas.estimator, "residual_variance_", None)


def errors_in(attrs: Mapping[str, Any]) -> pd.DataFrame:
    """The errors that `diagnose` found, by layout and grid."""
    return pd.DataFrame(attrs.get("diagnosis", {}).get("errors"))


def _axes(atlas: Atlas) -> list[da.Array]:
    return [atlas.table.numbers(axis) for axis in MAP_AXES[: 2 + (atlas.surface == "sphere")]]


def _lifted(atlas: Atlas, binning: Binning) -> HexMesh:
    sample = atlas.vectors.sample(None, None, MAX_SAMPLE_VALUES // len(atlas.vectors.names))
    places = flat(np.column_stack([values_at(atlas.table, a, sample.rows) for a in _axes(atlas)]))
    placed = np.isfinite(places).all(axis=1)
    places, rows = places[placed].astype(np.float64), Block(sample.values[placed])
    if not (len(places) and np.ptp(places[:, 0])):
        raise ArmillaryError(f"The rows of {atlas.name} do not spread along its first axis.")
    extent = np.array([places.min(axis=0), places.max(axis=0)])
    grid = binning.grid(extent, binning.counts(extent, len(places))[0])
    return binning.lift(grid, BinSums.of(grid, places, MeshRows.of(rows)), 1)


def _count(grid: Any, first_row: int, mask: Any, *axes: Any) -> NDArray[Any]:
    places = flat(np.column_stack([axis[mask] for axis in axes]))
    return np.bincount(grid.locate(places) + 1, minlength=len(grid) + 1)
