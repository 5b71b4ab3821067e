"""Views that assess a layout: its hexagonal mesh, and charts of its errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Unpack

import holoviews as hv
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.features.options import Names, listed
from armillary.io import opener
from armillary.models.mesh import HexMesh
from armillary.views.data import meshes
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Window
from armillary.views.plots.base import Chart, ViewOptions, documented, plot, plot_chart
from armillary.views.plots.maps import MapView
from armillary.views.plots.menu import MenuEntry, NameList, Select, Toggle
from armillary.views.plots.tours import TourFrame, plot_tour
from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Line, Marks, Picture
from armillary.views.render.scene import Scene

LONG = 3  # an edge is long at this many times the median length in feature space

Measure = Literal["hbe", "own_bin_rmse", "error"]
MEASURES: dict[Measure, str] = {
    "hbe": "RMS distance from the nearest vertex",
    "own_bin_rmse": "RMS distance from the row's own vertex",
    "error": "sum of absolute residuals",
}
_BINS = {"usual bins": None, **{f"{count} across": count for count in (5, 10, 15, 20, 30, 45, 70)}}


@documented
def layout_mesh(
    placed: Any, *, bins: int | None = None, hexagons: bool = False, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw a layout under a hexagonal mesh. Edges that are long in feature space stand out.

    Parameters
    ----------
    hexagons : bool, default False
        Draw the outlines of the bins in place of the edges between them.

    Examples
    --------
    {sky}
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> plot = views.layout_mesh(placed, bins=8)
    """
    return plot(FlatMesh(bins=bins, hexagons=hexagons), placed, options, (560, 560))


@documented
def lifted_tour(
    placed: Any,
    *,
    bins: int | None = None,
    features: Names = None,
    frames: int = 20,
    **options: Unpack[ViewOptions],
) -> hv.HoloMap:
    """Draw the first steps of the grand tour, with a layout's mesh lifted into feature space.

    Examples
    --------
    {sky}
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> len(views.lifted_tour(placed, bins=8, frames=2))
    2
    """
    view = LiftedFrame(tuple(listed(features)), bins=bins)
    return plot_tour(view, placed, options, frames, "grand")


@documented
def layout_errors(
    diagnosis: Any, measure: Measure = "hbe", *, width: int = 560, height: int = 360
) -> hv.Overlay:
    """Draw the error of each layout against its number of occupied bins.

    Parameters
    ----------
    diagnosis : Diagnosis or path
        The result of `diagnose`, or its store.
    measure : {"hbe", "own_bin_rmse", "error"}, default "hbe"
        The RMS distance of a row from the nearest vertex of the lifted mesh, the RMS distance from
        the vertex of its own bin, or the sum of absolute residuals.

    Examples
    --------
    {sky}
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> plot = views.layout_errors(arm.diagnose(placed))
    """
    check_choice("measure", measure, list(MEASURES))
    attrs = opener.open(getattr(diagnosis, "placed", diagnosis)).attrs
    return plot_chart(_error_chart(meshes.errors_in(attrs), measure), width, height)


@documented
def residual_variance(isomap: Any, *, width: int = 520, height: int = 320) -> hv.Overlay:
    """Draw the residual variance of an Isomap against its number of dimensions.

    Parameters
    ----------
    isomap : Isomap, Dataset, path or Atlas
        A fitted `Isomap`, its projection, or an Atlas whose embedding is a result from MATLAB.

    Examples
    --------
    {sky}
    >>> plot = views.residual_variance(arm.Isomap(n_neighbors=10).fit(sky))
    """
    table = getattr(isomap, "residual_variance_", None)
    table = meshes.residual_variances(Atlas.of(isomap)) if table is None else table
    return plot_chart(_residual_chart(table), width, height)


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    bins = Select(_BINS)
    yield MenuEntry("Hexagon mesh", FlatMesh, bins=bins, hexagons=Toggle())
    yield MenuEntry("Lifted tour", LiftedFrame, bins=bins, features=NameList(), tour=("grand", 2))
    if len(errors := meshes.errors_in(atlas.layout_attrs)):
        measure = Select({words: name for name, words in MEASURES.items()})
        yield MenuEntry("Layout error", partial(_error_chart, errors), measure=measure)
    if (variances := meshes.residual_variances(atlas)) is not None:
        yield MenuEntry("Residual variance", partial(_residual_chart, variances))


