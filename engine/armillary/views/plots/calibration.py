"""Views of a comparison between a target sample and a reference sample on one map."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from io import StringIO
from typing import Any, Literal, Self, Unpack, get_args

import holoviews as hv
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from armillary.analysis.calibration.comparison import Comparison
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.views.data.atlas import Atlas
from armillary.views.data.spaces import Window
from armillary.views.plots.base import Chart, ViewOptions, documented, plot_chart
from armillary.views.plots.menu import MenuEntry, Select
from armillary.views.plots.node_statistics import ColoredNodes, plot_map
from armillary.views.render import palettes
from armillary.views.render.picture import Line, Picture, vertical_bars
from armillary.views.render.scene import Scene

Quantity = Literal["coverage", "reference_rows", "target_rows", "mean"]
QUANTITIES: dict[Quantity, str] = {
    "coverage": "share of the target that is gold",
    "reference_rows": "rows of the reference",
    "target_rows": "rows of the target",
    "mean": "the reference's mean",
}


@documented
def coverage(
    comparison: Any, quantity: Quantity = "coverage", **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw how well the reference sample represents each cell of the map.

    Parameters
    ----------
    quantity : {"coverage", "reference_rows", "target_rows", "mean"}, default "coverage"
        The share of the cell's target rows that are gold, the number of rows from either sample,
        or the mean value of the reference.

    Examples
    --------
    {som}
    >>> found = arm.compare(placed, placed, "redshift", edges=[0, 0.7, 3])
    >>> plot = views.coverage(found)
    """
    check_choice("quantity", quantity, get_args(Quantity))
    return plot_map(Coverage(quantity=quantity), _gold(comparison), options)


@documented
def distribution(comparison: Any, *, width: int = 640, height: int = 360) -> hv.Overlay:
    """Draw the calibrated distribution, such as n(z), of each bin, with its bootstrap errors.

    Examples
    --------
    {som}
    >>> found = arm.compare(placed, placed, "redshift", edges=[0, 0.7, 3])
    >>> plot = views.distribution(found)
    """
    attrs = _gold(comparison).table.dataset.attrs
    return plot_chart(CalibrationChart.of_distribution(attrs), width, height)


@documented
def coarseness(comparison: Any, *, width: int = 520, height: int = 320) -> hv.Overlay:
    """Draw the share of the target that is covered, as cells are merged into fewer clusters.

    Examples
    --------
    {som}
    >>> found = arm.compare(placed, placed, "redshift", edges=[0, 0.7, 3])
    >>> plot = views.coarseness(found)
    """
    attrs = _gold(comparison).table.dataset.attrs
    return plot_chart(CalibrationChart.of_coarseness(attrs), width, height)


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    attrs = atlas.table.dataset.attrs
    tables = attrs.get("comparison", {})
    if "nodes" in tables:
        quantity = Select({words: name for name, words in QUANTITIES.items()})
        yield MenuEntry("Coverage", Coverage, quantity=quantity)
    if "coarseness" in tables:
        yield MenuEntry("Coarseness", partial(CalibrationChart.of_coarseness, attrs))
    if "distribution" in tables:
        yield MenuEntry("Distributions", partial(CalibrationChart.of_distribution, attrs))


def _gold(comparison: Any) -> Atlas:
    return Atlas.of(comparison.gold if isinstance(comparison, Comparison) else comparison)


def comparison_table(attrs: Any, name: str) -> pd.DataFrame:
    """One of the tables in the attributes of a comparison's gold projection."""
    if name not in attrs.get("comparison", {}):
        raise ArmillaryError(
            f"There is no {name} table here. Run `armillary compare --value`, on cells that "
            "give some gold rows."
        )
    return pd.read_json(StringIO(attrs["comparison"][name]), orient="split", dtype=False).astype(
        float
    )


def _bin_name(attrs: Any, number: Any) -> str:
    """A tomographic bin with its edges, which stores of 0.2 and earlier lack."""
    name = f"bin {number:g}"
    if "bins" not in attrs["comparison"]:
        return name
    low, high = comparison_table(attrs, "bins").loc[int(number), ["low", "high"]]
    edges = f"{low:g}" if np.isfinite(low) else "−∞", f"{high:g}" if np.isfinite(high) else "∞"
    return f"{name}: {' to '.join(edges)}" if np.isfinite([low, high]).any() else "all rows"


@dataclass(frozen=True)
class Coverage(ColoredNodes):
    """One quantity of a comparison in each node."""

    quantity: Quantity = "coverage"

    def draw(self, scene: Scene, window: Window) -> Picture:
        attrs = scene.table.dataset.attrs
        table, title = comparison_table(attrs, "nodes"), QUANTITIES[self.quantity]
        values = table.reindex(columns=[self.quantity])[self.quantity].to_numpy()
        if self.quantity == "mean":
            title += f" {attrs['comparison']['value']}"
        picture = self.of_values(scene, window, values, title, 0.01 * (self.quantity != "coverage"))
        note = f"{(table['coverage'] == 0).sum():,} nodes hold no gold row"
        return replace(picture, note=note)


@dataclass(frozen=True, eq=False)
class CalibrationChart(Chart):
    """A chart of one of a comparison's tables, with optional error bars."""

    errors: tuple[NDArray[np.float64], ...] = ()  # of each curve's points

    @classmethod
    def of_distribution(cls, attrs: Any) -> Self:
        table = comparison_table(attrs, "distribution").dropna(subset="density")
        table = table.assign(middle=(table["low"] + table["high"]) / 2)
        # Limit the axis to the bulk of the data, which a few distant rows would squeeze.
        reach = table["middle"][table["density"] > table["density"].max() / 300]
        bins = list(table[table["middle"].between(reach.min(), reach.max())].groupby("bin"))
        curves = {_bin_name(attrs, n): lines[["middle", "density"]].to_numpy() for n, lines in bins}
        errors = tuple(lines["error"].to_numpy() for _, lines in bins)
        axes = attrs["comparison"]["value"], "density among the gold rows"
        return cls(curves, axes, "tomographic bins", "bars: bootstrap errors", errors)

    @classmethod
    def of_coarseness(cls, attrs: Any) -> Self:
        table = comparison_table(attrs, "coarseness")
        names = {"sampled": "with enough rows", "coverage": "gold"}
        curves = {
            label: np.column_stack([np.log10(table["clusters"]), table[name]])
            for name, label in names.items()
        }
        note = "a gold cell is also sampled fairly"
        return cls(curves, ("log₁₀ clusters", "share of the target"), "cells", note)

    def draw(self, scene: Scene | None, window: Window) -> Picture:
        picture, colors = super().draw(scene, window), palettes.for_classes(len(self.curves))
        for points, errors, color in zip(self.curves.values(), self.errors, colors, strict=False):
            picture = picture.adding(Line.strokes(vertical_bars(points, errors), color, 1.2))
        return picture
