"""Views of individual rows: one against its prototype, the outliers, and a table of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import holoviews as hv
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.outliers import MAX_LISTED, outliers
from armillary.analysis.row_list import check_length
from armillary.errors import ArmillaryError
from armillary.store.atomic import PathLike
from armillary.views.data.atlas import MAX_FEATURES, Atlas
from armillary.views.data.records import inspect, records
from armillary.views.data.saved import Saved
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import Window
from armillary.views.data.subsets import ROW_NUMBER
from armillary.views.plots.base import (
    ViewOptions,
    documented,
    feature_labels,
    features_note,
    plot,
    scene_of,
)
from armillary.views.plots.maps import MapView
from armillary.views.plots.menu import MenuEntry, Select
from armillary.views.plots.node_statistics import plot_map
from armillary.views.plots.spectra import Spectrum, with_measurements
from armillary.views.render import palettes
from armillary.views.render.paper import FONT_PIXELS
from armillary.views.render.picture import Entry, Line, Marks, Picture, Text, number, ticks_between
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, Margins, Row, View

LABELLED, RING_PIXELS = 5, 11
RANKED = 300  # one pass ranks so many outliers, and serves any smaller count
PROFILE_MARGINS = Margins(44, 56, 4, 0)
MAX_AXIS_SCALES = 50  # features share an axis if it spans at most so many of their usual spreads


@documented
def profile(
    placed: Any, row: int, *, wavelengths: Any = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the features of one row, with errors and limits, against the prototype of its node.

    Parameters
    ----------
    row : int
        The row's position in the catalogue, counted from 0.
    wavelengths : dict or list, optional
        Draw a spectrum of the columns that the features are made from. Give the wavelengths for
        each name or glob, in the order of the table's columns, or a list for all of them.

    Examples
    --------
    {som}
    >>> plot = views.profile(placed, 7)
    >>> bands = {"flux_*": [365, 445, 551, 658, 806, 1220, 2190]}
    >>> plot = views.profile(placed, 7, wavelengths=bands)
    """
    atlas = Atlas.of(placed)
    columns = atlas.vectors.features, atlas.table.schema
    view = Profile(row) if wavelengths is None else Spectrum.of(*columns, wavelengths, row)
    return plot(view, atlas, options, (620, 300))


@documented
def strangest(placed: Any, count: int = 20, **options: Unpack[ViewOptions]) -> hv.Overlay:
    """Draw the map, with rings around the rows that have the highest outlier scores.

    A projection that `outliers` has scored shows those scores. Any other is scored first.

    Parameters
    ----------
    count : int, default 20
        How many rows to mark. The first five are labelled with their most unusual feature.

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
    if rows < 0:
        raise ArmillaryError(f"Cannot list {rows} rows.")
    scene = scene_of(placed, {"where": where})
    page = records(scene.atlas, scene.selection.first_rows(scene.table, rows))
    import_module("holoviews.plotting.bokeh")
    # Bokeh would take a heading for HTML.
    names = [hv.Dimension(f"c{at}", label=_as_text(name)) for at, name in enumerate(page.names)]
    return hv.Table([tuple(cells) for cells in page.cells], names).opts(backend="bokeh", width=900)


@documented
def selected(placed: Any, file: PathLike, name: str | None = None) -> xr.Dataset:
    """Open the rows of a selection that was saved in the explorer.

    Parameters
    ----------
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
        yield MenuEntry("Outliers", Strangest, count=Select([10, 30, 100, RANKED]))


def _as_text(name: str) -> str:
    return name.replace("<", "‹").replace(">", "›")


class Heights(NamedTuple):
    """What a profile draws for each feature."""

    features: NDArray[np.intp]
    values: NDArray[Any]
    errors: NDArray[Any]
    prototype: NDArray[Any]
    unit: str | None  # None if the features are too unlike for one axis, and so are scaled


