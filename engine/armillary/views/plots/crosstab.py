"""The cross-table of two maps of the same rows, as a heat map."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Unpack, get_args

import holoviews as hv
import numpy as np
from numpy.typing import NDArray

from armillary.analysis.crosstab import COLUMNS
from armillary.errors import ArmillaryError
from armillary.estimators.checks import check_choice
from armillary.stats.histogram import cross_count
from armillary.stats.moments import ratio
from armillary.views.data.atlas import Atlas
from armillary.views.data.selection import Classes, InClass, Predicate, Range, Selection
from armillary.views.data.spaces import Window
from armillary.views.plots.base import ViewOptions, documented, plot
from armillary.views.plots.menu import MenuEntry, Select
from armillary.views.render import color_mapping, palettes
from armillary.views.render.picture import Picture, Scale, Text, number
from armillary.views.render.scene import Scene
from armillary.views.render.view import View

Measure = Literal["rows", "share of first", "share of second"]
MAX_UNSORTED = 40
MIN_PIXELS, NUMBER_PIXELS = 3, (44, 15)  # of a square that is drawn; and that holds its value


@documented
def cross_table(
    crossed: Any, measure: Measure = "rows", **options: Unpack[ViewOptions]
) -> hv.Overlay:
    """Draw how the rows in the cells of one map are distributed over the cells of another.

    Parameters
    ----------
    crossed : Dataset, path or Atlas
        The result of `armillary.crossed`, or its store.
    measure : {"rows", "share of first", "share of second"}, default "rows"
        The number of rows in both cells, or their share of the cell on the first or second map.

    Examples
    --------
    {som}
    >>> other = arm.SOM(grid=(3, 3), max_iter=3).fit(sky).project(sky)
    >>> plot = views.cross_table(arm.crossed(placed, other))
    """
    check_choice("measure", measure, get_args(Measure))
    return plot(CrossTable(measure), crossed, options, (560, 520))


def menu(atlas: Atlas) -> Iterator[MenuEntry]:
    if "crosstab" in atlas.table.dataset.attrs:
        yield MenuEntry("Cross-table", CrossTable, measure=Select(get_args(Measure)))


@dataclass(frozen=True)
class CrossTable(View):
    """The cross-table of the selected rows. Cells too small to see are pooled with neighbours."""

    measure: Measure = "rows"
    has_axes = True

    def home(self, scene: Scene, width: int, height: int) -> Window:
        across, up = _about(scene)["shape"]
        return Window((-0.5, across - 0.5), (-0.5, up - 0.5), width, height)

    def draw(self, scene: Scene, window: Window) -> Picture:
        table = _table(scene, scene.selection)[:, _order(scene)].tocoo()
        steps = np.ceil(MIN_PIXELS * np.array(window.pixel)).astype(int)
        shape = -(-np.array(table.shape) // steps)
        down, across = table.row // steps[0], table.col // steps[1]
        pooled = cross_count(down, across, shape, table.data, sparse=True)
        values = pooled.tocoo()
        if self.measure == "rows":
            low, high = (values.data.min(), values.data.max()) if values.nnz else (1, 1)
            scale = Scale("rows in both", low, max(high, 2 * low), palettes.VALUES, log=True)
        else:
            side = int(self.measure == "share of second")
            values.data = ratio(values.data, pooled.sum(1 - side)[values.coords[side]])
            scale = Scale(self.measure, 0, 1, palettes.VALUES)

        first, second = _about(scene)["maps"]
        order = ", sorted by best match" * (table.shape[1] > MAX_UNSORTED)
        best = table.max(1).sum() / (table.sum() or 1)
        note = f"{table.nnz:,} pair{'s' * (table.nnz != 1)}; {best:.0%} in best matches"
        picture = Picture(
            window,
            color_mapping.values(_at_pixels(values, steps, window.finer(scene.detail)), scale),
            axes=(f"first: cells of {first}", f"second: cells of {second}{order}"),
            keys=(scale,),
            note=note,
        )
        if (np.array(window.pixel) * NUMBER_PIXELS > 1).any():
            return picture
        return picture.adding(*_numbers(values, scale, window))

    def select(self, scene: Scene, window: Window, corners: NDArray[Any]) -> Predicate | None:
        """Select the pairs of cells that the lasso's bounding box touches."""
        (left, low), (right, high) = np.round([corners.min(0), corners.max(0)]).astype(int).tolist()
        cells = sorted(_order(scene)[max(low, 0) : max(high + 1, 0)].tolist())
        seconds = Classes("second_cell", tuple(map(str, cells)))
        return InClass(seconds, Range("first_cell", left, right)) if cells else None


def _about(scene: Scene) -> dict[str, Any]:
    if "crosstab" not in (attrs := scene.table.dataset.attrs):
        raise ArmillaryError(
            f"{scene.atlas.name} knows no second map. Run `armillary crosstab` with a .zarr output."
        )
    return attrs["crosstab"]


def _table(scene: Scene, selection: Selection) -> Any:
    def count() -> Any:
        columns = [*table.several([*COLUMNS]), selection.mask(table)]
        return table.reduce(_count, columns, shape)

    table, shape = scene.table, _about(scene)["shape"]
    return table.fact(("cross-table", selection), count)


def _count(shape: Any, first_row: int, first: Any, second: Any, weights: Any, mask: Any) -> Any:
    chosen = weights if mask is None else weights * mask
    return cross_count(first.astype(np.int32), second.astype(np.int32), shape, chosen, sparse=True)


def _order(scene: Scene) -> NDArray[np.intp]:
    """The order of the second map's cells, bottom up, in which similar maps give a diagonal."""
    whole = _table(scene, Selection())
    if whole.shape[1] <= MAX_UNSORTED:
        return np.arange(whole.shape[1])
    matches = np.where(whole.sum(0) > 0, whole.argmax(0), whole.shape[0])
    return matches.argsort(kind="stable")


def _at_pixels(values: Any, steps: Any, window: Window) -> NDArray[np.float64]:
    """The table's value at each pixel (line, column), with NaN where it has no rows."""
    picks = []
    sides = zip((window.x, window.y), (window.width, window.height), strict=True)
    for (ends, count), step, size in zip(sides, steps, values.shape, strict=True):
        centres = np.linspace(*ends, 2 * count + 1)[1::2]
        places = np.floor((centres + 0.5) / step).astype(int)
        picks.append(np.where((places >= 0) & (places < size), places, size))
    padded = values.tocsr(copy=True)
    padded.resize(np.add(values.shape, 1))
    image = padded[picks[0]][:, picks[1]].T.toarray()
    return np.where(image > 0, image, np.nan)


def _numbers(values: Any, scale: Scale, window: Window) -> list[Text]:
    is_light = color_mapping.values(values.data, scale)[:, :3] @ [0.3, 0.6, 0.1] > 140
    return [
        Text(
            x,
            y,
            number(value) if scale.log else f"{value:.0%}",
            color=palettes.INK if light else "white",
        )
        for x, y, value, light in zip(
            *np.array(values.coords).tolist(), values.data, is_light, strict=True
        )
        if window.x[0] < x < window.x[1] and window.y[0] < y < window.y[1]
    ]
