"""The map itself: a plane, a torus, a globe, or the whole sphere at once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal, Self, Unpack

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.views.data import spaces
from armillary.views.data.atlas import Atlas
from armillary.views.data.nodes import at_pixels
from armillary.views.data.selection import Node, Predicate, Selection
from armillary.views.data.spaces import (
    MAP_AXES,
    AllSky,
    Bounds,
    Globe,
    MapSpace,
    Plane,
    Rotation,
    Torus,
    Window,
)
from armillary.views.plots.base import ViewOptions, documented, plot, size_for
from armillary.views.plots.menu import MapParts, MenuEntry
from armillary.views.plots.scatters import OBLIQUE, Scatter3D
from armillary.views.render import annotations, color_mapping, palettes
from armillary.views.render.dots import crowded_count
from armillary.views.render.picture import Entry, Line, Marks, Picture, Scale, ellipse, rectangle
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, Margins, PointView, View

NODE_PIXELS = 5
FADED = 0.15
EMPTY_CELL = palettes.opaque([palettes.EMPTY])[0]
WHOLE_SPHERE = "Whole sphere"

_TITLES = {
    "hits": "hits: rows of the fit per node",
    "U-matrix": "U-matrix: distance to neighbours",
    "magnification": "magnification factor",
    "density": "probability density",
}


@documented
def map(
    placed: Any,
    *,
    layer: Literal["hits", "U-matrix", "magnification", "density"] | None = None,
    rows: bool | None = None,
    nodes: bool = False,
    mesh: bool = False,
    names: bool = True,
    facing: Bounds | None = None,
    xlim: Bounds | None = None,
    ylim: Bounds | None = None,
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw the rows on the map, or a quantity of the model at each node.

    Parameters
    ----------
    layer : {"hits", "U-matrix", "magnification", "density"}, optional
        A quantity of the model to draw in place of the rows.
    rows : bool, optional
        Whether to draw the rows. By default they are drawn unless there is a `layer`.
    nodes, mesh : bool, default False
        Also draw the nodes, or the edges between neighbouring nodes.
    names : bool, default True
        Write the name of each class of `color` where its rows gather.
    facing : (float, float), optional
        Draw a sphere as a globe centred on this longitude and latitude, in degrees. By default,
        the whole sphere is drawn in Hammer's equal-area projection.

    Examples
    --------
    {som}
    >>> plot = views.map(placed, color="class")
    >>> plot = views.map(placed, layer="U-matrix")
    """
    atlas = Atlas.of(placed)
    rotation = facing and spaces.facing(*facing)
    rows = layer is None if rows is None else rows
    view: View = MapView(rotation, layer, rows, nodes, mesh, names)
    if atlas.surface == "cloud":
        view = Scatter3D(*MAP_AXES, rotation or OBLIQUE)
    size = size_for(580, 1 if facing and atlas.surface == "sphere" else atlas.aspect)
    return plot(view, atlas, options, size, xlim, ylim)


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    def entry(name: str, rotation: Rotation | None = None) -> MenuEntry:
        if atlas.model is None:
            return MenuEntry(name, partial(MapView, rotation))
        return MenuEntry(name, lambda parts: MapView(rotation, **parts), parts=MapParts())

    if atlas.surface == "sphere":
        yield entry("Globe", spaces.facing(0, 20))
        yield entry(WHOLE_SPHERE)
    elif atlas.surface == "cloud":
        yield MenuEntry("Map", partial(Scatter3D, *MAP_AXES))
    else:
        yield entry("Map")


