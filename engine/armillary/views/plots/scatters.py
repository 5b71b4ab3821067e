"""Views of a catalogue's own columns: scatter plots, histograms, and a matrix of both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any, Self, Unpack

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError
from armillary.features.options import listed
from armillary.stats.categories import MISSING
from armillary.views.data import spaces
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Classes, Predicate, Range, Selection
from armillary.views.data.spaces import BOUNDED, MAP_AXES, Bounds, Plane, Rotation, Shadow, Window
from armillary.views.plots.base import ViewOptions, documented, plot
from armillary.views.plots.menu import ColumnChoice, MenuEntry, NameList, Toggle
from armillary.views.render import aggregate, annotations, color_mapping, palettes
from armillary.views.render.picture import (
    Entry,
    Line,
    Picture,
    Text,
    number,
    rectangle,
    ticks_between,
)
from armillary.views.render.scene import Scene
from armillary.views.render.view import Cell, Clicked, Montage, PointView, View, brush_line

MAX_MATRIX_COLUMNS = 8
REST = "#e1e4e8"  # the histogram of all rows, behind that of the selected ones
OBLIQUE = spaces.facing(-60, 20)  # across the diagonal, along which correlated columns lie


@documented
def scatter(
    placed: Any,
    x: str,
    y: str,
    *,
    xlim: Bounds | None = None,
    ylim: Bounds | None = None,
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw one column or expression against another. Upper and lower limits are arrows.

    Parameters
    ----------
    x, y : str
        The column or expression on each axis.

    Examples
    --------
    {som}
    >>> plot = views.scatter(placed, "mag_B - mag_V", "redshift", color="class")
    """
    return plot(Scatter(x, y), placed, options, (520, 440), xlim, ylim)


@documented
def scatter_3d(
    placed: Any,
    x: str,
    y: str,
    z: str,
    *,
    facing: Bounds = (30, 20),
    **options: Unpack[ViewOptions],
) -> hv.Overlay:
    """Draw three columns or expressions in a box.

    Parameters
    ----------
    x, y, z : str
        The column or expression on each axis.
    facing : (float, float), default (30, 20)
        The azimuth and elevation from which the box is seen, in degrees.

    Examples
    --------
    {som}
    >>> plot = views.scatter_3d(placed, "mag_B", "mag_V", "mag_R")
    """
    return plot(Scatter3D(x, y, z, spaces.facing(*facing)), placed, options, (560, 540))


