"""The parts of a report: figures, tables, and plots that share one pass over the rows."""

from base64 import b64encode
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from armillary.views.data.vectors import values_at
from armillary.views.plots import curves, hierarchy, maps
from armillary.views.render import aggregate, annotations
from armillary.views.render.files import rendered
from armillary.views.render.picture import Picture
from armillary.views.render.scene import Scene
from armillary.views.render.view import Montage, PointView, View

DPI = 150


class ReportFigure(NamedTuple):
    title: str
    caption: str
    view: Any = None  # None if the caption says why it could not be drawn

    @property
    def png(self) -> str:
        """The image, in base 64."""
        return b64encode(rendered(self.view, dpi=DPI)).decode()


class Listing(NamedTuple):
    """A table on the page."""

    title: str
    caption: str
    names: list[str]
    cells: list[list[str]]
    wraps: bool = False  # for cells of long text

    @classmethod
    def of(cls, title: str, caption: str, table: pd.DataFrame) -> "Listing":
        cells = table.astype(object).map(_cell).to_numpy().tolist()
        return cls(title, caption, [str(name) for name in table.columns], cells)


@dataclass(frozen=True)
class Plot:
    """A view that is drawn without HoloViews, which would take longer to load than to draw."""

    view: View
    scene: Scene
    size: tuple[int, int]

    def __call__(self) -> Picture:
        return self.view.draw(self.scene, self.view.home(self.scene, *self.size))


class RowPlot(Plot):
    """A plot that reads every row, and can declare beforehand what it will ask of them."""

    def declare(self, shared: Any) -> None:
        view, scene = self.view, replace(self.scene, table=shared)
        window = view.home(scene, *self.size)  # this is where a histogram counts its rows
        color = scene.coloring.color_column
        if isinstance(view, Montage):
            for cell in view.cells(scene, window):
                RowPlot(cell.view, scene, (cell.width, cell.height)).declare(shared)
        elif isinstance(view, hierarchy.Branch):
            view.aggregated(scene, window.finer(scene.detail), color, scene.selection)
        elif isinstance(view, PointView):
            space, is_map = view.space(scene, window), isinstance(view, maps.MapView)
            if is_map:
                annotations.class_sample(scene, space)
            if is_map and scene.atlas.on_nodes:
                scene.by_node(scene.selection, colored=True)
                return
            aggregate.by_pixel(shared, space, window.finer(scene.detail), color, None)
            if not getattr(view, "in_matrix", False):  # those of the matrix have no caption
                scene.undrawn(space.columns)
        elif isinstance(view, curves.Curves) and color:
            sample = scene.atlas.vectors.sample(None, None, curves.CURVE_ROWS)
            values_at(shared, color.values, sample.rows)


def _cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)
