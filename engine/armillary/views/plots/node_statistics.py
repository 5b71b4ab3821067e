"""A statistic of a column in each node of the map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Unpack, get_args

import holoviews as hv
import numpy as np
import xarray as xr

from armillary.analysis.summarize import summarize
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Window
from armillary.views.data.subsets import subset
from armillary.views.plots.base import ViewOptions, documented, plot
from armillary.views.plots.maps import EMPTY_CELL, MapView
from armillary.views.plots.menu import ColumnChoice, MenuEntry, Select
from armillary.views.render import color_mapping, palettes
from armillary.views.render.picture import Entry, Legend, Picture, Scale
from armillary.views.render.scene import Scene

Statistic = Literal["mean", "spread", "median", "rows"]


@documented
def node_statistic(
    placed: Any, column: str, statistic: Statistic = "mean", **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Colour each node by a statistic of its rows. Only the rows that meet `where` count.

    Parameters
    ----------
    column : str
        A column or expression. For a condition, the view shows the share of rows that meet it,
        and for text, the commonest class.
    statistic : {"mean", "spread", "median", "rows"}, default "mean"
        "spread" is the standard deviation, and "rows" counts the rows that have a value.

    Examples
    --------
    {som}
    >>> plot = views.node_statistic(placed, "redshift", "median")
    """
    check_choice("statistic", statistic, get_args(Statistic))
    return plot_map(NodeStatistic(column=column, statistic=statistic), placed, options)


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if atlas.model is not None:
        statistic = Select(get_args(Statistic))
        yield MenuEntry(
            "Node statistics", NodeStatistic, column=ColumnChoice(), statistic=statistic
        )


def plot_map(view: MapView, placed: Any, options: ViewOptions) -> hv.Overlay:
    atlas = Atlas.of(placed)
    return plot(view, atlas, options, (round(480 * atlas.aspect), 480))


@dataclass(frozen=True)
class ColoredNodes(MapView):
    """A map with each node's cell in one colour. Cells without a value are pale."""

    rows: bool = False

    def of_values(
        self, scene: Scene, window: Window, values: Any, title: str, tail: float
    ) -> Picture:
        known = values[np.isfinite(values)]
        low, high = np.quantile(known, [tail, 1 - tail]) if len(known) else (0, 1)
        scale = Scale(title, low, high if high > low else low + (abs(low) or 1), palettes.VALUES)
        scale = scale.over(known)
        return self.of_colors(
            scene, window, color_mapping.values(values, scale), np.isfinite(values), scale
        )

    def of_colors(
        self, scene: Scene, window: Window, colors: Any, known: Any, key: Scale | Legend
    ) -> Picture:
        image = self.painted(scene, window, np.where(known[:, None], colors, EMPTY_CELL))
        note = f"{np.count_nonzero(known):,} of {len(known):,} nodes have a value"
        rim = self.outline(scene, self.space(scene, window))
        greys = [] if known.all() else [Entry("no value", palettes.EMPTY)]
        return Picture(window, image, keys=(key,), note=note).explaining(*greys).adding(*rim)


@dataclass(frozen=True)
class NodeStatistic(ColoredNodes):
    """A statistic of the selected rows in each node."""

    column: str = ""
    statistic: Statistic = "mean"

    def draw(self, scene: Scene, window: Window) -> Picture:
        name, *more = scene.atlas.projection.reader.expand(self.column)
        if more:
            raise ArmillaryError(
                f"{self.column!r} names several columns. Choose one, such as {name}."
            )

        def find() -> xr.Dataset:
            rows = subset(scene.table, scene.selection)
            return summarize(rows, name, missing=scene.table.missing, quantiles=[0.5])

        summary = scene.table.fact(("statistics", name, scene.selection), find)
        if self.statistic == "rows":
            return self.of_values(
                scene, window, summary[f"{name}_weight"].values, f"rows with {name}", 0
            )
        if f"{name}_fraction" in summary:
            return self._of_classes(scene, window, summary[f"{name}_fraction"].to_pandas())
        suffix = {"mean": "mean", "spread": "std", "median": "quantile"}[self.statistic]
        values = summary[f"{name}_{suffix}"].values.ravel()
        title = f"{self.statistic} of {scene.table.label(name)}"
        return self.of_values(scene, window, values, title, 0.01)

    def _of_classes(self, scene: Scene, window: Window, fractions: Any) -> Picture:
        if set(fractions) <= {"True", "False"}:
            values = fractions["True"] if "True" in fractions else 1 - fractions["False"]
            return self.of_values(scene, window, values.to_numpy(), f"share with {self.column}", 0)
        names = palettes.for_classes(fractions.shape[1])
        colors = palettes.opaque(names)[fractions.to_numpy().argmax(1)]
        legend = Legend(f"commonest {self.column}", tuple(map(Entry, fractions, names)))
        return self.of_colors(
            scene, window, colors, fractions.notna().any(axis=1).to_numpy(), legend
        )
