"""One row's measurements against their wavelengths."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.features import Features
from armillary.features.definition import Source
from armillary.features.schema import Schema, glob_matcher
from armillary.views.data.atlas import MAX_FEATURES
from armillary.views.data.records import inspect
from armillary.views.data.spaces import Window
from armillary.views.render import palettes
from armillary.views.render.picture import (
    Entry,
    Line,
    Marks,
    Picture,
    Scale,
    ticks_between,
    vertical_bars,
)
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

ARROW = np.array([(0, 0), (0, 13), (-3, 8), (0, 13), (3, 8)])  # in pixels
MAGNITUDES = 5, 40
MAX_LINEAR_RATIO = 4  # of the longest wavelength to the shortest


def with_measurements(
    picture: Picture, row: int, points: NDArray[Any], errors: Any, limits: Any, floor: float
) -> Picture:
    """Add points with error bars, which stop at `floor`. A limit is an arrow towards the truth."""
    blue, is_measured = palettes.BLUE, limits == 0
    bars = vertical_bars(points, errors)
    bars[..., 1] = np.maximum(bars[..., 1], floor)
    arrows = points[:, None] + limits[:, None, None] * ARROW * picture.window.pixel
    entries = [
        Entry(f"row {row}", blue),
        *[Entry("a limit", blue, marker="→")] * bool(limits.any()),
    ]
    is_long = len(points) > MAX_FEATURES
    return picture.explaining(*entries).adding(
        Line.strokes(bars[is_measured], blue, 1, 0.25 if is_long else 1),
        Line.strokes(arrows[~is_measured], blue),
        Line(points, blue) if is_long else Marks(points[is_measured], blue, 5),
    )


def _is_magnitude(source: Source) -> bool:
    """A band that has no unit and a name such as g or F814W is told by its range."""
    low, high, _ = source.seen or (0, 0, 0)
    is_in_range = not source.unit and MAGNITUDES[0] < low and high < MAGNITUDES[1]
    return is_in_range or "mag" in (source.unit or source.name).lower()


class Points(NamedTuple):
    """What a spectrum draws, in the coordinates of its window."""

    x: NDArray[Any]
    y: NDArray[Any]
    errors: NDArray[Any]
    limits: NDArray[Any]
    prototype: NDArray[Any]  # NaN for a column that is not itself a feature


@dataclass(frozen=True)
class Spectrum(View):
    """The columns that a row's features are made from, in the order of their wavelengths."""

    columns: tuple[str, ...]
    wavelengths: tuple[float, ...]
    row: int = 0
    has_axes = True

    @classmethod
    def of(cls, features: Features, schema: Schema, wavelengths: Any, row: int = 0) -> Self:
        """`wavelengths` has the numbers for each name or glob, or is a list for all columns."""
        known = dict.fromkeys(source.name for source in features.inputs)
        found: dict[str, float] = {}
        rules = wavelengths if isinstance(wavelengths, Mapping) else {"*": wavelengths}
        for pattern, given in rules.items():
            names = [match.column for match in schema.matches(pattern)]
            names += filter(glob_matcher(pattern), known)  # the catalogue may have other names
            if not (names := [name for name in dict.fromkeys(names) if name in known]):
                raise ArmillaryError(
                    f"--wavelengths names {pattern!r}, but the features are made from "
                    f"{preview(known)}."
                )
            values = np.ravel(given)
            is_numeric = values.dtype.kind in "fiu" and len(values) == len(names)
            if not (is_numeric and np.isfinite(values).all() and (values > 0).all()):
                raise ArmillaryError(
                    f"--wavelengths needs a positive number for each of {preview(names)}, but has "
                    f"{preview(values)}."
                )
            found |= zip(names, values.tolist(), strict=True)
        columns = tuple(sorted(found, key=found.__getitem__))
        return cls(columns, tuple(map(found.__getitem__, columns)), row)

    def home(self, scene: Scene, width: int, height: int) -> Window:
        x, y, errors, _, prototype = self._points(scene)
        # A huge error may leave the plot, so that it does not flatten the other points.
        reach = np.minimum(errors, 2 * np.median(errors))
        drawn = np.concatenate([y - reach, y + reach, prototype])
        drawn = drawn[np.isfinite(drawn)] if np.isfinite(drawn).any() else np.zeros(1)
        across, up = np.ptp(x) / 16 or 1, np.ptp(drawn) / 7 or 1
        ends = (x[0] - across, x[-1] + across), (drawn.min() - up, drawn.max() + up)
        return Window(*ends, width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        x, y, errors, limits, prototype = self._points(scene)
        unit, sign = self._unit(scene)
        if self._is_log:
            shortest, longest = np.exp(window.x)
            marks = Scale("", shortest, longest, (), log=True).round_values
            across = {float(np.log(value)): text for value, text in marks.items()}
        else:
            across = ticks_between(*window.x, max(window.width // 70, 2))
        low, high = sorted(np.multiply(window.y, sign))
        up = ticks_between(low, high, max(window.height // 35, 2))
        ticks = across, {sign * value: text for value, text in up.items()}
        picture = Picture(window, axes=("wavelength", unit or "value"), ticks=ticks)
        if window.y[0] < 0 < window.y[1] and sign > 0:
            picture = picture.adding(Line(np.column_stack([window.x, (0, 0)])))
        if np.isfinite(prototype).any():
            node = inspect(scene.atlas, self.row).node
            picture = picture.explaining(Entry(f"node {node}", palettes.ACCENT))
            picture = picture.adding(Line(np.column_stack([x, prototype]), palettes.ACCENT, 1.6))
        if n_missing := np.count_nonzero(np.isnan(y)):
            picture = picture.noting(f"{n_missing:,} of {len(y):,} values are missing")
        points = np.column_stack([x, y])
        return with_measurements(picture, self.row, points, errors, limits, window.y[0])

    @property
    def _is_log(self) -> bool:
        return self.wavelengths[-1] > MAX_LINEAR_RATIO * self.wavelengths[0]

    def _unit(self, scene: Scene) -> tuple[str, int]:
        """The columns' unit, and −1 for magnitudes, which are drawn with the brightest on top."""
        sources = [scene.atlas.vectors.features.sources[name] for name in self.columns]
        if all(map(_is_magnitude, sources)):
            return "mag", -1
        return " or ".join(dict.fromkeys(filter(None, (source.unit for source in sources)))), 1

    def _points(self, scene: Scene) -> Points:
        vectors, sign = scene.atlas.vectors, self._unit(scene)[1]
        prototype = vectors.in_units(inspect(scene.atlas, self.row).prototype)
        by_name = dict(zip(vectors.names, prototype, strict=True))
        if len(by_name.keys() & self.columns) < 2:  # one band beside colours makes no line
            by_name = {}
        found = scene.table.fact(("inputs", self.row), lambda: vectors.inputs_of(self.row))
        places = {source.name: at for at, source in enumerate(vectors.features.inputs)}
        shown = [places[name] for name in self.columns]
        values, errors, limits = (
            np.zeros(len(shown)) if part is None else part[0, shown]
            for part in (found.values, found.errors, found.limits)
        )
        return Points(
            np.log(self.wavelengths) if self._is_log else np.array(self.wavelengths, float),
            sign * values.astype(np.float64),
            np.nan_to_num(errors) * (limits == 0),
            sign * limits,
            sign * np.array([by_name.get(name, np.nan) for name in self.columns]),
        )
