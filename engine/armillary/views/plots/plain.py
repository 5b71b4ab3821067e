"""Each view as a function that returns a HoloViews object.

All take a projection (a Dataset or a path) or an `Atlas`, which keeps what it has read for the
next view, and these keywords:

color
    A column or expression. By default, rows are coloured by their density.
categorical
    Whether its values are classes. By default text, conditions and a few whole numbers are.
colors
    Colours for some classes, by label.
where
    A condition, or an explorer's `selection`. Other rows are drawn in grey.
width, height
    In pixels, without axes and keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import holoviews as hv
import xarray as xr

from armillary.errors import ArmillaryError, preview
from armillary.features.options import Names, listed
from armillary.store.atomic import PathLike
from armillary.views.data import spaces, subsets
from armillary.views.data.atlas import Atlas
from armillary.views.data.branches import Branches
from armillary.views.data.records import records
from armillary.views.data.selection import Selection, Where
from armillary.views.data.spaces import MAP_AXES, Bounds
from armillary.views.plots import components, curves, prototypes, scatters
from armillary.views.plots.hierarchy import Branch, TreeView
from armillary.views.plots.maps import MapView
from armillary.views.render import elements
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

MAX_FRAMES = 500


class Look(TypedDict, total=False):
    color: str | None
    categorical: bool | None
    colors: Mapping[str, str]
    where: str | Selection | None
    width: int
    height: int


def map(
    placed: Any,
    *,
    layer: Literal["hits", "U-matrix", "magnification", "density"] | None = None,
    rows: bool | None = None,
    nodes: bool = False,
    mesh: bool = False,
    facing: Bounds | None = None,
    xlim: Bounds | None = None,
    ylim: Bounds | None = None,
    **look: Unpack[Look],
) -> hv.Overlay:
    """The map. A sphere is drawn whole, or as a globe `facing` (longitude, latitude).

    A `layer` of the model takes the place of the rows, or with `rows=True` lies under them.
    """
    scene = scene_of(placed, look)
    rotation = facing and spaces.facing(*facing)
    view: View = MapView(rotation, layer, layer is None if rows is None else rows, nodes, mesh)
    if scene.atlas.surface == "cloud":
        view = scatters.Scatter3D(*MAP_AXES, rotation or scatters.OBLIQUE)
    size = _size(580, 1 if facing and scene.atlas.surface == "sphere" else scene.atlas.aspect)
    return drawn(view, scene, look, size, xlim, ylim)


def component_planes(placed: Any, features: Names = None, **look: Unpack[Look]) -> hv.Overlay:
    """Each feature over the map, ordered so that redundant ones lie together."""
    view = prototypes.ComponentPlanes(tuple(listed(features)))
    return drawn(view, scene_of(placed, look), look, (900, 600))


def hierarchy(
    placed: Any, name: str = "root", *, tree: bool = True, **look: Unpack[Look]
) -> hv.Overlay:
    """One map of a hierarchy, with the `tree` below it. Rows are shaded by responsibility."""
    scene = scene_of(placed, look)
    branches = Branches.of(scene.atlas)
    branches.check(name)
    view = (TreeView if tree else Branch)(branches, name)
    return drawn(view, scene, look, (900, 600) if tree else _size(580, 1 + branches.on_spheres))


def glyphs(
    placed: Any,
    glyph: Literal["bars", "pie", "spectrum"] = "spectrum",
    features: Names = None,
    **look: Unpack[Look],
) -> hv.Overlay:
    """Each node's prototype as a small figure."""
    _check(glyph, "bars", "pie", "spectrum")
    scene = scene_of(placed, look)
    view = prototypes.Glyphs(glyph=glyph, features=tuple(listed(features)))
    return drawn(view, scene, look, _size(720, scene.atlas.aspect))


def scatter(
    placed: Any,
    x: str,
    y: str,
    *,
    xlim: Bounds | None = None,
    ylim: Bounds | None = None,
    **look: Unpack[Look],
) -> hv.Overlay:
    """Two columns or expressions."""
    return drawn(scatters.Scatter(x, y), scene_of(placed, look), look, (520, 440), xlim, ylim)


def scatter_3d(
    placed: Any, x: str, y: str, z: str, *, facing: Bounds = (30, 20), **look: Unpack[Look]
) -> hv.Overlay:
    """Three columns or expressions, seen from (azimuth, elevation) in degrees."""
    view = scatters.Scatter3D(x, y, z, spaces.facing(*facing))
    return drawn(view, scene_of(placed, look), look, (560, 540))


def histogram(placed: Any, x: str, *, log: bool = False, **look: Unpack[Look]) -> hv.Overlay:
    """A column or expression, stacked by class."""
    return drawn(scatters.Histogram(x, log), scene_of(placed, look), look, (520, 320))


def scatter_matrix(placed: Any, columns: Sequence[str] = (), **look: Unpack[Look]) -> hv.Overlay:
    """Every pair of 2 to 8 columns or expressions; by default, of the first four features."""
    scene = scene_of(placed, look)
    view = scatters.Matrix(tuple(columns or scene.atlas.measurements[:4]))
    return drawn(view, scene, look, (720, 700))


def parallel_coordinates(
    placed: Any, features: Names = None, *, per_class: bool = False, **look: Unpack[Look]
) -> hv.Overlay:
    """A sample of the rows as lines across the features."""
    view = _curves("parallel", features, per_class)
    return drawn(view, scene_of(placed, look), look, (900, 600 if per_class else 400))


def andrews_curves(
    placed: Any, features: Names = None, *, per_class: bool = False, **look: Unpack[Look]
) -> hv.Overlay:
    """A sample of the rows as Fourier series of their scaled features."""
    view = _curves("andrews", features, per_class)
    return drawn(view, scene_of(placed, look), look, (900, 600) if per_class else (760, 380))


