"""Views of a fitted map: its prototypes, and the history of its fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack, get_args

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.features.options import Names, listed
from armillary.views.data.atlas import Atlas
from armillary.views.data.nodes import redundancy_order, shares_of_range, within_usual
from armillary.views.data.spaces import Window
from armillary.views.plots.base import ViewOptions, documented, features_note, plot, size_for
from armillary.views.plots.maps import MapView, SmallMap
from armillary.views.plots.menu import MenuEntry, NameList, Select
from armillary.views.render import color_mapping, palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Scale, Text, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Clicked, Margins, Montage, View, grid

MAX_PLANES = 48
MAX_GLYPH_FEATURES = 32
HEADING, FOOTING = 18, 22  # pixels above and below a component plane
NO_FEATURE = -1

Glyph = Literal["spectrum", "bars", "pie"]
Quantity = Literal["objective", "movement"]


@documented
def component_planes(
    placed: Any, features: Names = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw each feature of the prototypes over the map, with correlated features side by side.

    Examples
    --------
    {som}
    >>> plot = views.component_planes(placed, "mag_*")
    """
    return plot(ComponentPlanes(tuple(listed(features))), placed, options, (900, 600))


@documented
def glyphs(
    placed: Any, glyph: Glyph = "spectrum", features: Names = None, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the prototype of each node as a small figure on the map.

    Parameters
    ----------
    glyph : {"spectrum", "bars", "pie"}, default "spectrum"
        A line through the features, a bar for each, or a sector for each.

    Examples
    --------
    {som}
    >>> plot = views.glyphs(placed, "bars", "mag_*")
    """
    check_choice("glyph", glyph, get_args(Glyph))
    atlas, view = Atlas.of(placed), Glyphs(glyph=glyph, features=tuple(listed(features)))
    return plot(view, atlas, options, size_for(720, atlas.aspect))


@documented
def history(
    placed: Any, quantity: Quantity = "objective", **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the progress of the fit at each iteration.

    Parameters
    ----------
    quantity : {"objective", "movement"}, default "objective"
        The objective of the fit, or how far the nodes moved.

    Examples
    --------
    {som}
    >>> plot = views.history(placed)
    """
    check_choice("quantity", quantity, get_args(Quantity))
    return plot(History(quantity), placed, options, (520, 260))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.model is not None:
        yield MenuEntry("Component planes", ComponentPlanes, features=NameList())
        yield MenuEntry("Glyphs", Glyphs, glyph=Select(get_args(Glyph)), features=NameList())
        yield MenuEntry("Fit history", History, quantity=Select(get_args(Quantity)))


@dataclass(frozen=True)
class ComponentPlane(SmallMap):
    """One feature of the prototypes over the map, with a small colour bar."""

    feature: int
    margins = Margins(5, FOOTING, 5, HEADING)

    def draw(self, scene: Scene, window: Window) -> Picture:
        atlas, plain = scene.atlas, MapView()
        values = within_usual(atlas.prototypes[:, self.feature], atlas.fitted.hits_)
        scale = Scale("", values.min(), values.max() + 1e-9, palettes.VALUES)
        image = plain.field(scene, window, values, scale)
        picture = plain.faded(scene, Picture(window, image))
        whole = np.flatnonzero(image[..., 3].any(axis=1)) / scene.detail
        bottom, top = max(whole.min(), FOOTING), min(whole.max(), window.height - HEADING)
        image[: int(bottom * scene.detail)] = image[int((top + 1) * scene.detail) :] = 0

        reach, line = window.width * scene.detail // 9, int((bottom - 13) * scene.detail)
        ramp = color_mapping.values(np.linspace(scale.low, scale.high, 2 * reach), scale)
        image[line : line + 5 * scene.detail, image.shape[1] // 2 - reach :][:, : 2 * reach] = ramp

        middle, (across, up) = sum(window.x) / 2, window.pixel
        side, under = (window.width / 9 + 4) * across, window.y[0] + (bottom - 11) * up
        nodes = atlas.prototypes[:, self.feature]
        ends = [abs(nodes - end).argmin() for end in (values.min(), values.max())]
        low, high = atlas.vectors.in_units(atlas.prototypes[ends])[:, self.feature]
        below, above = scale.over(nodes).clipped
        name, unit = atlas.vectors.features.labels[self.feature], atlas.vectors.unit(self.feature)
        return picture.adding(
            Text(middle, window.y[0] + (top + 9) * up, f"{name} [{unit}]" if unit else name),
            Text(
                middle - side, under, "≤" * below + number(low, high - low), "right", palettes.MUTED
            ),
            Text(
                middle + side, under, "≥" * above + number(high, high - low), "left", palettes.MUTED
            ),
        )

    def readings(self, scene: Scene, window: Window, x: float, y: float) -> dict[str, float]:
        if (found := self.click(scene, window, x, y)) is None:
            return {}
        vectors = scene.atlas.vectors
        values = vectors.in_units(scene.atlas.prototypes[found.node])
        return {vectors.features.labels[self.feature]: values[self.feature]}


@dataclass(frozen=True)
class ComponentPlanes(Montage):
    """A component plane for each feature, with correlated features side by side."""

    features: tuple[str, ...] = ()

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        shown = scene.atlas.feature_numbers(self.features, MAX_PLANES)
        usual = within_usual(scene.atlas.prototypes[:, shown], scene.atlas.fitted.hits_)
        ordered = shown[redundancy_order(usual)]
        views: list[View] = [ComponentPlane(int(feature)) for feature in ordered]
        return grid(views, window, scene.atlas.aspect, HEADING + FOOTING)

    def draw(self, scene: Scene, window: Window) -> Picture:
        note = features_note(scene, len(self.cells(scene, window)), self.features)
        return replace(super().draw(scene, window), note=note)


@dataclass(frozen=True)
class Glyphs(MapView):
    """Each node's prototype as bars, a pie or a spectrum."""

    glyph: Glyph = "spectrum"
    features: tuple[str, ...] = ()

    def draw(self, scene: Scene, window: Window) -> Picture:
        atlas, space = scene.atlas, self.space(scene, window)
        most = 200 if self.glyph == "spectrum" else MAX_GLYPH_FEATURES
        shown = atlas.feature_numbers(self.features, most)
        prototypes = within_usual(atlas.prototypes[:, shown], atlas.fitted.hits_)
        reach = atlas.mesh.spacing / 2
        centres = np.column_stack(space.project(*atlas.mesh.points.T))
        rim = self.outline(scene, space, graticule=False)
        note = features_note(scene, len(shown), self.features)
        if self.glyph == "spectrum":
            picture = self.filled(scene, window)
            assert picture.image is not None
            picture.image[..., 3] //= 2
            spectra = Line.strokes(_spectra(centres, reach, prototypes), palettes.INK, 0.9)
            return replace(picture, note=note).adding(*rim, spectra)

        detail = max(scene.detail, 2)
        nodes, (x, y) = self.cells(scene, window, detail), window.finer(detail).centres()
        offsets = np.nan_to_num([x - centres[nodes, 0], y - centres[nodes, 1]], nan=9) / reach
        figure = {"bars": _bars, "pie": _pies}[self.glyph]
        features = figure(offsets[0], offsets[1], nodes, shares_of_range(prototypes))
        colors = palettes.for_classes(len(shown))
        shades = np.insert(palettes.opaque(colors), len(shown), 0, 0)
        image = shades[np.where(nodes < 0, NO_FEATURE, features)]
        image = image if scene.detail == detail else color_mapping.halved(image)
        entries = tuple(map(Entry, (atlas.vectors.features.labels[at] for at in shown), colors))
        picture = Picture(window, image, keys=(Legend("feature", entries),), note=note)
        return self.faded(scene, picture).adding(*rim)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        return self.node_at(scene, window, x, y)


@dataclass(frozen=True)
class History(View):
    """The objective, or the nodes' movement, at each step of the fit."""

    quantity: Quantity = "objective"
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


def _bars(across: NDArray[Any], up: NDArray[Any], nodes: Any, shares: NDArray[Any]) -> Any:
    """The feature whose bar covers each pixel. Its offsets from the node run from −1 to 1."""
    n_features = shares.shape[1]
    place = (across / 0.8 + 1) / 2 * n_features
    feature = np.clip(place, 0, n_features - 1).astype(int)
    height = (up / 0.7 + 1) / 2
    inside = (abs(across) < 0.8) & (height > 0) & (height < 0.05 + 0.95 * shares[nodes, feature])
    return np.where(inside, feature, NO_FEATURE)


def _pies(across: NDArray[Any], up: NDArray[Any], nodes: Any, shares: NDArray[Any]) -> Any:
    """As `_bars`, for sectors clockwise from the top, with areas in proportion to the features."""
    n_features = shares.shape[1]
    feature = (np.arctan2(across, up) / (2 * np.pi) % 1 * n_features).astype(int) % n_features
    inside = across**2 + up**2 < 0.9 * (0.03 + 0.97 * shares[nodes, feature])
    return np.where(inside, feature, NO_FEATURE)


def _spectra(centres: NDArray[Any], reach: float, prototypes: NDArray[Any]) -> NDArray[Any]:
    """Lines (node, feature, 2) through scaled prototypes, all on one vertical scale."""
    heights = np.clip(prototypes / max(np.quantile(abs(prototypes), 0.99), 1e-30), -1, 1)
    across = np.broadcast_to(np.linspace(-1, 1, prototypes.shape[1]), heights.shape)
    return centres[:, None] + 0.8 * reach * np.stack([across, heights], axis=-1)
