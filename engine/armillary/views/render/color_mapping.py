"""Three ways to colour rows: by how many they are, by class, and by value."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.colors import is_color_like, to_hex
from numpy.typing import NDArray

from armillary.errors import ArmillaryError, preview
from armillary.models.nec.tree import CLUSTER, tree_of
from armillary.stats import categories
from armillary.views.data.table import Table
from armillary.views.render import palettes, shade
from armillary.views.render.picture import Entry, Legend, Scale
from armillary.views.render.raster import Paint
from armillary.views.render.shade import LEVELS

Image = NDArray[np.uint8]

_COUNTS = palettes.as_bytes(palettes.COUNTS)
_VALUES = palettes.as_bytes([*palettes.VALUES, palettes.MISSING])
_UNSELECTED = palettes.as_bytes([palettes.UNSELECTED] * LEVELS)


class Density:
    paint = None

    def shade(self, totals: NDArray[Any], top: float, solid: bool = False) -> Image:
        return shade.by_count(totals, top, _COUNTS)

    def key(self, top: float, counted: str) -> Legend | Scale:
        return Scale(counted, 1, top, palettes.COUNTS, log=True)


class ByClass:
    """A pixel has the mean colour of its rows."""

    def __init__(self, table: Table, column: str, chosen: Mapping[str, str]) -> None:
        self.table, self.column = table, column
        labels, counts = table.classes(column)
        if strangers := set(chosen) - set(labels):
            raise ArmillaryError(
                f"{column!r} has no class {preview(strangers)}. It has {preview(labels)}."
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
        self._amounts = np.insert(palettes.as_bytes(self.colors), 0, 1, axis=1)

    @property
    def paint(self) -> Paint:
        return Paint(self.table.codes(self.column), self._amounts)

    def shade(self, totals: NDArray[Any], top: float, solid: bool = False) -> Image:
        return shade.by_mean(totals, top, None, _faintest(top, solid))

    def key(self, top: float, counted: str) -> Legend | Scale:
        return self.legend


class ByValue:
    """A pixel has the colour of the mean of its values, once outliers are drawn in to the scale."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.column = table, column
        summary = table.summary(column, keep=False)
        self.bounds = summary.bounds(0.01)
        self.scale: Legend | Scale = Scale(table.label(column), *self.bounds, palettes.VALUES)
        if not summary.n_values:
            self.scale = Legend(
                column, (Entry(categories.MISSING, palettes.MISSING, table.n_rows),)
            )

    @property
    def paint(self) -> Paint:
        def make() -> Any:
            levels = partial(shade.levels, low=self.bounds[0], high=self.bounds[1])
            values = self.table.passing(self.column)
            return self.table.aligned(self.table.derive(levels, [values], np.uint16))

        amounts = np.array([*((1, 1, level, 0) for level in range(LEVELS)), (1, 0, 0, 0)], np.uint8)
        return Paint(self.table.hold(("levels", self.column), make), amounts)

    def shade(self, totals: NDArray[Any], top: float, solid: bool = False) -> Image:
        return shade.by_mean(totals, top, _VALUES, _faintest(top, solid) ** 0.5)

    def key(self, top: float, counted: str) -> Legend | Scale:
        return self.scale


Ink = Density | ByClass | ByValue


def unselected(counts: NDArray[Any]) -> Image:
    """All the rows in grey, to lie behind the selected ones."""
    top = shade.busiest(counts)
    return shade.by_count(counts, top, _UNSELECTED, _faintest(top, False) * 0.7)


def values(numbers: NDArray[Any], scale: Scale) -> Image:
    """Numbers in the colours of a scale; clear where they are missing."""
    to_scale: Any = np.log if scale.log else np.asarray
    clipped = np.clip(numbers, scale.low, scale.high)
    levels = shade.levels(to_scale(clipped), to_scale(scale.low), to_scale(scale.high))
    opaque = np.insert(palettes.as_bytes(scale.palette), 3, 255, axis=1)
    return np.insert(opaque, LEVELS, 0, axis=0)[levels]


def _faintest(top: float, solid: bool) -> float:
    """A lone row is bold where rows are few, and faint beside crowds."""
    return 1.0 if solid else float(np.clip(1 - 0.45 * np.log10(top), 0.25, 0.9))