@dataclass(frozen=True)
class FlatMesh(MapView):
    """The layout under its mesh, or under the outlines of the hexagons."""

    bins: int | None = None
    hexagons: bool = False

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture, mesh = super().draw(scene, window), meshes.mesh_of(scene.atlas, self.bins)
        if not self.hexagons:
            return _with_mesh(picture, scene, mesh, mesh.places)
        outlines = mesh.grid.corners(mesh.bins)[:, [*range(6), 0]]
        return picture.adding(
            Line.strokes(outlines, palettes.INK, 0.6, 0.4), Marks(mesh.places, size=2)
        )


@dataclass(frozen=True)
class LiftedFrame(TourFrame):
    """A frame of the grand tour, with the layout's mesh lifted into feature space."""

    bins: int | None = None

    def draw(self, scene: Scene, window: Window) -> Picture:
        mesh = meshes.mesh_of(scene.atlas, self.bins)
        points = mesh.vertices[:, self.shown(scene)] @ self._axes(scene)
        return _with_mesh(super().draw(scene, window), scene, mesh, points)


def _with_mesh(picture: Picture, scene: Scene, mesh: HexMesh, points: NDArray[Any]) -> Picture:
    """Add a mesh. Edges fade unless their bins hold selected rows, and long ones are blue."""
    chosen: Any = np.ones(len(mesh.edges), bool)
    if scene.selection:
        chosen = meshes.holding(scene.atlas, mesh, scene.selection)[mesh.edges].all(axis=1)
    long = mesh.lengths > LONG * (np.median(mesh.lengths) if len(mesh.edges) else 0)
    ends = points[mesh.edges]
    blue = palettes.BLUE
    entries = [Entry(f"edge of over {LONG} median lengths", blue, marker="—")] * bool(long.any())
    entries += [Entry("edge without selected rows", palettes.RULE, marker="—")] * bool(
        scene.selection
    )
    picture = picture.noting(f"{len(points):,} bins").explaining(*entries)
    return picture.adding(
        Line.strokes(ends[~chosen], palettes.MUTED, 0.6, 0.25),
        Line.strokes(ends[chosen & ~long], palettes.INK, 0.8, 0.7),
        Line.strokes(ends[chosen & long], blue, 1.6),
    )


def _residual_chart(table: pd.DataFrame | None) -> Chart:
    if table is None:
        raise ArmillaryError("Only an Isomap, or a MATLAB result with R, has residual variances.")
    size = next((name for name in ("neighbors", "radius") if name in table), "")
    curves = {}
    for value, lines in table.groupby(size) if size else [(None, table)]:
        share = lines["embedded_share"].min() if size else 1
        label = f"{value:g}" + f" ({share:.0%} of rows)" * int(share < 1) if size else ""
        curves[label] = lines[["dimensions", "residual_variance"]].to_numpy(float)
    note = "the elbow shows the dimension of the data"
    return Chart(curves, ("dimensions", "residual variance"), size, note)


def _error_chart(table: pd.DataFrame, measure: Measure) -> Chart:
    if table.empty:
        raise ArmillaryError("There are no errors by grid here. Run `armillary diagnose`.")
    curves = {
        str(name): np.column_stack([np.log10(lines["occupied"]), lines[measure]])
        for name, lines in table.groupby("layout", sort=False)
    }
    axes = "log₁₀ occupied bins", MEASURES[measure]
    return Chart(curves, axes, "layout", "lower is better")
