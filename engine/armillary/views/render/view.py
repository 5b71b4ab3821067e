"""The base classes of views, which draw a scene and interpret clicks and lassos."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from armillary.views.data.selection import InClass, Node, Outline, Predicate
from armillary.views.data.spaces import Bounds, Shadow, Space, Window
from armillary.views.data.table import tiles
from armillary.views.render import palettes
from armillary.views.render.picture import Line, Marks, Picture, Text
from armillary.views.render.scene import Scene

OUTLINE_POINTS = 600  # along an outline that is drawn in another projection
CLICK_PIXELS = 12  # how far from a row a click may land


class Row(NamedTuple):
    """A row that was clicked, by its position in the catalogue."""

    number: int


Clicked: TypeAlias = "Row | Node | View | None"


class View(ABC):
    """An immutable description of a plot. Turning it or stepping a tour gives a new view."""

    has_axes: ClassVar[bool] = False
    zooms: ClassVar[bool] = True

    @abstractmethod
    def home(self, scene: Scene, width: int, height: int) -> Window:
        """The window that shows everything, before any zoom."""

    @abstractmethod
    def draw(self, scene: Scene, window: Window) -> Picture: ...

    def for_paper(self, scene: Scene, window: Window, title: str) -> Picture:
        """The picture with a title, which may be empty, in place of its status line."""
        return replace(self.draw(scene, window), note="", title=title)

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate | None:
        """The rows that a lasso or box (corner, 2) selects, or None if it selects nothing."""
        return None

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        """The row, node or other view under a click, if there is one."""
        return None

    def readings(self, scene: Scene, window: Window, x: float, y: float) -> dict[str, Any]:
        """What a place, or its colour or size, stands for: numbers or text, by name."""
        return {}

    def brush(self, scene: Scene, window: Window, predicate: Predicate) -> list[Line]:
        """The lasso or box that gave a step of the selection, if this view can show it."""
        return []


class PointView(View):
    """A view that draws each row as a point."""

    @abstractmethod
    def space(self, scene: Scene, window: Window) -> Space: ...

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate | None:
        return Outline(self.space(scene, window), tuple((x, y) for x, y in corners.tolist()))

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        space = self.space(scene, window)
        columns = scene.table.several(space.columns)
        found = scene.table.reduce(_near_click, columns, space, (x, y), window.pixel)
        return Row(min(found)[1]) if found else None

    def brush(self, scene: Scene, window: Window, predicate: Predicate) -> list[Line]:
        if not isinstance(predicate, Outline):
            return []
        space, drawn_on, corners = self.space(scene, window), predicate.space, predicate.corners
        if drawn_on == space:
            return [brush_line(corners)]
        if isinstance(drawn_on, Shadow) or drawn_on.columns != space.columns:
            return []
        # The map has been turned or panned since, or is drawn in another projection.
        closed, shares = np.array([*corners, corners[0]]), np.linspace(0, 1, OUTLINE_POINTS)
        x, y = (np.interp(shares, np.linspace(0, 1, len(closed)), axis) for axis in closed.T)
        points = np.column_stack(space.project(*drawn_on.unproject(x, y).T))
        longest = np.hypot(np.diff(x), np.diff(y)).max()
        points[1:][np.hypot(*np.diff(points, axis=0).T) > 10 * longest] = np.nan  # at a seam
        return [brush_line(corners)._replace(points=points)]


def brush_line(corners: Any) -> Line:
    """The closed outline of a lasso or a box."""
    return Line(np.array([*corners, corners[0]], np.float64), palettes.INK, 1.2, 0.8)


def _near_click(
    space: Space, click: Bounds, pixel: Bounds, first_row: int, *columns: NDArray[Any]
) -> list[tuple[float, int]]:
    """The squared distance and the number of the nearest row in each tile that has one in reach."""
    found = []
    for tile in tiles(len(columns[0])):
        x, y = space.project(*(column[tile] for column in columns))
        squares = ((x - click[0]) / pixel[0]) ** 2 + ((y - click[1]) / pixel[1]) ** 2
        near = np.flatnonzero(squares <= CLICK_PIXELS**2)
        if len(near):
            best = near[squares[near].argmin()]
            found.append((float(squares[best]), int(first_row + tile.start + best)))
    return found


@dataclass(frozen=True)
class Cell:
    """The position of a view within a montage, in pixels from the lower left."""

    view: View
    left: int
    bottom: int
    width: int
    height: int

    def window(self, scene: Scene) -> Window:
        return self.view.home(scene, self.width, self.height)

    def draw(self, scene: Scene) -> Picture:
        return self.view.draw(scene, self.window(scene))

    def holds(self, x: float, y: float) -> bool:
        return 0 <= x - self.left < self.width and 0 <= y - self.bottom < self.height

    def inward(self, window: Window, points: Any) -> NDArray[Any]:
        """Convert points from the montage's pixels to the coordinates of this cell's window."""
        corner = (self.left, self.bottom)
        return (np.asarray(points) - corner) * window.pixel + (window.x[0], window.y[0])

    def outward(self, window: Window, points: Any) -> NDArray[Any]:
        """Convert points from the coordinates of this cell's window to the montage's pixels."""
        corner = (self.left, self.bottom)
        return (np.asarray(points) - (window.x[0], window.y[0])) / window.pixel + corner


class Montage(View):
    """Several views side by side. Lassos and clicks go to the one that they land in."""

    zooms = False

    @abstractmethod
    def cells(self, scene: Scene, window: Window) -> list[Cell]: ...

    def home(self, scene: Scene, width: int, height: int) -> Window:
        return Window((0, width), (0, height), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        size = scene.detail
        whole = Picture(window, np.zeros((window.height * size, window.width * size, 4), np.uint8))
        cells = self.cells(scene, window)
        parts = [cell.draw(scene) for cell in cells]
        for cell, part in zip(cells, parts, strict=True):
            if part.image is not None and whole.image is not None:
                corner = whole.image[cell.bottom * size :, cell.left * size :]
                corner[: cell.height * size, : cell.width * size] = part.image
            whole = replace(whole, keys=part.keys or whole.keys).adding(*_moved(part, cell))
        return whole

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate | None:
        if cell := self.cell_at(scene, window, *corners.mean(axis=0)):
            inner = cell.window(scene)
            return cell.view.select(scene, inner, cell.inward(inner, corners))
        return None

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        if cell := self.cell_at(scene, window, x, y):
            inner = cell.window(scene)
            return cell.view.click(scene, inner, *cell.inward(inner, (x, y)))
        return None

    def readings(self, scene: Scene, window: Window, x: float, y: float) -> dict[str, Any]:
        if cell := self.cell_at(scene, window, x, y):
            inner = cell.window(scene)
            return cell.view.readings(scene, inner, *cell.inward(inner, (x, y)))
        return {}

    def brush(self, scene: Scene, window: Window, predicate: Predicate) -> list[Line]:
        lines = []
        for cell in () if isinstance(predicate, InClass) else self.cells(scene, window):
            inner = cell.window(scene)
            for line in cell.view.brush(scene, inner, predicate):
                inside = np.clip(line.points, *np.transpose([inner.x, inner.y]))
                lines.append(line._replace(points=cell.outward(inner, inside)))
        return lines

    def cell_at(self, scene: Scene, window: Window, x: float, y: float) -> Cell | None:
        return next((cell for cell in self.cells(scene, window) if cell.holds(x, y)), None)


def grid(views: list[View], window: Window, aspect: float, labels: int = 0) -> list[Cell]:
    """Arrange views in equal cells, in reading order.

    `aspect` is the ratio of width to height that each view wants, and `labels` the further height
    in pixels that its text needs.
    """

    def size(columns: int) -> float:
        return min(
            window.width / columns / aspect, window.height / -(-len(views) // columns) - labels
        )

    columns = max(range(1, len(views) + 1), key=size)
    width, height = window.width // columns, window.height // -(-len(views) // columns)
    return [
        Cell(
            view, at % columns * width, window.height - (at // columns + 1) * height, width, height
        )
        for at, view in enumerate(views)
    ]


class Margins(NamedTuple):
    """The pixels around a plot that are kept for its labels."""

    left: int
    bottom: int
    right: int
    top: int

    def inside(self, width: int, height: int) -> tuple[int, int]:
        return max(width - self.left - self.right, 1), max(height - self.bottom - self.top, 1)

    def around(self, x: Bounds, y: Bounds, width: int, height: int) -> Window:
        """The window of this size in which two ranges fill the space inside the margins."""
        across, up = Window(x, y, *self.inside(width, height)).pixel
        left, low = x[0] - self.left * across, y[0] - self.bottom * up
        return Window((left, left + width * across), (low, low + height * up), width, height)


def _moved(part: Picture, cell: Cell) -> list[Line | Marks | Text]:
    drawn: list[Line | Marks] = [*part.lines, *part.marks]
    places = [cell.outward(part.window, (text.x, text.y)) for text in part.texts]
    return [
        *(item._replace(points=cell.outward(part.window, item.points)) for item in drawn),
        *(text._replace(x=x, y=y) for text, (x, y) in zip(part.texts, places, strict=True)),
    ]
