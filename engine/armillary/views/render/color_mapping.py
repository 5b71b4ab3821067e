"""Shading of aggregates with Datashader: by the density of rows, by class, or by value."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import datashader.transfer_functions as tf
import numpy as np
import PIL.Image
import xarray as xr
from matplotlib.colors import ListedColormap, is_color_like, to_hex
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.models.nec.tree import CLUSTER, tree_of
from armillary.stats import categories
from armillary.views.data.table import Table
from armillary.views.render import palettes
from armillary.views.render.aggregate import MAX_CLASS_CHANNELS, Aggregate, ColorColumn
from armillary.views.render.dots import crowded_count
from armillary.views.render.picture import Entry, Legend, Scale

LINE_PIXELS = 1024
NOT_SELECTED = Entry("not selected", palettes.UNSELECTED)

Image = NDArray[np.uint8]  # (..., RGBA)

_colormap = cache(ListedColormap)


class ColorMapping(ABC):
    """How the rows in a pixel give it a colour. `top` is the count at the top of the scale."""

    greys: tuple[Entry, ...] = ()  # the colours that `key` does not explain

    @property
    def color_column(self) -> ColorColumn | None:
        """The column to aggregate, or None if counts are enough."""
        return None

    @abstractmethod
    def key(self, aggregate: Aggregate, top: float, counted: str) -> Legend | Scale:
        """The legend or colour bar. `counted` says what a count of rows refers to."""

    @abstractmethod
    def _colors(self, pixels: NDArray[np.float32], top: float, min_opacity: float) -> Image:
        """The colours of occupied pixels (pixel, channel)."""

    def shade(self, aggregate: Aggregate, top: float, solid: bool = False) -> Image:
        """Colour an aggregate. Unless `solid`, a lone row is faint where others are crowded."""
        pixels = aggregate.reshape(-1, aggregate.shape[-1])
        image, occupied = np.zeros(len(pixels), np.uint32), np.flatnonzero(pixels[:, 0] > 0)
        if len(occupied):
            pixels = pixels[occupied].astype(np.float32)
            min_opacity = 1.0 if solid else float(np.clip(1 - 0.45 * np.log10(top), 0.25, 0.9))
            colors = self._colors(pixels, top, min_opacity)
            colors[:, 3] = colors[:, 3] * np.minimum(pixels[:, 0], 1)  # the soft edges of dots
            image[occupied] = colors.view(np.uint32)[:, 0]
        return image.view(np.uint8).reshape(*aggregate.shape[:-1], 4)


class Density(ColorMapping):
    """A pixel's colour shows the logarithm of its count of rows."""

    def key(self, aggregate: Aggregate, top: float, counted: str) -> Legend | Scale:
        is_clipped = bool(aggregate[..., 0].max() > top)
        return Scale(counted, 1, top, palettes.COUNTS, log=True, clipped=(False, is_clipped))

    def _colors(self, pixels: NDArray[np.float32], top: float, min_opacity: float) -> Image:
        return _shade(pixels[:, 0], (1, top), "log", cmap=_colormap(palettes.COUNTS))


class _Unselected(Density):
    def _colors(self, pixels: NDArray[np.float32], top: float, min_opacity: float) -> Image:
        return _by_opacity(pixels[:, 0], top, 0.7 * min_opacity, palettes.UNSELECTED)


class ByClass(ColorMapping):
    """A pixel has the mean colour of its rows."""

    def __init__(self, table: Table, column: str, chosen: Mapping[str, str]) -> None:
        self.table, self.column = table, column
        labels, counts = table.classes(column)
        if unknown := set(chosen) - set(labels):
            raise ArmillaryError(
                f"{column!r} has no class {preview(unknown)}. It has {preview(labels)}."
            )
        if wrong := [color for color in chosen.values() if not is_color_like(color)]:
            raise ArmillaryError(f"{wrong[0]!r} is not a colour, such as 'teal' or '#0072b2'.")
        chosen = {label: to_hex(color) for label, color in chosen.items()}
        # The commonest classes get the colours that differ most.
        known = [labels[at] for at in np.argsort(np.negative(counts), kind="stable")]
        known = [label for label in known if label != categories.MISSING]
        if column == CLUSTER and tree_of(table.dataset):  # as in the views of the tree
            known = [*map(str, range(max(map(int, known)) + 1))]
        colors = dict(zip(known, palettes.for_classes(len(known)), strict=True)) | dict(chosen)
        self.colors = [colors.get(label, palettes.MISSING) for label in labels]
        self.legend = Legend(column, tuple(map(Entry, labels, self.colors, counts)))
        self._rgb = palettes.as_bytes(self.colors)

    @property
    def color_column(self) -> ColorColumn:
        return ColorColumn(self.table.codes(self.column), self._rgb)

    def key(self, aggregate: Aggregate, top: float, counted: str) -> Legend | Scale:
        return self.legend

    def _colors(self, pixels: NDArray[np.float32], top: float, min_opacity: float) -> Image:
        if len(self.colors) <= MAX_CLASS_CHANNELS:
            options = {"min_alpha": round(255 * min_opacity), "color_baseline": 0}
            return _shade(pixels[:, 1:], (1, top), "log", color_key=self.colors, **options)
        # Datashader mixes colours only from a channel for each class, which would take gigabytes.
        colors = _by_opacity(pixels[:, 0], top, min_opacity)
        colors[:, :3] = np.rint(pixels[:, 1:] / pixels[:, :1])
        return colors