@documented
def histogram(
    placed: Any, x: str, *, log: bool = False, **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw the histogram of a column or expression, stacked by the classes of `color`.

    Parameters
    ----------
    x : str
        The column or expression.
    log : bool, default False
        Use a logarithmic scale for the counts.

    Examples
    --------
    {som}
    >>> plot = views.histogram(placed, "redshift", color="class")
    """
    return plot(Histogram(x, log), placed, options, (520, 320))


@documented
def scatter_matrix(
    placed: Any, columns: Sequence[str] = (), **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw every pair of some columns, with their histograms on the diagonal.

    Parameters
    ----------
    columns : list of str, optional
        From 2 to 8 columns or expressions. By default, the first four features.

    Examples
    --------
    {som}
    >>> plot = views.scatter_matrix(placed, ["mag_B", "mag_I", "redshift"])
    """
    atlas = Atlas.of(placed)
    return plot(
        Matrix(tuple(listed(columns) or atlas.measurements[:4])), atlas, options, (720, 700)
    )


@documented
def noise_against_signal(placed: Any, reference: str | None = None) -> hv.Overlay:
    """Draw the `noise` of each time course against its `signal`, as `periodicity` gives them.

    Parameters
    ----------
    reference : str, optional
        A column of labels, such as known cell-cycle phases. Rows with a label are coloured by it.
        By default, colour shows which rows count as periodic.

    Examples
    --------
    >>> import armillary as arm, numpy as np, pandas as pd
    >>> from armillary import views
    >>> values = np.random.default_rng(0).normal(size=(200, 13))
    >>> genes = pd.DataFrame(values, columns=[f"heat_{10 * step}" for step in range(13)])
    >>> scored = arm.periodicity(genes, series="heat_*", period=(45, 75))
    >>> plot = views.noise_against_signal(views.Atlas(scored, embedding=["signal", "noise"]))
    """
    atlas = Atlas.of(placed)
    if reference is None:
        return scatter(atlas, "signal", "noise", color="periodic")
    column = atlas.projection.catalogue_column(reference)
    labels = tuple(label for label in atlas.table.classes(column).labels if label != MISSING)
    marked = Selection().then("new", Classes(column, labels))
    return scatter(atlas, "signal", "noise", color=column, categorical=True, where=marked)


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    first_four = NameList("columns, split by ;", atlas.measurements[:4])
    yield MenuEntry("Scatter", Scatter, x=ColumnChoice("x"), y=ColumnChoice("y"))
    yield MenuEntry(
        "3-D scatter", Scatter3D, x=ColumnChoice("x"), y=ColumnChoice("y"), z=ColumnChoice("z")
    )
    yield MenuEntry("Histogram", Histogram, x=ColumnChoice(), log=Toggle())
    yield MenuEntry("Scatter matrix", Matrix, columns=first_four)


@dataclass(frozen=True)
class Scatter(PointView):
    """Two columns. A row with a limit is an arrow, which lassos and clicks find at its tail."""

    x: str
    y: str
    in_matrix: bool = False  # too small for arrows and a caption
    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        across, up = (axis_range(scene, name) for name in self._bounded(scene).columns)
        return Window(across, up, width, height)

    def space(self, scene: Scene, window: Window) -> Plane:
        return self._bounded(scene)

    def draw(self, scene: Scene, window: Window) -> Picture:
        columns, space = (self.x, self.y), self._bounded(scene)
        picture, in_view = scene.dots(Plane(columns), window)
        note = "" if self.in_matrix else scene.count_note(in_view, columns)
        axes = scene.table.label(self.x), scene.table.label(self.y)
        picture = replace(picture, axes=axes, note=note).adding(*scene.rings(space))
        if space.columns != columns:
            picture = annotations.with_arrows(picture, scene, columns, space)
        return _unless_empty(picture, scene, *space.columns)

    def _bounded(self, scene: Scene) -> Plane:
        x, y = (
            name if self.in_matrix or not scene.table.has_limits(name) else BOUNDED + name
            for name in (self.x, self.y)
        )
        return Plane((x, y))


@dataclass(frozen=True)
class Scatter3D(PointView):
    """Three columns in a box that can be turned. The axes of an embedding share one scale."""

    x: str
    y: str
    z: str
    rotation: Rotation = OBLIQUE

    def turned(self, right: float, up: float) -> Self:
        return replace(self, rotation=spaces.turned(self.rotation, right, up))

    def home(self, scene: Scene, width: int, height: int) -> Window:
        return Window.around((-1.7, 1.7), (-1.6, 1.6), width, height)

    def space(self, scene: Scene, window: Window) -> Shadow:
        bounds = self._box(scene)
        across, up = (np.array(self.rotation[:2]) / (np.ptp(bounds, axis=1) / 2)).tolist()
        centre = tuple(bounds.mean(axis=1).tolist())
        return Shadow((self.x, self.y, self.z), centre, (tuple(across), tuple(up)))

    def draw(self, scene: Scene, window: Window) -> Picture:
        corners = np.array(list(product((-1, 1), repeat=3)))
        edges = np.array(
            [pair for pair in combinations(corners, 2) if abs(np.subtract(*pair)).sum() == 2]
        )
        drawn = edges @ np.array(self.rotation[:2]).T
        names = dict(zip(MAP_AXES, scene.atlas.axis_names, strict=False))
        picture = scene.rows(self.space(scene, window), window)
        picture = picture.adding(Line.strokes(drawn, palettes.MUTED, 0.8, 0.5))
        for axis, (name, ends) in enumerate(
            zip((self.x, self.y, self.z), self._box(scene), strict=True)
        ):
            along = drawn[edges[:, 0, axis] != edges[:, 1, axis]]
            normal = (along[0, 1] - along[0, 0])[::-1] * (1, -1)
            outward = normal * -np.sign(normal @ (0.3, 1))  # downwards, or else to the left
            edge = along[np.argmax(along.mean(axis=1) @ outward)]
            label = names.get(name) or scene.table.label(name)
            picture = picture.adding(*_edge_labels(edge, label, ends, window))
        return _unless_empty(picture, scene, self.x, self.y, self.z)

    def _box(self, scene: Scene) -> NDArray[np.float64]:
        bounds = np.array([axis_range(scene, name) for name in (self.x, self.y, self.z)])
        if (self.x, self.y, self.z) != MAP_AXES:
            return bounds
        return bounds.mean(axis=1, keepdims=True) + np.ptp(bounds, axis=1).max() * np.array(
            [-0.5, 0.5]
        )


def _edge_labels(edge: NDArray[Any], label: str, ends: Any, window: Window) -> list[Text]:
    """The name and range of an axis, written along the outside of an edge of the box."""
    direction, middle = edge[1] - edge[0], edge.mean(axis=0)
    if np.hypot(*direction) < 0.5:
        return []
    normal = direction[::-1] * (1, -1) / np.hypot(*direction)
    away = np.copysign(11 * window.pixel[0], normal @ middle) * normal
    angle = (np.degrees(np.arctan2(*direction[::-1])) + 89) % 180 - 89
    words = [(0.5, label)]
    if np.hypot(*direction) / window.pixel[0] > 7 * len(label) + 90:
        words += [
            (share, number(end, np.ptp(ends))) for share, end in zip((0.1, 0.9), ends, strict=True)
        ]
    return [
        Text(x, y, word, "center", palettes.INK if word == label else palettes.MUTED, angle)
        for share, word in words
        for x, y in [edge[0] + share * direction + away]
    ]


@dataclass(frozen=True)
class Histogram(View):
    """A histogram with stacked classes. Unselected rows are grey, and scaled down to fit."""

    x: str
    log: bool = False
    in_matrix: bool = False
    has_axes = True
    zooms = False

    def home(self, scene: Scene, width: int, height: int) -> Window:
        ends, _ = self._bins(scene)
        tallest = self._heights(self._counts(scene, scene.selection).sum(axis=0)).max()
        return Window(ends, (0, 1.06 * max(float(tallest), 1)), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        fine, counts = window.finer(scene.detail), self._counts(scene, scene.selection)
        classes = scene.coloring if isinstance(scene.coloring, color_mapping.ByClass) else None
        colors = classes.colors if classes else [palettes.BLUE]
        tops = self._heights(counts.cumsum(axis=0))
        note = "" if self.in_matrix else scene.count_note(int(counts.sum()), [self.x])
        greys = []
        if scene.selection:
            rest = self._heights(self._counts(scene, Selection()).sum(axis=0))
            shrink = window.y[1] / 1.06 / max(rest.max(), 1)
            tops = np.vstack([tops, np.maximum(rest * shrink, tops[-1])])
            colors = [*colors, REST]
            scaled = ", scaled down" if self.in_matrix else f", scaled by {shrink:.2g}"
            greys = [Entry("all rows" + scaled * bool(shrink < 1), REST)]
        shades = palettes.opaque(colors)
        levels = fine.centres()[1][:, 0]
        stacks = np.column_stack([np.searchsorted(column, levels) for column in tops.T])
        bins = np.arange(fine.width) * counts.shape[1] // fine.width
        picture = Picture(
            window,
            np.insert(shades, len(shades), 0, axis=0)[stacks[:, bins]],
            axes=(scene.table.label(self.x), "log₁₀ (1 + rows)" if self.log else "rows"),
            keys=(classes.legend,) if classes else (),
            note=note,
        )
        return _unless_empty(picture.explaining(*greys), scene, self.x)

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate:
        return Range.rounded(
            self.x, (corners[:, 0].min(), corners[:, 0].max()), window.pixel[0] / 2
        )

    def brush(self, scene: Scene, window: Window, predicate: Predicate) -> list[Line]:
        if not (isinstance(predicate, Range) and predicate.column == self.x):
            return []
        return [brush_line(rectangle((predicate.low, predicate.high), window.y)[:-1])]

    def _heights(self, counts: NDArray[Any]) -> NDArray[Any]:
        return np.log10(1 + counts) if self.log else counts.astype(np.float64)

    def _bins(self, scene: Scene) -> tuple[Bounds, int]:
        summary = scene.table.summary(self.x)
        low, high = summary.bounds()
        count = int(np.clip(3 * summary.count ** (1 / 3), 10, 120))
        if summary.count and not (summary.sample % 1).any():
            # Each bin must hold as many whole numbers as the next.
            low, step = np.floor(low) - 0.5, np.ceil((high - low + 1) / count)
            count = int(np.ceil((high - low) / step))
            high = low + count * step
        return (float(low), float(high)), count

    def _counts(self, scene: Scene, selection: Selection) -> NDArray[Any]:
        classes = scene.color if isinstance(scene.coloring, color_mapping.ByClass) else None

        def count() -> NDArray[Any]:
            mask = selection.mask(scene.table)
            return aggregate.histogram(scene.table, self.x, *self._bins(scene), mask, classes)

        return scene.table.fact(("histogram", self.x, selection, classes), count)


@dataclass(frozen=True)
class Matrix(Montage):
    """Every pair of some columns, with histograms on the diagonal. A click enlarges a cell."""

    columns: tuple[str, ...]

    def cells(self, scene: Scene, window: Window) -> list[Cell]:
        names, count = self.columns, len(self.columns)
        if not 2 <= count <= MAX_MATRIX_COLUMNS:
            raise ArmillaryError(f"Choose 2 to {MAX_MATRIX_COLUMNS} columns, not {count}.")
        left, bottom, gap = 58, 38, 5
        across, up = (window.width - left) // count, (window.height - bottom) // count
        return [
            Cell(
                Histogram(x, in_matrix=True) if row == column else Scatter(x, names[row], True),
                *(left + column * across, bottom + (count - 1 - row) * up),
                *(max(across - gap, 1), max(up - gap, 1)),
            )
            for column, x in enumerate(names)
            for row in range(column, count)
        ]

    def draw(self, scene: Scene, window: Window) -> Picture:
        cells = self.cells(scene, window)
        picture = super().draw(scene, window)
        for cell in cells:
            inner = cell.window(scene)
            frame = cell.outward(inner, rectangle(inner.x, inner.y))
            picture = picture.adding(Line(frame, width=0.8))
            if cell.bottom == cells[-1].bottom:
                picture = picture.adding(*_axis(cell, inner, 0, scene))
            if cell.left == cells[0].left and cell is not cells[0]:
                picture = picture.adding(*_axis(cell, inner, 1, scene))
        keys = cells[1].draw(scene).keys
        # Each cell has its own scale of density, so none is shown.
        keys = tuple(key for key in keys if scene.color or not key.title)
        lacks = any(scene.table.summary(name).count < scene.table.n_rows for name in self.columns)
        note = "each cell leaves out the rows with a limit or no value in its columns" * lacks
        return replace(picture, keys=keys, note=note)

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        cell = self.cell_at(scene, window, x, y)
        return replace(cell.view, in_matrix=False) if cell else None  # type: ignore[type-var]


def _axis(cell: Cell, inner: Window, axis: int, scene: Scene) -> list[Text]:
    """Tick labels and a name, below (axis 0) or to the left (axis 1) of a cell of the matrix."""
    low, high = (inner.x, inner.y)[axis]
    length = (cell.width, cell.height)[axis]
    ticks = ticks_between(low, high, max(length // (40, 30)[axis], 2))
    shares = [((tick - low) / (high - low), word) for tick, word in ticks.items()]
    marks = [(share * length, word) for share, word in shares if 0.06 < share < 0.94]
    name = scene.table.label(getattr(cell.view, "xy"[axis]))
    if axis:
        return [
            *(Text(cell.left - 4, cell.bottom + at, w, "right", palettes.MUTED) for at, w in marks),
            Text(8, cell.bottom + length / 2, name, angle=90),
        ]
    return [
        *(Text(cell.left + at, cell.bottom - 10, w, color=palettes.MUTED) for at, w in marks),
        Text(cell.left + length / 2, 10, name),
    ]


def axis_range(scene: Scene, *names: str) -> Bounds:
    """A range that holds all these columns, without their far outliers, and with a margin."""
    ends = [scene.table.summary(name).bounds() for name in names]
    low, high = float(np.min(ends)), float(np.max(ends))
    return low - (high - low) / 40, high + (high - low) / 40


def _unless_empty(picture: Picture, scene: Scene, *names: str) -> Picture:
    empty = [name for name in names if not scene.table.summary(name).count]
    return picture.saying(f"{empty[0].removeprefix(BOUNDED)} has no values") if empty else picture
