"""Views of all features at once: parallel coordinates and Andrews curves.

They draw one sample of all rows and another of the selection. A lasso still selects from all rows.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.definition import Feature
from armillary.features.options import Names, listed
from armillary.views.data.atlas import MAX_FEATURES, Atlas
from armillary.views.data.selection import Classes, InClass, Outline, Predicate, Range, Selection
from armillary.views.data.spaces import FEATURE, Bounds, Plane, Shadow, Vector, Window
from armillary.views.plots.base import ViewOptions, documented, feature_labels, features_note, plot
from armillary.views.plots.menu import MenuEntry, NameList, Select, Toggle
from armillary.views.render import aggregate, color_mapping, palettes
from armillary.views.render.aggregate import Aggregate, ColorColumn
from armillary.views.render.picture import Line, Picture, Text, number, rectangle
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Margins, Montage, View, brush_line, grid

CURVE_ROWS = 5_000
MAX_PANELS = 12
BRUSH_STEP = 0.002  # of an axis: the ends of a brush are rounded within this

Frame = tuple[Vector, ...]  # (feature, axis)

_TOURS = {
    "Wegman's orders": ("wegman", 0),
    "all orders": ("all", 0),
    **{f"grand tour, {count}-D": ("grand", count) for count in (3, 4, 5, 6, 8, 12)},
}


@documented
def parallel_coordinates(
    placed: Any, features: Names = None, *, per_class: bool = False, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw a sample of the rows as lines across one axis for each feature (Inselberg 1985).

    Examples
    --------
    {som}
    >>> plot = views.parallel_coordinates(placed, "mag_*")
    """
    view = curves_of(Parallel, features, per_class)
    return plot(view, placed, options, (900, 600 if per_class else 400))