class ByValue(ColorMapping):
    """A pixel has the colour of its rows' mean value. Outliers count as the end of the scale."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.column = table, column
        summary = table.summary(column, keep=False)
        self.bounds = summary.bounds(0.01)
        self.scale: Legend | Scale
        if not summary.count:
            missing = Entry(categories.MISSING, palettes.MISSING, table.n_rows)
            self.scale = Legend(column, (missing,))
            return
        scale = Scale(table.label(column), *self.bounds, palettes.VALUES)
        self.scale = scale.over([summary.low, summary.high])
        if summary.count < table.n_rows:
            label = "a limit or no value" if table.has_limits(column) else "no value"
            self.greys = (Entry(label, palettes.MISSING, table.n_rows - summary.count),)

    @property
    def color_column(self) -> ColorColumn:
        def make() -> Any:
            rescale = partial(_rescaled, *self.bounds)
            values = self.table.passing(self.column)
            return self.table.aligned(self.table.derive(rescale, [values], np.float32))

        return ColorColumn(self.table.hold(("rescaled", self.column), make))

    def key(self, aggregate: Aggregate, top: float, counted: str) -> Legend | Scale:
        return self.scale

    def _colors(self, pixels: NDArray[np.float32], top: float, min_opacity: float) -> Image:
        rows, known, total = pixels.T
        means = np.divide(total, known, out=np.full_like(total, np.nan), where=known > 0)
        colors = _shade(means, (0, 1), "linear", cmap=_colormap(palettes.VALUES))
        colors[known == 0, :3] = palettes.as_bytes([palettes.MISSING])
        colors[:, 3] = _by_opacity(rows, top, min_opacity**0.5)[:, 3]
        return colors


def unselected(counts: Aggregate) -> Image:
    """All the rows in grey, to lie behind the selected ones."""
    return _Unselected().shade(counts, crowded_count(counts))


def values(numbers: NDArray[Any], scale: Scale) -> Image:
    """Numbers of any shape in the colours of a scale. Missing ones are transparent."""
    transform: Any = np.log if scale.log else np.asarray
    clipped = np.clip(numbers, scale.low, scale.high).ravel()
    shares = _rescaled(transform(scale.low), transform(scale.high), transform(clipped))
    colors = _colormap(scale.palette)(shares, bytes=True)
    return colors.reshape(*np.shape(numbers), 4)


def over(upper: Image, lower: Image) -> Image:
    """Lay one image on another. Datashader's `stack` would first compile for seconds."""
    return np.array(PIL.Image.alpha_composite(*map(PIL.Image.fromarray, (lower, upper))))


def halved(image: Image) -> Image:
    """Halve the width and height of an image, which smooths its edges."""
    return np.array(PIL.Image.fromarray(image).reduce(2))


def _rescaled(low: float, high: float, values: NDArray[Any]) -> NDArray[np.float32]:
    """From 0 at `low` or below to 1 at `high` or above. Missing values stay NaN."""
    return np.clip((values - low) / (high - low), 0, 1).astype(np.float32, copy=False)


def _by_opacity(counts: Any, top: float, min_opacity: float, color: str = "black") -> Image:
    """One colour, which is more opaque where there are more rows."""
    return _shade(counts, (1, top), "log", cmap=color, min_alpha=round(255 * min_opacity))


def _shade(
    pixels: NDArray[np.float32], span: tuple[float, float], how: str, **options: Any
) -> Image:
    """Datashader's colours (pixel, RGBA) for a list of pixels, (pixel,) or (pixel, class)."""
    classes = {"class": range(pixels.shape[1])} if pixels.ndim == 2 else {}
    # Folded into short lines: to mix the classes of one long line, BLAS would start threads.
    lines = np.resize(pixels, (-(-len(pixels) // LINE_PIXELS), LINE_PIXELS, *pixels.shape[1:]))
    folded = xr.DataArray(lines, coords=classes, dims=["y", "x", *classes])
    image = tf.shade(folded, how=how, span=(float(span[0]), float(span[1])), **options)
    return image.values.view(np.uint8).reshape(-1, 4)[: len(pixels)]
