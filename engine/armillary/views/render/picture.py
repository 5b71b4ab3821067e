"""What a view draws, as plain data: an image, with lines, marks and text over it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import NDArray

from armillary.views.data.spaces import Bounds, Window
from armillary.views.render import palettes

Ticks = dict[float, str]  # labels, by their positions along an axis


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
    boxed: bool = False  # on a white patch, to be legible over rows


class Entry(NamedTuple):
    """One colour of a legend, with its number of rows if that is known."""

    label: str
    color: str
    rows: int | None = None
    marker: str = ""  # a character to print in place of a swatch


class Legend(NamedTuple):
    """A list of colours. The one without a title explains the greys and the symbols."""

    title: str
    entries: tuple[Entry, ...]


class Scale(NamedTuple):
    """A colour bar."""

    title: str
    low: float
    high: float
    palette: tuple[str, ...]
    log: bool = False
    clipped: tuple[bool, bool] = (False, False)  # whether values lie beyond the low and high end

    def over(self, values: Any) -> "Scale":
        """The same scale, marked at each end that some of these values lie beyond."""
        values = np.asarray(values)
        return self._replace(
            clipped=(bool((values < self.low).any()), bool((values > self.high).any()))
        )

    @property
    def round_values(self) -> Ticks:
        """A few round values along the bar, with their labels."""
        if self.log:
            subs = (1,) if self.high > 200 * self.low else (1, 2, 5)
            values = np.array(LogLocator(subs=subs, numticks=9).tick_values(self.low, self.high))
            values = values[(values >= self.low) & (values <= self.high)]
            if len(values) > 1:
                return {value: number(value) for value in values[:: -(-len(values) // 4)]}
        return ticks_between(self.low, self.high, 5)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The labels of `round_values`, each after its position from 0 to 1."""
        warp: Any = np.log if self.log else float
        low, length = warp(self.low), warp(self.high) - warp(self.low)
        return [((warp(value) - low) / length, text) for value, text in self.round_values.items()]


@dataclass(frozen=True)
class Picture:
    """Everything that one view draws, independent of Bokeh and Matplotlib."""

    window: Window
    image: NDArray[np.uint8] | None = None  # (line, column, RGBA) over the window, bottom up
    lines: tuple[Line, ...] = ()
    marks: tuple[Marks, ...] = ()
    texts: tuple[Text, ...] = ()
    axes: tuple[str, str] | None = None  # the labels of the x and y axes, if they are drawn
    ticks: tuple[Ticks, Ticks] | None = None  # if the axes do not show the window's own numbers
    keys: tuple[Legend | Scale, ...] = ()
    note: str = ""  # the status line
    title: str = ""  # takes its place in a figure for a paper

    def adding(self, *parts: Line | Marks | Text) -> Self:
        return replace(
            self,
            lines=(*self.lines, *(part for part in parts if isinstance(part, Line))),
            marks=(*self.marks, *(part for part in parts if isinstance(part, Marks))),
            texts=(*self.texts, *(part for part in parts if isinstance(part, Text))),
        )

    def explaining(self, *entries: Entry) -> Self:
        """The picture with more entries in its legend of greys and symbols."""
        known = [key for key in self.keys if isinstance(key, Legend) and not key.title]
        merged = tuple(dict.fromkeys([*(one for key in known for one in key.entries), *entries]))
        others = tuple(key for key in self.keys if key not in known)
        return replace(self, keys=(*others, Legend("", merged))) if merged else self

    def noting(self, *remarks: str) -> Self:
        """The picture with more remarks in its status line. Empty ones are left out."""
        return replace(self, note="; ".join(filter(None, [self.note, *remarks])))

    def saying(self, message: str) -> Self:
        """The picture with a message across its middle."""
        x, y = sum(self.window.x) / 2, sum(self.window.y) / 2
        return self.adding(Text(x, y, message, color=palettes.MUTED))


def rectangle(x: Bounds, y: Bounds) -> NDArray[np.float64]:
    """The points of a closed line around two ranges."""
    return np.column_stack([np.take(x, [0, 1, 1, 0, 0]), np.take(y, [0, 0, 1, 1, 0])]).astype(float)


def ellipse(half_axes: Any) -> NDArray[np.float64]:
    """The points of a closed line around the origin."""
    turn = np.linspace(0, 2 * np.pi, 241)
    return np.column_stack([np.cos(turn), np.sin(turn)]) * half_axes


def vertical_bars(points: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """Strokes (point, end, 2) that reach these lengths below and above the points."""
    return points[:, None] + lengths[:, None, None] * np.array([(0, -1), (0, 1)])


def number(value: float, span: float = 0) -> str:
    """Format a number for a label, with three figures or enough to resolve a range of `span`."""
    if 0 < span < np.inf:
        decimals = 1 - int(np.floor(np.log10(span)))
        if 1e-3 < span < 1e7:
            text = f"{round(value, max(decimals, 0)) + 0:,.{max(decimals, 0)}f}"
        else:
            text = f"{round(value, decimals) + 0:.10g}"
    else:
        text = f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0:.3g}"
    return text.replace("-", "−")


def ticks_between(low: float, high: float, most: int) -> Ticks:
    """Round values in a range, with their labels. There are at most `most` steps between them."""
    values = MaxNLocator(most, steps=[1, 2, 5]).tick_values(low, high)
    span = 10.1 * (values[1] - values[0])  # gives as many decimals as a step has
    return {float(value): number(value, span) for value in values if low <= value <= high}
