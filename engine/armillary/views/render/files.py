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
    """Write a view to an image file.

    Parameters
    ----------
    view : HoloViews object
        The result of a function in `armillary.views`. Of a tour, the last step is written.
    path : path
        The file to write. It must end in .png, .pdf or .svg.
    dpi : int, default 200
        Dots per inch. A view is one inch wide for each 100 pixels of its `width`.
    overwrite : bool, default False
        Replace the file if it exists.

    Examples
    --------
    >>> import tempfile
    >>> import armillary as arm
    >>> from armillary import views
    >>> sky = arm.simulate(rows=500)
    >>> placed = arm.PCA(features="true_mag_*").fit(sky).project(sky)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     views.save(views.scree(placed), f"{folder}/scree.pdf")
    """
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise ArmillaryError(f"{path} names no image format. End it in .png, .pdf or .svg.")
    with replacing(path, overwrite) as draft:
        draft.write_bytes(rendered(view, suffix, dpi))


def rendered(view: Any, format: str = "png", dpi: int = 2 * PIXELS_PER_INCH) -> bytes:
    """The bytes of a view as an image file."""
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
