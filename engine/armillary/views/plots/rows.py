"""Views of individual rows: one against its prototype, the outliers, and a table of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import holoviews as hv
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.outliers import outliers
from armillary.store.atomic import PathLike
from armillary.views.data.atlas import Atlas
from armillary.views.data.records import inspect, records
from armillary.views.data.saved import Saved
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import Window
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.plots.base import (
    ViewOptions,
    documented,
    feature_labels,
    plot,
    scene_of,
)
from armillary.views.plots.maps import MapView
from armillary.views.plots.menu import MenuEntry, Select
from armillary.views.plots.node_statistics import plot_map
from armillary.views.render import palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Text, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, Row, View, padded

LABELLED, RING_PIXELS = 5, 11


@documented
def profile(placed: Any, row: int, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the features of one row, with errors and limits, against the prototype of its node.

    Parameters
    ----------
    {placed}
    row : int
        The row's position in the catalogue, counted from 0.
    {options}

    {returns}

    Examples
    --------
    {som}
    >>> plot = views.profile(placed, 7)
    """
    return plot(Profile(row), placed, options, (620, 300))


@documented
def strangest(placed: Any, count: int = 20, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the map, with rings around the rows that have the highest outlier scores.

    Parameters
    ----------
    {placed}
    count : int, default 20
        How many rows to mark. The first five are labelled with their most unusual feature.
    {options}

    {returns}

    Examples
    --------
    {som}
    >>> plot = views.strangest(placed, 10)
    """
    return plot_map(Strangest(count=count), placed, options)


@documented
def table(placed: Any, *, where: str | Selection | None = None, rows: int = 100) -> hv.Table:
    """List the first selected rows.

    Parameters
    ----------
    {placed}
    where : str or Selection, optional
        A condition, or an explorer's `selection`. By default, all rows are selected.
    rows : int, default 100
        The most rows to list.

    Returns
    -------
    holoviews.Table
        The values as text, so that long identifiers stay exact in a browser.

    Examples
    --------
    {som}
    >>> len(views.table(placed, where="redshift > 0.5", rows=5))
    5
    """
    scene = scene_of(placed, {"where": where})
    page = records(scene.atlas, scene.selection.first_rows(scene.table, rows))
    # Bokeh would take a heading for HTML.
    names = [hv.Dimension(f"c{at}", label=_as_text(name)) for at, name in enumerate(page.names)]
    return hv.Table([tuple(cells) for cells in page.cells], names).opts(backend="bokeh", width=900)


@documented
def selected(placed: Any, file: PathLike, name: str | None = None) -> xr.Dataset:
    """Open the rows of a selection that was saved in the explorer.

    Parameters
    ----------
    {placed}
    file : path
        The JSON file that the explorer's Save button downloaded.
    name : str, optional
        The name of the selection. It may be left out if the file holds only one.

    Returns
    -------
    xarray.Dataset
        The selected rows, read lazily, with their positions in the catalogue as `row_number`.

    Examples
    --------
    {som}
    >>> rows = views.selected(placed, "selections.json", "red stars")  # doctest: +SKIP
    """
    saved = Saved.from_json(Path(file).expanduser().read_bytes(), str(file))
    return saved.rows(Atlas.of(placed), name, str(file))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.estimator and atlas.surface != "cloud":
        yield MenuEntry("Outliers", Strangest, count=Select([10, 30, 100, 300]))


def _as_text(name: str) -> str:
    return name.replace("<", "‹").replace(">", "›")


@dataclass(frozen=True)
class Profile(View):
    """A row's features with their errors and limits, against its node's prototype."""

    row: int
    zooms = False

    def home(self, scene: Scene, width: int, height: int) -> Window:
        found = inspect(scene.atlas, scene.table, self.row)
        drawn = np.concatenate([found.scaled.values[0], found.prototype, [-1, 1]])
        low, high = float(np.nanmin(drawn)), float(np.nanmax(drawn))
        ends = (low - (high - low) / 8, high + (high - low) / 8)
        inner = Window(
            (-0.7, len(found.prototype) - 0.3), ends, max(width - 34, 1), max(height - 56, 1)
        )
        return padded(inner, width, height, 30, 56)

    def draw(self, scene: Scene, window: Window) -> Picture:
        found = inspect(scene.atlas, scene.table, self.row)
        values, (across, up) = found.scaled.values[0], window.pixel
        errors, limits = found.errors, found.limits
        points = np.column_stack([np.arange(len(values)), values])
        floor, blue = window.y[0] + 56 * up, palettes.for_classes(1)[0]
        bars = points[:, None] + errors[:, None, None] * np.array([(0, -1), (0, 1)])
        bars[..., 1] = np.maximum(bars[..., 1], floor)
        arrow = np.array([(0, 0), (0, 13), (-3, 8), (0, 13), (3, 8)]) * (across, up)
        arrows = points[:, None] + limits[:, None, None] * arrow
        ticks = np.unique(np.round(np.linspace(floor, window.y[1], 7)[1:-1]))
        picture = Picture(window, note="in scaled units; an arrow is a limit").adding(
            Line.strokes([[(-0.5, tick), (window.x[1], tick)] for tick in ticks], "#e6e9ec"),
            Line(np.column_stack([points[:, 0], found.prototype]), palettes.ACCENT, 1.6),
            Line.strokes(bars[limits == 0], blue),
            Line.strokes(arrows[limits != 0], blue),
            Marks(points[limits == 0], blue, 5),
            *(Text(-0.5 - 4 * across, t, number(t), "right", palettes.MUTED) for t in ticks),
            *feature_labels(scene.atlas.vectors.names, floor, window),
        )
        entries = [Entry(f"row {self.row}", blue)]
        entries += [Entry(f"node {found.node}", palettes.ACCENT)] * (found.node is not None)
        return replace(picture, keys=(Legend("", tuple(entries)),))


@dataclass(frozen=True)
class Strangest(MapView):
    """The map with rings around outliers. The first few name their most unusual feature."""

    count: int = 20

    def draw(self, scene: Scene, window: Window) -> Picture:
        top, points = self._ringed(scene, window)
        lift, middle = 13 * window.pixel[1], np.mean([window.x, window.y], axis=1)
        labels: dict[tuple[float, float], str] = {}
        for rank, (point, blame) in enumerate(zip(points[:LABELLED], top["blame_1"], strict=False)):
            # Rows that share a place share the label of the strangest.
            crowded = any((abs(point - at) / window.pixel < (70, 13)).all() for at in labels)
            if np.isfinite(point).all() and not crowded:
                labels[tuple(point)] = f"{rank + 1}: {blame}"
        picture = replace(super().draw(scene, window), note=f"the {len(top):,} strangest rows")
        return picture.adding(
            Marks(points, "white", RING_PIXELS + 3, hollow=True),
            Marks(points, palettes.INK, RING_PIXELS, hollow=True),
            *(
                Text(
                    x,
                    y + lift * (-1) ** int(y > middle[1]),
                    text,
                    "right" if x > middle[0] else "left",
                )
                for (x, y), text in labels.items()
            ),
        )

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        top, points = self._ringed(scene, window)
        near = np.flatnonzero(np.hypot(*((points - (x, y)) / window.pixel).T) < RING_PIXELS * 0.7)
        return (
            Row(int(top[ROW_NUMBER].iloc[near[0]]))
            if len(near)
            else super().click(scene, window, x, y)
        )

    def _ringed(self, scene: Scene, window: Window) -> tuple[pd.DataFrame, NDArray[Any]]:
        table = scene.table
        found = table.fact("outliers", lambda: outliers(table.dataset))
        top = table.fact(("strangest", self.count), lambda: found.strangest(self.count))
        others = replace(scene, ringed=(0, *top[ROW_NUMBER].tolist())).rings(
            self.space(scene, window)
        )
        return top, others[0].points
