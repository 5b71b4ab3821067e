"""What is drawn over the dots from a sample of rows: arrows for limits, and names for classes."""

from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import NDArray

from armillary.stats.categories import MISSING
from armillary.views.data.selection import Selection
from armillary.views.data.spaces import Plane, Space, Window
from armillary.views.data.vectors import sample_columns
from armillary.views.render import aggregate, color_mapping, palettes
from armillary.views.render.picture import Entry, Picture, Text
from armillary.views.render.scene import Scene

SAMPLE_ROWS = 20_000
MAX_ARROWS = 1000
ARROW = np.array([0, 9, 6 + 2j, 9, 6 - 2j])  # in pixels, pointing to the right
MAX_NAMES, MAX_LETTERS = 40, 28
NEAR = 40  # pixels around a name
LETTER, LINE = 6.4, 17  # the pixels that a name takes
MIN_EXCESS = 0.3  # of the way from a class's share of all rows to being alone around its name


def with_arrows(
    picture: Picture, scene: Scene, columns: tuple[str, str], bounded: Plane
) -> Picture:
    """Add an arrow for each row that has a limit. It points from the bound towards the truth."""
    assert picture.image is not None
    window, image = picture.window.finer(scene.detail), picture.image

    def layer(selection: Selection, color: Any, plain: str) -> tuple[color_mapping.Image, bool]:
        x, y, right, up, codes = _limits(scene, columns, bounded, selection, color)
        places = _pixels(window, x, y)
        inside = np.flatnonzero(_is_inside(window, places))
        shown = inside[:MAX_ARROWS]
        colors = palettes.as_bytes([plain]).repeat(len(shown), 0)
        if color and len(shown):
            colors = _colors(scene, color._replace(values=codes[shown]))
        turns = np.exp(1j * np.arctan2(up[shown], right[shown], dtype=float))
        canvas = PIL.Image.new("RGBA", (window.width, window.height))
        pen = PIL.ImageDraw.Draw(canvas)
        arrows = places[shown, None].round() + scene.detail * turns[:, None] * ARROW
        for arrow, rgb in zip(arrows.round().view(float).tolist(), colors.tolist(), strict=True):
            pen.line(arrow, (*rgb, 230), scene.detail)
        return np.array(canvas), len(shown) < len(inside) or len(x) == SAMPLE_ROWS

    if scene.selection:
        image = color_mapping.over(image, layer(Selection(), None, palettes.UNSELECTED)[0])
    arrows, is_sample = layer(scene.selection, scene.coloring.color_column, palettes.BLUE)
    key = Entry("a limit", palettes.INK if scene.color else palettes.BLUE, marker="→")
    picture = replace(picture, image=color_mapping.over(arrows, image)).explaining(key)
    return picture.noting("the arrows are a sample" * is_sample)


def _limits(
    scene: Scene, columns: tuple[str, str], bounded: Plane, selection: Selection, color: Any
) -> tuple[NDArray[Any], ...]:
    """A sample of the selected limits: their x and y, the side of each, and their colour codes."""
    table = scene.table

    def draw() -> tuple[NDArray[Any], ...]:
        zeros = da.zeros(table.n_rows, chunks=(table.chunks,), dtype=np.int8)
        right, up = (zeros if side is None else side for side in map(table.sides, columns))
        mask, chosen = (right | up) != 0, selection.mask(table)
        arrays = [*table.several(bounded.columns), right, up, color.values if color else zeros]
        return sample_columns(table, mask if chosen is None else mask & chosen, arrays, SAMPLE_ROWS)

    coloring = color and (scene.color, scene.categorical)
    return table.fact(("limits", *columns, selection, coloring), draw)


def _colors(scene: Scene, color: aggregate.ColorColumn) -> NDArray[np.uint8]:
    """The colours (row, RGB) that some rows would have as lone dots."""
    count = len(color.values)
    along = np.arange(count, dtype=np.float32) + np.float32(0.5)
    rows = aggregate.of_points(along, along, Window((0, count), (0, count), count, 1), color)
    return scene.coloring.shade(rows, 2, solid=True)[0, :, :3]


def class_sample(scene: Scene, space: Space) -> tuple[NDArray[Any], ...]:
    """The classes and the columns of a space for a sample of rows, or nothing without classes."""
    if not isinstance(coloring := scene.coloring, color_mapping.ByClass):
        return ()

    def draw() -> tuple[NDArray[Any], ...]:
        arrays = [coloring.color_column.values, *scene.table.several(space.columns)]
        return sample_columns(scene.table, None, arrays, SAMPLE_ROWS)

    return scene.table.fact(("class sample", scene.color, space.columns), draw)


def class_names(scene: Scene, space: Space, window: Window) -> list[Text]:
    """The names of the largest classes, each where its rows gather. Scattered classes get none."""
    if not (sample := class_sample(scene, space)):
        return []
    places = _pixels(window, *space.project(*sample[1:]))
    inside = _is_inside(window, places)
    codes, places = sample[0][inside], places[inside]
    cells = (places.real // NEAR * window.height + places.imag // NEAR).astype(int)
    crowds, counts = np.bincount(cells), np.bincount(codes)
    labels, names = scene.table.classes(str(scene.color)).labels, []
    taken: list[tuple[complex, float]] = []  # the middle and the half width of each name
    for code in np.argsort(-counts, kind="stable")[: min(MAX_NAMES, np.count_nonzero(counts))]:
        is_own, label = codes == code, labels[code]
        together = np.bincount(cells[is_own])[cells[is_own]]
        share, purity = is_own.mean(), together / crowds[cells[is_own]]
        middle = _middle(places[is_own], together, np.maximum(purity - share, 1e-3))
        around = is_own[abs(places - middle) <= NEAR]
        if label == MISSING or around.sum() < len(around) * (share + MIN_EXCESS * (1 - share)):
            continue
        label = label if len(label) <= MAX_LETTERS else label[: MAX_LETTERS - 1] + "…"
        half = LETTER * len(label) / 2 + 4
        x = np.clip(middle.real, half, window.width - half)
        is_small = np.median(abs(places[is_own] - middle)) < LINE  # a name would hide it
        shifts = np.array([1, -1, 0] if is_small else [0, 1, -1])
        for y in np.clip(middle.imag + LINE * shifts, LINE / 2, window.height - LINE / 2):
            if all(
                abs(x - at.real) > half + other or abs(y - at.imag) >= LINE for at, other in taken
            ):
                taken.append((complex(x, y), half))
                across, up = np.multiply((x, y), window.pixel)
                names.append(Text(window.x[0] + across, window.y[0] + up, label, boxed=True))
                break
    return names


def _middle(places: NDArray[Any], together: NDArray[Any], excess: NDArray[Any]) -> complex:
    """Climb by mean shift from the place where a class is both dense and unmixed."""
    middle = places[np.argmax(together * excess**2)]
    for _ in range(3):
        middle = np.average(places, weights=excess**2 * (abs(places - middle) <= 1.5 * NEAR))
    return complex(middle)


def _pixels(window: Window, x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.complex128]:
    """Positions in pixels from the window's lower left corner, as x + iy."""
    offsets = (np.column_stack([x, y]).astype(float) - (window.x[0], window.y[0])) / window.pixel
    return offsets.view(complex)[:, 0]


def _is_inside(window: Window, places: NDArray[np.complex128]) -> NDArray[np.bool_]:
    x, y = places.real, places.imag
    return (x >= 0) & (x <= window.width) & (y >= 0) & (y <= window.height)