@documented
def andrews_curves(
    placed: Any, features: Names = None, *, per_class: bool = False, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw a sample of the rows as Fourier series of their scaled features (Andrews 1972).

    Examples
    --------
    {som}
    >>> plot = views.andrews_curves(placed, "mag_*")
    """
    view = curves_of(Andrews, features, per_class)
    return plot(view, placed, options, (900, 600) if per_class else (760, 380))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    for name, kind in ("Parallel coordinates", Parallel), ("Andrews curves", Andrews):
        view = partial(curves_of, kind)
        yield MenuEntry(name, view, features=NameList(), per_class=Toggle(), tour=Select(_TOURS))


def curves_of(kind: "type[Curves]", features: Names, per_class: bool) -> View:
    view = kind(tuple(listed(features)))
    return Panels(view) if per_class else view


def sample_of(scene: Scene, selection: Selection, color: ColorColumn | None, size: int) -> Any:
    """A cached random sample of the selected rows, with their scaled features and colours."""

    def draw() -> Any:
        mask = selection.mask(scene.table)
        return scene.atlas.vectors.sample(mask, color and color.values, size)

    return scene.cached(
        ("sample", selection, color and (scene.color, scene.categorical), size), draw
    )


def sample_note(scene: Scene, selection: Selection, size: int) -> str:
    drawn = len(sample_of(scene, selection, scene.coloring.color_column, size).rows)
    count = selection.count(scene.table)
    rows = f"{count:,} {'selected ' * bool(scene.selection)}rows"
    if drawn < count:
        return f"a sample of {drawn:,} of {rows}"
    return rows + ", over a sample of the rest" * (bool(selection) and scene.table.n_rows > size)


def shadow_of(scene: Scene, features: NDArray[Any], axes: NDArray[Any]) -> Shadow:
    """The space that projects every row as `scaled values @ axes` projects the sample."""
    vectors = scene.atlas.vectors
    across, up = (axes.T / vectors.scaling.scale[features]).tolist()
    names = tuple(FEATURE + vectors.names[feature] for feature in features)
    centre = tuple(vectors.scaling.center[features].tolist())
    return Shadow(names, centre, (tuple(across), tuple(up)), fills_gaps=True)


@dataclass(frozen=True)
class Curves(View):
    """Rows as curves over their `features`, or over the axes of a grand tour's `frame`."""

    features: tuple[str, ...] = ()
    order: tuple[int, ...] | None = None
    frame: Frame | None = None
    only: str | None = None  # a class of the colour column, in a panel of its own

    @abstractmethod
    def _curves(self, scene: Scene, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The x positions along the curves, and their heights (row, position)."""

    @abstractmethod
    def _crossing(self, scene: Scene, corners: NDArray[Any]) -> Outline | Range:
        """The rows, of any class, whose curves pass through a lasso."""

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate:
        crossing = self._crossing(scene, corners)
        if self.only is None or scene.color is None:
            return crossing
        return InClass(Classes(scene.color, (self.only,)), crossing)

    def draw(self, scene: Scene, window: Window) -> Picture:
        def aggregator(color: ColorColumn | None, selection: Selection) -> Aggregate:
            sample = sample_of(scene, self._within(scene, selection), color, CURVE_ROWS)
            xs, heights = self._curves(scene, self._values(scene, sample))
            drawn = color and color._replace(values=sample.codes)
            return aggregate.of_lines(xs, heights, window.finer(scene.detail), drawn)

        picture, _ = scene.shaded(aggregator, window, (self, scene.color), as_dots=False)
        picture = picture.noting(
            sample_note(scene, self._within(scene, scene.selection), CURVE_ROWS),
            features_note(scene, len(self.shown(scene)), self.features),
            "limits lie at their bounds" * scene.atlas.vectors.features.has_limits,
        )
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
        sample = sample or sample_of(scene, Selection(), None, CURVE_ROWS)
        values = sample.values[:, self.shown(scene)]
        return values if self.frame is None else np.nan_to_num(values) @ np.array(self.frame)

    def _reach(self, scene: Scene) -> float:
        """A limit for the axes that suits every frame of a tour."""
        return reach_of(replace(self, frame=None)._values(scene))

    def _band(self, scene: Scene, weights: NDArray[Any], low: float, high: float) -> Outline:
        """The rows for which a weighted sum of the curve's terms lies in a range."""
        weights = weights if self.frame is None else np.array(self.frame) @ weights
        space = shadow_of(scene, self.shown(scene), np.column_stack([0 * weights, weights]))
        return Outline(space, ((-1, low), (1, low), (1, high), (-1, high)))


@dataclass(frozen=True)
class Parallel(Curves):
    """Parallel coordinates. A box across an axis selects the measured values in that range."""

    def home(self, scene: Scene, width: int, height: int) -> Window:
        count, top = self._values(scene).shape[1], 18 if self.only is None else 22
        bottom = 30 if 75 * count < width or self.frame else 68
        return Margins(44, bottom, 32, top).around((0, max(count - 1, 1)), (0, 1), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture, (low, _) = super().draw(scene, window), self._ends(scene)
        assert picture.image is not None
        heights = window.finer(scene.detail).centres()[1][:, 0]
        picture.image[(heights < 0) | (heights > 1)] = 0
        places, up = range(len(low)), window.pixel[1]
        axes = Line.strokes([[(at, 0), (at, 1)] for at in places], palettes.INK, 0.7, 0.55)
        if self.frame:
            return picture.adding(axes, *feature_labels([f"{at + 1}" for at in places], 0, window))
        vectors, shown = scene.atlas.vectors, self.shown(scene)
        labels = vectors.features.labels
        names = [_axis_name(labels[at], vectors.features.items[at]) for at in shown]
        if self.only is not None or 1 / window.pixel[0] < 36:
            return picture.adding(axes, *feature_labels(names, 0, window))
        ends = self._in_units(scene, [0, 1])
        is_plain = [name == labels[at] for name, at in zip(names, shown, strict=True)]
        spans = (ends[1] - ends[0]) * is_plain  # a logarithmic axis needs figures, not decimals
        numbers = [
            Text(at, height, number(end, spans[at]), color=palettes.MUTED)
            for height, row in zip((-8 * up, 1 + 8 * up), ends, strict=True)
            for at, end in enumerate(row)
        ]
        return picture.adding(axes, *numbers, *feature_labels(names, -11 * up, window))

    def brush(self, scene: Scene, window: Window, predicate: Predicate) -> list[Line]:
        names = [scene.atlas.vectors.names[feature] for feature in self.shown(scene)]
        if self.frame or not (isinstance(predicate, Range) and predicate.column in names):
            return []
        axis, heights = names.index(predicate.column), np.linspace(0, 1, 101)
        values = self._in_units(scene, heights)[:, axis]
        low, high = np.interp([predicate.low, predicate.high], values, heights)
        reach = 6 * window.pixel[0]
        return [brush_line(rectangle((axis - reach, axis + reach), (low, high))[:-1])]

    def _crossing(self, scene: Scene, corners: NDArray[Any]) -> Outline | Range:
        (low, high), heights = self._ends(scene), np.array(_span(corners, 1))
        axis = int(np.clip(round(sum(_span(corners, 0)) / 2), 0, len(low) - 1))
        ends = low[axis] + heights * (high[axis] - low[axis])
        if self.frame:
            return self._band(scene, np.eye(len(low))[axis], *ends)
        vectors, feature = scene.atlas.vectors, self.shown(scene)[axis]
        if vectors.is_expression(feature):
            ends, beside = (
                self._in_units(scene, heights + step)[:, axis] for step in (0, BRUSH_STEP)
            )
            return Range.rounded(vectors.names[feature], ends, beside - ends)
        # No condition on this catalogue's columns says the same, so none is shown.
        a, b = (ends * vectors.scaling.scale[feature] + vectors.scaling.center[feature]).tolist()
        name = FEATURE + vectors.names[feature]
        return Outline(Plane((name, name)), ((a, a), (b, a), (b, b), (a, b)))

    def _in_units(self, scene: Scene, heights: Any) -> NDArray[np.float64]:
        """The catalogue's values (height, axis) at some heights on the axes."""
        (low, high), shown = self._ends(scene), self.shown(scene)
        scaled = np.zeros((len(heights), len(scene.atlas.vectors.names)))
        scaled[:, shown] = low + np.outer(heights, high - low)
        return scene.atlas.vectors.in_units(scaled, 0)[:, shown]

    def _curves(self, scene: Scene, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        low, high = self._ends(scene)
        return np.arange(values.shape[1]), (values - low) / (high - low)

    def _ends(self, scene: Scene) -> NDArray[Any]:
        if self.frame:
            return np.outer([-1, 1], np.full(len(self.frame[0]), self._reach(scene)))
        return usual_ranges(self._values(scene))


@dataclass(frozen=True)
class Andrews(Curves):
    """Andrews curves. A box selects the curves that pass through it at its middle angle."""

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
        weights = andrews(terms, np.array([sum(_span(corners, 0)) / 2]))[:, 0]
        return self._band(scene, weights, *_span(corners, 1))

    def _curves(self, scene: Scene, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        angles = andrews_angles(values.shape[1])
        return angles, andrews(values, angles)


@dataclass(frozen=True)
class Panels(Montage):
    """The same curves, with a panel for each of the largest classes."""

    curves: Curves

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        if not isinstance(scene.coloring, color_mapping.ByClass):
            raise ArmillaryError("A panel per class needs classes. Colour by a column of them.")
        entries = scene.coloring.legend.entries
        largest = sorted(entries, key=lambda entry: -(entry.rows or 0))[:MAX_PANELS]
        views: list[View] = [replace(self.curves, only=e.label) for e in entries if e in largest]
        return [replace(cell, width=max(cell.width - 8, 1)) for cell in grid(views, window, 2)]

    def draw(self, scene: Scene, window: Window) -> Picture:
        picture, shown = super().draw(scene, window), len(self.cells(scene, window))
        total = len(scene.table.classes(str(scene.color)).labels)
        notes = [f"the {shown} largest of {total:,} classes"] * (shown < total)
        sampled = scene.n_selected > CURVE_ROWS or scene.atlas.vectors.stride > 1
        notes += [f"a sample of up to {CURVE_ROWS:,} rows of each class"] * sampled
        notes += [features_note(scene, len(self.curves.shown(scene)), self.curves.features)]
        return replace(picture, keys=tuple(key for key in picture.keys if not key.title)).noting(
            *notes
        )


def reach_of(values: NDArray[Any]) -> float:
    """A distance from the origin that contains nearly all rows in any projection."""
    widest = np.nan_to_num(values) @ principal_frame(values, 1)
    return 1.1 * float(np.quantile(abs(widest), 0.995)) or 1.0


def _axis_name(label: str, feature: Feature) -> str:
    is_plain = feature.transform in ("", "none")
    return label if is_plain else f"{label} ({feature.transform})"


def _span(corners: NDArray[Any], axis: int) -> Bounds:
    return float(corners[:, axis].min()), float(corners[:, axis].max())


def andrews_angles(n_features: int) -> NDArray[np.float64]:
    """Enough points on [−π, π] for the fastest term to look smooth."""
    return np.linspace(-np.pi, np.pi, min(max(6 * n_features, 64), 256) + 1)


def andrews(values: NDArray[Any], angles: NDArray[Any]) -> NDArray[Any]:
    """t₁/√2 + t₂ sin θ + t₃ cos θ + t₄ sin 2θ + …, (row, angle). A missing term is left out."""
    term = np.arange(values.shape[1])[:, None]
    phase = (term + 1) // 2 * angles
    table = np.where(term % 2, np.sin(phase), np.cos(phase))
    table[0] = np.sqrt(0.5)
    return np.nan_to_num(values) @ table


def usual_ranges(values: NDArray[Any]) -> NDArray[np.float64]:
    """The ends (2, feature) of each axis. They leave out far outliers, and are never equal."""
    filled = np.where(np.isnan(values).all(axis=0), 0, values).astype(np.float64)
    low, high = np.nanquantile(filled, [0.001, 0.999] if len(values) > 1000 else [0, 1], axis=0)
    return np.array([low, high]) + np.outer([-0.5, 0.5], low == high)


def principal_frame(values: NDArray[np.floating], n_axes: int) -> NDArray[np.float64]:
    """The directions of most variance in centred values (row, feature), where a tour starts."""
    filled = np.nan_to_num(values).astype(np.float64)
    # Clip outliers, which would otherwise decide the directions.
    filled = np.clip(filled, *np.quantile(filled, [0.01, 0.99], axis=0))
    return np.linalg.eigh(filled.T @ filled).eigenvectors[:, ::-1][:, :n_axes]
