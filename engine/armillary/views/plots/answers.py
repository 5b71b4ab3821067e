"""Answers on the map: a statistic of each node, a calibration, and the strangest rows."""

from dataclasses import dataclass, replace
from io import StringIO
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from armillary.analysis.outliers import outliers
from armillary.analysis.summarize import summarize
from armillary.errors import ArmillaryError
from armillary.views.data.spaces import Window
from armillary.views.data.subsets import ROW_NUMBER, subset
from armillary.views.plots.layouts import Chart
from armillary.views.plots.maps import EMPTY_CELL, MapView
from armillary.views.render import color_mapping, palettes
from armillary.views.render.picture import Entry, Legend, Line, Marks, Picture, Scale, Text
from armillary.views.render.scene import Scene
from armillary.views.render.view import Clicked, Row

Statistic = Literal["mean", "spread", "median", "rows"]
Quantity = Literal["coverage", "reference_rows", "target_rows", "mean"]
LABELLED, RING_PIXELS = 5, 11


@dataclass(frozen=True)
class Painted(MapView):
    """Each node's cell in one colour. Those without a value are pale."""

    rows: bool = False

    def of_values(
        self, scene: Scene, window: Window, values: Any, title: str, tail: float
    ) -> Picture:
        known = values[np.isfinite(values)]
        low, high = np.quantile(known, [tail, 1 - tail]) if len(known) else (0, 1)
        scale = Scale(title, low, high if high > low else low + (abs(low) or 1), palettes.VALUES)
        return self.of_colors(
            scene, window, color_mapping.values(values, scale), np.isfinite(values), scale
        )

    def of_colors(
        self, scene: Scene, window: Window, colors: Any, known: Any, key: Scale | Legend
    ) -> Picture:
        colors = np.vstack([np.where(known[:, None], colors, EMPTY_CELL), np.zeros(4)])
        image = colors.astype(np.uint8)[self.cells(scene, window, scene.detail)]
        note = f"{np.count_nonzero(known):,} of {len(known):,} nodes have a value"
        rim = self.outline(scene, self.space(scene, window))
        return Picture(window, image, keys=(key,), note=note).adding(*rim)


@dataclass(frozen=True)
class NodeStatistic(Painted):
    """Of the selected rows. A condition shows its fraction, and text its commonest class."""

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
        return self.of_values(scene, window, values, f"{self.statistic} of {name}", 0.01)

    def _of_classes(self, scene: Scene, window: Window, fractions: Any) -> Picture:
        if set(fractions) <= {"True", "False"}:
            values = fractions["True"] if "True" in fractions else 1 - fractions["False"]
            return self.of_values(scene, window, values.to_numpy(), f"share with {self.column}", 0)
        names = palettes.for_classes(fractions.shape[1])
        colors = np.insert(palettes.as_bytes(names), 3, 255, 1)[fractions.to_numpy().argmax(1)]
        legend = Legend(f"commonest {self.column}", tuple(map(Entry, fractions, names)))
        return self.of_colors(
            scene, window, colors, fractions.notna().any(axis=1).to_numpy(), legend
        )


def comparison_table(attrs: Any, name: str) -> pd.DataFrame:
    """One of those that the gold projection of a comparison keeps."""
    if name not in attrs.get("comparison", {}):
        raise ArmillaryError(
            f"There is no {name} table here. Run `armillary compare` with --value, on cells that "
            "give some gold rows."
        )
    return pd.read_json(StringIO(attrs["comparison"][name]), orient="split", dtype=False).astype(
        float
    )


@dataclass(frozen=True)
class Coverage(Painted):
    quantity: Quantity = "coverage"

    def draw(self, scene: Scene, window: Window) -> Picture:
        attrs = scene.table.dataset.attrs
        table, title = comparison_table(attrs, "nodes"), self.quantity.replace("_", " ")
        values = table.reindex(columns=[self.quantity])[self.quantity].to_numpy()
        if self.quantity == "mean":
            title = f"the reference's mean {attrs['comparison']['value']}"
        picture = self.of_values(scene, window, values, title, 0.01 * (self.quantity != "coverage"))
        note = f"{(table['coverage'] == 0).sum():,} nodes hold no gold row"
        return replace(picture, note=note)


@dataclass(frozen=True, eq=False)
class Calibration(Chart):
    errors: tuple[NDArray[np.float64], ...] = ()  # of each curve's points

    @classmethod
    def of_distribution(cls, attrs: Any) -> Self:
        table = comparison_table(attrs, "distribution").dropna(subset="density")
        table = table.assign(middle=(table["low"] + table["high"]) / 2)
        # The axis ends with the data's bulk, since a few far rows would squeeze it.
        reach = table["middle"][table["density"] > table["density"].max() / 300]
        bins = list(table[table["middle"].between(reach.min(), reach.max())].groupby("bin"))
        curves = {
            f"bin {number:g}": lines[["middle", "density"]].to_numpy() for number, lines in bins
        }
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
            bars = points[:, None] + errors[:, None, None] * np.array([[0, -1], [0, 1]])
            picture = picture.adding(Line.strokes(bars, color, 1.2))
        return picture


@dataclass(frozen=True)
class Strangest(MapView):
    """Rings about the strangest rows; the first few say what is to blame."""

    count: int = 20

    def draw(self, scene: Scene, window: Window) -> Picture:
        top, points = self._ringed(scene, window)
        lift, middle = 13 * window.pixel[1], np.mean([window.x, window.y], axis=1)
        labels: dict[tuple[float, float], str] = {}
        for rank, (point, blame) in enumerate(zip(points[:LABELLED], top["blame_1"], strict=False)):
            # Rows that share a place share the label of the strangest.
            crowded = any((abs(point - at) / window.pixel < (70, 13)).all() for at in labels)
            if np.isfinite(point).all() and not crowded:
                labels[tuple(point)] = f"{rank + 1}: {blame}"
        picture = replace(super().draw(scene, window), note=f"the {len(top):,} strangest rows")
        return picture.adding(
            Marks(points, "white", RING_PIXELS + 3, hollow=True),
            Marks(points, palettes.INK, RING_PIXELS, hollow=True),
            *(
                Text(
                    x,
                    y + lift * (-1) ** int(y > middle[1]),
                    text,
                    "right" if x > middle[0] else "left",
                )
                for (x, y), text in labels.items()
            ),
        )

    def click(self, scene: Scene, window: Window, x: float, y: float) -> Clicked:
        top, points = self._ringed(scene, window)
        near = np.flatnonzero(np.hypot(*((points - (x, y)) / window.pixel).T) < RING_PIXELS * 0.7)
        return (
            Row(int(top[ROW_NUMBER].iloc[near[0]]))
            if len(near)
            else super().click(scene, window, x, y)
        )

    def _ringed(self, scene: Scene, window: Window) -> tuple[pd.DataFrame, NDArray[Any]]:
        table = scene.table
        found = table.fact("outliers", lambda: outliers(table.dataset))
        top = table.fact(("strangest", self.count), lambda: found.strangest(self.count))
        others = replace(scene, ringed=(0, *top[ROW_NUMBER].tolist())).rings(
            self.space(scene, window)
        )
        return top, others[0].points
