"""Views of the model: its prototypes over the map, one of them beside a row, and the fit."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.views.data.nodes import redundancy_order, shares_of_range, within_usual
from armillary.views.data.records import inspect
from armillary.views.data.selection import Predicate
from armillary.views.data.spaces import Window
from armillary.views.plots.maps import MapView
from armillary.views.render import color_mapping, glyphs, palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Scale, Text, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Clicked, Montage, View, grid, padded

MAX_PLANES = 48
MAX_GLYPH_FEATURES = 32
HEADING, FOOTING = 18, 22  # pixels above and below a component plane


@dataclass(frozen=True)
class ComponentPlane(View):
    feature: int

    def home(self, scene: Scene, width: int, height: int) -> Window:
        inner = MapView().home(scene, max(width - 10, 1), max(height - HEADING - FOOTING, 1))
        return padded(inner, width, height, 5, FOOTING)

    def draw(self, scene: Scene, window: Window) -> Picture:
        atlas, plain = scene.atlas, MapView()
        values = within_usual(atlas.prototypes[:, self.feature], atlas.fitted.hits_)
        scale = Scale("", values.min(), values.max() + 1e-9, palettes.VALUES)
        image = plain.faded(scene, window, plain.field(scene, window, values, scale))
        whole = np.flatnonzero(image[..., 3].any(axis=1)) / scene.detail
        bottom, top = max(whole.min(), FOOTING), min(whole.max(), window.height - HEADING)
        image[: int(bottom * scene.detail)] = image[int((top + 1) * scene.detail) :] = 0

        reach, line = window.width * scene.detail // 9, int((bottom - 13) * scene.detail)
        ramp = color_mapping.values(np.linspace(scale.low, scale.high, 2 * reach), scale)
        image[line : line + 5 * scene.detail, image.shape[1] // 2 - reach :][:, : 2 * reach] = ramp

        middle, (across, up) = sum(window.x) / 2, window.pixel
        side, under = (window.width / 9 + 4) * across, window.y[0] + (bottom - 11) * up
        in_units = within_usual(atlas.fitted.nodes_[:, self.feature], atlas.fitted.hits_)
        return Picture(window, image).adding(
            Text(middle, window.y[0] + (top + 9) * up, atlas.vectors.names[self.feature]),
            Text(
                middle - side,
                under,
                number(in_units.min(), np.ptp(in_units)),
                "right",
                palettes.MUTED,
            ),
            Text(
                middle + side,
                under,
                number(in_units.max(), np.ptp(in_units)),
                "left",
                palettes.MUTED,
            ),
        )

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate | None:
        return MapView().select(scene, window, corners)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        return MapView().node_at(scene, window, x, y)


@dataclass(frozen=True)
class ComponentPlanes(Montage):
    """Each feature over the map, with those that tell the same story side by side."""

    features: tuple[str, ...] = ()

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        shown = scene.atlas.feature_numbers(self.features, MAX_PLANES)
        usual = within_usual(scene.atlas.prototypes[:, shown], scene.atlas.fitted.hits_)
        ordered = shown[redundancy_order(usual)]
        views: list[View] = [ComponentPlane(int(feature)) for feature in ordered]
        return grid(views, window, scene.atlas.aspect, HEADING + FOOTING)

    def draw(self, scene: Scene, window: Window) -> Picture:
        note = features_note(scene, len(self.cells(scene, window)))
        return replace(super().draw(scene, window), note=note)


@dataclass(frozen=True)
class Glyphs(MapView):
    """Each node's prototype as bars, a pie or a spectrum."""

    glyph: Literal["bars", "pie", "spectrum"] = "spectrum"
    features: tuple[str, ...] = ()

    def draw(self, scene: Scene, window: Window) -> Picture:
        atlas, space = scene.atlas, self.space(scene, window)
        most = 200 if self.glyph == "spectrum" else MAX_GLYPH_FEATURES
        shown = atlas.feature_numbers(self.features, most)
        prototypes = within_usual(atlas.prototypes[:, shown], atlas.fitted.hits_)
        reach = atlas.mesh.spacing / 2
        centres = np.column_stack(space.project(*atlas.mesh.points.T))
        rim, note = self.outline(scene, space, graticule=False), features_note(scene, len(shown))
        if self.glyph == "spectrum":
            picture = self.filled(scene, window)
            assert picture.image is not None
            picture.image[..., 3] //= 2
            spectra = Line.strokes(glyphs.spectra(centres, reach, prototypes), palettes.INK, 0.9)
            return replace(picture, note=note).adding(*rim, spectra)

        nodes, (x, y) = self.cells(scene, window, 2), window.finer(2).centres()
        offsets = np.nan_to_num([x - centres[nodes, 0], y - centres[nodes, 1]], nan=9) / reach
        figure = {"bars": glyphs.bars, "pie": glyphs.pies}[self.glyph]
        features = figure(offsets[0], offsets[1], nodes, shares_of_range(prototypes))
        colors = palettes.for_classes(len(shown))
        shades = np.insert(np.insert(palettes.as_bytes(colors), 3, 255, 1), len(shown), 0, 0)
        image = shades[np.where(nodes < 0, glyphs.NOTHING, features)]
        image = self.faded(
            scene, window, image if scene.detail == 2 else color_mapping.halved(image)
        )
        entries = tuple(map(Entry, (atlas.vectors.names[at] for at in shown), colors))
        return Picture(window, image, keys=(Legend("feature", entries),), note=note).adding(*rim)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        return self.node_at(scene, window, x, y)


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
class History(View):
    """The objective, or the nodes' movement, at each step of the fit."""

    quantity: Literal["objective", "movement"] = "objective"
    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        points = self._points(scene)
        points = points[np.isfinite(points[:, 1])]
        if not len(points):
            raise ArmillaryError(f"The map of {scene.atlas.name} has no history of a fit.")
        low, high = points.min(axis=0), points.max(axis=0)
        margin = np.where(high > low, (high - low) / 20, 0.5)
        x, y = np.column_stack([low - margin, high + margin]).tolist()
        return Window(tuple(x), tuple(y), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        points, stages = self._points(scene), np.asarray(scene.atlas.fitted.history_["stage"])
        names = list(dict.fromkeys(stages.tolist()))
        entries = tuple(map(Entry, map(str, names), palettes.for_classes(len(names))))
        axes = ("step", self.quantity)
        return Picture(window, axes=axes, keys=(Legend("stage", entries),)).adding(
            Line(points),
            *(
                Marks(points[stages == name], e.color, 5)
                for name, e in zip(names, entries, strict=True)
            ),
        )

    def _points(self, scene: Scene) -> NDArray[np.float64]:
        values = np.asarray(scene.atlas.fitted.history_[self.quantity], np.float64)
        return np.column_stack([np.arange(1, len(values) + 1), values])


def feature_labels(names: list[str], floor: float, window: Window) -> list[Text]:
    """Names under the places 0, 1, 2…: level if they fit, else slanted, and thinned if need be."""
    room, (_, up) = 1 / window.pixel[0], window.pixel
    short = [name if len(name) <= 16 else name[:15] + "…" for name in names]
    if 6.6 * max(map(len, short)) < room - 4:
        return [Text(at, floor - 12 * up, name) for at, name in enumerate(short)]
    every = int(np.ceil(13 / room))
    angle = 45 if room * every > 19 else 70
    return [
        Text(at, floor - 6 * up, name, "right", angle=angle)
        for at, name in list(enumerate(short))[::every]
    ]


def features_note(scene: Scene, n_shown: int) -> str:
    total = len(scene.atlas.vectors.names)
    return f"{n_shown} of {total:,} features" if n_shown < total else ""
