"""Colours that readers with a colour-vision deficiency can tell apart."""

from collections.abc import Sequence
from itertools import cycle, islice

import colorcet
import numpy as np
from bokeh.palettes import Greys256, Magma256, Viridis256
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray

INK = "#1f2933"
MUTED = "#66727f"
RULE = "#b8c0c8"
MISSING = "#9a9a9a"
UNSELECTED = "#c4c9cf"
EMPTY = "#eceef1"  # a node that has nothing to show
FADED = "#dfe6e8"
GRID = "#e6e9ec"
BLUE = "#0072b2"  # for rows without classes
ACCENT = "#d55e00"

# Okabe and Ito's palette without its yellow, which is lost on white; then some of Tol's.
_CLASSES = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_MORE_CLASSES = ("#332288", "#999933", "#882255", "#000000")


def _stretched(colors: Sequence[str]) -> tuple[str, ...]:
    return tuple(colors[round(at)] for at in np.linspace(0, len(colors) - 1, 256))


VALUES = tuple(Viridis256)
COUNTS = _stretched(Magma256[228:8:-1])  # a lone row must show on white
GREYS = _stretched(Greys256[252:150:-1])


def for_classes(count: int) -> list[str]:
    """Distinct colours for this many classes. They repeat after a few hundred."""
    few = [*_CLASSES, *_MORE_CLASSES]
    return list(islice(cycle(few if count <= len(few) else few + colorcet.glasbey_dark), count))


def opaque(colors: Sequence[str]) -> NDArray[np.uint8]:
    """Colours as an array (colour, RGBA)."""
    return np.insert(as_bytes(colors), 3, 255, axis=1)


def as_bytes(colors: Sequence[str]) -> NDArray[np.uint8]:
    """Colours as an array (colour, RGB)."""
    return np.round(255 * to_rgba_array(colors)[:, :3]).astype(np.uint8)