@dataclass(frozen=True)
class MapView(PointView):
    """The rows on the map, over an optional `layer` of the model.

    A sphere is drawn as a globe if there is a `rotation`, and otherwise whole.
    """

    rotation: Rotation | None = None
    layer: str | None = None
    rows: bool = True
    nodes: bool = False
    mesh: bool = False
    names: bool = True

    def turned(self, right: float, up: float) -> Self:
        return replace(self, rotation=self.rotation and spaces.turned(self.rotation, right, up))

    def home(self, scene: Scene, width: int, height: int) -> Window:
        if scene.atlas.surface != "sphere":
            return Window.around(*scene.atlas.extent, width, height, 0.01)
        across, up = Globe.reach if self.rotation else AllSky.reach
        return Window.around((-across, across), (-up, up), width, height, 0.01)

    def space(self, scene: Scene, window: Window) -> MapSpace:
        if scene.atlas.surface == "sphere":
            return Globe(self.rotation) if self.rotation else AllSky()
        if scene.atlas.surface == "torus":
            (left, right), (low, high) = scene.atlas.extent
            return Torus((sum(window.x) / 2, sum(window.y) / 2), (right - left, high - low))
        return Plane()

    def draw(self, scene: Scene, window: Window) -> Picture:
        space = self.space(scene, window)
        picture = Picture(window)
        if self.layer:
            picture = self._layer(scene, window, self.layer)
        if self._shows_dots(scene):
            rows = scene.rows(space, window)
            if picture.image is not None and rows.image is not None:
                image = color_mapping.over(rows.image, picture.image)
                rows = replace(rows, image=image, keys=(*rows.keys, *picture.keys))
            picture = rows
        elif self.rows and not self.layer:
            picture = self.filled(scene, window)
        else:
            return picture.adding(*self.outline(scene, space), *self._model(scene, space))
        names = annotations.class_names(scene, space, window) if self.names else []
        return picture.adding(*self.outline(scene, space), *self._model(scene, space), *names)

    def for_paper(self, scene: Scene, window: Window, title: str) -> Picture:
        picture = super().for_paper(scene, window, title)
        across, up, *more = scene.atlas.axis_names
        return picture if more else replace(picture, axes=(across, up))

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        dots = self._shows_dots(scene)
        if (self.nodes or not dots) and (node := self.node_at(scene, window, x, y)):
            place = scene.atlas.mesh.points[[node.node]].T
            across, up = self.space(scene, window).project(*place)
            if not dots or np.hypot(across[0] - x, up[0] - y) <= NODE_PIXELS * window.pixel[0]:
                return node
        return super().click(scene, window, x, y) if dots else None

    def node_at(self, scene: Scene, window: Window, x: float, y: float) -> Node | None:
        place = self.space(scene, window).unproject(np.array([x]), np.array([y]))
        node = int(scene.atlas.mesh.nearest(place)[0])
        return Node(node) if node >= 0 else None

    def cells(self, scene: Scene, window: Window, detail: int) -> NDArray[np.int32]:
        """The node that each pixel belongs to, or −1 outside the map."""
        space, fine = self.space(scene, window), window.finer(detail)
        return scene.cached(("cells", space, fine), lambda: scene.atlas.mesh.cells(space, fine))

    def painted(self, scene: Scene, window: Window, colors: NDArray[Any]) -> color_mapping.Image:
        """An image with each cell in its node's colour (node, RGBA), and clear around the map."""
        with_clear = np.insert(colors, len(colors), 0, axis=0).astype(np.uint8)
        return with_clear[self.cells(scene, window, scene.detail)]

    def filled(self, scene: Scene, window: Window) -> Picture:
        """Fill each node's cell with the colour of its rows."""
        totals = scene.by_node(scene.selection, colored=True)[None]
        top = crowded_count(totals)
        colors = scene.coloring.shade(totals, top, solid=True)
        if scene.selection:
            colors = color_mapping.over(
                colors, color_mapping.unselected(scene.by_node(Selection())[None])
            )
        colors[is_empty := colors[..., 3] == 0] = EMPTY_CELL
        image = self.painted(scene, window, colors[0])
        note = scene.count_note(int(totals[..., 0].sum()))
        picture = scene.keyed(Picture(window, image, note=note), totals, top, "rows per node")
        picture = picture.explaining(*[Entry("no rows", palettes.EMPTY)] * bool(is_empty.any()))
        return picture.adding(*scene.rings(self.space(scene, window)))

    def field(
        self, scene: Scene, window: Window, values: NDArray[Any], scale: Scale, smooth: bool = False
    ) -> color_mapping.Image:
        """An image of one value for each node, flat in each cell or `smooth` between nodes."""
        if smooth:
            blend, fine = partial(scene.atlas.mesh.blend, values), window.finer(scene.detail)
            return color_mapping.values(at_pixels(blend, self.space(scene, window), fine), scale)
        return self.painted(scene, window, color_mapping.values(values, scale))

    def faded(self, scene: Scene, picture: Picture) -> Picture:
        """Fade the picture's image, in place, over the nodes that hold no selected row."""
        if not scene.selection or picture.image is None:
            return picture
        empty = np.append(scene.by_node(scene.selection)[:, 0] == 0, False)
        alpha = picture.image[..., 3]
        alpha[empty[self.cells(scene, picture.window, scene.detail)] & (alpha > 0)] = 255 * FADED
        return picture.explaining(Entry("faded: no selected row", palettes.FADED))

    def outline(self, scene: Scene, space: MapSpace, graticule: bool = True) -> list[Line]:
        """The border of the map, with meridians and parallels on a sphere."""
        if scene.atlas.surface != "sphere":
            if scene.atlas.model is None or scene.atlas.on_nodes or isinstance(space, Torus):
                return []
            return [Line(rectangle(*scene.atlas.extent), width=0.8)]
        rim = Line(ellipse(Globe.reach if self.rotation else AllSky.reach), palettes.MUTED, 0.8)
        return [_graticule(space), rim] if graticule else [rim]

    def _shows_dots(self, scene: Scene) -> bool:
        return self.rows and not scene.atlas.on_nodes

    def _layer(self, scene: Scene, window: Window, name: str) -> Picture:
        values, under_rows = scene.atlas.layer(name), self._shows_dots(scene)
        positive = values[values > 0]
        low, high = np.quantile(positive, [0.01, 0.995]) if len(positive) else (1, 1)
        palette = palettes.GREYS if under_rows else palettes.VALUES
        scale = Scale(
            _TITLES[name],
            low,
            max(high, low * 1.01),
            palette,
            log=bool(high > 10 * np.median(values) > 0),
        ).over(values)
        smooth = name in ("density", "magnification") and scene.atlas.surface != "torus"
        picture = Picture(window, self.field(scene, window, values, scale, smooth), keys=(scale,))
        return picture if under_rows else self.faded(scene, picture)

    def _model(self, scene: Scene, space: MapSpace) -> list[Line | Marks]:
        parts: list[Line | Marks] = []
        if self.mesh:
            parts.append(Line.strokes(scene.atlas.mesh.segments(space), palettes.INK, 0.6, 0.4))
        if self.nodes:
            parts.append(Marks(np.column_stack(space.project(*scene.atlas.mesh.points.T)), size=3))
        return parts


class SmallMap(View):
    """The map as one panel of a montage, where a lasso selects rows and a click selects a node."""

    margins: ClassVar[Margins]

    def home(self, scene: Scene, width: int, height: int) -> Window:
        inner = MapView().home(scene, *self.margins.inside(width, height))
        return self.margins.around(inner.x, inner.y, width, height)

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate | None:
        return MapView().select(scene, window, corners)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Node | None:
        return MapView().node_at(scene, window, x, y)


@lru_cache(8)
def _graticule(space: MapSpace) -> Line:
    lines = spaces.graticule()
    points = np.column_stack(space.project(*lines.reshape(-1, 3).T))
    return Line.strokes(points.reshape(len(lines), -1, 2), palettes.MUTED, 0.6, 0.3)
