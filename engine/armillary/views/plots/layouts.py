"""Views that judge a layout: its mesh on the plane and among the data, and curves of its error."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.models.mesh import Lifted
from armillary.views.data import meshes
from armillary.views.data.spaces import Window
from armillary.views.plots.curves import TourFrame
from armillary.views.plots.maps import MapView
from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

LONG = 3  # times the median lifted edge

Measure = Literal["hbe", "own_bin_rmse", "error"]
MEASURES: dict[Measure, str] = {
    "hbe": "RMS distance from the nearest vertex",
    "own_bin_rmse": "RMS distance from the row's own vertex",
    "error": "sum of absolute residuals",
}


@dataclass(frozen=True)
class FlatMesh(MapView):
    """The layout under its mesh, or under the hexagons themselves."""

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
    """A frame of the grand tour, with that mesh among the data."""

    bins: int | None = None

    def draw(self, scene: Scene, window: Window) -> Picture:
        mesh = meshes.mesh_of(scene.atlas, self.bins)
        points = mesh.vertices[:, self.shown(scene)] @ self._axes(scene)
        return _with_mesh(super().draw(scene, window), scene, mesh, points)


def _with_mesh(picture: Picture, scene: Scene, mesh: Lifted, points: NDArray[Any]) -> Picture:
    """Edges fade unless their bins hold selected rows, and long ones stand out."""
    chosen: Any = np.ones(len(mesh.edges), bool)
    if scene.selection:
        chosen = meshes.holding(scene.atlas, mesh, scene.selection)[mesh.edges].all(axis=1)
    long = mesh.lengths > LONG * (np.median(mesh.lengths) if len(mesh.edges) else 0)
    ends = points[mesh.edges]
    note = f"{picture.note}; {len(points):,} bins"
    note += f"; blue: over {LONG} median lengths" * bool(long.any())
    return replace(picture, note=note).adding(
        Line.strokes(ends[~chosen], palettes.MUTED, 0.6, 0.25),
        Line.strokes(ends[chosen & ~long], palettes.INK, 0.8, 0.7),
        Line.strokes(ends[chosen & long], palettes.for_classes(1)[0], 1.6),
    )


@dataclass(frozen=True, eq=False)
class Chart(View):
    """Named curves that start from 0. They need no scene."""

    curves: dict[str, NDArray[np.float64]]  # (point, 2)
    axes: tuple[str, str]
    title: str
    note: str
    has_axes = True

    @classmethod
    def of_residual_variances(cls, table: pd.DataFrame | None) -> Self:
        if table is None:
            raise ArmillaryError(
                "Only an Isomap, or a MATLAB result with R, has residual variances."
            )
        size = next((name for name in ("neighbors", "radius") if name in table), "")
        curves = {}
        for value, lines in table.groupby(size) if size else [(None, table)]:
            share = lines["embedded_share"].min() if size else 1
            label = f"{value:g}" + f" ({share:.0%} of rows)" * int(share < 1) if size else ""
            curves[label] = lines[["dimensions", "residual_variance"]].to_numpy(float)
        note = "the elbow is the data's dimension"
        return cls(curves, ("dimensions", "residual variance"), size, note)

    @classmethod
    def of_errors(cls, table: pd.DataFrame, measure: Measure) -> Self:
        if table.empty:
            raise ArmillaryError("There are no errors by grid here. Run `armillary diagnose`.")
        curves = {
            str(name): np.column_stack([np.log10(lines["occupied"]), lines[measure]])
            for name, lines in table.groupby("layout", sort=False)
        }
        axes = "log₁₀ occupied bins", MEASURES[measure]
        return cls(curves, axes, "layout", "lower is better")

    def home(self, scene: Scene | None, width: int, height: int) -> Window:
        x, y = np.concatenate([*self.curves.values()]).T
        margin, top = np.ptp(x) / 20 or 0.5, float(np.nanmax(y)) or 1
        return Window((x.min() - margin, x.max() + margin), (-top / 40, 1.05 * top), width, height)

    def draw(self, scene: Scene | None, window: Window) -> Picture:
        entries = tuple(map(Entry, self.curves, palettes.for_classes(len(self.curves))))
        keys = (Legend(self.title, entries),) if self.title else ()
        picture = Picture(window, axes=self.axes, keys=keys, note=self.note)
        for (_, color, _), points in zip(entries, self.curves.values(), strict=True):
            picture = picture.adding(Line(points, color, 1.6), Marks(points, color, 5))
        return picture
