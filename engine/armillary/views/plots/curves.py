"""Views of all features at once: parallel coordinates, Andrews curves, and tours.

They draw a sample of the rows, and another of the selection. Outlines still select from all rows.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, repeat
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.views.data.selection import Classes, InClass, Outline, Predicate, Range, Selection
from armillary.views.data.spaces import FEATURE, Bounds, Shadow, Vector, Window
from armillary.views.plots.prototypes import feature_labels, features_note
from armillary.views.render import aggregate, color_mapping, curves, palettes
from armillary.views.render.aggregate import Aggregate, ColorColumn
from armillary.views.render.curves import all_orders, grand_tour, principal_frame, wegman_orders
from armillary.views.render.picture import Line, Picture, Text, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import (
    CLICK_PIXELS,
    Cell,
    Clicked,
    Dots,
    Montage,
    Row,
    View,
    grid,
    padded,
)

CURVE_ROWS, TOUR_ROWS = 5_000, 50_000
MAX_FEATURES = 80
MAX_PANELS = 12
MAX_TOUR_LABELS = 8

Frame = tuple[Vector, ...]  # (feature, axis)
Tour = Literal["wegman", "all", "grand"]


def _sample(scene: Scene, selection: Selection, color: ColorColumn | None, size: int) -> Any:
    def draw() -> Any:
        mask = selection.mask(scene.table)
        return scene.atlas.vectors.sample(mask, color and color.values, size)

    return scene.remembered(
        ("sample", selection, color and (scene.color, scene.categorical), size), draw
    )


def _sample_note(scene: Scene, selection: Selection, size: int) -> str:
    drawn, count = (
        len(_sample(scene, selection, scene.ink.color_column, size).rows),
        selection.count(scene.table),
    )
    rows = f"{count:,} {'selected ' * bool(scene.selection)}rows"
    if drawn < count:
        return f"a sample of {drawn:,} of {rows}"
    return rows + ", over a sample of the rest" * (bool(selection) and scene.table.n_rows > size)


def _shadow(scene: Scene, features: NDArray[Any], axes: NDArray[Any]) -> Shadow:
    """The space in which whole columns land where `scaled values @ axes` does."""
    vectors = scene.atlas.vectors
    across, up = (axes.T / vectors.scaling.scale[features]).tolist()
    names = tuple(FEATURE + vectors.names[feature] for feature in features)
    centre = tuple(vectors.scaling.center[features].tolist())
    return Shadow(names, centre, (tuple(across), tuple(up)), fills_gaps=True)


@dataclass(frozen=True)
class Curves(View):
    """Rows as curves of their `features`, or of the axes of a grand tour's `frame` on those."""

    features: tuple[str, ...] = ()
    order: tuple[int, ...] | None = None
    frame: Frame | None = None
    only: str | None = None  # a class of the colour column, in a panel of its own

    @abstractmethod
    def _curves(self, scene: Scene, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The places along the curves, and their heights (row, place)."""

    @abstractmethod
    def _crossing(self, scene: Scene, corners: NDArray[Any]) -> Outline | Range:
        """The rows, of any class, whose curves an outline means."""

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate:
        crossing = self._crossing(scene, corners)
        if self.only is None or scene.color is None:
            return crossing
        return InClass(Classes(scene.color, (self.only,)), crossing)

    def draw(self, scene: Scene, window: Window) -> Picture:
        def aggregator(color: ColorColumn | None, selection: Selection) -> Aggregate:
            sample = _sample(scene, self._within(scene, selection), color, CURVE_ROWS)
            xs, heights = self._curves(scene, self._values(scene, sample))
            drawn = color and color._replace(values=sample.codes)
            return aggregate.of_lines(xs, heights, window.finer(scene.detail), drawn)

        picture, _ = scene.shaded(aggregator, window, (self, scene.color), as_dots=False)
        notes = [_sample_note(scene, self._within(scene, scene.selection), CURVE_ROWS)]
        notes += [features_note(scene, len(self.shown(scene)))]
        picture = replace(picture, note="; ".join(filter(None, notes)))
        if self.only is None:
            return picture
        place = sum(window.x) / 2, window.y[1] - 8 * window.pixel[1]
        return picture.adding(Text(*place, self.only))

    def shown(self, scene: Scene) -> NDArray[np.intp]:
        features = scene.atlas.feature_numbers(self.features, MAX_FEATURES)
        return features if self.order is None else features[list(self.order)]

    def _within(self, scene: Scene, selection: Selection) -> Selection:
        if self.only is None or scene.color is None:
            return selection
        return selection.then("intersect", Classes(scene.color, (self.only,)))

    def _values(self, scene: Scene, sample: Any = None) -> NDArray[Any]:
        sample = sample or _sample(scene, Selection(), None, CURVE_ROWS)
        values = sample.values[:, self.shown(scene)]
        return values if self.frame is None else np.nan_to_num(values) @ np.array(self.frame)

    def _reach(self, scene: Scene) -> float:
        """A bound that suits every frame of a tour."""
        return _reach(replace(self, frame=None)._values(scene))

    def _band(self, scene: Scene, weights: NDArray[Any], low: float, high: float) -> Outline:
        """The rows for which a weighted sum of the curve's terms lies in a range."""
        weights = weights if self.frame is None else np.array(self.frame) @ weights
        space = _shadow(scene, self.shown(scene), np.column_stack([0 * weights, weights]))
        return Outline(space, ((-1, low), (1, low), (1, high), (-1, high)))


@dataclass(frozen=True)
class Parallel(Curves):
    """A box across an axis selects that range."""

    def home(self, scene: Scene, width: int, height: int) -> Window:
        count, top = self._values(scene).shape[1], 18 if self.only is None else 22
        bottom = 30 if 75 * count < width or self.frame else 68
        inner = Window(
            (0, max(count - 1, 1)), (0, 1), max(width - 76, 1), max(height - bottom - top, 1)
        )
        return padded(inner, width, height, 44, bottom)

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture, (low, high) = super().draw(scene, window), self._ends(scene)
        assert picture.image is not None
        heights = window.finer(scene.detail).centres()[1][:, 0]
        picture.image[(heights < 0) | (heights > 1)] = 0
        places, up = range(len(low)), window.pixel[1]
        axes = Line.strokes([[(at, 0), (at, 1)] for at in places], palettes.INK, 0.7, 0.55)
        if self.frame:
            return picture.adding(axes, *feature_labels([f"{at + 1}" for at in places], 0, window))
        vectors, shown = scene.atlas.vectors, self.shown(scene)
        names = [vectors.names[feature] for feature in shown]
        if self.only is not None or 1 / window.pixel[0] < 36:
            return picture.adding(axes, *feature_labels(names, 0, window))
        ends = np.zeros((2, len(vectors.names)))
        ends[:, shown] = low, high
        ends = vectors.features.untransform(vectors.scaling.restore(ends))[:, shown]
        numbers = [
            Text(at, height, number(end, ends[1, at] - ends[0, at]), color=palettes.MUTED)
            for height, row in zip((-8 * up, 1 + 8 * up), ends, strict=True)
            for at, end in enumerate(row)
        ]
        return picture.adding(axes, *numbers, *feature_labels(names, -11 * up, window))

    def _crossing(self, scene: Scene, corners: NDArray[Any]) -> Outline | Range:
        low, high = self._ends(scene)
        axis = int(
            np.clip(round(_span(corners, 0)[0] / 2 + _span(corners, 0)[1] / 2), 0, len(low) - 1)
        )
        ends = low[axis] + np.array(_span(corners, 1)) * (high[axis] - low[axis])
        if self.frame:
            return self._band(scene, np.eye(len(low))[axis], *ends)
        vectors, feature = scene.atlas.vectors, self.shown(scene)[axis]
        ends = ends * vectors.scaling.scale[feature] + vectors.scaling.center[feature]
        return Range(FEATURE + vectors.names[feature], *ends.tolist())

    def _curves(self, scene: Scene, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        return np.arange(values.shape[1]), curves.between(values, *self._ends(scene))

    def _ends(self, scene: Scene) -> NDArray[Any]:
        if self.frame:
            return np.outer([-1, 1], np.full(len(self.frame[0]), self._reach(scene)))
        return curves.usual_ranges(self._values(scene))


@dataclass(frozen=True)
class Andrews(Curves):
    """A box selects the curves that pass through it at its middle angle."""

    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        still = replace(self, order=None, frame=None)
        heights = still._curves(scene, still._values(scene))[1]
        reach = 1.1 * np.quantile(abs(heights).max(axis=1), 0.99) or 1
        return Window((-np.pi, np.pi), (-reach, reach), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture = replace(super().draw(scene, window), axes=("θ", "f(θ)"))
        if self.order is None:
            return picture
        names = [scene.atlas.vectors.names[feature] for feature in self.shown(scene)]
        return replace(
            picture, note=f"{', '.join(names[:8])}{'…' * (len(names) > 8)}; {picture.note}"
        )

    def _crossing(self, scene: Scene, corners: NDArray[Any]) -> Outline | Range:
        terms = np.eye(self._values(scene).shape[1])
        weights = curves.andrews(terms, np.array([sum(_span(corners, 0)) / 2]))[:, 0]
        return self._band(scene, weights, *_span(corners, 1))

    def _curves(self, scene: Scene, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        angles = curves.andrews_angles(values.shape[1])
        return angles, curves.andrews(values, angles)


@dataclass(frozen=True)
class Panels(Montage):
    """The same curves, with a panel for each of the largest classes."""

    curves: Curves

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        if not isinstance(scene.ink, color_mapping.ByClass):
            raise ArmillaryError("A panel per class needs classes. Colour by a column of them.")
        entries = scene.ink.legend.entries
        largest = sorted(entries, key=lambda entry: -(entry.rows or 0))[:MAX_PANELS]
        views: list[View] = [replace(self.curves, only=e.label) for e in entries if e in largest]
        return [replace(cell, width=max(cell.width - 8, 1)) for cell in grid(views, window, 2)]

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture, shown = super().draw(scene, window), len(self.cells(scene, window))
        total = len(scene.table.classes(str(scene.color)).labels)
        notes = [f"the {shown} largest of {total:,} classes"] * (shown < total)
        sampled = scene.n_selected > CURVE_ROWS or scene.atlas.vectors.stride > 1
        notes += [f"a sample of up to {CURVE_ROWS:,} rows of each class"] * sampled
        return replace(picture, keys=(), note="; ".join(notes))


@dataclass(frozen=True)
class TourFrame(Dots):
    """A sample cast on one plane of the grand tour, perhaps with the model's mesh."""

    features: tuple[str, ...] = ()
    frame: Frame | None = None  # None: the plane of most variance
    mesh: bool = False

    def shown(self, scene: Scene) -> NDArray[np.intp]:
        return scene.atlas.feature_numbers(self.features, MAX_FEATURES)

    def home(self, scene: Scene, width: int, height: int) -> Window:
        reach = _reach(self._background(scene))
        return Window.around((-reach, reach), (-reach, reach), width, height)

    def space(self, scene: Scene, window: Window) -> Shadow:
        return _shadow(scene, self.shown(scene), self._axes(scene))

    def draw(self, scene: Scene, window: Window) -> Picture:
        axes, shown = self._axes(scene), self.shown(scene)

        def aggregator(color: ColorColumn | None, selection: Selection) -> Aggregate:
            sample = _sample(scene, selection, color, TOUR_ROWS)
            x, y = (np.nan_to_num(sample.values[:, shown]) @ axes).T
            drawn = color and color._replace(values=sample.codes)
            return aggregate.of_points(x, y, window.finer(scene.detail), drawn)

        picture, _ = scene.shaded(aggregator, window, self, as_dots=True)
        if self.mesh:
            ends = (scene.atlas.prototypes[:, shown] @ axes)[scene.atlas.mesh.edges]
            picture = picture.adding(Line.strokes(ends, palettes.INK, 0.6, 0.3))
        note = _sample_note(scene, scene.selection, TOUR_ROWS)
        return replace(picture, note=note).adding(*self._compass(scene, window, axes))

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        sample = _sample(scene, scene.selection, scene.ink.color_column, TOUR_ROWS)
        places = np.nan_to_num(sample.values[:, self.shown(scene)]) @ self._axes(scene)
        gaps = np.hypot(*((places - (x, y)) / window.pixel).T)
        near = len(gaps) and gaps.min() <= CLICK_PIXELS
        return Row(int(sample.rows[gaps.argmin()])) if near else None

    def _background(self, scene: Scene) -> NDArray[Any]:
        return _sample(scene, Selection(), None, CURVE_ROWS).values[:, self.shown(scene)]

    def _axes(self, scene: Scene) -> NDArray[np.float64]:
        if len(self.shown(scene)) < 2:
            raise ArmillaryError("A tour needs two features or more.")
        return np.array(self.frame or principal_frame(self._background(scene), 2))

    def _compass(self, scene: Scene, window: Window, axes: NDArray[Any]) -> list[Line | Text]:
        """Where the features point, in a corner."""
        pixel, lengths = np.array(window.pixel), np.hypot(*axes.T)
        origin = np.array([window.x[0], window.y[0]]) + (100, 66) * pixel
        tips = axes * 50 / lengths.max()
        spokes = np.stack([0 * tips, tips], axis=1) * pixel + origin
        parts: list[Line | Text] = [Line.strokes(spokes, palettes.MUTED, 0.8)]
        taken: list[NDArray[Any]] = []
        for at in np.argsort(-lengths):
            place = tips[at] * (1 + 7 / max(np.hypot(*tips[at]), 1))
            clear = not any((abs(place - other) < (50, 12)).all() for other in taken)
            if clear and len(taken) < MAX_TOUR_LABELS and lengths[at] > lengths.max() / 2:
                name = scene.atlas.vectors.names[self.shown(scene)[at]]
                x, y = origin + place * pixel
                parts.append(Text(x, y, name, "left" if place[0] > 0 else "right"))
                taken.append(place)
        return parts


def touring(view: View, scene: Scene, tour: Tour, dimensions: int = 4) -> Iterator[View]:
    """The steps of a tour, without end. A grand tour of curves has `dimensions` axes."""
    if isinstance(view, Panels):
        return map(Panels, touring(view.curves, scene, tour, dimensions))  # type: ignore[arg-type]
    assert isinstance(view, Curves | TourFrame)
    still = (
        replace(view, frame=None)
        if isinstance(view, TourFrame)
        else replace(view, frame=None, order=None)
    )
    shown = still.shown(scene)
    if tour == "grand" or isinstance(still, TourFrame):
        n_axes = 2 if isinstance(still, TourFrame) else min(dimensions, len(shown))
        values = _sample(scene, Selection(), None, CURVE_ROWS).values[:, shown]
        frames = grand_tour(principal_frame(values, n_axes))
        return (replace(still, frame=tuple(map(tuple, frame.tolist()))) for frame in frames)
    if tour == "wegman":
        return (replace(still, order=order) for order in cycle(wegman_orders(len(shown))))
    rounds = map(all_orders, repeat(len(shown)))
    return (replace(still, order=order) for orders in rounds for order in orders)


def _reach(values: NDArray[Any]) -> float:
    widest = np.nan_to_num(values) @ principal_frame(values, 1)
    return 1.1 * float(np.quantile(abs(widest), 0.995)) or 1.0


def _span(corners: NDArray[Any], axis: int) -> Bounds:
    return float(corners[:, axis].min()), float(corners[:, axis].max())
