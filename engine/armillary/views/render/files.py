"""Views as image files, drawn by Matplotlib, so that no browser is needed."""

from importlib import import_module
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any

import holoviews as hv
import matplotlib as mpl
from matplotlib.figure import Figure

from armillary.errors import ArmillaryError
from armillary.store.atomic import PathLike, replacing
from armillary.views.render import palettes
from armillary.views.render.elements import FONT_PIXELS, PIXELS_PER_INCH, POINT

FORMATS = ("png", "pdf", "svg")

_STYLE = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": FONT_PIXELS * POINT,
    "axes.titlesize": "medium",
    "axes.titlecolor": palettes.MUTED,
    "axes.titlelocation": "left",
    "axes.labelsize": "large",
    "axes.edgecolor": palettes.MUTED,
    "axes.linewidth": 0.6,
}
_DRAWING = Lock()  # Matplotlib's settings belong to the whole process


def save(view: Any, path: PathLike, *, dpi: int = 200, overwrite: bool = False) -> None:
    """Write a view as .png, .pdf or .svg. 100 pixels of its size make an inch."""
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise ArmillaryError(f"{path} names no image format. End it in .png, .pdf or .svg.")
    with replacing(path, overwrite) as draft:
        draft.write_bytes(rendered(view, suffix, dpi))


def rendered(view: Any, format: str = "png", dpi: int = 2 * PIXELS_PER_INCH) -> bytes:
    import_module("holoviews.plotting.mpl")

    view = view.last if isinstance(view, hv.HoloMap) and len(view) else view
    view = view[()] if isinstance(view, hv.DynamicMap) else view
    inches = view.opts.get("plot", backend="matplotlib").kwargs.get("fig_inches", (8, 6))
    with _DRAWING, mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(inches)
        axes = figure.add_axes((0, 0, 1, 1))
        hv.Store.renderers["matplotlib"].get_plot(view, fig=figure, axis=axes)
        for text in axes.texts:
            text.set_rotation_mode("anchor")
        file = BytesIO()
        figure.savefig(file, format=format, dpi=dpi, bbox_inches="tight", pad_inches=0.08)
    return file.getvalue()