@dataclass(frozen=True)
class Profile(View):
    """A row's features with their errors and limits, against its node's prototype.

    Features of one kind share an axis in their own unit. Others are labelled with their values.
    """

    row: int
    zooms = False

    def home(self, scene: Scene, width: int, height: int) -> Window:
        heights = self._heights(scene)
        drawn = np.concatenate([heights.values, heights.prototype])
        drawn = drawn[np.isfinite(drawn)]
        low, high = (drawn.min(), drawn.max()) if len(drawn) else (0, 0)
        margin = (high - low) / (8 if heights.unit is not None else 3) or 1
        x, y = (-0.7, len(heights.values) - 0.3), (low - margin, high + margin)
        return PROFILE_MARGINS.around(x, y, width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        found, (across, up) = inspect(scene.atlas, self.row), window.pixel
        shown, values, errors, prototype, unit = self._heights(scene)
        points, limits = np.column_stack([np.arange(len(values)), values]), found.limits[shown]
        floor = window.y[0] + PROFILE_MARGINS.bottom * up
        ticks = ticks_between(floor, window.y[1] - 6 * up, 5)
        labels = [Text(-0.7 - 2 * across, t, ticks[t], "right", palettes.MUTED) for t in ticks]
        note = f"in {unit}" if unit else "in the catalogue's units"
        if unit is None:
            note = "heights are scaled"
            if 1 / across > FONT_PIXELS:
                note += ", and numbers are in each feature's unit"
                real = zip(points, found.in_units(scene.atlas)[0][shown], strict=True)
                labels = [
                    Text(x, y + 8 * up, number(value), "left", palettes.MUTED, 90, boxed=True)
                    for (x, y), value in real
                    if np.isfinite(value)
                ]
        entries = [Entry(f"node {found.node}", palettes.ACCENT)] * (found.node is not None)
        rules = np.reshape([[(-0.5, t), (window.x[1], t)] for t in ticks], (-1, 2, 2))
        picture = Picture(window).noting(note, features_note(scene, len(shown)))
        picture = picture.explaining(*entries).adding(
            Line.strokes(rules, palettes.GRID),
            Line(np.column_stack([points[:, 0], prototype]), palettes.ACCENT, 1.6),
            *labels,
            *feature_labels(
                [scene.atlas.vectors.features.labels[at] for at in shown], floor, window
            ),
        )
        return with_measurements(picture, self.row, points, errors, limits, floor)

    def _heights(self, scene: Scene) -> Heights:
        atlas, found = scene.atlas, inspect(scene.atlas, self.row)
        vectors, shown = atlas.vectors, atlas.feature_numbers(None, MAX_FEATURES)
        centres, scales = vectors.scaling.center[shown], vectors.scaling.scale[shown]
        (unit, _), *others = {
            (vectors.unit(at), vectors.features.items[at].transform) for at in shown
        }
        if others or np.ptp(centres) + scales.max() > MAX_AXIS_SCALES * np.median(scales):
            scaled = found.scaled.values[0], found.errors, found.prototype
            return Heights(shown, scaled[0][shown], scaled[1][shown], scaled[2][shown], None)
        (values, errors), prototype = found.in_units(atlas), vectors.in_units(found.prototype)
        return Heights(shown, values[shown], errors[shown], prototype[shown], unit)


@dataclass(frozen=True)
class Strangest(MapView):
    """The map with rings around outliers. The first few name their most unusual feature."""

    count: int = 20

    def draw(self, scene: Scene, window: Window) -> Picture:
        top, points = self._ringed(scene, window)
        lift, middle = 13 * window.pixel[1], np.mean([window.x, window.y], axis=1)
        labels: dict[tuple[float, float], str] = {}
        for rank, (point, blame) in enumerate(zip(points[:LABELLED], top["blame"], strict=False)):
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
        count = max(self.count, RANKED)
        check_length(self.count, MAX_LISTED)
        top = scene.table.fact(("strangest", count), partial(_ranked, scene.atlas, count))
        top = top.head(self.count)
        others = replace(scene, ringed=(0, *top[ROW_NUMBER].tolist())).rings(
            self.space(scene, window)
        )
        return top, others[0].points


def _ranked(atlas: Atlas, count: int) -> pd.DataFrame:
    """The numbers of the strangest rows, and the feature that each fits worst."""
    table = atlas.table
    if "strangeness" not in table.dataset.attrs.get("results", ()):
        return outliers(table.dataset).strangest(count).assign(blame=lambda top: top["blame_1"])
    scores = table.aligned(table.dataset["strangeness"].data)
    rows = pd.concat(table.reduce(_highest, [scores], count)).nlargest(count).index
    blames = [blame for (blame,) in records(atlas, rows, ["blame"]).cells]
    return pd.DataFrame({ROW_NUMBER: rows, "blame": blames})


def _highest(count: int, first_row: int, scores: NDArray[Any]) -> list[pd.Series]:
    return [pd.Series(scores, pd.RangeIndex(len(scores)) + first_row).dropna().nlargest(count)]
