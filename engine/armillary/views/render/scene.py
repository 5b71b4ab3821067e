"""The state that all linked views share: the rows, their colours, and the selection."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import MAP_AXES, Space, Window
from armillary.views.data.table import Table
from armillary.views.render import aggregate, color_mapping, dots, palettes
from armillary.views.render.aggregate import Aggregate, ColorColumn
from armillary.views.render.picture import Marks, Picture

Aggregator = Callable[[ColorColumn | None, Selection], Aggregate]

NO_PLACE = "without a place on the map"


@dataclass(frozen=True)
class Scene:
    """An immutable state, from which any view can be drawn."""

    atlas: Atlas
    table: Table
    color: str | None = None  # a column or expression; None for density
    categorical: bool | None = None  # None to decide from the column's type
    class_colors: tuple[tuple[str, str], ...] = ()
    selection: Selection = Selection()  # noqa: RUF009
    ringed: tuple[int, ...] = ()  # the row that was clicked, then those most like it
    detail: int = 1  # image pixels along each pixel of the window: 2 for saved figures
    n_clusters: int | None = None  # None for the cluster tree's default cut

    @cached_property
    def coloring(self) -> color_mapping.ColorMapping:
        """How rows are coloured: by density, by class or by value."""
        if self.color is None:
            return color_mapping.Density()
        if self.table.is_classes(self.color) if self.categorical is None else self.categorical:
            return color_mapping.ByClass(self.table, self.color, dict(self.class_colors))
        return color_mapping.ByValue(self.table, self.color)

    @property
    def mask(self) -> da.Array | None:
        return self.selection.mask(self.table)

    @property
    def n_selected(self) -> int:
        return self.selection.count(self.table)

    @cached_property
    def selected_by_class(self) -> list[int]:
        """The selected rows in each class of the legend; empty without a selection or classes."""
        if not (self.selection and isinstance(self.coloring, color_mapping.ByClass)):
            return []
        return self.selection.count_by_class(self.table, self.coloring.column)

    def cached(self, key: Hashable, find: Callable[[], Any]) -> Any:
        """Keep an image or a sample, so that a change of selection need not compute it again."""
        return self.table.rasters.get(self.table.scoped(key), find)

    def rows(self, space: Space, window: Window) -> Picture:
        """Draw every row as a dot, with the selected ones in colour, and count those not drawn."""
        picture, in_view = self.dots(space, window)
        note = self.count_note(in_view, space.columns)
        return replace(picture, note=note).adding(*self.rings(space))

    def dots(self, space: Space, window: Window) -> tuple[Picture, int]:
        """The dots alone, and the number of selected rows among them."""

        def aggregator(color: ColorColumn | None, selection: Selection) -> Aggregate:
            mask = selection.mask(self.table)
            return aggregate.by_pixel(self.table, space, window.finer(self.detail), color, mask)

        return self.shaded(aggregator, window, space, as_dots=True)

    def count_note(self, in_view: int, columns: Sequence[str] = ()) -> str:
        """A caption that accounts for each selected row that is not in view of these columns."""
        whole = f"{self.n_selected:,} {'selected ' * bool(self.selection)}rows"
        if not (hidden := self.n_selected - in_view):
            return whole
        reasons = dict(self.undrawn(columns)) if columns else {NO_PLACE: hidden}
        reasons["out of view"] = hidden - sum(reasons.values())
        return f"{whole}: {', '.join(f'{n:,} {why}' for why, n in reasons.items() if n > 0)}"

    def undrawn(self, columns: Sequence[str]) -> Mapping[str, int]:
        """The numbers of selected rows that lack a value in these columns, by their reason."""
        table, is_map = self.table, columns[0] == MAP_AXES[0]
        names = list(dict.fromkeys(columns[:1] if is_map else columns))

        def count() -> list[int]:
            arrays = [self.mask, *table.several(names), *map(table.sides, names)]
            return table.reduce(_count_undrawn, arrays).tolist()

        reasons = [NO_PLACE if is_map else f"without {name}" for name in names]
        reasons += [f"with only a limit on {name}" for name in names]
        counts = table.fact(("undrawn", *names, self.selection), count)
        return dict(zip(reasons, counts, strict=True))

    def shaded(
        self, aggregator: Aggregator, window: Window, key: Hashable, *, as_dots: bool
    ) -> tuple[Picture, int]:
        """The selected rows over the others, and their count. `key` names what is being drawn."""

        def sized(rows: Aggregate) -> tuple[Aggregate, float]:
            if not as_dots:
                return rows, 0
            rows = dots.flatten_piles(rows, self.detail)
            return rows, dots.dot_radius(rows, self.detail)

        def background() -> tuple[color_mapping.Image, float]:
            counts, radius = sized(aggregator(None, Selection()))
            return color_mapping.unselected(dots.spread(counts, radius)), radius

        selected = aggregator(self.coloring.color_column, self.selection)
        count = int(selected[..., 0].sum(dtype=np.float64))
        selected, radius = sized(selected)
        grey = None
        if self.selection:
            grey, grey_radius = self.cached((key, window, self.detail), background)
            radius = min(radius, grey_radius + self.detail * (count < 2000))
        selected = dots.spread(selected, radius)
        top = dots.crowded_count(selected)
        image = self.coloring.shade(selected, top)
        image = image if grey is None else color_mapping.over(image, grey)
        counted = "rows per pixel" if radius < dots.MIN_RADIUS else "overlapping rows"
        return self.keyed(Picture(window, image), selected, top, counted), count

    def keyed(self, picture: Picture, shown: Aggregate, top: float, counted: str) -> Picture:
        """The picture of an aggregate, with the keys to its colours and its greys."""
        greys = [*self.coloring.greys, *[color_mapping.NOT_SELECTED] * bool(self.selection)]
        return replace(picture, keys=(self.coloring.key(shown, top, counted),)).explaining(*greys)

    def by_node(self, selection: Selection, colored: bool = False) -> NDArray[Any]:
        """Aggregate the rows of a selection as (node, channel), with or without their colours."""

        def add_up() -> NDArray[Any]:
            color = self.coloring.color_column if colored else None
            return aggregate.by_node(
                self.table, len(self.atlas.mesh), color, selection.mask(self.table)
            )

        coloring = colored and (self.color, self.categorical, self.class_colors)
        return self.table.fact(("nodes", selection, coloring), add_up)

    def rings(self, space: Space) -> list[Marks]:
        """Markers around the `ringed` rows. The first is the largest."""
        if not self.ringed:
            return []

        def values() -> list[NDArray[Any]]:
            columns = self.table.several(space.columns)
            return list(da.compute(*(column[list(self.ringed)] for column in columns)))

        found = self.table.fact((self.ringed, space.columns), values)
        points = np.column_stack(space.project(*found))
        return [
            Marks(points[1:], palettes.INK, 7, hollow=True),
            Marks(points[:1], "white", 17, hollow=True),
            Marks(points[:1], palettes.INK, 14, hollow=True),
        ]


def _count_undrawn(first_row: int, mask: Any, *arrays: Any) -> NDArray[np.int64]:
    """Rows that lack each column, then rows with a limit in each. A row counts only once."""
    columns, sides = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    limited = [np.False_ if side is None else side != 0 for side in sides]
    lacking = [~(np.isfinite(one) | limit) for one, limit in zip(columns, limited, strict=True)]
    left, counts = np.True_ if mask is None else mask, []
    for reason in *lacking, *limited:
        counts.append(np.count_nonzero(reason & left))
        left = left & ~reason
    return np.array(counts)