def tour(
    placed: Any,
    kind: curves.Tour = "grand",
    display: Literal["scatter", "parallel", "andrews"] = "scatter",
    *,
    features: Names = None,
    dimensions: int = 4,
    frames: int = 20,
    per_class: bool = False,
    **look: Unpack[Look],
) -> hv.HoloMap:
    """The first `frames` steps of the grand tour, of Wegman's axis orders, or of all orders."""
    _check(kind, "grand", "wegman", "all")
    _check(display, *["scatter"] * (kind == "grand"), "parallel", "andrews")
    flat = display == "scatter"
    view = (
        curves.TourFrame(tuple(listed(features))) if flat else _curves(display, features, per_class)
    )
    return filmed(view, placed, frames, look, kind, dimensions)


def filmed(view: View, placed: Any, frames: int, look: Look, *tour: Any) -> hv.HoloMap:
    """`tour` is its kind and its dimensions."""
    if not 1 <= frames <= MAX_FRAMES:
        raise ArmillaryError(f"Choose 1 to {MAX_FRAMES} frames. The explorer plays without end.")
    scene = replace(scene_of(placed, look), detail=1)
    steps = islice(curves.touring(view, scene, *tour), frames)
    size = (480, 480) if isinstance(view, curves.TourFrame) else (760, 380)
    pictures = {at: drawn(step, scene, look, size) for at, step in enumerate(steps)}
    return hv.HoloMap(pictures, kdims="step")


def history(
    placed: Any, quantity: Literal["objective", "movement"] = "objective", **look: Unpack[Look]
) -> hv.Overlay:
    """The course of the fit."""
    _check(quantity, "objective", "movement")
    return drawn(prototypes.History(quantity), scene_of(placed, look), look, (520, 260))


def scree(placed: Any, **look: Unpack[Look]) -> hv.Overlay:
    """The share of the variance along each component of a linear model."""
    return drawn(components.Scree(), scene_of(placed, look), look, (520, 300))


def loadings(placed: Any, component: int = 1, **look: Unpack[Look]) -> hv.Overlay:
    """The features' weights in one component, counted from 1."""
    return drawn(components.Loadings(component), scene_of(placed, look), look, (760, 340))


def profile(placed: Any, row: int, **look: Unpack[Look]) -> hv.Overlay:
    """One row, by its position, against the prototype of its node."""
    return drawn(prototypes.Profile(row), scene_of(placed, look), look, (620, 300))


def table(placed: Any, *, where: str | Selection | None = None, rows: int = 100) -> hv.Table:
    """The first selected rows, as text, so that long ids stay exact in a browser."""
    scene = scene_of(placed, {"where": where})
    page = records(scene.atlas, scene.selection.first_rows(scene.table, rows))
    # Bokeh would take a heading for HTML.
    names = [hv.Dimension(f"c{at}", label=_as_text(name)) for at, name in enumerate(page.names)]
    return hv.Table([tuple(cells) for cells in page.cells], names).opts(backend="bokeh", width=900)


def selected(placed: Any, file: PathLike, name: str | None = None) -> xr.Dataset:
    """The rows of a selection that the explorer saved, as a lazy Dataset."""
    atlas = Atlas.of(placed)
    text = Path(file).expanduser().read_bytes()
    saved, rows = subsets.from_json(text, str(file), atlas.table, atlas.identity)
    name = next(iter(saved)) if name is None and len(saved) == 1 else name
    if name not in saved:
        raise ArmillaryError(f"Name one of the selections in {file}: {preview(saved)}.")
    return subsets.subset(rows, saved[name])


def scene_of(placed: Any, look: Look) -> Scene:
    if strangers := set(look) - Look.__optional_keys__:
        raise TypeError(f"A view takes no keyword {preview(sorted(strangers))}.")
    atlas = Atlas.of(placed)
    where = look.get("where") or Selection()
    return Scene(
        atlas,
        atlas.table,
        look.get("color"),
        look.get("categorical"),
        tuple(look.get("colors", {}).items()),
        Selection().then("new", Where(where)) if isinstance(where, str) else where,
        detail=2,
    )


def drawn(
    view: View,
    scene: Scene,
    look: Look,
    size: tuple[int, int],
    xlim: Bounds | None = None,
    ylim: Bounds | None = None,
) -> hv.Overlay:
    width, height = look.get("width", size[0]), look.get("height", size[1])
    if not (100 <= width <= 4000 and 100 <= height <= 4000):
        raise ArmillaryError(f"A view is 100 to 4,000 pixels a side, not {width} × {height}.")
    window = view.home(scene, width, height)
    window = replace(window, x=tuple(xlim or window.x), y=tuple(ylim or window.y))  # type: ignore[arg-type]
    if window.x[0] >= window.x[1] or window.y[0] >= window.y[1]:
        raise ArmillaryError("Give xlim and ylim as (least, greatest).")
    return elements.finished(view.draw(scene, window))


def _size(side: int, aspect: float) -> tuple[int, int]:
    """As large as a square of that side."""
    return round(side * aspect**0.5), round(side / aspect**0.5)


def _curves(display: str, features: Names, per_class: bool) -> View:
    view = (curves.Parallel if display == "parallel" else curves.Andrews)(tuple(listed(features)))
    return curves.Panels(view) if per_class else view


def _check(given: str, *choices: str) -> None:
    if given not in choices:
        raise ArmillaryError(f"Choose one of {preview(choices)}, not {given!r}.")


def _as_text(name: str) -> str:
    return name.replace("<", "‹").replace(">", "›")
