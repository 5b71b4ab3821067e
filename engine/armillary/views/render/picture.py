"""What a view draws, as plain data: an image, with lines, marks and text over it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.views.data.spaces import Window
from armillary.views.render import palettes


class Line(NamedTuple):
    """A line through points, in data coordinates."""

    points: NDArray[Any]  # (point, 2); NaN breaks the line
    color: str = palettes.RULE
    width: float = 1
    alpha: float = 1

    @classmethod
    def strokes(cls, strokes: Any, *style: Any) -> Self:
        """Join separate strokes (stroke, point, 2) into one line with breaks."""
        strokes = np.asarray(strokes, np.float64)
        lifts = np.full((len(strokes), 1, 2), np.nan)
        return cls(np.concatenate([strokes, lifts], axis=1).reshape(-1, 2), *style)


class Marks(NamedTuple):
    """Circular markers at points. Their size is in pixels."""

    points: NDArray[Any]  # (point, 2)
    color: str = palettes.INK
    size: float = 4
    hollow: bool = False


class Text(NamedTuple):
    """A label at a point. Its angle is in degrees."""

    x: float
    y: float
    text: str
    align: Literal["left", "center", "right"] = "center"
    color: str = palettes.INK
    angle: float = 0


class Entry(NamedTuple):
    """One colour of a legend, with its number of rows if that is known."""

    label: str
    color: str
    rows: int | None = None


class Legend(NamedTuple):
    title: str
    entries: tuple[Entry, ...]


class Scale(NamedTuple):
    """A colour bar."""

    title: str
    low: float
    high: float
    palette: tuple[str, ...]
    log: bool = False


@dataclass(frozen=True)
class Picture:
    """Everything that one view draws, independent of Bokeh and Matplotlib."""

    window: Window
    image: NDArray[np.uint8] | None = None  # (line, column, RGBA) over the window, bottom up
    lines: tuple[Line, ...] = ()
    marks: tuple[Marks, ...] = ()
    texts: tuple[Text, ...] = ()
    axes: tuple[str, str] | None = None  # the labels of the x and y axes, if they are drawn
    keys: tuple[Legend | Scale, ...] = ()
    note: str = ""

    def adding(self, *parts: Line | Marks | Text) -> Self:
        return replace(
            self,
            lines=(*self.lines, *(part for part in parts if isinstance(part, Line))),
            marks=(*self.marks, *(part for part in parts if isinstance(part, Marks))),
            texts=(*self.texts, *(part for part in parts if isinstance(part, Text))),
        )

    def saying(self, message: str) -> Self:
        """The picture with a message across its middle."""
        x, y = sum(self.window.x) / 2, sum(self.window.y) / 2
        return self.adding(Text(x, y, message, color=palettes.MUTED))


def number(value: float, span: float = 0) -> str:
    """Format a number for a label, with three figures or enough to resolve a range of `span`."""
    if 1e-3 < span < 1e7:
        decimals = max(1 - int(np.floor(np.log10(span))), 0)
        return f"{round(value, decimals) + 0:,.{decimals}f}".replace("-", "−")
    plain = f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0:.3g}"
    return plain.replace("-", "−")
