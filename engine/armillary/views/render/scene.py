"""What all of one visitor's views have in common: the rows, their colours, and the selection."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import Space, Window
from armillary.views.data.table import Table
from armillary.views.render import color_mapping, palettes, raster, shade
from armillary.views.render.picture import Marks, Picture
from armillary.views.render.raster import Paint

Totals = Callable[[Paint | None, Selection], NDArray[Any]]


@dataclass(frozen=True)
class Scene:
    atlas: Atlas
    table: Table
    color: str | None = None  # a column or expression; None for density
    categorical: bool | None = None  # None: as the column's type suggests
    class_colors: tuple[tuple[str, str], ...] = ()
    selection: Selection = Selection()  # noqa: RUF009
    ringed: tuple[int, ...] = ()  # the row that was clicked, then those most like it
    detail: int = 1  # pixels of an image to each of its window's
    n_clusters: int | None = None  # None: the tree's own cut

    @cached_property
    def ink(self) -> color_mapping.Ink:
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
        if not (self.selection and isinstance(self.ink, color_mapping.ByClass)):
            return []
        return self.selection.count_by_class(self.table, self.ink.column)

    def remembered(self, key: Hashable, find: Callable[[], Any]) -> Any:
        """A raster or a sample that outlives a change of selection."""
        return self.table.rasters.get((self.table.missing, key), find)

    def rows(self, space: Space, window: Window) -> Picture:
        """Every row as a dot, with the selected ones in colour."""

        def totals(paint: Paint | None, selection: Selection) -> NDArray[Any]:
            mask = selection.mask(self.table)
            return raster.by_pixel(self.table, space, window.finer(self.detail), paint, mask)

        picture, in_view = self.shaded(totals, window, space, dots=True)
        return replace(picture, note=self.tally(in_view)).adding(*self.rings(space))

    def tally(self, in_view: int) -> str:
        whole = f"{self.n_selected:,} {'selected ' * bool(self.selection)}rows"
        return whole if in_view == self.n_selected else f"{in_view:,} of {whole} in view"

    def shaded(
        self, totals: Totals, window: Window, key: Hashable, *, dots: bool
    ) -> tuple[Picture, int]:
        """The selection over the rest, and its total count. `key` names what is being drawn."""
        chosen = totals(self.ink.paint, self.selection)
        count = int(chosen[..., 0].sum(dtype=np.float64))
        radius = self._dotted(chosen) if dots else 0
        behind = None
        if self.selection:

            def grey() -> tuple[color_mapping.Image, float]:
                counts = totals(None, Selection())
                usual = self._dotted(counts) if dots else 0
                return color_mapping.unselected(shade.spread(counts, usual)), usual

            behind, usual = self.remembered((key, window, self.detail), grey)
            radius = min(radius, usual + self.detail * (count < 2000))
        chosen = shade.spread(chosen, radius)
        top = shade.busiest(chosen)
        image = self.ink.shade(chosen, top)
        image = image if behind is None else shade.over(image, behind)
        counted = "rows per pixel" if radius < 0.6 else "overlapping rows"
        return Picture(window, image, keys=(self.ink.key(top, counted),)), count

    def _dotted(self, totals: NDArray[Any]) -> float:
        shade.swell(totals, self.detail)
        return shade.dot_radius(totals, self.detail)

    def by_node(self, selection: Selection, painted: bool = False) -> NDArray[Any]:
        """Totals (node, 1 or 4) of the rows in a selection."""

        def add_up() -> NDArray[Any]:
            paint, mask = self.ink.paint if painted else None, selection.mask(self.table)
            return raster.by_node(self.table, len(self.atlas.mesh), paint, mask)

        coloring = painted and (self.color, self.categorical, self.class_colors)
        return self.table.fact(("nodes", selection, coloring), add_up)

    def rings(self, space: Space) -> list[Marks]:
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
